"""The checkpoints in a run's folder: which are valid, and which may be deleted.

A checkpoint's manifest is written last and lists every file with its checksum. Only a folder
that is marked as incomplete is ever deleted. A damaged one is moved to `set-aside/`.
"""

import functools
import time
from collections.abc import Collection
from typing import Any

from etils import epath

from trainer import runs
from trainer.checkpoint.fingerprints import fingerprint
from trainer.config.job import CheckpointConfig
from trainer.distributed.cluster import Cluster
from trainer.errors import UserError
from trainer.io import gcs, storage
from trainer.io.console import say

# Clean-up leaves only permanent checkpoints behind it, so it looks no further back than this many.
_CONSECUTIVE_PERMANENT = 16


class CheckpointStore:
    """Every process calls the methods that use the cluster; the leader alone calls the rest."""

    def __init__(self, run: runs.Run, cluster: Cluster) -> None:
        if storage.in_bucket(run.folder):
            gcs.require_default_credentials()
        self._run, self._cluster = run, cluster
        self._faults: dict[int, str] = {}
        self._recent: dict[int, bool] = {}  # complete checkpoints, and whether each is permanent

    def arrays_folder(self, step: int) -> epath.Path:
        return self._run.checkpoint_folder(step) / runs.ARRAYS

    def newest_valid(self) -> int | None:
        """The step to resume from, or None for a run that has never completed a checkpoint."""
        while step := self._cluster.from_leader("checkpoints", self._next_candidate):
            if not (fault := self.fault(step)):
                return step
            self.reject(step, fault)
        self._cluster.from_leader("checkpoints", self._require_nothing_lost)
        return None

    def reject(self, step: int, fault: str) -> None:
        """Make `newest_valid` skip this checkpoint."""
        self._faults[step] = fault

    def clear_after(self, start: int) -> None:
        """Delete or set aside the checkpoints after `start`, from which the run has resumed."""
        while self._earlier_steps and self._earlier_steps[-1] > start:
            step = self._earlier_steps.pop()
            if fault := self._faults.pop(step, None):
                aside = self._run.folder / "set-aside" / f"{step}-{int(time.time())}"
                storage.move(self._run.checkpoint_folder(step), aside, self._run.guard)
                say(f"Skipping the checkpoint of step {step}: {fault}. It is kept in {aside}.")
            else:
                say(f"Skipping the checkpoint of step {step}: it was left half-written.")
                self.delete(step)
        if start:  # a save may have been cut short between its manifest and this
            storage.remove(self._marker(start), self._run.guard)

    def require_valid(self, step: int) -> None:
        if fault := self.fault(step):
            raise self.unusable(step, fault)

    def unusable(self, step: int, fault: str) -> UserError:
        if step == runs.FROZEN:
            return UserError(
                f"The frozen weights in {self._run.checkpoint_folder(step)} cannot be used: "
                f"{fault}. Every checkpoint needs them, so restore them from a copy of the run."
            )
        return UserError(
            f"The checkpoint {self._run.checkpoint_folder(step)} cannot be used: {fault}. "
            "Copy it again, or name another step."
        )

    def manifest(self, step: int) -> dict[str, Any]:
        """The manifest of a checkpoint that was found valid."""
        return self._cluster.from_leader("checkpoints", lambda: self._run.manifest(step))

    def fault(self, step: int) -> str | None:
        def compare_sizes() -> tuple[str | None, dict[str, Any]]:
            manifest = self._run.manifest(step)
            if manifest is None or not manifest["files"]:
                return f"it has no readable {runs.MANIFEST}", {}
            if "hashes" in manifest and fingerprint(manifest["hashes"]) != manifest["fingerprint"]:
                return (
                    f"it is damaged, the hashes in {runs.MANIFEST} do not give its fingerprint",
                    {},
                )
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

    def mark_incomplete(self, step: int) -> None:
        storage.write(self._marker(step), b"", self._run.guard)

    def list_files(self, step: int) -> dict[str, Any]:
        """The `files` of the manifest, for arrays that have just been written."""
        sizes = self._cluster.from_leader("saved", lambda: storage.sizes(self.arrays_folder(step)))
        checksums = self._checksums(step, list(sizes), "saved")
        return {name: {"bytes": size, "crc32c": checksums[name]} for name, size in sizes.items()}

    def commit(
        self,
        step: int,
        config: CheckpointConfig,
        hashes: dict[str, int],
        files: dict[str, Any],
        frozen: Collection[str] = (),
    ) -> None:
        """`hashes` also cover the `frozen` weights, which are not among the `files`."""
        permanent = step == runs.FROZEN or bool(config.keep_every and step % config.keep_every == 0)
        manifest = {
            "format": runs.FORMAT_WITH_FROZEN if frozen else runs.FORMAT,
            "step": step,
            "permanent": permanent,
            "fingerprint": fingerprint(hashes),
            "hashes": hashes,
            "files": files,
            **({"frozen": sorted(frozen)} if frozen else {}),
        }
        file = self._run.checkpoint_folder(step) / runs.MANIFEST
        storage.write_json(file, manifest, self._run.guard)
        storage.remove(self._marker(step), self._run.guard)
        if step != runs.FROZEN:
            self._recent[step] = permanent

    def frozen_names(self, step: int) -> list[str]:
        """The weights that a valid checkpoint lacks. Raises unless the run has them intact."""
        manifest = self.manifest(step)
        if names := manifest.get("frozen", []):
            self.require_valid(runs.FROZEN)
            if (
                not self.manifest(runs.FROZEN).get("hashes", {}).items()
                <= manifest["hashes"].items()
            ):
                raise self.unusable(runs.FROZEN, "it holds those of another run")
        return names

    def delete_outdated(self, keep: int) -> None:
        """Only checkpoints with a valid manifest count towards `keep`, or are deleted."""
        self._scan_earlier(keep)
        for step in sorted(self._recent)[:-keep]:
            if self._recent.pop(step):
                continue
            manifest = self._run.manifest(step)  # which may have been edited or damaged since
            if manifest and not manifest["permanent"]:
                self.mark_incomplete(step)
                self.delete(step)

    def delete(self, step: int) -> None:
        """In this order, so that an interruption leaves nothing that looks complete."""
        folder = self._run.checkpoint_folder(step)
        for part in (folder / runs.MANIFEST, self.arrays_folder(step), folder):
            storage.remove(part, self._run.guard)

    @functools.cached_property
    def _earlier_steps(self) -> list[int]:
        """The steps that earlier attempts began, and that have not been dealt with yet."""
        return self._run.begun_checkpoints()

    def _next_candidate(self) -> int | None:
        for step in reversed(self._earlier_steps):
            if step not in self._faults and not self._run.is_half_written(step):
                return step
        return None

    def _require_nothing_lost(self) -> None:
        """With no valid checkpoint, starting from step 0 is right only if there never was one."""
        status, faults = self._run.status(), dict(self._faults)
        saved = status.get("checkpoint")
        if saved and saved == (self._run.description() or {}).get("branch", {}).get("step"):
            saved = None  # a branch's parent has that one
        if saved and saved not in faults and storage.read(self._marker(saved)) is None:
            faults[saved] = "it is gone"
        if status and not saved and len(faults) == 1:
            # The first release removed the marker just before it wrote the manifest.
            names = storage.children(self._run.checkpoint_folder(min(faults)))
            if runs.MANIFEST not in names:
                return
        if faults:
            newest = [f"Step {step}: {faults[step]}." for step in sorted(faults, reverse=True)[:3]]
            raise UserError(
                f"No checkpoint of {self._run.folder} can be used. {' '.join(newest)} Restore one "
                "from a copy of the run. To train from step 0, choose another output, or delete "
                "the run's folder."
            )

    def _scan_earlier(self, keep: int) -> None:
        consecutive = 0
        for step, manifest in self._run.manifests(self._earlier_steps[::-1]):
            if manifest:
                self._recent[step] = manifest["permanent"]
                consecutive = consecutive + 1 if manifest["permanent"] else 0
            elif self._run.is_half_written(step):
                self.delete(step)
            if consecutive >= keep + _CONSECUTIVE_PERMANENT:
                break
        self._earlier_steps.clear()

    def _marker(self, step: int) -> epath.Path:
        return self._run.checkpoint_folder(step) / runs.INCOMPLETE

    def _checksums(self, step: int, names: list[str], topic: str) -> dict[str, str]:
        folder, cluster = self.arrays_folder(step), self._cluster
        readers = 1 if storage.in_bucket(folder) else cluster.count  # a bucket needs one listing
        mine = names[cluster.index :: readers] if cluster.index < readers else []
        shares = cluster.gather(topic, storage.checksums(folder, mine) if mine else {})
        return {name: checksum for share in shares for name, checksum in share.items()}
