"""Hashes of a state's arrays that do not depend on how the arrays are sharded."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

HASHED = ("weights", "optimizer")


def hash_of(array: jax.Array, origin: jax.Array | None = None) -> jax.Array:
    """The hashes of an array's blocks, each given its `origin`, add up to that of the whole."""
    mixed = jax.lax.bitcast_convert_type(array, jnp.uint32)
    for axis in range(array.ndim):
        mixed += jax.lax.broadcasted_iota(jnp.uint32, array.shape, axis)
        if origin is not None:
            mixed += origin[axis]
        mixed = (mixed ^ (mixed >> 15)) * jnp.uint32(0x9E3779B1)
    return (mixed ^ (mixed >> 13)).sum(dtype=jnp.uint32)


def digest(state: Any) -> tuple[jax.Array, Any]:
    """Whether the weights and the optimizer's state are finite, and a tree of their hashes."""
    arrays = {key: state[key] for key in HASHED}
    finite = jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(arrays)]).all()
    return finite, jax.tree.map(hash_of, arrays)


def by_name(tree: Any) -> dict[str, Any]:
    """The leaves under the names that Orbax gives them, such as `weights.final_norm.scale`."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def as_numbers(hashes: Any) -> dict[str, int]:
    return {name: int(value) for name, value in by_name(jax.device_get(hashes)).items()}


def fingerprint(hashes: Mapping[str, int]) -> str:
    """Of the weights by name, then of the optimizer's state by weight and slot."""
    weights = sorted(name for name in hashes if name.startswith("weights."))
    slots = sorted(hashes.keys() - weights, key=lambda name: name.rsplit(".", 1))
    ordered = [hashes[name] for name in weights + slots]
    return hashlib.sha256(json.dumps(ordered).encode()).hexdigest()[:16]
