"""Everything that a step changes and a checkpoint keeps, and where each part of it lives."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, TypedDict

import jax
import jax.numpy as jnp
import optax

from trainer.config.job import Job
from trainer.models.architecture import REFERENCE, Architecture, Weights
from trainer.parallel import pipeline
from trainer.parallel.layout import Layout
from trainer.parallel.sharding import Rules
from trainer.training import optimizer
from trainer.training.muon import Muon

INITIAL_LOSS_SCALE = 2.0**16


class State(TypedDict):
    weights: Weights  # trainable and frozen, with any adapter and any copies for a reference model
    optimizer: optimizer.Slots  # of the trainable weights
    step: jax.Array
    updates: jax.Array  # fewer than the steps, if float16 skipped any
    loss_scale: jax.Array
    steps_at_scale: jax.Array


@dataclasses.dataclass(frozen=True)
class StatePlan:
    """Creates states. A checkpoint has layers in order; a circular pipeline interleaves them."""

    job: Job
    architecture: Architecture
    rules: Rules

    @functools.cached_property
    def frozen(self) -> frozenset[str]:
        return self._fixed | {REFERENCE + name for name in self._copied}

    @property
    def trainable_parameters(self) -> int:
        names = self.architecture.shapes.keys() - self.frozen
        return sum(math.prod(self.architecture.unpadded_shape(name)) for name in names)

    def trainable(self, weights: Weights) -> Weights:
        return {name: weight for name, weight in weights.items() if name not in self.frozen}

    def transformation(self, learning_rate: jax.Array | float) -> optax.GradientTransformation:
        job, architecture = self.job, self.architecture
        muon = Muon(architecture.axes, self.rules, full_precision=job.precision == "float32")
        return optimizer.create(job.optimizer, architecture.is_stacked, learning_rate, muon)

    def abstract_weights(self) -> dict[str, jax.ShapeDtypeStruct]:
        weights = self.architecture.abstract_weights(self.rules)
        weights |= {REFERENCE + name: weights[name] for name in self._copied}
        return {name: like.update(dtype=self._dtype(name)) for name, like in weights.items()}

    def abstract(self, offloaded: bool = True) -> Any:
        """Shapes with shardings. Without `offloaded`, all of it is in device memory."""
        weights = self.abstract_weights()
        shapes: Any = jax.eval_shape(self._initial_state, weights)
        placed = jax.tree.map(lambda x: x.update(sharding=self.rules.sharding()), shapes)
        placed["weights"] = weights
        for name, slots in shapes["optimizer"].items():
            for slot, shape in slots.items():
                axes = self.architecture.axes[name]
                if shape.shape != weights[name].shape:  # factored, and small
                    axes = axes[:1] if self.architecture.is_stacked(name) else ()
                sharding = self.rules.optimizer_sharding(axes, shape.shape[: len(axes)])
                if offloaded and self.job.optimizer.offload:
                    sharding = sharding.with_memory_kind("pinned_host")
                placed["optimizer"][name][slot] = shape.update(sharding=sharding)
        return placed

    def shardings(self, offloaded: bool = True) -> Any:
        return jax.tree.map(lambda x: x.sharding, self.abstract(offloaded))

    def initializer(self) -> Any:
        """seed -> a new state, in stored order. Each device makes only its own shards."""

        def initialize(seed: jax.Array) -> State:
            return self._initial_state(self.architecture.initial_weights(seed))

        return jax.jit(initialize, out_shardings=self.shardings())

    def from_weights(self, weights: Weights) -> State:
        """A new state that takes over the model's `weights`."""
        begin = jax.jit(self._initial_state, out_shardings=self.shardings(), donate_argnums=0)
        return self.from_stored(begin(weights))

    def to_stored(self, state: State) -> State:
        return self._reorder(state, to_running=False)

    def from_stored(self, state: State) -> State:
        return self._reorder(state, to_running=True)

    @functools.cached_property
    def _fixed(self) -> frozenset[str]:
        own = self.architecture.own_weights
        return frozenset(own) if self.job.lora else self.job.frozen_among(own)

    @functools.cached_property
    def _copied(self) -> list[str]:
        """A reference model shares the frozen weights, and needs a copy of the others."""
        own = self.architecture.own_weights if self.job.uses_reference else []
        return [name for name in own if name not in self._fixed]

    def _dtype(self, name: str) -> str:
        return self.job.frozen_type if name in self.frozen else "float32"

    def _initial_state(self, weights: Weights) -> State:
        """What `weights` lack of an adapter or a reference model is made here."""
        lora = self.architecture.lora
        added = {REFERENCE + name: weights[name] for name in self._copied}
        weights = added | (lora.initial_weights(self.job.seed) if lora else {}) | weights
        transformation = self.transformation(0.0)
        return State(
            weights={name: weight.astype(self._dtype(name)) for name, weight in weights.items()},
            optimizer=optimizer.to_slots(transformation.init(self.trainable(weights))),
            step=jnp.int32(0),
            updates=jnp.int32(0),
            loss_scale=jnp.float32(INITIAL_LOSS_SCALE),
            steps_at_scale=jnp.int32(0),
        )

    def _reorder(self, state: State, to_running: bool) -> State:
        if self.rules.layout.rounds == 1:
            return state

        def move(path: Any, array: jax.Array, like: jax.ShapeDtypeStruct) -> jax.Array:
            name = path[1].key.removeprefix(REFERENCE) if len(path) > 1 else None
            if not (name and self.architecture.is_stacked(name)):
                return array
            moved = _exchange(self.rules.layout, to_running, like.sharding)(array)
            # One at a time: side by side, exchanges between CPU processes can deadlock.
            return jax.block_until_ready(moved)

        return jax.tree.map_with_path(move, state, self.abstract())


@functools.cache
def _exchange(
    layout: Layout, to_running: bool, home: jax.NamedSharding
) -> Callable[[jax.Array], jax.Array]:
    @jax.shard_map(mesh=home.mesh, in_specs=home.spec, out_specs=home.spec)
    def trade(held: jax.Array) -> jax.Array:
        return pipeline.trade_layers(held, layout, to_running)

    def exchange(array: jax.Array) -> jax.Array:
        return trade(jax.device_put(array, home.with_memory_kind("device")))

    return jax.jit(exchange, out_shardings=home)
