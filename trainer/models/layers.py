"""The layers that all families share. Weights are float32, and are cast where they are used."""

import functools
from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from trainer.config.model import ModelConfig
from trainer.errors import UserError
from trainer.models.context import Context
from trainer.models.lookup import look_up
from trainer.parallel.sharding import WEIGHT_AXES, Axes

# The names by which activation checkpointing keeps arrays.
MATMUL, QKV, ATTENDED, ROUTED = "matmul", "qkv", "attended", "routed"

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu_tanh": jax.nn.gelu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
}


def weight(value: jax.Array, *axes: str | None) -> nnx.Param:
    """A parameter, with the logical axis of each dimension."""
    if len(axes) != value.ndim or not set(axes) <= {*WEIGHT_AXES, None}:
        raise UserError(
            f"A weight of shape {value.shape} cannot have the axes {axes}. For each dimension, "
            f"give None or one of {', '.join(WEIGHT_AXES)}."
        )
    return nnx.Param(value, axes=axes)


def normal(rngs: nnx.Rngs, shape: tuple[int, ...], std: float) -> jax.Array:
    return std * jax.random.normal(rngs(), shape)


def softcapped(x: jax.Array, cap: float | None) -> jax.Array:
    return cap * jnp.tanh(x / cap) if cap else x


class LowRank(nnx.Module):
    """The part of a LoRA adapter that belongs to one layer."""

    def __init__(self, a: jax.Array, b: jax.Array, scale: float) -> None:
        self.a, self.b, self.scale = nnx.data(a), nnx.data(b), scale

    def __call__(self, x: jax.Array, context: Context) -> jax.Array:
        thin = context.rules.constrain(x @ self.a.astype(x.dtype), "batch", "length", None)
        return (thin * self.scale) @ self.b.astype(x.dtype)

    def merged_into(self, kernel: jax.Array) -> jax.Array:
        return kernel + self.scale * jnp.matmul(self.a, self.b, precision="highest")


class Linear(nnx.Module):
    """A layer that LoRA can adapt."""

    kernel: nnx.Param
    lora: LowRank | None = None


class Dense(Linear):
    def __init__(
        self, shape: tuple[int, int], axes: Axes, *, std: float, bias: bool, rngs: nnx.Rngs
    ) -> None:
        self.kernel = weight(normal(rngs, shape, std), *axes)
        bias_axis = None if axes[1] == "width" else axes[1]
        self.bias = weight(jnp.zeros(shape[1]), bias_axis) if bias else None
        self.output_axes = ("sequence", None) if axes[1] == "width" else ("length", axes[1])

    def __call__(self, x: jax.Array, context: Context, name: str = MATMUL) -> jax.Array:
        y = context.matmul(x, self.kernel[...])
        y = context.rules.constrain(y, "batch", *self.output_axes)
        if self.lora is not None:
            y += context.rules.constrain(self.lora(x, context), "batch", *self.output_axes)
        if self.bias is not None:
            y += self.bias[...].astype(x.dtype)
        return checkpoint_name(y, name)


class LayerNorm(nnx.Module):
    def __init__(self, width: int, epsilon: float) -> None:
        self.scale = weight(jnp.ones(width), None)
        self.bias = weight(jnp.zeros(width), None)
        self.epsilon = epsilon

    def __call__(self, x: jax.Array) -> jax.Array:
        y = x.astype(jnp.float32)
        y -= y.mean(-1, keepdims=True)
        y *= jax.lax.rsqrt(jnp.square(y).mean(-1, keepdims=True) + self.epsilon)
        return (y * self.scale[...] + self.bias[...]).astype(x.dtype)


class RmsNorm(nnx.Module):
    offset: ClassVar[int] = 0  # what the stored scale lacks

    def __init__(self, width: int, epsilon: float) -> None:
        self.scale = weight(jnp.ones(width) - self.offset, None)
        self.epsilon = epsilon

    def __call__(self, x: jax.Array) -> jax.Array:
        y = x.astype(jnp.float32)
        y *= jax.lax.rsqrt(jnp.square(y).mean(-1, keepdims=True) + self.epsilon)
        scale = self.scale[...].astype(jnp.float32)
        return (y * (scale + self.offset if self.offset else scale)).astype(x.dtype)


Norm = type[LayerNorm] | type[RmsNorm]


class Embedding(nnx.Module):
    def __init__(
        self, rows: int, width: int, *, axis: str | None, std: float, rngs: nnx.Rngs
    ) -> None:
        self.table = weight(normal(rngs, (rows, width), std), axis, "width")
        self.row_axis = axis

    def __call__(self, ids: jax.Array, context: Context) -> jax.Array:
        return look_up(self.table[...], ids, self.row_axis, context)


class Mlp(nnx.Module):
    def __init__(
        self, config: ModelConfig, *, std: float, output_std: float, rngs: nnx.Rngs
    ) -> None:
        width, hidden, bias = config.width, config.d_mlp, config.mlp_bias

        def widen() -> Dense:
            return Dense((width, hidden), ("width", "mlp"), std=std, bias=bias, rngs=rngs)

        self.up = widen()
        self.gate = widen() if config.gated_mlp else None
        self.down = Dense((hidden, width), ("mlp", "width"), std=output_std, bias=bias, rngs=rngs)
        self.activation = config.activation

    def __call__(self, x: jax.Array, context: Context, dropout: float = 0.0) -> jax.Array:
        x, activation = context.whole_sequence(x), ACTIVATIONS[self.activation]
        hidden = self.up(x, context)
        if self.gate is None:
            # Or XLA stores GELU's tanh too. In a scan, `remat=dots` does this job.
            hidden = (activation if context.scan_layers else jax.checkpoint(activation))(hidden)
        else:
            hidden *= activation(self.gate(x, context))
        return self.down(context.dropout(hidden, dropout), context)
