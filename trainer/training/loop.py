"""The one training loop: step, validate, save."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax

from trainer.data.feed import Data
from trainer.parallel.cluster import Cluster
from trainer.parallel.watchdog import Watchdog
from trainer.training import checkpoints
from trainer.training.batches import batches
from trainer.training.checkpoint_store import CheckpointStore
from trainer.training.lease import Lease
from trainer.training.profiling import Profiler
from trainer.training.progress import say
from trainer.training.reporter import Reporter
from trainer.training.requests import Request, Requests
from trainer.training.state import State
from trainer.training.step import Metrics, Program
from trainer.training.validation import evaluate


class Diverged(Exception):
    """Every process raises it at the same step."""


class _Interrupted(Exception):
    """Every process raises it after the same batch of a validation."""


@dataclasses.dataclass(frozen=True)
class Compiled:
    train_step: Callable[..., tuple[State, Metrics]]
    eval_step: Callable[..., Any] | None
    digest: Callable[[State], tuple[jax.Array, jax.Array]]


@dataclasses.dataclass(frozen=True)
class Loop:
    program: Program
    compiled: Compiled
    data: Data
    cluster: Cluster
    watchdog: Watchdog
    store: CheckpointStore
    saver: checkpoints.Saver
    reporter: Reporter
    profiler: Profiler
    lease: Lease | None  # the leader's

    def run(self, state: State, start: int) -> int:
        """Train on from step `start`. Returns the step at which it saved and ended."""
        job, size = self.program.job, self.program.layout.batch
        last = job.total_steps(size)
        requests = Requests(self.program)
        feed = batches(self.data.train, range(start, last), size, self.program.batch_sharding)
        unread: Metrics | None = None
        with contextlib.closing(feed), contextlib.closing(self.profiler):
            for step in range(start + 1, last + 1):
                self.watchdog.expect(f"step {step}")
                self.profiler.before_step(step, state)
                state, metrics = self.compiled.train_step(state, next(feed), requests.current())
                # One step late, so that the devices always have the next step in hand.
                request = self._read(step - 1, unread) if unread else Request.NONE
                unread = metrics

                save = step == last or _due(step, job.checkpoint.every, job.checkpoint.keep_every)
                validate = job.eval.every and (step == last or _due(step, job.eval.every))
                if save or request or (validate and self.compiled.eval_step):
                    request, unread = max(request, self._read(step, metrics)), None
                    if self._pause(step, state, requests, request, save, bool(validate)):
                        break
        self.watchdog.expect(f"saving step {step}")
        self.saver.wait()
        return step

    def _read(self, step: int, metrics: Metrics) -> Request:
        if not metrics["healthy"]:
            raise Diverged(
                f"The loss or its gradient is not finite at step {step} (loss {metrics['loss']})."
            )
        self.reporter.step(step, metrics)
        return Request(int(metrics["request"]))

    def _pause(
        self,
        step: int,
        state: State,
        requests: Requests,
        request: Request,
        save: bool,
        validate: bool,
    ) -> bool:
        """Validates and saves. Either can be long, so requests count meanwhile. True to stop."""

        @functools.cache
        def save_once() -> None:
            self._save(step, state)
            requests.saved()

        def between_batches() -> None:
            nonlocal request
            request = max(request, requests.agreed())
            if request == Request.STOP:
                raise _Interrupted
            if request == Request.SAVE:
                save_once()

        if validate and request != Request.STOP:
            self._validate(step, state, between_batches)
        if save or request:
            save_once()
        if request == Request.STOP or requests.agreed() == Request.STOP:
            save_once()
            return True
        return False

    def _validate(self, step: int, state: State, between_batches: Callable[[], None]) -> None:
        if not self.compiled.eval_step or self.data.validation is None:
            return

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
                most_batches=self.program.job.eval.batches,
                on_batch=on_batch,
                between_batches=between_batches,
            )
        if result:
            self.reporter.validation(step, result)
        elif self.cluster.is_leader:
            say(f"step {step}: validation cut short; `trainer eval` runs one on a checkpoint")

    def _save(self, step: int, state: State) -> None:
        def commit() -> None:
            files = self.store.list_files(step)
            if self.lease:
                self.reporter.flush()  # so that a resumed run has no gap in its metrics
                self.lease.confirm()
                config, fingerprint = self.program.job.checkpoint, checkpoints.fingerprint(hashes)
                self.store.commit(step, config, fingerprint=fingerprint, files=files)
                self.reporter.checkpoint(step)

        self.watchdog.expect(f"saving step {step}")
        with self.reporter.pause(step, "checkpoint"):
            self.saver.wait()
            stored = self.program.states.to_stored(state)
            finite, hashes = self.compiled.digest(stored)
            if not finite:
                raise Diverged(f"The weights are not finite after step {step}.")
            self.cluster.from_leader("save", lambda: self.store.mark_disposable(step))
            self.saver.save(self.store.arrays_folder(step), stored, then=commit)


def _due(step: int, *periods: int | None) -> bool:
    return any(period and step % period == 0 for period in periods)
