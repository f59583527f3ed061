"""A loaded model: its source, its job, and the weights and programs that it keeps on devices."""

import contextlib
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import jax

from trainer.config import jobfile
from trainer.config.job import Job
from trainer.config.schema import validate
from trainer.data.chat.loading import use_chat_template
from trainer.data.tokenizers import load_tokenizer
from trainer.distributed.cluster import Cluster
from trainer.distributed.placement import Placement
from trainer.distributed.watchdog import Watchdog
from trainer.errors import ExitProcess, UserError, suggestion
from trainer.hf.source import TASK_KEYS, Checkpoint, Source
from trainer.hf.weights import Reader, agreed_source, weight_reader
from trainer.io.console import preserving_logging
from trainer.models.architecture import Weights
from trainer.objectives import default_objective
from trainer.parallel.mesh import describe_devices
from trainer.parallel.search import choose_layout
from trainer.training import compilation
from trainer.training.resolve import completed, stretched
from trainer.training.step import Program

# The job keys, and sections, that apply to a trained model.
SETTINGS = [*TASK_KEYS, "objective_options", "tokenizer", "precision", "attention", "batch", "mesh"]
SETTINGS += ["data", "hang_seconds", "compilation_cache", "compiler_options", "dpo"]

T = TypeVar("T")

_LONGEST_DEFAULT = 2048
_T5_LENGTH = 512
_SECONDS_BETWEEN_LINES = 15


def open_session(
    name: str,
    step: int | None,
    changes: Mapping[str, Any],
    placement: Placement,
    exit_process: ExitProcess | None = None,
) -> "InferenceSession":
    for key in changes:
        if key.partition(".")[0] not in SETTINGS or key == "mesh.rounds":
            raise UserError(f"{key} cannot be set here. {suggestion(key, SETTINGS)}")
    given = validate(Job, jobfile.merge({"steps": 1, "batch": 1}, changes))
    cluster = Cluster(placement, given.hang_seconds)
    with Watchdog(cluster, given.hang_seconds, exit_process):
        source = agreed_source(name, step, cluster)
        session = InferenceSession(source, changes, cluster, jax.devices(), exit_process)
        cluster.gather("end")
    return session


