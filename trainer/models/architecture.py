"""A model's structure, apart from its weights, which travel as one flat dictionary by name."""

import functools
import math
from typing import Any

import jax
from flax import nnx, traverse_util

from trainer.config.lora import LoraConfig
from trainer.config.model import ModelConfig
from trainer.errors import UserError
from trainer.models.layers import Linear
from trainer.models.lora import Lora
from trainer.parallel.sharding import Axes, Rules

Weights = dict[str, jax.Array]
Batch = dict[str, jax.Array]

REFERENCE = "reference."  # before a weight's name: the copy of it that a reference model keeps


class Architecture:
    def __init__(self, config: ModelConfig, lora: LoraConfig | None = None) -> None:
        self.config = config
        model = jax.eval_shape(self._create, 0)
        self._graph, state = nnx.split(model)
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.axes: dict[str, Axes] = {}
        self._paths: dict[str, tuple[Any, ...]] = {}
        for path, parameter in nnx.to_flat_state(state):
            name, shape = ".".join(map(str, path)), parameter.get_value().shape
            if not hasattr(parameter, "axes"):
                raise UserError(
                    f"{name} of model.family={config.family} names no logical axes, so it cannot "
                    "be sharded. Create it with trainer.models.layers.weight."
                )
            self.shapes[name], self._paths[name] = shape, path
            self.axes[name] = ("layers",) * (len(shape) - len(parameter.axes)) + parameter.axes
        self.lora = Lora(lora, config, self._adaptable(model)) if lora else None
        if self.lora:
            self.shapes |= self.lora.shapes
            self.axes |= self.lora.axes

    @property
    def own_weights(self) -> list[str]:
        """The names of the model's weights, without an adapter's."""
        return list(self._paths)

    def initial_weights(self, seed: int | jax.Array) -> Weights:
        flat = dict(nnx.to_flat_state(nnx.state(self._create(seed))))
        weights = {name: flat[path].get_value() for name, path in self._paths.items()}
        return weights | (self.lora.initial_weights(seed) if self.lora else {})

    def model(self, weights: Weights) -> Any:
        model = self._without_adapter(weights)
        if self.lora:
            for layer in self.lora.factors:
                self.lora.attach(_module_at(model, self._paths[f"{layer}.kernel"]), layer, weights)
        return model

    def reference(self, weights: Weights) -> Any:
        """The model as training began: with its adapter off, and the copies of what has changed."""
        return self._without_adapter({n: weights.get(REFERENCE + n, w) for n, w in weights.items()})

    def abstract_weights(self, rules: Rules) -> dict[str, jax.ShapeDtypeStruct]:
        return {
            name: jax.ShapeDtypeStruct(shape, "float32", sharding=rules.sharding(*self.axes[name]))
            for name, shape in self.shapes.items()
        }

    def is_stacked(self, name: str) -> bool:
        return self.axes[name][:1] == ("layers",)

    def leading_axes(self, name: str) -> int:
        """How many of a weight's first axes count layers and experts."""
        return sum(axis in ("layers", "experts") for axis in self.axes[name])

    def unpadded_shape(self, name: str) -> tuple[int, ...]:
        sizes = zip(self.axes[name], self.shapes[name], strict=True)
        return tuple(self.config.vocab_size or n if axis == "vocab" else n for axis, n in sizes)

    @property
    def parameters(self) -> int:
        return sum(math.prod(self.unpadded_shape(name)) for name in self._paths)

    def _without_adapter(self, weights: Weights) -> Any:
        by_path = {path: weights[name] for name, path in self._paths.items()}
        return nnx.merge(self._graph, traverse_util.unflatten_dict(by_path))

    def _adaptable(self, model: Any) -> dict[str, tuple[tuple[int, ...], Axes]]:
        """The linear layers of the blocks. A router, whose outputs have no axis, is left out."""
        return {
            name.removesuffix(".kernel"): (self.shapes[name], self.axes[name])
            for name, path in self._paths.items()
            if name.endswith(".kernel") and self.is_stacked(name) and self.axes[name][-1]
            if isinstance(_module_at(model, path), Linear)
        }

    def _create(self, seed: int | jax.Array) -> Any:
        return self.config.spec.build(self.config, nnx.Rngs(jax.random.key(seed)))


def _module_at(model: Any, path: tuple[Any, ...]) -> Any:
    """The module that holds the weight at `path`."""
    return functools.reduce(
        lambda x, key: x[key] if isinstance(key, int) else getattr(x, key), path[:-1], model
    )
