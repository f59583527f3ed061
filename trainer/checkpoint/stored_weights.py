"""Reads a checkpoint's weights without the optimizer state, and verifies each one's hash."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp

from trainer.checkpoint import fingerprints, orbax_io
from trainer.checkpoint.store import CheckpointStore
from trainer.checkpoint.stored_arrays import INDEX, DamagedCheckpoint, StoredArrays
from trainer.distributed.cluster import Cluster
from trainer.io import storage
from trainer.runs import FROZEN, Run

_MAX_BYTES_TO_READ_TWICE = 4 * 2**30

_digest = jax.jit(fingerprints.digest)


def read_verified(
    store: CheckpointStore,
    step: int,
    wanted: Mapping[str, jax.ShapeDtypeStruct],
    hashes: Mapping[str, int] | None,
) -> dict[str, jax.Array]:
    state = orbax_io.restore(store.arrays_folder(step), {"weights": dict(wanted)})
    if hashes is not None:
        for name, found in fingerprints.as_numbers(_digest(state)[1]).items():
            if found != hashes.get(name):
                raise store.unusable(step, f"it is damaged, {name} does not match its fingerprint")
    return state["weights"]


class StoredWeights:
    """Every process makes one, and reads the same weights."""

    def __init__(self, run: Run, step: int, cluster: Cluster) -> None:
        run.require_usable_path()
        self._store, self._step, self._cluster = CheckpointStore(run, cluster), step, cluster
        self._folder = self._store.arrays_folder(step)
        self._store.require_valid(step)
        manifest = self._store.manifest(step)
        self._frozen = self._store.frozen_names(step)
        self._hashes: dict[str, int] | None = manifest.get("hashes")
        # The first release stored only the fingerprint of the whole state, which is three times the
        # weights. A large checkpoint is verified only by its checksums, if they cover the arrays.
        size = sum(file["bytes"] for file in manifest["files"].values())
        is_covered = size > _MAX_BYTES_TO_READ_TWICE and INDEX in manifest["files"]
        if self._hashes is None and not is_covered:
            try:
                self._hashes = self._hash_everything(manifest["fingerprint"])
            except DamagedCheckpoint as error:
                raise self._store.unusable(step, f"it is damaged, {error}") from None

    def holds(self, name: str) -> bool:
        return f"weights.{name}" in (self._hashes or ())

    def read(self, wanted: Mapping[str, jax.ShapeDtypeStruct]) -> dict[str, jax.Array]:
        """Hashes are of float32, so other dtypes are read and cast one by one, largest first."""
        if all(like.dtype == jnp.float32 for like in wanted.values()):
            return self._read_float32(wanted)
        weights = {}
        for name, like in sorted(wanted.items(), key=lambda item: -item[1].size):
            weights[name] = self._read_float32({name: like})[name].astype(like.dtype)
        return weights

    def _read_float32(self, wanted: Mapping[str, jax.ShapeDtypeStruct]) -> dict[str, jax.Array]:
        abstract = {name: like.update(dtype=jnp.float32) for name, like in wanted.items()}
        frozen = {name: abstract.pop(name) for name in self._frozen if name in abstract}
        parts = [(step, part) for step, part in ((self._step, abstract), (FROZEN, frozen)) if part]
        found = [read_verified(self._store, step, part, self._hashes) for step, part in parts]
        return {name: weight for part in found for name, weight in part.items()}

    def _hash_everything(self, fingerprint: str) -> dict[str, int]:
        folder, cluster = self._folder, self._cluster
        has_index = INDEX in storage.children(folder)
        arrays = StoredArrays.at(folder) if has_index else StoredArrays.without_index(folder)
        shares = cluster.gather("checkpoints", arrays.hashes(cluster.index, cluster.count))
        hashes = {name: sum(share[name] for share in shares) % 2**32 for name in shares[0]}
        if fingerprints.fingerprint(hashes) != fingerprint:
            raise DamagedCheckpoint("its arrays do not match its fingerprint")
        return hashes
