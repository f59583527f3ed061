"""Loss and accuracy over held-out rows."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from trainer.data.feed import Rows
from trainer.models.architecture import Weights
from trainer.training.batches import batches
from trainer.training.step import Program


def evaluate(
    program: Program,
    eval_step: Callable[..., Any],
    weights: Weights,
    rows: Rows,
    *,
    most_batches: int | None = None,
    on_batch: Callable[[], None] = lambda: None,
    between_batches: Callable[[], None] = lambda: None,
) -> dict[str, float]:
    """Every row counts once: those that fill up the last batch have no weight."""
    size = program.layout.batch
    count = min(math.ceil(len(rows) / size), most_batches or len(rows))
    sums: dict[str, np.ndarray] = {}
    with contextlib.closing(batches(rows, range(count), size, program.batch_sharding)) as feed:
        for batch in feed:
            if sums:
                between_batches()
            for term, values in eval_step(weights, batch).items():
                sums[term] = sums.get(term, 0) + np.asarray(values, np.float64)
            on_batch()
    means = {term: (values[:2] / max(values[2], 1)).tolist() for term, values in sums.items()}
    token_loss, accuracy = means.pop("tokens")
    return {
        "loss": token_loss + sum(loss for loss, _ in means.values()),
        "perplexity": math.exp(min(token_loss, 700)),
        "accuracy": accuracy,
        "tokens": round(sums["tokens"][2]),
        **{f"{term}_accuracy": share for term, (_, share) in means.items()},
    }
