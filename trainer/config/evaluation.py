"""The `eval.*` keys of a job."""

from pydantic import NonNegativeInt, PositiveInt

from trainer.config.schema import Section


class EvalConfig(Section):
    every: NonNegativeInt = 100
    """Steps between validations (`eval_steps`), or 0 for none. One also follows the last step."""
    batches: PositiveInt | None = None
    """Batches in a validation, sampled across the data; at least one per corpus. Default: all."""
