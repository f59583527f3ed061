"""Prepared data: Megatron's .bin and .idx, read by range, and our description beside them.

The index is little-endian: HEADER, then each sequence's length (int32), each sequence's offset
in bytes (int64), and each document's first sequence (int64, with one more for the end). A
multimodal index then has each sequence's mode (int8), which is 0 for text.
"""

import hashlib
import json
import struct
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from trainer.errors import UserError
from trainer.io import files
from trainer.io.files import prepared_files

MAGIC = b"MMIDIDX\0\0"
HEADER = struct.Struct("<9sQBQQ")  # magic, version, type, sequences, documents + 1
TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
CHUNK = 1 << 20  # entries of the index in memory at once
SCANNED_BYTES = 64 << 20  # a larger file from another tool is sampled before training


def format_of(kind: str) -> int:
    """Format 2 added conversations and preference pairs. Older releases still read the rest."""
    return 2 if kind in ("chat", "preference") else 1


def token_type(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size < 65500 else "<i4")


def write_index(index: IO[bytes], lengths: IO[bytes], dtype: np.dtype, fields: int) -> None:
    """Write an index from a file of int32 lengths, with `fields` sequences in each document."""
    sequences = lengths.seek(0, 2) // 4

    def chunks() -> Iterator[bytes]:
        lengths.seek(0)
        return iter(lambda: lengths.read(4 * CHUNK), b"")

    code = next(code for code, name in TYPES.items() if np.dtype(name) == dtype)
    index.write(HEADER.pack(MAGIC, 1, code, sequences, sequences // fields + 1))
    index.writelines(chunks())
    offset = 0
    for chunk in chunks():
        sizes = np.frombuffer(chunk, "<i4").astype("<i8") * dtype.itemsize
        ends = offset + np.cumsum(sizes)
        index.write((ends - sizes).tobytes())
        offset = int(ends[-1])
    for first in range(0, sequences + 1, CHUNK * fields):
        stop = min(first + CHUNK * fields, sequences + 1)
        index.write(np.arange(first, stop, fields, dtype="<i8").tobytes())


class Store:
    """A prepared data set. It holds nothing in memory, and any thread may read it."""

    def __init__(self, path: str) -> None:
        tokens_path, index_path, description_path = prepared_files(path)
        self.name = index_path.removesuffix(".idx")
        tokens, index = files.stat(tokens_path), files.stat(index_path)
        if not tokens or not index:
            missing = tokens_path if index else index_path
            raise UserError(f"{missing} is missing. A data set needs both its .bin and its .idx.")
        self._tokens, self._index = tokens, index
        self._read_header()
        self.description = self._read_description(description_path)
        self.kind: str = self.description.get("kind", "text")

    def tokens(self, start: int, stop: int) -> np.ndarray:
        size = self.dtype.itemsize
        data = files.read_range(self._tokens.path, start * size, stop * size)
        return np.frombuffer(data, self.dtype)

    def document_start(self, document: int) -> int:
        """Where a document begins, in tokens. The one past the last begins at the end."""
        return self._sequence_start(self._first_sequence(document) if self._grouped else document)

    def document_starts(self, first: int, stop: int) -> np.ndarray:
        """`document_start` of each of these, in at most two requests."""
        sequences, count = np.arange(first, stop), self.sequence_count
        if self._grouped and not (self.description and self.documents == count):
            sequences = self._entries(HEADER.size + 12 * count, "<i8", first, stop)
        low, high = sequences.item(0), sequences.item(-1)
        if low < 0 or high > count or (np.diff(sequences) < 0).any():
            raise self.disordered()
        offsets = self._entries(HEADER.size + 4 * count, "<i8", low, min(high + 1, count))
        starts = np.append(offsets // self.dtype.itemsize, self.token_count)[sequences - low]
        if starts[0] < 0 or starts[-1] > self.token_count or (np.diff(starts) < 0).any():
            raise self.disordered()
        return starts

    def disordered(self) -> UserError:
        return self._damaged(self._index, "has documents that are out of order")

    def lengths(self, first: int, stop: int) -> np.ndarray:
        """The length of each of these sequences."""
        return self._entries(HEADER.size, "<i4", first, stop)

    def sequences(self, first: int, stop: int) -> list[np.ndarray]:
        ends = np.cumsum(self.lengths(first, stop), dtype=np.int64)
        start = self._sequence_start(first)
        return np.split(self.tokens(start, start + int(ends[-1])), ends[:-1])

    def verify(self) -> None:
        """Look for damage that the sizes do not show, as far as that is cheap."""
        count = min(self.sequence_count, CHUNK)
        sizes = self.lengths(0, count).astype(np.int64) * self.dtype.itemsize
        offsets = self._entries(HEADER.size + 4 * self.sequence_count, "<i8", 0, count)
        table = HEADER.size + 12 * self.sequence_count
        firsts = self._entries(table, "<i8", 0, min(self._bounds, CHUNK))
        if (offsets != np.cumsum(sizes) - sizes).any() or (np.diff(firsts) < 0).any():
            raise self._damaged(self._index, "has lengths and offsets that disagree")
        modes = table + 8 * self._bounds
        if modes < self._index.size and self._entries(modes, "i1", 0, count).any():
            raise UserError(f"{self.name} is multimodal, and only text can be trained on.")
        quick = self._tokens.crc32c is not None or self._tokens.size <= SCANNED_BYTES
        stated = self.description
        if stated and quick and files.checksum(self._tokens) != stated["crc32c"]:
            raise self._damaged(self._tokens, "fails its checksum")

    def sample(self) -> Iterator[tuple[int, np.ndarray]]:
        """Spans of tokens with their offsets: all of a small data set, or 32 of a large one."""
        if self._tokens.size <= SCANNED_BYTES:
            yield 0, self.tokens(0, self.token_count)
            return
        run = 1 << 15
        for start in np.linspace(0, self.token_count - run, 32).astype(np.int64).tolist():
            yield start, self.tokens(start, start + run)

    def digest(self) -> str:
        """A hash of the content that does not depend on the path, and reads little of it."""
        digest = hashlib.sha256(f"{self.documents} {self.token_count} ".encode())
        if self.description:
            digest.update(str(self.description["crc32c"]).encode())
        elif self._tokens.size <= SCANNED_BYTES:
            digest.update(str(files.checksum(self._tokens)).encode())
        else:
            for _, run in self.sample():
                digest.update(run.tobytes())
        return digest.hexdigest()[:16]

    def _read_header(self) -> None:
        index = self._index
        header = files.read_range(index.path, 0, min(HEADER.size, index.size))
        if header.startswith(b"TNTIDX"):
            raise UserError(
                f"{index.path} is in Megatron's `lazy` or `cached` format. Make it again with "
                "`--dataset-impl mmap`, or with `trainer prepare`."
            )
        if len(header) < HEADER.size or not header.startswith(MAGIC):
            raise self._damaged(index, "does not begin as a Megatron index (MMIDIDX) does")
        _, version, code, self.sequence_count, bounds = HEADER.unpack(header)
        expected = HEADER.size + 12 * self.sequence_count + 8 * bounds
        if index.size == HEADER.size - 8 + 12 * self.sequence_count:
            raise UserError(
                f"{index.path} has no table of documents, so it is fairseq's or is truncated. "
                "fairseq's ids are not a tokenizer's: run `trainer prepare` on the text."
            )
        if version != 1 or code not in TYPES:
            raise self._damaged(index, f"has version {version} and type {code}, not integer tokens")
        self.dtype = np.dtype(TYPES[code])
        if index.size not in (expected, expected + self.sequence_count):
            raise self._damaged(index, f"has {index.size:,} bytes instead of {expected:,}")
        self.token_count = 0
        if last := self.sequence_count:
            length = int(self.lengths(last - 1, last)[0])
            self.token_count = self._sequence_start(last - 1) + length
        # Older merges left the table of documents unfinished. Megatron's GPT data set never reads
        # it, and takes each sequence for a document.
        self._bounds = bounds
        ends = [self._first_sequence(document) for document in (0, bounds - 1) if bounds]
        self._grouped = ends == [0, last]
        self.documents = bounds - 1 if self._grouped else last
        expected = self.token_count * self.dtype.itemsize
        if self._tokens.size != expected:
            state = "is truncated" if self._tokens.size < expected else "does not match its index"
            problem = f"{state}: it has {self._tokens.size:,} bytes instead of {expected:,}"
            raise self._damaged(self._tokens, problem)

    def _read_description(self, path: str) -> dict[str, Any]:
        content = files.read_bytes(path)
        if content is None:
            return {}
        try:
            description = json.loads(content)
            if description["format"] > format_of(description.get("kind", "text")):
                raise UserError(f"{self.name} was made by a newer meshpod. Upgrade to read it.")
            counts = description["documents"], description["tokens"]
        except (ValueError, KeyError, TypeError):
            counts = None
        if counts != (self.documents, self.token_count):
            raise UserError(f"{path} does not describe {self.name}.bin. Copy all three again.")
        return description

    def _first_sequence(self, document: int) -> int:
        start = HEADER.size + 12 * self.sequence_count
        sequence = int(self._entries(start, "<i8", document, document + 1)[0])
        if not 0 <= sequence <= self.sequence_count:
            raise self._damaged(self._index, f"places document {document:,} outside the data")
        return sequence

    def _sequence_start(self, sequence: int) -> int:
        if sequence == self.sequence_count:
            return self.token_count
        start = HEADER.size + 4 * self.sequence_count
        offset = int(self._entries(start, "<i8", sequence, sequence + 1)[0])
        if offset < 0 or offset % self.dtype.itemsize:
            raise self._damaged(self._index, f"places sequence {sequence:,} outside the data")
        return offset // self.dtype.itemsize

    def _entries(self, table: int, dtype: str, first: int, stop: int) -> np.ndarray:
        size = np.dtype(dtype).itemsize
        data = files.read_range(self._index.path, table + first * size, table + stop * size)
        return np.frombuffer(data, dtype)

    def _damaged(self, file: files.File, problem: str) -> UserError:
        return UserError(f"{file.path} {problem}. Copy it again, or prepare the data again.")


def is_prepared(path: str) -> bool:
    return files.stat(prepared_files(path)[1]) is not None


def describe(path: str) -> dict[str, Any]:
    """The facts about a prepared data set, for `trainer inspect`."""
    store = Store(str(path))
    facts = {
        "kind": store.kind,
        "documents": store.documents,
        "tokens": store.token_count - store.description.get("masks", 0),
        "dtype": store.dtype.name,
    }
    if not store.description and store.token_count * store.dtype.itemsize <= SCANNED_BYTES:
        facts["largest_id"] = int(store.tokens(0, store.token_count).max(initial=0))
    shown = ["largest_id", "tokenizer", "empty", "skipped", "unknown"]
    if format_of(store.kind) > 1:
        shown += ["chat_template", *["scored"] * (store.kind == "chat")]
    return facts | {key: store.description[key] for key in shown if key in store.description}
