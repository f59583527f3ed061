"""Checks a job against an accelerator: what it needs, and settings that fit if its own do not."""

from collections.abc import Iterator
from typing import Any

from trainer.check.display import as_words
from trainer.check.measure import Measurement, measure
from trainer.check.target import Target
from trainer.config import catalog
from trainer.config.hardware import Accelerator
from trainer.config.job import Job
from trainer.errors import UserError
from trainer.io.console import say, warn
from trainer.parallel import memory
from trainer.parallel.layout import AXES, Layout
from trainer.parallel.search import choose_layout, gains_nothing, rank_layouts
from trainer.parallel.step_time import Predictor
from trainer.training import length

_MAX_PROPOSALS_COMPILED = 3

# What a proposal may change, least invasive first. Only the last changes the training result.
_SAME_MESH = dict.fromkeys(("microbatch", "remat", "optimizer.shard_over_replicas"))
_FREE_LAYOUT = {"mesh": None} | _SAME_MESH
_FIXES: tuple[dict[str, Any], ...] = (
    _SAME_MESH,
    _FREE_LAYOUT,
    _FREE_LAYOUT | {"optimizer.offload": True},
    _FREE_LAYOUT | {"optimizer.name": "adafactor"},
)


def check(job: Job, layout: Layout, target: Target, mfu: float | None) -> dict[str, Any]:
    accelerator = target.accelerator
    if reason := gains_nothing(job, accelerator):
        warn(reason)
    job = length.from_headers(job)
    length.require_steps(job, layout.batch, job.branch_step or 0)
    say(f"Compiling for {accelerator.name}: {layout.describe()}.")
    found = measure(job if job.knows_length else job.with_any_length(), layout, target)
    step_flops = layout.batch * job.flops_per_sequence
    at_peak = step_flops / ((accelerator.flops or 0) * accelerator.devices)
    predicted = Predictor(job, accelerator).predict(layout)
    step_seconds = at_peak / mfu if mfu else predicted.seconds
    steps = job.steps_to_train(layout.batch)
    hours = None if steps is None else steps * step_seconds / 3600
    price = catalog.dollars_per_hour(accelerator)
    module, gigahertz = found.train_step, accelerator.speeds.gigahertz
    cycles = module and module.estimated_cycles()
    return {
        "accelerator": accelerator.name,
        "slices": accelerator.slices,
        "devices": accelerator.devices,
        "estimated": target.estimated,
        "platform": accelerator.platform,
        "compiler": target.versions(),
        "parameters": found.program.architecture.parameters,
        "active_parameters": found.program.architecture.parameters - job.model.idle_parameters,
        "trainable_parameters": found.program.states.trainable_parameters,
        "batch": layout.batch,
        "tokens_per_step": layout.batch * job.tokens_per_sequence,
        "steps": steps,
        "mesh": dict(zip(AXES, layout.shape, strict=True)),
        "microbatch": layout.microbatch,
        "microbatches": layout.microbatches,
        "remat": layout.remat,
        "offload_activations": layout.offload_activations,
        "shard_over_replicas": layout.shard_optimizer,
        "attention": found.program.context.attention.kernel,
        "kernels": module and module.kernels(),
        "bubble": layout.bubble,
        "memory": found.memory(),
        "bytes_per_device": found.bytes_per_device,
        "device_bytes": accelerator.memory,
        "fits": found.fits,
        "collective_bytes": module and module.collective_bytes(),
        "model_flops": step_flops,
        "compiled_flops": module and module.matmul_flops() * accelerator.devices,
        "predicted_step_seconds": predicted.seconds,
        "predicted_mfu": at_peak / predicted.seconds,
        "predicted_parts": predicted._asdict(),
        "compiler_seconds": cycles / (gigahertz * 1e9) if cycles and gigahertz else None,
        "mfu_is_assumed": bool(mfu),
        "mfu": mfu or at_peak / predicted.seconds,
        "step_seconds": step_seconds,
        "hours": hours,
        "dollars": price and hours and hours * price,
        "proposal": None if found.fits else _proposal(found, target),
    }


def _proposal(failed: Measurement, target: Target) -> list[str] | None:
    """The least invasive overrides that fit, as confirmed by the compiler."""
    job, layout = failed.program.job, failed.program.layout
    candidates = _likely_to_fit(job, layout, target.accelerator)
    for _, (fix, candidate) in zip(range(_MAX_PROPOSALS_COMPILED), candidates, strict=False):
        changes = {key: value for key, value in fix.items() if value}
        if (candidate.shape, candidate.rounds) != (layout.shape, layout.rounds):
            axes = {f"mesh.{axis}": candidate.within_group(axis) for axis in AXES}
            changes |= {"mesh": None} | {key: n for key, n in axes.items() if n > 1}
        changes |= {"microbatch": candidate.microbatch, "remat": candidate.remat}
        if candidate.offload_activations:
            changes["offload_activations"] = True
        if candidate.shard_optimizer:
            changes["optimizer.shard_over_replicas"] = True
        words = as_words(changes)
        say(f"It does not fit. Trying {' '.join(words)}.")
        proposed = job.replace(changes)
        if measure(proposed, choose_layout(proposed, target.accelerator), target).fits:
            return words
    return None


def _likely_to_fit(
    job: Job, failed: Layout, accelerator: Accelerator
) -> Iterator[tuple[dict[str, Any], Layout]]:
    """Each layout needs clearly less memory than the previous one, which did not fit."""
    device = accelerator.memory or 0
    bound = min(0.85 * memory.estimated_bytes(job, failed, accelerator), 1.1 * device)
    for fix in _FIXES:
        try:
            freed = job.replace(fix)
            layouts = rank_layouts(freed, accelerator)
        except UserError:  # LoRA refuses Adafactor, and without a pipeline no mesh may be valid
            continue
        for layout in layouts:
            if (needed := memory.estimated_bytes(freed, layout, accelerator)) < bound:
                yield fix, layout
                bound = 0.8 * needed
