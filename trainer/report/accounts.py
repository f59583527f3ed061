"""Where a run's time and money went, from its events."""

import dataclasses
from typing import Any

from trainer import catalog, hardware
from trainer.errors import UserError


@dataclasses.dataclass(frozen=True)
class Accounts:
    elapsed_seconds: float  # from the first start to the last event, gaps included
    training_seconds: float  # in steps that no restart undid
    dollars: float | None


def accounts(events: list[dict[str, Any]], dollars_per_hour: float | None = None) -> Accounts:
    """The hardware is paid for while a trainer runs, at the list price unless one is given."""
    attempts: list[list[dict[str, Any]]] = []
    for event in events:
        if event["event"] == "start":
            attempts.append([])
        if attempts:
            attempts[-1].append(event)
    if not attempts:
        return Accounts(0, 0, None)

    step_seconds: list[tuple[range, float]] = []
    costs = []
    for start, *rest in attempts:
        reached = start["step"]
        step_seconds = [(range(r.start, min(r.stop, reached)), s) for r, s in step_seconds]
        for event in rest:
            if event["event"] == "step":
                step_seconds.append((range(reached, event["step"]), event["step_seconds"]))
                reached = event["step"]
        price = _list_price(start) if dollars_per_hour is None else dollars_per_hour
        hours = ([start, *rest][-1]["time"] - _began(start)) / 3600
        costs.append(None if price is None else price * hours)
    return Accounts(
        elapsed_seconds=events[-1]["time"] - _began(attempts[0][0]),
        training_seconds=sum(len(steps) * seconds for steps, seconds in step_seconds),
        dollars=None if None in costs else sum(filter(None, costs)),
    )


def _began(start: dict[str, Any]) -> float:
    return start["time"] - start["startup_seconds"]


def _list_price(start: dict[str, Any]) -> float | None:
    try:
        return catalog.dollars_per_hour(hardware.accelerator(start["accelerator"], start["slices"]))
    except UserError:  # a CPU, or another machine that nobody rents from the table
        return None
