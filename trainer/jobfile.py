"""The layers that make up a job: recipes, YAML files and KEY=VALUE words."""

import copy
import json
import os
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from trainer.errors import UserError, suggestion

RECIPES = Path(__file__).parent / "recipes"

# Ways to say one thing. Setting one in a later layer drops the others.
_ALTERNATIVES = (
    ("batch", "batch_per_device", "tokens_per_batch"),
    ("steps", "samples"),
    ("optimizer.warmup_steps", "optimizer.warmup_fraction"),
    ("optimizer.decay_steps", "optimizer.decay_samples"),
)
# These values are replaced whole: their keys are the user's own, such as paths with dots.
_WHOLE_VALUES = ("data.train", "data.validation")


def recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(RECIPES.glob("*.yaml"))}


def recipe_for(model: str) -> str | None:
    """A recipe that starts from this published model, and so states its sizes."""
    return next((name for name in recipes() if read(name).get("init_from") == model), None)


def read(job: str | Mapping[str, Any], _chain: tuple[str, ...] = ()) -> dict[str, Any]:
    """The nested values of `job`, laid over those of its `base`."""
    if isinstance(job, str):
        if job in _chain:
            raise UserError(f"A job is its own base: {' -> '.join((*_chain, job))}.")
        _chain += (job,)
    values = dict(_read_file(job) if isinstance(job, str) else job)
    base = values.pop("base", None)
    if base is None:
        return merge({}, values)
    base = str(base)
    is_relative = base not in recipes() and "://" not in base and not os.path.isabs(base)
    if isinstance(job, str) and is_relative:
        base = posixpath.join(os.path.dirname(job), base.removeprefix("./"))
    return merge(read(base, _chain), values)


def parse_overrides(words: Sequence[str]) -> dict[str, Any]:
    """Values stay text, for the key's type to interpret, except `null`, `[a, b]` and `{a: b}`."""
    changes: dict[str, Any] = {}
    for word in words:
        key, equals, text = word.partition("=")
        if not (key and equals and text):
            raise UserError(f"{word!r} is not KEY=VALUE. Write it like steps=100.")
        changes[key] = text
        if text == "null" or text[0] + text[-1] in ("[]", "{}"):
            changes[key] = _parse_yaml(text, word)
    return changes


def merge(values: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Lay nested or dotted `changes` over `values`. None removes a key."""
    flat = dict(flatten(changes))
    dropped: dict[str, None] = {}
    for group in _ALTERNATIVES:
        given = [key for key in group if flat.get(key) is not None]
        if len(given) > 1:
            raise UserError(f"{' and '.join(given)} say the same thing. Keep one.")
        if given:
            dropped |= dict.fromkeys(group)
    merged = copy.deepcopy(dict(values))
    for key, value in (dropped | flat).items():
        *parents, leaf = key.split(".")
        section = merged
        for parent in parents:
            if not isinstance(section.get(parent), dict):
                section[parent] = {}
            section = section[parent]
        if value is None:
            section.pop(leaf, None)
        else:
            section[leaf] = value
    return merged


def flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping) and key not in _WHOLE_VALUES:
            yield from flatten(value, f"{key}.")
        else:
            yield key, value


def _read_file(job: str) -> Mapping[str, Any]:
    if job in recipes():
        content = recipes()[job].read_bytes()
    else:
        from trainer import storage  # slow to import, and recipes do not need it

        found = storage.read(storage.path(job))
        if found is None:
            nearest = suggestion(os.path.basename(job), recipes())
            raise UserError(f"{job} is neither a file nor a recipe. {nearest}")
        content = found
    try:
        values = json.loads(content)  # YAML 1.1 misreads some JSON: tabs, and escaped emoji
    except ValueError:
        values = _parse_yaml(content, job)
    if not isinstance(values, dict):
        raise UserError(f"{job} must hold keys and values, such as `base: tiny` and `steps: 100`.")
    return values


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, of which PyYAML would silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = []
        for key, _ in node.value:
            if key.value in seen:
                raise yaml.MarkedYAMLError(
                    problem=f"{key.value} is given twice", problem_mark=key.start_mark
                )
            seen.append(key.value)
        return super().construct_mapping(node, deep)


def _parse_yaml(content: str | bytes, source: str) -> Any:
    try:
        return yaml.load(content, _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(f"{source}, line {line}: not valid YAML: {error.problem}.") from None
    except yaml.YAMLError:
        raise UserError(f"{source} is not YAML text. Save it as UTF-8.") from None
