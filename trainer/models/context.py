"""What a forward pass needs to know besides its weights and inputs."""

import contextlib
import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp

from trainer.config.hardware import Accelerator
from trainer.config.job import Job
from trainer.models import dropout, quantized
from trainer.parallel.attention_plan import AttentionPlan, plan_attention
from trainer.parallel.expert_plan import ExpertPlan, plan_experts
from trainer.parallel.memory import scans_layers
from trainer.parallel.sharding import Rules


@dataclasses.dataclass(frozen=True)
class Context:
    rules: Rules
    dtype: jnp.dtype
    attention: AttentionPlan = dataclasses.field(default_factory=AttentionPlan)
    experts: ExpertPlan = dataclasses.field(default_factory=ExpertPlan)
    scan_layers: bool = True
    quantization: str | None = None  # the 8-bit type of the matmuls' operands
    dropout_rng: str = "hash"
    # One key per sequence, so that dropout does not depend on the sharding. None turns it off.
    keys: jax.Array | None = None
    # Inside a block: its index in its stack. It is a traced scalar, so use `jnp.where`, not `if`.
    layer: jax.Array | None = None
    # The training step passes a dictionary, to which each stack adds its blocks' losses.
    auxiliary_losses: dict[str, jax.Array] | None = None
    # Another, for their counts: [layers, bins], summed over the sequences.
    counts: dict[str, jax.Array] | None = None
    # For an objective with `uses_reference`: the model that the run began with. It never trains.
    reference: Any = None
    z_loss: float = 0.0  # its weight, which only the training step sets

    @classmethod
    def create(cls, job: Job, rules: Rules, accelerator: Accelerator) -> Self:
        return cls(
            rules,
            jnp.dtype(job.compute_dtype),
            plan_attention(job, accelerator),
            plan_experts(job, accelerator),
            scan_layers=scans_layers(job, accelerator),
            quantization=job.precision if job.precision in quantized.MATMULS else None,
            dropout_rng=job.dropout_rng or "hash",
        )

    def matmul_precision(self) -> contextlib.AbstractContextManager[Any]:
        """Trace within this. Otherwise a TPU multiplies float32 as bfloat16, and a GPU as TF32."""
        if self.dtype == jnp.float32:
            return jax.default_matmul_precision("highest")
        return contextlib.nullcontext()

    def matmul(self, x: jax.Array, kernel: jax.Array) -> jax.Array:
        multiply = quantized.MATMULS[self.quantization] if self.quantization else jnp.matmul
        return multiply(x, kernel.astype(x.dtype))

    def within(self, mesh_axis: str) -> Self:
        return dataclasses.replace(self, rules=self.rules.within(mesh_axis))

    def at_layer(self, index: int | jax.Array) -> Self:
        return dataclasses.replace(self, layer=jnp.asarray(index))

    def branch(self, number: int | jax.Array) -> Self:
        """A context whose dropout is independent of any other branch's."""
        if self.keys is None:
            return self
        keys = jax.vmap(jax.random.fold_in, (0, None))(self.keys, number)
        return dataclasses.replace(self, keys=keys)

    def dropout(self, x: jax.Array, rate: float) -> jax.Array:
        if self.keys is None or not rate:
            return x
        mask = dropout.MASKS[self.dropout_rng]
        keep = jax.vmap(lambda key: mask(key, x.shape[1:], rate))(self.keys)
        return jnp.where(keep, x / (1 - rate), 0)

    def stream(self, x: jax.Array) -> jax.Array:
        """Pin the sharding of the residual stream, [batch, length, width]."""
        return self.rules.constrain(x, "batch", "sequence", None)

    def whole_sequence(self, x: jax.Array) -> jax.Array:
        """Gather the sequence over the tensor axis, before a layer that splits heads or its MLP."""
        return self.rules.constrain(x, "batch", "length", None)
