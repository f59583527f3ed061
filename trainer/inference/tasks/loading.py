"""Finds lm-eval's tasks and the user's own, and loads their data. It needs no JAX."""

import contextlib
import fnmatch
import glob
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
import datasets
import lm_eval.api.metrics  # noqa: F401  (it fills the registry)
from lm_eval.api.registry import metric_registry
from lm_eval.tasks import TaskManager
from lm_eval.tasks._factory import TaskFactory
from lm_eval.tasks._index import Entry, TaskIndex
from lm_eval.tasks._yaml_loader import load_yaml

from trainer.config.evaluation import Tasks
from trainer.errors import Failed, UserError, suggestion
from trainer.io import files, storage


class Unreachable(click.ClickException, Failed):
    """The Hub or a bucket did not deliver. Unlike a mistake, that is worth another try."""


@contextlib.contextmanager
def explained(doing: str) -> Iterator[None]:
    """A task can fail as any Python code can, and its traceback would be lm-eval's."""
    try:
        yield
    except click.ClickException:
        raise
    except StopIteration:  # all that `datasets` says about it
        raise UserError(f"Cannot {doing}: a data file is empty.") from None
    except Exception as error:
        causes = [error, *filter(None, [error.__cause__])]
        reason = ", from ".join(f"{type(cause).__name__}: {str(cause)[:600]}" for cause in causes)
        is_absent = isinstance(error, FileNotFoundError | PermissionError)
        kind = Unreachable if isinstance(error, OSError) and not is_absent else UserError
        raise kind(f"Cannot {doing}: {reason}") from error


def local_folder(include_path: str | None, scratch: str) -> Path | None:
    """A folder in a bucket is copied to `scratch`."""
    if not include_path:
        return None
    if not storage.in_bucket(include_path):
        folder = Path(include_path).expanduser().resolve()
    else:
        folder, root = Path(scratch), f"{include_path.rstrip('/')}/"
        for file in files.objects(root):
            parts = file.path.removeprefix(root).split("/")
            if parts[-1] and ".." not in parts:
                (copy := folder.joinpath(*parts)).parent.mkdir(parents=True, exist_ok=True)
                with files.open_binary(file) as source, copy.open("wb") as target:
                    shutil.copyfileobj(source, target)
    if not any(folder.rglob("*.yaml")):
        raise UserError(
            f"There is no task file in {include_path}. Name a folder of lm-eval's task files, "
            "whose names end in .yaml."
        )
    return folder


def find(options: Tasks, folder: Path | None) -> tuple[TaskManager, list[str]]:
    """The index, and the names or files in it that `options` ask for. No data is loaded."""
    wanted = options.tasks or ()
    manager = TaskManager(include_path=folder, include_defaults=False)
    # Indexing lm-eval's own thousands of files takes a while, and only these can do without them.
    if not all(_is_complete(name, manager.task_index) for name in wanted):
        manager = TaskManager(include_path=folder)
    manager._factory = _Factory(folder, bool(options.allow_code))
    names = []
    for name in wanted:
        found = [name] if name in manager.task_index else fnmatch.filter(manager.all_tasks, name)
        if not found and not _is_file(name):
            hint = suggestion(name, manager.all_tasks, "`lm_eval ls tasks` lists lm-eval's own.")
            raise UserError(f"There is no task {name}. {_unreadable(options, folder) or hint}")
        names += found or [name]
    return manager, list(dict.fromkeys(names))


def load(options: Tasks, folder: Path | None) -> Any:
    """The tasks and their groups, as `lm_eval.evaluate` takes them."""
    manager, names = find(options, folder)
    with explained(f"load {', '.join(names)}"), contextlib.ExitStack() as restore:
        # Or `datasets` reports each load to its download counter, even that of a local file.
        counter = "HF_UPDATE_DOWNLOAD_COUNTS"
        restore.callback(setattr, datasets.config, counter, getattr(datasets.config, counter))
        setattr(datasets.config, counter, False)
        return manager.load(names)


