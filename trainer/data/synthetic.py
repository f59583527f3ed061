"""`data.train=synthetic`: tokens that need no files, for smoke jobs and for measuring speed."""

import numpy as np

from trainer.data.shuffle import hashed
from trainer.data.store import Store

PHRASES, PHRASE = 64, 16
# The lengths of the sequences that a phrase is cut into. A conversation's third is its mask.
SIDES = {"pairs": (8, 8), "chat": (8, 8, 8), "preference": (8, 4, 4)}


class SyntheticStore(Store):
    """A few fixed phrases in random order, so that a loss soon falls.

    Each document is one phrase. Where there is an input or a prompt, that is its first half.
    """

    def __init__(self, kind: str, vocab_size: int, documents: int, stream: int) -> None:
        self.name, self.kind, self.description = "synthetic", kind, {}
        self.documents, self.token_count = documents, documents * PHRASE
        self._stream, self._sides = stream, SIDES.get(kind, SIDES["pairs"])
        # Low ids are the most common, as in a real vocabulary. Id 0 often means padding.
        uniform = hashed(np.arange(PHRASES * PHRASE)) / 2.0**64
        self._phrases = ((vocab_size - 1) ** uniform).astype(np.int32).reshape(PHRASES, PHRASE)

    def tokens(self, start: int, stop: int) -> np.ndarray:
        first, skipped = divmod(start, PHRASE)
        chosen = hashed(self._stream, np.arange(first, -(-stop // PHRASE))) % np.uint64(PHRASES)
        return self._phrases[chosen].ravel()[skipped : skipped + stop - start]

    def document_start(self, document: int) -> int:
        return document * PHRASE

    def document_starts(self, first: int, stop: int) -> np.ndarray:
        return np.arange(first, stop) * PHRASE

    def lengths(self, first: int, stop: int) -> np.ndarray:
        return np.take(self._sides, np.arange(first, stop) % len(self._sides))

    def sequences(self, first: int, stop: int) -> list[np.ndarray]:
        count, skipped = len(self._sides), first % len(self._sides)
        phrases = self.tokens(first // count * PHRASE, -(-stop // count) * PHRASE)
        masks = (0, 0), (0, sum(self._sides) - PHRASE)
        rows = np.pad(phrases.reshape(-1, PHRASE), masks, constant_values=1)
        columns = np.split(rows, np.cumsum(self._sides)[:-1], axis=1)
        every = [side for sides in zip(*columns, strict=True) for side in sides]
        return every[skipped : skipped + stop - first]

    def digest(self) -> str:
        return f"synthetic-1-{self._stream}"
