"""Reads what a run logged."""

import concurrent.futures
import json
import statistics
import time
from typing import Any

from trainer import storage
from trainer.runs import Run

# A live run rewrites its status every few seconds.
_SILENT_SECONDS = 120


def events(run: Run) -> list[dict[str, Any]]:
    """Everything that every attempt logged, in order."""
    names = [n for n in storage.children(run.metrics_folder) if n.endswith(".jsonl")]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        files = pool.map(lambda name: storage.read(run.metrics_folder / name), names)
        return [json.loads(line) for file in files for line in (file or b"").splitlines()]


def summary(run: Run, logged: list[dict[str, Any]] | None = None) -> dict[str, Any]:
    job, status, checkpoints = run.job(), run.status(), run.checkpoints()
    state = status.get("state", "stopped")
    if state == "running" and time.time() - status["updated"] > _SILENT_SECONDS:
        state = "interrupted"
    logged = events(run) if logged is None else logged
    newest = run.manifest(checkpoints[-1]) if checkpoints else None
    return {
        "state": state,
        "cause": status.get("cause"),
        "step": status.get("step", max(checkpoints, default=0)),
        "steps": status.get("steps", job.steps),
        "checkpoints": checkpoints,
        "fingerprint": newest and newest["fingerprint"],
        "starts": [event for event in logged if event["event"] == "start"],
        "metrics": history(logged, "step"),
        "validation": history(logged, "validation"),
        "job": job.to_dict(),
    }


def history(events: list[dict[str, Any]], kind: str) -> list[dict[str, Any]]:
    """The events of one kind, without those that a restart from an earlier step undid."""
    rows: list[dict[str, Any]] = []
    for event in events:
        if event["event"] == "start":
            rows = [row for row in rows if row["step"] <= event["step"]]
        elif event["event"] == kind:
            rows.append({key: value for key, value in event.items() if key != "event"})
    return rows


def median(rows: list[dict[str, Any]], name: str) -> float | None:
    values = [row[name] for row in rows if row.get(name) is not None]
    return statistics.median(values) if values else None
