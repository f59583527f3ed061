"""Typed settings: the base class, and validation errors in the user's own terms."""

import typing
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import pydantic

from trainer.errors import UserError, suggestion


class Section(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
    )


S = TypeVar("S", bound=Section)


def validate(section: type[S], values: Mapping[str, Any]) -> S:
    """Build `section`, or raise one UserError that names every bad key."""
    try:
        return section.model_validate(values)
    except pydantic.ValidationError as error:
        problems = dict.fromkeys(_explain(section, problem) for problem in error.errors())
        raise UserError("\n".join(problems)) from None


def dotted_keys(section: type[Section], prefix: str = "") -> Iterator[str]:
    """Every key of `section` as it is written on a command line."""
    for name, field in section.model_fields.items():
        kinds = typing.get_args(field.annotation) or (field.annotation,)
        nested = [kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Section)]
        if nested:
            yield from dotted_keys(nested[0], f"{prefix}{name}.")
        else:
            yield prefix + name


def _explain(section: type[Section], problem: Mapping[str, Any]) -> str:
    key = ".".join(map(str, problem["loc"]))
    value = problem["input"]
    if problem["type"] == "extra_forbidden":
        while isinstance(value, Mapping) and value:
            inner, value = next(iter(value.items()))
            key += f".{inner}"
        known = list(dotted_keys(section))
        misplaced = [name for name in known if name.split(".")[-1] == key.split(".")[-1]]
        return f"Unknown key {key}. {suggestion(key, misplaced or known)}"
    if problem["type"] == "missing":
        return f"{key} is required."
    if problem["type"] == "value_error":
        return str(problem["ctx"]["error"])
    return f"{key}={value!r}: {problem['msg']}."
