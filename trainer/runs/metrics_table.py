"""A run's events in a temporary SQLite file, so that memory does not grow with the run."""

import dataclasses
import json
import math
import sqlite3
import statistics
from collections.abc import Iterable, Iterator
from typing import Any, Self

import click

Event = dict[str, Any]

# The keys of a `step` or `validation` event that every run has.
MEASURES = ("loss", "learning_rate", "gradient_norm", "step_seconds", "tokens_per_second", "mfu")
# Any other number is an extra metric, but for these, whose curves would add nothing.
_NOT_EXTRAS = {*MEASURES, "step", "time", "peak_bytes", "tokens", "perplexity"}
LARGEST_VALUE = 1e40
# A row covers the steps from `reached` to `step`. An attempt's `kept_to` is the earliest step
# from which a later one started.
_SCHEMA = f"""
CREATE TABLE events (attempt, kind, reached, step, json, {", ".join(MEASURES)});
CREATE TABLE extras (metric, row, value, PRIMARY KEY (metric, row)) WITHOUT ROWID;
CREATE TABLE attempts (number INTEGER PRIMARY KEY, kept_to);
CREATE VIEW timeline AS
    SELECT events.rowid AS position, * FROM events CROSS JOIN attempts ON attempt = number;
CREATE VIEW kept AS SELECT * FROM timeline WHERE step <= kept_to OR kind = 'start';
"""
_KINDS = ("start", "step", "validation", "tasks", "checkpoint")


@dataclasses.dataclass
class TrainerAttempt:
    """One start of the trainer. If its event was damaged, it has the previous one's hardware."""

    step: int
    accelerator: str
    slices: int
    began: float | None = None
    ended: float = 0


class MetricsTable:
    """Queries leave out the steps that a restart from an earlier checkpoint rolled back."""

    def __init__(
        self, events: Iterable[Event], with_json: bool = False, with_extras: bool = False
    ) -> None:
        self.attempts: list[TrainerAttempt] = []
        self.hardware: str | None = None
        self.last_step = 0
        self._events, self._with_json, self._with_extras = events, with_json, with_extras
        self._extras: dict[tuple[str, str], int] = {}  # the number of each kind and name

    def __enter__(self) -> Self:
        self._database = sqlite3.connect("")  # with no name, it is deleted once closed
        try:
            self._database.executescript(_SCHEMA)
            values = ", ".join("?" * (5 + len(MEASURES)))
            self._database.executemany(f"INSERT INTO events VALUES ({values})", self._rows())
            kept_to = math.inf
            for number in range(len(self.attempts), -1, -1):  # 0 is before any start
                self._database.execute("INSERT INTO attempts VALUES (?, ?)", (number, kept_to))
                kept_to = min(kept_to, self.attempts[number - 1].step) if number else kept_to
        except BaseException as error:
            self.__exit__(None, error, None)
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._database.close()
        if isinstance(error, sqlite3.OperationalError):
            raise click.ClickException(
                f"Cannot keep the metrics in a temporary file: {error}. Set TMPDIR to a folder "
                "that has enough space."
            ) from None

    def json_rows(self, kind: str) -> Iterator[str]:
        return (text for (text,) in self._select("json", kind, "ORDER BY position"))

    def steps(self, kind: str) -> Iterator[int]:
        return (step for (step,) in self._select("step", kind, "ORDER BY position"))

    def points(self, kind: str, name: str) -> Iterator[tuple[int, float]]:
        """Each step at which a measure or an extra metric was recorded, with its value."""
        if name not in MEASURES:
            return self._select_extra("step, value", kind, name, "ORDER BY row")
        return self._select(f"step, {name}", kind, f"AND {name} IS NOT NULL ORDER BY position")

    def extras(self, kind: str) -> list[str]:
        """The other metrics, such as an objective's. Except for tasks, it needs `with_extras`."""
        return [name for of, name in self._extras if of == kind and self.count(kind, name)]

    def count(self, kind: str, name: str) -> int:
        if name not in MEASURES:
            return self._select_extra("count(*)", kind, name).fetchone()[0]
        return self._select(f"count({name})", kind).fetchone()[0]

    def end_losses(self, kind: str) -> list[tuple[int, float | None]]:
        """The step and loss of the first row, and of the last if that is another."""
        ends = (f"ORDER BY position {order} LIMIT 1" for order in ("ASC", "DESC"))
        return list({row: None for end in ends for row in self._select("step, loss", kind, end)})

    def median(self, name: str) -> float | None:
        count = self.count("step", name)
        middle = f"ORDER BY {name} LIMIT {2 - count % 2} OFFSET {(count - 1) // 2}"
        rows = self._select(name, "step", f"AND {name} IS NOT NULL {middle}")
        return statistics.fmean(value for (value,) in rows) if count else None

    def training_seconds(self) -> float:
        """A restart may roll back only some of the steps that a row covers."""
        steps = "max(0, min(step, kept_to) - reached)"
        query = f"SELECT total({steps} * step_seconds) FROM timeline WHERE kind = 'step'"
        return self._database.execute(query).fetchone()[0]

    def _select(self, columns: str, kind: str, rest: str = "") -> sqlite3.Cursor:
        return self._database.execute(f"SELECT {columns} FROM kept WHERE kind = ? {rest}", (kind,))

    def _select_extra(self, columns: str, kind: str, name: str, rest: str = "") -> sqlite3.Cursor:
        query = f"SELECT {columns} FROM extras CROSS JOIN kept ON position = row WHERE metric = ?"
        return self._database.execute(f"{query} {rest}", (self._extras.get((kind, name)),))

    def _add_extras(self, event: Event, position: int) -> None:
        for name, value in event.items():
            if (
                name not in _NOT_EXTRAS
                and type(value) in (int, float)
                and abs(value) < LARGEST_VALUE
            ):
                metric = self._extras.setdefault((event["event"], name), len(self._extras))
                row = metric, position, float(value)
                self._database.execute("INSERT INTO extras VALUES (?, ?, ?)", row)

    def _rows(self) -> Iterator[tuple[Any, ...]]:
        reached, position = None, 0
        for event in self._events:
            kind, step, text = event["event"], event["step"], None
            self.last_step = max(self.last_step, step)
            if kind == "start":
                self._start(event)
            if self.attempts and (time := event.get("time")) is not None:
                attempt = self.attempts[-1]
                attempt.ended = time
                if attempt.began is None:
                    attempt.began = time - (event.get("startup_seconds") or 0)
            if kind not in _KINDS:
                continue
            position += 1  # as SQLite numbers the rows
            if kind == "tasks" or (self._with_extras and kind in ("step", "validation")):
                self._add_extras(event, position)
            if self._with_json:
                is_start = kind == "start"  # only `starts` keeps the "event" key
                text = json.dumps({k: v for k, v in event.items() if is_start or k != "event"})
            measures = [None if (v := event.get(name)) is None else float(v) for name in MEASURES]
            yield len(self.attempts), kind, reached, step, text, *measures
            if kind in ("start", "step"):
                reached = step

    def _start(self, event: Event) -> None:
        name, slices = event.get("accelerator"), event.get("slices")
        if isinstance(name, str) and name.isprintable() and isinstance(slices, int):
            self.hardware = f"{name}: {event.get('layout')}".encode(errors="replace").decode()
        elif self.attempts:
            name, slices = self.attempts[-1].accelerator, self.attempts[-1].slices
        else:
            name, slices = "unknown", 1
        self.attempts.append(TrainerAttempt(event["step"], name, slices))
