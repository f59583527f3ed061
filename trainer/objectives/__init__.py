"""What a model learns. `infra` imports this, so JAX's arrays and modules are typed `Any`."""

import abc
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple

import numpy as np

from trainer.config import family, plugins
from trainer.config.data import Reading
from trainer.config.job import Job
from trainer.config.model import ModelConfig
from trainer.data.dataset import Shapes, Source
from trainer.data.records import Kind
from trainer.data.store import Store
from trainer.data.tokenizers import Tokenizer
from trainer.errors import UserError
from trainer.io.files import File

Batch = Mapping[str, Any]


class LossTerm(NamedTuple):
    """Sums over a microbatch, not means. The trainer adds them up and divides by the total."""

    loss: Any
    metrics: Mapping[str, Any] = {}


class Objective(abc.ABC):
    description: ClassVar[str] = "a custom objective"
    """For the model card."""
    model_kinds: ClassVar[tuple[family.Kind, ...]] = ("decoder",)
    data_kinds: ClassVar[tuple[Kind, ...]] = ("text",)
    """The kinds of prepared data that it reads. Raw files are prepared as the first."""
    data_keys: ClassVar[tuple[str, ...]] = ()
    """The `data.*` keys that change its examples, so that a run cannot resume with others."""
    uses_reference: ClassVar[bool] = False
    """Whether `loss_terms` needs `context.reference`, the model that the run began with."""
    segment_names: ClassVar[tuple[str, ...]] = ()
    """For `trainer preview`, where one example is several segments."""
    options: plugins.Options = MappingProxyType({})
    """Its own settings and their defaults. A job sets them as `objective_options.NAME`."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.options = plugins.with_defaults(
            "objective_options", job.objective_options, self.options, f"objective={job.objective}"
        )

    @abc.abstractmethod
    def shapes(self) -> Shapes:
        """The shape and type of each array of one example. `tokens` must be among them."""

    @abc.abstractmethod
    def examples(
        self, store: Store, documents: range, tokenizer: Tokenizer, training: bool
    ) -> Source:
        """The examples that these documents of a prepared data set give."""

    def loss_terms(self, model: Any, batch: Batch, context: Any) -> dict[str, LossTerm]:
        """The loss is the sum of the terms' means. A term named `tokens` gives the perplexity.

        An all-zero example pads the last batch of an evaluation, and must add nothing.
        """
        return {"tokens": token_term(model, model(batch, context), batch, context)}

    def totals(self, batch: Batch) -> dict[str, Any]:
        """What each term is divided by. It sees the whole batch, before gradient accumulation."""
        return {"tokens": batch["weights"].sum()}

    def reading(self, inputs: Sequence[File]) -> tuple[Reading, Kind]:
        """How these raw files are read, and the kind of data that they are prepared as."""
        return self.job.data, self.data_kinds[0]


def create_objective(job: Job) -> Objective:
    chosen, kind = _named(job.objective), job.model.spec.kind
    if kind not in chosen.model_kinds:
        raise UserError(
            f"A {job.model.family} model cannot be used with objective={job.objective}. "
            f"Set objective={' or '.join(_suited_to(kind))}, or choose another model."
        )
    return chosen(job)


def built_in_parent(name: str) -> str | None:
    """The built-in objective that this one is or extends."""
    return next((n for n in plugins.OBJECTIVES if issubclass(_named(name), _named(n))), None)


def default_objective(model: ModelConfig) -> str:
    return _suited_to(model.spec.kind)[0]


def arrays(shape: tuple[int, ...], *names: str) -> dict[str, tuple[tuple[int, ...], np.dtype]]:
    """Entries for `shapes`. A name that ends in `weights` is float32, and any other is int32."""
    return {n: (shape, np.dtype("float32" if n.endswith("weights") else "int32")) for n in names}


def check_ids(store: Store, start: int, ids: np.ndarray, vocab_size: int) -> np.ndarray:
    if len(ids) and (ids.min() < 0 or ids.max() >= vocab_size):
        index = int(np.argmax((ids < 0) | (ids.astype(np.int64) >= vocab_size)))
        raise UserError(
            f"{store.name}.bin, token {start + index:,}: the id {ids[index]} is outside the "
            f"model's vocabulary of {vocab_size:,}. Use the tokenizer that made the data, and a "
            "model.vocab_size that covers it."
        )
    return ids


def token_term(model: Any, hidden: Any, batch: Batch, context: Any) -> LossTerm:
    """The cross-entropy of the batch's `targets`, under its `weights`."""
    sums = model.cross_entropy(hidden, batch["targets"], batch["weights"], context)
    z_loss = {"z_loss": sums.z_loss} if context.z_loss else {}
    return LossTerm(sums.loss, {"accuracy": sums.correct, **z_loss})


def _named(name: str) -> type[Objective]:
    return plugins.load("objective", name, Objective)  # type: ignore[type-abstract]


def _suited_to(kind: family.Kind) -> list[str]:
    return [name for name in plugins.OBJECTIVES if kind in _named(name).model_kinds]
