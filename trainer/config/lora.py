"""The `lora.*` keys of a job."""

from typing import Annotated

from pydantic import PositiveFloat, PositiveInt

from trainer.config.data import one_or_many
from trainer.config.schema import Section


class LoraConfig(Section):
    rank: PositiveInt
    """Train a LoRA adapter of this rank (`r`, `lora_r`), and freeze the model. Default: none."""
    alpha: PositiveFloat | None = None
    """The adapter's output is scaled by alpha / rank (`lora_alpha`). Default: twice the rank."""
    targets: Annotated[tuple[str, ...] | None, one_or_many] = None
    """The layers to adapt (`target_modules`), such as [query, value]. Default: all linear ones."""

    @property
    def scale(self) -> float:
        return self.alpha / self.rank if self.alpha else 2.0
