"""`trainer.train`, and the result that it returns."""

import functools
import os
from collections.abc import Iterable, Mapping
from typing import Any

from trainer.config import jobfile
from trainer.config.job import load_job
from trainer.distributed.placement import Placement
from trainer.errors import ExitProcess, UserError
from trainer.io.console import preserving_logging
from trainer.tracking import Tracker


@preserving_logging()
def train(
    job: str | os.PathLike[str] | Mapping[str, Any],
    overrides: jobfile.Changes | None = None,
    *,
    trackers: Iterable[Tracker] = (),
    placement: Placement | None = None,
    writer: str | None = None,
    exit_process: ExitProcess | None = None,
) -> "RunResult":
    """Train `job` (a recipe, a YAML file or a mapping) to its last step, resuming if it has begun.

    `overrides` maps dotted job keys to values. `placement` and `writer` are the flags of
    `trainer run`. Raises `UserError`, `Diverged`, `Stopped` or `Failed`.

    A process that exists only for this run can pass `exit_process=os._exit`. A failure then prints
    its cause and ends the process, even while the devices hang.
    """
    config = load_job(jobfile.plain(job), overrides or ())
    if not config.output:
        raise UserError("The job has no output. Name the run's folder, as in output=runs/first.")
    trackers = list(trackers)
    for tracker in trackers:
        if not isinstance(tracker, Tracker):
            raise UserError(f"{tracker!r} is not an instance of a subclass of trainer.Tracker.")

    from trainer.inference.tasks.live import LiveTasks
    from trainer.training import session

    tasks = LiveTasks if config.eval.tasks else None
    folder = session.train(config, trackers, placement or Placement(), writer, exit_process, tasks)
    result = RunResult(folder)
    if not exit_process:
        result.to_dict()  # read it before a later call can resume the run
    return result


class RunResult:
    """A run as `trainer inspect --json` describes it. It also serves as the path of its folder."""

    state: str
    cause: str | None
    step: int
    steps: int
    checkpoints: list[int]
    fingerprint: str | None
    starts: list[dict[str, Any]]
    metrics: list[dict[str, Any]]
    validation: list[dict[str, Any]]
    tasks: list[dict[str, Any]]
    job: dict[str, Any]

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = os.fspath(folder)

    def to_dict(self) -> dict[str, Any]:
        return dict(self._summary)

    def __getattr__(self, name: str) -> Any:
        if name not in RunResult.__annotations__:
            raise AttributeError(f"A run has no attribute {name!r}.")
        return self._summary[name]

    def __fspath__(self) -> str:
        return self.folder

    def __repr__(self) -> str:
        return f"<RunResult {self.folder}: {self.state} at step {self.step}>"

    @functools.cached_property
    def _summary(self) -> dict[str, Any]:
        from trainer.runs import Run, metrics

        return metrics.summary(Run(self.folder))
