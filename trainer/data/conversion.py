"""What decides a prepared data set's content, and how its records become ids."""

import dataclasses
import functools
import hashlib
import itertools
import json
from collections.abc import Sequence

import numpy as np

from trainer.config.data import Reading, names_files
from trainer.data import readers, store
from trainer.data.chat.conversations import Conversations
from trainer.data.chat.preferences import Preferences
from trainer.data.records import Kind, Record
from trainer.data.tokenizers import Tokenizer
from trainer.io import files

CHAT_KINDS: dict[str, type[Conversations]] = {"chat": Conversations, "preference": Preferences}


@dataclasses.dataclass(frozen=True)
class Conversion:
    """Everything that decides what a prepared data set holds."""

    inputs: Sequence[files.File]
    reading: Reading
    kind: Kind
    tokenizer: Tokenizer
    vocab_size: int
    for_decoder: bool = False
    """Whether a pair's target will follow its input in one sequence."""
    max_rows: int | None = None
    """For a preview, which reads only the start of the inputs."""

    @functools.cached_property
    def chat(self) -> Conversations | None:
        return CHAT_KINDS[self.kind](self.tokenizer) if self.kind in CHAT_KINDS else None

    @property
    def template_fingerprint(self) -> str | None:
        return (
            self.chat.template.fingerprint if self.chat and self.tokenizer.chat_template else None
        )

    @property
    def joins_pairs(self) -> bool:
        return self.kind == "pairs" and joins_pairs(self.tokenizer, self.for_decoder)

    def key(self, with_added_tokens: bool = True) -> str:
        """A hash of the inputs' content and the settings, which does not depend on paths."""
        contents = [
            (readers.extension(file.path), files.version(file))
            if names_files(file.path)
            else (file.path, readers.hub_dataset(file.path)._fingerprint)
            for file in self.inputs
        ]
        tokenizer = self.tokenizer
        made_by = tokenizer.fingerprint, tokenizer.vocab_size, tokenizer.eos_id, tokenizer.start_ids
        settings = self.reading.model_dump(include=set(Reading.model_fields))
        described = [
            store.format_of(self.kind),
            contents,
            settings,
            self.kind,
            made_by,
            self.vocab_size,
        ]
        if with_added_tokens and tokenizer.format > 1:
            described += sorted(tokenizer.added_tokens().items())
        described += ["joined"] * self.joins_pairs
        described += filter(None, [self.template_fingerprint, self.max_rows])
        return hashlib.sha256(json.dumps(described).encode()).hexdigest()[:16]


def joins_pairs(tokenizer: Tokenizer, for_decoder: bool) -> bool:
    """Whether a target must be tokenized as the rest of its input, and not as a text of its own."""
    return for_decoder and tokenizer.joins_pairs and tokenizer.adds_space


def encode_records(
    conversion: Conversion, records: list[Record]
) -> tuple[list[np.ndarray], list[int]]:
    """The arrays to concatenate, and the length of each sequence that they make."""
    if conversion.chat:
        sequences = list(itertools.chain.from_iterable(conversion.chat.encode(records)))
        return sequences, list(map(len, sequences))
    tokenizer = conversion.tokenizer
    texts = [field for record in records for field in record if isinstance(field, str)]
    encoded = iter(tokenizer.encode_batch(texts))
    start, end = np.array(tokenizer.start_ids, np.int32), np.array([tokenizer.eos_id], np.int32)
    parts, sizes = [], []
    for record in records:
        fields = [next(encoded) if isinstance(field, str) else field for field in record]
        if conversion.joins_pairs and isinstance(record[0], str) and isinstance(record[1], str):
            fields[1] = np.array(tokenizer.encode_after(record[0], fields[0].tolist(), record[1]))
        if conversion.kind != "masked" and not all(map(len, fields)):
            continue  # the tokenizer's normaliser left nothing
        # Ids from another tool already have their separators, and a pair's depend on the model.
        if conversion.kind == "text" and isinstance(record[0], str):
            parts += [start, fields[0], end]
            sizes.append(len(start) + len(fields[0]) + 1)
        else:
            parts += fields
            sizes += map(len, fields)
    return parts, sizes
