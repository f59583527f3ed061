"""The output projection and the cross-entropy, fused so that the logits are never held whole.

Both methods work through the tokens a chunk at a time. `cross_entropy` takes each chunk's
gradients while its logits are at hand, so it computes them once. `log_probs` cannot know how its
result will be used, so its backward pass computes them again.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from trainer.config.model import ModelConfig
from trainer.models.context import Context
from trainer.models.layers import Embedding, softcapped
from trainer.models.lookup import sum_table_gradient
from trainer.parallel import memory
from trainer.parallel.sharding import Rules


class CrossEntropy(NamedTuple):
    """Weighted sums over a batch, not means, so that batches can be added up."""

    loss: jax.Array
    correct: jax.Array
    z_loss: jax.Array  # the part of `loss` that `context.z_loss` adds. It has no gradient itself.


class Head(NamedTuple):
    table: jax.Array  # [padded vocabulary, width]
    bias: jax.Array | None = None


class _Softmax(NamedTuple):
    vocab_size: int
    softcap: float | None
    z_loss: float = 0.0


class _Pass(NamedTuple):
    sums: CrossEntropy
    log_probs: jax.Array
    is_greedy: jax.Array  # whether no token is more likely than the target
    gradients: tuple[jax.Array, Head] | None  # of `sums.loss`, by the hidden states and the head


class LanguageModel(nnx.Module):
    """Calling one with `(batch, context)` gives its hidden states, [batch, length, width]."""

    config: ModelConfig
    tokens: Embedding
    output: Embedding | None  # None if the head is tied to `tokens`

    def head(self) -> Head:
        return Head((self.output or self.tokens).table[...])

    def logits(self, hidden: jax.Array) -> jax.Array:
        """Whole and in float32, with the vocabulary's padding, for a few tokens at a time."""
        table, bias = self.head()
        logits = jnp.einsum("...d,vd->...v", hidden, table, preferred_element_type=jnp.float32)
        return softcapped(logits + (0 if bias is None else bias), self.config.logit_softcap)

    def cross_entropy(
        self, hidden: jax.Array, targets: jax.Array, weights: jax.Array, context: Context
    ) -> CrossEntropy:
        """`weights` get no gradient."""
        run = functools.partial(_run, self._softmax(context.z_loss), context.rules)

        def forward(*inputs: Any) -> tuple[CrossEntropy, Any]:
            result = run(*inputs, gradients=True)
            return result.sums, result.gradients

        def backward(gradients: Any, cotangent: CrossEntropy) -> Any:
            scaled = jax.tree.map(lambda g: (g * cotangent.loss).astype(g.dtype), gradients)
            return *scaled, None, None

        sums = jax.custom_vjp(lambda *inputs: run(*inputs, gradients=False).sums)
        sums.defvjp(forward, backward)
        return sums(hidden, self.head(), targets, weights)

    def log_probs(self, hidden: jax.Array, targets: jax.Array, context: Context) -> jax.Array:
        """The log-probability of each target, [batch, length], in float32."""
        run: Any = functools.partial(_run, self._softmax(0.0), context.rules)

        def forward(*inputs: Any) -> tuple[jax.Array, Any]:
            return run(*inputs, jnp.zeros(targets.shape), gradients=False).log_probs, inputs

        def backward(inputs: Any, cotangent: jax.Array) -> Any:
            return *run(*inputs, -cotangent, gradients=True).gradients, None

        per_token = jax.custom_vjp(lambda *inputs: forward(*inputs)[0])
        per_token.defvjp(forward, backward)
        return per_token(hidden, self.head(), targets)

    def log_probs_and_greedy(
        self, hidden: jax.Array, targets: jax.Array, context: Context
    ) -> tuple[jax.Array, jax.Array]:
        """For evaluation: `log_probs`, and whether each target is the most likely token."""
        inputs = hidden, self.head(), targets, jnp.zeros(targets.shape)
        result = _run(self._softmax(0.0), context.rules, *inputs, gradients=False)
        return result.log_probs, result.is_greedy[:, : targets.shape[1]]

    def _softmax(self, z_loss: float) -> _Softmax:
        return _Softmax(self.config.vocab_size or 0, self.config.logit_softcap, z_loss)


