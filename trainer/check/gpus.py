"""Compile-only GPU devices. XLA's GPU compiler needs only a description of the card."""

import importlib.metadata
from typing import Any, NamedTuple

from trainer.config.compiler_options import OptionValue
from trainer.config.hardware import GENERATIONS, Accelerator


class Card(NamedTuple):
    name: str
    capability: int  # the major CUDA compute capability
    multiprocessors: int
    gigahertz: float
    memory_gigabytes_per_second: int


CARDS = {
    "a100-40gb": Card("NVIDIA A100-SXM4-40GB", 8, 108, 1.41, 1555),
    "a100": Card("NVIDIA A100-SXM4-80GB", 8, 108, 1.41, 2039),
    "h100": Card("NVIDIA H100 80GB HBM3", 9, 132, 1.98, 3352),
    "h200": Card("NVIDIA H200", 9, 132, 1.98, 4800),
}

# Lets XLA compile a call of a function that it does not know.
OPTIONS: dict[str, OptionValue] = {"xla_gpu_mock_custom_calls": True}


def compiler_is_installed() -> bool:
    plugins = importlib.metadata.entry_points(group="jax_plugins")
    return any("cuda" in plugin.name for plugin in plugins)


def compile_only_devices(accelerator: Accelerator) -> list[Any]:
    from jax._src.cudnn import fused_attention_stablehlo as cudnn
    from jax.experimental import topologies

    # JAX would ask this machine's own GPU whether cuDNN takes heads wider than 128.
    major = CARDS[accelerator.generation].capability
    cudnn.check_compute_capability = lambda capability: major >= float(capability)
    # XLA would have cuDNN plan its kernels, which needs NVIDIA's driver. Under another name, each
    # call keeps its operands, results and layouts, and only cuDNN's workspace goes uncounted.
    name = cudnn.get_custom_call_name
    cudnn.get_custom_call_name = lambda *args, **kwargs: "unplanned" + name(*args, **kwargs)

    # NVLink domains x hosts in each x GPUs in each host
    shape = f"{accelerator.hosts}x1x{accelerator.devices // accelerator.hosts}"
    description = _target_config(accelerator.generation)
    topology = topologies.get_topology_desc("", "cuda", target_config=description, topology=shape)
    return list(topology.devices)


def _target_config(generation: str) -> str:
    """A GpuTargetConfigProto as text, with only the fields that both JAX versions know."""
    from jax._src.lib import cuda_versions

    card = CARDS[generation]
    hopper = card.capability >= 9
    shared_kib = 228 if hopper else 164
    device = {
        "name": f'"{card.name}"',
        "core_count": card.multiprocessors,
        "clock_rate_ghz": card.gigahertz,
        "fpus_per_core": 128 if hopper else 64,
        "device_memory_size": GENERATIONS[generation].memory,
        "memory_bandwidth": card.memory_gigabytes_per_second * 10**9,
        "l2_cache_size": (50 if hopper else 40) * 2**20,
        "shared_memory_per_core": shared_kib * 1024,
        "shared_memory_per_block_optin": (shared_kib - 1) * 1024,
        "shared_memory_per_block": 48 * 1024,
        "registers_per_core_limit": 2**16,
        "registers_per_block_limit": 2**16,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": 2048,
        "thread_dim_limit_x": 1024,
        "thread_dim_limit_y": 1024,
        "thread_dim_limit_z": 64,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
        "cuda_compute_capability": _message(
            major=card.capability, feature_extension="ACCELERATED_FEATURES" if hopper else "NONE"
        ),
    }
    assert cuda_versions, "the CUDA plugin provides it"
    cudnn, cuda = cuda_versions.cudnn_build_version(), cuda_versions.cuda_runtime_build_version()
    # JAX 0.10 reads the versions from the outer message, and later ones from this.
    device["dnn_version"] = f'"{cudnn // 10000}.{cudnn // 100 % 100}.0"'
    device["runtime_version"] = f'"{cuda // 1000}.{cuda // 10 % 100}.0"'
    return _message(
        gpu_device_info=_message(**device),
        platform_name='"CUDA"',
        device_description_str=f'"{card.name}"',
        dnn_version_info=_message(major=cudnn // 10000, minor=cudnn // 100 % 100),
        runtime_version=_message(major=cuda // 1000, minor=cuda // 10 % 100),
    )[1:-1]


def _message(**fields: object) -> str:
    return "{" + " ".join(f"{name}: {value}" for name, value in fields.items()) + "}"
