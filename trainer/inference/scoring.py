"""The log-likelihood of continuations, truncated as lm-evaluation-harness does."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from trainer.inference.prompts import DocumentPrompts, Pair
from trainer.inference.runner import (
    Progress,
    Runner,
    abstract_ids,
    on_devices,
    require_decoder,
    session_runner,
)
from trainer.inference.session import InferenceSession
from trainer.models.architecture import Batch, Weights
from trainer.models.context import Context
from trainer.models.t5.modules import START

_TOKENS_PER_RANK = 4096  # in one batch, for each data-parallel rank


def log_likelihood(session: InferenceSession, texts: Sequence[tuple[str, str]]) -> list[float]:
    """For each (context, continuation), the sum of the continuation's token log-probabilities."""
    require_decoder(session.job.model.spec.kind)
    runner, weights, progress = session_runner(session)
    prompts = session.cached(
        "prompts", lambda: DocumentPrompts(session.job, session.tokenizer, runner.longest)
    )
    return [total for total, _ in Scorer(runner, prompts.pairs(texts))(weights(), progress)]


@dataclasses.dataclass
class _Sequence:
    """One forward pass. Pairs that differ only in their last token, such as A to D, share it."""

    tokens: np.ndarray
    encoder_tokens: np.ndarray
    scored: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)  # by the pair's index

    @property
    def length(self) -> int:
        return max(len(self.tokens), len(self.encoder_tokens))


@dataclasses.dataclass(frozen=True)
class _Batch:
    sequences: list[_Sequence]
    context: Context
    width: int
    step: Any


class Scorer:
    """Plans and compiles its batches once, and then scores the same pairs on any weights."""

    def __init__(self, runner: Runner, pairs: Sequence[Pair]) -> None:
        self._runner, self._count = runner, len(pairs)
        self._has_encoder = bool(runner.program.job.encoder_length)
        self._batches: list[_Batch] = []
        # Longest first, so that a batch holds little padding and running out of memory comes early.
        sequences = sorted(self._sequences(pairs), key=lambda sequence: -sequence.length)
        done, size, width = 0, 0, 0
        while (left := len(sequences) - done) > 0:
            needed = runner.width(sequences[done].length)
            if needed != width and left > size:  # one last batch is not worth another program
                width = needed
                context = runner.context(left, _TOKENS_PER_RANK // width, width)
                step, size = self._compile(context, width), context.rules.layout.batch
            self._batches.append(_Batch(sequences[done : done + size], context, width, step))
            done += size

    def __call__(self, weights: Weights, progress: Progress) -> list[tuple[float, bool]]:
        """Each pair's log-likelihood, and whether greedy decoding would write its continuation."""
        results = [(0.0, True)] * self._count
        for number, batch in enumerate(self._batches, 1):
            progress(f"log-likelihood batch {number}/{len(self._batches)}")
            outputs = jax.device_get(batch.step(weights, self._inputs(batch)))
            for sequence, log_probs, is_greedy in zip(batch.sequences, *outputs, strict=False):
                start = 0
                for index, ids in sequence.scored.items():
                    own = slice(start, start := start + len(ids))
                    results[index] = math.fsum(log_probs[own]), bool(is_greedy[own].all())
        return results

    def _sequences(self, pairs: Sequence[Pair]) -> list[_Sequence]:
        runner, sequences = self._runner, []
        newest: dict[tuple[bytes, bytes], _Sequence] = {}
        for index, (given, scored) in enumerate(pairs):
            if not len(scored):
                continue
            before = [START] if self._has_encoder else given
            tokens = np.concatenate([before, scored[:-1]], dtype=np.int32)[-runner.longest :]
            encoded = (
                given[-runner.program.job.encoder_length :] if self._has_encoder else given[:0]
            )
            shared = newest.get(key := (tokens.tobytes(), encoded.tobytes()))
            if not shared or sum(map(len, [*shared.scored.values(), scored])) > shared.length:
                sequences.append(shared := _Sequence(tokens, encoded))
            shared.scored[index], newest[key] = scored, shared
        return sequences

    def _names(self) -> list[str]:
        for_t5 = ["segments", "encoder_tokens", "encoder_segments"] if self._has_encoder else []
        return ["tokens", "targets", "places", *for_t5]

    def _inputs(self, batch: _Batch) -> Batch:
        """Each of `targets` is predicted from the token that `places` names."""
        shape = batch.context.rules.layout.batch, batch.width
        arrays = {name: np.zeros(shape, np.int32) for name in self._names()}
        for index, sequence in enumerate(batch.sequences):
            end, scored = len(sequence.tokens), list(sequence.scored.values())
            values = {
                "tokens": sequence.tokens,
                "targets": np.concatenate(scored),
                "places": np.concatenate([np.arange(end - len(ids), end) for ids in scored]),
                "segments": np.ones(end),
                "encoder_tokens": sequence.encoder_tokens,
                "encoder_segments": np.ones(len(sequence.encoder_tokens)),
            }
            for name, array in arrays.items():
                array[index, : len(values[name])] = values[name]
        return {name: on_devices(array, batch.context) for name, array in arrays.items()}

    def _compile(self, context: Context, width: int) -> Any:
        runner = self._runner

        def score(weights: Weights, batch: Batch) -> tuple[jax.Array, jax.Array]:
            model = runner.program.architecture.model(weights)
            hidden = jnp.take_along_axis(model(batch, context), batch["places"][..., None], axis=1)
            return model.log_probs_and_greedy(hidden, batch["targets"], context)

        step = jax.jit(score, out_shardings=context.rules.sharding())
        batch = dict.fromkeys(self._names(), abstract_ids(context, width))
        key = "score", context.rules.layout.batch, width
        return runner.compile(key, lambda: step.lower(runner.abstract_weights, batch))
