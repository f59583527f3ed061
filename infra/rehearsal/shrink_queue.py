"""A stack's queue, made small enough for this machine. Jobs still read what earlier ones write."""

import collections
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from infra.config.jobs import Earlier, StackJob, writer_of, writers_of
from infra.config.target import OWN_BUCKET
from infra.rehearsal.shrink import shrink_job
from infra.rehearsal.shrink_assistant import PLAIN_TEMPLATE, needs_assistant, shrink_tasks
from trainer.config.data import HUB_PREFIX, is_hub_id
from trainer.config.job import load_job

_MOST_OF_A_SWEEP = 4


def shrink_queue(
    jobs: Sequence[StackJob], overrides: Sequence[str], folder: Path, in_containers: bool
) -> tuple[list[dict[str, Any]], list[str]]:
    """The entries of the small queue, and notes on what was replaced or left out."""
    kept: dict[str, StackJob] = {}  # by output
    members: dict[str, list[str]] = collections.defaultdict(list)  # of a job or a sweep
    trained: dict[str, dict[str, Any]] = {}  # the small training jobs, by name
    entries, notes = [], []
    is_assistant = any(needs_assistant(job.train, job.section) for job in jobs)
    adapted = _with_exported_adapters(jobs)
    for job in jobs:
        written = [path for path in job.inputs() if writer_of(path, kept)]
        if job.sweep and len(members[job.sweep]) >= _MOST_OF_A_SWEEP:
            notes.append(f"Only the first {_MOST_OF_A_SWEEP} jobs of {job.sweep} run.")
            continue
        if lacking := _lacking(job, written):
            notes.append(f"{job.name} is left out, since a rehearsal does not have {lacking}.")
            continue
        with job.checking():
            tasks, left_out = shrink_tasks(job.section) if job.kind == "eval" else ({}, [])
        notes += left_out
        if tasks and not tasks["tasks"]:
            notes.append(f"{job.name} is left out, since it has no other task.")
            continue
        entry = job.settings.model_dump(
            mode="json",
            exclude={"sweep", "max_hours", "max_dollars", "stall_minutes"},
            exclude_defaults=True,
        )
        entry |= {"name": job.name, "after": [n for name in job.after for n in members[name]]}
        entry |= {"code": str(job.code)} if job.code else {}
        origin = writer_of(job.train.init_from or "", kept) if job.train else None
        parent = writer_of(job.train.branch_from or "", kept) if job.train else None
        if parent and parent.name in trained:
            entry["train"] = trained[job.name] = _branch(job, parent.run, trained[parent.name])
            notes.append(f"{job.name} goes on with the job of {parent.name}, from its last step.")
        elif job.train:
            if origin and _has_lost_its_tokenizer(origin, trained):  # so no prepared data suits it
                written = [path for path in written if path not in job.train.data.paths()]
            with job.checking():
                entry["train"], replaced = _training(job, overrides, folder, written, is_assistant)
                if (
                    job.train.init_from
                    and job.name in adapted
                    and "init_from" not in entry["train"]
                ):
                    entries.append(base := _base(job, entry["train"]))
                    entry["train"] = _from_run(entry["train"], f"{OWN_BUCKET}runs/{base['name']}")
                    replaced.append(f"The added job {base['name']} writes a base for the adapter.")
            trained[job.name] = entry["train"]
            notes += replaced
        elif job.kind != "command":
            entry[job.kind] |= _section(job) | tasks
        if not in_containers and (entry.pop("requirements", None), entry.pop("image", None)) != (
            None,
            None,
        ):
            notes.append("Without --containers, this Python stands in for a job's own image.")
        entries.append(entry)
        kept[job.run] = job
        for name in {job.name, job.sweep or job.name}:
            members[name].append(job.name)
    return entries, list(dict.fromkeys(notes))


def _lacking(job: StackJob, written: Sequence[str]) -> str | None:
    """A training job has stand-ins for what it reads, and a command is tried as it is."""
    if job.kind in ("train", "command"):
        return None
    remote = [path for path in job.inputs() if "://" in path and path not in written]
    remote += [
        name for name in getattr(job.section, "input", None) or () if name.startswith(HUB_PREFIX)
    ]
    model = getattr(job.section, "model", None)
    return next(iter(remote), model if model and is_hub_id(model) else None)


def _has_lost_its_tokenizer(job: Earlier, trained: Mapping[str, dict[str, Any]]) -> bool:
    real = job.train if isinstance(job, StackJob) else None
    had_one = real and (real.tokenizer != "bytes" or real.init_from)
    small = trained.get(job.name, {})
    inherits = real and real.init_from and small.get("init_from") == real.init_from
    return bool(had_one) and small.get("tokenizer") == "bytes" and not inherits


def _training(
    job: StackJob, overrides: Sequence[str], folder: Path, written: list[str], is_assistant: bool
) -> tuple[dict[str, Any], list[str]]:
    assert job.train
    own = [word for word in job.swept if word.startswith("optimizer.learning_rate=")]
    small, notes = shrink_job(job.as_stack, [*own, *overrides], folder, written, is_assistant)
    if not ((origin := job.train.init_from) and origin in written):
        return small.to_dict(), notes
    # The run that it starts from brings the model, the tokenizer and the chat template.
    if not job.train.data.chat_template:
        small = small.replace({"data.chat_template": None})
    notes = [note for note in notes[1:] if origin not in note and note != PLAIN_TEMPLATE]
    return _from_run(small.to_dict(), origin), notes


def _from_run(small: dict[str, Any], run: str) -> dict[str, Any]:
    return small | {"init_from": run, "model": None}


def _with_exported_adapters(jobs: Sequence[StackJob]) -> set[str]:
    """The names of the jobs whose adapters are exported, and of those that they branch from."""
    by_output, found = {job.run: job for job in jobs}, set()
    for job in reversed(jobs):
        read = job.section.model if getattr(job.section, "adapter", False) else None
        read = job.train.branch_from if job.train and job.name in found else read
        found |= {writer.name for writer in writers_of(read or "", by_output)}
    return found


def _base(job: StackJob, small: dict[str, Any]) -> dict[str, Any]:
    """An adapter can be exported only if its base model is stored somewhere."""
    dropped = dict.fromkeys(("output", "lora", "frozen_dtype", "eval", "tracking", "data.phases"))
    base = load_job(small).replace(dropped | {"steps": 2, "checkpoint": None})
    own = {"code": str(job.code)} if job.code else {}
    return {"name": f"{job.name[:58]}.base", "train": base.to_dict(), **own}


def _branch(job: StackJob, run: str, parent: dict[str, Any]) -> dict[str, Any]:
    """Only its parent's small job is sure to be the same run. It trains as long again."""
    longer = {key: 2 * parent[key] for key in ("steps", "samples", "epochs") if key in parent}
    return parent | longer | {"output": job.as_stack.job.output, "branch_from": run}


def _section(job: StackJob) -> dict[str, Any]:
    """Nothing is published."""
    if job.run.startswith(HUB_PREFIX):
        return {"output": f"exports/{job.name}", "public": False}
    return {"output": job.run, **({"max_tokens": 8} if job.kind == "sample" else {})}
