"""TSV and CSV: the delimiter, the header and the width of a row."""

import collections
import csv
import functools
import itertools
import re
from collections.abc import Iterator

import click

from trainer.data.config import Reading
from trainer.data.streams import BadInput, BadRow, option, too_large

Lines = Iterator[tuple[int, str] | BadRow]
Cells = Iterator[tuple[int, list[str]] | BadRow]

DELIMITERS = {"\t": "tab", ",": "','", ";": "';'", "|": "'|'"}
LOOK_AHEAD = 20
PROSE = re.compile(r"[.?!]$|.{64}")  # a cell that is not a column's name
# A first row made only of these is a header, whatever the keys are.
USUAL_NAMES = re.compile(
    r"(input|target|source|output|prompt|completion|response|question|answer|instruction|label"
    r"|text|src|tgt|article|summary|sentence|id)s?([ _]?(text|\d))?"
)


def table_rows(
    path: str, lines: Lines, kind: str, reading: Reading, ragged: bool = False
) -> Iterator[tuple[int, dict[str, str]] | BadRow]:
    """Each row by column number ("1", "2") and, where the table has them, by column name."""
    lines = itertools.dropwhile(lambda line: not _text(line).strip(), lines)
    start = list(itertools.islice(lines, LOOK_AHEAD))
    delimiter = reading.delimiter or ("\t" if kind == "tsv" else _csv_delimiter(start, reading))
    if start and (hint := re.fullmatch("sep=(.)", _text(start[0]))):  # Excel's own first line
        delimiter, start = reading.delimiter or hint[1], start[1:]
    lines = itertools.chain(start, lines)
    plain = kind == "tsv" and delimiter == "\t"  # where quotes are ordinary characters
    top = _text(start[0]).split(delimiter) if start else []
    spaced = _names_a_key(top, reading) and any(cell.startswith(" ") for cell in top[1:])
    rows = _split(lines) if plain else _parse_csv(lines, delimiter, spaced, reading)
    rows = (row for row in rows if isinstance(row, BadRow) or "".join(row[1]).strip())

    first = list(itertools.islice(rows, LOOK_AHEAD))
    readable = [row for row in first if not isinstance(row, BadRow)]
    if not readable:
        yield from (row for row in first if isinstance(row, BadRow))
        if len(first) == LOOK_AHEAD:
            raise BadInput(f"{path}: none of its first {LOOK_AHEAD} rows can be read.")
        return
    if plain and all(re.fullmatch('".*"', cell) for _, cells in readable for cell in cells):
        _warn(
            f"{path}: every field is in quotes, which a TSV keeps as text. To remove them, add "
            f"{option('format', 'csv')} and {option('delimiter', 'tab')}."
        )
    names = _header(readable, reading)
    if names is None:
        widths = collections.Counter(_filled(cells) for _, cells in readable)
        width = max(widths, key=lambda width: (width > 1, widths[width], -width))
        if width == 1 and not (ragged or reading.delimiter):
            _refuse_other_delimiter(path, readable, delimiter)
        if reading.header is None and _first_row_stands_out(readable):
            _warn(
                f"{path}, line {readable[0][0]}: read as data, though it may name the columns. "
                f"If it does, add {option('header')}."
            )
        columns = [reading.input_key, reading.target_key] if width == 2 else []
        if width == 1 and kind == "csv":  # in a TSV, it more likely means that the tabs were lost
            columns = [reading.text_key]
    else:
        columns = [name.strip().strip('"') for name in names[1]]
        width = _filled(columns)
        first = [row for row in first if isinstance(row, BadRow) or row[0] > names[0]]

    numbers = [str(column + 1) for column in range(width)]
    for row in itertools.chain(first, rows):
        if isinstance(row, BadRow):
            yield row
            continue
        number, cells = row
        if names and cells == names[1]:  # tables that were joined end to end
            continue
        if not (_filled(cells) <= width <= len(cells) or ragged):
            yield BadRow(number, _wrong_width(cells, width, delimiter))
            continue
        named = dict(zip(columns, cells, strict=False))
        yield number, named | dict(zip(numbers, cells, strict=False))


def _text(line: tuple[int, str] | BadRow) -> str:
    return "?" if isinstance(line, BadRow) else line[1]


