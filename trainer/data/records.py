"""From rows of named values to the fields that an objective needs."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, TypeVar

import numpy as np

from trainer.config.data import HUB_PREFIX, Reading
from trainer.data.chat.messages import MESSAGE_KEYS, is_listed
from trainer.data.readers import Input
from trainer.data.streams import (
    BadInput,
    BadRow,
    UnusableRow,
    find_key,
    is_unicode,
    option,
    too_large,
)
from trainer.data.tables import INPUTS, TARGETS
from trainer.errors import UserError, suggestion
from trainer.io import files
from trainer.io.console import warn

Kind = Literal["text", "pairs", "masked", "chat", "preference"]
Field = str | np.ndarray  # text, or ids that another tool made
Record = tuple[Field, ...]
T = TypeVar("T")

FIELDS: dict[Kind, tuple[str, ...]] = {
    "text": ("text",),
    "pairs": ("input", "target"),
    "masked": ("tokens", "token_types", "predicted_positions", "targets", "next_sentence"),
    "chat": ("prompt", "rest", "mask"),
    "preference": ("prompt", "chosen", "rejected"),
}
NOT_IDS = ("token_types", "predicted_positions", "next_sentence", "mask")
BERT_FEATURES = (
    "input_ids",
    "input_mask",
    "segment_ids",
    "masked_lm_positions",
    "masked_lm_ids",
    "masked_lm_weights",
    "next_sentence_labels",
)


def raw_files(paths: Sequence[str]) -> list[files.File]:
    """The raw files under `paths`, in order. A Hugging Face data set counts as one."""
    found = []
    for path in paths:
        if path.startswith(HUB_PREFIX):
            found.append(files.File(path, 0))
        elif raw := files.raw_only(files.expand(path)):
            found += raw
        else:
            raise UserError(f"{path} is already prepared. Name raw files here.")
    return found


def detect_kind(paths: Sequence[files.File], reading: Reading) -> Kind:
    """What the first row holds."""
    for file in paths:
        source = Input(file, reading)
        with contextlib.closing(source.rows()) as rows:  # type: ignore[type-var]
            checked = (skip(source, r) if isinstance(r, BadRow) else r for r in rows)
            row = next((r[1] for r in checked if not isinstance(r, BadRow)), None)
        if row is None:
            continue
        if "masked_lm_positions" in row:
            return "masked"
        if find_key(row, reading.text_key) is not None:
            return "text"
        narrow_table = source.format in ("tsv", "csv") and "3" not in row
        is_pair = narrow_table and not any(map(is_listed, row.values()))
        if not (is_pair or find_key(row, reading.target_key)):
            if find_key(row, "chosen") and find_key(row, "rejected"):
                return "preference"
            if any(find_key(row, key) for key in MESSAGE_KEYS):
                return "chat"
        has_side = find_key(row, reading.input_key) or find_key(row, reading.target_key)
        return "pairs" if narrow_table or has_side else "text"
    return "text"


def read_records(source: Input, kind: Kind, vocab_size: int) -> Iterator[Record | BadRow]:
    """Text, pairs or BERT's features. `trainer.data.chat` reads the other kinds."""
    reading = source.reading
    if kind == "pairs" and source.format == "text" and not reading.format:
        source.format = "tsv"  # pairs are often saved as train.txt
    for row in source.rows():
        if isinstance(row, BadRow):
            yield skip(source, row)
            continue
        number, values = row
        try:
            if kind == "text":
                record: Record = (_field(values, "text_key", reading),)
            elif kind == "pairs":
                record = _pair(values, source)
            else:
                record = _masked(values)
            for name, field in zip(FIELDS[kind], record, strict=True):
                if not isinstance(field, str) and len(field) and name != "predicted_positions":
                    _check_ids(field, vocab_size)
            yield record
        except UnusableRow as problem:
            yield skip(source, BadRow(number, str(problem)))


def skip(source: Input, row: BadRow) -> BadRow:
    """A bad row is an error, unless `skip_bad` is set."""
    if source.reading.skip_bad:
        return row
    raise BadInput(
        f"{source.location(row.number)}: {row.problem}\n"
        f"To skip and count such rows, add {option('skip_bad')}."
    )


def read_prompts(path: str, reading: Reading | None = None) -> list[str]:
    """The inputs in a test file: each line or row's first field, with any target left out."""
    return read_inputs(path, reading or Reading(), prompt_of)


def read_inputs(
    path: str,
    reading: Reading,
    parse: Callable[[Mapping[str, Any], Input], T],
    columns: Sequence[str] = (),
) -> list[T]:
    prompts = []
    for file in raw_files([path]):
        source = Input(file, reading)
        if source.format == "text" and not (reading.format or reading.document):
            source.format = "tabbed"
        for row in source.rows(prompts=True, columns=columns):
            if isinstance(row, BadRow):
                raise BadInput(f"{source.location(row.number)}: {row.problem}")
            number, values = row
            try:
                prompts.append(parse(values, source))
            except UnusableRow as problem:
                raise BadInput(f"{source.location(number)}: {problem}") from None
    if not prompts:
        raise UserError(f"{path} holds no prompts. Write one per line.")
    return prompts


