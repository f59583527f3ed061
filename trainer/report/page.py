"""The report's page. It has no script and loads nothing, and every value from a run is escaped."""

import contextlib
import datetime
import html
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from trainer import runs
from trainer.report.chart import Series, chart, compact, downsampled, one_per_pixel, suits_log_axis
from trainer.report.cost import time_and_cost
from trainer.report.differences import Rows, as_text, by_key, run_names, split_keys
from trainer.runs import metrics
from trainer.runs.metrics_table import MetricsTable

_TITLES = {
    "learning_rate": "Learning rate",
    "gradient_norm": "Gradient norm",
    "tokens_per_second": "Tokens per second",
    "mfu": "MFU",
}

Facts = dict[str, Any]


def render(folders: Sequence[str], dollars_per_hour: float | None = None) -> str:
    opened = [runs.Run(folder) for folder in folders]
    names, facts = run_names(opened), [metrics.overview(run) for run in opened]
    top, bottom = _job_sections(names, [one["job"] for one in facts])
    with contextlib.ExitStack() as exits:
        tables = [
            exits.enter_context(MetricsTable(metrics.stream(run), with_extras=True))
            for run in opened
        ]
        overviews = [_overview(*pair, dollars_per_hour) for pair in zip(facts, tables, strict=True)]
        charts = "".join(_figures(tables))
    style = Path(__file__).with_name("style.css").read_text(encoding="utf-8")
    title = html.escape(", ".join(names))
    price = "the on-demand list price" if dollars_per_hour is None else "the price given"
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{title}</title>
<style>{style}</style>
<h1>{title}</h1>
{top}
{_table(names, by_key(overviews))}
<p>Time in training excludes start-up, evaluation, checkpointing, repeated steps and gaps between
restarts. The cost covers the time that a trainer ran, at {price}.</p>
<h2>By step</h2>
<p>Dashed lines mark restarts, and triangles mark checkpoints.</p>
<div class="charts">{charts}</div>
{bottom}
</html>
"""


def _overview(run: Facts, logged: MetricsTable, dollars_per_hour: float | None) -> Facts:
    spent = time_and_cost(logged, dollars_per_hour)
    speed, mfu = logged.median("tokens_per_second"), logged.median("mfu")

    def last_loss(kind: str) -> str | None:
        ends = logged.end_losses(kind)
        return f"{ends[-1][1]:.4f}" if ends and ends[-1][1] is not None else None

    elapsed = spent.elapsed_seconds
    return {
        "State": run["state"],
        "Cause": run["cause"],
        "Step": f"{run['step']:,} of {run['steps'] or run['step']:,}",
        "Loss": last_loss("step"),
        "Validation loss": last_loss("validation"),
        **{name: f"{max(logged.points('tasks', name))[1]:.4f}" for name in logged.extras("tasks")},
        "Hardware": logged.hardware,
        "Median tokens per second": speed and f"{speed:,.0f}",
        "Median MFU": mfu and f"{mfu:.1%}",
        "Restarts": len(logged.attempts[1:]),
        "Elapsed": datetime.timedelta(seconds=round(elapsed)),
        "Time in training": f"{spent.training_seconds / elapsed:.0%}" if elapsed else None,
        "Cost": "no price for this hardware" if spent.dollars is None else f"${spent.dollars:,.2f}",
    }


def _figures(tables: list[MetricsTable]) -> Iterator[str]:
    last = max(logged.last_step for logged in tables)
    marks = [
        (
            one_per_pixel((attempt.step for attempt in logged.attempts[1:]), last),
            one_per_pixel(logged.steps("checkpoint"), last),
        )
        for logged in tables
    ]
    for title, kind, name in _charts(tables):
        series = [
            Series(downsampled(logged.points(kind, name), logged.count(kind, name)), *marked)
            for logged, marked in zip(tables, marks, strict=True)
        ]
        caption, body = html.escape(title), "<p>Not recorded.</p>"
        if values := [value for one in series for _, value in one.points]:
            is_log = suits_log_axis(values)
            caption += " <small>log scale</small>" * is_log
            body = chart(series, last, _percent if name == "mfu" else compact, is_log)
        yield f"<figure><figcaption>{caption}</figcaption>{body}</figure>"


def _charts(tables: list[MetricsTable]) -> Iterator[tuple[str, str, str]]:
    """The title, the kind of event and the metric of each."""
    found = {
        kind: list(dict.fromkeys(name for logged in tables for name in logged.extras(kind)))
        for kind in ("step", "validation", "tasks")
    }
    corpora = [name for name in found["validation"] if name.startswith(metrics.CORPUS_LOSS)]
    yield "Loss", "step", "loss"
    yield "Validation loss", "validation", "loss"
    for name in corpora:
        yield f"Validation loss on {name.removeprefix(metrics.CORPUS_LOSS)}", "validation", name
    yield from ((name, "tasks", name) for name in found["tasks"])
    yield from ((title, "step", name) for name, title in _TITLES.items())
    yield from ((name, "step", name) for name in found["step"])
    for name in found["validation"]:
        if name not in corpora:
            yield f"Validation {name}", "validation", name


def _percent(share: float) -> str:
    return f"{100 * share:.4g}%"


def _job_sections(names: list[str], jobs: list[Facts]) -> tuple[str, str]:
    """What goes at the top of the page, and what at the bottom."""
    differing, shared = split_keys(jobs)
    same = _table([], {key: [value] for key, value in shared.items()})
    if len(jobs) == 1:
        return "", f"<h2>Job</h2>{same}"
    first = _table(names, differing) if differing else "<p>The jobs are the same.</p>"
    folded = f"<details><summary>Keys that are the same</summary>{same}</details>"
    return f"<h2>Keys that differ</h2>{first}{folded}<h2>Results</h2>", ""


def _table(names: list[str], rows: Rows) -> str:
    heads = [f'<th class="run{n % 6}">{html.escape(name)}</th>' for n, name in enumerate(names)]
    lines = [f"<tr><td></td>{''.join(heads)}</tr>"] if names else []
    for key, values in rows.items():
        if any(cells := [as_text(value) for value in values]):
            row = "".join(f"<td>{html.escape(cell)}</td>" for cell in cells)
            lines.append(f'<tr><th scope="row">{html.escape(key)}</th>{row}</tr>')
    return f'<div class="table"><table>{"".join(lines)}</table></div>'
