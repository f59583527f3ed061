"""XLA options for a job: defaults that overlap collectives with compute, then the user's."""

import re
from collections.abc import Mapping
from typing import Any

import jax

from trainer.config.compiler_options import UNSET, OptionValue
from trainer.config.hardware import Accelerator
from trainer.errors import UserError
from trainer.io.console import warn
from trainer.parallel.layout import Layout

Options = Mapping[str, OptionValue]

_ASYNC_GATHERS: Options = {"xla_enable_async_all_gather": "true"}
_OVERLAP: Options = {**_ASYNC_GATHERS, "xla_tpu_overlap_compute_collective_tc": "true"}
# Only for v5e. Elsewhere they can hang or corrupt results, and only a recent libtpu says so.
_FUSED_COLLECTIVES: Options = {
    "xla_tpu_enable_async_collective_fusion": "true",
    "xla_tpu_enable_async_collective_fusion_fuse_all_gather": "true",
    "xla_tpu_enable_async_collective_fusion_multiple_steps": "true",
}
# How much of a core's own memory one operation may use, in KiB. Larger tiles read HBM less often.
_VMEM = "xla_tpu_scoped_vmem_limit_kib"
_BY_GENERATION: dict[str, Options] = {
    "v2": _ASYNC_GATHERS,
    "v3": _ASYNC_GATHERS,
    "v4": _ASYNC_GATHERS,
    "v5litepod": {**_OVERLAP, **_FUSED_COLLECTIVES},
    "v5p": {**_OVERLAP, _VMEM: 65472},
    "v6e": {**_OVERLAP, _VMEM: 98304},
    "tpu7x": {_VMEM: 65536},  # its compiler hands collectives to the SparseCores by default
}
_BETWEEN_SLICES: Options = {
    "xla_tpu_enable_data_parallel_all_reduce_opt": "true",
    "xla_tpu_data_parallel_opt_different_sized_ops": "true",
}
_GPUS: Options = {"xla_gpu_enable_latency_hiding_scheduler": True}
# O1, which JAX 0.10 takes only by number. It moves FSDP's collectives into the neighbouring layer.
# To move those of activations too, it repeats matmuls and attention.
_DATA_PARALLEL_GPUS: Options = {**_GPUS, "optimization_level": 19}

# Options that only libtpu knows.
_TPU_ONLY = re.compile(
    r"xla_(tpu|jf|sc|msa|mosaic|enable_async|max_concurrent|latency_hiding)_|megascale_"
)
# Failures that say nothing about the options.
_TRANSIENT = ("UNAVAILABLE", "DEADLINE_EXCEEDED", "ABORTED", "CANCELLED")


def default_options(accelerator: Accelerator, layout: Layout) -> Options:
    if accelerator.platform == "gpu" and layout.devices > 1:
        return _DATA_PARALLEL_GPUS if layout.data_parallel == layout.devices else _GPUS
    between_slices = _BETWEEN_SLICES if accelerator.slices > 1 else {}
    return {**_BY_GENERATION.get(accelerator.generation, {}), **between_slices}


def job_options(given: Options | None, defaults: Options, accelerator: Accelerator) -> Options:
    """The user's options over the defaults. TPU options are dropped on other hardware."""
    merged = {**defaults, **(given or {})}
    options = {name: value for name, value in merged.items() if value != UNSET}
    if accelerator.platform != "tpu":
        for name in filter(_TPU_ONLY.match, list(options)):
            warn(f"compiler_options.{name} is for a TPU, and is ignored here.")
            del options[name]
    return options


def compile_with(
    lowered: jax.stages.Lowered, options: Options, defaults: Options
) -> jax.stages.Compiled:
    """A failure that `options` cause is the user's mistake, which no supervisor retries."""
    run: Any = lowered.compile  # JAX's annotation leaves numbers out
    try:
        return run(dict(options))
    except (jax.errors.JaxRuntimeError, TypeError, ValueError) as error:
        message = str(error).strip()
        if message.startswith(_TRANSIENT) or is_out_of_hbm(message):
            raise
        suspects = [name for name in options if re.search(rf"\b{name}\b", message)]
        if not suspects:
            suspects = [n for n in {**defaults, **options} if options.get(n) != defaults.get(n)]
            if not suspects:
                raise
            run(dict(defaults))  # if this fails too, the options are not the cause
        keys = ", ".join(f"compiler_options.{name}" for name in suspects)
        raise UserError(
            f"The compiler refuses {keys}. Correct the name or the value, or set it to {UNSET}.\n"
            f"{message[:1000]}"
        ) from None


def is_out_of_hbm(message: str) -> bool:
    return "RESOURCE_EXHAUSTED" in message and "hbm" in message.lower()
