"""Choosing the next token from its logits."""

import jax
import jax.numpy as jnp

from trainer.inference.options import Sampling


def choose(logits: jax.Array, keys: jax.Array, sampling: Sampling) -> jax.Array:
    """[rows, vocabulary] and a key a row -> an id a row. Temperature, then top-k, then top-p."""
    if sampling.temperature == 0:
        return logits.argmax(axis=1)
    ids = None
    if 0 < sampling.top_k < logits.shape[1]:
        logits, ids = jax.lax.top_k(logits, sampling.top_k)
    # From the largest down, so that no temperature can make one infinite.
    logits = (logits - logits.max(axis=1, keepdims=True)) / max(sampling.temperature, 1e-30)
    if sampling.top_p < 1:
        logits = jnp.where(_nucleus(jax.nn.softmax(logits), sampling.top_p), logits, -jnp.inf)
    drawn = jax.vmap(jax.random.categorical)(keys, logits)
    return drawn if ids is None else jnp.take_along_axis(ids, drawn[:, None], axis=1)[:, 0]


def _nucleus(probabilities: jax.Array, mass: float) -> jax.Array:
    """The fewest likeliest tokens that reach `mass`, and any that tie with the last of them.

    Sorting a vocabulary is slow everywhere. Positive floats are ordered as their bits are, so the
    threshold is found a bit at a time instead.
    """
    bits = jax.lax.bitcast_convert_type(probabilities, jnp.int32)

    def next_bit(number: jax.Array, threshold: jax.Array) -> jax.Array:
        higher = threshold | (1 << (29 - number))  # 1.0 has 30 bits
        kept = jnp.where(bits >= higher, probabilities, 0).sum(axis=1, keepdims=True)
        return jnp.where(kept >= max(mass, 1e-30), higher, threshold)

    return bits >= jax.lax.fori_loop(0, 30, next_bit, jnp.zeros_like(bits[:, :1]))
