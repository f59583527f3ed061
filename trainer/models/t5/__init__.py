"""T5 1.0 and 1.1: an encoder and a decoder with relative positions, RMSNorm and no biases."""

from trainer.config.family import Family, block_matrices
from trainer.config.job import Job
from trainer.config.model import ModelConfig
from trainer.models.t5.hf import ADAPTER


class T5(Family):
    kind = "encoder_decoder"
    keys = {
        **dict.fromkeys(("decoder_layers", "head_width")),
        "activation": "relu",
        "gated_mlp": False,
        "tied_head": True,
        "norm_epsilon": 1e-6,
        "relative_buckets": 32,
        "relative_distance": 128,
    }
    fixed = {"attention_bias": False, "mlp_bias": False}
    fused_attention = False
    module = "trainer.models.t5.modules:T5Model"
    hf = ADAPTER

    def stacks(self, config: ModelConfig) -> dict[str, int]:
        return super().stacks(config) | {"model.decoder_layers": config.n_decoder_layers}

    def matrices(self, config: ModelConfig) -> dict[str, tuple[int, ...]]:
        encoder = block_matrices(config, "encoder_blocks", config.layers)
        cross = block_matrices(config, "blocks", config.n_decoder_layers, ["cross_attention"])
        return super().matrices(config) | encoder | cross

    def matrix_parameters(self, config: ModelConfig) -> int:
        cross_attention = config.n_decoder_layers * self.attention_parameters(config)
        return super().matrix_parameters(config) + cross_attention

    def flops_per_sequence(self, job: Job) -> int:
        config, length, inputs = job.model, job.sequence_length, job.encoder_length
        inner = config.heads * config.d_head
        encoder = inputs * (self.block_parameters(config) + 2 * inner * inputs)
        cross_attention = (length + inputs) * self.attention_parameters(config) // 2
        cross_attention += 2 * inner * length * inputs
        added = config.layers * encoder + config.n_decoder_layers * cross_attention
        return super().flops_per_sequence(job) + 6 * added
