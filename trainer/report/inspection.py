"""`trainer inspect`: what a path holds."""

import json
import posixpath
from collections.abc import Iterator
from typing import Any

from trainer.data import store
from trainer.errors import UserError
from trainer.io.console import table
from trainer.io.files import prepared_files
from trainer.runs import Run, metrics
from trainer.runs.metrics_table import MetricsTable


def inspect(path: str, as_json: bool) -> Iterator[str]:
    """The description in pieces, since a long run's does not fit in memory."""
    run = Run(path)
    if run.description():
        yield from metrics.summary_json(run) if as_json else [_describe(run)]
    elif store.is_prepared(path):
        yield (json.dumps if as_json else table)(store.describe(path))
    else:
        index = posixpath.basename(prepared_files(path)[1])
        raise UserError(f"{path} is neither a run (no run.json) nor prepared data (no {index}).")


def _describe(run: Run) -> str:
    facts = metrics.overview(run)
    with MetricsTable(metrics.stream(run)) as logged:
        return table(_lines(facts, logged))


def _lines(run: dict[str, Any], logged: MetricsTable) -> dict[str, Any]:
    def trend(kind: str) -> str | None:
        known = [f"{loss:.4f} at step {step}" for step, loss in logged.end_losses(kind) if loss]
        return ", ".join(known) or None

    def scores(name: str) -> str:
        points = list(logged.points("tasks", name))
        ends = dict.fromkeys([points[0], points[-1]])
        return ", ".join(f"{value:.4f} at step {step}" for step, value in ends)

    speed, mfu = logged.median("tokens_per_second"), logged.median("mfu")
    return {
        "state": run["state"],
        "cause": run["cause"],
        "step": f"{run['step']} of {run['steps']}",
        "loss": trend("step"),
        "validation loss": trend("validation"),
        **{name: scores(name) for name in logged.extras("tasks")},
        "median tokens/s": speed and round(speed),
        "median MFU": mfu and f"{mfu:.1%}",
        "checkpoints": ", ".join(map(str, run["checkpoints"])) or "none",
        "hardware": logged.hardware,
        "restarts": len(logged.attempts[1:]),
    }
