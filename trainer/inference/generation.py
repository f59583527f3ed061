"""One compiled program that prefills a batch of prompts and decodes all of their tokens."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from trainer.hf.weights import Reader
from trainer.inference.choice import choose
from trainer.inference.options import Sampling
from trainer.training.step import Program

NO_TOKEN = -1  # fills a sample after its end


class GenerationRequest(NamedTuple):
    prompt: Sequence[int]
    limit: int
    """The maximum number of tokens to generate."""
    stream: int
    """With the seed, it determines the random numbers, so that they do not depend on the batch."""


def in_compute_dtype(program: Program) -> dict[str, jax.ShapeDtypeStruct]:
    """The abstract weights, with each matrix in the dtype of the matmuls."""
    abstract = program.architecture.abstract_weights(program.rules)
    for name, like in abstract.items():
        if name.endswith("kernel") or program.architecture.axes[name] == ("vocab", "width"):
            abstract[name] = like.update(dtype=program.context.dtype)
    return abstract


def decoding_weights(program: Program, read: Reader) -> dict[str, Any]:
    """Weights in the compute dtype, with the decoder's unstacked into a tuple of layers.

    A cast or a slice inside the decoding loop would copy each weight for every token.
    """
    architecture, rules, abstract = program.architecture, program.rules, in_compute_dtype(program)
    weights: dict[str, Any] = read(abstract)
    for name in abstract:
        if name.startswith("blocks."):
            sharding = rules.sharding(*architecture.axes[name][1:])
            layers = jax.jit(jnp.unstack, out_shardings=sharding)(weights[name])
            weights[name] = jax.block_until_ready(layers)
    return weights


def unstacked(program: Program, weights: dict[str, Any]) -> tuple[Any, list[Any]]:
    """The model, and the block of each of its decoder's layers, from `decoding_weights`."""
    models = [
        program.architecture.model(
            {name: w[layer] if isinstance(w, tuple) else w for name, w in weights.items()}
        )
        for layer in range(program.architecture.config.n_decoder_layers)
    ]
    return models[0], [model.blocks for model in models]


def known_logits(program: Program, model: Any, hidden: jax.Array, known_ids: int) -> jax.Array:
    """Ids beyond the tokenizer's vocabulary are padding, and stand for no text."""
    return program.rules.constrain(model.logits(hidden), "batch", None)[:, :known_ids]


@dataclasses.dataclass(frozen=True, eq=False)
class Generator:
    """Every batch has the same shape, so there is one compilation."""

    program: Program
    weights: dict[str, Any]
    sampling: Sampling
    known_ids: int
    end_ids: Sequence[int]
    _compiled: dict[int, jax.stages.Compiled] = dataclasses.field(default_factory=dict)

    def lower(self, width: int) -> jax.stages.Lowered:
        """For prompts that are padded to `width`."""
        program, batch = self.program, self.program.layout.batch
        inputs = (
            jax.ShapeDtypeStruct(shape, "int32", sharding=program.batch_sharding)
            for shape in ((batch, width), (batch,), (batch,), (batch,))
        )
        generate = jax.jit(self._generate, out_shardings=program.rules.sharding())
        with program.context.matmul_precision():
            return generate.lower(self.weights, np.uint32(0), *inputs)

    def __call__(
        self, requests: Sequence[GenerationRequest], width: int, seed: int = 0
    ) -> list[list[int]]:
        """The ids generated for each request, without the end token."""
        batch = self.program.layout.batch
        prompts = np.zeros((batch, width), np.int32)
        padding = np.full(batch, width - 1, np.int32)
        limits, streams = np.zeros((2, batch), np.int32)
        for index, (prompt, limit, stream) in enumerate(requests):
            padding[index], limits[index], streams[index] = width - len(prompt), limit, stream
            prompts[index, padding[index] :] = prompt
        arrays = (
            jax.make_array_from_callback(x.shape, self.program.batch_sharding, x.__getitem__)
            for x in (prompts, padding, limits, streams)
        )
        if width not in self._compiled:
            self._compiled[width] = self.program.compile(self.lower(width))
        generated = np.asarray(self._compiled[width](self.weights, np.uint32(seed), *arrays))
        return [ids[ids != NO_TOKEN].tolist() for ids in generated[: len(requests)]]

    def _generate(
        self,
        weights: dict[str, Any],
        seed: jax.Array,
        prompts: jax.Array,
        padding: jax.Array,
        limits: jax.Array,
        streams: jax.Array,
    ) -> jax.Array:
        program, max_tokens = self.program, self.sampling.max_tokens
        (model, blocks), context = unstacked(program, weights), program.context
        keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(seed), streams)

        def decode_one(state: tuple[Any, ...]) -> tuple[Any, ...]:
            count, active, tokens, generated, decode_state = state
            hidden = model.decode_step(blocks, tokens[:, None], decode_state, context)[:, 0]
            logits = known_logits(program, model, hidden, self.known_ids)
            step_keys = jax.vmap(jax.random.fold_in, (0, None))(keys, count)
            tokens = choose(logits, step_keys, self.sampling)
            active &= ~jnp.isin(tokens, jnp.array(self.end_ids, jnp.int32))
            generated = generated.at[:, count].set(jnp.where(active, tokens, NO_TOKEN))
            return count + 1, active & (count + 1 < limits), tokens, generated, decode_state

        tokens, decode_state = model.prefill(blocks, prompts, padding, max_tokens, context)
        state = 0, limits > 0, tokens, jnp.full((len(prompts), max_tokens), NO_TOKEN), decode_state
        return jax.lax.while_loop(lambda state: state[1].any(), decode_one, state)[3]
