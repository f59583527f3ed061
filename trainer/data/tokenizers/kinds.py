"""The interface, and its three implementations: bytes, SentencePiece and `tokenizers`."""

import abc
import dataclasses
import functools
import hashlib
import json
import os
import posixpath
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import sentencepiece
import tokenizers

from trainer.data.fast_bpe.encoder import Encoder
from trainer.data.fast_bpe.translation import translate
from trainer.data.tokenizers import formats
from trainer.data.tokenizers.formats import CONFIG, Config
from trainer.errors import UserError
from trainer.io import files

FORMAT = 2
SOURCE_FOLDER = "source"
END_TOKENS = ("<|endoftext|>", "</s>", "<|end_of_text|>", "<eos>", "[SEP]", "[EOS]", "<EOS>")
PROBE = "The Café's 1,024 naïve tokenizers don't agree on UPPER case, or on 東京."
_USUAL_NAMES = {"cls_token": ("[CLS]", "<s>"), "mask_token": ("[MASK]", "<mask>")}
_UNMERGED = "\N{SNOWMAN}"  # almost no vocabulary merges it with the next character


@dataclasses.dataclass(frozen=True)
class Origin:
    """The Hugging Face folder that a tokenizer came from, whose files an export copies."""

    files: Mapping[str, bytes] = dataclasses.field(default_factory=dict)
    model_type: str | None = None
    bare_fingerprint: str | None = None
    """The fingerprint of the vocabulary's file without its settings, as format 1 read it."""


