"""Hugging Face weights into shards. A process reads only the parts that its devices hold."""

import concurrent.futures
import math
import re
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from trainer.errors import UserError
from trainer.hf.folder import ModelFolder, read_json
from trainer.hf.source import Published
from trainer.hf.tensors import FLOATS, Tensor, safetensors_in
from trainer.hf.torch_files import torch_tensors_in
from trainer.io.hub_copies import WEIGHT_FILES
from trainer.models.architecture import Architecture
from trainer.models.decoder import INIT_STD

Box = tuple[range, ...]

_READERS = 4
_ELEMENTS_A_READ = 2**21
_ALIGNMENT = 64  # a CPU device takes over an array that is aligned so, instead of copying it


class _Piece(NamedTuple):
    """A view into a file, in our orientation, and its place in one of our weights."""

    tensor: Tensor
    place: tuple[int, ...]  # its layer and its expert, as far as the weight has them
    column: int  # its first

    def fill(self, shards: dict[Box, np.ndarray]) -> None:
        columns = range(self.column, self.column + self.tensor.shape[-1])
        parts: dict[Box, np.ndarray] = {}
        for box, shard in shards.items():
            leading = list(zip(self.place, box, strict=False))
            wanted = range(len(columns))[_within([box[-1]], [columns])[0]]
            if wanted and all(number in side for number, side in leading):
                held = shard[tuple(side.index(number) for number, side in leading)]
                part = held[..., _within([columns], [box[-1]])[0]]
                parts[(*box[len(leading) : -1], wanted)] = part
        if parts:
            _distribute(self.tensor, parts)


class Importer:
    """Checks the files against the architecture at once, and then reads a weight at a time."""

    def __init__(self, source: Published, architecture: Architecture) -> None:
        self._source, self._architecture = source, architecture
        self._adapter = adapter = architecture.config.adapter
        self._found = {adapter.respell(n): t for n, t in _tensors(source.folder).items()}
        self._unused = {n for n in self._found if not re.search(adapter.not_weights, n)}
        self._pieces = {name: self._find(name) for name in architecture.own_weights}
        self.absent = [name for name, pieces in self._pieces.items() if not pieces]
        self._require_all_used()

    def read(self, name: str, like: jax.ShapeDtypeStruct) -> jax.Array:
        if name in self.absent:
            random = np.random.default_rng(zlib.crc32(name.encode()))
            fresh = random.normal(0, INIT_STD if len(like.shape) > 1 else 0, like.shape)
            return jax.make_array_from_callback(
                like.shape, like.sharding, fresh.astype(like.dtype).__getitem__
            )
        boxes = {
            device: tuple(range(n)[side] for n, side in zip(like.shape, index, strict=True))
            for device, index in like.sharding.addressable_devices_indices_map(like.shape).items()
        }
        shards = {box: _aligned_zeros(box, like.dtype) for box in set(boxes.values())}

        with concurrent.futures.ThreadPoolExecutor(_READERS) as pool:
            list(pool.map(lambda piece: piece.fill(shards), self._pieces[name]))
        placed = [jax.device_put(shards[box], device) for device, box in boxes.items()]
        array = jax.make_array_from_single_device_arrays(like.shape, like.sharding, placed)
        return array.block_until_ready()

    def _find(self, weight: str) -> list[_Piece]:
        adapter, architecture = self._adapter, self._architecture
        location = adapter.locate(architecture.config, weight)
        shape, leading = architecture.unpadded_shape(weight), architecture.leading_axes(weight)
        *outer, columns = shape[leading:]
        expected = (*outer, columns * location.parts)[:: -1 if location.transposed else 1]
        run, pieces = columns // location.groups, []
        for index in np.ndindex(shape[:leading]):
            name = adapter.respell(location.pattern.format(*index))
            if not (spelling := next(iter(self._spellings(name)), None)):
                if weight.partition(".")[0] in adapter.optional:
                    return []
                raise self._refusal(f"have no {location.pattern.format(*index)}")
            tensor = self._found[spelling]
            self._unused.discard(spelling)
            if tensor.kind not in FLOATS:
                raise UserError(
                    f"{self._source.name} stores {name} as {tensor.kind}. Use weights that are "
                    "not quantised."
                )
            if tensor.shape != expected:
                raise self._refusal(f"have {name} as {tensor.shape}, not {expected}")
            tensor = tensor.transposed() if location.transposed else tensor
            for group in range(location.groups):
                first = (group * location.parts + location.part) * run
                view = tensor.part((*map(range, outer), range(first, first + run)))
                pieces.append(_Piece(view, index, group * run))
        return pieces

    def _spellings(self, name: str) -> list[str]:
        """The tensors that can serve as `name`: a file may keep any one of several tied ones."""
        copies = self._adapter.copies
        names = [name, *(copy for copy, original in copies.items() if original == name)]
        if self._source.config.get("tie_word_embeddings") and name in copies:
            names.append(copies[name])
        return [name for name in names if name in self._found]

    def _require_all_used(self) -> None:
        for name in sorted(self._unused):
            if name not in self._adapter.copies:
                raise self._refusal(f"have {name}, which this architecture has no place for")
            original = self._spellings(self._adapter.copies[name])[0]
            if not np.array_equal(_corner(self._found[name]), _corner(self._found[original])):
                raise UserError(
                    f"The config.json of {self._source.name} ties {name} to {original}, but they "
                    "differ. If they are meant to, set tie_word_embeddings to false there."
                )

    def _refusal(self, problem: str) -> UserError:
        return UserError(
            f"The weights of {self._source.name} {problem}. Use the files of a "
            f"{self._adapter.model_class}, with the config.json that they were saved with."
        )


