"""A stack with one job, resolved from its config with every check that needs no cloud."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from infra.config import sizing
from infra.config.job_settings import SampleSettings
from infra.config.settings import refuse_secrets
from infra.config.target import StackTarget, check_rental, choices, resolve_target
from trainer.config import plugins
from trainer.config.data import is_hub_id
from trainer.config.job import Job, load_job
from trainer.errors import UserError
from trainer.parallel.candidates import global_batch
from trainer.runs import Run
from trainer.training import length

DEFAULT_JOB = {
    "base": "gpt2-124m",
    "output": "runs/smoke",
    "steps": 200,
    "batch_per_device": 4,
    "tokenizer": "bytes",
    "data": {"train": "synthetic"},
}
NEEDS_CODE = (
    "a stack cannot run your own class without its code. Put the job in the stack's `jobs`, and "
    "name the folder that holds the module as its `code`."
)
# For each function that reads a job or a run, which would otherwise import the class it names.
without_user_code = plugins.built_in_only(NEEDS_CODE)


@dataclasses.dataclass(frozen=True)
class Stack(StackTarget):
    """A target and its job. Local paths are absolute, and `job.output` is within the bucket."""

    job: Job
    sample: SampleSettings | None

    @property
    def run(self) -> str:
        return f"gs://{self.bucket}/{self.job.output}"


@without_user_code
def resolve(name: str, config: Mapping[str, Any], root: Path, offline: bool = True) -> Stack:
    """`root` is where relative paths start. Unless `offline`, the preflight follows."""
    target = resolve_target(name, config)
    settings = target.settings
    if settings.pod:
        check_rental(target)
    given = settings.job or DEFAULT_JOB
    source = given.get("base", "job") if isinstance(given, Mapping) else given
    # It does not depend on the stack's name, so that a run can move between stacks.
    default = "runs/" + re.sub(r"\.(ya?ml|json)$", "", PurePosixPath(str(source)).name)
    with contextlib.chdir(root):
        job, sample = move_inputs(
            placed(target, load_job(given), default), settings.sample, absolute
        )
    if settings.pod and not sample:
        if not job.data.train:
            raise UserError("The job has no data. Set job.data.train, or pod: false until it has.")
        if sizing.is_known_offline(job):  # otherwise the preflight does it
            # Only the preflight sees whether a run resumes, which decides how overrides apply.
            require_fit(job if offline else job.without_overrides(), target)
    return Stack(**vars(target), job=job, sample=sample)


def placed(target: StackTarget, job: Job, default_output: str) -> Job:
    """The job with its output as a folder within the stack's bucket."""
    plugins.require_allowed("objective", job.objective)
    refuse_secrets({"job": job.to_dict()})
    folder = within_bucket(target, job.output or default_output)
    Run(f"gs://{target.bucket}/{folder}")  # which refuses a path that cannot hold checkpoints
    return job.replace({"output": folder})


def within_bucket(target: StackTarget, output: str) -> str:
    name = target.in_bucket(output).removeprefix(f"gs://{target.bucket}/")
    path = PurePosixPath(name)
    if "://" in name or path.is_absolute() or ".." in path.parts or not path.parts:
        raise UserError(
            f"output={output} is not a folder in the stack's bucket, and the pod can write "
            "nowhere else. Write it like runs/NAME; the bucket setting chooses another bucket."
        )
    return str(path)


def require_fit(job: Job, target: StackTarget, batch: int | None = None) -> None:
    """On each pod that the stack may get, with one global batch. `batch` is a begun run's."""
    if batch and job.batch_per_device:
        job = job.replace({"batch": batch})
    sizing.require_fit(job, target.accelerator)
    if job.steps:  # any other length depends on a batch or on data that only the preflight sees
        length.require_steps(job, 1, job.branch_step or 0)
    for number, pod in enumerate(choices(target)[1:], 1):
        same_batch = job.replace({"batch": global_batch(job, target.accelerator.devices)})
        try:
            sizing.require_fit(same_batch, pod.accelerator)
        except UserError as error:
            raise UserError(f"On fallback {number}, {pod.description}: {error.message}") from None


def move_inputs(
    job: Job, sample: SampleSettings | None, move: Callable[[str], str]
) -> tuple[Job, SampleSettings | None]:
    """Replace each path that the job reads by `move(path)`. Names on the Hub are left alone."""

    def moved(path: str | None) -> str | None:
        return move(path) if path and not is_hub_id(path) else path

    if sample:
        inputs = {"model": moved(sample.model), "input": sample.input and move(sample.input)}
        return job, sample.model_copy(update=inputs)
    template, tasks = moved(job.data.chat_template), job.eval.include_path
    changes = {
        "data": job.data.with_paths(move).model_copy(update={"chat_template": template}),
        "eval": job.eval.model_copy(update={"include_path": tasks and move(tasks)}),
        "tokenizer": job.tokenizer if job.tokenizer == "bytes" else moved(job.tokenizer),
        "init_from": moved(job.init_from),
        "branch_from": job.branch_from and move(job.branch_from),
    }
    return job.model_copy(update=changes), None


def absolute(path: str) -> str:
    return path if "://" in path else os.path.abspath(os.path.expanduser(path))
