"""Options that several commands share."""

import dataclasses
import functools
import os
import sys
from collections.abc import Callable
from typing import Any, get_args

import click

from trainer.config.data import Format, Reading
from trainer.config.schema import Section, validate
from trainer.distributed.placement import Placement

Command = Callable[..., None]

overrides_argument = click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")


def section_options(section: type[Section], **details: Any) -> Callable[[Command], Command]:
    """Add a flag for each key. The command receives `Sampling`'s as `sampling`, and so on.

    `details` has more of click's settings for a key, or None to give it no flag.
    """
    fields = {n: f for n, f in section.model_fields.items() if details.get(n, {}) is not None}

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def with_section(**arguments: Any) -> None:
            values = {name: arguments.pop(name) for name in fields}
            command(**{section.__name__.lower(): validate(section, values)}, **arguments)

        for name, field in reversed(fields.items()):
            flag = "--header/--no-header" if name == "header" else "--" + name.replace("_", "-")
            settings = {"default": field.default, "help": field.description}
            click.option(flag, **settings | details.get(name, {}))(with_section)
        return with_section

    return decorate


reading_options = section_options(
    Reading,
    format={"type": click.Choice(get_args(Format))},
    document={"type": click.Choice(["line", "paragraph", "file"])},
    skip_bad={"is_flag": True},
    max_record_mb={"type": click.IntRange(min=1)},
)


def placement_options(command: Command) -> Command:
    """Add the options to a click command, which receives them as `placement`."""

    def option(name: str, **details: Any) -> Callable[..., Any]:
        variable = "TRAINER_" + name.upper().replace("-", "_")
        return click.option(f"--{name}", envvar=variable, show_envvar=True, **details)

    @option("coordinator", metavar="HOST:PORT", help="Process 0. Detected on a TPU or SLURM.")
    @option("processes", type=click.IntRange(1), help="How many processes take part.")
    @option("process-id", type=click.IntRange(0), help="This process's index, from 0.")
    @option("devices", type=click.IntRange(1), help="Refuse to run on any other number of devices.")
    @functools.wraps(command)
    def with_placement(**arguments: Any) -> None:
        fields = {f.name: arguments.pop(f.name, None) for f in dataclasses.fields(Placement)}
        placement = Placement(**fields)
        # CliRunner and the like replace sys.stdout, and then the descriptors are not ours.
        if placement.processes != 1 and sys.stdout and sys.stdout is sys.__stdout__:
            _reserve_stdout()
        command(placement=placement, **arguments)

    return with_placement


def _reserve_stdout() -> None:
    """Send to stderr what Gloo and NCCL print, because stdout is for results."""
    sys.stdout.flush()
    sys.stdout = open(os.dup(1), "w", encoding=sys.stdout.encoding)  # noqa: SIM115
    os.dup2(2, 1)
