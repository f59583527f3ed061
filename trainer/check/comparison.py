"""Checks a job against one accelerator, or against several in turn."""

import concurrent.futures
import multiprocessing
from collections.abc import Sequence
from typing import Any

from trainer.check.target import find_target
from trainer.config.hardware import Accelerator
from trainer.config.job import Job
from trainer.errors import UserError
from trainer.parallel.search import choose_layout


def check_one(job: Job, accelerator: Accelerator, mfu: float | None) -> dict[str, Any]:
    """Call it at most once in a process, before anything else starts JAX."""
    layout = choose_layout(job, accelerator)
    target = find_target(accelerator)

    from trainer.check import fit

    return fit.check(job, layout, target, mfu)


def check_each(
    job: Job, accelerators: Sequence[Accelerator], mfu: float | None
) -> list[dict[str, Any]]:
    """An accelerator that the job cannot use gets an `error`, and does not stop the others."""
    results = []
    for accelerator in accelerators:
        # JAX fixes its devices when it starts, so each accelerator needs a process.
        spawn = multiprocessing.get_context("spawn")
        with concurrent.futures.ProcessPoolExecutor(1, spawn) as pool:
            try:
                results.append(pool.submit(check_one, job, accelerator, mfu).result())
            except UserError as error:
                failed = {"accelerator": accelerator.name, "fits": False, "error": error.message}
                results.append(failed)
    return results
