"""`trainer eval`, `trainer sample` and `trainer export`."""

import json
import os
from typing import Any

import click

from trainer import api
from trainer.api.model import EXPORT_DTYPES
from trainer.cli import options
from trainer.config.data import Reading
from trainer.errors import UserError
from trainer.inference.options import Sampling


def model_arguments(command: options.Command) -> options.Command:
    """These and the placement are the arguments of `api.load`, which a command takes as `model`."""
    step = click.option("--step", type=click.IntRange(1), help="A run's step. Default: the newest.")
    return click.argument("model")(options.overrides_argument(step(command)))


@click.command("eval")
@model_arguments
@click.option(
    "--data", metavar="PATH", multiple=True, help="Raw or prepared data; may be repeated."
)
@click.option(
    "--part",
    type=click.Choice(["validation", "test"]),
    help="Instead of --data, the part of its own data that a run held out.",
)
@click.option("--output", metavar="FILE", help="Also write the result there, as JSON.")
@options.json_option
@options.placement_options
def evaluate(
    data: tuple[str, ...], part: Any, output: str | None, as_json: bool, **model: Any
) -> None:
    """Measure MODEL's loss, perplexity and accuracy over every example.

    MODEL is a run, an export, or a Hugging Face folder or id.
    """
    if bool(data) == bool(part):
        raise UserError("Give either --data PATH or, for a run, --part validation or --part test.")

    from trainer.inference.evaluation import render
    from trainer.inference.transcript import require_writable
    from trainer.io import files

    loaded = api.load(**model, exit_process=os._exit)
    if output:
        with loaded.session.running():
            loaded.session.cluster.from_leader("output", lambda: require_writable(output, *data))
    result = loaded.evaluate(data, part=part)
    if loaded.session.cluster.is_leader:
        if output:
            files.write_bytes(output, f"{json.dumps(result)}\n".encode())
        click.echo(json.dumps(result) if as_json else render(result))


@click.command()
@model_arguments
@click.option("--prompt", metavar="TEXT", help="One input.")
@click.option("--input", "input_file", metavar="FILE", help="Inputs: text, TSV, CSV or JSON Lines.")
@click.option(
    "--output", metavar="FILE", help="A .jsonl file gets the inputs too. Default: stdout."
)
@options.section_options(Sampling)
@options.reading_options
@options.placement_options
def sample(
    prompt: str | None,
    input_file: str | None,
    output: str | None,
    sampling: Sampling,
    reading: Reading,
    **model: Any,
) -> None:
    """Generate text from MODEL for each input, one line per sample.

    MODEL is a run, an export, or a Hugging Face folder or id.
    """
    if (prompt is None) == (input_file is None):
        raise UserError("Give either --prompt TEXT or --input FILE.")

    from trainer.data.records import read_prompts
    from trainer.inference import sampling as sampler
    from trainer.inference import transcript

    prompts = read_prompts(input_file, reading) if input_file else [prompt or ""]
    session = api.load(**model, exit_process=os._exit).session
    with session.running():  # unlike `Model.generate`, this prints samples as they come
        if output and session.cluster.is_leader:
            transcript.require_writable(output, input_file)
        texts = sampler.sample(session, prompts, sampling)
        if session.cluster.is_leader:
            transcript.write(zip(prompts, texts, strict=True), output)
        else:
            list(texts)


@click.command()
@model_arguments
@click.option("--output", metavar="DIR", required=True, help="A folder, gs://... or hf:OWNER/NAME.")
@click.option(
    "--dtype", type=click.Choice(EXPORT_DTYPES), default="float32", help="The weights' dtype."
)
@click.option(
    "--file-mb",
    type=click.FloatRange(0, 50_000, min_open=True),
    default=2000,
    help="The largest weight file, unless one tensor is larger.",
)
@click.option("--overwrite", is_flag=True, help="Replace an existing model.")
@click.option("--public", is_flag=True, help="Make a new Hub repository public.")
@click.option("--adapter", is_flag=True, help="Write only a run's LoRA adapter, for peft.")
@options.placement_options
def export(
    output: str,
    dtype: str,
    file_mb: float,
    overwrite: bool,
    public: bool,
    adapter: bool,
    **model: Any,
) -> None:
    """Write MODEL, usually a run, as a self-contained Hugging Face model."""
    loaded = api.load(**model, exit_process=os._exit)
    name = loaded.export(
        output, dtype=dtype, file_mb=file_mb, overwrite=overwrite, public=public, adapter=adapter
    )
    if name:
        click.echo(name)


COMMANDS = (evaluate, sample, export)
