"""Predicts a step's time from the job's sizes and the hardware's speeds, without compiling.

benchmarks/step_time.py fits the constants to published runs, and docs/speed.md gives the error.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from trainer.config.family import causal_scores
from trainer.config.hardware import Accelerator
from trainer.config.job import Job
from trainer.parallel import memory
from trainer.parallel.attention_plan import AttentionPlan, plan_attention
from trainer.parallel.expert_plan import ROUND_CAPACITY, plan_experts
from trainer.parallel.layout import EXPERT_SHARD_AXES, WEIGHT_SHARD_AXES, Layout
from trainer.parallel.network import Network

_UNKNOWN_FLOPS = 1e14  # for hardware that is not in the table, where only the ranking matters
_OPTIMIZER_BYTES = 36  # read and written for each parameter, with the gradient's norm
_SCORE_BYTES = 4  # read or written for each score and matmul, when attention is not fused
_MATRICES_PER_LAYER = 6
_MUON_MATMULS = 15  # in its five Newton-Schulz iterations
_GPU_TILE = 128
_GPU_ATTENTION_RATE = 0.5  # of the peak, about what FlashAttention's authors report


class Constants(NamedTuple):
    matmul_rate: float  # of the peak
    attention_rate: float  # of the peak, in a tile of any size
    tile_overhead: float  # a tile takes as long as one that is this many matrix units longer
    passes: float  # over each of a block's arrays in HBM, outside the matmuls
    link_rate: float  # of a link's speed


FITTED = Constants(0.89, 1.0, 3.77, 17.51, 1.0)


class StepTime(NamedTuple):
    """Seconds on one device. Transfers count only where no arithmetic hides them."""

    matmuls: float
    attention: float
    memory: float
    collectives: float
    offloading: float
    bubble: float

    @property
    def seconds(self) -> float:
        return sum(self)


@dataclasses.dataclass
class Predictor:
    job: Job
    accelerator: Accelerator
    constants: Constants = FITTED
    attention: AttentionPlan | None = None  # default: the trainer's own

    def __post_init__(self) -> None:
        job, speeds = self.job, self.accelerator.speeds
        self._item = job.compute_bytes
        # float32 takes six bfloat16 passes on a TPU, and a GPU's ordinary cores are slower still.
        self._flops = (self.accelerator.flops or _UNKNOWN_FLOPS) / (6 if self._item == 4 else 1)
        self._hbm = speeds.hbm * 1e9 / self.accelerator.devices_per_chip
        self._widths = memory.block_widths(job)
        self._networks: dict[tuple[int, ...], Network] = {}

    def predict(self, layout: Layout, kept: tuple[str, ...] | None = None) -> StepTime:
        """`kept` names the arrays that the backward pass does not compute again."""
        kept = memory.kept_arrays(layout) if kept is None else kept
        sequences = layout.batch / layout.devices
        matmuls = sequences * self._matmuls(layout, kept) + self._muon(layout)
        attention = sequences * self._attention[0 if "attended" in kept else 1]
        in_memory = self._memory(layout, kept)
        busy = matmuls + attention + in_memory
        collectives = self._collectives(layout, kept, busy)
        offloading = self._offloading(layout, kept, busy)
        bubble = (busy + collectives) * layout.bubble / (1 - layout.bubble)
        return StepTime(matmuls, attention, in_memory, collectives, offloading, bubble)

    def _matmuls(self, layout: Layout, kept: tuple[str, ...]) -> float:
        """Seconds per sequence. A block's last matmul is never needed again."""
        blocks, head = self._matmul_flops
        widths = self._widths
        sizes = {"qkv": widths["qkv"], "out": widths["attended"], "up": widths["up"]}
        sizes["down"] = memory.mlp_width(self.job)
        slowdown = self._grouped_slowdown(layout) if self.job.model.experts else 1
        costs = sizes | {name: slowdown * sizes[name] for name in ("up", "down")}
        again = sum(cost for name, cost in costs.items() if name not in (*kept, "down"))
        passes = (3 * sum(costs.values()) + again) / sum(sizes.values())
        if self.job.precision in self.accelerator.speeds.faster_types:
            passes = passes / 2 + (0.5 if self.job.precision == "int8" else 0)  # see quantized.py
        flops = blocks * passes / 3 + head + self._other_flops
        return flops / (self._flops * self.constants.matmul_rate)

    def _grouped_slowdown(self, layout: Layout) -> float:
        """The experts' time over that of plain matmuls, if their load is even."""
        job, model, devices = self.job, self.job.model, layout.size("expert")
        plan = plan_experts(job, self.accelerator)
        tokens = layout.microbatch * job.tokens_per_sequence / layout.size("context")
        rows, groups = tokens * (model.experts_per_token or 1), (model.experts or 1) // devices
        buffer = rows * (ROUND_CAPACITY if devices > 1 else 1)
        # A tile's two operands come from HBM. The batched matmul first copies its matrix.
        tile, shard = plan.row_tile(buffer, groups), model.d_mlp // layout.size("tensor")
        columns = plan.column_tile(min(shard, model.width))
        per_flop = 3 / tile if plan.kernel == "batched" else 1 / tile + 1 / columns
        item = 4 if plan.kernel == "megablox_float32" else self._item
        waiting = per_flop * item / 2 / self._hbm * self._flops * self.constants.matmul_rate
        return max(1, waiting) * plan.rows_multiplied(rows, groups, buffer) / rows

    def _muon(self, layout: Layout) -> float:
        """Devices share out the layers and experts, and each orthogonalizes whole matrices."""
        model = self.job.model
        if self.job.optimizer.name != "muon":
            return 0
        experts = model.expert_parameters / min(layout.devices, model.layers * (model.experts or 1))
        others = memory.hidden_parameters(self.job) - model.expert_parameters
        sizes = experts * min(model.width, model.d_mlp)
        sizes += others * model.width / min(layout.devices, model.layers)
        return 2 * _MUON_MATMULS * sizes / (self._flops * self.constants.matmul_rate)

    @functools.cached_property
    def _matmul_flops(self) -> tuple[float, float]:
        """Of a sequence, in the blocks and in the output head."""
        job, model = self.job, self.job.model
        targets = job.predictions if model.spec.kind == "encoder" else job.sequence_length
        head = 6 * targets * model.padded_vocab_size * model.width
        scores = sum(kind.layers * kind.scores() for kind in _attentions(job))
        whole = model.spec.flops_per_sequence(job)
        return max(0, whole - head - 12 * scores * self._widths["attended"]), head

    @functools.cached_property
    def _other_flops(self) -> float:
        """What an adapter or a reference model adds to a sequence, less what freezing saves."""
        return self.job.flops_per_sequence - self.job.model.spec.flops_per_sequence(self.job)

    @functools.cached_property
    def _attention(self) -> tuple[float, ...]:
        """Seconds per sequence, with one forward pass and with two."""
        model, unit = self.job.model, self.accelerator.speeds.matrix_unit
        plan = self.attention or plan_attention(self.job, self.accelerator)
        per_score = 2 * math.ceil(model.d_head / unit) * unit / self._flops  # in one matmul
        forward = backward = 0.0
        for kind in _attentions(self.job):
            layers, queries, keys = kind[:3]
            if plan.kernel == "plain" or not model.spec.fused_attention:
                kind, tile, matmuls = kind._replace(causal=False), keys, 4
                seconds = per_score / self.constants.matmul_rate + _SCORE_BYTES / self._hbm
            elif plan.kernel == "cudnn":
                tile, matmuls, seconds = min(keys, _GPU_TILE), 5, per_score / _GPU_ATTENTION_RATE
            else:
                own = plan.for_window(kind.window)
                tile, matmuls = own.tile(queries, keys), 5 if own.fused_backward(keys) else 7
                overhead = 1 + self.constants.tile_overhead * unit / tile
                seconds = per_score * overhead / self.constants.attention_rate
            scores = kind.scores(tile)
            forward += 2 * layers * model.heads * scores * seconds
            backward += matmuls * layers * model.heads * scores * seconds
        return forward + backward, 2 * forward + backward

    def _memory(self, layout: Layout, kept: tuple[str, ...]) -> float:
        """Norms, activation functions, copies and the optimizer, which all wait for HBM."""
        job, widths = self.job, self._widths
        tokens = layout.batch * job.tokens_per_sequence * job.model.layers / layout.devices
        # A forward pass is a third of the work, and `dots` repeats only its cheap half.
        again = sum(width * (0.5 if name in kept else 1) for name, width in widths.items())
        recomputes = layout.remat != "none" or layout.size("stage") > 1
        routed = memory.routed_width(job)
        elements = sum(widths.values()) + routed + ((again + routed) / 3 if recomputes else 0)
        elements *= self.constants.passes
        if not recomputes and memory.scans_layers(job, self.accelerator):
            # Every fitted run recomputes. Without that, more is written and then read back.
            stored, _ = memory.block_elements(job, layout, self.accelerator)
            elements += 2 * (stored["none"] - stored["dots"]) * layout.size("tensor")
        moved = self._item * tokens * elements

        used = memory.parameters_used(job, layout)
        held, _ = memory.parameters_held(job, layout)
        moved += layout.microbatches * 3 * self._item * used  # which slows small microbatches
        moved += (layout.microbatches - 1) * 10 * held  # summing gradients in float32
        moved += _OPTIMIZER_BYTES * held / (layout.size("replica") if layout.shard_optimizer else 1)
        return moved / self._hbm

    def _collectives(self, layout: Layout, kept: tuple[str, ...], busy: float) -> float:
        job, widths = self.job, self._widths
        if layout.shape not in self._networks:
            self._networks[layout.shape] = Network(self.accelerator, layout)
        network, stages = self._networks[layout.shape], layout.size("stage")

        weights = self._item * job.model.matrix_parameters / layout.size("tensor", "stage")
        matrices = _MATRICES_PER_LAYER * job.model.layers / stages
        experts = weights * job.model.expert_parameters / job.model.matrix_parameters
        each_way = network.gather(weights - experts, *WEIGHT_SHARD_AXES, count=matrices)
        each_way *= layout.microbatches
        # Each layer's weights arrive during the layer before. The gradients' sum is waited for.
        trained, gathers = memory.trained_share(job), 2 + job.uses_reference
        exposed = trained * each_way + max(0, gathers * each_way - busy * self.constants.link_rate)
        if experts:  # gathered by the layer itself, so nothing is counted on to hide them
            held = experts / layout.size("expert")
            gather = network.gather(held, *EXPERT_SHARD_AXES, count=matrices / 2)
            exposed += (gathers + trained) * layout.microbatches * gather
        # Gradients that were summed over microbatches, and updated shards, travel in float32.
        exchanges = 4 if layout.microbatches > 1 else 3 if layout.shard_optimizer else 2
        exposed += exchanges * network.gather(trained * weights / layout.weight_shards, "replica")

        tokens = layout.batch * job.tokens_per_sequence / layout.data_parallel
        column = self._item * tokens / layout.size("context") * job.model.layers / stages
        # Around attention and the MLP, forwards and backwards, and for what is computed again.
        count = 8 + sum(name not in kept for name in ("qkv", "out", "up"))
        exposed += count * network.gather(column * job.model.width, "tensor")
        traded = column * (widths["qkv"] + widths["attended"]) / layout.size("tensor")
        exposed += (2 if layout.remat == "none" else 3) * network.all_to_all(traded, "context")
        # There and back in both passes, and there once more.
        sent = ROUND_CAPACITY * column * memory.routed_width(job) / 2
        exposed += 5 * network.all_to_all(sent, "expert")
        return exposed / self.constants.link_rate

    def _offloading(self, layout: Layout, kept: tuple[str, ...], busy: float) -> float:
        speed = self.accelerator.speeds.host * 1e9 / self.accelerator.devices_per_chip
        one_way = layout.microbatches * memory.offloaded_bytes(self.job, layout, kept) / speed
        # Activations leave during the forward pass, and return during the backward pass.
        exposed = max(0, one_way - busy / 4) + max(0, one_way - 3 * busy / 4)
        if self.job.optimizer.offload:
            exposed += 2 * memory.optimizer_bytes(self.job, layout) / speed
        return exposed


class _Attention(NamedTuple):
    layers: int
    queries: int
    keys: int
    causal: bool = False
    window: int | None = None

    def scores(self, tile: int = 0) -> float:
        """For one head. Only whole tiles are skipped, so each edge of the mask adds half of one."""
        if not self.causal:
            return self.queries * self.keys
        edges = self.queries + max(0, self.queries - (self.window or self.queries))
        whole = self.queries * (self.keys + tile) / 2
        return min(whole, causal_scores(self.queries, self.window) + edges * tile / 2)


def _attentions(job: Job) -> Iterator[_Attention]:
    model, length, inputs = job.model, job.sequence_length, job.encoder_length
    for window, layers in collections.Counter(model.windows).items():
        yield _Attention(layers, length, length, model.spec.kind != "encoder", window)
    if inputs:
        yield _Attention(model.layers, inputs, inputs)
        yield _Attention(model.n_decoder_layers, length, inputs)
