"""The one table of accelerators. It serves the stack checks, the predictions and MFU."""

import dataclasses
import functools
import itertools
import math
import re
from typing import Literal

from trainer.errors import UserError, suggestion

GIB = 2**30
Platform = Literal["tpu", "gpu", "cpu"]

# The share of a GPU that `run` reserves and `check` counts on. NCCL and CUDA need the rest.
GPU_MEMORY_FRACTION = 0.9


@dataclasses.dataclass(frozen=True)
class Speeds:
    """What limits one chip besides its FLOPs, in GB/s each way. The defaults are a plain GPU's.

    The TPUs' figures are from "How to Scale Your Model" (Austin et al., 2025), and v2's link is
    from Jouppi et al. (2020).
    """

    hbm: float = 1000
    link: float = 100  # to one neighbour in a TPU's torus, or over NVLink to all in a GPU's host
    host: float = 16  # PCIe
    dcn: float = 12.5  # to other slices, or to other hosts of GPUs
    matrix_unit: int = 16  # a matmul takes as long as if each side were a multiple of this
    faster_types: tuple[str, ...] = ()  # those at twice the rate of bfloat16
    gigahertz: float | None = None  # turns the TPU compiler's cycles into seconds


_SPEEDS = {
    "v2": Speeds(716, 62, 16, 6.25, 128, (), 0.7),
    "v3": Speeds(900, 100, 16, 6.25, 128, (), 0.94),
    "v4": Speeds(1200, 45, 16, 6.25, 128, (), 1.05),
    "v5litepod": Speeds(810, 45, 16, 3.125, 128, ("int8",), 1.5),
    "v5p": Speeds(2800, 90, 16, 6.25, 128, ("int8",), 1.75),
    "v6e": Speeds(1600, 90, 32, 12.5, 256, ("int8",), 1.75),
    "tpu7x": Speeds(7400, 90, 16, 12.5, 256, ("fp8",)),
    "a100-40gb": Speeds(1555, 300, 25, 12.5, 16, ("int8",)),
    "a100": Speeds(2039, 300, 25, 12.5, 16, ("int8",)),
    "h100": Speeds(3350, 450, 50, 25, 16, ("int8", "fp8")),
    "h200": Speeds(4800, 450, 50, 50, 16, ("int8", "fp8")),
}


@dataclasses.dataclass(frozen=True)
class Generation:
    platform: Platform
    device_kind: str  # a pattern for the name that JAX reports
    memory: int  # bytes per device; a GPU's as CUDA reports them
    chip_teraflops: float  # dense bfloat16
    chips: tuple[int, ...]  # the sizes that exist
    counted_per_chip: int = 1  # the N in a name counts cores on some generations
    devices_per_chip: int = 1
    torus_dimensions: int = 0
    multislice: bool = False

    @property
    def usable_memory(self) -> int:
        return int(self.memory * GPU_MEMORY_FRACTION) if self.platform == "gpu" else self.memory


def _cubes(most: int) -> tuple[int, ...]:
    return (4, 8, 16, 32, *range(64, most + 1, 64))


_V3_CHIPS = (4, 16, 32, 64, 128, 256, 512, 1024)
_LITE_CHIPS = (1, 4, 8, 16, 32, 64, 128, 256)
_GPUS = (1, 2, 4, *range(8, 4097, 8))

GENERATIONS = {
    "v2": Generation("tpu", "TPU v2$", 8 * GIB, 46, (4, 16, 64, 128, 256), 2, 2, 2),
    "v3": Generation("tpu", "TPU v3$", 16 * GIB, 123, _V3_CHIPS, 2, 2, 2),
    "v4": Generation("tpu", "TPU v4$", 32 * GIB, 275, _cubes(4096), 2, 1, 3, True),
    "v5litepod": Generation("tpu", "TPU v5( lite|e)", 16 * GIB, 197, _LITE_CHIPS, 1, 1, 2, True),
    "v5p": Generation("tpu", "TPU v5p?$", 95 * GIB, 459, _cubes(6144), 2, 1, 3, True),
    "v6e": Generation("tpu", "TPU v6", 32 * GIB, 918, _LITE_CHIPS, 1, 1, 2, True),
    "tpu7x": Generation("tpu", "TPU ?7x", 96 * GIB, 2307, _cubes(9216), 2, 2, 3, True),
    "a100-40gb": Generation("gpu", ".*A100.*40GB", 42_298 * 10**6, 312, _GPUS),
    "a100": Generation("gpu", ".*A100", 84_974 * 10**6, 312, _GPUS),
    "h100": Generation("gpu", ".*H100", 84_942 * 10**6, 989, _GPUS),
    "h200": Generation("gpu", ".*H200", 150_000 * 10**6, 989, _GPUS),
}
_ALIASES = {"v5e": "v5litepod"}


