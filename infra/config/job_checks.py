"""The checks of a queue's jobs that need no cloud."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from infra.config import branches, own_code, sizing
from infra.config.jobs import Earlier, StackJob, about, expand, match_checkpoint, writer_of
from infra.config.stack import require_fit
from infra.config.target import StackTarget, check_rental
from meshpod_entry import shadowing
from trainer.config import jobfile
from trainer.config.data import HUB_PREFIX, is_hub_id
from trainer.config.job import load_job
from trainer.errors import UserError


def resolve_jobs(
    target: StackTarget,
    entries: Sequence[Mapping[str, Any]],
    root: Path,
    earlier: Sequence[Earlier] = (),
    offline: bool = True,
) -> list[StackJob]:
    """`root` is where relative paths start, and `earlier` are in the queue already."""
    jobs = expand(target, entries, root, earlier)
    by_output: dict[str, Earlier] = {job.run: job for job in earlier}
    fitting: set[str] = set()
    for job in jobs:
        with job.checking():
            if job.settings.max_dollars:
                check_rental(job.target)
            hides = job.code and job.kind != "command" and shadowing("trainer", folder=job.code)
            if hides:
                raise UserError(hides)
            if job.train:
                _check_training(job, fitting, offline)
            elif job.kind in ("eval", "export"):
                _check_options(job)
        model = job.train.init_from if job.train else getattr(job.section, "model", None)
        if model and (writer := writer_of(model, by_output)):
            with about(job.name):
                _check_model_to_come(job, model, writer)
        if job.train and (writer := writer_of(job.train.branch_from or "", by_output)):
            with job.checking():
                branches.require_same_run(job, writer)
        by_output[job.run] = job
    return jobs


def _check_training(job: StackJob, fitting: set[str], offline: bool) -> None:
    """`fitting` has the shapes that are known to fit."""
    train = job.as_stack.job
    if not train.data.train:
        raise UserError("It has no data. Set train.data.train.")
    if job.code and not job.settings.requirements:
        own_code.require_within(job.code, train)
    # The preflight does it for a model whose size has to be read.
    if sizing.is_known_offline(train) and (shape := sizing.shape(train, job.code)) not in fitting:
        require_fit(train if offline else train.without_overrides(), job.target)
        fitting.add(shape)


def _check_options(job: StackJob) -> None:
    """The `model.*` keys make sense only together with the model's own."""
    words = [f"{key}={value}" for key, value in job.section.overrides.items()]
    load_job({"steps": 1, "batch": 1}, [word for word in words if not word.startswith("model.")])
    if is_hub_id(job.section.model):
        require_adapter(job, job.section.model, {})
    if job.run.startswith(HUB_PREFIX):
        if not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", job.run.removeprefix(HUB_PREFIX)):
            raise UserError(f"{job.run} is not a repository on the Hub. Write hf:OWNER/NAME.")
        if not any("TOKEN" in variable for variable in job.target.settings.secrets):
            raise UserError("Writing to the Hub takes a token. Set `secrets: {HF_TOKEN: NAME}`.")


def _check_model_to_come(job: StackJob, model: str, writer: Earlier) -> None:
    """Against the settings of the job that will write it. A command may write anything."""
    found = match_checkpoint(model, writer)
    if writer.kind != "command" and not (found and writer.kind in ("train", "export")):
        raise UserError(f"{model} will not be a model: {writer.name} writes {writer.run}.")
    if writer.kind == "export":
        if (
            writer.section.adapter
            if isinstance(writer, StackJob)
            else "--adapter" in writer.arguments
        ):
            raise UserError(
                f"{model} will hold only an adapter, which is not a model. Name its run, or a "
                "merged export."
            )
        require_adapter(job, model, {})
    if not found or writer.kind != "train":
        return
    config = writer.config if not isinstance(writer, StackJob) else None
    if isinstance(writer, StackJob) and writer.train:
        with own_code.importing(writer.code):
            config = writer.train.to_dict()
            if job.kind == "export":
                _ = writer.train.model.adapter  # which refuses a family that cannot be exported
    keys = dict(jobfile.flatten(config or {}))
    step = int(found[1] or getattr(job.section, "step", None) or 0)
    if step > keys.get("steps", step):
        raise UserError(f"{writer.name} ends at step {keys['steps']:,}, before step {step:,}.")
    require_part(job, writer.name, keys)
    require_adapter(job, writer.name, keys)


def require_adapter(job: StackJob, model: str, keys: Mapping[str, Any]) -> None:
    """`keys` are the dotted keys of the run that an `export` job reads, if it reads a run."""
    if job.kind != "export" or not job.section.adapter:
        return
    if not keys.get("lora.rank"):
        raise UserError(
            f"{model} is not a run with lora.rank, so it has no adapter. Remove export.adapter."
        )
    if not (keys.get("init_from") or keys.get("branch_from")):
        raise UserError(
            f"{model} adapts random weights, which nobody else has. Set its init_from, or remove "
            "export.adapter."
        )


def require_part(job: StackJob, run: str, keys: Mapping[str, Any]) -> None:
    """`keys` are the dotted keys of the run that an `eval` job reads."""
    part = job.section.part if job.kind == "eval" else None
    shares = [*map(float, keys.get("data.split", "1").split(",")), 0, 0]
    held = {"validation": shares[1] or keys.get("data.validation"), "test": shares[2]}
    if part and not held[part]:
        raise UserError(f"{run} holds out no {part} data. Set its data.split, or use eval.data.")
