"""Generates one sequence a token at a time, with a KV cache that lasts between calls."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from trainer.inference.choice import choose
from trainer.inference.generation import known_logits, unstacked
from trainer.inference.options import Sampling
from trainer.models.kv_cache import DecodeState, KVCache
from trainer.training.step import Program

_CHUNK = 32  # tokens of a prompt that are read at a time; a turn adds few
_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class Streamer:
    """Compiles twice, for a chunk of a prompt and for one token, whatever the prompts' lengths."""

    def __init__(
        self, program: Program, weights: dict[str, Any], slots: int, known_ids: int
    ) -> None:
        self._program, self._weights, self._known_ids = program, weights, known_ids
        self._slots, self._chunk = slots, min(_CHUNK, slots)
        self._replicated = program.rules.sharding()
        self._empty = jax.jit(self._empty_caches)
        self._caches: list[KVCache] = self._empty()
        self._held: list[int] = []  # the ids that are in the caches
        self._steps = {width: self._compile(width) for width in {1, self._chunk}}

    def generate(
        self, prompt: Sequence[int], limit: int, sampling: Sampling, stream: int
    ) -> Iterator[int]:
        """`limit` ids, drawn as a `Generator` draws those of a request with this `stream`."""
        ids, draw = list(prompt), _chooser(sampling.model_copy(update={"seed": 0, "max_tokens": 1}))
        for count in range(limit):
            logits = np.asarray(self._logits_after(ids))[:1]
            ids.append(int(draw(logits, np.uint32(sampling.seed), stream, count)))
            yield ids[-1]

    def _logits_after(self, ids: list[int]) -> jax.Array:
        """Reads only what follows the part of `ids` that the caches hold already."""
        pairs = enumerate(zip(self._held, ids[:-1], strict=False))
        start = next((n for n, (a, b) in pairs if a != b), min(len(self._held), len(ids) - 1))
        # A call that is interrupted has given its caches away.
        caches, self._caches, self._held = self._caches or self._empty(), [], []
        while start < len(ids):
            width = 1 if start == len(ids) - 1 else self._chunk
            start = min(start, self._slots - width)
            part = ids[start : start + width]
            tokens = np.pad(np.array(part, np.int32), (0, width - len(part)))
            place = np.int32(start), np.int32(len(part) - 1)
            logits, caches = self._steps[width](self._weights, caches, tokens, *place)
            start += len(part)
        self._caches, self._held = caches, ids[:]
        return logits

    def _empty_caches(self) -> list[KVCache]:
        """No layer's is a ring, which could not go back to a turn that the template rewrites."""
        program, model = self._program, self._program.architecture.config
        size = program.layout.batch, self._slots
        return [KVCache.empty(model, *size, program.context) for _ in range(model.layers)]

    def _compile(self, width: int) -> jax.stages.Compiled:
        shardings = self._replicated, jax.tree.map(lambda x: x.sharding, self._caches)
        step = jax.jit(self._step, out_shardings=shardings, donate_argnums=1)
        inputs = np.zeros(width, np.int32), np.int32(0), np.int32(0)
        with self._program.context.matmul_precision():
            return self._program.compile(step.lower(self._weights, self._caches, *inputs))

    def _step(
        self,
        weights: dict[str, Any],
        caches: list[KVCache],
        tokens: jax.Array,
        start: jax.Array,
        last: jax.Array,
    ) -> tuple[jax.Array, list[KVCache]]:
        """Writes `tokens` from the slot `start` on, and gives the logits after `tokens[last]`."""
        program, batch = self._program, self._program.layout.batch
        model, blocks = unstacked(program, weights)
        caches = [dataclasses.replace(cache, filled=start) for cache in caches]
        state = DecodeState(caches, jnp.zeros(batch, jnp.int32))
        hidden = model.decode_step(blocks, jnp.tile(tokens, (batch, 1)), state, program.context)
        return known_logits(program, model, hidden[:, last], self._known_ids), caches


@functools.lru_cache(maxsize=16)
def _chooser(sampling: Sampling) -> Callable[..., jax.Array]:
    """Apart from the model's programs, so that other options do not compile those again."""

    def draw(logits: jax.Array, seed: jax.Array, stream: int, count: int) -> jax.Array:
        key = jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), stream), count)
        return choose(logits, key[None], sampling)[0]

    return jax.jit(draw)


def text_pieces(ids: Iterable[int], decode: Callable[[list[int]], str]) -> Iterator[str]:
    """The text as it grows. A character that is split over tokens waits for its last byte."""
    seen: list[int] = []
    text, shown = "", 0
    for token in ids:
        seen.append(token)
        text = decode(seen)
        if piece := text.rstrip(_INCOMPLETE)[shown:]:
            shown += len(piece)
            yield piece
    if text[shown:]:
        yield text[shown:]