def _filled(cells: list[str]) -> int:
    """A row's width without the empty cells that spreadsheets leave at its end."""
    return max((index + 1 for index, cell in enumerate(cells) if cell.strip()), default=0)


def _names_a_key(cells: list[str], reading: Reading) -> bool:
    keys = {key.casefold() for key in (reading.text_key, reading.input_key, reading.target_key)}
    names = {cell.strip().strip('"').casefold() for cell in cells}
    return any(not key.isdecimal() for key in keys & names) and not any(map(PROSE.search, names))


def _header(rows: list[tuple[int, list[str]]], reading: Reading) -> tuple[int, list[str]] | None:
    if reading.header is not None:
        return rows[0] if reading.header else None
    widest = max(_filled(cells) for _, cells in rows)
    for number, cells in rows:
        names = [cell.strip().strip('"').casefold() for cell in cells if cell.strip()]
        if all(map(USUAL_NAMES.fullmatch, names)) or _names_a_key(cells, reading):
            return number, cells
        if len(names) > 1 or widest == 1:  # otherwise, it may be a title above the header
            return None
    return None


def _first_row_stands_out(rows: list[tuple[int, list[str]]]) -> bool:
    first, *others = (all(cell.strip().isidentifier() for cell in cells) for _, cells in rows)
    return first and len(others) > 1 and not any(others)


@functools.cache  # a file is read more than once, and once is enough to say it
def _warn(message: str) -> None:
    click.echo(message, err=True)


def _csv_delimiter(start: list[tuple[int, str] | BadRow], reading: Reading) -> str:
    """A comma, unless the header shows another: much of Europe saves CSV with semicolons."""
    for line in start[:1]:
        for delimiter in (",", ";", "\t", "|"):
            if delimiter in _text(line) and _names_a_key(_text(line).split(delimiter), reading):
                return delimiter
    return ","


def _refuse_other_delimiter(path: str, rows: list[tuple[int, list[str]]], delimiter: str) -> None:
    for other, name in DELIMITERS.items():
        if other != delimiter and all(other in cells[0] for _, cells in rows):
            raise BadInput(
                f"{path}, line {rows[0][0]}: the rows have no {DELIMITERS[delimiter]} between "
                f"fields, but each has a {name}. If that divides them, add "
                f"{option('delimiter', name)}. "
                f"For a document a line, add {option('format', 'text')}."
            )


def _wrong_width(cells: list[str], width: int, delimiter: str) -> str:
    name = DELIMITERS.get(delimiter, repr(delimiter))
    if len(cells) == 1:
        return f"it has no {name}, where the other rows have {width} fields."
    return (
        f"it has {len(cells)} fields, where the table has {width}. Look for a stray {name}, "
        f"or name another delimiter with {option('delimiter', 'C')}."
    )


def _split(lines: Lines) -> Cells:
    for line in lines:
        yield line if isinstance(line, BadRow) else (line[0], line[1].split("\t"))


def _parse_csv(lines: Lines, delimiter: str, spaced: bool, reading: Reading) -> Cells:
    """With `spaced`, as when the header reads `id, text`, a space follows each delimiter."""
    limit = reading.max_record_mb << 20
    csv.field_size_limit(max(csv.field_size_limit(), min(2 * limit, 2**31 - 1)))

    def record(first: tuple[int, str]) -> Iterator[str]:
        """The lines of one row, of which the parser takes more while a quote is open."""
        size = 0
        for line in itertools.chain([first], lines):
            if isinstance(line, BadRow):
                raise csv.Error(line)
            size += len(line[1]) + 1
            if size > limit + 1:
                raise csv.Error(BadRow(first[0], too_large(reading)))
            yield line[1] + "\n"

    for line in lines:
        if isinstance(line, BadRow):
            yield line
            continue
        try:
            reader = csv.reader(
                record(line), delimiter=delimiter, skipinitialspace=spaced, strict=True
            )
            yield line[0], next(reader)
        except csv.Error as error:
            problem = (
                f"a quoted field does not end properly ({error}). Double the quotes inside it, "
                f"or name the delimiter with {option('delimiter', 'C')}."
            )
            yield error.args[0] if isinstance(error.args[0], BadRow) else BadRow(line[0], problem)
