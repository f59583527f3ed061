"""Direct preference optimization (Rafailov et al., 2023), with the sigmoid loss."""

import dataclasses
from typing import Any

import numpy as np

from trainer.config.dpo import DpoConfig
from trainer.data.dataset import Example, Shapes, Source
from trainer.data.store import Store
from trainer.data.tokenizers import Tokenizer
from trainer.objectives import Batch, LossTerm, Objective, arrays
from trainer.objectives.packing import ARRAYS, Document, PackedExamples, place

MOST_PAIRS = 256  # in one sequence


class Dpo(Objective):
    """Pair N of a sequence, from 1, is segment 2N - 1 (chosen) and segment 2N (rejected)."""

    description = "direct preference optimization (DPO)"
    data_kinds = ("preference",)
    data_keys = ("pack",)
    uses_reference = True
    segment_names = ("chosen", "rejected")

    def shapes(self) -> Shapes:
        return arrays((self.job.sequence_length,), *ARRAYS)

    def examples(
        self, store: Store, documents: range, tokenizer: Tokenizer, training: bool
    ) -> Source:
        return PreferenceExamples(store, documents, self.job, training)

    def totals(self, batch: Batch) -> dict[str, Any]:
        return {"preference": (batch["segments"].max(axis=1) // 2).sum()}

    def loss_terms(self, model: Any, batch: Batch, context: Any) -> dict[str, LossTerm]:
        import jax
        import jax.numpy as jnp

        def log_probs(model: Any, context: Any) -> Any:
            return model.log_probs(model(batch, context), batch["targets"], context)

        # With dropout, the policy would differ from its reference before it had learned anything.
        context = dataclasses.replace(context, keys=None)
        frozen = dataclasses.replace(context, auxiliary_losses=None, counts=None)
        reference = jax.lax.stop_gradient(log_probs(context.reference, frozen))
        log_ratios = (log_probs(model, context) - reference) * batch["weights"]

        # A masked sum, because a scatter-add is slow on a TPU and not deterministic on a GPU.
        pairs = max(min(MOST_PAIRS, self.job.sequence_length // 2), 1)
        in_segment = batch["segments"][..., None] == jnp.arange(1, 2 * pairs + 1)
        beta = (self.job.dpo or DpoConfig()).beta
        rewards = beta * jnp.where(in_segment, log_ratios[..., None], 0).sum(axis=1)
        chosen, rejected = rewards[:, 0::2], rewards[:, 1::2]
        is_pair = jnp.arange(pairs) < batch["segments"].max(axis=1, keepdims=True) // 2
        margins = chosen - rejected
        metrics = {
            "chosen_reward": chosen.sum(),
            "rejected_reward": rejected.sum(),
            "reward_margin": margins.sum(),
            "reward_accuracy": (margins > 0).sum(dtype=jnp.float32),
        }
        return {"preference": LossTerm((-jax.nn.log_sigmoid(margins) * is_pair).sum(), metrics)}


class PreferenceExamples(PackedExamples):
    """Where a pair is too long, the longer answer loses its end first, and then both do."""

    most_documents = MOST_PAIRS

    def sizes(self, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        prompt, chosen, rejected = lengths.T
        whole = 2 * (prompt - 1) + chosen + rejected
        return 2 * np.maximum(prompt, 1), whole, whole

    def fill(self, documents: list[Document], example: Example, seed: int) -> None:
        at = 0
        for pair, (prompt, *answers) in enumerate(documents):
            room = self.length - 2 * (len(prompt) - 1)
            most = max(room - min(map(len, answers)), room // 2)
            for segment, answer in enumerate(answers, 2 * pair + 1):
                ids = np.concatenate([prompt, answer[:most]])
                at = place(example, at, segment, ids, given=max(len(prompt), 1))
