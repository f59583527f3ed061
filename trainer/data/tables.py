"""TSV and CSV: the delimiter, the header and the width of a row."""

import collections
import csv
import itertools
import re
from collections.abc import Iterator, Sequence

from trainer.config.data import Reading
from trainer.data.streams import BadInput, BadRow, option, too_large
from trainer.io.console import warn

Lines = Iterator[tuple[int, str] | BadRow]
Row = tuple[int, list[str]]
Cells = Iterator[Row | BadRow]

DELIMITERS = {"\t": "tab", ",": "','", ";": "';'", "|": "'|'"}
LOOK_AHEAD = 20
PROSE = re.compile(r"[.?!]$|.{64}")  # a cell that is not a column's name
INPUTS = "input|source|src|prompt|question|instruction|article"
TARGETS = "target|tgt|output|completion|response|answer|summary"
# A first row made only of these is a header, whatever the keys are.
USUAL_NAMES = re.compile(rf"({INPUTS}|{TARGETS}|label|text|sentence|id)s?([ _]?(text|\d))?")
CSV_QUOTED = re.compile(r'"[^"]*(""[^"]*)+"')


def table_rows(
    path: str, lines: Lines, kind: str, reading: Reading, prompts: bool, known: Sequence[str]
) -> Iterator[tuple[int, dict[str, str]] | BadRow]:
    """Each row by column number ("1", "2") and, where the table has them, by column name.

    `kind` is csv, tsv, or tabbed for text that may have tabs. Rows of `prompts` may be short.
    A header is told by the names in `reading`, and in a real table by the `known` ones too.
    """
    usual = reading.text_key, reading.input_key, reading.target_key
    keys = {key.casefold() for key in (*usual, *(known if kind != "tabbed" else ()))}
    keys = {key for key in keys if not key.isdecimal()} | ({"prompt"} if prompts else set())
    lines = itertools.dropwhile(lambda line: not _text(line).strip(), lines)
    start = list(itertools.islice(lines, LOOK_AHEAD))
    delimiter = reading.delimiter or (_csv_delimiter(start, keys) if kind == "csv" else "\t")
    if hint := start and re.fullmatch("sep=(.)", _text(start[0])):  # Excel's own first line
        delimiter, start = reading.delimiter or hint[1], start[1:]
    lines = itertools.chain(start, lines)
    plain = kind != "csv" and delimiter == "\t"  # where quotes are ordinary characters
    top = next((cells for line in start if len(cells := _text(line).split(delimiter)) > 1), [])
    spaced = _is_header(top, keys) and any(cell.startswith(" ") for cell in top[1:])
    rows = _split(path, lines) if plain else _parse_csv(lines, delimiter, spaced, reading)
    rows = (row for row in rows if isinstance(row, BadRow) or "".join(row[1]).strip())

    first = list(itertools.islice(rows, LOOK_AHEAD))
    readable = [row for row in first if not isinstance(row, BadRow)]
    if not readable:
        yield from (row for row in first if isinstance(row, BadRow))
        if len(first) == LOOK_AHEAD:
            raise BadInput(f"{path}: none of its first {LOOK_AHEAD} rows can be read.")
        return
    if plain and all(re.fullmatch('".*"', cell) for _, cells in readable for cell in cells):
        _warn_of_quotes(path)
    names = _header(readable, reading, keys)
    if names is None:
        widths = collections.Counter(_filled(cells) for _, cells in readable)
        width = max(widths, key=lambda width: (width > 1, widths[width], -width))
        if not (reading.delimiter or hint) and (kind == "csv" or (kind, width) == ("tsv", 1)):
            _check_delimiter(path, readable, delimiter, refuse=width == 1 and not prompts)
        if reading.header is None:
            _warn_of_missed_header(path, readable, keys)
        columns = [reading.input_key, reading.target_key] if width == 2 else []
        if width == 1 and kind == "csv":  # in a TSV, it more likely means that the tabs were lost
            columns = [reading.text_key]
    else:
        columns = [name.strip().strip('"') for name in names[1]]
        width = _filled(columns)
        first = [row for row in first if isinstance(row, BadRow) or row[0] > names[0]]
        for key in keys:
            if [name.casefold() for name in columns].count(key) > 1:
                raise BadInput(f'{path}, line {names[0]}: two columns are "{key}". Rename one.')
        if kind == "tabbed" and width == 1 and reading.header is None:
            warn(f"{path}, line {names[0]}: read as a header. If it is a prompt, add --no-header.")

    numbers = [str(column + 1) for column in range(width)]
    for row in itertools.chain(first, rows):
        if isinstance(row, BadRow):
            yield row
            continue
        number, cells = row
        if names and cells == names[1]:  # the header again, in concatenated tables
            continue
        if not _filled(cells) <= width <= len(cells):
            if not prompts or (names and len(cells) > width):
                yield BadRow(number, _wrong_width(cells, width, delimiter))
                continue
            if not names:
                warn(
                    f"{path}: only some lines have a {DELIMITERS.get(delimiter, delimiter)}, and "
                    f"their prompts end there. For one prompt per line, add --format text."
                )
        named = dict(itertools.zip_longest(columns, cells[: len(columns)], fillvalue=""))
        yield number, named | dict(zip(numbers, cells, strict=False))


