"""From a tokenizer's name to its files, and from those to the right kind."""

import codecs
import functools
import json
import os
import posixpath
from collections.abc import Callable, Sequence

import tokenizers

from trainer.config.data import ALL_TOKENIZER_FILES, TOKENIZER_FILES, TOKENIZER_SETTINGS, is_hub_id
from trainer.data.tokenizers import formats
from trainer.data.tokenizers.formats import CONFIG, Config
from trainer.data.tokenizers.kinds import (
    FORMAT,
    SOURCE_FOLDER,
    Bytes,
    HuggingFace,
    Origin,
    SentencePiece,
    Tokenizer,
)
from trainer.data.tokenizers.model_classes import TokenizerFolder
from trainer.errors import UserError
from trainer.io import files, storage
from trainer.io.console import say
from trainer.io.hub_copies import find_copy

KINDS = (
    "A tokenizer is `bytes`, a SentencePiece model, a tokenizer.json, a vocab.json with its "
    "merges.txt, a WordPiece vocab.txt, a folder that holds one of those, or a Hugging Face id."
)
# All that we write in the config of `bytes` or a SentencePiece model.
_OWN_KEYS = {*formats.ROLES, "split_special_tokens", "model_input_names", "tokenizer_class"}
_OWN_KEYS |= {"chat_template"}

Read = Callable[[str], bytes | None]  # a file's content by its name, or None


def load_tokenizer(name: str | os.PathLike[str]) -> Tokenizer:
    """Load `bytes`, a tokenizer's file, a folder that holds one, or a Hugging Face id."""
    name = os.fspath(name)
    if name == "bytes":
        return Bytes()
    try:
        if file := files.stat(name):
            folder, base = os.path.split(file.path)
            return _from_file(name, base, _folder_reader(folder))
        is_folder = storage.in_bucket(name) or os.path.isdir(os.path.expanduser(name))
        return _from_folder(name, _folder_reader(name) if is_folder else _hub_reader(name))
    except Exception as error:
        # `tokenizers` reports a file that it cannot parse with a bare Exception.
        malformed = ValueError | RuntimeError | TypeError | KeyError | AttributeError
        if type(error) is Exception or isinstance(error, malformed):
            raise UserError(f"{name} cannot be read as a tokenizer: {error}\n{KINDS}") from None
        raise


def _from_folder(name: str, read: Read) -> Tokenizer:
    config = _json(name, read, CONFIG)
    if not (marker := config.pop("meshpod", None)):
        return _from_published(name, read)
    if marker["format"] > FORMAT:
        raise UserError(f"{name} was saved by a newer meshpod. Upgrade to read it.")
    parent, last = posixpath.split(name.rstrip("/"))
    if last == "tokenizer" and files.stat(posixpath.join(parent, "run.json")):
        tokenizer = _from_run(name, marker, config, read)
    elif (own := _own_kind(name, marker, read)) and _is_as_saved(own, config, read):
        tokenizer = own
    else:
        tokenizer = _from_published(name, read)
    tokenizer.chat_template = tokenizer.chat_template or config.get("chat_template")
    tokenizer.joins_pairs = marker.get("joins_pairs", False)
    return tokenizer


def _from_published(name: str, read: Read) -> Tokenizer:
    base = next((base for base in TOKENIZER_FILES if read(base) is not None), None)
    if base is None:
        raise UserError(f"There is no tokenizer in {name}. {KINDS}")
    return _with_settings(name, base, read, ALL_TOKENIZER_FILES, _json(name, read, "config.json"))


def _from_file(name: str, base: str, read: Read) -> Tokenizer:
    if base.endswith("merges.txt"):
        base = base.replace("merges.txt", "vocab.json")
    if not _is_sentencepiece(base):
        return _with_settings(name, base, read, TOKENIZER_SETTINGS, {})
    if base in TOKENIZER_FILES and read(CONFIG):
        say(
            f"{name} is used on its own. For the start token and the added tokens of the "
            f"{CONFIG} beside it, name the folder."
        )
    return SentencePiece(name, _required(name, base, read))


def _from_run(name: str, marker: Config, config: Config, read: Read) -> Tokenizer:
    """Avoids transformers, so that a new release of it cannot change the ids of a run."""
    tokenizer = _own_kind(name, marker, read) or HuggingFace(
        name, _vocabulary(name, "tokenizer.json", read, {})[0], config, marker["format"]
    )
    tokenizer.format = marker["format"]
    if origin := marker.get("origin"):
        kept = {base: _required(name, f"{SOURCE_FOLDER}/{base}", read) for base in origin["files"]}
        tokenizer.origin = Origin(**origin | {"files": kept})
    return tokenizer


