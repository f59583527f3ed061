"""From the entries of `jobs`, with their sweeps, to single jobs in order."""

import contextlib
import dataclasses
import fnmatch
import itertools
import json
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from infra.config import own_code
from infra.config.fields import BUCKET_NAME
from infra.config.job_settings import KINDS, JobSettings, as_text
from infra.config.settings import refuse_secrets
from infra.config.stack import Stack, absolute, move_inputs, placed, within_bucket
from infra.config.target import StackTarget
from infra.runtime.jobqueue import QueuedJob
from infra.runtime.protocol import SINGLE_JOB
from trainer.config import jobfile
from trainer.config.data import HUB_PREFIX, is_hub_id, names_files
from trainer.config.job import Job, load_job
from trainer.config.schema import Section, require_known, validate
from trainer.errors import UserError, suggestion

MOST_JOBS = 2000

_OUTPUTS = {
    "train": "runs/{}",
    "prepare": "data/{}",
    "eval": "evals/{}.json",
    "sample": "samples/{}.jsonl",
    "export": "exports/{}",
    "command": "runs/{}",
}
TEMPLATE_KEY = "data.chat_template"
_MODEL_KEYS = "model", "tokenizer", "chat_template"  # each may be an id on the Hub
_DATA_KEYS = "input", "data", "include_path"
_LIMITS = ("max_hours", "max_dollars", "stall_minutes")


@dataclasses.dataclass(frozen=True)
class StackJob:
    """One job. Its local paths are absolute until it is staged."""

    name: str
    target: StackTarget  # whose settings have this job's variables and limits
    settings: JobSettings  # with this job's values of its sweep
    train: Job | None
    run: str  # its output
    code: Path | None
    after: tuple[str, ...] = ()
    sweep: str | None = None
    swept: tuple[str, ...] = ()

    @property
    def kind(self) -> str:
        return self.settings.kind

    @property
    def section(self) -> Any:
        return getattr(self.settings, self.kind)

    @property
    def as_stack(self) -> Stack:
        """A training job is checked and described as a stack's only job is."""
        assert self.train
        return Stack(**vars(self.target), job=self.train, sample=None)

    def inputs(self) -> list[str]:
        """The paths that it reads. Of a command, the addresses in its arguments and variables."""
        if self.kind == "command":
            return addresses([*self.section, *self.target.settings.environment.values()])
        paths: list[str] = []

        def note(path: str) -> str:
            paths.append(path)
            return path

        self.with_inputs(note)
        return paths

    @property
    def chat_template(self) -> str | None:
        """The one that it names, in place of its tokenizer's own."""
        if self.train:
            return self.train.data.chat_template
        overrides = getattr(self.section, "overrides", {})
        return overrides.get(TEMPLATE_KEY) or getattr(self.section, "chat_template", None)

    def data_paths(self) -> list[str]:
        """The inputs that may name a prepared data set by its prefix."""
        return self.train.data.paths() if self.train else list(getattr(self.section, "data", ()))

    def with_inputs(self, move: Callable[[str], str]) -> "StackJob":
        """Replaces each path that it reads by `move(path)`. Names on the Hub are left alone."""
        if self.train:
            return dataclasses.replace(self, train=move_inputs(self.train, None, move)[0])
        if self.kind == "command":
            return self
        changes: dict[str, Any] = {}
        for key, value in self.section:
            if key in _MODEL_KEYS and value and value != "bytes" and not is_hub_id(value):
                changes[key] = move(value)
            elif key == "overrides" and TEMPLATE_KEY in value:
                template = value[TEMPLATE_KEY]
                changes[key] = value | {
                    TEMPLATE_KEY: template if is_hub_id(template) else move(template)
                }
            elif key in _DATA_KEYS and isinstance(value, tuple):
                changes[key] = tuple(move(path) if names_files(path) else path for path in value)
            elif key in _DATA_KEYS and value:
                changes[key] = move(value)
        section = self.section.model_copy(update=changes)
        return dataclasses.replace(
            self, settings=self.settings.model_copy(update={self.kind: section})
        )

    @contextlib.contextmanager
    def checking(self) -> Iterator[None]:
        """Within this, its own classes can be imported, and an error names the job."""
        with about(self.name), own_code.importing(self.code):
            yield


Earlier = StackJob | QueuedJob


