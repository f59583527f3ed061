"""Finds the class that a job names: a built-in one, or a user's as `module:Name`."""

import contextlib
import contextvars
import functools
import importlib
import inspect
import os
import re
import sys
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import pydantic

from trainer.config import jobfile
from trainer.config.schema import Section, validate
from trainer.errors import UserError, suggestion

# The registries. A module is imported only when a job names it.
FAMILIES = {
    "gpt2": "trainer.models.gpt2:Gpt2",
    "gptj": "trainer.models.gptj:GptJ",
    "gpt_neox": "trainer.models.gpt_neox:GptNeoX",
    "llama": "trainer.models.llama:Llama",
    "mistral": "trainer.models.mistral:Mistral",
    "mixtral": "trainer.models.mixtral:Mixtral",
    "qwen2": "trainer.models.qwen2:Qwen2",
    "qwen3": "trainer.models.qwen3:Qwen3",
    "qwen3_moe": "trainer.models.qwen3_moe:Qwen3Moe",
    "gemma2": "trainer.models.gemma2:Gemma2",
    "gemma3": "trainer.models.gemma3:Gemma3",
    "t5": "trainer.models.t5:T5",
    "bert": "trainer.models.bert:Bert",
}
OBJECTIVES = {
    "next_token": "trainer.objectives.next_token:NextToken",
    "pairs": "trainer.objectives.pairs:Pairs",
    "chat": "trainer.objectives.chat:Chat",
    "dpo": "trainer.objectives.dpo:Dpo",
    "masked_lm": "trainer.objectives.masked_lm:MaskedLm",
}
_REGISTRIES = {"model.family": FAMILIES, "objective": OBJECTIVES}
_DOTTED = r"[^\W\d]\w*(\.[^\W\d]\w*)*"

Options = Mapping[str, bool | int | float | str]
T = TypeVar("T")
_refusal = contextvars.ContextVar("refusal", default="")


class NotLoaded(UserError):
    """The job is well formed, but the code that it names is missing or broken."""


def checked_name(key: str, value: Any) -> str:
    """The value of the job key `key` as text, with nothing imported. A class is named too."""
    if isinstance(value, type):
        if _attribute(sys.modules.get(value.__module__), value.__qualname__) is not value:
            raise ValueError(
                f"A run finds {value.__name__} by its name. Define it at the top level of a "
                "module, and pass its newest definition."
            )
        value = f"{value.__module__}:{value.__qualname__}"
    name, registry = str(value), _REGISTRIES[key]
    if name in registry or (re.fullmatch(f"{_DOTTED}:{_DOTTED}", name) and ".py:" not in name):
        return next((short for short, path in registry.items() if path == name), name)
    raise ValueError(
        f"{key}={name:.100} is unknown. {suggestion(name, registry)} "
        "To use your own class, write module:Name, such as my_model:MyClass for my_model.py."
    )


@contextlib.contextmanager
def built_in_only(reason: str) -> Iterator[None]:
    """Within this, a user's class is refused for `reason`, and its module is not imported."""
    token = _refusal.set(reason)
    try:
        yield
    finally:
        _refusal.reset(token)


def require_allowed(key: str, name: str) -> None:
    if (reason := _refusal.get()) and name not in _REGISTRIES[key]:
        raise NotLoaded(f"{key}={name}: {reason}")


def load(key: str, name: str, base: type[T]) -> type[T]:
    """The subclass of `base` that the job key `key` names."""
    require_allowed(key, name)
    module_name, _, attributes = _REGISTRIES[key].get(name, name).partition(":")
    module = sys.modules.get(module_name) or _import(module_name, f"{key}={name}")
    if isinstance(found := _attribute(module, attributes), type) and issubclass(found, base):
        missing = [each for each in inspect.get_annotations(base) if not hasattr(found, each)]
        if missing := missing or sorted(getattr(found, "__abstractmethods__", ())):
            raise NotLoaded(f"{key}={name}: the class must define {', '.join(missing)}.")
        return found
    top = module_name.partition(".")[0]
    if top in ("trainer", "infra") and os.path.isfile(f"{top}.py"):
        raise NotLoaded(f"{key}={name}: {top} is meshpod's own package. Rename your {top}.py.")
    problem = "does not exist" if found is None else f"is not a subclass of {base.__name__}"
    where = getattr(module, "__file__", None) or module_name
    raise NotLoaded(f"{key}={name}: {attributes} in {where} {problem}.")


def refuse_code_within(folder: os.PathLike[str], job: Mapping[str, Any]) -> None:
    """A downloaded folder could pose as a run, and name a module that came with it."""
    for key, name in jobfile.flatten(job):
        if key in _REGISTRIES and ":" in str(name):
            file = Path(*str(name).partition(":")[0].split(".")).resolve()
            if file.is_relative_to(Path(folder).resolve()):
                raise NotLoaded(
                    f"{key}={name}, which would be imported from inside that folder. If you "
                    "trust the code, move it out and run this from its new folder."
                )


def with_defaults(key: str, given: Options | None, defaults: Options, owner: str) -> dict[str, Any]:
    """The options under the job key `key`. Each takes the type of its default."""
    if not isinstance(given, Mapping | None):
        raise UserError(f"{key} holds keys of its own. Write {key}.NAME=VALUE.")
    if not (given or defaults):
        return {}
    for name in given or {}:
        if name not in defaults:
            hint = suggestion(name, defaults) if defaults else "It has no options."
            raise UserError(f"{key}.{name} is not an option of {owner}. {hint}")
    fields: Any = {name: (Any if v is None else type(v), v) for name, v in defaults.items()}
    try:
        section = pydantic.create_model("Options", __base__=Section, **fields)
        return validate(section, given or {}).model_dump()
    except UserError as error:
        raise UserError(f"{key}.{error.message}") from None


def _attribute(module: Any, dotted: str) -> Any:
    return functools.reduce(lambda x, name: getattr(x, name, None), dotted.split("."), module)


def _import(module: str, setting: str) -> Any:
    # A console script does not look in the current folder, where users keep their files. The
    # folder stays on the path, since the module may import its neighbours later.
    if not module.startswith("trainer.") and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    importlib.invalidate_caches()
    try:
        return importlib.import_module(module)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
            raise NotLoaded(
                f"{setting}: there is no module {module}. Run this in the folder that holds it, "
                "or add that folder to PYTHONPATH."
            ) from None
        frames = traceback.extract_tb(error.__traceback__)[1:]
        own = [frame for frame in frames if "importlib" not in frame.filename]
        cause = "".join(traceback.format_list(own[:1]) + traceback.format_exception_only(error))
        raise NotLoaded(f"{setting}: importing {module} failed.\n{cause.rstrip()}") from error
