"""The `data.*` keys of a job, and the names that a path can stand for."""

import codecs
import itertools
import os
import re
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field, NonNegativeFloat, PositiveInt

from trainer.config.schema import Section

SYNTHETIC = "synthetic"
HUB_PREFIX = "hf:"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json", "vocab.txt")
TEMPLATE_FILE = "chat_template.jinja"
# Beside those: what names special tokens, adds tokens, or holds a chat template.
TOKENIZER_SETTINGS = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    TEMPLATE_FILE,
)
ALL_TOKENIZER_FILES = (*TOKENIZER_FILES, "merges.txt", *TOKENIZER_SETTINGS)

Format = Literal["text", "jsonl", "tsv", "csv", "parquet", "tfrecord"]
one_or_many = pydantic.BeforeValidator(
    lambda given: given if isinstance(given, list | tuple) else () if given is None else (given,)
)


def names_files(path: str) -> bool:
    """False for the built-in input and for a Hugging Face data set."""
    return path != SYNTHETIC and not path.startswith(HUB_PREFIX)


def is_hub_id(name: str) -> bool:
    """Whether a model or a tokenizer is named by its id on the Hugging Face Hub, not by a path."""
    suffixes = ".model", ".json", ".txt", ".jinja", ".jinja2", ".j2"
    is_file = name.lower().endswith(suffixes) or os.path.exists(name)
    return bool(re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name)) and not is_file


class Reading(Section):
    """How raw files are read. `trainer prepare` has a flag for each of these."""

    format: Format | None = None
    """The files' format, where their names and contents do not show it."""
    encoding: str | None = None
    """The encoding of text that is not Unicode, such as cp1252."""
    document: Literal["line", "paragraph", "file"] | None = None
    """One document of plain text: a line by default, a paragraph for masked_lm."""
    text_key: str = "text"
    """The key, column or feature that holds a document."""
    input_key: str = "input"
    """The key or column that holds the input of a pair."""
    target_key: str = "target"
    """The key or column that holds the target of a pair."""
    delimiter: str | None = None
    """The character between the fields of a TSV or CSV file."""
    header: bool | None = None
    """Whether a table's first row names its columns. By default, if it holds the keys."""
    skip_bad: bool = False
    """Skip and count bad rows instead of stopping at the first."""
    max_record_mb: PositiveInt = 16
    """A larger line, document or record is refused."""

    @pydantic.field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        try:
            "a".encode(name or "utf-8")
        except LookupError:
            raise ValueError(f"There is no text encoding {name}. Try cp1252 or latin-1.") from None
        return name and codecs.lookup(name).name

    @pydantic.field_validator("delimiter")
    @classmethod
    def _one_character(cls, delimiter: str | None) -> str | None:
        if delimiter in ("tab", "\\t"):
            return "\t"
        if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
            raise ValueError(f"The delimiter {delimiter!r} must be one character, or the word tab.")
        return delimiter


class Phase(Section):
    step: Annotated[int, Field(gt=0, lt=2**31)]
    """The last step that has the earlier weights."""
    weights: tuple[NonNegativeFloat, ...]


class DataConfig(Reading):
    train: Annotated[tuple[str, ...], one_or_many] = ()
    """One corpus or a list: a file, folder, glob, prepared prefix, hf:NAME or `synthetic`."""
    weights: tuple[NonNegativeFloat, ...] | None = None
    """Each corpus's share of the sequences. By default, a corpus counts by its size."""
    phases: tuple[Phase, ...] | None = None
    """Other weights after given steps, such as [{step: 1000, weights: [1, 3]}]."""
    validation: Annotated[tuple[str, ...], one_or_many] = ()
    """Held-out data, named like `train`. It takes the place of the split's second part."""
    split: str | None = None
    """Shares of each corpus's documents for training, validation and test, such as 949,50,1."""
    max_train_samples: PositiveInt | None = None
    """Train on only the first so many sequences (of each corpus, if they have weights)."""
    max_validation_samples: PositiveInt | None = None
    """Evaluate only so many sequences: the first of one file, or a sample across several."""
    cache: str | None = None
    """Where raw files are kept once tokenized; by default, data/ in the run's folder."""
    chat_template: str | None = None
    """A Jinja file, or a model whose chat template is borrowed. Default: the tokenizer's own."""
    pack: bool = True
    """Sequence packing: put as many pairs or conversations in a sequence as fit."""
    mask_documents: bool | None = None
    """No attention across documents (`reset_attention_mask` and `reset_position_ids`)."""
    predictions: PositiveInt | None = None
    """The most masked tokens per sequence; by default 20 for each 128 of the sequence."""
    mask_rate: float = Field(default=0.15, gt=0, lt=1)
    """The share of tokens to predict, when masked_lm starts from text."""

    @pydantic.field_validator("split", mode="before")
    @classmethod
    def _shares(cls, split: Any) -> str | None:
        if split is None:
            return None
        text = ",".join(map(str, split)) if isinstance(split, list | tuple) else str(split)
        shares = [share.strip() for share in text.split(",")]
        numbers = all(share.replace(".", "", 1).isdecimal() for share in shares)
        if not numbers or len(shares) > 3 or float(shares[0]) == 0:
            raise ValueError(
                f"data.split={text} must be the shares for training, validation and test, "
                "such as 949,50,1, with the first above zero."
            )
        return ",".join(shares)

    @pydantic.field_validator("phases", mode="before")
    @classmethod
    def _list_of_phases(cls, phases: Any) -> Any:
        if phases is None:
            return None
        if not isinstance(phases, list | tuple) or not all(
            isinstance(phase, Phase)
            or (isinstance(phase, dict) and {*phase} == {"step", "weights"})
            for phase in phases
        ):
            raise ValueError("Write data.phases as a list like [{step: 1000, weights: [1, 3]}].")
        return phases or None

    @pydantic.model_validator(mode="after")
    def _one_weight_each(self) -> Self:
        phases = self.phases or ()
        if phases and self.weights is None:
            raise ValueError("data.phases needs data.weights, the mixture before the first phase.")
        named = [(f"The phase of step {each.step} in data.phases", each.weights) for each in phases]
        for name, weights in [("data.weights", self.weights), *named]:
            if weights is not None and len(weights) != len(self.train):
                raise ValueError(
                    f"{name} has {len(weights)} weights but data.train names "
                    f"{len(self.train)} corpora. Give one weight for each."
                )
            if weights and not any(weights):
                raise ValueError(f"{name} has only weights of 0. Raise one.")
        if not phases and 0 in (self.weights or ()):
            raise ValueError(
                "data.weights has a 0, so that corpus is never read. Remove it from data.train, "
                "or give it a weight in data.phases."
            )
        if any(one.step >= following.step for one, following in itertools.pairwise(phases)):
            raise ValueError("The steps of data.phases must rise. Sort them, and give each once.")
        return self

    def paths(self) -> list[str]:
        """Every file, folder, glob and prepared prefix that the job reads."""
        return [path for path in dict.fromkeys(self.train + self.validation) if names_files(path)]

    def with_paths(self, move: Callable[[str], str]) -> Self:
        """A copy in which each of `paths()` is replaced by `move(path)`."""
        moved = {
            key: tuple(move(path) if names_files(path) else path for path in getattr(self, key))
            for key in ("train", "validation")
        }
        return self.model_copy(update=moved)
