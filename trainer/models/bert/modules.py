"""The Flax modules of BERT."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx

from trainer.config.model import ModelConfig
from trainer.models.attention import Attention
from trainer.models.context import Context
from trainer.models.kernels import Mask
from trainer.models.layers import ACTIVATIONS, Dense, Embedding, LayerNorm, Mlp, weight
from trainer.models.loss import Head, LanguageModel
from trainer.models.stack import run_stack, stack

INIT_STD = 0.02


class BertBlock(nnx.Module):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.attention = Attention(config, std=INIT_STD, output_std=INIT_STD, rngs=rngs)
        self.attention_norm = LayerNorm(config.width, config.norm_epsilon)
        self.mlp = Mlp(config, std=INIT_STD, output_std=INIT_STD, rngs=rngs)
        self.mlp_norm = LayerNorm(config.width, config.norm_epsilon)
        self.dropout = config.dropout

    def __call__(self, x: jax.Array, segments: jax.Array, context: Context) -> jax.Array:
        attended = self.attention(x, Mask(False, (segments, segments)), context.branch(0))
        x = self.attention_norm(x + context.branch(1).dropout(attended, self.dropout))
        return self.mlp_norm(x + context.branch(2).dropout(self.mlp(x, context), self.dropout))


class BertModel(LanguageModel):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        assert config.max_positions and config.token_types, "the job is resolved first"

        def table(rows: int, axis: str | None = None) -> Embedding:
            return Embedding(rows, config.width, axis=axis, std=INIT_STD, rngs=rngs)

        def dense(outputs: int) -> Dense:
            shape = (config.width, outputs)
            return Dense(shape, ("width", None), std=INIT_STD, bias=True, rngs=rngs)

        self.tokens = table(config.padded_vocab_size, "vocab")
        self.positions = table(config.max_positions)
        self.token_types = table(config.token_types)
        self.embedding_norm = LayerNorm(config.width, config.norm_epsilon)
        self.blocks = stack(lambda rngs: BertBlock(config, rngs), config.layers, rngs)
        self.transform = dense(config.width)
        self.transform_norm = LayerNorm(config.width, config.norm_epsilon)
        self.output_bias = weight(jnp.zeros(config.padded_vocab_size), "vocab")
        self.pooler = dense(config.width)
        self.next_sentence = dense(2)
        self.config = config

    def __call__(
        self, batch: dict[str, jax.Array], context: Context
    ) -> tuple[jax.Array, jax.Array]:
        """Hidden states at the predicted positions, and the logits of next sentence, [batch, 2]."""
        tokens = batch["tokens"]
        in_order = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
        x = self.tokens(tokens, context) + self.positions(in_order, context)
        x = self.embedding_norm(context.stream(x + self.token_types(batch["token_types"], context)))
        x = context.branch(0).dropout(x, self.config.dropout)
        x = run_stack(BertBlock.__call__, self.blocks, x, batch["segments"], context.branch(1))

        context = dataclasses.replace(context, quantization=None)  # the heads are small
        x = context.rules.constrain(x, "batch", None, None)
        predicted = jnp.take_along_axis(x, batch["predicted_positions"][:, :, None], axis=1)
        predicted = ACTIVATIONS[self.config.activation](self.transform(predicted, context))
        sentence = self.next_sentence(jnp.tanh(self.pooler(x[:, :1], context)), context)
        return self.transform_norm(predicted), sentence[:, 0].astype(jnp.float32)

    def head(self) -> Head:
        return Head(self.tokens.table[...], self.output_bias[...])
