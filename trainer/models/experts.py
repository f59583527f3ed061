"""A mixture of experts, in place of the MLP: a router sends each token to a few gated MLPs."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from trainer.config.model import ModelConfig
from trainer.models import routing
from trainer.models.context import Context
from trainer.models.grouped_matmul import grouped_matmul
from trainer.models.layers import ACTIVATIONS, MATMUL, ROUTED, Linear, normal, weight
from trainer.models.stack import Counts
from trainer.parallel.sharding import Axes

_UP: Axes = ("experts", "width", "mlp")
_DOWN: Axes = ("experts", "mlp", "width")


class Matrices(Linear):
    def __init__(self, shape: tuple[int, ...], axes: Axes, std: float, rngs: nnx.Rngs) -> None:
        self.kernel = weight(normal(rngs, shape, std), *axes)

    def __call__(self) -> jax.Array:
        """An adapter is merged on each use, so that there is still one grouped matmul."""
        return self.kernel[...] if self.lora is None else self.lora.merged_into(self.kernel[...])


class Experts(nnx.Module):
    def __init__(
        self, config: ModelConfig, *, std: float, output_std: float, rngs: nnx.Rngs
    ) -> None:
        assert config.experts and config.gated_mlp and not config.mlp_bias
        count, width, hidden = config.experts, config.width, config.d_mlp
        self.router = Matrices((width, count), ("width", None), std, rngs)
        self.gate = Matrices((count, width, hidden), _UP, std, rngs)
        self.up = Matrices((count, width, hidden), _UP, std, rngs)
        self.down = Matrices((count, hidden, width), _DOWN, output_std, rngs)
        self.config, self.count = config, count

    def __call__(
        self, x: jax.Array, context: Context, segments: jax.Array | None = None
    ) -> tuple[jax.Array, dict[str, Any]]:
        """Also returns the load-balancing loss and the load. Segment 0 counts in neither."""
        config, x = self.config, context.whole_sequence(x)
        router = self.router().astype(x.dtype)
        logits = jnp.matmul(x, router, preferred_element_type=jnp.float32)
        probabilities = jax.nn.softmax(context.whole_sequence(logits))
        choices = self._choose(probabilities, context)
        is_chosen = jax.nn.one_hot(choices, self.count)  # [batch, length, k, experts]
        scores = (is_chosen * probabilities[:, :, None]).sum(axis=-1)
        if config.normalize_routing:
            scores /= scores.sum(axis=-1, keepdims=True)

        # Switch Transformer's loss, on each sequence alone. It is k when the load is even.
        is_real = jnp.ones((*x.shape[:2], 1)) if segments is None else segments[:, :, None] > 0
        tokens = jnp.maximum(is_real.sum(axis=1), 1)
        load = (is_chosen.sum(axis=2) * is_real).sum(axis=1)
        mean_probability = (probabilities * is_real).sum(axis=1) / tokens
        imbalance = self.count * (load / tokens * mean_probability).sum(axis=1)
        extras: dict[str, Any] = {"expert_load": Counts(load)}
        if config.balance_loss:
            extras["balance"] = config.balance_loss / config.layers * imbalance
        return self._mix(x, scores, choices, context), extras

    def _choose(self, probabilities: jax.Array, context: Context) -> jax.Array:
        k, spec = self.config.experts_per_token or 1, _token_spec(probabilities, context)

        @jax.shard_map(mesh=context.rules.mesh, in_specs=spec, out_specs=spec, check_vma=False)
        def top(probabilities: jax.Array) -> jax.Array:  # XLA would gather all tokens for this
            return jax.lax.top_k(probabilities, k)[1]

        # Always kept, since rounding could make a second forward pass choose otherwise.
        return checkpoint_name(top(jax.lax.stop_gradient(probabilities)), ROUTED)

    def _mix(
        self, x: jax.Array, scores: jax.Array, choices: jax.Array, context: Context
    ) -> jax.Array:
        rules, activation = context.rules, ACTIVATIONS[self.config.activation]
        shard_axes = rules.mesh_axes(*_UP)[1]

        def mlps(weights: Any, rows: jax.Array, scores: jax.Array, sizes: jax.Array) -> jax.Array:
            matmul = functools.partial(grouped_matmul, sizes=sizes, context=context)
            gate, up = (checkpoint_name(matmul(rows, w), MATMUL) for w in weights[:2])
            # Scaled here, so that the backward pass does not need the last matmul's result.
            return matmul((activation(gate) * up * scores).astype(rows.dtype), weights[2])

        run = functools.partial(routing.run_locally, mlps, self.count)
        if rules.size("experts") > 1:
            run = functools.partial(routing.run_across_devices, mlps, self.count, rules.token_axes)

        def on_device(shards: Any, *by_token: jax.Array) -> jax.Array:
            weights = tuple(
                jax.lax.all_gather(shard, shard_axes, axis=axis, tiled=True)
                for shard, axis in zip(shards, (1, 1, 2), strict=True)
            )
            mixed = run(weights, *(array.reshape(-1, array.shape[2]) for array in by_token))
            return mixed.reshape(1, *by_token[0].shape)

        tokens = _token_spec(x, context)
        mix: Any = jax.shard_map(
            on_device,
            mesh=rules.mesh,
            in_specs=((*[rules.spec(*_UP)] * 2, rules.spec(*_DOWN)), tokens, tokens, tokens),
            out_specs=jax.P(rules.table["mlp"], *tokens),  # each tensor shard's part of the sum
            check_vma=False,
        )
        if rules.layout.remat == "none":  # or every layer would keep its gathered weights
            keep = jax.checkpoint_policies.save_only_these_names(MATMUL)
            mix = jax.checkpoint(mix, policy=keep, prevent_cse=not context.scan_layers)
        shards = tuple(part().astype(x.dtype) for part in (self.gate, self.up, self.down))
        return checkpoint_name(context.stream(mix(shards, x, scores, choices).sum(axis=0)), MATMUL)


def _token_spec(x: jax.Array, context: Context) -> jax.P:
    """A length that does not divide, as in decoding, stays whole."""
    rules = context.rules
    return rules.spec("batch", None if x.shape[1] % rules.size("length") else "length")
