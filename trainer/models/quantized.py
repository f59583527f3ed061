"""Matmuls on 8-bit operands: [batch, length, inputs] @ [inputs, outputs], both of one type.

The scales come from the operands themselves, so there is no history to keep in a checkpoint.
"""

import jax
import jax.numpy as jnp

Quantized = tuple[jax.Array, jax.Array]  # values, and the scale that restores them


@jax.custom_vjp
def int8_matmul(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Each token and each output has its own scale, so no sequence affects another."""
    import qwix

    operands = (
        qwix.quantize(x, jnp.int8, channelwise_axes=(0, 1)),
        qwix.quantize(kernel, jnp.int8, channelwise_axes=(1,)),
    )
    return qwix.dot_general(*operands, (((2,), (0,)), ((), ()))).astype(x.dtype)


def _int8_backward(operands: tuple[jax.Array, ...], gradient: jax.Array) -> tuple[jax.Array, ...]:
    x, kernel = operands
    # The kernel's gradient sums over tokens, where one scale would round the small ones to zero.
    return int8_matmul(gradient, kernel.T), jnp.einsum("bli,blo->io", x, gradient)


int8_matmul.defvjp(lambda *operands: (int8_matmul(*operands), operands), _int8_backward)


@jax.custom_vjp
def fp8_matmul(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Each operand has one scale, with which its largest value just fits."""
    return _fp8_forward(x, kernel)[0]


def _fp8_forward(x: jax.Array, kernel: jax.Array) -> tuple[jax.Array, tuple[Quantized, Quantized]]:
    operands = _to_fp8(x, jnp.float8_e4m3fn), _to_fp8(kernel, jnp.float8_e4m3fn)
    return _dot(*operands, ((2,), (0,))).astype(x.dtype), operands


def _fp8_backward(operands: tuple[Quantized, ...], gradient: jax.Array) -> tuple[jax.Array, ...]:
    x, kernel = operands
    wide_range = _to_fp8(gradient, jnp.float8_e5m2)
    return (
        _dot(wide_range, kernel, ((2,), (1,))).astype(gradient.dtype),
        _dot(x, wide_range, ((0, 1), (0, 1))).astype(gradient.dtype),
    )


def _to_fp8(x: jax.Array, dtype: jax.typing.DTypeLike) -> Quantized:
    largest = float(jnp.finfo(dtype).max)
    scale = jnp.maximum(jnp.abs(x).max().astype(jnp.float32), 1e-30) / largest
    return jnp.clip(x / scale, -largest, largest).astype(dtype), scale


def _dot(left: Quantized, right: Quantized, summed: tuple[tuple[int, ...], ...]) -> jax.Array:
    dimensions = (summed[0], summed[1]), ((), ())
    product = jax.lax.dot_general(left[0], right[0], dimensions, preferred_element_type=jnp.float32)
    return product * (left[1] * right[1])


fp8_matmul.defvjp(_fp8_forward, _fp8_backward)

MATMULS = {"int8": int8_matmul, "fp8": fp8_matmul}
