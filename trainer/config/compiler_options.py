"""The job key `compiler_options`: XLA's options by name, each with a value of its own type."""

import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator

OptionValue = bool | int | float | str
UNSET = "unset"  # as an option's value, it leaves that option to the compiler


def _typed_options(options: Any) -> dict[str, OptionValue] | None:
    """An override's value is text, and XLA wants the option's own type."""
    example = "compiler_options.xla_tpu_scoped_vmem_limit_kib=98304"
    if not isinstance(options, Mapping | None):
        raise ValueError(f"compiler_options maps XLA's options to values. Write {example}.")
    typed = {}
    for name, value in (options or {}).items():
        if not re.fullmatch(r"[A-Za-z]\w*", str(name)) or not isinstance(value, OptionValue):
            raise ValueError(
                f"compiler_options.{name} needs a name without dashes and a single value, "
                f"as in {example}."
            )
        typed[name] = _from_text(value) if isinstance(value, str) else value
    return typed or None


def _from_text(text: str) -> OptionValue:
    if re.fullmatch(r"-?[0-9]+", text):
        return int(text)
    if re.fullmatch(r"-?[0-9]*\.[0-9]+([eE][-+][0-9]+)?", text):
        return float(text)
    return {"true": True, "false": False}.get(text.lower(), text)


CompilerOptions = Annotated[dict[str, OptionValue] | None, BeforeValidator(_typed_options)]
