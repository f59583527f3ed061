"""Loss and metrics over held-out data."""

import contextlib
import math
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import jax
import numpy as np

from trainer.models.architecture import Weights
from trainer.runs import Run
from trainer.runs.metrics import CORPUS_LOSS
from trainer.training.batches import batches
from trainer.training.feed import HeldOut
from trainer.training.step import Program, TermSums


class TaskScorer(Protocol):
    """Runs `eval.tasks`. It needs inference, which is above training, so the API supplies it."""

    def compile(self, program: Program, run: Run) -> None: ...

    def scores(self, weights: Weights, progress: Callable[[str], None]) -> dict[str, float]:
        """Every process calls `progress` at the same points, seconds apart. It may raise."""


def evaluate(
    program: Program,
    eval_step: Callable[..., Any],
    weights: Weights,
    held_out: HeldOut,
    *,
    max_batches: int | None = None,
    on_batch: Callable[[], None] = lambda: None,
    between_batches: Callable[[], None] = lambda: None,
) -> dict[str, float]:
    """Every example counts once: those that pad a batch have no weight.

    Under a limit, each corpus's sample is scaled to the corpus's size, so the result estimates
    the unlimited one.
    """
    size, sharding = program.layout.batch, program.batch_sharding
    samples = held_out.samples(size, max_batches)
    overall: dict[str, TermSums] = {}
    losses, tokens = {}, 0
    for sample in samples:
        sums: dict[str, TermSums] = {}
        numbers = range(math.ceil(len(sample.examples) / size))
        with contextlib.closing(batches(sample.examples, numbers, size, sharding)) as feed:
            for batch in feed:
                if sums or overall:
                    between_batches()
                _add(sums, eval_step(weights, batch))
                on_batch()
        _add(overall, sums, sample.scale)
        losses[CORPUS_LOSS + sample.corpus] = _means(sums)["loss"]
        tokens += round(float((sums.get("tokens") or next(iter(sums.values()))).total))
    return _means(overall) | {"tokens": tokens} | (losses if len(samples) > 1 else {})


def _add(sums: dict[str, TermSums], terms: Mapping[str, TermSums], scale: float = 1) -> None:
    for name, term in terms.items():
        term = jax.tree.map(lambda value: scale * np.asarray(value, np.float64), term)
        sums[name] = jax.tree.map(np.add, sums[name], term) if name in sums else term


def _means(sums: Mapping[str, TermSums]) -> dict[str, float]:
    result = {"loss": 0.0}
    for name, term in sorted(sums.items(), key=lambda item: item[0] != "tokens"):
        total = max(float(term.total), 1)
        result["loss"] += float(term.loss) / total
        if name == "tokens":
            result["perplexity"] = math.exp(min(float(term.loss) / total, 700))
        result |= {key: float(value) / total for key, value in term.metrics.items()}
    return result
