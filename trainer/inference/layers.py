"""A decoder's layers one by one, from weights that are stacked as training keeps them."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from trainer.inference.generation import in_compute_dtype
from trainer.inference.runner import Runner
from trainer.models.architecture import Weights
from trainer.parallel import pipeline
from trainer.training.step import Program

_STACKED = "blocks."


class Blocks(Sequence[Any]):
    """Slices a layer where it is used. All at once, they would be a second copy of the weights."""

    def __init__(self, program: Program, weights: dict[str, Any]) -> None:
        self._architecture, self._weights = program.architecture, weights
        layers: Any = np.arange(program.architecture.config.n_decoder_layers)
        self._places = np.argsort(pipeline.running_order(layers, program.layout)).tolist()
        self.model = self._model(0)
        """For all that is outside the blocks."""

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, layer: Any) -> Any:
        return self._model(self._places[layer]).blocks

    def _model(self, place: int) -> Any:
        weights = self._weights.items()
        return self._architecture.model(
            {name: w[place] if name.startswith(_STACKED) else w for name, w in weights}
        )


def unstacking(runner: Runner) -> Any:
    """A program that copies each stacked weight to a tuple of layers, or None if there is no room.

    Without the copy, every token pays for slicing and casting the weights.
    """
    program = runner.program
    rules, axes, narrow = program.rules, program.architecture.axes, in_compute_dtype(program)
    held = {n: w for n, w in runner.abstract_weights.items() if n.startswith(_STACKED)}
    dtypes = {n: min(narrow[n].dtype, w.dtype, key=lambda d: d.itemsize) for n, w in held.items()}
    size = sum(
        math.prod(rules.sharding(None, *axes[n][1:]).shard_shape(w.shape)) * dtypes[n].itemsize
        for n, w in held.items()
    )
    if size > runner.spare_bytes:
        return None

    def unstack(weights: Weights) -> dict[str, Any]:
        return {name: tuple(jnp.unstack(weights[name].astype(dtypes[name]))) for name in held}

    step = jax.jit(unstack, out_shardings={n: rules.sharding(*axes[n][1:]) for n in held})
    return runner.compile("unstack", lambda: step.lower(runner.abstract_weights))
