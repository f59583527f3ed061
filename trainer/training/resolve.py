"""Fills in the parts of a job that follow from `init_from` and the tokenizer. It needs no JAX."""

import click

from trainer.config import jobfile, overrides
from trainer.config.data import is_hub_id
from trainer.config.job import Job, load_job
from trainer.config.model import DROPOUTS, ModelConfig
from trainer.config.schema import validate
from trainer.config.trainable import adapted_layers
from trainer.data.chat.loading import use_chat_template
from trainer.data.tokenizers import Tokenizer, load_tokenizer
from trainer.errors import UserError
from trainer.hf.source import Source, open_source
from trainer.io import files
from trainer.objectives import create_objective
from trainer.runs import Run

OVERRIDES_KEY = "model_overrides"  # in run.json; the first release had none


def resolve(job: Job, resuming: Run | None = None) -> tuple[Job, Tokenizer]:
    """A run that resumes uses its own record of what it began with, as that may be gone."""
    earlier = resuming and resuming.job()
    if not job.dropout_rng:  # the first release had only Threefry, and recorded nothing
        job = job.replace({"dropout_rng": earlier.dropout_rng or "threefry" if earlier else "hash"})
    if job.lora and not job.frozen_dtype:  # recorded, since a resume may change the precision
        job = job.replace({"frozen_dtype": (earlier or job).frozen_type})
    if job.init_from and resuming and earlier and earlier.init_from == job.init_from:
        job, warning = resumable(job, resuming)
        if warning:
            click.echo(f"Warning: {warning}", err=True)
        job = with_model(job, earlier.model).replace({"tokenizer": earlier.tokenizer})
    elif job.init_from:
        source = open_source(job.init_from)
        job = with_model(job, source.model).replace({"tokenizer": _tokenizer_of(source, job)})
    template = job.data.chat_template
    if resuming and earlier and earlier.tokenizer == job.tokenizer:
        tokenizer = load_tokenizer(str(resuming.tokenizer_folder))
        # The run has its own copy. A file that is still there is read, to notice an edit.
        if template and template == earlier.data.chat_template and not files.stat(template):
            template = None
    else:
        tokenizer = load_tokenizer(job.tokenizer)
    return completed(job, tokenizer), use_chat_template(tokenizer, template)


def resolve_architecture(job: Job) -> Job:
    """Enough to size the job. A model that a recipe describes needs no network."""
    if job.init_from:
        job = with_model(job, _from_recipes(job.init_from) or open_source(job.init_from).model)
    return completed(job, None if job.model.vocab_size else load_tokenizer(job.tokenizer))


def completed(job: Job, tokenizer: Tokenizer | None) -> Job:
    """The job with every size that was left open, once its parts are known to suit each other."""
    model = job.model
    options = create_objective(job).options  # which also refuses a model of the wrong kind
    if job.input_length and not job.encoder_length:
        raise UserError(
            f"input_length is the length of T5's encoder, and a {model.family} model has none. "
            "Set input_length=null; sequence_length then holds input and target together."
        )
    if tokenizer and (model.vocab_size or tokenizer.vocab_size) < tokenizer.min_vocab_size():
        fix = "the model's own tokenizer" if job.init_from else "a larger model.vocab_size"
        raise UserError(
            f"The tokenizer {job.tokenizer} has {tokenizer.vocab_size} ids, but "
            f"model.vocab_size={model.vocab_size}. Use {fix}."
        )
    sizes = {"model.vocab_size": model.vocab_size or (tokenizer and tokenizer.vocab_size)}
    if job.encoder_length:
        sizes["input_length"] = job.encoder_length
    else:
        sizes["model.max_positions"] = model.max_positions or job.sequence_length
    job = job.replace(sizes | {"objective_options": options or None})
    adapted_layers(job)  # which refuses a target that matches nothing
    return job


def stretched(model: ModelConfig, length: int) -> ModelConfig:
    """The model for sequences of `length`, where only its config stands in the way."""
    if model.max_positions and not model.position_limit:
        return model.model_copy(update={"max_positions": max(model.max_positions, length)})
    return model


def with_model(job: Job, model: ModelConfig) -> Job:
    """The job with the model that `init_from` brings, its overrides and its own dropout."""
    keys = overrides.applied(model, job.overrides, str(job.init_from))
    keys |= job.model.model_dump(include=set(DROPOUTS))
    model = validate(Job, {"steps": 1, "batch": 1, "sequence_length": 1, "model": keys}).model
    if "max_positions" not in job.overrides:
        model = stretched(model, job.sequence_length)
    return job.replace({"model": None} | {f"model.{k}": v for k, v in model.model_dump().items()})


def resumable(job: Job, run: Run) -> tuple[Job, str | None]:
    """The job for a run that has begun from the same `init_from`, and perhaps a warning.

    The first release passed over every override, and its runs go on as they began.
    """
    if OVERRIDES_KEY in (run.description() or {}):
        return job, None
    keys = ", ".join(f"model.{key}" for key in overrides.changes(run.job().model, job.overrides))
    warning = (
        f"{run.folder} began with the settings of {job.init_from} and keeps them, so setting "
        f"{keys} has no effect. Choose another output to start afresh."
    )
    return job.without_overrides(), warning if keys else None


def _tokenizer_of(source: Source, job: Job) -> str:
    own = source.tokenizer()
    if own is None:
        click.echo(
            f"{source.name} has no tokenizer, so tokenizer={job.tokenizer} is used.", err=True
        )
    elif job.tokenizer not in ("bytes", own) and not is_hub_id(job.tokenizer):
        click.echo(f"{source.name} brings its tokenizer, in place of {job.tokenizer}.", err=True)
    return own or job.tokenizer


def _from_recipes(name: str) -> ModelConfig | None:
    recipe = jobfile.recipe_for(name)
    return load_job(recipe).model if recipe and is_hub_id(name) else None