def _run(
    softmax: _Softmax, rules: Rules, hidden: jax.Array, head: Head, *labels: Any, gradients: bool
) -> _Pass:
    batch: Any = rules.spec("batch", "length")
    length = hidden.shape[1]
    if extra := -length % rules.size("length"):  # tokens of no weight, so that the length splits
        hidden, *padded = (
            jnp.pad(x, [(0, 0), (0, extra), (0, 0)][: x.ndim]) for x in (hidden, *labels)
        )
        labels = tuple(padded)
    head_specs: tuple[Any, Any] = rules.spec("vocab", "width"), rules.spec("vocab")
    replicated: Any = rules.spec()
    result = jax.shard_map(
        functools.partial(_on_device, softmax, rules, gradients=gradients),
        mesh=rules.mesh,
        in_specs=(batch, rules.spec("vocab"), batch, batch),
        out_specs=_Pass(
            replicated, batch, batch, (batch, Head(*head_specs)) if gradients else None
        ),
        check_vma=False,
    )(hidden, head._replace(table=head.table.astype(hidden.dtype)), *labels)
    result = result._replace(log_probs=result.log_probs[:, :length])
    if not gradients:
        return result
    # A frozen head may be bfloat16, and JAX wants its unused gradient in the same type.
    d_hidden, d_head = jax.tree.map(
        lambda g, x: g.astype(x.dtype), result.gradients, (hidden, head)
    )
    return result._replace(gradients=(d_hidden[:, :length], d_head))


def _on_device(
    softmax: _Softmax, rules: Rules, hidden: jax.Array, head: Head, *labels: Any, gradients: bool
) -> _Pass:
    """One device's sequences against its shard of the vocabulary."""
    targets, weights = labels
    vocab_axes, token_axes = rules.table["vocab"], rules.token_axes
    ids = jax.lax.axis_index(vocab_axes) * len(head.table) + jnp.arange(len(head.table))
    matmul = functools.partial(jnp.matmul, preferred_element_type=jnp.float32)

    def one_chunk(d_head: Any, chunk: tuple[jax.Array, ...]) -> tuple[Any, Any]:
        x, target, weight = chunk
        logits = matmul(x, head.table.T) + (0 if head.bias is None else head.bias)
        capped = softcapped(logits, softmax.softcap)
        logits = jnp.where(ids < softmax.vocab_size, capped, -jnp.inf)
        largest = jax.lax.pmax(logits.max(axis=1), vocab_axes)
        logits -= largest[:, None]
        is_target = ids == target[:, None]
        total, chosen = jax.lax.psum(
            (jnp.exp(logits).sum(axis=1), jnp.where(is_target, logits, 0).sum(axis=1)), vocab_axes
        )
        losses = jnp.log(total) - chosen
        log_z = jnp.log(total) + largest
        z_loss = softmax.z_loss * (weight * log_z**2).sum() if softmax.z_loss else jnp.zeros(())
        sums = CrossEntropy(
            (weight * losses).sum() + z_loss, (weight * (chosen == 0)).sum(), z_loss
        )
        if not gradients:
            return None, (sums, (-losses, chosen == 0), None)
        probabilities = jnp.exp(logits) / total[:, None]
        if softmax.z_loss:
            probabilities *= 1 + 2 * softmax.z_loss * log_z[:, None]
        d_logits = (probabilities - is_target) * weight[:, None]
        if softmax.softcap:
            d_logits *= 1 - jnp.square(capped / softmax.softcap)
        d_bias = None if head.bias is None else d_head.bias + d_logits.sum(axis=0)
        d_logits = d_logits.astype(x.dtype)
        d_head = Head(d_head.table + matmul(d_logits.T, x), d_bias)
        return d_head, (sums, (-losses, chosen == 0), d_logits @ head.table)

    tokens = targets.size
    count = math.ceil(tokens / memory.tokens_per_loss_chunk(*head.table.shape))
    count = min(2 ** math.ceil(math.log2(count)), tokens)

    def in_chunks(array: jax.Array) -> jax.Array:
        flat = array.reshape(tokens, *array.shape[2:])
        padded = jnp.pad(flat, [(0, -tokens % count)] + [(0, 0)] * (flat.ndim - 1))
        return padded.reshape(count, -1, *flat.shape[1:])

    zeros = jax.tree.map(lambda w: jnp.zeros(w.shape, jnp.float32), head) if gradients else None
    chunks = in_chunks(hidden), in_chunks(targets), in_chunks(weights)
    d_head, (sums, by_chunk, d_hidden) = jax.lax.scan(one_chunk, zeros, chunks)
    sums = jax.lax.psum(jax.tree.map(jnp.sum, sums), token_axes)
    log_probs, is_greedy = (x.reshape(-1)[:tokens].reshape(targets.shape) for x in by_chunk)
    if not gradients:
        return _Pass(sums, log_probs, is_greedy, None)
    d_hidden = d_hidden.reshape(-1, hidden.shape[2])[:tokens].reshape(hidden.shape)
    d_head = Head(sum_table_gradient(d_head.table, rules), jax.lax.psum(d_head.bias, token_axes))
    return _Pass(sums, log_probs, is_greedy, (jax.lax.psum(d_hidden, vocab_axes), d_head))
