"""The `lora.*` keys of a job, and the layers that they select."""

import re
from collections.abc import Collection
from typing import Annotated

from pydantic import PositiveFloat, PositiveInt, field_validator

from trainer.config.data import one_or_many
from trainer.config.model import ModelConfig
from trainer.config.schema import Section
from trainer.errors import UserError, suggestion

_EVERY_LINEAR = "all-linear"  # peft's word for the default


class LoraConfig(Section):
    rank: PositiveInt
    """Train a LoRA adapter of this rank (`r`, `lora_r`), and freeze the model. Default: none."""
    alpha: PositiveFloat | None = None
    """The adapter's output is scaled by alpha / rank (`lora_alpha`). Default: twice the rank."""
    targets: Annotated[tuple[str, ...] | None, one_or_many] = None
    """The layers to adapt (`target_modules`). Default: the blocks' linear ones, except experts."""

    @field_validator("targets")
    @classmethod
    def _names(cls, targets: tuple[str, ...] | None) -> tuple[str, ...] | None:
        if targets == ():
            raise ValueError("lora.targets is empty. Name a layer, or set lora.targets=null.")
        return targets and tuple(name.strip() for each in targets for name in each.split(","))

    @property
    def effective_alpha(self) -> float:
        return self.alpha or 2.0 * self.rank

    @property
    def scale(self) -> float:
        return self.effective_alpha / self.rank

    def select(self, model: ModelConfig, layers: Collection[str]) -> list[str]:
        """Those of `layers` that a target names, by a part of our name or of transformers'."""
        theirs = model.adapter.modules_of(model) if model.spec.hf else {}
        names = {n: f".{n}. .{theirs.get(n, n)}.".replace(".{}", "") for n in layers}
        for name in layers:
            if is_expert(model, name):  # Mixtral's files say w1, but peft's users say gate_proj
                names[name] += f" .{name.rpartition('.')[2]}_proj."
        chosen: set[str] = set()
        for target in self.targets or (_EVERY_LINEAR,):
            if target == _EVERY_LINEAR:
                chosen.update(name for name in layers if not is_expert(model, name))
            elif found := [name for name in layers if f".{target}." in names[name]]:
                chosen.update(found)
            else:
                last = sorted({*re.findall(r"(\w+)\.(?: |$)", " ".join(names.values()))})
                listed = f"Choose from {', '.join(last)}, or a group such as attention or mlp."
                raise UserError(
                    f"lora.targets={target:.100} matches no linear layer in the blocks of a "
                    f"{model.family} model. {suggestion(target, last, listed)}"
                )
        return [name for name in layers if name in chosen]


def is_expert(model: ModelConfig, layer: str) -> bool:
    return bool(model.experts) and layer in ("blocks.mlp.gate", "blocks.mlp.up", "blocks.mlp.down")
