"""An export's model card. It is for the public, so it names no path, bucket or data file."""

import importlib.metadata
import re

import yaml

from trainer.errors import UserError
from trainer.hf.folder import ModelFolder
from trainer.hf.source import Checkpoint, Source
from trainer.objectives import create_objective
from trainer.runs import metrics
from trainer.runs.metrics_table import MetricsTable

_TASKS = {"decoder": "text-generation", "encoder": "fill-mask"}


def model_card(
    title: str,
    source: Source,
    parameters: int,
    dtype: str,
    tokenizer_class: str = "AutoTokenizer",
    is_adapter: bool = False,
) -> str:
    model, config = source.model, source.model.adapter.write(source.model)
    (model_class,) = config["architectures"]
    origin, base = _origin(source), base_model(source)
    loading = [f"model = {model_class}.from_pretrained(name)"]
    if is_adapter:
        loading = [
            f'base = {model_class}.from_pretrained("{base or "THE MODEL THAT IT STARTED FROM"}")',
            "model = PeftModel.from_pretrained(base, name)",
        ]
    header = {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": _TASKS.get(model.spec.kind),
        "base_model": base,
        "tags": [config["model_type"], "meshpod"],
    }
    facts = {
        "Architecture": model_class,
        "Parameters": f"{parameters:,}, in {dtype}",
        "Layers": " + ".join(map(str, model.stacks.values())),
        "Width": model.width,
        "Started from": base or ("earlier weights" if origin else "random weights"),
        **(_training(source) if isinstance(source, Checkpoint) else {}),
    }
    lines = [
        "---",
        yaml.safe_dump({key: value for key, value in header.items() if value}).strip(),
        "---",
        f"\n# {re.sub(r'[^A-Za-z0-9._ -]', '', title) or 'Model'}\n",
        f"Exported with meshpod {importlib.metadata.version('meshpod')}.\n",
        "| | |\n|---|---|",
        *(f"| {name} | {value} |" for name, value in facts.items()),
        "\n## Use\n\n```python",
        *(["from peft import PeftModel"] if is_adapter else []),
        f"from transformers import {tokenizer_class}, {model_class}\n",
        'name = "."  # this folder, or its id on the Hugging Face Hub',
        f"tokenizer = {tokenizer_class}.from_pretrained(name)",
        *loading,
        "```\n",
        "`sha256sum -c SHA256SUMS` checks a download.\n",
    ]
    return "\n".join(lines)


def base_model(source: Source) -> str | None:
    """The Hub id of the model that the weights started from, if it has one."""
    origin = _origin(source)
    return origin if origin and _is_hub_id(origin) else None


def _origin(source: Source) -> str | None:
    return source.run.origin() if isinstance(source, Checkpoint) else source.name


def _is_hub_id(origin: str) -> bool:
    """A relative path looks like an id, so the Hub must know the name."""
    folder = ModelFolder(origin)
    try:
        return folder.on_hub and folder.first(["config.json"]) is not None
    except UserError:
        return False


def _training(source: Checkpoint) -> dict[str, str]:
    job = source.run.job()
    batch, length = (source.run.description() or {})["batch"], job.sequence_length
    facts = {
        "Objective": create_objective(job).description,
        "Training": f"{source.step:,} steps of {batch:,} sequences of {length:,} tokens",
        "Optimizer": f"{job.optimizer.name}, at a rate of {job.optimizer.learning_rate:g}",
    }
    if job.lora:
        facts["LoRA"] = f"rank {job.lora.rank}, alpha {job.lora.effective_alpha:g}"
    if job.epochs and (epoch := source.run.required_description().get("epoch")):
        facts["Epochs"] = f"{source.step * batch / epoch:,.2f}"
    with MetricsTable(metrics.stream(source.run)) as table:
        for kind, label in (("step", "Training loss"), ("validation", "Validation loss")):
            for step, loss in table.points(kind, "loss"):
                if step <= source.step:
                    facts[label] = f"{loss:.4f} at step {step:,}"
    return facts
