"""LoRA: a frozen kernel W acts as W + scale * A @ B, where A and B are thin and train."""

import zlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from trainer.config.lora import LoraConfig, is_expert
from trainer.config.model import ModelConfig
from trainer.errors import UserError
from trainer.models.layers import LowRank
from trainer.parallel.sharding import Axes


class Lora:
    """The names, shapes and axes of an adapter's weights, for kernels with these."""

    def __init__(
        self,
        config: LoraConfig,
        model: ModelConfig,
        kernels: Mapping[str, tuple[tuple[int, ...], Axes]],
    ) -> None:
        if config.rank > model.width:
            raise UserError(
                f"lora.rank={config.rank} is above the model's width of {model.width}. "
                "Choose a rank such as 16, or train every weight with lora=null."
            )
        self.config = config
        self.factors: dict[str, tuple[str, str]] = {}
        """By layer, the names of its A and its B."""
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.axes: dict[str, Axes] = {}
        firsts: dict[str, str] = {}
        for layer in config.select(model, kernels):
            # Layers that are one matrix in transformers share their A, as they do in peft.
            first = firsts.setdefault(peft_module(model, layer), layer)
            a, b = self.factors[layer] = f"{first}.lora_a", f"{layer}.lora_b"
            (*stacks, inputs, outputs), axes = kernels[layer]
            self.shapes |= {a: (*stacks, inputs, config.rank), b: (*stacks, config.rank, outputs)}
            self.axes |= {a: (*axes[:-1], None), b: (*axes[:-2], None, axes[-1])}
        if not self.factors:
            raise UserError(
                f"The blocks of model.family={model.family} have no layer that LoRA can adapt. "
                "Build them from trainer.models.layers.Dense."
            )

    def initial_weights(self, seed: int | jax.Array) -> dict[str, jax.Array]:
        """As in peft. B is zero, so that training starts from the model itself."""
        weights = {name: jnp.zeros(shape) for name, shape in self.shapes.items()}
        for name, _ in self.factors.values():
            key = jax.random.fold_in(jax.random.key(seed), zlib.crc32(name.encode()))
            bound = self.shapes[name][-2] ** -0.5
            weights[name] = jax.random.uniform(key, self.shapes[name], minval=-bound, maxval=bound)
        return weights

    def attach(self, module: Any, layer: str, weights: Mapping[str, jax.Array]) -> None:
        a, b = (weights[name] for name in self.factors[layer])
        module.lora = nnx.data(LowRank(a, b, self.config.scale))


def peft_module(model: ModelConfig, layer: str) -> str:
    """What holds a layer's matrix in a loaded transformers model, with {} for the block."""
    if is_expert(model, layer):  # there, all experts' gates and ups are one tensor
        matrix = "down_proj" if layer.endswith(".down") else "gate_up_proj"
        return f"model.layers.{{}}.mlp.experts.{matrix}"
    return model.adapter.modules_of(model)[layer] if model.spec.hf else layer
