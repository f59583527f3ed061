"""A run's folder, which describes itself. docs/runs.md gives the format."""

import concurrent.futures
import json
import statistics
import time
from typing import Any

from etils import epath

from trainer import storage
from trainer.config import Job, load_job
from trainer.errors import UserError

FORMAT = 1
MANIFEST = "complete.json"

# A live run rewrites its status every few seconds.
_SILENT_SECONDS = 120


class Run:
    def __init__(self, folder: str | epath.Path) -> None:
        self.folder = storage.path(folder)
        self.description_file = self.folder / "run.json"
        self.status_file = self.folder / "status.json"
        self.tokenizer_folder = self.folder / "tokenizer"
        self.metrics_folder = self.folder / "metrics"
        self.checkpoints_folder = self.folder / "checkpoints"

    def description(self) -> dict[str, Any] | None:
        """The resolved job and the identity of its data, or None if this is no run."""
        try:
            return _read_versioned(self.description_file)
        except ValueError:
            raise UserError(
                f"{self.description_file} is damaged. Restore it from a copy of the run."
            ) from None

    def job(self) -> Job:
        description = self.description()
        if description is None:
            raise UserError(f"{self.folder} is not a run: it has no run.json.")
        return load_job(description["job"])

    def status(self) -> dict[str, Any]:
        try:
            return _read_versioned(self.status_file) or {}
        except ValueError:
            return {}

    def checkpoint_folder(self, step: int) -> epath.Path:
        return self.checkpoints_folder / str(step)

    def begun_checkpoints(self) -> list[int]:
        names = storage.children(self.checkpoints_folder)
        return sorted(int(name) for name in names if name.isdecimal())

    def manifest(self, step: int) -> dict[str, Any] | None:
        """What a checkpoint holds. It is written last, so a half-written one has none."""
        try:
            return _read_versioned(self.checkpoint_folder(step) / MANIFEST)
        except ValueError:
            return None

    def checkpoints(self) -> list[int]:
        """The steps whose checkpoints are complete."""
        return [step for step in self.begun_checkpoints() if self.manifest(step)]

    def events(self) -> list[dict[str, Any]]:
        """Everything that every attempt logged, in order."""
        names = [n for n in storage.children(self.metrics_folder) if n.endswith(".jsonl")]
        with concurrent.futures.ThreadPoolExecutor(8) as pool:
            files = pool.map(lambda name: storage.read(self.metrics_folder / name), names)
            return [json.loads(line) for file in files for line in (file or b"").splitlines()]

    def summary(self, events: list[dict[str, Any]] | None = None) -> dict[str, Any]:
        job, status, checkpoints = self.job(), self.status(), self.checkpoints()
        state = status.get("state", "stopped")
        if state == "running" and time.time() - status["updated"] > _SILENT_SECONDS:
            state = "interrupted"
        events = self.events() if events is None else events
        newest = self.manifest(checkpoints[-1]) if checkpoints else None
        return {
            "state": state,
            "cause": status.get("cause"),
            "step": status.get("step", max(checkpoints, default=0)),
            "steps": status.get("steps", job.steps),
            "checkpoints": checkpoints,
            "fingerprint": newest and newest["fingerprint"],
            "starts": [event for event in events if event["event"] == "start"],
            "metrics": history(events, "step"),
            "validation": history(events, "validation"),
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


def _read_versioned(file: epath.Path) -> dict[str, Any] | None:
    content = storage.read(file)
    if content is None:
        return None
    value = json.loads(content)
    if not isinstance(value, dict) or not isinstance(value.get("format"), int):
        raise ValueError(f"{file} has no format version")
    if value["format"] > FORMAT:
        raise UserError(
            f"{file} has format {value['format']}, and this release reads up to {FORMAT}. "
            "Upgrade meshpod."
        )
    return value
