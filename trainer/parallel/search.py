"""Chooses a layout: of those that are estimated to fit, the one that is predicted to be fastest."""

import math

from trainer.config.hardware import GENERATIONS, GIB, Accelerator
from trainer.config.job import Job
from trainer.errors import UserError
from trainer.parallel import memory, step_time
from trainer.parallel.candidates import candidates
from trainer.parallel.layout import Layout

_USABLE_MEMORY = 0.9
_WORTH_TRYING = 1.1  # of the memory, since the estimate errs on the high side
# Offloading, all-to-alls and thin shards can be slow in ways that the prediction misses.
_GAIN_NEEDED = 1.03
_THINNEST_SHARD = 16  # columns of a weight, as in MaxText's published runs


def choose_layout(job: Job, accelerator: Accelerator) -> Layout:
    """If none is estimated to fit, the smallest."""
    return rank_layouts(job, accelerator)[0]


def rank_layouts(job: Job, accelerator: Accelerator, share: float = _USABLE_MEMORY) -> list[Layout]:
    """Fastest first, of those within this share of a device's memory. Then smallest first."""
    _require_useful_precision(job, accelerator)
    budget = (accelerator.memory or math.inf) * share
    room = memory.OFFLOAD_ROOM.get(accelerator.generation, math.inf)
    predictor = step_time.Predictor(job, accelerator)

    sized = [(memory.estimated_bytes(job, x, accelerator), x) for x in candidates(job, accelerator)]
    most_worth_timing = max(budget, min(needed for needed, _ in sized))

    def rank(needed: float, layout: Layout) -> tuple[float, ...]:
        host_is_full = memory.offloaded_bytes(job, layout) > room
        if needed > most_worth_timing:
            return host_is_full, needed
        extras = layout.offload_activations + (layout.size("context") > 1)
        extras += layout.size("expert") > 1
        extras += job.model.width < _THINNEST_SHARD * layout.weight_shards
        seconds = predictor.predict(layout).seconds * _GAIN_NEEDED**extras
        return host_is_full, max(needed, budget), seconds, needed

    return [layout for _, layout in sorted(sized, key=lambda pair: rank(*pair))]


def shortlist(job: Job, accelerator: Accelerator, count: int) -> list[Layout]:
    """Layouts worth timing: the automatic one, one that may just fit, and different others."""
    ranked = rank_layouts(job, accelerator)
    chosen = dict.fromkeys([ranked[0], rank_layouts(job, accelerator, _WORTH_TRYING)[0]])
    kinds: dict[object, Layout] = {}
    for layout in ranked:  # to recompute more than is needed is never faster
        kinds.setdefault((layout.shape, layout.microbatch, layout.offload_activations), layout)
    return list(dict.fromkeys([*chosen, *kinds.values(), *ranked]))[:count]


def smaller_layout(job: Job, accelerator: Accelerator, failed: Layout) -> Layout | None:
    """The best of those that need clearly less memory than one that the compiler could not fit."""
    bound = 0.85 * memory.estimated_bytes(job, failed, accelerator)
    ranked = rank_layouts(job, accelerator)
    return next((x for x in ranked if memory.estimated_bytes(job, x, accelerator) < bound), None)


def require_plausible_fit(job: Job, accelerator: Accelerator) -> None:
    """Refuse a job whose weights, gradients and optimizer state alone overflow a device."""
    needed = min(memory.state_bytes(job, layout) for layout in candidates(job, accelerator))
    if accelerator.memory and needed > accelerator.memory:
        less = "frozen_dtype=bfloat16" if job.lora else "lora.rank or optimizer.name=adafactor"
        raise UserError(
            f"The model cannot fit on {accelerator.name}: weights, gradients and optimizer state "
            f"alone need {needed / GIB:.0f} GiB per device, of {accelerator.memory / GIB:.0f} GiB. "
            f"Use more devices, a mesh with more fsdp, or {less}; "
            "`trainer check` proposes settings."
        )


def gains_nothing(job: Job, accelerator: Accelerator) -> str | None:
    """Why the job's 8-bit matmuls would be no faster than bfloat16, if so."""
    faster = accelerator.speeds.faster_types
    is_known = accelerator.generation in GENERATIONS
    if job.precision == job.compute_dtype or job.precision in faster or not is_known:
        return None
    return (
        f"{accelerator.name} multiplies {job.precision} no faster than bfloat16, so it would only "
        f"lose accuracy. Set precision={' or '.join((*faster, 'bfloat16'))}."
    )


def _require_useful_precision(job: Job, accelerator: Accelerator) -> None:
    if job.model.experts and job.precision != job.compute_dtype:
        raise UserError(
            f"The experts' grouped matmul has no {job.precision}, and it is most of the work. "
            "Set precision=bfloat16."
        )
    # The first release ran fp8 anywhere, so that gets only a warning.
    if job.precision != "fp8" and (reason := gains_nothing(job, accelerator)):
        raise UserError(reason)
