"""The `eval.*` keys of a job, and the options of `trainer eval --tasks`."""

from typing import Annotated

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from trainer.config.data import one_or_many
from trainer.config.schema import Section


class Tasks(Section):
    tasks: Annotated[tuple[str, ...] | None, one_or_many] = None
    """Tasks or groups of lm-evaluation-harness, as a list or with commas between them."""
    include_path: str | None = None
    """A folder of your own task files, local or `gs://`."""
    limit: PositiveFloat | None = None
    """Score only the first so many examples of each task. Below 1, it is a share of them."""
    num_fewshot: NonNegativeInt | None = None
    """Few-shot examples in each prompt. Default: the task's own number."""
    chat: bool | None = None
    """Put each task's prompts through the chat template (`apply_chat_template`)."""
    system: str | None = None
    """A system prompt for the tasks (`system_instruction`)."""
    allow_code: bool | None = None
    """Allow tasks that execute the code that the model writes (`confirm_run_unsafe_code`)."""

    @field_validator("tasks")
    @classmethod
    def _split_at_commas(cls, given: tuple[str, ...] | None) -> tuple[str, ...] | None:
        names = (name.strip() for part in given or () for name in part.split(","))
        return tuple(dict.fromkeys(filter(None, names))) or None

    @field_validator("limit")
    @classmethod
    def _count_or_share(cls, limit: float | None) -> float | None:
        if limit and limit > 1 and limit % 1:
            raise ValueError(f"limit={limit} is neither a whole number nor a share below 1.")
        return limit


class EvalConfig(Tasks):
    every: NonNegativeInt = 100
    """Steps between validations (`eval_steps`), or 0 for none. One also follows the last step."""
    batches: PositiveInt | None = None
    """Batches in a validation, sampled across the data; at least one per corpus. Default: all."""
    tasks_every: PositiveInt | None = None
    """Steps between runs of `eval.tasks`. Default: they run only after the last step."""
    sequence_length: PositiveInt | None = None
    """The most tokens that the model reads in `eval.tasks`. Default: its whole context."""
