"""Tokenize raw files into a prepared data set, in constant memory, resuming after a kill."""

import collections
import dataclasses
import hashlib
import itertools
import json
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any

import filelock
import google_crc32c
import numpy as np

from trainer.data import readers, store
from trainer.data.conversion import CHAT_KINDS, Conversion, encode_records
from trainer.data.records import FIELDS, NOT_IDS, Record, read_records
from trainer.data.streams import BadInput, BadRow
from trainer.errors import UserError
from trainer.io import files, storage
from trainer.io.console import say
from trainer.io.files import prepared_files
from trainer.io.progress import Progress

BATCH_CHARACTERS = 1 << 19
BATCH_ROWS = 1 << 12
SAVE_SECONDS = 2.0
MAX_WORKERS = 16  # one thread reads for all of them, and cannot feed more
SHOWN_BAD_ROWS = 5
NOUNS = {"text": "documents", "pairs": "pairs", "masked": "masked examples"}
NOUNS |= {"chat": "conversations", "preference": "preference pairs"}


@dataclasses.dataclass
class PrepareState:
    """The position in the input and the totals so far, which is all that resuming needs."""

    key: str
    file: int = 0
    row: int = 0  # rows of that file that are done, bad and empty ones included
    documents: int = 0
    tokens: int = 0
    empty: int = 0
    skipped: int = 0
    unknown: int = 0
    masks: int = 0  # of `tokens`, which counts every stored number, those in conversations' masks
    scored: int = 0  # the ones in those masks
    largest_id: int = 0
    crc32c: int = 0
    shortest: list[int] | None = None  # of each field
    longest: list[int] | None = None


@dataclasses.dataclass
class RecordBatch:
    records: list[Record] = dataclasses.field(default_factory=list)
    file: int = 0  # the reader's position at the end of the batch
    row: int = 0
    bytes_read: int = 0
    empty: int = 0
    skipped: int = 0


Encoded = tuple[RecordBatch, np.ndarray, np.ndarray]  # with concatenated ids and their lengths


def prepare(conversion: Conversion, prefix: str, overwrite: bool = False) -> dict[str, Any]:
    """Write PREFIX.bin, .idx and .meta.json, unless they are up to date. Returns the metadata."""
    key = conversion.key()
    if done := _finished(conversion, key, prefix, overwrite):
        return done
    work = _work_folder(prefix)
    with filelock.FileLock(work / "lock"):
        description = _finished(conversion, key, prefix, overwrite)  # by whoever held the lock
        try:
            description = description or _convert(conversion, key, work, prefix)
        except BadInput:
            shutil.rmtree(work, ignore_errors=True)  # a corrected input starts afresh anyway
            raise
    shutil.rmtree(work, ignore_errors=True)
    return description


def summary(description: dict[str, Any]) -> str:
    kind, tokens = description["kind"], description["tokens"] - description.get("masks", 0)
    empty = "with nothing to learn from" if kind in CHAT_KINDS else "empty"
    scored = f" ({description['scored']:,} scored)" if kind == "chat" else ""
    return (
        f"{description['documents']:,} {NOUNS[kind]}, {tokens:,} tokens{scored}, "
        f"{description['unknown'] / max(tokens, 1):.3%} unknown; dropped {description['empty']:,} "
        f"{empty} and {description['skipped']:,} bad"
    )


def _finished(
    conversion: Conversion, key: str, prefix: str, overwrite: bool
) -> dict[str, Any] | None:
    if overwrite:
        return None
    tokens, index, description = prepared_files(prefix)
    if files.stat(index):
        existing = store.Store(index).description
        if "added_tokens" not in existing:
            key = conversion.key(with_added_tokens=False)
        if existing.get("key") == key:
            return existing
    elif not files.stat(tokens) or files.stat(description):  # absent, or half published by us
        return None
    raise UserError(f"{tokens} holds other data. Choose another output, or add --overwrite.")


