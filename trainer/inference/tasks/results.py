"""lm-eval's results as a table, and as the flat metrics that trackers take."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from trainer.io.console import aligned


class Score(NamedTuple):
    task: str
    metric: str
    """With its filter after a comma, as in `exact_match,strict-match`, if it has one."""
    value: float | None
    stderr: float | None


def scores(results: dict[str, Any]) -> Iterator[Score]:
    """Groups come before their tasks."""
    for task, values in (results.get("groups", {}) | results["results"]).items():
        for key, value in values.items():
            metric, comma, filter_name = key.partition(",")
            if comma and not metric.endswith("_stderr"):
                stderr = values.get(f"{metric}_stderr,{filter_name}")
                yield Score(task, key.removesuffix(",none"), _number(value), _number(stderr))


def as_metrics(results: dict[str, Any]) -> dict[str, float]:
    return {f"{s.task}/{s.metric}": s.value for s in scores(results) if s.value is not None}


def render(results: dict[str, Any]) -> str:
    rows = [["task", "shots", "examples", "metric", "value", "stderr"]]
    for task, metric, *numbers in scores(results):
        counts = results["n-shot"].get(task), results["results"][task].get("sample_len")
        shown = ["-" if n is None else f"{n:.4f}" for n in numbers]
        rows.append([task, *("-" if n is None else f"{n:,}" for n in counts), metric, *shown])
    return "\n".join(aligned(rows))


def _number(value: Any) -> float | None:
    return float(value) if isinstance(value, int | float) else None
