"""Dropout masks. Each is a function of one sequence's key, so none depends on the mesh."""

import math

import jax
import jax.numpy as jnp


def threefry_mask(key: jax.Array, shape: tuple[int, ...], rate: float) -> jax.Array:
    """True for the elements to keep."""
    return jax.random.bernoulli(key, 1 - rate, shape)


def hash_mask(key: jax.Array, shape: tuple[int, ...], rate: float) -> jax.Array:
    """The same from a hash of each element's index: 3 rounds in place of Threefry's 20.

    The key is Threefry's own output, so the hash only has to scatter neighbouring indices.
    """
    first, second = jax.random.key_data(key)
    # One iota per axis, since a device can make its own part of those.
    bits = first + sum(
        jax.lax.broadcasted_iota(jnp.uint32, shape, axis)
        * jnp.uint32(math.prod(shape[axis + 1 :]) % 2**32)
        for axis in range(len(shape))
    )
    # MurmurHash3's multipliers. Without the second word, all masks would be shifts of one another.
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13) ^ second) * jnp.uint32(0xC2B2AE35)
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)
    return bits >= jnp.uint32(int(rate * 2**32))


MASKS = {"hash": hash_mask, "threefry": threefry_mask}