def _work_folder(prefix: str) -> Path:
    if storage.in_bucket(prefix):  # an object cannot be appended to
        name = hashlib.sha256(prefix.encode()).hexdigest()[:16]
        folder = Path(tempfile.gettempdir(), f"meshpod-{name}.partial")
    else:
        index = Path(prepared_files(prefix)[1]).expanduser()
        folder = index.with_name(f".{index.stem}.partial")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot write {prefix}: {error.strerror}. Choose another.") from None
    return folder


def _convert(conversion: Conversion, key: str, work: Path, prefix: str) -> dict[str, Any]:
    dtype, fields = store.token_type(conversion.vocab_size), len(FIELDS[conversion.kind])
    state = _resume(work, key, dtype, fields)
    with open(work / "tokens", "ab") as tokens, open(work / "lengths", "a+b") as lengths:
        tokens.truncate(state.tokens * dtype.itemsize)
        lengths.truncate(state.documents * fields * 4)
        saved = time.monotonic()
        with Progress("Tokenizing", sum(file.size for file in conversion.inputs)) as progress:
            for batch, ids, sizes in _encoded(conversion, dataclasses.replace(state)):
                tokens.write(ids.data)
                lengths.write(sizes.data)
                _count(state, (batch, ids, sizes), conversion)
                progress.set(batch.bytes_read)
                if time.monotonic() - saved > SAVE_SECONDS:
                    _save(work, state, tokens, lengths)
                    saved = time.monotonic()
        _save(work, state, tokens, lengths)
        if not state.documents and conversion.chat:
            raise BadInput(
                f"{conversion.inputs[0].path} gave no {NOUNS[conversion.kind]}: {state.empty:,} "
                f"had nothing to learn from and {state.skipped:,} were bad. Check the answers."
            )
        if not state.documents:
            raise BadInput(
                f"{conversion.inputs[0].path} gave no documents: {state.empty:,} were empty and "
                f"{state.skipped:,} were bad. Check the files, and which key holds the text."
            )
        with open(work / "index", "wb") as index:
            store.write_index(index, lengths, dtype, fields)
            _sync(index)

    tokenizer = conversion.tokenizer
    description = {
        "format": store.format_of(conversion.kind),
        "kind": conversion.kind,
        "tokenizer": tokenizer.name,
        "tokenizer_fingerprint": tokenizer.fingerprint,
        "bare_fingerprint": tokenizer.origin.bare_fingerprint,
        "added_tokens": {str(number): token for number, token in tokenizer.added_tokens().items()},
        "start_ids": list(tokenizer.start_ids),
        "end_id": tokenizer.eos_id,
        "joined_pairs": conversion.joins_pairs,
        "chat_template": conversion.template_fingerprint,
        **{name: value for name, value in vars(state).items() if name not in ("file", "row")},
    }
    (work / "description").write_text(json.dumps(description, indent=2))
    # A data set exists once its index does, so the old one is deleted first and the new is last.
    tokens_path, index_path, description_path = prepared_files(prefix)
    if files.stat(index_path):
        storage.remove(storage.path(index_path))
    files.publish(str(work / "description"), description_path)
    files.publish(str(work / "tokens"), tokens_path)
    files.publish(str(work / "index"), index_path)
    return description


def _resume(work: Path, key: str, dtype: np.dtype, fields: int) -> PrepareState:
    try:
        state = PrepareState(**json.loads((work / "tally").read_text()))
        sizes = {"tokens": state.tokens * dtype.itemsize, "lengths": state.documents * fields * 4}
        intact = all((work / name).stat().st_size >= size for name, size in sizes.items())
        if state.key == key and intact:
            say(f"Continuing after {state.documents:,} documents.")
            return state
    except (OSError, ValueError, TypeError):
        pass
    (work / "tally").unlink(missing_ok=True)
    return PrepareState(key)


def _sync(file: IO[bytes]) -> None:
    file.flush()
    os.fsync(file.fileno())


