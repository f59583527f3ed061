"""The settings that identify a run. A job that differs in any of them may not resume it."""

from collections.abc import Sequence
from typing import Any

from trainer import runs
from trainer.config.dpo import DpoConfig
from trainer.config.job import Job
from trainer.config.model import DROPOUTS
from trainer.config.trainable import adapted_layers
from trainer.distributed import lease
from trainer.errors import UserError
from trainer.io import storage
from trainer.objectives import create_objective

_TEMPLATE = "the chat template"
_HASHED = "tokenizer", "data", _TEMPLATE


def existing_description(run: runs.Run) -> dict[str, Any] | None:
    """The folder's run.json, if the run has made progress. A folder of other files is refused."""
    run.require_usable_path()
    description = run.description()
    if description is None:
        # A leading dot also covers the remains of a run.json whose writer was killed.
        names = [n for n in storage.children(run.folder) if n not in lease.FILES and n[0] != "."]
        if names:
            raise UserError(
                f"{run.folder} holds files ({', '.join(names[:3])}) but no run. "
                "Choose a new or empty folder as output."
            )
        return None
    has_trained = run.status().get("step") or run.begun_checkpoints()
    return description if has_trained else None


def of_job(job: Job, batch: int, tokenizer: str, step: int = 0) -> dict[str, Any]:
    """`step` is that of the run's checkpoint. Phases that begin after it are free to change."""
    phases = [phase for phase in job.data.phases or () if phase.step < step]
    model = {key: value for key, value in job.model.filled_in().items() if key not in DROPOUTS}
    return {
        **{f"model.{key}": value for key, value in model.items()},
        **job.model_dump(include={"objective", "sequence_length", "input_length", "seed"}),
        "objective_options": create_objective(job).options,
        "dpo.beta": (job.dpo or DpoConfig()).beta,
        "freeze": sorted(set(job.freeze or ())),
        "frozen_dtype": job.frozen_type,
        "lora.rank": job.lora and job.lora.rank,
        "lora.alpha": job.lora and job.lora.effective_alpha,
        "lora.targets": job.lora and sorted(adapted_layers(job) or job.lora.targets or ()),
        "batch": batch,
        "data.mask_documents": bool(job.data.mask_documents),
        "data.weights": weights if len(weights := _trimmed(job.data.weights or ())) > 1 else None,
        f"data.phases before step {step}": [
            {"step": phase.step, "weights": _trimmed(phase.weights)} for phase in phases
        ],
        "optimizer.name": job.optimizer.name,
        "tokenizer": tokenizer,
    }


def of_data(identity: dict[str, Any] | None, step: int) -> dict[str, Any]:
    """The part of `feed.Data.identity` that decides the first `step` batches, less the weights."""
    kept = {key: value for key, value in (identity or {}).items() if key != "weights"}
    template = {_TEMPLATE: kept.pop("chat_template", None)}
    phases = [phase for phase in kept.get("phases", ()) if phase["step"] < step]
    return template | {"data": kept | {"phases": phases}}


def _trimmed(weights: Sequence[float]) -> list[float]:
    """Corpora of weight 0 at the end of the list change no batch."""
    return list(weights[: max((n for n, weight in enumerate(weights, 1) if weight), default=0)])


def require_same(
    folder: str, stored: dict[str, Any], wanted: dict[str, Any], is_branch: bool = False
) -> None:
    changes = "; ".join(
        f"{key} is not the same" if key in _HASHED else f"{key} was {old}, not {new}"
        for key, new in wanted.items()
        if (old := stored.get(key)) != new
    )
    if changes and is_branch:
        raise UserError(
            f"The job cannot branch from {folder}, which is a different run: {changes}. Restore "
            "those settings, or start from the weights alone, with init_from in place of "
            "branch_from."
        )
    if changes:
        raise UserError(
            f"{folder} holds a different run: {changes}. To continue it, restore "
            "those settings. To start a new run, choose another output; with "
            f"init_from={folder} it begins from this one's weights."
        )
