"""Compiling a job's programs, through a cache that outlives the process."""

import concurrent.futures
import os
from pathlib import Path
from typing import Any

import jax

from trainer.config import Job
from trainer.training.checkpoints import digest_arrays
from trainer.training.loop import Compiled
from trainer.training.state import State
from trainer.training.step import Program


def use_cache(job: Job) -> None:
    """Once the processes have joined, and before anything is compiled."""
    if jax.default_backend() == "cpu" and jax.process_count() > 1:
        # Only the first would find its programs, and in JAX 0.12 the collectives of a cached
        # program and of a fresh one wait for each other for ever.
        jax.config.update("jax_enable_compilation_cache", False)
        return
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    given = job.compilation_cache or jax.config.values["jax_compilation_cache_dir"]
    folder = given or home / "meshpod/jax"
    jax.config.update("jax_compilation_cache_dir", os.fspath(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


def compile_all(program: Program, validates: bool) -> Compiled:
    """Before the first step, so that a host that compiles slowly holds up no collective."""

    def digest(state: State) -> Any:
        on_devices = jax.device_put(state, program.states.shardings(offloaded=False))
        return digest_arrays([on_devices["weights"], on_devices["optimizer"]])

    with concurrent.futures.ThreadPoolExecutor() as pool:
        train_step = pool.submit(program.compile, program.lower_train_step())
        eval_step = pool.submit(program.compile, program.lower_eval_step()) if validates else None
        digesting = jax.jit(digest, out_shardings=program.rules.sharding())
        digested = digesting.lower(program.states.abstract()).compile()
        return Compiled(train_step.result(), eval_step.result() if eval_step else None, digested)
