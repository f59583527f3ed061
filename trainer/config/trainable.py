"""How much of a job's model trains, from the family's formulas. Nothing is built."""

import math
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from trainer.config.job import Job


class Parameters(NamedTuple):
    trainable: int
    frozen: int
    """With the reference model's copy of whatever trains, if the objective has one."""
    head_trains: bool
    adapter_width: int
    """Of an adapter's, those in the factors that span the model's width."""


def count_parameters(job: "Job") -> Parameters:
    frozen = _frozen_matrices(job)
    fixed = job.model.matrix_parameters if job.lora else sum(map(math.prod, frozen.values()))
    trainable = job.model.matrix_parameters - fixed
    copied = trainable if job.uses_reference else 0
    adapters = _adapter_matrices(job).values()
    added = sum(map(math.prod, adapters))
    by_width = sum(math.prod((*s[:-2], job.model.width, s[-1])) for s in adapters)
    return Parameters(trainable + added, fixed + copied, _head(job) not in frozen, by_width)


def flops_per_sequence(job: "Job") -> int:
    """A frozen matrix needs no gradient of its own, and a reference model adds a forward pass."""
    whole = job.model.spec.flops_per_sequence(job)
    saved = sum(_multiplications(job, *matrix) for matrix in _frozen_matrices(job).items())
    added = sum(_multiplications(job, *matrix) for matrix in _adapter_matrices(job).items())
    return whole - 2 * saved + 6 * added + (whole // 3 if job.uses_reference else 0)


def adapted_layers(job: "Job") -> list[str]:
    """Empty for a family whose own layers the formulas do not know."""
    if not job.lora or not (job.model.spec.hf or job.lora.targets is None):
        return []
    return job.lora.select(job.model, _linear_layers(job))


def _linear_layers(job: "Job") -> list[str]:
    names = job.model.spec.matrices(job.model)
    return [name.removesuffix(".kernel") for name in names if name.endswith(".kernel")]


def _frozen_matrices(job: "Job") -> dict[str, tuple[int, ...]]:
    if not (job.lora or job.freeze):
        return {}
    matrices = job.model.spec.matrices(job.model)
    return {name: shape for name, shape in matrices.items() if job.lora or job.freezes(name)}


def _adapter_matrices(job: "Job") -> dict[str, tuple[int, ...]]:
    """A and B of each layer, side by side."""
    if not job.lora:
        return {}
    matrices, rank = job.model.spec.matrices(job.model), job.lora.rank
    layers = adapted_layers(job) or _linear_layers(job)
    shapes = {layer: matrices[f"{layer}.kernel"] for layer in layers}
    return {layer: (*shape[:-2], sum(shape[-2:]), rank) for layer, shape in shapes.items()}


def _head(job: "Job") -> str:
    return "tokens.table" if job.model.tied_head else "output.table"


def _multiplications(job: "Job", name: str, shape: tuple[int, ...]) -> int:
    """In the forward pass of one sequence."""
    if name.endswith(".table"):
        targets = job.predictions if job.model.spec.kind == "encoder" else job.sequence_length
        return targets * math.prod(shape) if name == _head(job) else 0
    if len(shape) == 4:  # a token visits only some of the experts
        shape = (shape[0], job.model.experts_per_token or 1, *shape[2:])
    sees_input = name.startswith(
        ("encoder_blocks.", "blocks.cross_attention.key", "blocks.cross_attention.value")
    )
    return (job.encoder_length if sees_input else job.sequence_length) * math.prod(shape)
