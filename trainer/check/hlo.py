"""Reads collectives and matmuls out of a compiled program's HLO text.

XLA's own cost analysis counts a loop's body once, which says little about scanned layers.
"""

import collections
import dataclasses
import math
import re
from collections.abc import Iterator

_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*)")
_SHAPE = re.compile(r"\b(pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
# `called_computations` is how TPU7x hands a collective to its SparseCores.
_CALLED = re.compile(
    r"(?:body|calls|to_apply|true_computation|false_computation|called_computations)=\{?%([\w.-]+)"
)
_BRANCHES = r"branch_computations=\{(.*?)\}"
_COLLECTIVES = ("all-gather", "all-reduce", "reduce-scatter", "all-to-all", "collective-permute")


@dataclasses.dataclass(frozen=True)
class Instruction:
    name: str
    result: str
    opcode: str
    rest: str

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        found = _SHAPE.findall(self.result)
        return [tuple(int(n) for n in sizes.split(",") if n) for _, _, sizes in found]

    @property
    def bytes(self) -> int:
        bits = [int(found[1] or 8) for found in _SHAPE.findall(self.result)]
        return sum(n * math.prod(shape) // 8 for n, shape in zip(bits, self.shapes, strict=True))

    @property
    def operands(self) -> list[str]:
        return re.findall(r"%([\w.-]+)", self.rest.partition(")")[0])

    @property
    def target(self) -> str:
        """The library function, if it calls one."""
        return self.attribute(r'custom_call_target="([^"]*)"')

    @property
    def constant(self) -> int:
        """Its value if it is a whole number, and otherwise 0."""
        return int(self.attribute(r"^(\d+)\)") or 0) if self.opcode == "constant" else 0

    @property
    def has_groups_of_one(self) -> bool:
        """Such a collective sends nothing. XLA lists groups by device, shape or the mesh's axes."""
        if axes := self.attribute(r"replica_groups=mesh\[[^{]*\{(.*?)\}"):
            return all(f"{axis}=1," in self.rest.replace("]", ",") for axis in axes.split(","))
        return bool(self.attribute(r"replica_groups=(\{\{\d+\}|\[\d+,1\])"))

    def attribute(self, pattern: str) -> str:
        found = re.search(pattern, self.rest)
        return found[1] if found else ""


@dataclasses.dataclass(frozen=True)
class Collective:
    kind: str
    bytes: int  # of the larger side, on one device
    runs: int  # per step


class Module:
    def __init__(self, text: str) -> None:
        self.computations: dict[str, dict[str, Instruction]] = {}
        for line in text.splitlines():
            if header := re.match(r"(ENTRY )?%(\S+) \(", line):
                current = self.computations[header[2]] = {}
                if header[1]:
                    self._entry = header[2]
            elif self.computations and (found := _INSTRUCTION.match(line)):
                current[found[1]] = Instruction(*found.groups())

    def shapes(self) -> set[tuple[int, ...]]:
        """The shape of every array in memory, which excludes those inside a fusion."""
        return {shape for _, op, _ in self._executed(self._entry, 1, False) for shape in op.shapes}

    def collectives(self) -> list[Collective]:
        found = {}
        for computation, op, runs in self._executed(self._entry, 1):
            kind = op.opcode.removesuffix("-start")
            if kind not in _COLLECTIVES or op.has_groups_of_one:
                continue
            size = sum(self.computations[computation][name].bytes for name in op.operands)
            if kind == "all-gather":
                size = op.bytes - (size if op.opcode.endswith("-start") else 0)
            if computation.startswith("all-reduce-scatter"):  # the TPU compiler's name for it
                kind = "reduce-scatter"
            # A TPU repeats one collective in each fusion that it overlaps with.
            overlapped = op.attribute(r'chain_id="(\d+)"') and op.attribute(r"channel_id=(\d+)")
            key = (overlapped, size, runs) if overlapped else (computation, op.name)
            found[key] = Collective(kind, size, runs)
        return list(found.values())

    def collective_bytes(self) -> dict[str, int]:
        totals: collections.Counter[str] = collections.Counter()
        for collective in self.collectives():
            totals[collective.kind] += collective.bytes * collective.runs
        return dict(totals.most_common())

    def kernels(self) -> list[str]:
        """The names of the program's Pallas and cuDNN kernels."""
        return sorted(self.kernel_runs())

    def kernel_runs(self) -> dict[str, int]:
        """How often each kernel runs per step."""
        counts: collections.Counter[str] = collections.Counter()
        for _, op, runs in self._executed(self._entry, 1):
            if op.target == "tpu_custom_call":
                counts[op.name.split(".")[0]] += runs
            elif "__cudnn$fmha" in op.target:
                counts["cudnn_" + op.target.rpartition("$")[2]] += runs
        return dict(counts)

    def matmuls(self) -> Iterator[tuple[Instruction, int]]:
        """Each matmul with its FLOPs per step and device, except in Pallas and cuDNN kernels."""
        for computation, op, runs in self._executed(self._entry, 1):
            if op.opcode in ("dot", "convolution") or op.target.startswith("__cublas"):
                operands = (self.computations[computation][name] for name in op.operands[:2])
                left, right = (operand.shapes[0] for operand in operands)
                yield op, 2 * runs * _multiplications(op, left, right)

    def matmul_flops(self) -> int:
        return sum(flops for _, flops in self.matmuls())

    def estimated_cycles(self) -> int:
        """The TPU compiler's estimates, summed over a step. Kernels and collectives have none."""
        total = 0
        for _, op, runs in self._executed(self._entry, 1, False):
            cycles = int(op.attribute(r'"estimated_cycles":"(\d+)"') or 0)
            total += runs * cycles if cycles < 2**60 else 0  # a larger number means unknown
        return total

    def _executed(
        self, computation: str, runs: int, into_fusions: bool = True
    ) -> Iterator[tuple[str, Instruction, int]]:
        for op in self.computations[computation].values():
            yield computation, op, runs
            if op.opcode != "fusion" or into_fusions:
                trips = self._trips(op) if op.opcode == "while" else 1
                # Which branch runs is not known, so each counts. Ours hold only attention kernels.
                branches = re.findall(r"%([\w.-]+)", op.attribute(_BRANCHES))
                for called in (*_CALLED.findall(op.rest), *branches):
                    yield from self._executed(called, runs * trips, into_fusions)

    def _trips(self, loop: Instruction) -> int:
        if known := loop.attribute(r'"known_trip_count":\{"n":"(\d+)"'):
            return int(known)
        condition = self.computations[loop.attribute(r"condition=%([\w.-]+)")]
        body = self.computations[loop.attribute(r"body=%([\w.-]+)")]
        bound = max(map(self._constant_in, condition.values()))
        counter = next(op for op in condition.values() if op.opcode == "get-tuple-element")
        # Follow the counter back from the body's result: an unrolled loop has a larger stride.
        *_, result = body.values()
        op, stride = body[result.operands[int(counter.attribute(r"index=(\d+)"))]], 0
        while op.opcode in ("add", "copy", "fusion") and op.operands:
            stride += self._constant_in(op)
            op, *added = sorted((body[name] for name in op.operands), key=lambda op: op.constant)
            stride += sum(term.constant for term in added)
        return math.ceil(bound / (stride or 1)) or 1

    def _constant_in(self, op: Instruction) -> int:
        """The GPU compiler fuses a loop's bound and stride with the operations that use them."""
        fused = self.computations[_CALLED.findall(op.rest)[0]] if op.opcode == "fusion" else {}
        return max(each.constant for each in (op, *fused.values()))


def _multiplications(op: Instruction, left: tuple[int, ...], right: tuple[int, ...]) -> int:
    result = op.shapes[0]
    if op.opcode != "convolution":  # a dot, or a call of cuBLAS
        axes = op.attribute(r'lhs_contracting_dim(?:s=\{|ensions":\[)([\d,"]*)')
        return math.prod(result) * math.prod(left[int(axis)] for axis in re.findall(r"\d+", axes))

    # A TPU writes a matmul as a convolution, whose spatial axes carry batch and contracted axes.
    inputs, kernel, outputs = re.split("_|->", op.attribute(r"dim_labels=([\w>-]+)"))
    count = result[outputs.index("b")] * result[outputs.index("f")] * right[kernel.index("i")]

    def window(name: str, axis: int, default: int) -> int:
        values = op.attribute(rf"window=\{{[^}}]*?\b{name}=([\dx_-]+)")
        return int(values.split("x")[axis].split("_")[0]) if values else default

    for axis in range(len(outputs) - 2):
        stride, pad = window("stride", axis, 1), window("pad", axis, 0)
        spacing, taps = window("lhs_dilate", axis, 1), window("size", axis, 1)
        extent = (left[inputs.index(str(axis))] - 1) * spacing + 1
        starts = range(-pad, result[outputs.index(str(axis))] * stride - pad, stride)
        # Taps that fall on the padding, or between dilated elements, multiply nothing.
        count *= sum(
            len(range(max(0, start + -start % spacing), min(extent, start + taps), spacing))
            for start in starts
        )
    return count
