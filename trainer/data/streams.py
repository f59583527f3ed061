"""From a file's bytes to numbered lines: compression, encodings, line ends and the size limit."""

import bz2
import codecs
import contextlib
import dataclasses
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Iterator, Mapping
from typing import IO, Any

from trainer.config.data import Reading
from trainer.errors import UserError
from trainer.io import files, tfrecord

COMPRESSIONS = {
    "gzip": re.compile(rb"\x1f\x8b\x08"),
    "bzip2": re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P)"),
    "xz": re.compile(rb"\xfd7zXZ\x00"),
    "zstd": re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"),
}
MARKS = {  # UTF-32's marks begin like UTF-16's, so they come first
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
HEAD = 4096
QUOTED = re.compile(r'(?<![^,;|\t\r\n])"[^"]*(""[^"]*)*("|\Z)')  # a field of a CSV
# Bytes that do not decode become half a surrogate pair, which no real text holds. The line that
# they are on is then known, and reading can go on.
codecs.register_error("meshpod-mark", lambda error: ("\udcff", error.end))  # type: ignore[attr-defined]


class BadInput(UserError):
    """A raw file cannot be read."""


class UnusableRow(Exception):
    """A row lacks a required field, or has a bad value."""


@dataclasses.dataclass(frozen=True)
class BadRow:
    """Takes the place of an unreadable row, so that the caller can fail or count it."""

    number: int
    problem: str


def find_key(row: Mapping[str, Any], wanted: str) -> str | None:
    """The row's key of this name, in any case."""
    if wanted in row:
        return wanted
    return next((key for key in row if key.casefold() == wanted.casefold()), None)


def option(key: str, value: str | None = None) -> str:
    """A reading option as both a flag and a job's key."""
    flag = "--" + key.replace("_", "-")
    if value is None:
        return f"{flag} (in a job, data.{key}=true)"
    return f"{flag} {value} (in a job, data.{key}={value})"


def too_large(reading: Reading) -> str:
    return (
        f"the record is over the limit of {reading.max_record_mb} MB. "
        f"Split it, or raise the limit with {option('max_record_mb', 'N')}."
    )


def is_unicode(text: str) -> bool:
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False


@contextlib.contextmanager
def decompressed(path: str, raw: IO[bytes]) -> Iterator[io.BufferedReader]:
    """The content of `raw`, whose compression is detected from its first bytes, not its name."""
    head = raw.read(12)
    raw.seek(0)
    compression = next((name for name, magic in COMPRESSIONS.items() if magic.match(head)), None)
    stream: Any = raw
    if compression is None or tfrecord.is_header(head):
        yield io.BufferedReader(stream, 1 << 16)
        return
    if compression == "zstd":
        import pyarrow  # unlike zstandard's reader, it notices a truncated stream

        stream = pyarrow.CompressedInputStream(raw, "zstd")
    else:
        opener: Any = {"gzip": gzip.open, "bzip2": bz2.open, "xz": lzma.open}[compression]
        stream = opener(raw)
    try:
        yield io.BufferedReader(stream, 1 << 16)
    except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
        if isinstance(error, ConnectionError | TimeoutError):
            raise
        raise BadInput(
            f"{path} is damaged or truncated ({compression}: {error}). Copy it again."
        ) from None


def head(file: files.File, reading: Reading) -> bytes:
    """The start of a file's content, with all of its first line unless that is over the limit."""
    with files.open_binary(file) as raw, decompressed(file.path, raw) as stream:
        start = stream.read(HEAD)
        if b"\n" not in start:
            start += stream.readline(reading.max_record_mb << 20)
        return start + stream.read(3)  # the rest of an LF in UTF-16 or UTF-32


def encoding_of(start: bytes, reading: Reading) -> str:
    for mark, encoding in MARKS.items():
        if start.startswith(mark):
            return encoding
    if reading.encoding:
        return reading.encoding
    start = start[:HEAD]
    even, odd = start[0::2].count(0), start[1::2].count(0)
    if max(even, odd) > max(len(start) // 16, 8 * min(even, odd)):
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"


def ends_lines_with_cr(start: str, quoted: bool) -> bool:
    """Whether lines end with CR, as on classic Mac OS. `quoted` fields may hold line ends."""
    start = QUOTED.sub("", start.removeprefix("\ufeff")) if quoted else start
    return "\r" in start and "\n" not in start


def lines(
    stream: io.BufferedReader, encoding: str, reading: Reading, cr: bool = False
) -> Iterator[tuple[int, str] | BadRow]:
    """Each line with its number. LF ends one, and with `cr` so does CR.

    Otherwise a CR inside a line is text, as are a form feed, U+0085, U+2028 and the like.
    """
    text = io.TextIOWrapper(stream, encoding, errors="meshpod-mark", newline=None if cr else "\n")
    limit = reading.max_record_mb << 20
    number = 0
    while line := text.readline(limit + 2):
        number += 1
        if len(line) > limit and len(line.removesuffix("\n").removesuffix("\r")) > limit:
            yield BadRow(number, too_large(reading))
            if not reading.skip_bad:
                return  # a reader that looks ahead must not read the rest of it
            while line and line[-1] != "\n":
                line = text.readline(1 << 20)
        elif "\0" in line:
            yield BadRow(
                number,
                "it holds NUL bytes, so it is not text. Unpack an archive first; for UTF-16 "
                f"with no byte-order mark, add {option('encoding', 'utf-16-le')}.",
            )
        elif not is_unicode(line):
            yield BadRow(
                number,
                f"it is not valid {encoding}. If the file has a legacy encoding, name it, "
                f"as in {option('encoding', 'cp1252')}.",
            )
        else:  # concatenated files have byte-order marks in the middle too
            yield number, line.removeprefix("\ufeff").strip("\r\n")
