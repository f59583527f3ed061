"""The checkpoints in a run's folder: which can be trusted, and which may go.

A checkpoint's manifest is written last and lists every file with its checksum. Only a folder
that we marked as disposable is ever deleted; anything doubtful is moved aside.
"""

import time
from typing import Any

from etils import epath

from trainer import runs, storage
from trainer.config import CheckpointConfig
from trainer.errors import UserError
from trainer.parallel.cluster import Cluster
from trainer.training.progress import say

_DISPOSABLE = "incomplete"


class CheckpointStore:
    """Every process calls the methods that use the cluster; the leader alone calls the rest."""

    def __init__(self, run: runs.Run, cluster: Cluster) -> None:
        self._run, self._cluster = run, cluster

    def arrays_folder(self, step: int) -> epath.Path:
        return self._run.checkpoint_folder(step) / "state"

    def newest_sound(self) -> int | None:
        """The step to resume from. Every later checkpoint is cleared out of the way."""
        for step in reversed(self._cluster.from_leader("checkpoints", self._clear_disposable)):
            fault = self.fault(step)
            if fault is None:
                return step
            if self._cluster.is_leader:
                aside = self._run.folder / "set-aside" / f"{step}-{int(time.time())}"
                storage.move(self._run.checkpoint_folder(step), aside)
                say(f"Passing over the checkpoint of step {step}: {fault}. It is kept in {aside}.")
        return None

    def require_sound(self, step: int) -> None:
        if fault := self.fault(step):
            raise UserError(
                f"The checkpoint {self._run.checkpoint_folder(step)} cannot be used: {fault}. "
                "Copy it again, or name another step."
            )

    def fault(self, step: int) -> str | None:
        def compare_sizes() -> tuple[str | None, dict[str, Any]]:
            manifest = self._run.manifest(step)
            if manifest is None:
                return f"it is half-written, with no readable {runs.MANIFEST}", {}
            sizes = storage.sizes(self.arrays_folder(step))
            for name, file in manifest["files"].items():
                if sizes.get(name) != file["bytes"]:
                    wrong = "has the wrong size" if name in sizes else "is missing"
                    return f"it is damaged, state/{name} {wrong}", {}
            return None, manifest["files"]

        fault, files = self._cluster.from_leader("checkpoints", compare_sizes)
        if fault:
            return fault
        for name, checksum in self._checksums(step, list(files), "checkpoints").items():
            if checksum != files[name]["crc32c"]:
                return f"it is damaged, state/{name} fails its checksum"
        return None

    def mark_disposable(self, step: int) -> None:
        storage.write(self._run.checkpoint_folder(step) / _DISPOSABLE, b"")

    def list_files(self, step: int) -> dict[str, Any]:
        """The `files` of the manifest, for arrays that have just been written."""

        def claim() -> dict[str, int]:
            storage.remove(self._run.checkpoint_folder(step) / _DISPOSABLE)
            return storage.sizes(self.arrays_folder(step))

        sizes = self._cluster.from_leader("saved", claim)
        checksums = self._checksums(step, list(sizes), "saved")
        return {name: {"bytes": size, "crc32c": checksums[name]} for name, size in sizes.items()}

    def commit(self, step: int, config: CheckpointConfig, **details: Any) -> None:
        """Make a checkpoint complete, and only then delete those that it outdates."""
        permanent = bool(config.keep_every and step % config.keep_every == 0)
        manifest = {"format": runs.FORMAT, "step": step, "permanent": permanent, **details}
        storage.write_json(self._run.checkpoint_folder(step) / runs.MANIFEST, manifest)
        complete = [m for n in self._run.begun_checkpoints() if (m := self._run.manifest(n))]
        for old in complete[: -config.keep]:
            if not old["permanent"]:
                self.mark_disposable(old["step"])
                self._delete(old["step"])

    def _clear_disposable(self) -> list[int]:
        kept = []
        for step in self._run.begun_checkpoints():
            names = storage.children(self._run.checkpoint_folder(step))
            if _DISPOSABLE in names and runs.MANIFEST not in names:
                say(f"Passing over the checkpoint of step {step}: it was left half-written.")
                self._delete(step)
            else:
                kept.append(step)
        return kept

    def _delete(self, step: int) -> None:
        """In this order, so that an interruption leaves nothing that passes for complete."""
        folder = self._run.checkpoint_folder(step)
        for part in (folder / runs.MANIFEST, self.arrays_folder(step), folder):
            storage.remove(part)

    def _checksums(self, step: int, names: list[str], topic: str) -> dict[str, str]:
        folder, cluster = self.arrays_folder(step), self._cluster
        readers = 1 if storage.in_bucket(folder) else cluster.count  # a bucket needs one listing
        mine = names[cluster.index :: readers] if cluster.index < readers else []
        shares = cluster.gather(topic, storage.checksums(folder, mine) if mine else {})
        return {name: checksum for share in shares for name, checksum in share.items()}