def _text(line: tuple[int, str] | BadRow) -> str:
    return "?" if isinstance(line, BadRow) else line[1]


def _filled(cells: list[str]) -> int:
    """A row's width without the empty cells that spreadsheets leave at its end."""
    return max((index + 1 for index, cell in enumerate(cells) if cell.strip()), default=0)


def _names(cells: list[str]) -> list[str]:
    return [cell.strip().strip('"').casefold() for cell in cells if cell.strip()]


def _is_header(cells: list[str], keys: set[str]) -> bool:
    names = _names(cells)
    names_a_key = not keys.isdisjoint(names) and not any(map(PROSE.search, names))
    return names_a_key or (bool(names) and all(map(USUAL_NAMES.fullmatch, names)))


def _header(rows: list[Row], reading: Reading, keys: set[str]) -> Row | None:
    if reading.header is not None:
        return rows[0] if reading.header else None
    widest = max(_filled(cells) for _, cells in rows)
    for number, cells in rows:
        if _is_header(cells, keys):
            return number, cells
        if len(_names(cells)) > 1 or widest == 1:  # otherwise, it may be a title above the header
            return None
    return None


def _warn_of_missed_header(path: str, rows: list[Row], keys: set[str]) -> None:
    (number, top), *_ = rows
    first, *others = (all(cell.strip().isidentifier() for cell in cells) for _, cells in rows)
    if top == ["0", "1"] or (first and len(others) > 1 and not any(others)):  # 0,1 is pandas's
        warn(
            f"{path}, line {number}: read as data, though it may name the columns. "
            f"If it does, add {option('header')}."
        )
    elif others and _filled(top) < min(_filled(cells) for _, cells in rows[1:]):
        warn(f"{path}, line {number}: read as data, though it may be a title. If it is, remove it.")
    elif late := next((n for n, cells in rows if keys.issuperset(_names(cells))), None):
        warn(
            f"{path}, line {late}: read as data, though it may name the columns. "
            "If it does, remove the lines above it."
        )


def _warn_of_quotes(path: str) -> None:
    warn(
        f"{path}: fields are quoted as in a CSV, and a TSV keeps quotes as text. To remove them, "
        f"add {option('format', 'csv')} and {option('delimiter', 'tab')}."
    )


def _csv_delimiter(start: list[tuple[int, str] | BadRow], keys: set[str]) -> str:
    """A comma, unless the header shows another: much of Europe saves CSV with semicolons."""
    for line in start:
        splits = {delimiter: _text(line).split(delimiter) for delimiter in (",", ";", "\t", "|")}
        for delimiter, cells in splits.items():
            if len(cells) > 1 and _is_header(cells, keys):
                return delimiter
        if _is_header([_text(line)], keys) or any(len(_names(c)) > 1 for c in splits.values()):
            break  # otherwise, it may be a title above the header
    return ","


def _check_delimiter(path: str, rows: list[Row], delimiter: str, refuse: bool) -> None:
    for other, name in DELIMITERS.items():
        if other != delimiter and all(other in "".join(cells) for _, cells in rows):
            fix = f"each has a {name}. If that divides them, add {option('delimiter', name)}."
            if refuse:
                raise BadInput(
                    f"{path}, line {rows[0][0]}: the rows have no {DELIMITERS[delimiter]} between "
                    f"fields, but {fix} For one document per line, add {option('format', 'text')}."
                )
            warn(f"{path}: the rows are divided at each {DELIMITERS[delimiter]}, but {fix}")


def _wrong_width(cells: list[str], width: int, delimiter: str) -> str:
    name = DELIMITERS.get(delimiter, repr(delimiter))
    if len(cells) == 1:
        return f"it has no {name}, where the other rows have {width} fields."
    return (
        f"it has {len(cells)} fields, where the table has {width}. Look for a stray {name}, "
        f"or name another delimiter with {option('delimiter', 'C')}."
    )


def _split(path: str, lines: Lines) -> Cells:
    for line in lines:
        if isinstance(line, BadRow):
            yield line
            continue
        cells = line[1].split("\t")
        if '""' in line[1] and any(map(CSV_QUOTED.fullmatch, cells)):
            _warn_of_quotes(path)
        yield line[0], cells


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
            if "new-line character" in str(error):
                problem = (
                    "it has a carriage return (CR) outside quotes, which may be text or the end "
                    "of a row. Put the field in quotes, or end every row in the same way."
                )
            yield error.args[0] if isinstance(error.args[0], BadRow) else BadRow(line[0], problem)
