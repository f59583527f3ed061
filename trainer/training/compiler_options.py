"""XLA options that let collectives overlap with arithmetic, for each kind of hardware."""

from trainer.hardware import Accelerator

Options = dict[str, str | bool]

_ASYNC_GATHERS: Options = {"xla_enable_async_all_gather": "true"}
_FUSED_COLLECTIVES: Options = {
    **_ASYNC_GATHERS,
    "xla_tpu_enable_async_collective_fusion": "true",
    "xla_tpu_enable_async_collective_fusion_fuse_all_gather": "true",
    "xla_tpu_enable_async_collective_fusion_multiple_steps": "true",
    "xla_tpu_overlap_compute_collective_tc": "true",
}
# TPU7x needs none: its compiler hands collectives to the SparseCores by default.
_BY_GENERATION: dict[str, Options] = {
    "v2": _ASYNC_GATHERS,
    "v3": _ASYNC_GATHERS,
    "v4": _ASYNC_GATHERS,
    "v5litepod": _FUSED_COLLECTIVES,
    "v5p": _FUSED_COLLECTIVES,
    "v6e": _FUSED_COLLECTIVES,
}
_BETWEEN_SLICES: Options = {
    "xla_tpu_enable_data_parallel_all_reduce_opt": "true",
    "xla_tpu_data_parallel_opt_different_sized_ops": "true",
}
_GPUS: Options = {"xla_gpu_enable_latency_hiding_scheduler": True}


def compiler_options(accelerator: Accelerator) -> Options:
    if accelerator.platform == "gpu":
        return _GPUS if accelerator.devices > 1 else {}
    between_slices = _BETWEEN_SLICES if accelerator.slices > 1 else {}
    return _BY_GENERATION.get(accelerator.generation, {}) | between_slices
