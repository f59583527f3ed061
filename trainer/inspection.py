"""`trainer inspect`: what a path holds."""

import posixpath
from typing import Any

from trainer.data import store
from trainer.data.config import prepared_files
from trainer.errors import UserError
from trainer.metrics import median, summary
from trainer.runs import Run


def inspect(path: str) -> dict[str, Any]:
    run = Run(path)
    if run.description():
        return summary(run)
    if not store.is_prepared(path):
        index = posixpath.basename(prepared_files(path)[1])
        raise UserError(f"{path} is neither a run (no run.json) nor prepared data (no {index}).")
    return store.describe(path)


def render(facts: dict[str, Any]) -> str:
    return table(_run_lines(facts) if "checkpoints" in facts else facts)


def table(facts: dict[str, Any]) -> str:
    lines = {name: value for name, value in facts.items() if value is not None}
    width = max(map(len, lines))
    return "\n".join(
        f"{name.replace('_', ' '):<{width}}  {f'{value:,}' if type(value) is int else value}"
        for name, value in lines.items()
    )


def _run_lines(run: dict[str, Any]) -> dict[str, Any]:
    def trend(rows: list[dict[str, Any]]) -> str | None:
        ends = rows[:1] + rows[1:][-1:]
        known = [f"{row['loss']:.4f} at step {row['step']}" for row in ends if row["loss"]]
        return ", ".join(known) or None

    starts, metrics = run["starts"], run["metrics"]
    speed, mfu = median(metrics, "tokens_per_second"), median(metrics, "mfu")
    return {
        "state": run["state"],
        "cause": run["cause"],
        "step": f"{run['step']} of {run['steps']}",
        "loss": trend(metrics),
        "validation loss": trend(run["validation"]),
        "median tokens/s": speed and round(speed),
        "median MFU": mfu and f"{mfu:.1%}",
        "checkpoints": ", ".join(map(str, run["checkpoints"])) or "none",
        "hardware": f"{starts[-1]['accelerator']}: {starts[-1]['layout']}" if starts else None,
        "restarts": max(0, len(starts) - 1),
    }