def prompt_of(row: Mapping[str, Any], source: Input) -> str:
    key = _prompt_key(row, source)
    if not find_key(row, key) and any(find_key(row, name) for name in MESSAGE_KEYS):
        raise UnusableRow("it holds a conversation. Add --chat.")
    prompt = _field(row, "input_key", source.reading, key)
    if not isinstance(prompt, str):
        raise UnusableRow(f"{key} holds ids, where a prompt must be text.")
    if not prompt.strip():
        warn(f"{source.path} has empty prompts. Check its columns or keys.")
    return prompt


def _prompt_key(row: Mapping[str, Any], source: Input) -> str:
    reading = source.reading
    if reading.input_key != "input" and source.format != "text":
        return reading.input_key  # the user named it, so no other will do
    keys = (reading.input_key, "prompt", reading.text_key)
    if key := next((key for key in keys if find_key(row, key)), None):
        return key
    if "1" not in row:
        return reading.input_key
    _check_order(row, source)
    return "1"


def _check_order(row: Mapping[str, Any], source: Input) -> None:
    """Columns are taken in order, unless the first one's name shows that it is not an input."""
    first = next(iter(row))
    fix = f"Name the input's column with {option('input_key', 'NAME')}."
    if first.casefold() in ("", "id", "ids", "index"):
        raise UnusableRow(f'the first column, "{first}", numbers the rows. {fix}')
    if re.match(TARGETS, first, re.I) and any(re.match(INPUTS, name, re.I) for name in row):
        warn(f'{source.path}: the first column, "{first}", is used as the input. {fix}')


def _field(row: Mapping[str, Any], setting: str, reading: Reading, name: str = "") -> Field:
    name = name or getattr(reading, setting)
    key = find_key(row, name)
    if key is None:
        named = [key for key in row if not key.isdecimal()]
        raise UnusableRow(
            f'there is no key or column "{name}". {suggestion(name, named or row or ["(none)"])} '
            f"Name it with {option(setting, 'NAME')}."
        )
    value = row[key]
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], bytes):
        value = value[0]  # a TFRecord's feature is always a list
    if isinstance(value, bytes):
        try:
            value = value.decode(reading.encoding or "utf-8")
        except UnicodeError:
            fix = option("encoding", "cp1252")
            raise UnusableRow(f'"{key}" is not UTF-8. Name its encoding, as in {fix}.') from None
    if value is None or value == []:
        return ""
    if isinstance(value, str):
        if len(value) > reading.max_record_mb << 20:
            raise UnusableRow(too_large(reading))
        if not is_unicode(value):
            raise UnusableRow(f'"{key}" holds half of a surrogate pair, which is not a character.')
        return value
    return _integers(key, value)


def _integers(key: str, value: Any) -> np.ndarray:
    if isinstance(value, list) and set(map(type, value)) <= {int}:
        with contextlib.suppress(OverflowError):
            return np.array(value, np.int64)
    raise UnusableRow(f'"{key}" is neither text nor a list of token ids: {str(value)[:40]}.')


def _check_ids(ids: np.ndarray, vocab_size: int) -> None:
    if ids.min() < 0 or ids.max() >= vocab_size:
        raise UnusableRow(
            f"it holds the id {ids.min() if ids.min() < 0 else ids.max()}, outside the vocabulary "
            f"of {vocab_size:,}. Use the tokenizer and model that the file was made for."
        )


def _pair(row: Mapping[str, Any], source: Input) -> Record:
    reading = source.reading
    names = [reading.input_key, reading.target_key]
    if source.format in ("tsv", "csv"):
        if "2" not in row:
            divider = "tab" if source.format == "tsv" else "comma"
            raise UnusableRow(
                f"it has no {divider} between an input and a target. Name another delimiter "
                f"with {option('delimiter', 'C')}, or a column of documents with --text-key."
            )
        defaults = names == ["input", "target"]
        if "3" not in row and defaults and not all(find_key(row, name) for name in names):
            first, second = [*row][:2]  # two columns under other names are taken in order
            swapped = find_key(row, names[1]) == first or find_key(row, names[0]) == second
            names = ["2", "1"] if swapped else ["1", "2"]
            if not swapped:
                _check_order(row, source)
    return _field(row, "input_key", reading, names[0]), _field(row, "target_key", reading, names[1])


def _masked(row: Mapping[str, Any]) -> Record:
    """BERT's features without their padding."""
    if missing := [name for name in BERT_FEATURES if not isinstance(row.get(name), list)]:
        raise UnusableRow(f"it lacks BERT's feature {missing[0]}.")
    weights = row["masked_lm_weights"]
    ids, mask, types, positions, targets, label = (
        _integers(name, row[name]) for name in BERT_FEATURES if name != "masked_lm_weights"
    )
    if not (len(ids) == len(mask) == len(types) and len(positions) == len(targets) == len(weights)):
        raise UnusableRow("its features differ in length.")
    length = int(np.count_nonzero(mask))
    if not length or not mask[:length].all():
        raise UnusableRow("input_mask must be ones, then zeros.")
    if len(label) != 1 or any(value not in (0, 1) for value in (*weights, *label, *set(types))):
        raise UnusableRow("segment_ids, masked_lm_weights and next_sentence_labels must be 0 or 1.")
    predicted = np.array(weights) > 0
    if ((positions[predicted] < 0) | (positions[predicted] >= length)).any():
        raise UnusableRow(f"a masked position lies outside its {length} tokens.")
    return ids[:length], types[:length], positions[predicted], targets[predicted], label
