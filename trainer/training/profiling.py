"""Traces chosen steps for XProf."""

import tempfile
from typing import Any

import jax
from etils import epath

from trainer import storage
from trainer.config import ProfileConfig


class Profiler:
    def __init__(self, config: ProfileConfig, folder: epath.Path) -> None:
        self._steps = range(config.start, config.start + config.steps) if config.start else range(0)
        self._folder = folder
        self._scratch: tempfile.TemporaryDirectory[str] | None = None

    def before_step(self, step: int, state: Any) -> None:
        if (step in self._steps) == bool(self._scratch):
            return
        jax.block_until_ready(state)  # so that the trace holds whole steps
        if self._scratch:
            self.close()
        else:
            self._scratch = tempfile.TemporaryDirectory()
            jax.profiler.start_trace(self._scratch.name)

    def close(self) -> None:
        if self._scratch:
            jax.profiler.stop_trace()
            with self._scratch as name:
                traced = epath.Path(name)
                for file in storage.sizes(traced):
                    storage.write(self._folder / file, (traced / file).read_bytes())
            self._scratch = None
