"""`trainer check` and `trainer tune`: whether a job fits, and how fast it runs."""

import json
import os
import sys

import click

from trainer.cli.options import json_option, overrides_argument, placement_options
from trainer.distributed.placement import Placement


@click.command()
@click.argument("job")
@overrides_argument
@click.option(
    "--accelerator",
    "accelerators",
    required=True,
    multiple=True,
    metavar="TYPE",
    help="Such as v3-128 or h100-8. Repeat it to compare several.",
)
@click.option("--slices", default=1, help="The number of slices (multislice).")
@click.option(
    "--mfu",
    type=click.FloatRange(0, 1, min_open=True),
    help="The model FLOPs utilisation to assume for time and cost. Default: the predicted one.",
)
@json_option
def check(
    job: str,
    overrides: tuple[str, ...],
    accelerators: tuple[str, ...],
    slices: int,
    mfu: float | None,
    as_json: bool,
) -> None:
    """Compile JOB ahead of time, without the hardware. Exits with 1 if it fits nowhere."""
    from trainer.check import comparison, display
    from trainer.config import hardware
    from trainer.config.job import load_job
    from trainer.training.resolve import resolve_architecture

    pods = list(dict.fromkeys(hardware.accelerator(name, slices) for name in accelerators))
    config = resolve_architecture(load_job(job, overrides))
    if len(pods) == 1:
        results = [facts := comparison.check_one(config, pods[0], mfu)]
        click.echo(json.dumps(facts) if as_json else display.render(facts))
    else:
        results = comparison.check_each(config, pods, mfu)
        click.echo(json.dumps({"accelerators": results}) if as_json else display.compare(results))
    sys.exit(0 if any(facts["fits"] for facts in results) else 1)


@click.command()
@click.argument("job")
@overrides_argument
@placement_options
@click.option("--layouts", type=click.IntRange(1), default=4, help="How many layouts to time.")
@click.option("--steps", type=click.IntRange(1), default=3, help="Timed steps for each.")
@json_option
def tune(
    job: str,
    overrides: tuple[str, ...],
    placement: Placement,
    layouts: int,
    steps: int,
    as_json: bool,
) -> None:
    """Time the best few layouts of JOB on these devices, and print the winner's overrides.

    It needs no data or weights, and writes no run. On a pod, run it on every host.
    """
    from trainer.check import display
    from trainer.config.job import load_job

    config = load_job(job, overrides)

    import jax

    from trainer.training import tuning

    trials = tuning.tune(config, layouts, steps, placement, os._exit)
    if jax.process_index() == 0:
        best = trials[0]["overrides"]
        click.echo(display.trials(trials), err=True)
        words = " ".join(display.as_words(best))
        click.echo(json.dumps({"overrides": best, "trials": trials}) if as_json else words)


COMMANDS = check, tune