def _own_kind(name: str, marker: Config, read: Read) -> Tokenizer | None:
    if marker.get("source") == SentencePiece.kind and (model := read("tokenizer.model")):
        return SentencePiece(name, model)
    return Bytes() if marker.get("source") == Bytes.kind else None


def _is_as_saved(own: Tokenizer, config: Config, read: Read) -> bool:
    """transformers keeps our marker when it saves the folder again, with new tokens or not."""
    if config.keys() - _OWN_KEYS or any(read(n) for n in TOKENIZER_SETTINGS if n != CONFIG):
        return False
    backend = _vocabulary(own.name, "tokenizer.json", read, {})[0]
    end = backend.token_to_id(config.get("eos_token", ""))
    return (backend.get_vocab_size(), end) == (own.vocab_size, own.eos_id)


def _with_settings(
    name: str, base: str, read: Read, others: Sequence[str], model: Config
) -> Tokenizer:
    """The vocabulary `base`, with those of `others` that are beside it and their config.json."""
    present = {each: data.removeprefix(codecs.BOM_UTF8) for each in others if (data := read(each))}
    has_settings = model or present.keys() & TOKENIZER_SETTINGS
    if _is_sentencepiece(base) and not has_settings:
        return SentencePiece(name, _required(name, base, read))
    settings = {
        each: _json(name, read, each) for each in TOKENIZER_SETTINGS if each.endswith(".json")
    }
    config = settings[CONFIG] | settings["special_tokens_map.json"]
    backend, vocabulary = _vocabulary(name, base, read, config)
    if not has_settings:
        return HuggingFace(name, backend, {})
    return TokenizerFolder(name, backend, present | vocabulary, settings, model).load()


def _vocabulary(
    name: str, base: str, read: Read, config: Config
) -> tuple[tokenizers.Tokenizer, dict[str, bytes]]:
    """What the file `base` holds by itself, and its files under their usual names."""
    content = _required(name, base, read)
    if _is_sentencepiece(base):
        return formats.from_sentencepiece(content), {base: content}
    text = content.decode("utf-8-sig").replace("\r\n", "\n")
    if base.lower().endswith(".txt"):
        return formats.from_wordpiece(text, config), {"vocab.txt": text.encode()}
    if isinstance(parsed := json.loads(text), dict) and isinstance(parsed.get("model"), dict):
        return tokenizers.Tokenizer.from_str(text), {"tokenizer.json": text.encode()}
    # Megatron names the pair gpt2-vocab.json and gpt2-merges.txt.
    beside = base.replace("vocab.json", "merges.txt") if "vocab.json" in base else "merges.txt"
    lines = _required(name, beside, read).removeprefix(codecs.BOM_UTF8).splitlines()
    merges = b"".join(line.strip() + b"\n" for line in lines if line.strip()).decode()
    pair = {"vocab.json": text.encode(), "merges.txt": merges.encode()}
    return formats.from_merges(parsed, merges, config), pair


def _is_sentencepiece(base: str) -> bool:
    return not base.lower().endswith((".json", ".txt"))


def _required(name: str, base: str, read: Read) -> bytes:
    if not (content := read(base)):
        raise UserError(f"The tokenizer {name} needs {base}, which is missing or empty.")
    return content


def _json(name: str, read: Read, base: str) -> Config:
    return {} if (content := read(base)) is None else files.json_object(content, f"{name}: {base}")


def _folder_reader(folder: str) -> Read:
    return functools.cache(lambda base: files.read_bytes(posixpath.join(folder, base)))


def _hub_reader(repository: str) -> Read:
    if not is_hub_id(repository):
        raise UserError(f"There is no tokenizer at {repository}. {KINDS}")
    if copy := find_copy(repository):
        return _folder_reader(copy.folder)
    import huggingface_hub
    from huggingface_hub import errors

    @functools.cache
    def read(base: str) -> bytes | None:
        try:
            return files.read_bytes(huggingface_hub.hf_hub_download(repository, base))
        except (errors.EntryNotFoundError, errors.HfHubHTTPError) as error:
            absent = isinstance(error, errors.RemoteEntryNotFoundError)
            # Offline, the cache remembers which of the files once asked for were absent.
            if absent or huggingface_hub.try_to_load_from_cache(repository, base) is not None:
                return None
            if base in (CONFIG, "tokenizer.json"):
                raise UserError(
                    f"The tokenizer {repository} is not on this disk, and cannot be downloaded "
                    f"from the Hugging Face Hub: {str(error).splitlines()[0]}\n{KINDS}"
                ) from None
            response = getattr(error.__cause__ or error, "response", None)
            refused = response is not None and response.status_code in (403, 404)  # as mirrors do
            if base in TOKENIZER_SETTINGS and not refused:
                say(f"The Hub did not say whether {repository} has a {base}.")
            return None

    return read
