"""Every raw format as numbered rows of named values."""

import io
import json
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any

from trainer.config.data import HUB_PREFIX, Reading
from trainer.data import streams
from trainer.data.streams import BadInput, BadRow, option, too_large
from trainer.data.tables import Lines, table_rows
from trainer.errors import UserError
from trainer.io import files, tfrecord
from trainer.io.console import warn

Rows = Iterator[tuple[int, Mapping[str, Any]] | BadRow]

EXTENSIONS = {
    ".txt": "text",
    ".json": "jsonl",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".csv": "csv",
    ".parquet": "parquet",
    ".tfrecord": "tfrecord",
    ".tfrecords": "tfrecord",
}
UNITS = {"parquet": "row", "hub": "row", "tfrecord": "record"}


def extension(path: str) -> str:
    """A file's extension, ignoring a compression suffix or a shard number."""
    name = re.sub(r"(-\d+-of-\d+)?(\.(gz|gzip|bz2|xz|zst|zstd))?$", "", path.lower())
    return posixpath.splitext(name)[1]


class Input:
    """One raw file, or a Hugging Face data set."""

    def __init__(self, file: files.File, reading: Reading) -> None:
        self.file, self.path, self.reading = file, file.path, reading
        self.format, self.encoding = "hub", "utf-8"
        self._raw: IO[bytes] | None = None
        if not file.path.startswith(HUB_PREFIX):
            start = streams.head(file, reading)
            self.encoding = streams.encoding_of(start, reading)
            self.format = reading.format or self._sniff(start[: streams.HEAD])
            text = start.decode(self.encoding, "replace")
            self._cr = streams.ends_lines_with_cr(text, quoted=self.format == "csv")

    def location(self, number: int) -> str:
        return f"{self.path}, {UNITS.get(self.format, 'line')} {number}"

    def bytes_read(self) -> int:
        return self._raw.tell() if self._raw and not self._raw.closed else 0

    def rows(self, prompts: bool = False, columns: Sequence[str] = ()) -> Rows:
        """With `prompts`, the rows of a table may lack their targets.

        Parquet is read for `columns`, or by default for those of text and pairs.
        """
        if self.format == "hub":
            yield from _arrow_rows(hub_dataset(self.path).with_format("arrow").iter(256))
            return
        with files.open_binary(self.file) as raw:
            self._raw = raw
            if self.format == "parquet":
                yield from self._parquet(raw, columns)
                return
            with streams.decompressed(self.path, raw) as stream:
                if self.format == "tfrecord":
                    yield from self._tfrecord(stream)
                    return
                lines = streams.lines(stream, self.encoding, self.reading, self._cr)
                if self.format in ("text", "tsv", "tabbed"):
                    lines = self._warning_of_cr(lines)
                if self.format == "text":
                    yield from _text(lines, self.reading)
                elif self.format == "jsonl":
                    yield from _json_lines(lines)
                else:
                    yield from table_rows(
                        self.path, lines, self.format, self.reading, prompts, columns
                    )

    def _warning_of_cr(self, lines: Lines) -> Lines:
        """Warns once of a CR inside a line, which could be either text or a line ending."""
        for line in lines:
            if not isinstance(line, BadRow) and "\r" in line[1]:
                warn(
                    f"{self.location(line[0])}: a carriage return (CR) inside a line is kept as "
                    "text. If such CRs end lines, convert the file, as with `tr '\\r' '\\n'`."
                )
                yield line
                break
            yield line
        yield from lines

    def _sniff(self, start: bytes) -> str:
        if tfrecord.is_header(start):
            return "tfrecord"
        if start.startswith(b"PAR1\x15"):
            return "parquet"
        if named := EXTENSIONS.get(extension(self.path)):
            return named
        text = start.decode(self.encoding, "replace").lstrip("\ufeff \t\r\n")
        if text.startswith("<doc id="):
            raise BadInput(
                f"{self.path} is wikiextractor's XML. Run wikiextractor with --json, or keep the "
                f"tags as text with {option('format', 'text')}."
            )
        return "jsonl" if re.match(r'\{\s*"', text) else "text"

    def _tfrecord(self, stream: io.BufferedReader) -> Rows:
        examples = tfrecord.examples(stream, self.reading.max_record_mb << 20)
        for number, example in enumerate(examples, 1):
            if isinstance(example, tfrecord.BrokenFraming):
                raise BadInput(f"{self.location(number)}: {example}. Copy the file again.")
            if isinstance(example, tfrecord.RecordTooLarge):
                yield BadRow(number, too_large(self.reading))
            elif isinstance(example, Exception):
                yield BadRow(number, str(example))
            else:
                yield number, example

    def _parquet(self, raw: IO[bytes], columns: Sequence[str]) -> Rows:
        import pyarrow
        from pyarrow import parquet

        reading = self.reading
        usual = reading.text_key, reading.input_key, reading.target_key
        keys = {key.casefold() for key in columns or usual}
        try:
            file = parquet.ParquetFile(
                raw, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
            )
            names = file.schema_arrow.names
            wanted = [name for name in names if name.casefold() in keys]
            # A key that is missing gets a message that lists every column.
            complete = len(wanted) > 1 or reading.text_key.casefold() in map(str.casefold, wanted)
            groups = range(file.num_row_groups)
            rows = 0
            for group in map(file.metadata.row_group, groups):
                size = max(
                    group.column(c).total_uncompressed_size for c in range(group.num_columns)
                )
                if size > max(group.num_rows, 1) * (reading.max_record_mb << 21):
                    raise BadInput(f"{self.location(rows + 1)} or soon after: {too_large(reading)}")
                rows += group.num_rows
            yield from _arrow_rows(file.iter_batches(64, columns=wanted if complete else None))
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
            raise BadInput(f"{self.path} is not a whole Parquet file: {error}") from None


