"""`trainer eval`, `trainer sample` and `trainer export`."""

import json
import os
from typing import Any

import click

from trainer import api
from trainer.api.model import EXPORT_DTYPES
from trainer.cli import options
from trainer.config.data import Reading
from trainer.config.evaluation import Tasks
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
@options.section_options(
    Tasks,
    tasks={"metavar": "A,B", "multiple": True, "help": "Score lm-eval's tasks or groups."},
    include_path={"metavar": "DIR"},
    limit={"metavar": "N"},
    num_fewshot={"metavar": "N"},
    chat={"is_flag": True},
    allow_code={"is_flag": True},
)
@click.option("--log-samples", is_flag=True, help="Add each prompt and answer to the tasks' JSON.")
@click.option("--output", metavar="FILE", help="Also write the result there, as JSON.")
@options.json_option
@options.placement_options
def evaluate(
    data: tuple[str, ...],
    part: Any,
    tasks: Tasks,
    log_samples: bool,
    output: str | None,
    as_json: bool,
    **model: Any,
) -> None:
    """Measure MODEL's loss, perplexity and accuracy over every example, or score it on tasks.

    MODEL is a run, an export, or a Hugging Face folder or id.
    """
    if bool(data) + bool(part) + bool(tasks.tasks) != 1:
        raise UserError(
            "Give either --data PATH, --tasks A,B or, for a run, --part validation or --part test."
        )
    given: dict[str, Any] = tasks.model_dump(exclude_none=True) | {"log_samples": log_samples}
    if not tasks.tasks and (unused := [key for key, value in given.items() if value is not False]):
        raise UserError(f"--{unused[0].replace('_', '-')} applies to --tasks. Remove it.")
    if log_samples and not (output or as_json):
        raise UserError("--log-samples adds to the JSON. Give --output FILE or --json too.")

    from trainer.inference import evaluation
    from trainer.inference.tasks import results
    from trainer.inference.transcript import require_writable
    from trainer.io import files

    loaded = api.load(**model, exit_process=os._exit)
    if output:
        with loaded.session.running():
            loaded.session.cluster.from_leader("output", lambda: require_writable(output, *data))
    result = loaded.evaluate_tasks(**given) if tasks.tasks else loaded.evaluate(data, part=part)
    render = results.render if tasks.tasks else evaluation.render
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
@click.option(
    "--chat/--no-chat",
    help="Answer each input through the chat template. A row may hold `messages`.",
)
@click.option("--system", metavar="TEXT", help="With --chat, for inputs with no system message.")
@options.section_options(Sampling)
@options.reading_options
@options.placement_options
def sample(
    prompt: str | None,
    input_file: str | None,
    output: str | None,
    chat: bool,
    system: str | None,
    sampling: Sampling,
    reading: Reading,
    **model: Any,
) -> None:
    """Generate text from MODEL for each input, one line per sample.

    MODEL is a run, an export, or a Hugging Face folder or id.
    """
    if (prompt is None) == (input_file is None):
        raise UserError("Give either --prompt TEXT or --input FILE.")
    if system is not None and not chat:
        raise UserError("--system is part of a conversation. Add --chat.")

    from trainer.data.chat.prompts import as_prompt, read_conversations
    from trainer.data.records import read_prompts
    from trainer.inference import sampling as sampler
    from trainer.inference import transcript
    from trainer.inference.chat import sample_replies

    prompts: list[Any] = [prompt]
    if input_file:
        prompts = (read_conversations if chat else read_prompts)(input_file, reading)
    conversations = [as_prompt(each, system) for each in prompts] if chat else []
    session = api.load(**model, exit_process=os._exit).session
    with session.running():  # unlike `Model.generate`, this prints samples as they come
        if output and session.cluster.is_leader:
            transcript.require_writable(output, input_file)
        if chat:
            texts = sample_replies(session, conversations, sampling)
        else:
            if session.job.objective == "chat":
                session.say("This model was trained on conversations. --chat applies its template.")
            texts = sampler.sample(session, prompts, sampling)
        if session.cluster.is_leader:
            given = (getattr(each, "messages", each) for each in prompts)
            transcript.write(zip(given, texts, strict=True), output)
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
