"""The tracker that shows progress: a bar on a terminal, and plain lines anywhere else."""

import datetime
import sys
from collections.abc import Mapping
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from trainer.io.console import say
from trainer.runs.metrics import corpus_losses
from trainer.tracking import Event, Tracker

_MOST_SCORES = 12  # MMLU alone has 62


def describe_step(status: Mapping[str, Any]) -> str:
    parts = [f"loss {status['loss']:.4f}", f"{status['tokens_per_second']:,.0f} tokens/s"]
    parts.append("MFU n/a" if status["mfu"] is None else f"MFU {status['mfu']:.1%}")
    parts.append(f"{datetime.timedelta(seconds=round(status['seconds_left']))} left")
    return "  ".join(parts)


class ProgressBar(Tracker):
    def __init__(self) -> None:
        self._bar = Progress(
            TextColumn("step"),
            MofNCompleteColumn(),
            BarColumn(bar_width=None),
            TextColumn("{task.description}"),
            console=Console(stderr=True),
            refresh_per_second=4,
        )
        self._task = self._bar.add_task("")
        self._on_terminal = sys.stderr.isatty()
        self._status: Mapping[str, Any] = {}

    def update(self, status: Mapping[str, Any]) -> None:
        self._status = status
        self._bar.update(self._task, total=status["steps"], completed=status["step"])

    def log(self, event: Event) -> None:
        match event.kind:
            case "start" if self._on_terminal:
                self._bar.start()
            case "end" if self._on_terminal:
                self._bar.stop()
            case "step" if self._on_terminal:
                self._bar.update(self._task, description=describe_step(self._status))
            case "step":
                say(f"step {event.step}/{self._status['steps']}  {describe_step(self._status)}")
            case "validation":
                each = ", ".join(f"{name} {loss:.4f}" for name, loss in corpus_losses(event.values))
                overall = f"step {event.step}: validation loss {event.values['loss']:.4f}"
                say(f"{overall} ({each})" if each else overall)
            case "tasks":
                shown = [f"{name} {value:.4f}" for name, value in event.values.items()]
                more = f", and {len(shown) - _MOST_SCORES} more" * (len(shown) > _MOST_SCORES)
                say(f"step {event.step}: {', '.join(shown[:_MOST_SCORES])}{more}")
            case "checkpoint":
                say(f"step {event.step}: checkpoint saved")
