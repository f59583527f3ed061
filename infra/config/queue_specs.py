"""What Pulumi and `meshpod submit` tell the controller and the hosts about a queue's jobs."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from infra.config import pins, specs
from infra.config.job_settings import as_flags
from infra.config.jobs import StackJob, writer_of
from infra.config.target import StackTarget, choices
from infra.runtime import protocol
from infra.runtime.jobqueue import QueuedJob, QueueSpec, Runtime, queue_of_one
from trainer.config import jobfile
from trainer.config.data import HUB_PREFIX


def queue(target: StackTarget, jobs: Sequence[QueuedJob], images: Mapping[str, str]) -> QueueSpec:
    """`images` are the stack's, by their pins."""
    settings = target.settings
    runtimes = {
        pod.choice: Runtime(
            image=images[pins_of(pod)],
            devices=pod.accelerator.devices,
            dollars_per_hour=pod.dollars_per_hour,
            gpus=pod.accelerator.platform == "gpu",
            pins=pins_of(pod),
        )
        for pod in choices(target)
    }
    return QueueSpec(
        pod=target.names.pod,
        project=target.project,
        bucket=target.bucket,
        runtimes=runtimes,
        jobs=list(jobs),
        hold_minutes=settings.hold_minutes,
        budget_dollars=settings.budget_dollars,
        notify=settings.notify,
        secrets=settings.secret_names(jobs),
        control_vm_has_grants=settings.jobs is not None,
    )


def pins_of(pod: StackTarget) -> str:
    return pins.pins_for(pod.accelerator, pod.settings.build.platform)


def queued_jobs(
    jobs: Sequence[StackJob], archives: Mapping[Any, str], earlier: Sequence[QueuedJob] = ()
) -> list[QueuedJob]:
    """`jobs` have been staged, and `archives` names each folder of code. They get no images yet."""
    by_output = {job.run: job for job in earlier}
    hashes: dict[str, str] = {}  # of a job, or of all the jobs of a sweep

    def note(job: QueuedJob) -> QueuedJob:
        by_output[job.run] = job
        for name in {job.name, job.sweep or job.name}:
            hashes[name] = protocol.digest(hashes.get(name), job.job_hash)
        return job

    for each in earlier:
        note(each)
    found = []
    for job in jobs:
        with job.checking():
            queued = _training(job) if job.train else _other(job, [hashes[a] for a in job.after])
        own: dict[str, Any] = {
            "code": archives.get(job.code),
            "image": job.settings.image,
            "requirements": _requirements(job),
        }
        writer = writer_of(getattr(job.section, "model", None) or "", by_output)
        if isinstance(writer, QueuedJob) and _has_own_class(writer) and not any(own.values()):
            own = {key: getattr(writer, key) for key in own}  # without which the run does not open
        place: dict[str, Any] = {"after": list(job.after), "swept": list(job.swept)}
        found.append(
            note(dataclasses.replace(queued, name=job.name, sweep=job.sweep, **place, **own))
        )
    return found


def _training(job: StackJob) -> QueuedJob:
    """Its hash is the one that it would have as a stack's `job`, so it can move into a queue."""
    return queue_of_one(specs.job(job.as_stack, image="")).jobs[0]


def _other(job: StackJob, earlier_hashes: list[str]) -> QueuedJob:
    """It runs again when a job that it comes after does."""
    settings, arguments = job.target.settings, _arguments(job)
    variables = job.settings.environment if job.kind == "command" else {}
    job_hash = protocol.hash_with_output(job.run, arguments, variables, earlier_hashes)
    environment = settings.environment | {protocol.JOB_HASH_VARIABLE: job_hash}
    limits = settings.max_hours, settings.max_dollars, settings.stall_minutes
    return QueuedJob(job.name, arguments, None, job.run, environment, settings.secrets, *limits)


def _arguments(job: StackJob) -> list[str]:
    if job.kind == "command":
        return ["command", *job.section]
    options = job.section.model_dump(exclude_defaults=True) | {"output": job.run}
    if job.kind == "export" and not job.run.startswith(HUB_PREFIX):
        options["overwrite"] = True  # for a second attempt; the preflight guards what was there
    words = list(options.pop("input")) if job.kind == "prepare" else [options.pop("model")]
    words += [
        job.target.in_text(f"{key}={value}") for key, value in options.pop("overrides", {}).items()
    ]
    if job.kind == "eval":  # whose switches have no --no- form
        options = {key: value for key, value in options.items() if value is not False}
    return [job.kind, *words, *as_flags(options)]


def _requirements(job: StackJob) -> list[str]:
    """The image lacks the library that reads a data set on the Hub."""
    given = list(job.settings.requirements)
    reads_hub = job.kind == "prepare" and any(n.startswith(HUB_PREFIX) for n in job.section.input)
    return given + ["datasets"] * (reads_hub and not any(r.startswith("datasets") for r in given))


def _has_own_class(job: QueuedJob) -> bool:
    keys = dict(jobfile.flatten(job.config or {}))
    return any(":" in keys.get(key, "") for key in ("model.family", "objective"))
