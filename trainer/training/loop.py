"""The one training loop: step, validate, save."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax

from trainer.distributed.cluster import Cluster
from trainer.distributed.signals import StopFlag, StopSignal
from trainer.distributed.watchdog import Watchdog
from trainer.models.architecture import Batch
from trainer.training.batches import batches
from trainer.training.checkpointer import Checkpointer
from trainer.training.feed import Data
from trainer.training.profiling import Profiler
from trainer.training.reporter import Reporter
from trainer.training.state import State
from trainer.training.step import Metrics, Program
from trainer.training.validation import TaskScorer, evaluate


class NotFinite(Exception):
    """Every process raises it at the same step."""

    def __init__(self, cause: str, fix: str = "Lower optimizer.learning_rate") -> None:
        super().__init__(cause)
        self.fix = fix


class _Interrupted(Exception):
    """Every process raises it after the same batch of a validation or of the tasks."""


@dataclasses.dataclass(frozen=True)
class Compiled:
    train_step: Callable[..., tuple[State, Metrics]]
    eval_step: Callable[..., Any] | None
    digest: Callable[[State], tuple[jax.Array, Any]]


@dataclasses.dataclass(frozen=True)
class Loop:
    program: Program
    compiled: Compiled
    data: Data
    cluster: Cluster
    watchdog: Watchdog
    stop_signal: StopSignal
    checkpointer: Checkpointer
    reporter: Reporter
    profiler: Profiler
    tasks: TaskScorer | None = None

    def run(self, state: State, start: int) -> int:
        """Train from step `start`. Returns the last step, which has a checkpoint."""
        try:
            step = self._train(state, start)
        except NotFinite:
            self.checkpointer.confirm(finite=False, trains=False)
            self.checkpointer.wait()
            raise
        self.watchdog.expect(f"saving step {step}")
        self.checkpointer.wait()
        return step

    def _train(self, state: State, start: int) -> int:
        job, size = self.program.job, self.program.layout.batch
        last = job.total_steps(size)
        feed = batches(self.data.train, range(start, last), size, self.program.batch_sharding)
        unread: Metrics | None = None
        if self.checkpointer.lacks_frozen():  # now, since a preemption would leave too little time
            self.watchdog.expect("saving the frozen weights")
            stored = self.program.states.to_stored(state)
            self.checkpointer.begin_frozen(stored, self.compiled.digest(stored)[1])
            del stored
        if self.checkpointer.newest < start:  # a new branch, whose parent may delete its checkpoint
            self._save(start, state)
        with contextlib.closing(feed), contextlib.closing(self.profiler):
            for step in range(start + 1, last + 1):
                self.watchdog.expect(f"step {step}")
                self.profiler.before_step(step, state)
                batch = next(feed)
                state, metrics = self.compiled.train_step(state, batch, self.stop_signal.current())
                # Metrics are read one step late, so that the devices never wait for the host.
                flag = self._read(step - 1, unread) if unread else StopFlag.NONE
                unread = metrics

                save = step == last or _due(step, job.checkpoint.every, job.checkpoint.keep_every)
                validate = bool(job.eval.every) and self.data.validation is not None
                validate &= step == last or _due(step, job.eval.every)
                score = bool(self.tasks) and (step == last or _due(step, job.eval.tasks_every))
                if save or flag or validate or score:
                    flag, unread = max(flag, self._read(step, metrics)), None
                    if step == last and not state["updates"]:
                        raise NotFinite(
                            f"None of the {last} steps changed the weights, because every "
                            "gradient overflowed float16.",
                            "Raise steps, so that the loss scale can settle",
                        )
                    if self._pause(step, state, batch, flag, save, validate, score):
                        break

        # No step follows the last save, so try one and drop its result. A run is finished only
        # if one succeeds, which in float16 may take a lower loss scale.
        while True:
            self.watchdog.expect(f"checking the weights of step {step}")
            state, metrics = self.compiled.train_step(state, batch, self.stop_signal.current())
            trains = _made_update(metrics, f"after step {step}")
            if trains or step < last:
                self.checkpointer.confirm(finite=True, trains=trains)
                return step

    def _read(self, step: int, metrics: Metrics) -> StopFlag:
        self.checkpointer.confirm(finite=True, trains=_made_update(metrics, f"at step {step}"))
        self.reporter.step(step, metrics)
        return StopFlag(int(metrics["stop_flag"]))

    def _pause(
        self,
        step: int,
        state: State,
        batch: Batch,
        flag: StopFlag,
        save: bool,
        validate: bool,
        score: bool,
    ) -> bool:
        """Validate, save and run the tasks, checking for a signal. Returns whether to stop."""

        @functools.cache
        def save_once() -> None:
            self._save(step, state)
            self.stop_signal.saved()

        @functools.cache
        def save_during_validation() -> None:
            """The next step is a long way off, so a forward pass checks the weights instead."""
            assert self.compiled.eval_step
            for sums in jax.device_get(self.compiled.eval_step(state["weights"], batch)).values():
                _require_finite(sums[0], f"The loss after step {step}")
            save_once()
            self.checkpointer.confirm(finite=True)

        def between_batches() -> None:
            nonlocal flag
            flag = max(flag, self.stop_signal.agreed())
            if flag == StopFlag.STOP:
                raise _Interrupted
            if flag == StopFlag.SAVE:
                save_during_validation()

        if validate and flag != StopFlag.STOP:
            self._validate(step, state, between_batches)
        if score and save and flag != StopFlag.STOP:  # first, since tasks can take long, or fail
            save_during_validation()
        if score:
            self._run_tasks(step, state, between_batches)
        if save or flag:
            save_once()
        if flag == StopFlag.STOP or self.stop_signal.agreed() == StopFlag.STOP:
            save_once()
            return True
        return False

    def _validate(self, step: int, state: State, between_batches: Callable[[], None]) -> None:
        assert self.compiled.eval_step and self.data.validation is not None

        def on_batch() -> None:
            self.watchdog.expect(f"the validation after step {step}")
            self.reporter.validation_batch()

        result = None
        with self.reporter.pause(step, "validation"), contextlib.suppress(_Interrupted):
            result = evaluate(
                self.program,
                self.compiled.eval_step,
                state["weights"],
                self.data.validation,
                max_batches=self.program.job.eval.batches,
                on_batch=on_batch,
                between_batches=between_batches,
            )
        if result:
            _require_finite(result["loss"], f"The validation loss after step {step}")
            self.reporter.trackers.log("validation", step, **result)
        else:
            self.cluster.say(f"step {step}: validation cut short; run `trainer eval` for one")

    def _run_tasks(self, step: int, state: State, between_batches: Callable[[], None]) -> None:
        assert self.tasks

        def progress(doing: str) -> None:
            between_batches()
            self.watchdog.expect(f"the tasks after step {step} ({doing})")
            self.reporter.validation_batch()

        scores = None
        with self.reporter.pause(step, "tasks"), contextlib.suppress(_Interrupted):
            scores = self.tasks.scores(state["weights"], progress)
        if scores:
            self.reporter.trackers.log("tasks", step, **scores)
        elif scores is None:
            self.cluster.say(f"step {step}: tasks cut short; run `trainer eval --tasks` for scores")

    def _save(self, step: int, state: State) -> None:
        self.watchdog.expect(f"saving step {step}")
        with self.reporter.pause(step, "checkpoint"):
            self.checkpointer.wait()
            stored = self.program.states.to_stored(state)
            finite, hashes = self.compiled.digest(stored)
            if not finite:
                raise NotFinite(f"The weights are not finite after step {step}.")
            self.checkpointer.begin(step, stored, hashes)


def _made_update(metrics: Metrics, when: str) -> bool:
    """False for a step that float16 skipped. Raises if training has diverged."""
    if not metrics["healthy"]:
        raise NotFinite(f"The loss or its gradient is not finite {when} (loss {metrics['loss']}).")
    return "loss_scale" not in metrics or math.isfinite(metrics["gradient_norm"])


def _require_finite(value: float, what: str) -> None:
    if not math.isfinite(value):
        raise NotFinite(f"{what} is not finite.")


def _due(step: int, *periods: int | None) -> bool:
    return any(period and step % period == 0 for period in periods)
