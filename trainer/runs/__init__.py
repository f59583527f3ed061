"""A run's folder, which describes itself. docs/runs.md gives the format."""

import codecs
import concurrent.futures
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar, Literal

import pydantic
from etils import epath

from trainer.config.job import Job, load_job
from trainer.config.plugins import NotLoaded, refuse_code_within
from trainer.errors import UserError
from trainer.io import storage
from trainer.io.console import say

FORMAT = 1
FORMAT_WITH_FROZEN = 2  # of a manifest whose checkpoint needs `frozen/`
MANIFEST = "complete.json"
ARRAYS = "state"
INCOMPLETE = "incomplete"  # marks a checkpoint that is being written or deleted
FROZEN = 0  # in place of a step: the weights that never change, stored once like a checkpoint

_PARALLEL_READS = 32
_JSON = pydantic.TypeAdapter(dict[str, Any])

# Paths that Orbax or TensorStore cannot address. The length leaves room for a checkpoint's files.
_UNUSABLE = {
    r"[\ud800-\udfff]": "bytes that are not UTF-8",
    r"^gs://.*[\x00-\x1f\x7f-\x9f]|\x00": "a control character",
    r"^gs://.*/\.\.(/|$)": "a part named `..`",
    r"(?s)^/.*\\": "a backslash",
    r"^//": "a top folder named gs, s3, az or hf",  # see storage.path
    r"(?s)^/.*(gs:|\.__lock)(/|$)": "a folder whose name ends in `gs:` or `.__lock`",
}
_MAX_PATH_BYTES = 850


class _Record(pydantic.BaseModel, strict=True):
    newest: ClassVar[int] = FORMAT
    format: int


class _Branch(pydantic.BaseModel, strict=True):
    run: str
    step: pydantic.PositiveInt
    fingerprint: str | None


class _Description(_Record):
    job: dict[str, Any]
    batch: pydantic.PositiveInt
    tokenizer: str
    data: dict[str, Any] | None
    epoch: pydantic.PositiveInt | None = None
    branch: _Branch | None = None
    origin: str | None = None


class _Status(_Record):
    state: Literal["running", "finished", "stopped", "failed", "diverged"]
    step: int
    updated: pydantic.FiniteFloat
    steps: int = 0
    checkpoint: int | None = None
    cause: str | None = None


class _FileEntry(pydantic.BaseModel, strict=True):
    bytes: int
    crc32c: str


class _Manifest(_Record):
    newest = FORMAT_WITH_FROZEN
    step: int
    permanent: bool
    fingerprint: str
    files: dict[str, _FileEntry]
    hashes: dict[str, int] = {}
    frozen: list[str] = []


class _DamagedRecord(UserError):
    pass


