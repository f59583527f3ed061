"""Supervised fine-tuning on input/target pairs, with the loss on the targets."""

import functools
import itertools

import numpy as np

from trainer.config.job import Job
from trainer.data.dataset import Example, Fill, Shapes, Source
from trainer.data.store import Store
from trainer.data.tokenizers import Tokenizer
from trainer.io.console import say
from trainer.objectives import Objective, arrays
from trainer.objectives.packing import ARRAYS, pack, place


class Pairs(Objective):
    description = "input/target pairs, with loss on the target"
    model_kinds = ("decoder", "encoder_decoder")
    data_kinds = ("pairs",)
    data_keys = ("pack",)

    def shapes(self) -> Shapes:
        shapes = arrays((self.job.sequence_length,), *ARRAYS)
        if length := self.job.encoder_length:
            shapes |= arrays((length,), "encoder_tokens", "encoder_segments")
        return shapes

    def examples(
        self, store: Store, documents: range, tokenizer: Tokenizer, training: bool
    ) -> Source:
        pairs = PairExamples(store, documents, self.job, tokenizer)
        if pairs.truncated and training:
            counts = f"{pairs.truncated:,} of {len(documents):,}"
            say(f"{store.name}: {counts} pairs are truncated to fit a sequence.")
        return pairs


class PairExamples:
    """Neighbouring input/target pairs, packed as many to a sequence as fit."""

    def __init__(self, store: Store, documents: range, job: Job, tokenizer: Tokenizer) -> None:
        self._store, self._length, self._encoder = store, job.sequence_length, job.encoder_length
        self._end = np.array([tokenizer.eos_id])
        self._begin = np.array(tokenizer.start_ids, np.int64)
        lengths = store.lengths(2 * documents.start, 2 * documents.stop)
        inputs, targets = lengths.astype(np.int64).reshape(-1, 2).T
        if self._encoder:
            sides = [(inputs + 1, self._encoder), (targets + 1, self._length)]
        else:
            sides = [(len(self._begin) + inputs + targets, self._length)]
        self.truncated = int(np.any([needed > room for needed, room in sides], axis=0).sum())
        firsts = pack(sides) if job.data.pack else np.arange(len(documents) + 1)
        self._firsts = documents.start + firsts

    def __len__(self) -> int:
        return len(self._firsts) - 1

    def fetch(self, first: int, stop: int) -> list[Fill]:
        bounds = (2 * self._firsts[first : stop + 1]).tolist()
        sides = self._store.sequences(bounds[0], bounds[-1])
        fill = self._fill_encoder_decoder if self._encoder else self._fill_decoder
        return [
            functools.partial(fill, sides[begin - bounds[0] : end - bounds[0]])
            for begin, end in itertools.pairwise(bounds)
        ]

    def _fill_encoder_decoder(self, sides: list[np.ndarray], example: Example, seed: int) -> None:
        encoder_at = at = 0
        for segment, (source, target) in enumerate(zip(sides[::2], sides[1::2], strict=True), 1):
            source = np.concatenate([source[: len(example["encoder_tokens"]) - 1], self._end])
            span = slice(encoder_at, encoder_at := encoder_at + len(source))
            example["encoder_tokens"][span], example["encoder_segments"][span] = source, segment
            ids = np.concatenate([[0], target[: self._length - 1], self._end])
            at = place(example, at, segment, ids, given=1)

    def _fill_decoder(self, sides: list[np.ndarray], example: Example, seed: int) -> None:
        at, room = 0, self._length - len(self._begin)
        for segment, (source, target) in enumerate(zip(sides[::2], sides[1::2], strict=True), 1):
            # When both cannot fit, each has a claim to half. The input loses its start.
            source = source[-max(room - len(target), room // 2, 1) :]
            target = target[: max(room - len(source), 0)]
            ids = np.concatenate([self._begin, source, target, self._end])
            at = place(
                example, at, segment, ids[-self._length - 1 :], len(self._begin) + len(source)
            )
