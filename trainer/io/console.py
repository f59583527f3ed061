"""Text for a person. Messages go to stderr, because stdout is for results."""

import contextlib
import functools
import logging
import sys
from collections.abc import Iterator, Sequence
from typing import Any


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


@functools.cache
def warn(message: str) -> None:
    """Each warning is printed only once, however often its cause is seen."""
    say(message)


@contextlib.contextmanager
def preserving_logging() -> Iterator[None]:
    """Orbax configures a root logger that has no handler, which disables `logging.basicConfig`."""
    with contextlib.ExitStack() as restore:
        if not logging.root.handlers and (default := logging.lastResort):
            logging.root.addHandler(default)
            restore.callback(logging.root.removeHandler, default)
        yield


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """The lines of a table. A cell cannot send control characters to the terminal."""
    cells = [[text if text.isprintable() else repr(text) for text in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


@contextlib.contextmanager
def importing_quietly() -> Iterator[None]:
    """transformers would warn that PyTorch is missing, which no tokenizer or template needs."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)


def table(facts: dict[str, Any]) -> str:
    lines = {name: value for name, value in facts.items() if value is not None}
    width = max(map(len, lines))
    return "\n".join(
        f"{_label(name):<{width}}  {f'{value:,}' if type(value) is int else value}"
        for name, value in lines.items()
    )


def _label(name: str) -> str:
    """A key such as `peak_bytes` reads as words. A task's `arc_easy/acc` is a name, and stays."""
    return name.replace("_", " ") if name.isidentifier() else name
