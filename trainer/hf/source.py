"""What a MODEL names: a checkpoint of a run, or a Hugging Face model. Nothing here needs JAX."""

import contextlib
import dataclasses
from typing import Any

import click

from trainer.config.data import TOKENIZER_FILES
from trainer.config.model import ModelConfig, family_named
from trainer.config.plugins import FAMILIES, OBJECTIVES
from trainer.config.schema import validate
from trainer.errors import UserError
from trainer.hf.folder import ADAPTER_CONFIG, ModelFolder, read_json
from trainer.hf.generation_settings import GenerationSettings
from trainer.runs import Run, named_checkpoint

FORMAT = 1  # of the `meshpod` key in an export's config.json
TASK_KEYS = ("objective", "sequence_length", "input_length")


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    name: str
    model: ModelConfig
    task: dict[str, Any]
    """The job keys that say what the model was trained to do."""
    run: Run
    step: int

    def __str__(self) -> str:
        return f"step {self.step} of {self.run.folder}"

    def tokenizer(self) -> str | None:
        return str(self.run.tokenizer_folder)

    def generation_settings(self) -> GenerationSettings:
        origin = self.run.job().init_from
        if (stored := GenerationSettings.of_run(self.run)) or not origin:
            return stored or GenerationSettings()
        # A run of format 1 kept none, but the model that it started from may still be there.
        with contextlib.suppress(UserError):
            if (published := _published(origin)).model.vocab_size == self.model.vocab_size:
                return published.generation_settings()
        click.echo(f"{self.name} has no record of the end tokens of {origin}.", err=True)
        return GenerationSettings()


@dataclasses.dataclass(frozen=True)
class Published:
    name: str
    model: ModelConfig
    task: dict[str, Any]
    folder: ModelFolder
    config: dict[str, Any]

    def __str__(self) -> str:
        return self.name

    def tokenizer(self) -> str | None:
        return self.name if self.folder.first(TOKENIZER_FILES) else None

    def generation_settings(self) -> GenerationSettings:
        return GenerationSettings.published(self.folder, self.config)


Source = Checkpoint | Published


def open_source(name: str, step: int | None = None) -> Source:
    """A run stands for its newest checkpoint, and RUN/checkpoints/N for that of step N."""
    run, (parent, named) = Run(name), named_checkpoint(name)
    if named is not None and not run.description():
        if step not in (None, named):
            raise UserError(f"{name} is step {named}, not {step}. Leave out --step.")
        run, step = parent, named
    if run.description():
        return _checkpoint(name, run, step)
    published = _published(name)
    if step is not None:
        raise UserError(f"{name} is not a run, so it has no step {step}. Leave out --step.")
    return published


def _checkpoint(name: str, run: Run, step: int | None) -> Checkpoint:
    job = run.job()
    task = job.model_dump(include={*TASK_KEYS, "objective_options"}, exclude_none=True)
    return Checkpoint(name, job.model, task, run, run.find_checkpoint(step))


def _published(name: str) -> Published:
    folder = ModelFolder(name)
    found = folder.first(["config.json"])
    if found is None and folder.first([ADAPTER_CONFIG]):
        raise UserError(
            f"{name} is a LoRA adapter without its model. Name the run that trained it, or an "
            "export that was made without --adapter."
        )
    if found is None:
        hub = ", and the Hugging Face Hub gave no such model (a private one needs HF_TOKEN)"
        raise UserError(
            f"There is no model at {name}: it is not a folder with a run.json or a config.json"
            f"{hub if folder.on_hub else ''}. Name a run, an export, or a Hugging Face model."
        )
    config = read_json(found[1])
    model, ours = published_model(name, config), config.get("meshpod", {})
    task = {key: ours[key] for key in TASK_KEYS if key in ours}
    if str(task.get("objective")) not in OBJECTIVES:  # a download must not name code to import
        task.pop("objective", None)
    return Published(name, model, task, folder, config)


def published_model(name: str, config: dict[str, Any]) -> ModelConfig:
    """The model that a config.json describes."""
    model_type = str(config.get("model_type"))
    adapters = {each: family_named(each).hf for each in FAMILIES}
    families = {t: each for each, hf in adapters.items() for t in (hf.model_type, *hf.also_reads)}
    if not (family := families.get(model_type)):
        raise UserError(
            f"{name} has model_type {model_type}, which meshpod does not implement. "
            f"Choose a model of one of these types: {', '.join(families)}."
        )
    try:
        model = validate(ModelConfig, {"family": family, **family_named(family).hf.read(config)})
    except UserError as error:
        raise UserError(f"Cannot use the config.json of {name}: {error.message}") from None
    if config.get("meshpod", {}).get("format", FORMAT) > FORMAT:
        raise UserError(f"{name} was exported by a newer meshpod. Upgrade to read it.")
    return model