@dataclasses.dataclass(frozen=True)
class Accelerator:
    """What a job runs on. Counts cover all slices; the name and topology are one slice's."""

    name: str
    generation: str
    platform: Platform
    chips: int
    hosts: int
    devices: int
    slices: int = 1
    topology: str | None = None
    memory: int | None = None  # bytes that a program may use on each device
    flops: float | None = None  # per device and second
    speeds: Speeds = Speeds()

    @property
    def devices_per_chip(self) -> int:
        return self.devices // self.chips

    @property
    def torus(self) -> tuple[int, ...]:
        """The sides of a TPU slice, in chips. Other hardware has none."""
        known, chips = GENERATIONS.get(self.generation), self.chips // self.slices
        if not known or not known.torus_dimensions:
            return ()
        return _torus(chips, known.torus_dimensions) if chips in known.chips else (chips,)

    def wraps_around(self, side: int) -> bool:
        """Whether a side's ends are joined into a ring, which doubles its bandwidth."""
        if len(self.torus) == 3:
            return min(self.torus) >= 4
        return side == (32 if self.generation == "v3" else 16)  # the side of a whole pod


def accelerator(name: str, slices: int = 1) -> Accelerator:
    """Look up a type such as `v3-128` or `h100-8`."""
    parts = re.fullmatch(r"(.+)-([0-9]{1,6})", name.lower())
    if not parts:
        raise UserError(f"{name!r} is not an accelerator type. Write one like v3-128 or h100-8.")
    family, count = _ALIASES.get(parts[1], parts[1]), int(parts[2])
    if family not in GENERATIONS:
        raise UserError(f"Unknown accelerator {name}. {suggestion(family, GENERATIONS)}")
    generation = GENERATIONS[family]
    sizes = [chips * generation.counted_per_chip for chips in generation.chips]
    if count not in sizes:
        nearest = [size for size in sizes if size < count][-1:]
        nearest += [size for size in sizes if size > count][:1]
        offer = " or ".join(f"{family}-{size}" for size in nearest)
        raise UserError(f"{name} does not exist. Use {offer}.")
    if slices < 1:
        raise UserError(f"slices={slices}: there must be at least one.")
    if slices > 1 and not generation.multislice:
        raise UserError(
            f"{name} cannot be joined into {slices} slices: multislice needs a TPU of v4 or "
            f"later. Use one larger {family}."
        )
    chips = count // generation.counted_per_chip
    eight_a_host = generation.platform == "gpu" or (chips == 8 and generation.torus_dimensions == 2)
    return Accelerator(
        name=f"{family}-{count}",
        generation=family,
        platform=generation.platform,
        chips=chips * slices,
        hosts=math.ceil(chips / (8 if eight_a_host else 4)) * slices,
        devices=chips * generation.devices_per_chip * slices,
        slices=slices,
        topology="x".join(map(str, _torus(chips, generation.torus_dimensions))) or None,
        memory=generation.usable_memory,
        flops=generation.chip_teraflops * 1e12 / generation.devices_per_chip,
        speeds=_SPEEDS[family],
    )


def identify(
    platform: Platform, kind: str, devices: int, hosts: int, slices: int, memory: int | None
) -> Accelerator:
    """Describe devices that JAX found. A kind that is not in the table trains without MFU."""
    for family, generation in GENERATIONS.items():
        if re.match(generation.device_kind, kind):
            chips = max(1, devices // generation.devices_per_chip)
            smallest = accelerator(f"{family}-{generation.chips[0] * generation.counted_per_chip}")
            return dataclasses.replace(
                smallest,
                name=f"{family}-{chips * generation.counted_per_chip // slices}",
                chips=chips,
                hosts=hosts,
                devices=devices,
                slices=slices,
                topology=None,
                # A user may reserve another share of a GPU. A TPU's is the table's, as in `check`.
                memory=memory if platform == "gpu" and memory else generation.usable_memory,
            )
    return Accelerator(
        f"{kind}-{devices}", kind, platform, devices, hosts, devices, slices, memory=memory
    )


@functools.cache
def _torus(chips: int, dimensions: int) -> tuple[int, ...]:
    """The most compact torus that Google offers for this many chips."""
    if not dimensions:
        return ()
    if (chips, dimensions) == (4, 3):
        return 2, 2, 1
    unit = 4 if dimensions == 3 and chips >= 64 else 1
    sides = [side for side in range(unit, chips + 1, unit) if chips % side == 0]
    shapes = itertools.combinations_with_replacement(sides, dimensions)
    return min((s for s in shapes if math.prod(s) == chips), key=sum)