def hub_dataset(path: str) -> Any:
    """The data set that hf:NAME[:CONFIG][@SPLIT] names, from the cache when offline."""
    try:
        import datasets
    except ImportError:
        raise UserError(f"{path} needs an extra: pip install 'meshpod[datasets]'.") from None

    rest, _, split = path.removeprefix(HUB_PREFIX).partition("@")
    name, _, config = rest.partition(":")
    try:
        return datasets.load_dataset(name, config or None, split=split or "train")
    except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        raise UserError(
            f"Cannot load {path}: {error}\nWrite it as hf:NAME[:CONFIG][@SPLIT]. To work offline, "
            "use it once with a network, then set HF_HUB_OFFLINE=1."
        ) from None


def _arrow_rows(batches: Iterator[Any]) -> Rows:
    return enumerate((row for batch in batches for row in batch.to_pylist()), 1)


def _json_lines(lines: Lines) -> Rows:
    decode = json.JSONDecoder(strict=False).decode  # a raw tab in a string is clear enough
    for line in lines:
        if isinstance(line, BadRow):
            yield line
            continue
        number, text = line
        # Between two objects, a CR can only be the end of a line.
        for part in re.split(r"(?<=\})\s*\r\s*(?=\{\s*\")", text) if "\r" in text else (text,):
            if not part or part.isspace():
                continue
            try:
                row = decode(part)
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", "too deep or too long")
                yield BadRow(number, f"broken JSON ({cause}). {_json_fix(part)}")
                continue
            if isinstance(row, dict):
                yield number, row
            else:
                yield BadRow(number, f"it is not a JSON object. {_json_fix(part)}")


def _json_fix(line: str) -> str:
    array = " `jq -c '.[]'` turns an array into that." if line.lstrip().startswith("[") else ""
    return f"Each line must be one whole object.{array}"


def _text(lines: Lines, reading: Reading) -> Rows:
    unit = reading.document or "line"
    limit = reading.max_record_mb << 20
    held: list[str] = []
    first = size = 0

    def document() -> Iterator[tuple[int, dict[str, str]]]:
        while held and not held[-1].strip():
            held.pop()
        if held:
            yield first, {reading.text_key: "\n".join(held)}
        held.clear()

    for line in lines:
        if isinstance(line, BadRow):
            yield line
            continue
        number, text = line
        blank = not text or text.isspace()
        if unit == "line":
            if not blank:
                yield number, {reading.text_key: text}
        elif blank and (unit == "paragraph" or not size):
            yield from document()
            size = 0
        elif size <= limit:
            first = first if size else number
            size += len(text) + 1
            held.append(text)
            if size > limit:
                held.clear()
                fix = f" For one document per line, add {option('document', 'line')}."
                yield BadRow(first, too_large(reading) + fix)
    yield from document()
