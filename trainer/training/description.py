"""Writes what makes a run's folder describe itself: run.json, the tokenizer and the end tokens."""

from trainer import runs
from trainer.data.chat.loading import keep_as_rendered
from trainer.data.tokenizers import Tokenizer
from trainer.hf.generation_settings import GenerationSettings
from trainer.hf.source import open_source
from trainer.io import storage
from trainer.training.feed import Data, chat_template
from trainer.training.history import History
from trainer.training.resolve import OVERRIDES_KEY
from trainer.training.step import Program


def describe(
    run: runs.Run, history: History, program: Program, tokenizer: Tokenizer, data: Data | None
) -> None:
    """A new run is first described without its data."""
    job, stored = program.job, history.stored
    description = {
        "format": runs.FORMAT,
        "job": job.to_dict(),
        "batch": program.layout.batch,
        "tokenizer": tokenizer.fingerprint,
        "data": data and data.identity,
    }
    if data:
        description["epoch"] = len(data.train)
    if history.branch:
        description["branch"] = history.branch
    if history.step and (began := history.run.origin()) != job.init_from:
        description["origin"] = began
    if description.get("origin", job.init_from) and (not stored or OVERRIDES_KEY in stored):
        description[OVERRIDES_KEY] = (stored or {}).get(OVERRIDES_KEY, job.overrides)
    storage.write_json(run.description_file, description, run.guard)
    if data is None:
        storage.remove(run.tokenizer_folder, run.guard)
        origin = history.folder if history.is_new_branch else job.init_from
        settings = open_source(origin).generation_settings() if origin else GenerationSettings()
        if template := chat_template(job, tokenizer):
            keep_as_rendered(template)
            settings = settings.ending_turns_with(template.end_ids)
        tokenizer.save(run.tokenizer_folder)
        settings.save(run)
