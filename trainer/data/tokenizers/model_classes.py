"""A Hugging Face folder's special tokens, added tokens and framing, as transformers reads them.

Only classes that transformers ships are used, so no code from the folder runs. They are found
without AutoTokenizer, which imports PyTorch wherever that is installed.
"""

import contextlib
import dataclasses
import json
import tempfile
from pathlib import Path
from typing import Any

import tokenizers

from trainer.config.data import TOKENIZER_FILES
from trainer.data.tokenizers import formats
from trainer.data.tokenizers.formats import CONFIG, Config
from trainer.data.tokenizers.kinds import PROBE, HuggingFace, Origin, SentencePiece
from trainer.errors import UserError
from trainer.io.console import importing_quietly, say

GENERIC_CLASSES = (formats.GENERIC_CLASS, "TokenizersBackend", "PreTrainedTokenizer")
# For a folder that names no class: by the model's type and the vocabulary's.
_USUAL_CLASSES = {
    ("gpt2", "BPE"): "GPT2Tokenizer",
    ("gptj", "BPE"): "GPT2Tokenizer",
    ("llama", "BPE"): "LlamaTokenizer",
    ("llama", "Unigram"): "LlamaTokenizer",
    ("t5", "Unigram"): "T5Tokenizer",
    ("bert", "WordPiece"): "BertTokenizer",
    ("roberta", "BPE"): "RobertaTokenizer",
    ("xlm-roberta", "Unigram"): "XLMRobertaTokenizer",
}
_LISTED = "added_tokens_decoder"
_STEPS = ("normalizer", "pre_tokenizer", "model", "decoder")
# The steps in which both transformers 4 and 5 let the config overrule tokenizer.json.
_CONFIGURED = {"normalizer": "BertNormalizer", "pre_tokenizer": "ByteLevel"}


