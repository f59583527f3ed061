"""A model's special ids and generation settings, which stay with it through runs and exports."""

import dataclasses
import functools
import json
from collections.abc import Sequence
from typing import Any, Self

import click

from trainer.errors import UserError
from trainer.hf.folder import HubUnreachable, ModelFolder, read_json
from trainer.io import storage
from trainer.runs import Run

FILE = "generation_config.json"
FORMAT = 1
_IN_A_RUN = "generation.json"
_END = "eos_token_id"
# Of config.json. Models from before generation_config.json keep the decoding settings there too.
_CONFIG_KEYS = {
    *(f"{role}_token_id" for role in ("bos", "eos", "pad", "sep", "forced_bos", "forced_eos")),
    *("do_sample", "temperature", "top_k", "top_p", "typical_p", "repetition_penalty"),
    *("max_length", "min_length", "num_beams", "length_penalty", "early_stopping"),
    *("no_repeat_ngram_size", "bad_words_ids", "suppress_tokens", "task_specific_params"),
}


@dataclasses.dataclass(frozen=True)
class GenerationSettings:
    config: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The part of config.json."""
    generation_config: dict[str, Any] | None = None

    @classmethod
    def published(cls, folder: ModelFolder, config: dict[str, Any]) -> Self:
        try:
            found = folder.first([FILE])
        except HubUnreachable:  # a model that is in the cache must still open
            click.echo(f"The Hub did not say whether {folder.name} has a {FILE}.", err=True)
            found = None
        kept = {key: config[key] for key in sorted(_CONFIG_KEYS) if config.get(key) is not None}
        return cls(kept, read_json(found[1]) if found else None)

    @classmethod
    def of_run(cls, run: Run) -> Self | None:
        """Those of the model that it started from, if the run recorded them."""
        file = run.folder / _IN_A_RUN
        if (content := storage.read(file)) is None:
            return None
        try:
            stored = json.loads(content)
            if stored["format"] > FORMAT:
                raise UserError(f"{file} was written by a newer meshpod. Upgrade to read it.")
            return cls(dict(stored["config"]), stored["generation_config"])
        except (ValueError, KeyError, TypeError):
            raise UserError(f"{file} is damaged. Restore it from a copy of the run.") from None

    def save(self, run: Run) -> None:
        storage.write_json(run.folder / _IN_A_RUN, {"format": FORMAT, **vars(self)}, run.guard)

    def end_ids(self) -> list[int]:
        return [*_end_ids(self.config), *_end_ids(self.generation_config or {})]

    def ending_with(self, end: int) -> Self:
        """For weights that were trained to write `end`, which must then stop them."""

        def widened(settings: dict[str, Any]) -> dict[str, Any]:
            stated = _end_ids(settings)
            ends = [*stated, end] if stated else end
            return settings if end in stated else settings | {_END: ends}

        generation = None if self.generation_config is None else widened(self.generation_config)
        return type(self)(widened(self.config), generation)

    def ending_turns_with(self, ends: Sequence[int]) -> Self:
        """For a chat model. Servers look for its end tokens in generation_config.json."""
        stated = {k: v for k, v in self.config.items() if k != "task_specific_params"}
        settings = type(self)(self.config, self.generation_config or stated)
        return functools.reduce(type(self).ending_with, ends, settings)


def _end_ids(settings: dict[str, Any]) -> list[int]:
    stated = settings.get(_END)
    return [id_ for id_ in (stated if isinstance(stated, list) else [stated]) if type(id_) is int]
