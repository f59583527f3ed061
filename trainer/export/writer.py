"""A model as a Hugging Face folder, written one file at a time."""

import collections
import dataclasses
import hashlib
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from safetensors.numpy import save_file

from trainer.data.tokenizers import Tokenizer
from trainer.errors import UserError
from trainer.export.card import model_card
from trainer.export.tokenizer_files import exported_files, loading_class
from trainer.hf import generation_settings
from trainer.hf.source import FORMAT, TASK_KEYS, Checkpoint, Source
from trainer.hf.weights import Reader
from trainer.models.architecture import Architecture
from trainer.objectives import built_in_parent
from trainer.parallel.sharding import Rules

CHECKSUMS = "SHA256SUMS"


Tensors = Iterator[tuple[str, np.ndarray]]


def hf_tensors(architecture: Architecture, rules: Rules, read: Reader) -> Tensors:
    """Each of transformers' tensors in turn. Every process must consume the whole iterator.

    Only one of our weights is on the devices at a time, and only one of its layers is gathered.
    """
    adapter, abstract = architecture.config.adapter, architecture.abstract_weights(rules)
    locations = {name: adapter.locate(architecture.config, name) for name in abstract}
    groups = collections.defaultdict(list)
    for name, location in sorted(locations.items(), key=lambda item: item[1].part):
        groups[location.pattern].append(name)
    gather = jax.jit(lambda w, n: w if n is None else w[n], out_shardings=rules.sharding())

    def layers(pattern: str, names: list[str]) -> Tensors:
        weights, first = read({name: abstract[name] for name in names}), names[0]
        shape, stacked = architecture.unpadded_shape(first), architecture.is_stacked(first)
        unpadded, location = tuple(map(slice, shape[stacked:])), locations[first]
        experts = shape[stacked : architecture.leading_axes(first)]
        for layer in range(shape[0] if stacked else 1):
            parts = [gather(weights[name], layer if stacked else None) for name in names]
            arrays = [np.asarray(part)[unpadded] for part in parts]
            whole = side_by_side(arrays, location.groups)
            for expert in np.ndindex(experts):
                tensor = whole[expert]
                index = (layer, *expert) if stacked else expert
                yield pattern.format(*index), tensor.T if location.transposed else tensor

    for pattern, names in groups.items():
        yield from layers(pattern, names)


def side_by_side(arrays: list[np.ndarray], groups: int) -> np.ndarray:
    if len(arrays) == 1:
        return arrays[0]
    outer = arrays[0].shape[:-1]
    return np.concatenate([a.reshape(*outer, groups, -1) for a in arrays], -1).reshape(*outer, -1)


@dataclasses.dataclass(frozen=True)
class Export:
    source: Source
    architecture: Architecture
    tokenizer: Tokenizer
    dtype: str

    def write(self, tensors: Tensors, folder: Path, file_bytes: int, title: str) -> None:
        settings = self.source.generation_settings()
        if isinstance(self.source, Checkpoint) and self.source.model.spec.kind != "encoder":
            settings = settings.ending_with(self.tokenizer.eos_id)
        converted = ((name, self._converted(name, array)) for name, array in tensors)
        _write_weights(converted, folder, file_bytes)
        write_json(folder / "config.json", self._config() | settings.config)
        if settings.generation_config is not None:
            write_json(folder / generation_settings.FILE, settings.generation_config)
        self._finish(folder, title, self.architecture.parameters)

    def _finish(self, folder: Path, title: str, parameters: int) -> None:
        """Adds the tokenizer, the model card and the checksums."""
        for name, content in exported_files(self.tokenizer, self.source.model).items():
            (folder / name).write_bytes(content)
        loader = loading_class(self.tokenizer, self.source.model)
        (folder / "README.md").write_bytes(self._card(title, parameters, loader).encode())
        sums = [f"{_sha256(file)}  {file.name}\n" for file in sorted(folder.iterdir())]
        (folder / CHECKSUMS).write_bytes("".join(sums).encode())
        for file in folder.glob("*.safetensors"):  # safetensors makes them private
            shutil.copymode(folder / CHECKSUMS, file)

    def _card(self, title: str, parameters: int, loader: str) -> str:
        return model_card(title, self.source, parameters, self.dtype, loader)

    def _converted(self, name: str, array: np.ndarray) -> np.ndarray:
        dtype = jnp.dtype(self.dtype)
        if (largest := max(array.max(), -array.min())) > float(jnp.finfo(dtype).max):
            raise UserError(f"{name} reaches {largest:g}, beyond {dtype}. Use --dtype float32.")
        return np.ascontiguousarray(array, dtype)

    def _config(self) -> dict[str, Any]:
        model, tokenizer = self.architecture.config, self.tokenizer
        if model.spec.kind == "encoder":
            ids = {"pad_token_id": tokenizer.token_id("[PAD]")}
        else:
            ids = {"eos_token_id": tokenizer.eos_id}
            if model.spec.kind == "decoder":
                ids["bos_token_id"] = (*tokenizer.start_ids, tokenizer.eos_id)[0]
        task = {key: value for key, value in self.source.task.items() if key in TASK_KEYS}
        if "objective" in task:  # an export needs none of the user's code
            task["objective"] = built_in_parent(task["objective"])
        return {
            **model.adapter.write(model),
            **ids,
            "torch_dtype": self.dtype,
            "meshpod": {"format": FORMAT, **{key: value for key, value in task.items() if value}},
        }


def _write_weights(tensors: Tensors, folder: Path, limit: int) -> None:
    written: list[list[str]] = []
    pending: dict[str, np.ndarray] = {}
    total = 0

    def flush() -> None:
        save_file(pending, folder / str(len(written)), metadata={"format": "pt"})
        written.append(list(pending))
        pending.clear()

    for name, array in tensors:
        if pending and sum(held.nbytes for held in pending.values()) + array.nbytes > limit:
            flush()
        pending[name] = array
        total += array.nbytes
    flush()

    count = len(written)
    where: dict[str, str] = {}
    for number, names in enumerate(written):
        stem = f"model-{number + 1:05}-of-{count:05}" if count > 1 else "model"
        file = (folder / str(number)).rename(folder / f"{stem}.safetensors")
        where |= dict.fromkeys(names, file.name)
    if count > 1:
        index = {"metadata": {"total_size": total}, "weight_map": where}
        write_json(folder / "model.safetensors.index.json", index)


def write_json(file: Path, value: Any) -> None:
    file.write_bytes(json.dumps(value, indent=2, sort_keys=True).encode() + b"\n")


def _sha256(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
