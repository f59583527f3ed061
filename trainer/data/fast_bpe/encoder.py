"""Sends each text to gigatoken, or to `tokenizers` if its ids might differ."""

import itertools
import re
import unicodedata
from collections.abc import Sequence

import numpy as np
import tokenizers

from trainer.data.fast_bpe.characters import Characters
from trainer.data.fast_bpe.engine import Engine
from trainer.data.fast_bpe.translation import Translation


class Encoder:
    """A faster equivalent of `reference`. Safe to call from many threads."""

    def __init__(self, reference: tokenizers.Tokenizer, translation: Translation) -> None:
        self._reference, self._normalizes = reference, translation.normalizes
        self._characters, self._engine = Characters(translation), Engine(translation.json)
        withheld = "|".join(map(re.escape, translation.withheld_tokens))
        self._withheld = re.compile(withheld) if withheld else None

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        divided = list(map(self.parts, texts))
        fast = iter(self._engine.encode([part for parts in divided for part in parts]))
        doubtful = [text for text, parts in zip(texts, divided, strict=True) if not parts]
        slow = iter(self._reference.encode_batch_fast(doubtful, add_special_tokens=False))
        encoded = []
        for parts in divided:
            if len(parts) == 1:
                encoded.append(next(fast))
            elif parts:
                encoded.append(np.concatenate(list(itertools.islice(fast, len(parts)))))
            else:
                encoded.append(np.array(next(slow).ids, np.int32))
        return encoded

    def parts(self, text: str) -> list[str]:
        """The texts whose ids from gigatoken add up to those of `text`, or none if in doubt."""
        cuts = self._characters.cuts(text)
        if (
            cuts is None
            or (self._withheld and self._withheld.search(text))
            # The libraries' NFC differ, but no version of Unicode changes a text that is in NFC.
            or (self._normalizes and not (text.isascii() or unicodedata.is_normalized("NFC", text)))
        ):
            return []
        return re.split(f"([{cuts}])", text) if cuts else [text]
