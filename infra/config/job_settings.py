"""The keys of one entry in a stack's queue. A section's keys are its `trainer` command's flags."""

import json
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from packaging.requirements import InvalidRequirement, Requirement
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from infra.config.fields import Image, SecretName, Text, Variable, like
from trainer.config import jobfile
from trainer.config.data import Reading, one_or_many
from trainer.config.evaluation import Tasks
from trainer.config.schema import Section

KINDS = ("train", "prepare", "eval", "sample", "export", "command")


def _requirement(text: str) -> str:
    try:
        Requirement(text)
    except InvalidRequirement:
        raise ValueError(
            f"requirements: {text!r} is not a package, such as einops==0.8.1. List each one."
        ) from None
    return text


def as_text(value: Any) -> str:
    """As it is written after KEY= on a command line."""
    return value if isinstance(value, str) else json.dumps(value)


def as_flags(options: Mapping[str, Any]) -> list[str]:
    """A section's keys as its command's options."""
    words = []
    for key, value in options.items():
        flag = key.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            words += [
                f"--{flag}={each}" for each in (value if isinstance(value, tuple) else [value])
            ]
    return words


def _as_words(overrides: dict[str, Any]) -> dict[str, str]:
    return {key: as_text(value) for key, value in jobfile.flatten(overrides)}


def _argument(value: Any) -> Any:
    if value is None or isinstance(value, bool | Mapping | list):
        raise ValueError("command: YAML does not read one of the arguments as text. Quote it.")
    return value


def _words(value: Any) -> Any:
    if isinstance(value, str):
        raise ValueError(
            "command is a list of words, as in [python, train.py], because no shell reads it. "
            "For a shell, write [bash, -c, TEXT]."
        )
    return value


JobName = Annotated[
    str,
    like(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}", "a job's name: letters, digits, and any of _ . -"),
]
Paths = Annotated[tuple[Annotated[str, Field(min_length=1)], ...], one_or_many]
Words = Annotated[tuple[Annotated[str, BeforeValidator(_argument)], ...], BeforeValidator(_words)]


class SampleSettings(Section):
    model: str | None = None
    """What to sample from. Default: the job's run; in a queue, each run that it comes `after`."""
    prompt: str | None = None
    """One input."""
    input: str | None = None
    """A file of inputs."""
    output: str | None = None
    """A file in the stack's bucket. Default: one in `samples/`."""
    samples: PositiveInt | None = None
    """As `trainer sample --samples`."""
    top_k: NonNegativeInt | None = None
    """As `--top-k`."""
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    """As `--top-p`."""
    temperature: NonNegativeFloat | None = None
    """As `--temperature`."""
    max_tokens: PositiveInt | None = None
    """As `--max-tokens`."""
    seed: NonNegativeInt | None = None
    """As `--seed`."""
    chat: bool | None = None
    """As `--chat`: answer each input through the model's chat template."""
    system: str | None = None
    """As `--system`."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.prompt is None) == (self.input is None):
            raise ValueError("Set either sample.prompt or sample.input.")
        if self.system is not None and not self.chat:
            raise ValueError("sample.system is part of a conversation. Set sample.chat: true.")
        return self


class PrepareSettings(Reading):
    input: Paths = Field(min_length=1)
    """Files, folders, globs or `hf:NAME`."""
    tokenizer: str
    """A tokenizer's file, folder or Hugging Face id, or `bytes`."""
    output: str | None = None
    """A prefix in the stack's bucket. Default: `data/NAME`."""
    kind: Literal["text", "pairs", "masked", "chat", "preference"] | None = None
    """As `trainer prepare --kind`."""
    chat_template: str | None = None
    """As `--chat-template`."""
    join_pairs: bool | None = None
    """As `--join-pairs`."""
    overwrite: bool = False
    """Replace other data at that prefix."""


class _OfModel(Section):
    model: str | None = None
    """A run, an export or a Hugging Face id. Default: each run that the job comes `after`."""
    step: PositiveInt | None = None
    """A run's step. Default: the newest."""
    overrides: Annotated[dict[str, Any], AfterValidator(_as_words)] = Field(default_factory=dict)
    """Job keys to change, as the command's `KEY=VALUE` words do."""


