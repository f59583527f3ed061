"""A run's LoRA adapter, in the files that peft loads."""

import collections
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from safetensors.numpy import save_file

from trainer.checkpoint.stored_weights import StoredWeights
from trainer.config.lora import is_expert
from trainer.export.card import base_model, model_card
from trainer.export.writer import Export, Tensors, side_by_side, write_json
from trainer.hf.folder import ADAPTER_CONFIG
from trainer.models.architecture import Architecture, Weights
from trainer.models.lora import peft_module
from trainer.parallel.sharding import Rules

_TASK_TYPES = {"decoder": "CAUSAL_LM", "encoder_decoder": "SEQ_2_SEQ_LM"}


def read_adapter(architecture: Architecture, rules: Rules, stored: StoredWeights) -> Weights:
    """Whole on every process, since an adapter is small."""
    assert architecture.lora
    weights: Weights = {}
    for name, shape in architecture.lora.shapes.items():  # one on the devices at a time
        like = jax.ShapeDtypeStruct(shape, "float32", sharding=rules.sharding())
        weights |= jax.device_get(stored.read({name: like}))
    return weights


def peft_tensors(architecture: Architecture, weights: Weights) -> Tensors:
    modules = _modules(architecture)
    for module, layers in modules.items():
        a, b = _factors(architecture, module, weights)
        if is_expert(architecture.config, layers[0]):
            # peft wraps the experts once for each tensor, and joins them along the rank.
            module, _, tensor = module.rpartition(".")
            is_inner = tensor != "down_proj" and f"{module}.down_proj" in modules
            module += ".base_layer" * is_inner
            a = a.transpose(0, 2, 1, 3).reshape(len(a), a.shape[2], -1)
            b = b.transpose(0, 2, 1, 3).reshape(len(b), -1, b.shape[3])
        for block in range(len(a)):
            name = f"base_model.model.{module.format(block)}"
            yield f"{name}.lora_A.weight", a[block].T
            yield f"{name}.lora_B.weight", b[block].T


class AdapterExport(Export):
    def write(self, tensors: Tensors, folder: Path, file_bytes: int, title: str) -> None:
        converted = {name: self._converted(name, array) for name, array in tensors}
        save_file(converted, folder / "adapter_model.safetensors", metadata={"format": "pt"})
        write_json(folder / ADAPTER_CONFIG, self._adapter_config())
        self._finish(folder, title, sum(array.size for array in converted.values()))

    def _card(self, title: str, parameters: int, loader: str) -> str:
        return model_card(title, self.source, parameters, self.dtype, loader, is_adapter=True)

    def _adapter_config(self) -> dict[str, Any]:
        model, lora = self.architecture.config, self.architecture.lora
        assert lora
        modules = _modules(self.architecture)
        experts = [module for module, layers in modules.items() if is_expert(model, layers[0])]
        linear = [module for module in modules if module not in experts]
        return {
            "peft_type": "LORA",
            "task_type": _TASK_TYPES.get(model.spec.kind),
            "base_model_name_or_path": base_model(self.source),
            "r": lora.config.rank,
            "lora_alpha": lora.config.effective_alpha,
            "lora_dropout": 0.0,
            "bias": "none",
            "fan_in_fan_out": not model.adapter.transposes,
            "inference_mode": True,
            "target_modules": sorted(set(self._target_names(linear))),
            **({"target_parameters": [m.split("{}.")[1] for m in experts]} if experts else {}),
        }

    def _target_names(self, adapted: list[str]) -> Iterator[str]:
        """peft matches the end of a name. The last part serves unless another module has it too."""
        model, modules = self.architecture.config, _modules(self.architecture)
        others = set(model.adapter.modules_of(model).values()) - set(adapted)
        for module in adapted:
            last = module.rpartition(".")[2]
            if any(other.endswith(f".{last}") for other in others):
                blocks = self.architecture.shapes[f"{modules[module][0]}.kernel"][0]
                yield from map(module.format, range(blocks))
            else:
                yield last


def _modules(architecture: Architecture) -> dict[str, list[str]]:
    """Each of transformers' adapted modules, and the adapted layers of ours that it holds."""
    assert architecture.lora
    modules = collections.defaultdict(list)
    for layer in architecture.lora.factors:
        modules[peft_module(architecture.config, layer)].append(layer)
    return modules


def _factors(architecture: Architecture, module: str, weights: Weights) -> tuple[Any, Any]:
    """A module's A and B. Where it joins several layers, B is zero for those not adapted."""
    model, lora = architecture.config, architecture.lora
    assert lora
    parts = [n for n in model.adapter.modules_of(model) if peft_module(model, n) == module]
    a, b = (weights[name] for name in lora.factors[_modules(architecture)[module][0]])
    columns = [
        weights[lora.factors[n][1]] if n in lora.factors else np.zeros_like(b) for n in parts
    ]
    groups = model.adapter.locate(model, f"{parts[0]}.kernel").groups
    return a, side_by_side([np.asarray(part) for part in columns], groups)