class Tokenizer(abc.ABC):
    kind: str
    name: str
    vocab_size: int
    eos_id: int
    unknown_id: int | None = None
    start_ids: tuple[int, ...] = ()
    """What the model expects before a document or a prompt, such as Llama's <s>."""
    chat_template: Any = None
    """As in tokenizer_config.json: Jinja source, or a list of named ones."""
    origin = Origin()
    format = FORMAT
    """1 for the tokenizer of a run of that format, which must keep producing the same data."""
    joins_pairs = True
    """False for weights that format 1 trained, on targets that were each tokenized alone."""

    @abc.abstractmethod
    def encode(self, text: str) -> list[int]:
        """The ids of `text`, with nothing added before or after."""

    @abc.abstractmethod
    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`, without special tokens or ids beyond the vocabulary."""

    @abc.abstractmethod
    def token_id(self, piece: str) -> int | None: ...

    @abc.abstractmethod
    def converted(self) -> tuple[tokenizers.Tokenizer, Config]:
        """A new tokenizer.json and tokenizer_config.json that give the same ids."""

    @abc.abstractmethod
    def _pieces(self) -> list[tuple[int, str]]:
        """The vocabulary without special or added tokens."""

    def added_tokens(self) -> dict[int, str]:
        """The tokens that are matched in a text as they are written."""
        return {}

    def role_id(self, role: str) -> int | None:
        """The id of masked_lm's `cls_token` or `mask_token`."""
        ids = map(self.token_id, _USUAL_NAMES[role])
        return next((number for number in ids if number is not None), None)

    def min_vocab_size(self) -> int:
        """The smallest model.vocab_size that works, for text with no other added token."""
        return self.vocab_size

    def own_files(self) -> dict[str, bytes]:
        """What it needs, besides its conversion, to be loaded as the same kind again."""
        return {}

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        """The same ids as `encode`, but faster. Safe to call from many threads."""
        return [np.array(self.encode(text), np.int32) for text in texts]

    def encode_after(self, before: str, before_ids: list[int], text: str) -> list[int]:
        """The ids that continue `before_ids` with `text`, with no space put in between."""
        for start, ids in ((before, before_ids), (_UNMERGED, self.encode(_UNMERGED))):
            joined = self.encode(start + text)
            if joined[: len(ids)] == ids and joined[len(ids) :]:
                return joined[len(ids) :]
        return self.encode(text)

    @functools.cached_property
    def adds_space(self) -> bool:
        """Whether a text gains a space at one end, as with SentencePiece's dummy prefix."""
        spaces = {i for i, piece in self._pieces() if formats.SPACE in piece or piece[:1] == "Ġ"}
        return not spaces.isdisjoint(self.encode("a") + self.encode("0"))

    @functools.cached_property
    def fingerprint(self) -> str:
        """Equal for tokenizers with the same vocabulary, whichever files they came from."""
        described = json.dumps([sorted(self._pieces()), self.encode(PROBE)])
        return hashlib.sha256(described.encode()).hexdigest()[:16]

    def marker(self) -> Config:
        return {"format": self.format, "source": self.kind, "joins_pairs": self.joins_pairs}

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write a run's copy, which both `load_tokenizer` and transformers' AutoTokenizer load."""
        backend, config = self.converted()
        config |= {"chat_template": self.chat_template} if self.chat_template else {}
        origin = vars(self.origin) | {"files": sorted(self.origin.files)}
        marker = self.marker() | ({"origin": origin} if self.origin.files else {})
        contents = {f"{SOURCE_FOLDER}/{name}": data for name, data in self.origin.files.items()}
        contents |= self.own_files() | formats.as_files(backend, config | {"meshpod": marker})
        for name, content in contents.items():
            files.write_bytes(posixpath.join(os.fspath(folder), name), content)

    def _known(self, ids: Iterable[int]) -> list[int]:
        return [int(token) for token in ids if 0 <= token < self.vocab_size]


class Bytes(Tokenizer):
    """Raw UTF-8 bytes, and one more id to end a document."""

    kind, name, vocab_size, eos_id = "bytes", "bytes", 257, 256

    def encode(self, text: str) -> list[int]:
        return list(text.encode())

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def decode(self, ids: Iterable[int]) -> str:
        return bytes(int(token) for token in ids if 0 <= token < 256).decode(errors="replace")

    def token_id(self, piece: str) -> int | None:
        special = formats.UNUSED_BYTES | {"[SEP]": self.eos_id}
        return ord(piece) if len(piece) == 1 and piece.isascii() else special.get(piece)

    def converted(self) -> tuple[tokenizers.Tokenizer, Config]:
        config = {"eos_token": END_TOKENS[0], "split_special_tokens": True}
        return formats.from_bytes(END_TOKENS[0]), config

    def _pieces(self) -> list[tuple[int, str]]:
        return []


class SentencePiece(Tokenizer):
    kind = "sentencepiece"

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

    def converted(self) -> tuple[tokenizers.Tokenizer, Config]:
        # To SentencePiece, a written </s> is only text.
        config = formats.sentencepiece_roles(self._model) | {"split_special_tokens": True}
        return formats.from_sentencepiece(self._model), config

    def own_files(self) -> dict[str, bytes]:
        return {"tokenizer.model": self._model}

    def _pieces(self) -> list[tuple[int, str]]:
        model = self._processor
        ordinary = (i for i in range(self.vocab_size) if not model.is_control(i))
        return [(i, model.id_to_piece(i)) for i in ordinary if i != self.unknown_id]


class HuggingFace(Tokenizer):
    kind = "tokenizer.json"

    def __init__(
        self, name: str, backend: tokenizers.Tokenizer, config: Config, format: int = FORMAT
    ) -> None:
        backend.no_truncation()
        backend.no_padding()
        self.name, self._backend, self.format = name, backend, format
        self._spec = json.loads(backend.to_str())
        self.vocab_size = max(backend.get_vocab().values(), default=-1) + 1
        model = self._spec["model"]
        self.unknown_id = model.get("unk_id", self.token_id(model.get("unk_token") or ""))

        config = formats.portable_config(config, backend)
        if format == 1:
            config.pop("split_special_tokens", None)
        backend.encode_special_tokens = bool(config.get("split_special_tokens"))
        ends = [config.get("eos_token"), config.get("sep_token"), *END_TOKENS]
        if format > 1 and ends[1] and formats.framing(backend)[1] == (self.token_id(ends[1]),):
            ends.pop(0)  # BERT's texts end with [SEP], even where it has an eos_token
        end = next((token for token in ends if token and self.token_id(token) is not None), None)
        if end is None:
            raise UserError(
                f"{name} has no token to end a document. Name one as eos_token in a {CONFIG} "
                "beside it."
            )
        self.eos_id = backend.get_vocab()[end]
        self.chat_template = config.pop("chat_template", None)
        if isinstance(named := self.chat_template, dict):  # as transformers holds several
            self.chat_template = [{"name": name, "template": named[name]} for name in named]
        self._config = formats.roles(backend, end) | config
        self.start_ids = self._start_ids()
        self._lock = threading.Lock()

    def encode(self, text: str) -> list[int]:
        return self._backend.encode(text, add_special_tokens=False).ids

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        with self._lock:
            fast = self._fast
        if fast:
            return fast.encode_batch(texts)
        batch = self._backend.encode_batch_fast(list(texts), add_special_tokens=False)
        return [np.array(encoding.ids, np.int32) for encoding in batch]

    @functools.cached_property
    def _fast(self) -> Encoder | None:
        translation = translate(self._spec, self._backend.encode_special_tokens)
        return Encoder(self._backend, translation) if translation else None

    def decode(self, ids: Iterable[int]) -> str:
        return self._backend.decode(self._known(ids))

    def token_id(self, piece: str) -> int | None:
        return self._backend.token_to_id(piece)

    def converted(self) -> tuple[tokenizers.Tokenizer, Config]:
        return tokenizers.Tokenizer.from_str(self._backend.to_str()), dict(self._config)

    def role_id(self, role: str) -> int | None:
        stated = self._config.get(role) if self.format > 1 else None
        return self.token_id(stated) if stated else super().role_id(role)

    def min_vocab_size(self) -> int:
        """Publishers add tokens, such as one for padding, and leave the embedding as it was."""
        roles = (self.role_id(role) or 0 for role in _USUAL_NAMES)
        return 1 + max(self.eos_id, *self.start_ids, *roles, *(n for n, _ in self._pieces()))

    def added_tokens(self) -> dict[int, str]:
        split = self._backend.encode_special_tokens
        added: list[dict[str, Any]] = self._spec["added_tokens"]
        return {t["id"]: t["content"] for t in added if not (split and t["special"])}

    def _pieces(self) -> list[tuple[int, str]]:
        added = self._backend.get_added_tokens_decoder()
        return [(i, piece) for piece, i in self._backend.get_vocab().items() if i not in added]

    def _start_ids(self) -> tuple[int, ...]:
        before, after = formats.framing(self._backend)
        if self.format == 1:
            return () if after else before[:1]
        # An encoder's [CLS] opens a sequence, which masked_lm builds itself, and not a document.
        like_roberta = "bos_token" not in self._config and self.token_id("<mask>") is not None
        return () if after and ("cls_token" in self._config or like_roberta) else before
