"""A quick estimate of a device's memory, to choose a layout without compiling it.

`trainer check` gives the compiler's own figure.
"""

from trainer.config.hardware import GIB, Accelerator
from trainer.config.job import Job
from trainer.parallel.attention_plan import plan_attention
from trainer.parallel.layout import Layout

LOGITS_PER_CHUNK = 2**27
MOST_OFFLOADED = 64 * GIB  # per device. A v5p's host has 112 GB for each, and a v6e's has 180.

_ALL = ("qkv", "attended", "out", "up", "down")
_KEPT = {"none": _ALL, "dots": _ALL, "attention": ("qkv", "attended"), "full": ()}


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
        "up": (2 if model.gated_mlp else 1) * model.d_mlp,
        "down": model.width,  # the next block's input, which is always kept
    }


def kept_arrays(layout: Layout) -> tuple[str, ...]:
    return _KEPT[layout.remat]


def offloaded_bytes(job: Job, layout: Layout, kept: tuple[str, ...] | None = None) -> float:
    """The activations that one device has on its host at the end of a forward pass."""
    if not layout.offload_activations:
        return 0
    widths, kept = block_widths(job), kept_arrays(layout) if kept is None else kept
    tokens = layout.microbatch * job.tokens_per_sequence / layout.size("context", "tensor")
    return _item(job) * tokens * job.model.layers * sum(widths[name] for name in {*kept, "down"})


def optimizer_bytes(job: Job, layout: Layout) -> float:
    moments = 8 * _parameters_held(job, layout) if job.optimizer.name == "adamw" else 0
    return moments / (layout.size("replica") if layout.shard_optimizer else 1)


def state_bytes(job: Job, layout: Layout) -> float:
    """Weights, their gradients and the optimizer's state: no layout can do with less."""
    optimizer = 0 if job.optimizer.offload else optimizer_bytes(job, layout)
    return 8 * _parameters_held(job, layout) + optimizer


def estimated_bytes(job: Job, layout: Layout, accelerator: Accelerator) -> float:
    model, item, widths = job.model, _item(job), block_widths(job)
    stage, context, tensor = map(layout.size, ("stage", "context", "tensor"))
    parameters = model.matrix_parameters / (tensor * stage)
    tokens = layout.microbatch * job.tokens_per_sequence / context

    stream = model.width / (tensor if job.mesh.shard_sequence else 1)
    attention, mlp = (widths["qkv"] + widths["attended"]) / tensor, widths["up"] / tensor
    plan = plan_attention(job, accelerator)
    fused = plan.kernel != "plain" and model.spec.fused_attention
    scores = 0 if fused else 3 * model.heads * job.sequence_length / tensor
    kept = {
        "full": stream,
        "attention": stream + 1.5 * attention,
        "dots": 2 * stream + 1.5 * attention + mlp,
        "none": 10 * stream + 2.5 * attention + 6 * mlp + scores,
    }
    in_flight = layout.microbatches + stage if stage > 1 else 1
    # Offloaded, one block's arrays are in use while the next one's arrive.
    layers = 2 if layout.offload_activations else model.layers / stage
    activations = item * tokens * kept[layout.remat] * in_flight * layers
    one_block = 2 * item * tokens * kept["none"]

    # The cast weights, and a second gradient while microbatches are summed.
    copies = _parameters_held(job, layout) * (item + (4 if layout.microbatches > 1 else 0))
    gathered = 6 * item * parameters * stage / model.layers if layout.weight_shards > 1 else 0
    rows = model.padded_vocab_size // tensor
    loss = 10 * rows * (min(tokens, tokens_per_loss_chunk(rows, model.width)) + model.width)
    return state_bytes(job, layout) + activations + copies + max(one_block + gathered, loss)


def _parameters_held(job: Job, layout: Layout) -> float:
    return job.model.matrix_parameters / (layout.weight_shards * layout.size("tensor", "stage"))


def _item(job: Job) -> int:
    return 4 if job.precision == "float32" else 2
