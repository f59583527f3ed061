"""Trackers, which receive a run's metrics and events."""

import dataclasses
from collections.abc import Mapping
from typing import Any


@dataclasses.dataclass(frozen=True)
class Event:
    """One line of a run's `metrics/*.jsonl`."""

    kind: str
    """`start`, `step`, `validation`, `tasks`, `pause`, `checkpoint` or `end`."""
    step: int
    time: float
    values: Mapping[str, Any]
    """The metrics of a `step`, a `validation` or `tasks`, or the details of another event."""


class Tracker:
    """Override either method. Only process 0 calls them, and never two at once.

    Training waits for a tracker. An exception in one is printed, and the run continues.
    """

    def log(self, event: Event) -> None:
        """Called for each event. `start` is the first, and `end` is the last even on a failure."""

    def update(self, status: Mapping[str, Any]) -> None:
        """Called with the content of `status.json` whenever that changes, so after every step."""
