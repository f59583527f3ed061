"""Turns what happens in the loop into events for the trackers, and measures the speed."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import jax

from trainer.tracking.group import TrackerGroup
from trainer.training.step import Metrics, Program


class Reporter:
    """Every process has one, but only the leader's has any trackers."""

    def __init__(self, trackers: TrackerGroup, program: Program, start: int, began: float) -> None:
        job, layout, accelerator = program.job, program.layout, program.accelerator
        self._log_every, self._steps = job.log_every, job.total_steps(layout.batch)
        self._tokens = layout.batch * job.tokens_per_sequence
        self._ideal_seconds = accelerator.flops and (
            layout.batch * job.flops_per_sequence / (accelerator.flops * accelerator.devices)
        )
        self.trackers = trackers
        trackers.log(
            "start",
            start,
            startup_seconds=time.time() - began,
            accelerator=accelerator.name,
            slices=accelerator.slices,
            layout=layout.describe(),
            job=job.to_dict(),
        )
        self._first = self._last_logged = (start, time.perf_counter())
        self._paused, self._validation_batches = 0.0, 0

    def step(self, step: int, metrics: Metrics) -> None:
        if step % self._log_every and step != self._steps:
            self.trackers.update(step=step)
            return
        now = time.perf_counter()
        seconds = (now - self._last_logged[1] - self._paused) / (step - self._last_logged[0])
        self._last_logged, self._paused = (step, now), 0.0
        values: dict[str, Any] = {
            name: float(value)
            for name, value in jax.device_get(metrics).items()
            if name not in ("healthy", "stop_flag")
        }
        memory = jax.local_devices()[0].memory_stats() or {}
        values["peak_bytes"] = memory.get("peak_bytes_in_use")
        values["step_seconds"] = seconds
        values["tokens_per_second"] = self._tokens / seconds
        values["mfu"] = self._ideal_seconds and self._ideal_seconds / seconds
        left = (now - self._first[1]) / (step - self._first[0]) * (self._steps - step)
        latest = {name: values[name] for name in ("loss", "tokens_per_second", "mfu")}
        self.trackers.update(step=step, seconds_left=left, **latest)
        self.trackers.log("step", step, **values)

    def validation_batch(self) -> None:
        """The step does not change during an evaluation, so a supervisor watches this count."""
        self._validation_batches += 1
        self.trackers.update(validation_batches=self._validation_batches)

    @contextlib.contextmanager
    def pause(self, step: int, reason: str) -> Iterator[None]:
        """Time in which the devices do not train. It is recorded, and left out of the speed."""
        start, before = time.perf_counter(), self._paused
        yield
        seconds = time.perf_counter() - start - (self._paused - before)  # minus nested pauses
        self._paused += seconds
        self.trackers.log("pause", step, reason=reason, seconds=seconds)