def addresses(texts: Sequence[str]) -> list[str]:
    """One whose bucket is known only when a shell has expanded it is left out."""
    pattern = rf"gs://{BUCKET_NAME}(?:/[^\s\"',;]*|(?![^\s\"',;]))"
    return list(dict.fromkeys(url for text in texts for url in re.findall(pattern, text)))


def named_addresses(job: QueuedJob) -> list[str]:
    if job.kind == "command":
        return addresses([*job.arguments, *job.environment.values()])
    words = [re.sub(r"^[\w.-]+=", "", word) for word in job.arguments]
    return [text for text in (*words, *_texts(job.config)) if text.startswith("gs://")]


def _texts(value: Any) -> list[str]:
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return [text for item in items for text in _texts(item)]
    return [value] if isinstance(value, str) else []


def writers_of(path: str, by_output: Mapping[str, Earlier]) -> list[Earlier]:
    """The jobs that write `path`, or the folder or the prepared data set that it is part of."""
    path = re.sub(r"\.(bin|idx)$", "", path.rstrip("/"))
    parts = path.split("/")
    outputs = ["/".join(parts[:end]) for end in range(len(parts), 3, -1)]
    outputs += fnmatch.filter(by_output, path) if re.search(r"[*?[]", path) else []
    return [by_output[output] for output in outputs if output in by_output]


def writer_of(path: str, by_output: Mapping[str, Earlier]) -> Earlier | None:
    return next(iter(writers_of(path, by_output)), None)


def match_checkpoint(path: str, writer: Earlier) -> re.Match[str] | None:
    """Whether `path` is the writer's run or a checkpoint of it, whose step is then group 1."""
    return re.fullmatch(rf"{re.escape(writer.run)}(?:/checkpoints/(\d+))?/?", path)


def expand(
    target: StackTarget,
    entries: Sequence[Mapping[str, Any]],
    root: Path,
    earlier: Sequence[Earlier] = (),
) -> list[StackJob]:
    refuse_secrets({"jobs": list(entries)})
    queue = _Queue(earlier)
    with contextlib.chdir(root):
        for number, entry in enumerate(entries, 1):
            with about(entry.get("name") or f"number {number}"):
                for job in _jobs_of(target, entry, queue):
                    queue.add(job)
    return [job for job in queue.jobs[len(earlier) :] if isinstance(job, StackJob)]


class _Queue:
    """The jobs so far, by the names and outputs that later ones use."""

    def __init__(self, jobs: Sequence[Earlier]) -> None:
        self.jobs: list[Earlier] = []
        self.by_name: dict[str, list[Earlier]] = {}
        self.by_output: dict[str, Earlier] = {}
        self._folders: dict[str, Earlier] = {}  # that hold an output
        for job in jobs:
            self._note(job)

    def add(self, job: StackJob) -> None:
        if job.name in self.by_name:
            raise UserError(f"The queue already has a job or a sweep called {job.name}.")
        if other := writer_of(job.run, self.by_output) or self._folders.get(job.run):
            raise UserError(
                f"Its output, {job.run}, overlaps that of {other.name}. Give each job its own."
            )
        writers = (w for path in job.inputs() for w in writers_of(path, self.by_output))
        implied = [writer.name for writer in writers if writer.sweep not in job.after]
        self._note(dataclasses.replace(job, after=tuple(dict.fromkeys([*job.after, *implied]))))

    def _note(self, job: Earlier) -> None:
        self.jobs.append(job)
        self.by_output[job.run] = job
        parts = job.run.split("/")
        self._folders |= {"/".join(parts[:end]): job for end in range(4, len(parts))}
        for name in {job.name, job.sweep or job.name}:
            self.by_name.setdefault(name, []).append(job)


def _jobs_of(target: StackTarget, entry: Mapping[str, Any], queue: _Queue) -> Iterator[StackJob]:
    sweep = _sweep(entry.get("sweep") or {})
    first = validate(JobSettings, _swept(entry, {key: sweep[key][0] for key in sweep}))
    if first.name == SINGLE_JOB or first.name in queue.by_name:
        raise UserError("That name is taken. Choose another.")
    for name in first.after:
        if name not in queue.by_name:
            hint = suggestion(name, queue.by_name) if queue.by_name else ""
            raise UserError(f"It comes after {name}, and no earlier job has that name. {hint}")
    if first.kind in ("eval", "sample", "export") and not getattr(first, first.kind).model:
        earlier = [job for name in first.after for job in queue.by_name[name]]
        if not (runs := [job.run for job in earlier if job.kind == "train"]):
            raise UserError(f"Set {first.kind}.model, or name a training job in `after`.")
        entry = _swept(entry, {"model": runs[0]})
        sweep |= {"model": runs} if len(runs) > 1 else {}
        # Each then waits for the run that it reads, and not for another one, which may diverge.
        entry["after"] = [name for name in first.after if queue.by_name[name][0].kind != "train"]
    if len(queue.jobs) + math.prod(map(len, sweep.values())) > MOST_JOBS:
        raise UserError(f"A queue holds at most {MOST_JOBS:,} jobs. Sweep fewer values.")
    for index, values in enumerate(itertools.product(*sweep.values())):
        changes = dict(zip(sweep, values, strict=True))
        settings = validate(JobSettings, _swept(entry, changes))
        job = _job(target, settings, changes, f"-{index}" if sweep else "")
        yield job.with_inputs(lambda path: target.in_bucket(absolute(path)))


