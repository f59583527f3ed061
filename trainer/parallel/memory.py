"""A quick estimate of a device's memory, to choose a layout without compiling it.

`trainer check` gives the compiler's own figure.
"""

import math

from trainer.config.hardware import GIB, Accelerator
from trainer.config.job import Job
from trainer.config.trainable import count_parameters
from trainer.parallel.attention_plan import LANES, plan_attention
from trainer.parallel.expert_plan import ROUND_CAPACITY, TILES_PER_EXPERT, plan_experts
from trainer.parallel.layout import Layout

LOGITS_PER_CHUNK = 2**27
# The activations that the automatic layout may put on the host, per device: what MaxText's
# published runs put there. A v5p's host has 112 GB for each chip, and a v6e's has 180.
OFFLOAD_ROOM = {"v5p": 72 * GIB, "v6e": 120 * GIB}

_ALL = ("qkv", "attended", "out", "up", "down")
_KEPT = {
    "none": _ALL,
    "dots": _ALL,
    "attention": ("qkv", "attended"),
    "attention_output": ("attended",),
    "full": (),
}


def tokens_per_loss_chunk(rows: int, width: int) -> int:
    """How many tokens' logits the loss holds at once, against a table of this shape.

    Each chunk rewrites the table's whole gradient, so its logits may grow as large as that.
    """
    return max(LOGITS_PER_CHUNK // rows, min(width, 4096))


def block_widths(job: Job) -> dict[str, int]:
    """The elements per token of each array that activation checkpointing can keep."""
    model = job.model
    return {
        "qkv": (model.heads + 2 * model.n_kv_heads) * model.d_head,
        "attended": model.heads * model.d_head,
        "out": model.width,
        "up": (2 if model.gated_mlp else 1) * mlp_width(job),
        "down": model.width,  # the next block's input, which is always kept
    }


def mlp_width(job: Job) -> int:
    """Of the MLP, or of all the experts that a token visits."""
    return (job.model.experts_per_token or 1) * job.model.d_mlp


def routed_width(job: Job) -> int:
    """The elements per token that go to its experts, and that come back."""
    return 2 * (job.model.experts_per_token or 0) * job.model.width


def parameters_used(job: Job, layout: Layout) -> float:
    """Those that one device multiplies by, once FSDP has gathered them."""
    elsewhere = job.model.expert_parameters * (1 - 1 / layout.size("expert"))
    return (job.model.matrix_parameters - elsewhere) / layout.size("tensor", "stage")


def scans_layers(job: Job, accelerator: Accelerator) -> bool:
    # Unrolled, XLA hoists every layer's weight gather to the start; one GPU has none to hoist.
    single_gpu = accelerator.platform == "gpu" and accelerator.devices == 1
    return not single_gpu if job.scan_layers is None else job.scan_layers


def kept_arrays(layout: Layout) -> tuple[str, ...]:
    """Nothing is kept from within the rounds of expert parallelism."""
    return tuple(n for n in _KEPT[layout.remat] if n != "up" or layout.size("expert") == 1)


def offloaded_bytes(job: Job, layout: Layout, kept: tuple[str, ...] | None = None) -> float:
    """The activations that one device has on its host at the end of a forward pass."""
    if not layout.offload_activations:
        return 0
    widths, kept = block_widths(job), kept_arrays(layout) if kept is None else kept
    tokens = layout.microbatch * job.tokens_per_sequence / layout.size("context", "tensor")
    return (
        job.compute_bytes
        * tokens
        * job.model.layers
        * sum(widths[name] for name in {*kept, "down"})
    )


def optimizer_bytes(job: Job, layout: Layout) -> float:
    moments = 0.0 if job.optimizer.name == "adafactor" else 8 * parameters_held(job, layout)[0]
    if job.optimizer.name == "muon":  # which keeps one moment of the blocks' matrices
        moments *= 1 - hidden_parameters(job) / job.model.matrix_parameters / 2
    return moments / (layout.size("replica") if layout.shard_optimizer else 1)


def hidden_parameters(job: Job) -> int:
    """All but the embedding table and the output head."""
    model = job.model
    tables = (1 if model.tied_head else 2) * model.padded_vocab_size * model.width
    return max(0, model.matrix_parameters - tables)


def state_bytes(job: Job, layout: Layout) -> float:
    """Weights, their gradients and the optimizer's state: no layout can do with less."""
    optimizer = 0 if job.optimizer.offload else optimizer_bytes(job, layout)
    trainable, frozen = parameters_held(job, layout)
    return 8 * trainable + (4 if job.frozen_type == "float32" else 2) * frozen + optimizer


def estimated_bytes(job: Job, layout: Layout, accelerator: Accelerator) -> float:
    model, item = job.model, job.compute_bytes
    stage, context, tensor = map(layout.size, ("stage", "context", "tensor"))
    tokens = layout.microbatch * job.tokens_per_sequence / context
    by_remat, working = block_elements(job, layout, accelerator)
    kept = by_remat[layout.remat]
    in_flight = layout.microbatches + stage if stage > 1 else 1
    # Offloaded, one block's arrays are in use while the next one's arrive.
    layers = 2 if layout.offload_activations else model.layers / stage
    activations = item * tokens * kept * in_flight * layers

    # The cast weights, and a second gradient while microbatches are summed.
    trainable, frozen = parameters_held(job, layout)
    copies = trainable * (item + (4 if layout.microbatches > 1 else 0))
    copies += 0 if job.frozen_type == job.compute_dtype else item * frozen
    # With FSDP: this layer's whole weights, their gradient, and the next layer's.
    layer = item * parameters_used(job, layout) * stage / model.layers
    gathered = (2 + trained_share(job)) * layer if layout.weight_shards > 1 else 0
    one_block = item * tokens * working + gathered
    if model.experts:
        # The gradient that rounds add to, or the batched matmul's copies of the three matrices.
        is_batched = plan_experts(job, accelerator).kernel == "batched"
        one_block += layer * ((layout.size("expert") > 1) + is_batched * (TILES_PER_EXPERT + 1))
    rows = model.padded_vocab_size // tensor
    loss = 10 * rows * min(tokens, tokens_per_loss_chunk(rows, model.width))
    loss += (10 if count_parameters(job).head_trains else item) * rows * model.width
    return state_bytes(job, layout) + activations + copies + max(one_block, loss)


def block_elements(
    job: Job, layout: Layout, accelerator: Accelerator
) -> tuple[dict[str, float], float]:
    """Per token: what each `remat` keeps of a block, and what its backward pass needs meanwhile."""
    model, widths, tensor = job.model, block_widths(job), layout.size("tensor")
    kernel = plan_attention(job, accelerator).kernel if model.spec.fused_attention else "plain"
    attended = widths["attended"]
    if kernel.startswith("splash"):  # its result is stored in whole lanes, and perhaps in float32
        item = 4 if kernel == "splash_float32" else job.compute_bytes
        attended = model.heads * math.ceil(model.d_head / LANES) * LANES * item // job.compute_bytes
    stream = model.width / (tensor if job.mesh.shard_sequence else 1)
    attention, up = (widths["qkv"] + attended) / tensor, widths["up"] / tensor
    in_rounds = layout.size("expert") > 1
    kept_up = 0 if in_rounds else up
    scores = 3 * model.heads * job.sequence_length / tensor if kernel == "plain" else 0
    kept = {
        "full": stream,
        "attention_output": stream + attended / tensor,
        "attention": stream + attention,
        "dots": 2 * stream + attention + kept_up,
        # A loop stores every intermediate that autodiff names, where unrolled most are fused away.
        "none": 10 * stream + 2.2 * attention + (kept_up if model.experts else 6 * up) + scores,
    }
    if accelerator.platform == "gpu" and not scans_layers(job, accelerator):
        kept["none"] = 6 * stream + attention + 2 * up + scores
    mlp = up + 2 * mlp_width(job) / tensor
    if model.experts:  # sorted rows and their gradients, in buffers with room to spare
        copies = 3 if plan_experts(job, accelerator).kernel == "batched" else 2  # it pads them too
        mlp = (mlp + up + copies * routed_width(job)) * (ROUND_CAPACITY if in_rounds else 1)
    return kept, 4 * stream + 2 * model.width + 3 * attention + mlp + 2 * scores


def parameters_held(job: Job, layout: Layout) -> tuple[float, float]:
    """The trainable and the frozen ones that a device stores."""
    parameters, fsdp, tensor = count_parameters(job), layout.weight_shards, layout.size("tensor")
    shards, trainable = fsdp * tensor * layout.size("stage"), parameters.trainable
    if job.lora:  # FSDP splits one factor of each pair, and tensor parallelism the other
        trainable = tensor * parameters.adapter_width + fsdp * (
            trainable - parameters.adapter_width
        )
    return trainable / shards, parameters.frozen / shards


def trained_share(job: Job) -> float:
    """The size of the gradient, over that of the model."""
    return count_parameters(job).trainable / job.model.matrix_parameters
