"""Saves checkpoints in the background: write, read back, commit, and delete the outdated ones.

Finite weights can still give a loss that is not finite, so a checkpoint is committed only after
the step that starts from it has succeeded.
"""

import dataclasses
from concurrent.futures import Future
from typing import Any

from trainer.checkpoint import fingerprints, orbax_io
from trainer.checkpoint.store import CheckpointStore
from trainer.checkpoint.stored_arrays import StoredArrays
from trainer.config.job import CheckpointConfig
from trainer.distributed.cluster import Cluster
from trainer.runs import FROZEN
from trainer.tracking.group import TrackerGroup
from trainer.training.state import State


@dataclasses.dataclass
class Checkpointer:
    """Every process calls each method at the same point, with the same arguments."""

    config: CheckpointConfig
    store: CheckpointStore
    saver: orbax_io.Saver
    cluster: Cluster
    trackers: TrackerGroup
    newest: int
    """The step of the newest complete checkpoint, or 0."""
    frozen: frozenset[str] = frozenset()
    """The weights that are stored once, apart from the checkpoints."""
    _finite: Future[bool] = dataclasses.field(default_factory=Future)
    _trains: Future[bool] = dataclasses.field(default_factory=Future)

    def lacks_frozen(self) -> bool:
        """Until a checkpoint depends on them, each attempt stores the ones that it started with."""
        if not self.frozen:
            return False
        return not (self.newest and self.store.manifest(self.newest).get("frozen"))

    def begin_frozen(self, stored: State, hashes: Any) -> None:
        store, folder = self.store, self.store.arrays_folder(FROZEN)
        part, hashes = (
            {"weights": {name: tree["weights"][name] for name in self.frozen}}
            for tree in (stored, hashes)
        )
        numbers = fingerprints.as_numbers(hashes)

        def finish() -> None:
            files = store.list_files(FROZEN)
            if self.cluster.is_leader:
                StoredArrays.at(folder).require_readable(numbers)
                store.commit(FROZEN, self.config, numbers, files)

        self.cluster.from_leader("save", lambda: store.delete(FROZEN))
        self.cluster.from_leader("save", lambda: store.mark_incomplete(FROZEN))
        self.saver.save(folder, part, then=finish)

    def begin(self, step: int, stored: State, hashes: Any) -> None:
        """Returns once the state is copied to the host. `wait` for the last save first."""
        store, folder = self.store, self.store.arrays_folder(step)
        weights = stored["weights"]
        stored = {**stored, "weights": {n: w for n, w in weights.items() if n not in self.frozen}}
        names, numbers = list(fingerprints.by_name(stored)), fingerprints.as_numbers(hashes)
        self._finite, self._trains = Future(), Future()

        def finish() -> None:
            files = store.list_files(step)
            if self.cluster.is_leader:
                StoredArrays.at(folder).require_readable(names)
                self._commit(step, numbers, files)
            if self._finite.result():
                self.newest = step

        self.cluster.from_leader("save", lambda: store.mark_incomplete(step))
        self.saver.save(folder, stored, then=finish)

    def confirm(self, finite: bool, trains: bool | None = None) -> None:
        """Report the step that followed the last save. Only the first report counts.

        If its loss was `finite`, the checkpoint is committed. If it also updated the weights
        (`trains`), older checkpoints may be deleted.
        """
        for future, value in (self._finite, finite), (self._trains, trains):
            if value is not None and not future.done():
                future.set_result(value)

    def wait(self) -> None:
        self.saver.wait()

    def close(self) -> None:
        """Discard a checkpoint that was never confirmed, and wait until nothing is writing."""
        self.confirm(finite=False, trains=False)
        self.saver.close()

    def _commit(self, step: int, hashes: dict[str, int], files: dict[str, Any]) -> None:
        if not self._finite.result():
            self.store.delete(step)
            return
        self.trackers.flush()  # so that a resumed run has no gap in its metrics
        self.store.commit(step, self.config, hashes, files, self.frozen)
        self.trackers.update(checkpoint=step)
        self.trackers.log("checkpoint", step)
        if self._trains.result():
            self.store.delete_outdated(self.config.keep)
