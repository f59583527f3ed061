"""A queue made ready for the cloud: its uploads, its archives of code and its images."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from infra.config import queue_specs
from infra.config.jobs import StackJob
from infra.config.target import StackTarget, choices
from infra.deploy import code
from infra.deploy.uploads import Uploader, refuse_hub_data, with_hub_copies
from infra.runtime.jobqueue import QueuedJob

# The image that adds these requirements to a target's own, by digest.
FindImage = Callable[[StackTarget, Sequence[str]], str]


@dataclasses.dataclass(frozen=True)
class StagedQueue:
    """Its jobs' paths are as the pod will see them."""

    target: StackTarget
    jobs: list[StackJob]
    queued: list[QueuedJob]  # the same jobs, as the controller gets them
    uploads: dict[str, Path]  # for the stack's bucket, by object name
    archives: dict[str, bytes]  # for the control bucket


def stage_queue(
    target: StackTarget, jobs: Sequence[StackJob], root: Path, earlier: Sequence[QueuedJob] = ()
) -> StagedQueue:
    uploader, staged = Uploader(target), []
    folders: dict[Path, tuple[str, bytes]] = {}
    for job in jobs:
        with job.checking():
            if job.train:
                refuse_hub_data(job.train.data.train + job.train.data.validation)
            elif job.kind == "eval":
                refuse_hub_data(job.section.data)
            job = job.with_inputs(functools.partial(uploader.move, data=job.data_paths()))
            if hub_names(job):
                job = dataclasses.replace(job, target=with_hub_copies(job.target))
            if job.code and job.code not in folders:
                folders[job.code] = code.archive(job.code, root)
            if job.kind == "command" and not job.settings.image:
                code.require_script(job.section, folders[job.code][1] if job.code else None)
        staged.append(job)
    names = {folder: name for folder, (name, _) in folders.items()}
    queued = queue_specs.queued_jobs(staged, names, earlier)
    return StagedQueue(target, staged, queued, uploader.files, dict(folders.values()))


def hub_names(job: StackJob) -> list[str]:
    """The models and tokenizers on the Hub that a staged job names."""
    source = job.train or job.section
    named = [getattr(source, key, None) for key in ("init_from", "tokenizer", "model")]
    named.append(job.chat_template)
    return [n for n in named if isinstance(n, str) and n != "bytes" and "://" not in n]


def pods_by_pins(target: StackTarget) -> dict[str, StackTarget]:
    """One pod for each image that the stack needs, starting with its own."""
    found: dict[str, StackTarget] = {}
    for pod in choices(target):
        found.setdefault(queue_specs.pins_of(pod), pod)
    return found


def with_images(
    jobs: Sequence[QueuedJob], target: StackTarget, images: Mapping[str, str], find: FindImage
) -> list[QueuedJob]:
    """`images` are the stack's, by their pins. A job's own is built on each, or on its `image`."""

    @functools.cache
    def built(base: str, requirements: tuple[str, ...]) -> str:
        settings = target.settings.model_copy(update={"image": base})
        return find(dataclasses.replace(target, settings=settings), requirements)

    def own(job: QueuedJob) -> dict[str, str]:
        bases = {"": job.image} if job.image else images if job.requirements else {}
        return {pins: built(base, tuple(job.requirements)) for pins, base in bases.items()}

    return [dataclasses.replace(job, images=own(job)) for job in jobs]