class Run:
    def __init__(self, folder: str | epath.Path) -> None:
        self.folder = storage.path(folder)
        self.description_file = self.folder / "run.json"
        self.status_file = self.folder / "status.json"
        self.tokenizer_folder = self.folder / "tokenizer"
        self.metrics_folder = self.folder / "metrics"
        self.checkpoints_folder = self.folder / "checkpoints"
        self.guard: storage.Guard | None = None
        """The writer's check of its lease. Every change to the folder goes through it."""
        if storage.in_bucket(self.folder):  # a local path may name something other than a run
            self.require_usable_path()

    def require_usable_path(self) -> None:
        text = os.fspath(self.folder)
        problems = [problem for pattern, problem in _UNUSABLE.items() if re.search(pattern, text)]
        if not problems and len(text.encode()) > _MAX_PATH_BYTES:
            problems.append(f"more than {_MAX_PATH_BYTES} bytes")
        if problems:
            link = "" if storage.in_bucket(self.folder) else ", or reach it through a symbolic link"
            raise UserError(
                f"Checkpoints cannot be saved or read at {text!r}, because the path has "
                f"{problems[0]}. Choose another path{link}."
            )

    def description(self) -> dict[str, Any] | None:
        """The resolved job and the identity of its data, or None if this is not a run."""
        return _read(self.description_file, _Description)

    def required_description(self) -> dict[str, Any]:
        if (description := self.description()) is None:
            raise UserError(f"{self.folder} is not a run: it has no run.json.")
        return description

    def origin(self) -> str | None:
        """The `init_from` that the weights came from, whatever later attempts were given."""
        stored = self.required_description()
        return stored.get("origin", stored["job"].get("init_from"))

    def stored_job(self) -> dict[str, Any]:
        return self.required_description()["job"]

    def job(self) -> Job:
        stored = self.required_description()
        try:
            refuse_code_within(self.folder, stored["job"])
            return load_job(stored["job"]).with_epoch(stored.get("epoch"))
        except NotLoaded as error:
            raise UserError(f"{self.folder} needs {error.message}") from None
        except UserError as error:
            raise UserError(
                f"The job in {self.description_file} is damaged, or from a later release. Restore "
                f"the file from a copy of the run, or upgrade meshpod. {error.message}"
            ) from None

    def status(self) -> dict[str, Any]:
        """Empty if it is missing or damaged. The next attempt rewrites it."""
        try:
            return _read(self.status_file, _Status) or {}
        except _DamagedRecord:
            return {}

    def checkpoint_folder(self, step: int) -> epath.Path:
        return self.folder / "frozen" if step == FROZEN else self.checkpoints_folder / str(step)

    def begun_checkpoints(self) -> list[int]:
        return _steps(storage.children(self.checkpoints_folder))

    def manifest(self, step: int) -> dict[str, Any] | None:
        """What a checkpoint holds. None if it is half-written, or this record is damaged."""
        try:
            manifest = _read(self.checkpoint_folder(step) / MANIFEST, _Manifest)
        except _DamagedRecord:
            return None
        return manifest if manifest and manifest["step"] == step else None

    def manifests(self, steps: Sequence[int]) -> Iterator[tuple[int, dict[str, Any] | None]]:
        """Each step with its manifest. They are fetched in parallel, a few ahead of the reader."""
        with concurrent.futures.ThreadPoolExecutor(_PARALLEL_READS) as pool:
            for first in range(0, len(steps), _PARALLEL_READS):
                some = steps[first : first + _PARALLEL_READS]
                yield from zip(some, pool.map(self.manifest, some), strict=True)

    def is_half_written(self, step: int) -> bool:
        """Whether a save or a deletion was interrupted here, which is not damage."""
        folder = self.checkpoint_folder(step)
        names = [name for name in storage.children(folder) if name[0] != "."]
        if not names:  # on a disk, a folder is made before its marker and removed after it
            return os.path.isdir(folder)
        return INCOMPLETE in names and MANIFEST not in names

    def checkpoints(self) -> list[int]:
        """The steps whose checkpoints have a manifest. Only the newest manifests are opened."""
        steps = _steps(storage.children_holding(self.checkpoints_folder, MANIFEST, skip=ARRAYS))
        older, newest = steps[:-_PARALLEL_READS], steps[-_PARALLEL_READS:]
        return older + [step for step, manifest in self.manifests(newest) if manifest]

    def find_checkpoint(self, step: int | None) -> int:
        """`step` if its checkpoint is complete. With None, the newest step that is."""
        if step and self.manifest(step):
            return step
        damaged = None
        for begun in reversed(self.begun_checkpoints()):
            if step is None and self.manifest(begun):
                if damaged:
                    say(f"{damaged} Using step {begun}.")
                return begun
            if step in (None, begun) and not self.is_half_written(begun):
                damaged = f"{self.checkpoint_folder(begun) / MANIFEST} is missing or damaged."
        if damaged:
            raise UserError(f"{damaged} Restore it from a copy of the run.")
        if not (steps := self.checkpoints()):
            raise UserError(
                f"The run {self.folder} has no complete checkpoint yet. Let it save one."
            )
        nearest = sorted(sorted(steps, key=lambda other: abs(other - (step or 0)))[:10])
        others = len(steps) - len(nearest)
        raise UserError(
            f"The run {self.folder} has no checkpoint of step {step}. Choose from: "
            f"{', '.join(map(str, nearest))}{f' and {others:,} more' if others else ''}."
        )


def _steps(names: Iterable[str]) -> list[int]:
    return sorted(int(name) for name in names if re.fullmatch("[1-9][0-9]*", name))


def _read(file: epath.Path, kind: type[_Record]) -> dict[str, Any] | None:
    try:
        content = storage.read(file)
    except PermissionError as error:
        raise UserError(f"Cannot read {file}: {error.strerror}.") from None
    if content is None:
        return None
    try:
        value = _JSON.validate_json(content.removeprefix(codecs.BOM_UTF8))
        if (version := _Record.model_validate(value).format) > kind.newest:
            raise UserError(
                f"{file} has format {version}, and this release reads up to {kind.newest}. "
                "Upgrade meshpod."
            )
        kind.model_validate(value)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        cause = ": ".join([*map(str, first["loc"]), first["msg"]])
        raise _DamagedRecord(
            f"{file} is damaged ({cause}). Restore it from a copy of the run."
        ) from None
    return value


def named_checkpoint(name: str) -> tuple[Run, int | None]:
    """The run and step of RUN/checkpoints/N, or of RUN, which names no step."""
    path = storage.path(name)
    if path.name.isdecimal() and path.parent.name == "checkpoints":
        return Run(path.parent.parent), int(path.name)
    return Run(path), None
