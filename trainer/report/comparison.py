"""`trainer inspect` on several runs: how their jobs differ, and what came of each."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from trainer.data import store
from trainer.errors import UserError
from trainer.io.console import aligned
from trainer.report.differences import Rows, as_text, by_key, run_names, split_keys
from trainer.runs import Run, metrics
from trainer.runs.metrics_table import MetricsTable


def compare(paths: Sequence[str], as_json: bool) -> Iterator[str]:
    """The comparison in pieces. A path that is no run is refused before the first."""
    runs = [Run(path) for path in paths]
    for path, run in zip(paths, runs, strict=True):
        if not run.description() and store.is_prepared(path):
            raise UserError(f"{path} is prepared data, and only runs compare. Inspect it alone.")
    differing, _ = split_keys([run.stored_job() for run in runs])
    if not as_json:
        yield _describe(runs, differing)
        return
    yield f'{{"paths": {json.dumps(paths)}, "differences": {json.dumps(differing)}, "runs": ['
    for number, run in enumerate(runs):
        yield ", " * bool(number)
        yield from metrics.summary_json(run)
    yield "]}"


def _describe(runs: Sequence[Run], differing: Rows) -> str:
    names, facts = run_names(runs), [metrics.overview(run) for run in runs]
    outcomes, losses, scores, speeds = zip(*map(_results, runs, facts), strict=True)
    results = by_key(outcomes) | by_key(losses) | by_key(scores) | by_key(speeds)
    known = {key: row for key, row in results.items() if any(v is not None for v in row)}
    lines = _aligned([("", names), *differing.items(), *known.items()])
    lines.insert(1 + len(differing), "" if differing else "The jobs are the same.\n")
    # A cause is a sentence or more, which would stretch its column.
    causes = [f"{n}: {one['cause']}" for n, one in zip(names, facts, strict=True) if one["cause"]]
    return "\n".join([*lines, *[""] * bool(causes), *causes])


def _results(run: Run, facts: dict[str, Any]) -> list[dict[str, Any]]:
    """In groups, so that a corpus which only a later run has stays among the losses."""
    with MetricsTable(metrics.stream(run), with_extras=True) as logged:
        losses = {
            "loss": _last(logged, "step", "loss"),
            "validation loss": _last(logged, "validation", "loss"),
        }
        for name in logged.extras("validation"):
            if name.startswith(metrics.CORPUS_LOSS):
                corpus = name.removeprefix(metrics.CORPUS_LOSS)
                losses[f"  on {corpus}"] = _last(logged, "validation", name)
        scores = {name: _last(logged, "tasks", name) for name in logged.extras("tasks")}
        speed, mfu = logged.median("tokens_per_second"), logged.median("mfu")
    step = f"{facts['step']} of {facts['steps'] or facts['step']}"
    speeds = {
        "median tokens/s": speed and f"{speed:,.0f}",
        "median MFU": mfu and f"{mfu:.1%}",
        "hardware": logged.attempts[-1].accelerator if logged.hardware else None,
        "newest checkpoint": max(facts["checkpoints"], default=None),
        "restarts": len(logged.attempts[1:]),
    }
    return [{"state": facts["state"], "step": step}, losses, scores, speeds]


def _last(logged: MetricsTable, kind: str, name: str) -> str | None:
    point = max(logged.points(kind, name), default=None)
    return point and f"{point[1]:.4f} at step {point[0]}"


def _aligned(rows: Sequence[tuple[str, Sequence[Any]]]) -> list[str]:
    return aligned([[key, *(as_text(value) or "-" for value in values)] for key, values in rows])
