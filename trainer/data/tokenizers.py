"""Every kind of tokenizer behind one interface."""

import abc
import functools
import hashlib
import json
import os
import posixpath
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import sentencepiece
import tokenizers

from trainer.data import fast_bpe, files, tokenizer_formats
from trainer.data.config import TOKENIZER_FILES, is_hub_id
from trainer.errors import UserError
from trainer.pretrained.copies import find_copy

CONFIG = "tokenizer_config.json"
FORMAT = 1
END_TOKENS = ("<|endoftext|>", "</s>", "<|end_of_text|>", "<eos>", "[SEP]", "[EOS]", "<EOS>")
PROBE = "The Café's 1,024 naïve tokenizers don't agree on UPPER case, or on 東京."

Read = Callable[[str], bytes | None]  # a file's content by its name, or None


class Tokenizer(abc.ABC):
    name: str
    vocab_size: int
    eos_id: int
    unknown_id: int | None = None
    start_ids: tuple[int, ...] = ()
    """What the model expects before a document or a prompt, such as Llama's <s>."""

    @abc.abstractmethod
    def encode(self, text: str) -> list[int]:
        """The ids of `text`, with nothing added before or after."""

    @abc.abstractmethod
    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`, without special tokens or ids beyond the vocabulary."""

    @abc.abstractmethod
    def token_id(self, piece: str) -> int | None: ...

    @abc.abstractmethod
    def _pieces(self) -> list[tuple[int, str]]:
        """The vocabulary without special or added tokens."""

    @abc.abstractmethod
    def _files(self) -> dict[str, bytes]: ...

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        """The same ids as `encode`, as quickly as can be. Safe to call from many threads."""
        return [np.array(self.encode(text), np.int32) for text in texts]

    @functools.cached_property
    def fingerprint(self) -> str:
        """Equal for tokenizers whose data is interchangeable, whichever files they came from."""
        described = json.dumps([sorted(self._pieces()), self.encode(PROBE)])
        return hashlib.sha256(described.encode()).hexdigest()[:16]

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write files that both `load_tokenizer` and transformers' AutoTokenizer load."""
        for name, content in self._files().items():
            files.write_bytes(posixpath.join(os.fspath(folder), name), content)

    def _known(self, ids: Iterable[int]) -> list[int]:
        return [int(token) for token in ids if 0 <= token < self.vocab_size]


class Bytes(Tokenizer):
    """UTF-8 as it stands, and one more id to end a document."""

    name, vocab_size, eos_id = "bytes", 257, 256

    def encode(self, text: str) -> list[int]:
        return list(text.encode())

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def decode(self, ids: Iterable[int]) -> str:
        return bytes(int(token) for token in ids if 0 <= token < 256).decode(errors="replace")

    def token_id(self, piece: str) -> int | None:
        # UTF-8 never uses the two highest bytes, which leaves them free for masked_lm.
        unused = {"[CLS]": 254, "[MASK]": 255, "[SEP]": self.eos_id}
        return ord(piece) if len(piece) == 1 and piece.isascii() else unused.get(piece)

    def _pieces(self) -> list[tuple[int, str]]:
        return []

    def _files(self) -> dict[str, bytes]:
        config = {"eos_token": END_TOKENS[0], "split_special_tokens": True}
        return _hugging_face_files(tokenizer_formats.from_bytes(END_TOKENS[0]), config, "bytes")


class SentencePiece(Tokenizer):
    def __init__(self, name: str, model: bytes) -> None:
        self.name, self._model = name, model
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=model)
        self.vocab_size = self._processor.vocab_size()
        self.eos_id, self.unknown_id = self._processor.eos_id(), self._processor.unk_id()
        if self.eos_id < 0:
            raise UserError(f"{name} has no piece to end a document. Train it with an eos_id.")

    def encode(self, text: str) -> list[int]:
        return self._processor.encode(text)

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        batch = self._processor.encode(list(texts), num_threads=1)
        return [np.array(ids, np.int32) for ids in batch]

    def decode(self, ids: Iterable[int]) -> str:
        return self._processor.decode(self._known(ids))

    def token_id(self, piece: str) -> int | None:
        found = self._processor.piece_to_id(piece)
        return None if found == self.unknown_id else found

    def _pieces(self) -> list[tuple[int, str]]:
        model = self._processor
        ordinary = (i for i in range(self.vocab_size) if not model.is_control(i))
        return [(i, model.id_to_piece(i)) for i in ordinary if i != self.unknown_id]

    def _files(self) -> dict[str, bytes]:
        model = self._processor
        special = {"eos": model.eos_id(), "unk": model.unk_id(), "pad": model.pad_id()}
        config: dict[str, Any] = {
            f"{role}_token": model.id_to_piece(i) for role, i in special.items() if i >= 0
        }
        config["split_special_tokens"] = True  # to SentencePiece, a written </s> is only text
        converted = tokenizer_formats.from_sentencepiece(self._model)
        return {
            "tokenizer.model": self._model,
            **_hugging_face_files(converted, config, "sentencepiece"),
        }


class HuggingFace(Tokenizer):
    def __init__(self, name: str, backend: tokenizers.Tokenizer, config: dict[str, Any]) -> None:
        backend.no_truncation()
        backend.no_padding()
        self.name, self._backend = name, backend
        self._spec = json.loads(backend.to_str())
        self.vocab_size = max(backend.get_vocab().values(), default=-1) + 1
        model = self._spec["model"]
        self.unknown_id = model.get("unk_id", self.token_id(model.get("unk_token") or ""))

        declared = [config.get(role) for role in ("eos_token", "sep_token")]
        names = [token["content"] if isinstance(token, dict) else token for token in declared]
        end = next((t for t in (*names, *END_TOKENS) if t and self.token_id(t) is not None), None)
        if end is None:
            raise UserError(
                f"{name} has no token to end a document. Name one as eos_token in a {CONFIG} "
                "beside it."
            )
        self.eos_id = backend.get_vocab()[end]
        self._config = tokenizer_formats.roles(backend, end) | config
        framed = backend.encode("a")
        if len(framed.ids) > 1 and framed.special_tokens_mask[0] > framed.special_tokens_mask[-1]:
            self.start_ids = (framed.ids[0],)
        self._lock = threading.Lock()

    def encode(self, text: str) -> list[int]:
        return self._backend.encode(text, add_special_tokens=False).ids

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        with self._lock:
            fast = self._fast
        if fast:
            return [fast(text) for text in texts]
        batch = self._backend.encode_batch_fast(list(texts), add_special_tokens=False)
        return [np.array(encoding.ids, np.int32) for encoding in batch]

    @functools.cached_property
    def _fast(self) -> Callable[[str], np.ndarray] | None:
        return fast_bpe.encoder(self._backend, self._spec)

    def decode(self, ids: Iterable[int]) -> str:
        return self._backend.decode(self._known(ids))

    def token_id(self, piece: str) -> int | None:
        return self._backend.token_to_id(piece)

    def _pieces(self) -> list[tuple[int, str]]:
        added = self._backend.get_added_tokens_decoder()
        return [(i, piece) for piece, i in self._backend.get_vocab().items() if i not in added]

    def _files(self) -> dict[str, bytes]:
        return _hugging_face_files(self._backend, self._config)


def load_tokenizer(name: str | os.PathLike[str]) -> Tokenizer:
    """Load `bytes`, a tokenizer's file, a folder that holds one, or a Hugging Face id."""
    name = os.fspath(name)
    if name == "bytes":
        return Bytes()
    try:
        if file := files.stat(name):
            folder, base = os.path.split(file.path)
            return _from_file(name, base, _folder_reader(folder))
        is_folder = files.in_bucket(name) or os.path.isdir(os.path.expanduser(name))
        return _from_folder(name, _folder_reader(name) if is_folder else _hub_reader(name))
    except Exception as error:
        # `tokenizers` reports a file that it cannot parse with a bare Exception.
        if type(error) is Exception or isinstance(error, ValueError | RuntimeError | TypeError):
            raise UserError(f"{name} cannot be read as a tokenizer: {error}\n{KINDS}") from None
        raise


KINDS = (
    "A tokenizer is `bytes`, a SentencePiece model, a tokenizer.json, a vocab.json with its "
    "merges.txt, a WordPiece vocab.txt, a folder that holds one of those, or a Hugging Face id."
)


def _from_folder(name: str, read: Read) -> Tokenizer:
    saved = json.loads(read(CONFIG) or "{}").get("meshpod", {})
    if saved.get("format", FORMAT) > FORMAT:
        raise UserError(f"{name} was saved by a newer meshpod. Upgrade to read it.")
    if saved.get("source") == "bytes":
        return Bytes()
    if saved.get("source") == "sentencepiece":
        return _from_file(name, "tokenizer.model", read)
    for base in TOKENIZER_FILES:
        if read(base) is not None:
            return _from_file(name, base, read)
    raise UserError(f"There is no tokenizer in {name}. {KINDS}")


def _from_file(name: str, base: str, read: Read) -> Tokenizer:
    if base.endswith("merges.txt"):
        base = base.replace("merges.txt", "vocab.json")
    content = read(base)
    if not content:
        raise UserError(f"The tokenizer {name} needs {base}, which is missing or empty.")
    if not base.lower().endswith((".json", ".txt")):
        return SentencePiece(name, content)
    text = content.decode("utf-8-sig").replace("\r\n", "\n")
    config = json.loads(read("special_tokens_map.json") or "{}") | json.loads(read(CONFIG) or "{}")
    if base.lower().endswith(".txt"):
        backend = tokenizer_formats.from_wordpiece(text, config)
    elif isinstance(parsed := json.loads(text), dict) and isinstance(parsed.get("model"), dict):
        backend = tokenizers.Tokenizer.from_str(text)
    else:  # Megatron names the pair gpt2-vocab.json and gpt2-merges.txt
        beside = base.replace("vocab.json", "merges.txt") if "vocab.json" in base else "merges.txt"
        merges = read(beside)
        if merges is None:
            raise UserError(f"The tokenizer {name} needs {beside} beside it.")
        backend = tokenizer_formats.from_merges(parsed, merges.decode("utf-8-sig"), config)
    if template := read("chat_template.jinja"):
        config["chat_template"] = template.decode()
    return HuggingFace(name, backend, config)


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
            absent |= huggingface_hub.try_to_load_from_cache(repository, base) is not None
            if absent or base not in (CONFIG, "tokenizer.json"):
                return None
            raise UserError(
                f"The tokenizer {repository} is not on this disk, and the Hugging Face Hub did "
                f"not give it: {str(error).splitlines()[0]}\n{KINDS}"
            ) from None

    return read


def _hugging_face_files(
    backend: tokenizers.Tokenizer, config: dict[str, Any], source: str = "tokenizer.json"
) -> dict[str, bytes]:
    # The generic class takes tokenizer.json as it stands; a model's own class would rebuild it.
    config = {key: value for key, value in config.items() if key != "auto_map"} | {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "meshpod": {"format": FORMAT, "source": source},
    }
    if backend.token_to_id("[CLS]") is not None:
        config["model_input_names"] = ["input_ids", "token_type_ids", "attention_mask"]
    return {
        "tokenizer.json": backend.to_str().encode(),
        CONFIG: json.dumps(config, indent=2).encode(),
    }