@dataclasses.dataclass(frozen=True)
class TokenizerFolder:
    name: str
    plain: tokenizers.Tokenizer
    """The tokenizer built from the vocabulary's file alone."""
    files: dict[str, bytes]
    settings: dict[str, Config]
    """The JSON files beside the vocabulary, by name."""
    model: Config

    def load(self) -> HuggingFace:
        with importing_quietly():
            class_, is_named = self._class()
            loaded = self._from_pretrained(class_, is_named)
        spec = self._spec(loaded, is_named)
        backend = tokenizers.Tokenizer.from_str(json.dumps(spec))
        self._require_stated_ids(backend)
        tokenizer = HuggingFace(self.name, backend, self._config(loaded, backend))
        self._warn_of_two_framings(backend)

        keeps_class = is_named or (
            CONFIG in self.files
            and bool(class_.model)
            and len(loaded) == backend.get_vocab_size()
            and loaded(PROBE)["input_ids"] == backend.encode(PROBE).ids
        )
        exported = self._files_to_export(tokenizer, keeps_class)
        model_type = self.model.get("model_type")
        tokenizer.origin = Origin(exported, model_type, self._bare_fingerprint())
        return tokenizer

    def _class(self) -> tuple[Any, bool]:
        """The class to load with, and whether it is a model's own that the folder names."""
        import transformers

        generic, config = transformers.TokenizersBackend, self.settings[CONFIG]
        named = config.get("tokenizer_class") or self.model.get("tokenizer_class")
        kinds = self.model.get("model_type", ""), type(self.plain.model).__name__
        name = named or _USUAL_CLASSES.get(kinds)
        if not name or name in GENERIC_CLASSES:
            return generic, False
        name = name.removesuffix("Fast").replace("LLaMA", "Llama")  # as it was first spelled
        found = getattr(transformers, name, None) if name.endswith("Tokenizer") else None
        if isinstance(found, type) and issubclass(found, generic) and self._is_read_by(found):
            return found, bool(named)
        if named and "tokenizer.json" not in self.files:
            if "auto_map" in config:
                raise UserError(
                    f"The tokenizer {self.name} is a {named}, which needs Python code of its own, "
                    "and meshpod runs none. Use a copy that has a tokenizer.json."
                )
            say(
                f"Warning: {self.name} names the class {named}, which meshpod cannot use with "
                "these files. The vocabulary is read without it."
            )
        return generic, False

    def _is_read_by(self, class_: Any) -> bool:
        """A class that finds no file of its kind silently uses a vocabulary of a few tokens."""
        wanted = class_.vocab_files_names.get("vocab_file", "")
        if self._pieces():
            return wanted.endswith(".model") and bool(
                self.files.keys() & {wanted, "tokenizer.model"}
            )
        return bool(self.files.keys() & {"tokenizer.json", wanted})

    def _from_pretrained(self, class_: Any, is_named: bool) -> Any:
        contents, config, options = dict(self.files), dict(self.settings[CONFIG]), {}
        if "tokenizer.json" not in contents and class_.model is None:
            contents["tokenizer.json"] = self.plain.to_str().encode()
            options = {key: True for key in ("add_bos_token", "add_eos_token") if config.get(key)}
        elif "tokenizer.json" not in contents and class_.__name__ == "LlamaTokenizer":
            # Llama was trained with its <s>, which only transformers 4 adds by default.
            has_start = self.plain.token_to_id("<s>") is not None
            options = {"add_bos_token": config.get("add_bos_token", has_start)}
        if model := self._pieces():
            config = ({} if is_named else formats.sentencepiece_roles(model)) | config
            mapped = self.settings["special_tokens_map.json"].get("additional_special_tokens")
            if mapped and _LISTED not in config:  # which transformers 5 would lose
                config["extra_special_tokens"] = list(map(formats.token_name, mapped))
        if "tokenizer.json" in contents and _LISTED in config:
            # A model's class would lose the added tokens that only tokenizer.json lists.
            own = self.plain.get_added_tokens_decoder().items()
            config[_LISTED] = config[_LISTED] | {str(n): token.__getstate__() for n, token in own}
        contents[CONFIG] = formats.dumps(config)
        with tempfile.TemporaryDirectory(prefix="meshpod-tokenizer-") as scratch:
            for name, content in contents.items():
                Path(scratch, name).write_bytes(content)
            return class_.from_pretrained(scratch, local_files_only=True, **options)

    def _spec(self, loaded: Any, is_named: bool) -> Config:
        """transformers' added tokens and post-processor, with the file's own pipeline steps.

        transformers 5 rebuilds each class's usual steps, and so loses such things as SmolLM2's
        splitting of digits.
        """
        spec, written = (json.loads(b.to_str()) for b in (loaded.backend_tokenizer, self.plain))
        stated, roles = json.dumps(self.settings), set(loaded.special_tokens_map.values())
        vocabulary, own_added = self.plain.get_vocab(), self.plain.get_added_tokens_decoder()
        # Both releases rebuild a SentencePiece pipeline that the config says has no dummy prefix.
        is_llama = type(loaded).__name__ == "LlamaTokenizer" and formats.SPACE in vocabulary
        if is_named and is_llama and self.settings[CONFIG].get("add_prefix_space") is False:
            spec["model"] = written["model"]
        elif "tokenizer.json" in self.files or not is_named:
            for step in _STEPS:
                types = {(each[step] or {}).get("type") for each in (spec, written)}
                if not (self.settings[CONFIG] and types == {_CONFIGURED.get(step, "")}):
                    spec[step] = written[step]
        elif self._pieces() and vocabulary.items() <= loaded.get_vocab().items():
            # SentencePiece merges by score, and transformers by id.
            spec["model"] = written["model"]

        def is_invented(token: Config) -> bool:
            """A class adds its usual special tokens, even those that the model cannot embed."""
            content, embedded = token["content"], self.model.get("vocab_size")
            if json.dumps(content) in stated:
                return False
            if content in vocabulary:  # our conversion matches a user-defined symbol itself
                return bool(self._pieces()) and not (is_named or token["id"] in own_added)
            return content in roles or bool(embedded and token["id"] >= embedded)

        added = spec["added_tokens"]
        while added and added[-1]["content"] not in vocabulary and is_invented(added[-1]):
            added.pop()  # only from the end, so that no other id moves
        added[:] = [t for t in added if t["content"] not in vocabulary or not is_invented(t)]
        return spec

    def _config(self, loaded: Any, backend: tokenizers.Tokenizer) -> Config:
        config = self.settings[CONFIG] | dict.fromkeys(formats.ROLES) | loaded.special_tokens_map
        config["chat_template"] = loaded.chat_template
        config["additional_special_tokens"] = list(map(str, loaded.extra_special_tokens))
        config = formats.portable_config(config, backend)
        end = self.model.get("eos_token_id")
        if not config.keys() & {"eos_token", "sep_token"} and isinstance(end, int) and end >= 0:
            token = backend.get_added_tokens_decoder().get(end)
            config["eos_token"] = token and token.content
        return config

    def _require_stated_ids(self, backend: tokenizers.Tokenizer) -> None:
        """`tokenizers` numbers added tokens in turn, whatever ids the files give them."""
        file, stated = "added_tokens.json", self.settings["added_tokens.json"]
        if (listed := self.settings[CONFIG].get(_LISTED)) is not None:
            file, stated = CONFIG, {token["content"]: int(n) for n, token in listed.items()}
        for content, number in stated.items():
            found = backend.token_to_id(content)
            if found != number and (found is not None or file == CONFIG):
                other = backend.id_to_token(number)
                fact = f"that id is {other}" if other else f"the next free id is {found}"
                raise UserError(
                    f"The files of the tokenizer {self.name} disagree: {file} gives {content} the "
                    f"id {number}, but {fact}. Correct the file that is out of date."
                )

    def _warn_of_two_framings(self, backend: tokenizers.Tokenizer) -> None:
        asked, adds = self.settings[CONFIG].get("add_bos_token"), bool(formats.framing(backend)[0])
        if "tokenizer.json" in self.files and asked not in (None, adds):
            say(
                f"{self.name}: {CONFIG} sets add_bos_token to {json.dumps(asked)}, but "
                f"tokenizer.json adds {'a' if adds else 'no'} start token. As in transformers 5, "
                "tokenizer.json is followed."
            )

    def _files_to_export(self, tokenizer: HuggingFace, keeps_class: bool) -> dict[str, bytes]:
        """The folder's files, changed only where a release of transformers would misread them."""
        backend, own = tokenizer.converted()
        written = self.settings[CONFIG]
        config = {key: written[key] for key in written if key not in ("auto_map", "meshpod")}
        if isinstance(config.get("extra_special_tokens"), list):  # transformers 4 fails on it
            config["additional_special_tokens"] = config.pop("extra_special_tokens")
        if not keeps_class:
            config = formats.generic(own | config, backend)
        elif named := self.model.get("tokenizer_class"):
            config.setdefault("tokenizer_class", named)
        changed = {CONFIG: formats.dumps(config)} if config != written else {}
        return {"tokenizer.json": backend.to_str().encode(), **self.files, **changed}

    def _pieces(self) -> bytes | None:
        """The SentencePiece model, if that is the vocabulary."""
        found = next(name for name in TOKENIZER_FILES if name in self.files)
        return self.files[found] if found.endswith(".model") else None

    def _bare_fingerprint(self) -> str | None:
        with contextlib.suppress(UserError):  # it had no end token, so it made no data
            if model := self._pieces():
                return SentencePiece(self.name, model).fingerprint
            config = self.settings["special_tokens_map.json"] | self.settings[CONFIG]
            return HuggingFace(self.name, self.plain, config, format=1).fingerprint
        return None
