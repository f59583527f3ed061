"""A run's folder, which describes itself. docs/runs.md gives the format."""

import json
from typing import Any

from etils import epath

from trainer import storage
from trainer.config import Job, load_job
from trainer.errors import UserError

FORMAT = 1
MANIFEST = "complete.json"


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