def _is_file(name: str) -> bool:
    return name.endswith((".yaml", ".yml")) and os.path.isfile(os.path.expanduser(name))


def _is_complete(name: Any, index: dict[str, Entry], depth: int = 8) -> bool:
    """Whether `index` has this task, or this group and all that it lists."""
    if not (isinstance(name, str) and name in index and depth):
        return False
    config = index[name].cfg or {}
    members = config.get("task") if "group" in config else []
    is_list = isinstance(members, list)
    return (
        bool(config) and is_list and all(_is_complete(m, index, depth - 1) for m in members or ())
    )


def _unreadable(options: Tasks, folder: Path | None) -> str | None:
    """lm-eval passes over a file that it cannot read, without a word."""
    for path in sorted(folder.rglob("[!.]*.yaml")) if folder else ():
        try:
            TaskIndex.process_cfg(load_yaml(path, resolve_func=False), path, {})
        except Exception as error:
            name = os.path.join(options.include_path or "", path.relative_to(folder or ""))
            reason = " ".join(str(error).split())[:600]
            return f"It may be the one in {name}, which is no valid task file: {reason}"
    return None


class _Factory(TaskFactory):
    def __init__(self, folder: Path | None, allow_code: bool) -> None:
        super().__init__()
        self._folder, self._allow_code = folder, allow_code

    def _build_task(self, entry: Entry, overrides: dict[str, Any] | None) -> Any:
        with explained(f"load the task {entry.name} ({entry.yaml_path})"):
            config = load_yaml(entry.yaml_path, resolve_func=False) if entry.yaml_path else {}
            config |= overrides or {}
            # Before the task's module is imported, which already runs HumanEval's executor.
            if config.get("unsafe_code"):
                require_allowed(entry.name, self._allow_code)
            roots = [Path(entry.yaml_path).parent] if entry.yaml_path else []
            if self._folder and roots and roots[0].is_relative_to(self._folder):
                _check_own_task(entry.name, config)
            beside = _with_local_data(config, [*roots, *filter(None, [self._folder])])
            return super()._build_task(entry, (overrides or {}) | beside)


def require_allowed(name: str, allow_code: bool | None) -> None:
    if not allow_code:
        raise UserError(
            f"The task {name} executes the code that the model writes, on this machine and with "
            "its credentials. To allow that, give --allow-code, or eval.allow_code=true in a job."
        )


def _check_own_task(task: str, config: dict[str, Any]) -> None:
    """The mistakes that lm-eval does not name, or finds only once the model has answered."""
    if not any(map(config.get, ("dataset_path", "custom_dataset", "class"))):
        raise UserError(f"The task {task} has no dataset_path. For a local file, set it to json.")
    if config.get("doc_to_text") is None and "class" not in config:
        raise UserError(f'The task {task} has no doc_to_text. Give its prompt, or "" for none.')
    for entry in () if config.get("process_results") else config.get("metric_list") or ():
        name = entry["metric"]
        is_function = os.sep in name
        if not (name in metric_registry or is_function or entry.get("hf_evaluate")):
            raise UserError(
                f"The task {task} has the metric {name}, which lm-eval lacks. "
                f"{suggestion(name, metric_registry)} One of `evaluate`'s needs hf_evaluate: true."
            )


def _with_local_data(config: dict[str, Any], roots: list[Path]) -> dict[str, Any]:
    """lm-eval reads a relative path from the working directory, which on a pod holds nothing."""

    def located(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: located(item) for key, item in value.items()}
        if isinstance(value, list):
            return [located(item) for item in value]
        for root in roots if isinstance(value, str) and "://" not in value else ():
            if glob.glob(value, root_dir=root, recursive=True):
                return os.path.join(glob.escape(os.fspath(root)), value)
        return value

    path, given = str(config.get("dataset_path")), config.get("dataset_kwargs") or {}
    if path in ("json", "csv", "parquet", "text", "arrow"):
        found = {key: located(given[key]) for key in ("data_files", "data_dir") if key in given}
        return {"dataset_kwargs": given | found}
    return {"dataset_path": located(path)} if path.startswith(".") else {}
