"""Looks ids up in an embedding table whose columns are sharded by FSDP.

Gradients are summed in float32, or those of a frequent token would be summed in 8 bits.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from trainer.models.context import Context
from trainer.parallel.sharding import Rules


def look_up(table: jax.Array, ids: jax.Array, row_axis: str | None, context: Context) -> jax.Array:
    """[rows, width] and [batch, length] -> [batch, length, width]."""
    rules = context.rules
    batch, length, rows = (rules.size(axis) for axis in ("batch", "length", row_axis))
    shards = rules.size("width")
    is_even = ids.shape[0] % batch == 0 and ids.shape[1] % length == 0
    exchanged_ids = shards * ids.size // (batch * length)
    if shards > 1 and is_even and exchanged_ids >= len(table) // rows:
        return _from_gathered_table(table, ids.clip(0, len(table) - 1), row_axis, context)
    return _by_exchange(table, ids, context)


def _by_exchange(table: jax.Array, ids: jax.Array, context: Context) -> jax.Array:
    """Each device looks up its own columns for all of its replica's tokens. Best for few ids."""
    rules = context.rules
    found = table.at[rules.constrain(ids, "replica_batch", None)].get(mode="clip")
    found = rules.constrain(found.astype(context.dtype), "replica_batch", None, "width")
    if rules.size("width") > 1:  # XLA cannot exchange and split over stages in one move
        found = context.within("stage").whole_sequence(found)
    return context.whole_sequence(found)


def _from_gathered_table(
    table: jax.Array, ids: jax.Array, row_axis: str | None, context: Context
) -> jax.Array:
    """Each device handles only its own ids, so the work does not grow with the FSDP axis."""
    rules = context.rules
    specs: Any = rules.spec(row_axis, "width"), rules.spec("batch", "length")
    on_devices = functools.partial(jax.shard_map, mesh=rules.mesh, check_vma=False)
    row_axes = rules.table[row_axis] if row_axis else ()
    rows, dtype = len(table) // rules.size(row_axis), table.dtype

    def own(ids: jax.Array) -> jax.Array:
        """Indices into this device's rows. Another device's id lands past the end."""
        local = ids - rows * jax.lax.axis_index(row_axes) if row_axes else ids
        return jnp.where(local < 0, rows, local)

    @on_devices(in_specs=specs, out_specs=specs[1])
    def forward(shard: jax.Array, ids: jax.Array) -> jax.Array:
        shard = shard.astype(context.dtype)
        whole = jax.lax.all_gather(shard, rules.table["width"], axis=1, tiled=True)
        return jax.lax.psum(whole.at[own(ids)].get(mode="fill", fill_value=0), row_axes)

    @on_devices(in_specs=specs[1], out_specs=specs[0])
    def backward(ids: jax.Array, gradient: jax.Array) -> jax.Array:
        total = jnp.zeros((rows, gradient.shape[2]), jnp.float32)
        total = total.at[own(ids)].add(gradient.astype(jnp.float32), mode="drop")
        return sum_table_gradient(total, rules).astype(dtype)

    found = jax.custom_vjp(forward)
    found.defvjp(
        lambda table, ids: (forward(table, ids), ids),
        lambda ids, gradient: (backward(ids, gradient), None),
    )
    return found(table, ids)


def sum_table_gradient(gradient: jax.Array, rules: Rules) -> jax.Array:
    """Within a `shard_map`: sum over all devices' tokens, and keep this device's columns."""
    columns = rules.table["width"]
    shard = jax.lax.psum_scatter(gradient, columns, scatter_dimension=1, tiled=True)
    return jax.lax.psum(shard, tuple(axis for axis in rules.token_axes if axis not in columns))
