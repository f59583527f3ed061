"""Supervised fine-tuning on conversations, with the loss on the assistant's turns."""

import numpy as np

from trainer.data.dataset import Example, Shapes, Source
from trainer.data.store import Store
from trainer.data.tokenizers import Tokenizer
from trainer.objectives import Objective, arrays
from trainer.objectives.packing import ARRAYS, Document, PackedExamples, place


class Chat(Objective):
    description = "conversations, with loss on the assistant's turns"
    data_kinds = ("chat",)
    data_keys = ("pack",)

    def shapes(self) -> Shapes:
        return arrays((self.job.sequence_length,), *ARRAYS)

    def examples(
        self, store: Store, documents: range, tokenizer: Tokenizer, training: bool
    ) -> Source:
        return ChatExamples(store, documents, self.job, training)


class ChatExamples(PackedExamples):
    """A conversation that is too long loses its end."""

    def sizes(self, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        prompt, rest, mask = lengths.T
        return prompt, prompt + mask - 1, prompt + rest - 1

    def fill(self, documents: list[Document], example: Example, seed: int) -> None:
        at = 0
        for segment, (prompt, rest, mask) in enumerate(documents, 1):
            ids, first = np.concatenate([prompt, rest])[: self.length + 1], at + len(prompt) - 1
            at = place(example, at, segment, ids, given=len(prompt))
            example["weights"][first:at] = np.pad(mask, (0, len(rest) - len(mask)))[: at - first]
