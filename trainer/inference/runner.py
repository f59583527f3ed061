"""Compiles forward passes of any shape for weights that are already laid out on the devices.

The weights may be a loaded model's or a training run's. They stay as they are, in their own
types and shards, and only the batch and the length differ from the program that they belong to.
"""

import dataclasses
import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import numpy as np

from trainer.data.tokenizers import Tokenizer
from trainer.distributed.watchdog import Watchdog
from trainer.errors import UserError
from trainer.inference.generation import in_compute_dtype
from trainer.inference.sampling import inference_program, spare_bytes
from trainer.inference.session import InferenceSession
from trainer.models.architecture import Weights
from trainer.models.context import Context
from trainer.training.step import Program

# Every process calls it before each short piece of work, which it names. It may raise to stop.
Progress = Callable[[str], None]

_NARROWEST = 32


@dataclasses.dataclass(frozen=True)
class Runner:
    program: Program
    abstract_weights: Mapping[str, jax.ShapeDtypeStruct]
    tokenizer: Tokenizer
    watchdog: Watchdog
    longest: int
    """The most tokens that the model is to read at once."""
    spare_bytes: float
    """What a KV cache may take of each device, and as much again for a copy of small weights."""
    keeps_batch: bool = False
    """Whether the user chose the program's batch."""
    compiled: dict[Hashable, jax.stages.Compiled] = dataclasses.field(default_factory=dict)

    @property
    def known_ids(self) -> int:
        size = self.tokenizer.vocab_size
        return min(size, self.program.job.model.vocab_size or size)

    def width(self, tokens: int) -> int:
        """Rounded up to one of few sizes: 32, 64, 128, 256, 384, 512, 768, 1024 and so on."""
        width = max(_NARROWEST, 1 << (tokens - 1).bit_length())
        if width >= 512 and tokens <= width * 3 // 4:
            width = width * 3 // 4
        return min(width, max(self.longest, self.program.job.encoder_length))

    def context(self, sequences: int, most_per_rank: int, width: int) -> Context:
        """For a batch that holds as many of `sequences` as it may, each of `width` tokens."""
        program, layout = self.program, self.program.layout
        if not self.keeps_batch:
            ranks, stages = layout.data_parallel, layout.size("stage")
            wanted = 1 << (math.ceil(sequences / ranks) - 1).bit_length()
            microbatch = max(min(wanted, most_per_rank) // stages, 1)
            batch = ranks * stages * microbatch
            layout = dataclasses.replace(layout, batch=batch, microbatch=microbatch)
        layout = dataclasses.replace(layout, offload_activations=False)
        table = program.rules.table | {"sequence": program.rules.table["length"]}
        rules = dataclasses.replace(program.rules, layout=layout, table=table)
        keys = {"sequence_length": width, "precision": program.job.compute_dtype}
        return Context.create(program.job.model_copy(update=keys), rules, program.accelerator)

    def compile(self, key: Hashable, lower: Callable[[], jax.stages.Lowered]) -> Any:
        if key not in self.compiled:
            self.watchdog.expect("compilation")
            with self.program.context.matmul_precision():
                self.compiled[key] = self.program.compile(lower())
            self.watchdog.cluster.gather("compiled")
        return self.compiled[key]


def abstract_ids(context: Context, *shape: int) -> jax.ShapeDtypeStruct:
    """An array with `shape` for each sequence of a batch."""
    rules = context.rules
    return jax.ShapeDtypeStruct(
        (rules.layout.batch, *shape), "int32", sharding=rules.sharding("batch")
    )


def on_devices(array: np.ndarray, context: Context) -> jax.Array:
    """A batch's array, of which every process has the whole."""
    sharding = context.rules.sharding("batch")
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)


def require_decoder(kind: str) -> None:
    if kind == "encoder":
        raise UserError(
            "BERT fills in masked tokens and cannot score a text or write one. Measure its loss "
            "instead, with `trainer eval --data`."
        )


def session_runner(session: InferenceSession) -> tuple[Runner, Callable[[], Weights], Progress]:
    """Also what reads the weights, and what reports progress. Call it within `running`."""
    job, program = session.job, inference_program(session)
    abstract = in_compute_dtype(program)
    stated = None if session.sets("sequence_length") else job.model.max_positions
    runner = Runner(
        program,
        abstract,
        session.tokenizer,
        session.watchdog,
        longest=stated or job.sequence_length,
        spare_bytes=spare_bytes(program),
        keeps_batch=session.sets("batch"),
        compiled=session.cached("runner's programs", dict),
    )

    def progress(doing: str) -> None:
        session.watchdog.expect(doing)
        session.say_periodically(doing)

    return runner, lambda: session.weights(program, abstract), progress
