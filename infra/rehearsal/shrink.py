"""A stack's job, made small enough for this machine while its mesh keeps its shape."""

import math
import os
import shutil
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from infra.config import sizing
from infra.config.stack import Stack, move_inputs, without_user_code
from infra.config.target import choices
from infra.rehearsal.shrink_assistant import as_assistant, needs_assistant, shrink_tasks
from trainer.config.data import (
    ALL_TOKENIZER_FILES,
    SYNTHETIC,
    TOKENIZER_FILES,
    is_hub_id,
    names_files,
)
from trainer.config.job import Job, load_job
from trainer.config.jobfile import parse_overrides, recipe_for
from trainer.io.files import prepared_files
from trainer.parallel.layout import AXES
from trainer.parallel.search import choose_layout
from trainer.runs import Run

# Sizes whose defaults follow from the layers, width and heads.
_FOLLOWING = (
    "decoder_layers",
    "kv_heads",
    "head_width",
    "mlp_width",
    "rotary_width",
    "max_positions",
    "attention_scalar",
)
_SMALLEST_WIDTH = 64
_SMALLEST_BATCH = 16
_FEWEST_EXPERTS = 4
_SEQUENCE_LENGTH = 32
_LORA_RANK = 8


@without_user_code
def shrink(stack: Stack, overrides: Sequence[str], folder: Path) -> tuple[Job, list[str]]:
    """The small job, with `overrides`, and notes on what was replaced. Data goes to `folder`."""
    is_assistant = needs_assistant(stack.job, stack.sample)
    return shrink_job(stack, overrides, folder, is_assistant=is_assistant)


def shrink_job(
    stack: Stack,
    overrides: Sequence[str],
    folder: Path,
    written: Collection[str] = (),
    is_assistant: bool = False,
) -> tuple[Job, list[str]]:
    """`written` are the inputs that earlier jobs of the rehearsal write.

    With `is_assistant`, the model gets a chat template, and positions enough for lm-eval's tasks.
    """
    inputs, notes = _inputs(stack.job, folder, written)
    tasks, left_out = shrink_tasks(stack.job.eval)
    small = stack.job.replace(_model_and_mesh(stack) | _schedule(stack)).replace(inputs)
    small = _in_family(small.replace({"eval": tasks}), overrides)
    if is_assistant:
        small, replaced = as_assistant(small, stack.job, folder)
        notes += replaced
    job = load_job(small.to_dict(), overrides)
    if job.init_from:  # it brings a model, which the small sizes must not override
        job = sizing.sized(load_job(small.to_dict() | {"model": {}}, overrides))
    if job.data.train != small.data.train:
        notes = []
    notes += left_out
    if stack.job.init_from and not job.init_from:
        notes.append(f"Random weights stand in for {stack.job.init_from}.")
    if stack.job.branch_from and not job.branch_from:
        notes.append(f"The run starts at step 0, and not from {stack.job.branch_from}.")
    if job.tokenizer != "bytes" and is_hub_id(job.tokenizer):
        job = job.replace({"tokenizer": _from_cache(job.tokenizer, folder / "tokenizer")})
    if job.data.chat_template and is_hub_id(job.data.chat_template):
        cached = _from_cache(job.data.chat_template, folder / "template")
        job = job.replace({"data.chat_template": cached})
    job, _ = move_inputs(job, None, lambda path: path if "://" in path else os.path.abspath(path))
    layout, model = choose_layout(job, stack.accelerator), job.model
    size = f"The model has {model.layers} layers of width {model.width}: {layout.describe()}."
    return job, [size, *notes]


def _in_family(job: Job, overrides: Sequence[str]) -> Job:
    """A job spells out its family's defaults, which mean nothing to one that an override names."""
    given = parse_overrides(overrides)
    if given.get("model.family") in (None, job.model.family):
        return job
    sizes = job.model.model_dump(include={"layers", "width", "heads", "vocab_size"})
    model = {key: value for key, value in given.items() if key.startswith("model.")}
    return load_job(job.to_dict() | {"model": sizes}, model)


def _from_cache(tokenizer: str, folder: Path) -> str:
    """Preparing the data has left its tokenizer on this disk, so the Hub need not be asked."""
    from huggingface_hub import try_to_load_from_cache

    names = (*ALL_TOKENIZER_FILES, "config.json")
    paths = {name: try_to_load_from_cache(tokenizer, name) for name in names}
    cached = {name: path for name, path in paths.items() if isinstance(path, str)}
    if not cached.keys() & TOKENIZER_FILES:
        return tokenizer
    folder = folder / tokenizer.replace("/", "--")  # the jobs of a queue may name several
    folder.mkdir(parents=True, exist_ok=True)
    for name, path in cached.items():
        shutil.copyfile(path, folder / name)
    return str(folder)


def _is_large(stack: Stack) -> bool:
    """A collective between CPU devices takes time that grows with the square of their number."""
    return stack.accelerator.devices > 16


def _stand_in(stack: Stack) -> dict[str, Any]:
    """Where the real model's size is not in the job, changes that let the job be laid out."""
    job, devices = stack.job, stack.accelerator.devices
    recipe = job.init_from and recipe_for(job.init_from)
    if not stack.sample and (not job.init_from or (recipe and load_job(recipe).model == job.model)):
        return {}
    changes: dict[str, Any] = {"batch_per_device": 1, "microbatch": None}
    changes["lora.targets"] = None  # they may name another family's layers
    has_experts = (job.mesh.expert or 1) != 1 or job.mesh.dcn.expert > 1
    if has_experts and not job.model.experts:
        changes |= {"model": None, "model.family": "mixtral"}
    if has_experts:
        changes |= {"model.experts": devices, "model.experts_per_token": 1}
    if any(getattr(job.mesh, axis) for axis in AXES):  # sizes that any mesh divides
        changes |= dict.fromkeys(f"model.{key}" for key in _FOLLOWING)
        changes |= {"model.heads": devices, "model.width": 2 * devices}
        changes["model.layers"] = devices * job.mesh.rounds
    return changes


