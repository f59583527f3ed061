"""The interface of a model family. Its defaults describe a plain decoder with RoPE."""

import pkgutil
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from trainer.config.plugins import Options

if TYPE_CHECKING:
    from trainer.config.job import Job
    from trainer.config.model import ModelConfig

Kind = Literal["decoder", "encoder_decoder", "encoder"]


class Family:
    """Everything about an architecture. Only `module` may need JAX, since `infra` uses the rest."""

    module: ClassVar[type | str]
    """Its `LanguageModel` class. One that is given as `module:Name` is imported on first use."""
    kind: ClassVar[Kind] = "decoder"
    keys: ClassVar[Mapping[str, Any]] = {"max_positions": None, "rotary_base": 10000.0}
    """The `model.*` keys that a job may set beyond the common ones, with their defaults."""
    fixed: ClassVar[Mapping[str, Any]] = {}
    """Keys that the family decides. Any other keeps ModelConfig's default."""
    options: ClassVar[Options] = {}
    """The family's own settings and their defaults. A job sets them as `model.options.NAME`."""
    fused_attention: ClassVar[bool] = True
    """False if its attention adds a bias, which the fused kernels do not take."""
    hf: ClassVar[Any] = None
    """Its `Adapter` to and from transformers, if transformers has this architecture."""

    def __init_subclass__(cls) -> None:
        # A subclass computes something else, so its parent's export would be a wrong model.
        cls.hf = vars(cls).get("hf")

    def build(self, config: "ModelConfig", rngs: Any) -> Any:
        module: Any = self.module
        return (pkgutil.resolve_name(module) if isinstance(module, str) else module)(config, rngs)

    def stacks(self, config: "ModelConfig") -> dict[str, int]:
        """The number of layers in each stack of blocks, by the job key that sets it."""
        return {"model.layers": config.layers}

    def attention_parameters(self, config: "ModelConfig") -> int:
        return 2 * config.width * config.d_head * (config.heads + config.n_kv_heads)

    def mlp_parameters(self, config: "ModelConfig") -> int:
        """Of the MLP, or of one expert."""
        return (3 if config.gated_mlp else 2) * config.width * config.d_mlp

    def block_parameters(self, config: "ModelConfig") -> int:
        router = (config.experts or 0) * config.width
        mlps = (config.experts or 1) * self.mlp_parameters(config)
        return self.attention_parameters(config) + router + mlps

    def idle_parameters(self, config: "ModelConfig") -> int:
        """Those of a block that a token does not use: the experts to which it is not routed."""
        idle = (config.experts or 0) - (config.experts_per_token or 0)
        return idle * self.mlp_parameters(config)

    def matrices(self, config: "ModelConfig") -> dict[str, tuple[int, ...]]:
        """The shapes of the large weights by name, to size a job that trains only some."""
        table = config.padded_vocab_size, config.width
        tables = {"tokens.table": table} | ({} if config.tied_head else {"output.table": table})
        return tables | block_matrices(config, "blocks", config.n_decoder_layers)

    def matrix_parameters(self, config: "ModelConfig") -> int:
        """All parameters but biases, norms and position tables: within 1% for a real model."""
        tables = (1 if config.tied_head else 2) * config.padded_vocab_size * config.width
        return sum(self.stacks(config).values()) * self.block_parameters(config) + tables

    def flops_per_sequence(self, job: "Job") -> int:
        """Forward and backward, without recomputation: 6N + 6 x layers x width x length per token.

        N counts active parameters, and attention counts only what its mask leaves visible.
        """
        config, length = job.model, job.sequence_length
        layer = self.block_parameters(config) - self.idle_parameters(config)
        head = config.padded_vocab_size * config.width
        scores = sum(causal_scores(length, window) for window in config.windows)
        attention = round(12 * scores * config.heads * config.d_head)
        return 6 * length * (config.n_decoder_layers * layer + head) + attention


def block_matrices(
    config: "ModelConfig", stack: str, layers: int, attentions: Sequence[str] = ("attention",)
) -> dict[str, tuple[int, ...]]:
    width, experts = config.width, (config.experts,) if config.experts else ()
    inner, shared = config.heads * config.d_head, config.n_kv_heads * config.d_head
    attention = {"query": (width, inner), "key": (width, shared), "value": (width, shared)}
    attention["output"] = inner, width
    mlp = dict.fromkeys(("gate", "up") if config.gated_mlp else ("up",), (width, config.d_mlp))
    mlp["down"] = config.d_mlp, width
    shapes = {f"mlp.{name}": (*experts, *shape) for name, shape in mlp.items()}
    shapes |= {f"{a}.{name}": shape for a in attentions for name, shape in attention.items()}
    return {f"{stack}.{name}.kernel": (layers, *shape) for name, shape in shapes.items()}


def causal_scores(length: int, window: int | None) -> float:
    """The area of a causal mask: half of the square, less the corner beyond the window."""
    return (length**2 - max(0, length - (window or length)) ** 2) / 2
