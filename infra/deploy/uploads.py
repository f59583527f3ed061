"""Small local files that a job names are uploaded to a folder named after their content."""

import dataclasses
import functools
import hashlib
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import TypeVar

from infra.config.stack import Stack, move_inputs
from infra.config.target import OWN_BUCKET, StackTarget
from trainer.config.data import HUB_PREFIX
from trainer.errors import UserError
from trainer.io import hub_copies
from trainer.io.files import expand, locate

MOST_BYTES = 100 * 10**6
MOST_FILES = 200  # each is a Pulumi resource


Target = TypeVar("Target", bound=StackTarget)


def stage(stack: Stack) -> tuple[Stack, dict[str, Path]]:
    """The stack with its paths as the pod will see them, and the files to upload by object name."""
    if not stack.settings.pod:
        return stack, {}
    refuse_hub_data(() if stack.sample else stack.job.data.train + stack.job.data.validation)
    uploader = Uploader(stack)
    move = functools.partial(uploader.move, data=stack.job.data.paths())
    job, sample = move_inputs(stack.job, stack.sample, move)
    staged = dataclasses.replace(stack, job=job, sample=sample)
    return with_hub_copies(staged) if hub_ids(staged) else staged, uploader.files


def refuse_hub_data(names: Iterable[str]) -> None:
    for name in names:
        if name.startswith(HUB_PREFIX):
            raise UserError(
                f"{name} would be downloaded and tokenized at the pod's price. Run `trainer "
                f"prepare {name}` first, or a `prepare` job, and name the prefix that it writes."
            )


class Uploader:
    def __init__(self, target: StackTarget) -> None:
        self.files: dict[str, Path] = {}  # by object name
        self._target = target
        self._upload = functools.cache(self._add)

    def move(self, path: str, data: Collection[str]) -> str:
        """Where the pod finds `path`. Those in `data` may be the prefix of a prepared data set."""
        if path.startswith("gs://"):
            return self._target.in_bucket(path)
        if "://" in path:
            raise UserError(f"{path} is neither a local path nor a gs:// one.")
        return self._upload(path, path in data)

    def _add(self, path: str, is_data: bool) -> str:
        base, files = _files(Path(path), is_data)
        size = sum(file.stat().st_size for file in files)
        if size > MOST_BYTES or len(files) > MOST_FILES:
            raise UserError(
                f"{path} is {size / 1e6:,.0f} MB in {len(files)} files, and at most "
                f"{MOST_BYTES // 10**6} MB in {MOST_FILES} are uploaded with a job. Run `pulumi "
                f"up` with pod: false, then `meshpod push --stack {self._target.name} PATH`, and "
                f"name it as {OWN_BUCKET}data/NAME."
            )
        named = {file.relative_to(base).as_posix(): file for file in files}
        folder = f"uploads/{_digest(named)}"
        self.files |= {f"{folder}/{name}": file for name, file in named.items()}
        return f"gs://{self._target.bucket}/{folder}/{Path(path).relative_to(base).as_posix()}"


def on_this_machine(path: str, uploads: Mapping[str, Path]) -> str:
    """Where a staged path can be read before its files are uploaded."""
    if found := re.fullmatch(r"gs://[^/]+/(uploads/\w+/)(.*)", path):
        for name, file in uploads.items():
            if name.startswith(found[1]):
                return str(file).removesuffix(name.removeprefix(found[1])) + found[2]
    return path


def with_hub_copies(target: Target) -> Target:
    """With the variable that tells the trainer where they are."""
    environment = {hub_copies.VARIABLE: hub_folder(target), **target.settings.environment}
    settings = target.settings.model_copy(update={"environment": environment})
    return dataclasses.replace(target, settings=settings)


def hub_ids(stack: Stack) -> list[str]:
    """The models and tokenizers on the Hub that a staged stack's job names."""
    job = stack.job
    named = [job.init_from, job.tokenizer, job.data.chat_template]
    named = [stack.sample.model] if stack.sample else named
    return sorted({name for name in named if name and name != "bytes" and "://" not in name})


def hub_folder(target: StackTarget) -> str:
    """Where `up` copies them."""
    return f"gs://{target.bucket}/hub"


def _files(path: Path, is_data: bool) -> tuple[Path, list[Path]]:
    """The files that `path` stands for, and the folder that their names are relative to."""
    if path.match("checkpoints/*") and (path.parents[1] / "run.json").exists():
        path = path.parents[1]  # a step cannot be read without its run
    try:
        found = locate(str(path)).files if is_data else expand(str(path))
        if path.name == "vocab.json":
            found += expand(str(path.with_name("merges.txt")))
    except UserError as error:
        raise UserError(
            f"{error.message} In a stack, a relative path starts at Pulumi.yaml, and a path in the "
            f"stack's bucket begins with {OWN_BUCKET}."
        ) from None
    base = next(folder for folder in path.parents if folder.is_dir())
    return base, [Path(file.path) for file in found]


def _digest(files: dict[str, Path]) -> str:
    digest = hashlib.sha256()
    for name, file in files.items():
        digest.update(name.encode() + b"\0" + hashlib.sha256(file.read_bytes()).digest())
    return digest.hexdigest()[:16]