def _model_and_mesh(stack: Stack) -> dict[str, Any]:
    stand_in = _stand_in(stack)
    job = stack.job.replace(stand_in)
    layout = choose_layout(job, stack.accelerator)
    heads = math.lcm(layout.size("context", "tensor"), 4)
    shards = layout.weight_shards * (layout.size("replica") if layout.shard_optimizer else 1)
    unit, length = math.lcm(shards, 2 * heads), math.lcm(_SEQUENCE_LENGTH, layout.size("context"))
    rows = layout.data_parallel * layout.size("stage")
    changes: dict[str, Any] = {
        **{key: value for key, value in stand_in.items() if key.startswith("model")},
        "init_from": None,
        "model.layers": max(1 if _is_large(stack) else 2, layout.size("stage") * layout.rounds),
        "model.width": math.ceil(_SMALLEST_WIDTH / unit) * unit,
        "model.heads": heads,
        **dict.fromkeys(f"model.{key}" for key in _FOLLOWING),
        "sequence_length": length,
        "input_length": job.input_length and length,
        "batch": math.ceil(_SMALLEST_BATCH / rows) * rows,
        "microbatch": None,
        "data.predictions": None,
        "optimizer.shard_over_replicas": layout.shard_optimizer,
        "optimizer.offload": False,
        "offload_activations": False,
    }
    if job.lora:
        rank = min(job.lora.rank, _LORA_RANK)
        changes |= {"lora.rank": rank, "lora.alpha": job.lora.alpha and rank * job.lora.scale}
        changes["lora.targets"] = job.lora.targets
    if job.model.sliding_window:
        changes["model.sliding_window"] = length // 2
        changes["model.layer_types"] = list(dict.fromkeys(job.model.layer_types or ())) or None
    if job.model.experts:
        # What the job sets must suit every fallback, and so every size that its axis may take.
        is_open = job.mesh.expert == -1 and bool(stack.settings.fallbacks)
        fewest = math.lcm(layout.size("expert"), _FEWEST_EXPERTS)
        changes["model.experts"] = job.model.experts if is_open else fewest
        changes["model.experts_per_token"] = min(job.model.experts_per_token or 1, 2)
    if len(sizes := {pod.accelerator.devices for pod in choices(stack)}) > 1:
        # The job's own mesh suits every fallback, and that of the stack's pod would not.
        return changes | {"batch": math.lcm(changes["batch"], *sizes)}
    for axis in AXES:
        total, between = layout.size(axis), layout.dcn[axis]
        changes |= {f"mesh.{axis}": total // between, f"mesh.dcn.{axis}": between}
    return changes


def _schedule(stack: Stack) -> dict[str, Any]:
    """Short, and steep enough for the loss to be seen falling."""
    steps = 4 if _is_large(stack) else 20
    phases = stack.job.data.phases or ()
    apart = max(steps // (len(phases) + 1), 1)
    return {
        "steps": steps,
        "branch_from": None,
        "data.phases": [{"step": n * apart, "weights": p.weights} for n, p in enumerate(phases, 1)],
        "precision": "float32",
        "log_every": 1,
        "checkpoint.every": steps // 2,
        "eval.batches": 1,
        "optimizer.learning_rate": 3e-3,
        "optimizer.schedule": "constant",
        "optimizer.warmup_steps": 2,
    }


def _inputs(job: Job, folder: Path, written: Collection[str]) -> tuple[dict[str, Any], list[str]]:
    """Local data is kept. A rehearsal reads no real bucket, and downloads no corpus."""
    paths = job.data.train + job.data.validation
    at_hand = [path in written or (names_files(path) and "://" not in path) for path in paths]
    local = job.data.train and all(at_hand)
    as_bytes = {"tokenizer": "bytes", "model.vocab_size": None}
    if local and "://" not in job.tokenizer:
        is_written = any(path in written for path in paths)
        if not (is_written or any(os.path.exists(prepared_files(path)[1]) for path in paths)):
            return ({} if job.objective == "masked_lm" else as_bytes), []
        if job.tokenizer != "bytes" or not job.init_from or job.init_from in written:
            return {"model.vocab_size": None} if is_written else {}, []
        if "://" not in job.init_from:  # the data's ids are those of its tokenizer
            is_run = not is_hub_id(job.init_from) and Run(job.init_from).description()
            own = Run(job.init_from).tokenizer_folder if is_run else job.init_from
            return {"tokenizer": str(own), "model.vocab_size": None}, []
    named = ", ".join(job.data.train) or "the job's data"
    if job.objective != "next_token":
        changes = {**as_bytes, "data": None, "data.train": SYNTHETIC}
        return changes, [f"Synthetic sequences stand in for {named}."]
    from pydoc_data.topics import topics

    text = folder / "python-reference.txt"
    text.write_text("\n\n".join(topics.values()), encoding="utf-8")
    changes = {**as_bytes, "data": None, "data.train": str(text), "data.split": "99,1"}
    return changes, [f"The text of Python's language reference stands in for {named}."]