class EvalSettings(Tasks, _OfModel):
    data: Paths = ()
    """Raw or prepared data."""
    part: Literal["validation", "test"] | None = None
    """Instead of `data`, the part of its own data that the run held out."""
    log_samples: bool = False
    """With `tasks`, add each prompt and answer to the output."""
    output: str | None = None
    """A JSON file in the stack's bucket. Default: `evals/NAME.json`."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if bool(self.data) + bool(self.part) + bool(self.tasks) != 1:
            raise ValueError("Set exactly one of eval.tasks, eval.data or eval.part.")
        for key in () if self.tasks else (*Tasks.model_fields, "log_samples"):
            if getattr(self, key):
                raise ValueError(f"eval.{key} applies to eval.tasks. Remove it.")
        return self


class ExportSettings(_OfModel):
    output: str | None = None
    """A folder in the stack's bucket, or `hf:OWNER/NAME`. Default: `exports/NAME`."""
    dtype: Literal["float32", "bfloat16", "float16"] | None = None
    """As `trainer export --dtype`."""
    file_mb: Annotated[float, Field(gt=0, le=50_000)] | None = None
    """As `--file-mb`."""
    overwrite: bool = False
    """Replace a model that this job did not write."""
    public: bool = False
    """As `--public`."""
    adapter: bool = False
    """As `--adapter`: write only the run's LoRA adapter, for peft."""


class JobSettings(Section):
    name: JobName
    """It names the job in commands, and its output."""
    train: Any = None
    """What the stack's `job` setting takes. The run is `runs/NAME`, unless it sets `output`."""
    prepare: PrepareSettings | None = None
    eval: EvalSettings | None = None
    sample: SampleSettings | None = None
    export: ExportSettings | None = None
    command: Words | None = Field(default=None, min_length=1)
    """A program and its arguments, to run on every host. Its output is `runs/NAME`."""
    after: Annotated[tuple[JobName, ...], one_or_many] = ()
    """Earlier jobs or sweeps that must finish first. Those whose output it reads are implied."""
    sweep: dict[str, Any] = Field(default_factory=dict)
    """A list of values for each key. Every combination is a job: `NAME-0`, `NAME-1` and so on."""
    code: str | None = None
    """A folder to upload, which is the job's working directory."""
    requirements: Annotated[
        tuple[Annotated[str, AfterValidator(_requirement)], ...], one_or_many
    ] = ()
    """Packages for pip to add to the image."""
    image: Image | None = None
    """An image for this job alone. A `command` can run in any image."""
    environment: dict[Variable, Text] = Field(default_factory=dict)
    """Variables, laid over the stack's."""
    secrets: dict[Variable, SecretName] = Field(default_factory=dict)
    """Variables from Secret Manager, laid over the stack's."""
    max_hours: PositiveFloat | None = None
    """This job's own limit. Default: the stack's, as for the next two."""
    max_dollars: PositiveFloat | None = None
    """This job's own limit."""
    stall_minutes: PositiveFloat | None = None
    """This job's own limit."""

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if len(given := [kind for kind in KINDS if getattr(self, kind) is not None]) != 1:
            found = f"It has {' and '.join(given)}. " if given else ""
            raise ValueError(f"{found}Give it exactly one of {', '.join(KINDS)}.")
        if not isinstance(self.train, str | Mapping | None):
            raise ValueError("train must be a recipe's name, a YAML file, or keys and values.")
        if self.command and not re.fullmatch(r"[^\s=]+|[./].*", self.command[0]):
            raise ValueError(f"command: {self.command[0]!r} is not a program. Give one word each.")
        if self.prepare and (self.code or self.image):
            raise ValueError("prepare runs on the control VM, which takes no code or image.")
        if both := self.environment.keys() & self.secrets.keys():
            raise ValueError(f"{min(both)} is in both environment and secrets. Keep one.")
        return self

    @property
    def kind(self) -> str:
        return next(kind for kind in KINDS if getattr(self, kind) is not None)