def _save(work: Path, state: PrepareState, *written: IO[bytes]) -> None:
    for file in written:
        _sync(file)
    storage.write_json(storage.path(work / "tally"), vars(state))


def _count(state: PrepareState, encoded: Encoded, conversion: Conversion) -> None:
    (batch, ids, sizes), tokenizer = encoded, conversion.tokenizer
    sizes = sizes.reshape(-1, len(FIELDS[conversion.kind]))
    state.file, state.row = batch.file, batch.row
    state.empty += batch.empty + len(batch.records) - len(sizes)
    state.skipped += batch.skipped
    if not len(sizes):
        return
    state.documents += len(sizes)
    state.tokens += len(ids)
    state.crc32c = google_crc32c.extend(state.crc32c, ids.tobytes())
    state.shortest = np.minimum(sizes.min(0), state.shortest or sizes[0]).tolist()
    state.longest = np.maximum(sizes.max(0), state.longest or sizes[0]).tolist()
    if not all(holds_ids := [name not in NOT_IDS for name in FIELDS[conversion.kind]]):
        is_id = np.repeat(np.tile(holds_ids, len(sizes)), sizes.ravel())
        ids, others = ids[is_id], ids[~is_id]
        if conversion.kind == "chat":
            state.masks += len(others)
            state.scored += int(np.count_nonzero(others))
    state.largest_id = max(state.largest_id, int(ids.max()))
    if tokenizer.unknown_id not in (None, tokenizer.eos_id):
        state.unknown += int(np.count_nonzero(ids == tokenizer.unknown_id))


def _encoded(conversion: Conversion, start: PrepareState) -> Iterator[Encoded]:
    """Batches in order, encoded on every core: the tokenizers release the GIL."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    workers = min(cores or 1, MAX_WORKERS)
    waiting: collections.deque[Future[Encoded]] = collections.deque()
    with ThreadPoolExecutor(workers) as pool:
        for batch in _batches(conversion, start):
            waiting.append(pool.submit(_encode, conversion, batch))
            if len(waiting) > workers + 1:
                yield waiting.popleft().result()
        yield from (future.result() for future in waiting)


def _batches(conversion: Conversion, start: PrepareState) -> Iterator[RecordBatch]:
    batch, characters, shown, left = RecordBatch(), 0, 0, conversion.max_rows
    before = sum(file.size for file in conversion.inputs[: start.file])
    for number, file in enumerate(conversion.inputs[start.file :], start.file):
        source = readers.Input(file, conversion.reading)
        done = start.row if number == start.file else 0
        if conversion.chat:
            records = conversion.chat.read(source, done)
        else:
            records = read_records(source, conversion.kind, conversion.vocab_size)
            records = itertools.islice(records, done, None)
        for row, record in enumerate(itertools.islice(records, left), done + 1):
            left = left and left - 1
            if isinstance(record, BadRow):
                batch.skipped += 1
                if (shown := shown + 1) <= SHOWN_BAD_ROWS:
                    say(f"Skipped {source.location(record.number)}: {record.problem}")
            elif any(isinstance(field, str) and (not field or field.isspace()) for field in record):
                batch.empty += 1
            else:
                batch.records.append(record)
                characters += sum(map(len, record))
            if characters >= BATCH_CHARACTERS or len(batch.records) >= BATCH_ROWS:
                batch.file, batch.row, batch.bytes_read = number, row, before + source.bytes_read()
                yield batch
                batch, characters = RecordBatch(), 0
        before += file.size
        if left == 0:
            break
    batch.file, batch.bytes_read = len(conversion.inputs), before
    yield batch


def _encode(conversion: Conversion, batch: RecordBatch) -> Encoded:
    parts, sizes = encode_records(conversion, batch.records)
    # np.concatenate would give up the GIL for each part, and wait for the reader to hand it back.
    joined = b"".join([np.ascontiguousarray(part, np.int32).data for part in parts])
    ids = np.frombuffer(joined, np.int32).astype(store.token_type(conversion.vocab_size))
    return batch, ids, np.array(sizes, "<i4")
