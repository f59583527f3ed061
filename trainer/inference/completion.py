"""Completes prompts up to their stop strings, a few tokens at a time.

Unlike `Generator`, it returns to the host as it goes, which alone can see a stop string or a
signal. It also works on a training run's weights.
"""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from trainer.data.tokenizers import Tokenizer
from trainer.inference.choice import choose
from trainer.inference.generation import known_logits
from trainer.inference.layers import Blocks, unstacking
from trainer.inference.options import Sampling
from trainer.inference.runner import Progress, Runner, abstract_ids, on_devices
from trainer.inference.sampling import sequences_per_rank
from trainer.models.architecture import Weights
from trainer.models.context import Context

_TOKENS_BETWEEN_CHECKS = 8


class Completion(NamedTuple):
    prompt: np.ndarray
    stops: Sequence[str]


class Completer:
    """Compiles a prefill and a decoding step once, for requests that are sampled alike."""

    def __init__(self, runner: Runner, requests: Sequence[Completion], sampling: Sampling) -> None:
        self._runner, self._requests, self._sampling = runner, requests, sampling
        self._width = runner.width(max(len(request.prompt) for request in requests))
        program, slots = runner.program, self._width + sampling.max_tokens
        most = sequences_per_rank(program, slots, runner.spare_bytes)
        context = runner.context(len(requests), most, self._width)
        whole = context.rules.table | {"length": (), "sequence": ()}  # one token cannot be split
        rules = dataclasses.replace(context.rules, table=whole)
        self._context = dataclasses.replace(context, rules=rules)
        self._unstack = unstacking(runner)
        self._prefill, self._step = self._compile(self._context)

    def __call__(self, weights: Weights, end_ids: Collection[int], progress: Progress) -> list[str]:
        requests, size = self._requests, self._context.rules.layout.batch
        weights = weights | (self._unstack(weights) if self._unstack else {})
        # The prefill skips the padding that all of a batch's prompts have.
        order = sorted(range(len(requests)), key=lambda index: -len(requests[index].prompt))
        texts: dict[int, str] = {}
        for start in range(0, len(order), size):
            doing = f"generation batch {start // size + 1}/{-(-len(order) // size)}"
            texts |= self._complete(weights, order[start : start + size], end_ids, progress, doing)
        return [texts[index] for index in range(len(requests))]

    def _complete(
        self,
        weights: Weights,
        indices: list[int],
        end_ids: Collection[int],
        progress: Progress,
        doing: str,
    ) -> dict[int, str]:
        size, width = self._context.rules.layout.batch, self._width
        prompts = np.zeros((size, width), np.int32)
        padding, streams = np.full(size, width - 1, np.int32), np.zeros(size, np.int32)
        for row, index in enumerate(indices):
            prompt = self._requests[index].prompt
            padding[row], streams[row] = width - len(prompt), index
            prompts[row, padding[row] :] = prompt
        inputs = [on_devices(array, self._context) for array in (prompts, padding, streams)]
        progress(doing)
        tokens, state = self._prefill(weights, *inputs[:2])
        most = self._sampling.max_tokens
        written, texts = np.zeros((size, most), np.int32), dict[int, str]()
        for count in range(1, most + 1):
            tokens, state = self._step(weights, tokens, state, inputs[2], np.int32(count))
            written[:, count - 1] = tokens
            if count % _TOKENS_BETWEEN_CHECKS and count < most:
                continue
            for row, index in enumerate(indices):
                if index not in texts:
                    ids, stops = written[row, :count].tolist(), self._requests[index].stops
                    text = finished_text(ids, most, stops, end_ids, self._runner.tokenizer)
                    texts |= {} if text is None else {index: text}
            if len(texts) == len(indices):
                break
            progress(doing)
        return texts

    def _compile(self, context: Context) -> tuple[Any, Any]:
        runner, program, sampling = self._runner, self._runner.program, self._sampling
        replicated = context.rules.sharding()

        def prefill(weights: Weights, prompts: jax.Array, padding: jax.Array) -> Any:
            blocks = Blocks(program, weights)
            return blocks.model.prefill(blocks, prompts, padding, sampling.max_tokens, context)

        def step(weights: Weights, tokens: Any, state: Any, streams: Any, count: Any) -> Any:
            blocks = Blocks(program, weights)
            hidden = blocks.model.decode_step(blocks, tokens[:, None], state, context)[:, 0]
            logits = known_logits(program, blocks.model, hidden, runner.known_ids)
            key = jax.random.fold_in(jax.random.key(sampling.seed), count)
            keys = jax.vmap(jax.random.fold_in, (None, 0))(key, streams)
            return choose(logits, keys, sampling), state

        key = context.rules.layout.batch, self._width, sampling.model_dump_json()
        weights = {**runner.abstract_weights, **(self._unstack.out_info if self._unstack else {})}
        each = abstract_ids(context)
        first = runner.compile(
            ("prefill", key),
            lambda: jax.jit(prefill, out_shardings=(replicated, None)).lower(
                weights, abstract_ids(context, self._width), each
            ),
        )
        return first, runner.compile(
            ("decode", key),
            lambda: jax.jit(step, out_shardings=first.output_shardings, donate_argnums=2).lower(
                weights, *first.out_info, each, np.int32(0)
            ),
        )


def finished_text(
    ids: list[int], limit: int, stops: Sequence[str], end_ids: Collection[int], tokenizer: Tokenizer
) -> str | None:
    """The text up to the first end token or stop string, or None if it may yet go on."""
    stops = [stop for stop in stops if stop]
    # Decoding drops a special token, so a stop string that is one is known by its id.
    named = (tokenizer.token_id(stop) for stop in stops)
    ends = {*end_ids, *(n for n in named if n is not None and not tokenizer.decode([n]))}
    end = next((at for at, token in enumerate(ids) if token in ends), len(ids))
    text, is_over = tokenizer.decode(ids[:end]), end < len(ids) or end == limit
    # As if after every token. A byte that is not UTF-8 can garble the text before it.
    if any(stop in text for stop in [*stops, "\N{REPLACEMENT CHARACTER}"]):
        for count in range(max(end - _TOKENS_BETWEEN_CHECKS, 1), end + 1):
            shorter = tokenizer.decode(ids[:count])
            if any(stop in shorter for stop in stops):
                text, is_over = shorter, True
                break
    if not is_over:
        return None
    for stop in stops:
        text = text.partition(stop)[0]
    return text
