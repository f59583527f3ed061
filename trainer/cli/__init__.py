"""The `trainer` command. Each subcommand imports what it needs, so that `--help` is quick.

Only this package exits the process. It passes `os._exit` to the library, because after a failure
an orderly exit would wait for threads and collectives that may never return.
"""

import os
import sys
import warnings

import click

from trainer import api
from trainer.cli import data as data_commands
from trainer.cli import inference as inference_commands
from trainer.cli import performance
from trainer.cli.chat import chat
from trainer.cli.options import json_option, overrides_argument, placement_options
from trainer.distributed.placement import Placement
from trainer.errors import Diverged, Exit, Stopped, UserError, suggestion


@click.group(context_settings={"show_default": True})
@click.version_option(package_name="meshpod")
def main() -> None:
    """Train language models with Flax, on one device or a pod."""
    warnings.filterwarnings("ignore", category=FutureWarning, module="google")


@main.command()
@click.argument("job")
@overrides_argument
@click.option(
    "--batch-devices",
    type=click.IntRange(1),
    envvar="TRAINER_BATCH_DEVICES",
    show_envvar=True,
    help="Give a new run the batch that batch_per_device makes on this many devices.",
)
@placement_options
@click.option(
    "--writer",
    envvar="TRAINER_WRITER",
    show_envvar=True,
    help="A supervisor's name. It takes over at once from a dead trainer of the same name.",
)
def run(job: str, overrides: tuple[str, ...], placement: Placement, writer: str | None) -> None:
    """Train JOB, a recipe or a YAML file. The same command again resumes."""
    try:
        api.train(job, overrides, placement=placement, writer=writer, exit_process=os._exit)
    except Stopped:
        sys.exit(Exit.STOPPED)
    except Diverged as error:
        import jax

        if jax.process_index() == 0:
            click.echo(f"Error: {error}", err=True)
        sys.exit(Exit.DIVERGED)


@main.command()
@placement_options
@click.option("--output", metavar="DIR", help="A folder or gs://... that each host must write to.")
@click.option(
    "--timeout",
    type=click.FloatRange(0, 86_400, min_open=True),
    default=240,
    help="Seconds after which a check counts as a hang.",
)
def selftest(placement: Placement, output: str | None, timeout: float) -> None:
    """Check the device count, a matmul, a collective and a write, on every host.

    Exits with 70 on a faulty host, and with 69 on one that waited for another in vain.
    """
    from trainer.io import storage

    if output:
        storage.path(output)  # a bad path is the user's mistake, not a host's fault

    from trainer.cli.host_checks import run_selftest

    run_selftest(placement, output, timeout)


@main.command()
@click.argument("name", required=False)
def recipes(name: str | None) -> None:
    """List the recipes, or print the one called NAME."""
    from trainer.config import jobfile

    texts = {key: file.read_text(encoding="utf-8") for key, file in jobfile.recipes().items()}
    if name is None:
        for key, text in texts.items():
            click.echo(f"{key:<{max(map(len, texts))}}  {text.splitlines()[0].lstrip('# ')}")
    elif name in texts:
        click.echo(texts[name], nl=False)
    else:
        raise UserError(f"There is no recipe {name}. {suggestion(name, texts)}")


@main.command()
@click.argument("paths", nargs=-1, required=True, metavar="PATH...")
@json_option
def inspect(paths: tuple[str, ...], as_json: bool) -> None:
    """Describe the run or the prepared data set at PATH, or compare several runs."""
    from trainer.report import comparison, inspection

    if len(paths) == 1:
        sys.stdout.writelines(inspection.inspect(paths[0], as_json))
    else:
        sys.stdout.writelines(comparison.compare(paths, as_json))
    click.echo()


@main.command()
@click.argument("runs", nargs=-1, required=True, metavar="RUN...")
@click.option("--output", metavar="FILE", help="Default: report.html in the first run's folder.")
@click.option(
    "--dollars-per-hour",
    type=click.FloatRange(0),
    help="What the hardware costs. Default: its on-demand list price.",
)
def report(runs: tuple[str, ...], output: str | None, dollars_per_hour: float | None) -> None:
    """Write one HTML page about a run, or several compared."""
    from trainer.io import storage
    from trainer.report.page import render

    file = storage.path(output) if output else storage.path(runs[0]) / "report.html"
    page = render(runs, dollars_per_hour).encode()
    try:
        storage.write(file, page)
    except OSError as error:
        raise UserError(
            f"Cannot write {file}: {error.strerror}. Choose another --output."
        ) from None
    click.echo(file)


for command in (*data_commands.COMMANDS, *inference_commands.COMMANDS):
    main.add_command(command)
for command in (chat, *performance.COMMANDS):
    main.add_command(command)