def _tensors(folder: ModelFolder) -> dict[str, Tensor]:
    found = folder.first(WEIGHT_FILES)
    if found is None:
        raise UserError(f"{folder.name} has no weights. It needs {' or '.join(WEIGHT_FILES)}.")
    kind, file = found
    read = safetensors_in if "safetensors" in kind else torch_tensors_in
    if not kind.endswith(".json"):
        return read(file)
    tensors: dict[str, Tensor] = {}
    for name in sorted(set(map(str, read_json(file).get("weight_map", {}).values()))):
        if not re.fullmatch(r"\w[\w.-]*", name) or not (shard := folder.first([name])):
            raise UserError(f"{folder.name} lacks {name}, which {kind} lists. Copy it again.")
        tensors |= read(shard[1])
    return tensors


def _distribute(tensor: Tensor, shards: dict[Box, np.ndarray]) -> None:
    """Read once what covers all `shards`. Padding of the vocabulary stays zero."""
    cover = [_covering(sides) for sides in zip(*shards, strict=True)]
    outer = int(np.argmax(tensor.strides))
    whole = cover[outer]
    step = max(1, _ELEMENTS_A_READ // max(1, tensor.strides[outer]))
    for start in range(whole.start, whole.stop, step):
        cover[outer] = range(start, min(start + step, whole.stop))
        content = tensor.part(cover).read()
        for box, shard in shards.items():
            piece = content[_within(box, cover)]
            target = shard[_within(cover, box)]
            target[tuple(map(slice, piece.shape))] = piece


def _within(inner: Sequence[range], outer: Sequence[range]) -> tuple[slice, ...]:
    """The part of `inner` that lies in `outer`, as an index into the latter."""
    sides = zip(inner, outer, strict=True)
    return tuple(slice(max(0, i.start - o.start), max(0, i.stop - o.start)) for i, o in sides)


def _covering(sides: Sequence[range]) -> range:
    return range(min(side.start for side in sides), max(side.stop for side in sides))


def _corner(tensor: Tensor) -> np.ndarray:
    if tensor.kind not in FLOATS:
        return np.empty(0)
    return tensor.part([range(64)] * len(tensor.shape)).read()


def _aligned_zeros(box: Box, dtype: np.dtype) -> np.ndarray:
    shape = tuple(map(len, box))
    memory = np.zeros(math.prod(shape) * dtype.itemsize + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, offset=-memory.ctypes.data % _ALIGNMENT)
