"""Sequence packing: several examples to a sequence, each a segment that attends only to itself."""

import abc
import functools
import itertools
from typing import ClassVar

import numpy as np

from trainer.config.job import Job
from trainer.data.dataset import Example, Fill
from trainer.data.prepare import NOUNS
from trainer.data.records import FIELDS
from trainer.data.store import Store
from trainer.io.console import say

ARRAYS = "tokens", "targets", "weights", "segments", "positions"
Document = list[np.ndarray]  # its stored sequences


class PackedExamples(abc.ABC):
    """Neighbouring documents, as many to a sequence as fit, without those that never can."""

    most_documents: ClassVar[int | None] = None
    """In one sequence."""

    def __init__(self, store: Store, documents: range, job: Job, training: bool) -> None:
        self._store, self._fields = store, len(FIELDS[store.kind])  # type: ignore[index]
        self.length = job.sequence_length
        lengths = store.lengths(self._fields * documents.start, self._fields * documents.stop)
        least, needed, whole = self.sizes(lengths.astype(np.int64).reshape(-1, self._fields))
        kept = np.flatnonzero(least <= self.length)
        self.dropped = len(documents) - len(kept)
        self.truncated = int(np.count_nonzero(needed[kept] > self.length))
        most = (self.most_documents or self.length) if job.data.pack else 1
        self._firsts = pack([(whole[kept], self.length), (np.ones_like(kept), most)])
        self._kept = documents.start + kept
        if self.truncated or self.dropped:
            say(
                f"{store.name}: of {len(documents):,} {'' if training else 'held-out '}"
                f"{NOUNS[store.kind]}, {self.truncated:,} are truncated to fit a sequence, and "
                f"{self.dropped:,} are dropped because the prompt alone fills one. The longest "
                f"needs sequence_length={needed.max()}."
            )

    @abc.abstractmethod
    def sizes(self, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The positions that each document needs to score one token, to score all, and in all."""

    @abc.abstractmethod
    def fill(self, documents: list[Document], example: Example, seed: int) -> None: ...

    def __len__(self) -> int:
        return len(self._firsts) - 1

    def fetch(self, first: int, stop: int) -> list[Fill]:
        bounds, fields = self._firsts[first : stop + 1], self._fields
        wanted = fields * self._kept[bounds[0] : bounds[-1]]
        sequences = self._store.sequences(wanted.item(0), wanted.item(-1) + fields)
        documents = [sequences[at : at + fields] for at in (wanted - wanted[0]).tolist()]
        spans = itertools.pairwise((bounds - bounds[0]).tolist())
        return [functools.partial(self.fill, documents[begin:end]) for begin, end in spans]


def place(example: Example, at: int, segment: int, ids: np.ndarray, given: int) -> int:
    """Write one segment, whose first `given` ids are not predicted. Return where it ends."""
    end = at + len(ids) - 1
    example["tokens"][at:end], example["targets"][at:end] = ids[:-1], ids[1:]
    example["segments"][at:end], example["positions"][at:end] = segment, np.arange(end - at)
    example["weights"][at + given - 1 : end] = 1
    return end


def pack(sides: list[tuple[np.ndarray, int]]) -> np.ndarray:
    """The first item of each example, and one more for the end. Any side can fill up first."""
    reach = []  # for an example that starts at each item, the first item that does not fit
    for needed, room in sides:
        totals = np.concatenate([[0], np.cumsum(np.minimum(needed, room))])
        reach.append(totals.searchsorted(totals[:-1] + room, side="right") - 1)
    following = np.min(reach, axis=0)
    firsts = [0]
    while firsts[-1] < len(following):
        firsts.append(following.item(firsts[-1]))
    return np.array(firsts)