def _sweep(given: Any) -> dict[str, list[Any]]:
    """Keys are in alphabetical order, as Pulumi hands them over. The last changes fastest."""
    if not isinstance(given, Mapping):
        raise UserError("sweep holds keys with lists of values, as in {seed: [0, 1]}.")
    sweep = dict(sorted(jobfile.flatten(given)))
    for key, values in sweep.items():
        if not (isinstance(values, list) and values):
            raise UserError(f"sweep: give {key} a list of values, as in [1, 2].")
        if len({json.dumps(value, sort_keys=True) for value in values}) < len(values):
            raise UserError(f"sweep: {key} has the same value twice. Remove one.")
    return sweep


def _swept(entry: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A training job's changes are applied later, as overrides."""
    entry = dict(entry)
    for kind in KINDS[1:]:
        if isinstance(section := entry.get(kind), list) and kind == "command":
            entry[kind] = [*section, *(f"{key}={as_text(value)}" for key, value in changes.items())]
        elif isinstance(section, Mapping):
            entry[kind] = jobfile.merge(section, changes)
    return entry


def _job(
    target: StackTarget, settings: JobSettings, changes: Mapping[str, Any], suffix: str
) -> StackJob:
    name, kind, train = settings.name + suffix, settings.kind, None
    code = Path(absolute(settings.code)) if settings.code else None
    if code and not code.is_dir():
        raise UserError(f"code: there is no folder {code}.")
    default, suffix = _OUTPUTS[kind].format(name), "" if "output" in changes else suffix
    if kind == "train":
        with own_code.importing(code):
            train = load_job(settings.train, changes)
            train = train.replace({"output": train.output and train.output.rstrip("/") + suffix})
            train = placed(target, train, default)
        run = f"gs://{target.bucket}/{train.output}"
    else:
        section: Section | None = None if kind == "command" else getattr(settings, kind)
        for key in getattr(section, "overrides", ()):
            require_known(Job, key)
        run = _output(target, kind, getattr(section, "output", None), suffix) or (
            f"gs://{target.bucket}/{default}"
        )
    if settings.command:
        settings = settings.model_copy(
            update={"command": tuple(map(target.in_text, settings.command))}
        )
    sweep = settings.name if name != settings.name else None
    swept = tuple(f"{key}={as_text(value)}" for key, value in changes.items())
    own = _own_target(target, settings)
    return StackJob(name, own, settings, train, run, code, settings.after, sweep, swept)


def _output(target: StackTarget, kind: str, given: str | None, suffix: str) -> str | None:
    if given is None:
        return None
    if kind == "export" and given.startswith(HUB_PREFIX):
        return given + suffix
    path = PurePosixPath(within_bucket(target, given))
    is_file = kind in ("eval", "sample")
    path = path.with_stem(path.stem + suffix) if is_file else path.with_name(path.name + suffix)
    return f"gs://{target.bucket}/{path}"


def _own_target(target: StackTarget, job: JobSettings) -> StackTarget:
    stack, own = target.settings, job.environment.keys() | job.secrets.keys()
    changes: dict[str, Any] = {key: getattr(job, key) for key in _LIMITS if getattr(job, key)}
    variables = {k: v for k, v in stack.environment.items() if k not in own} | job.environment
    changes["environment"] = {key: target.in_text(value) for key, value in variables.items()}
    changes["secrets"] = {k: v for k, v in stack.secrets.items() if k not in own} | job.secrets
    return dataclasses.replace(target, settings=stack.model_copy(update=changes))


@contextlib.contextmanager
def about(name: object) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"The job {name}: {error.message.rstrip()}") from None