class InferenceSession:
    def __init__(
        self,
        source: Source,
        changes: Mapping[str, Any],
        cluster: Cluster,
        devices: Sequence[Any],
        exit_process: ExitProcess | None = None,
    ) -> None:
        """`changes` are the job keys that the user set."""
        self.source, self.changes, self.cluster = source, changes, cluster
        self._cache: dict[Hashable, Any] = {}
        self._devices, self.accelerator = devices, describe_devices(devices)
        self._said = time.monotonic()
        values = jobfile.merge(self._defaults(), changes)
        if not values.get("tokenizer"):
            raise UserError(f"{source.name} has no tokenizer. Name one, as in tokenizer=FILE.")
        length = validate(Job, values).sequence_length
        model = stretched(source.model, length).model_dump(exclude={"dropout", "attention_dropout"})
        # Not the template that a run's job names: its tokenizer has the copy that it trained with.
        template = jobfile.merge({}, changes).get("data", {}).get("chat_template")
        self.tokenizer = use_chat_template(load_tokenizer(values["tokenizer"]), template)
        self.job = completed(validate(Job, values | {"model": model}), self.tokenizer)
        self.watchdog = Watchdog(cluster, self.job.hang_seconds, exit_process)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """The context of one operation, in which a failure on any process ends it on all."""
        self.watchdog = Watchdog(self.cluster, self.job.hang_seconds, self.watchdog.exit_process)
        try:
            with preserving_logging(), self.watchdog, compilation.use_cache(self.job, self.cluster):
                yield
                self.watchdog.expect("waiting for the other processes")
                self.cluster.gather("end")
        except BaseException:
            if self.cluster.count > 1:  # the processes may have cached different things
                self._cache.clear()
            raise

    def cached(self, key: Hashable, make: Callable[[], T]) -> T:
        """Weights and compiled programs are made once, and live as long as the session."""
        if key not in self._cache:
            self._cache[key] = make()
        return self._cache[key]

    def program(self, choices: Mapping[str, Any], fixed: Mapping[str, Any] = {}) -> Program:
        """The job on the devices, with `choices` for the keys that the user left open."""

        def make() -> Program:
            open_keys = {key: value for key, value in choices.items() if not self.sets(key)}
            job = self.job.replace(open_keys).replace(fixed)
            layout = choose_layout(job, self.accelerator)
            return Program(job, layout, self.accelerator, self._devices)

        return self.cached(("program", repr(choices), repr(fixed)), make)

    def weights(
        self, program: Program, abstract: Mapping[str, jax.ShapeDtypeStruct] | None = None
    ) -> Weights:
        """In the dtypes of `abstract`, or in float32."""
        wanted = abstract or program.architecture.abstract_weights(program.rules)
        key = "weights", program.rules.mesh, *(like.dtype for like in wanted.values())
        return self.cached(key, lambda: self.reader(program)(wanted))

    def as_trained(self) -> dict[str, Any]:
        """The keys with which a run's weights take no more memory than they did in training."""
        job = self.source.run.job() if isinstance(self.source, Checkpoint) else None
        if job and job.lora:
            keys = {"lora": job.lora.model_dump(), "optimizer.name": "adamw"}
            return keys | {"frozen_dtype": job.frozen_type}
        return {"frozen_dtype": job.frozen_dtype} if job and self.job.uses_reference else {}

    def weights_with_reference(self, program: Program) -> Weights:
        """What the objective's loss needs: the weights, and those of any reference model."""
        source, objective = self.source, program.job.objective
        has_reference = isinstance(source, Checkpoint) and source.run.job().uses_reference
        if program.job.uses_reference and not has_reference:
            raise UserError(
                f"objective={objective} needs a reference model, which {source.name} lacks. Name "
                "a run that trained with it, or set another objective."
            )
        return self.weights(program, program.states.abstract_weights())

    def sets(self, key: str) -> bool:
        return any(given.partition(".")[0] == key for given in self.changes)

    def reader(self, program: Program) -> Reader:
        self.watchdog.expect(f"reading {self.source.name}")
        self.say(f"Reading {self.source}: {program.architecture.parameters:,} parameters.")
        return weight_reader(self.source, program.architecture, self.cluster)

    def say(self, message: str) -> None:
        self._said = time.monotonic()
        self.cluster.say(message)

    def say_periodically(self, message: str) -> None:
        if time.monotonic() - self._said > _SECONDS_BETWEEN_LINES:
            self.say(message)

    def _defaults(self) -> dict[str, Any]:
        source, model = self.source, self.source.model
        values: dict[str, Any] = {
            "steps": 1,
            "batch": self.accelerator.devices,
            "objective": default_objective(model),
            "sequence_length": min(model.max_positions or _T5_LENGTH, _LONGEST_DEFAULT),
            "tokenizer": source.tokenizer(),
            # A layout is chosen as if for training, so ask for the training with least memory.
            "optimizer": {"name": "adafactor", "shard_over_replicas": False},
            "remat": "full",
            "offload_activations": False,
            **source.task,
        }
        if self.changes.get("objective", values["objective"]) != values["objective"]:
            values.pop("objective_options", None)
        if isinstance(source, Checkpoint):
            job = source.run.job()
            data = job.data.model_dump(mode="json", exclude={"max_validation_samples"})
            values |= {"data": data, "precision": job.compute_dtype}
            if job.dpo and self.changes.get("objective", job.objective) == job.objective:
                values["dpo"] = job.dpo.model_dump()
        if self.accelerator.platform == "cpu":  # where narrower types are only slower
            values["precision"] = "float32"
        return values
