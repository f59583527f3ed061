"""The checks of a job's lm-eval tasks. They download no data set, and run none of a task's code."""

import contextlib
import importlib.util
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainer.config.evaluation import Tasks
from trainer.errors import UserError
from trainer.io import files

INSTALL = "Install meshpod's `lm-eval` extra"
_FILE_FORMATS = ("json", "csv", "parquet", "text", "arrow")


def can_check() -> bool:
    return importlib.util.find_spec("lm_eval") is not None


def check(options: Tasks) -> list[str]:
    """Returns warnings. `include_path` is on this machine or in a bucket."""
    if not can_check():
        return [f"The tasks {', '.join(options.tasks or ())} were not checked. {INSTALL} for that."]
    from trainer.inference.tasks import loading
    from trainer.inference.tasks.suite import Suite

    with _as_on_the_pod(options.include_path) as folder:
        configs = [each for task in _find(options, folder).values() for each in task]
        for config in configs:
            if config.get("unsafe_code"):
                loading.require_allowed(config["task"], options.allow_code)
            if outside := [name for name in _data_files(config) if name.startswith(("/", "~"))]:
                raise UserError(
                    f"The task {config['task']} reads {outside[0]}, which the pod will not have. "
                    f"Move it into {options.include_path}, and name it by a relative path."
                )
        built = tuple(config["task"] for config in configs if _has_its_data(config))
        if folder and built and not any(folder.rglob("*.py")):
            changes = {"tasks": built, "include_path": str(folder), "limit": 2}
            Suite(options.model_copy(update=changes), None).requests()
    return []


def self_contained(options: Tasks) -> list[str]:
    """Those of the tasks whose data is all in the local `include_path`."""
    if not (can_check() and options.include_path and "://" not in options.include_path):
        return []
    with _as_on_the_pod(options.include_path) as folder:
        found = _find(options, folder)
    return [name for name, configs in found.items() if all(map(_has_its_data, configs))]


@contextlib.contextmanager
def _as_on_the_pod(include_path: str | None) -> Iterator[Path | None]:
    """A copy of the folder with only the files that are uploaded, and no working directory."""
    from trainer.inference.tasks import loading

    with tempfile.TemporaryDirectory(prefix="meshpod-tasks-") as scratch:
        copy = Path(scratch).resolve() / "tasks"
        folder = loading.local_folder(include_path, str(copy))
        if folder and folder != copy:
            for file in files.expand(str(folder)):
                target = copy / Path(file.path).relative_to(folder)
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file.path, target)
        try:
            with contextlib.chdir(tempfile.mkdtemp(dir=scratch)):
                yield folder and copy
        except UserError as error:
            hint = f" The pod gets only what is in {copy}." * ("FileNotFound" in error.message)
            raise UserError((error.message + hint).replace(str(copy), str(include_path))) from None


def _find(options: Tasks, folder: Path | None) -> dict[str, list[dict[str, Any]]]:
    """For each name, the configs of the tasks that it stands for."""
    from trainer.inference.tasks import loading

    manager, names = loading.find(options, folder)
    index = manager.task_index

    def configs(name: Any, depth: int = 8) -> list[dict[str, Any]]:
        entry = index.get(name) if isinstance(name, str) and depth else None
        if entry is None:  # a group's member with settings of its own, which only the pod checks
            return [{}]
        if entry.cfg and "group" not in entry.cfg:
            return [entry.cfg]
        members = entry.cfg.get("task", []) if entry.cfg else sorted(entry.tags)
        return [config for member in members for config in configs(member, depth - 1)]

    if paths := [name for name in names if name not in index]:
        raise UserError(
            f"{paths[0]} will not be on the pod. Set include_path to its folder, and name its task."
        )
    return {name: configs(name) for name in names}


def _data_files(config: dict[str, Any]) -> list[str]:
    def texts(value: Any) -> list[str]:
        items = value.values() if isinstance(value, dict) else value or ()
        return [value] if isinstance(value, str) else [t for item in items for t in texts(item)]

    if config.get("dataset_path") not in _FILE_FORMATS:
        return []
    given = config.get("dataset_kwargs") or {}
    return texts([given.get("data_files"), given.get("data_dir")])


def _has_its_data(config: dict[str, Any]) -> bool:
    names = _data_files(config)
    return bool(names) and not any("://" in name for name in names)
