"""Devices to compile for. Import and call this before anything else starts JAX."""

import dataclasses
import importlib.util
import os
from typing import Any

from trainer.check import gpus
from trainer.config.compiler_options import OptionValue
from trainer.config.hardware import Accelerator

# libtpu's name for each generation, and how its two cores are presented.
_TOPOLOGY_NAMES = {"v5litepod": "v5e", "v5p": "v5"}
_MEGACORE = ("v4", "v5p")


@dataclasses.dataclass(frozen=True)
class Target:
    accelerator: Accelerator
    devices: list[Any]
    # Compiler options that only compile-only devices need.
    options: dict[str, OptionValue] = dataclasses.field(default_factory=dict)

    @property
    def estimated(self) -> bool:
        """Whether CPU devices stand in, which makes every figure an estimate."""
        return self.devices[0].platform != self.accelerator.platform

    def versions(self) -> dict[str, str]:
        names = ("jax", "libtpu") if self.devices[0].platform == "tpu" else ("jax",)
        return {name: importlib.import_module(name).__version__ for name in names}


def find_target(accelerator: Accelerator) -> Target:
    os.environ.update(
        TPU_SKIP_MDS_QUERY="1",  # or libtpu asks a metadata server what it runs on
        TPU_ACCELERATOR_TYPE=accelerator.name,
        TPU_WORKER_HOSTNAMES="localhost",
        TPU_WORKER_ID="0",
        ALLOW_MULTIPLE_LIBTPU_LOAD="1",
    )
    import jax
    from jax.experimental import topologies

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)
    if accelerator.platform == "gpu" and gpus.compiler_is_installed():
        return Target(accelerator, gpus.compile_only_devices(accelerator), gpus.OPTIONS)
    if accelerator.platform != "tpu" or not importlib.util.find_spec("libtpu"):
        jax.config.update("jax_num_cpu_devices", accelerator.devices)
        return Target(accelerator, jax.devices())

    generation = accelerator.generation
    topology = topologies.get_topology_desc(
        f"{_TOPOLOGY_NAMES.get(generation, generation)}:{accelerator.topology}",
        platform="tpu",
        chip_config_name="megacore" if generation in _MEGACORE else "default",
        chips_per_host_bounds=(1, 1, 1) if accelerator.topology == "1x1" else (2, 2, 1),
        num_slices=accelerator.slices,
    )
    return Target(accelerator, list(topology.devices))
