"""The `dpo.*` keys of a job."""

from pydantic import PositiveFloat

from trainer.config.schema import Section


class DpoConfig(Section):
    beta: PositiveFloat = 0.1
    """How closely DPO holds the model to its reference. Higher is closer."""
