"""The checks of jobs that use a chat template or lm-eval's tasks, by the trainer's own code."""

import contextlib
import functools
import io
import re
from collections.abc import Iterator

from infra.config.job_settings import PrepareSettings, SampleSettings
from infra.config.jobs import StackJob
from infra.config.stack import Stack
from infra.config.target import StackTarget
from infra.preflight import tasks
from infra.preflight.sources import Sources, TokenizerNames
from trainer.config.data import Reading, names_files
from trainer.config.evaluation import Tasks
from trainer.config.job import Job, load_job
from trainer.data import prepare
from trainer.data.chat.loading import use_chat_template
from trainer.data.chat.prompts import as_prompt, read_conversations
from trainer.data.chat.template import ChatTemplate, TemplateRefusal
from trainer.data.conversion import CHAT_KINDS, Conversion
from trainer.data.records import detect_kind, raw_files
from trainer.data.tokenizers import Tokenizer, load_tokenizer
from trainer.errors import UserError
from trainer.report.preview import preview

ROWS = 5000  # that are read of each corpus
CHAT_OBJECTIVES = ("chat", "dpo")


class PostTrainingChecks:
    """Each `of_` method takes a staged job, and returns warnings."""

    def __init__(self, sources: Sources) -> None:
        self._sources = sources
        # For what a `prepare` job will write: its first rows, or "" if they are of another kind.
        self._prepared: dict[str, str] = {}
        # The jobs of a sweep read the same files.
        self._corpus = functools.cache(self._check_corpus)
        self._tasks, self._load = functools.cache(tasks.check), functools.cache(_load)

    def of_stack(self, stack: Stack) -> list[str]:
        with self._reporting() as warnings:
            if stack.sample:
                self._check_sample(stack, stack.sample.model or stack.run, stack.sample)
            else:
                warnings += self._check_training(stack)
        return warnings

    def of_job(self, job: StackJob) -> list[str]:
        if job.train:
            return self.of_stack(job.as_stack)
        with self._reporting() as warnings:
            if job.kind == "sample":
                self._check_sample(job.target, job.section.model, job.section)
            elif job.kind == "prepare":
                self._check_prepare(job.target, job.section, job.run)
            elif job.kind == "eval":
                warnings += self._check_eval(job)
        return warnings

    def _check_training(self, stack: Stack) -> list[str]:
        job, warnings = stack.job, self._check_tasks(stack.job.eval)
        if not (job.objective in CHAT_OBJECTIVES or job.eval.chat or job.data.chat_template):
            return warnings
        if names := self._sources.tokenizer_of(stack, job, stack.run):
            if job.eval.chat:
                _template(self._load(names), job.init_from or job.tokenizer, "data.chat_template")
            elif job.data.chat_template:
                self._load(names)
            warnings += self._check_data(job, names, job.data.paths())
        return warnings

    def _check_eval(self, job: StackJob) -> list[str]:
        sources, section = self._sources, job.section
        warnings, trained = self._check_tasks(section), None
        with contextlib.suppress(UserError):  # a run of a user's class opens only with its code
            trained = sources.job(section.model) if section.data else None
        reads_chat = trained and trained.objective in CHAT_OBJECTIVES
        if "tokenizer" in section.overrides or not (section.chat or reads_chat):
            return warnings
        names = sources.tokenizer(job.target, section.model)
        names = sources.with_template(job.target, names, job.chat_template)
        if names and section.chat:
            _template(self._load(names), section.model, "data.chat_template in eval.overrides")
        elif names and trained:
            words = [f"{key}={value}" for key, value in section.overrides.items()]
            paths = list(filter(names_files, section.data))
            warnings += self._check_data(load_job(trained.to_dict(), words), names, paths)
        return warnings

    def _check_sample(self, target: StackTarget, model: str, sample: SampleSettings) -> None:
        names = self._sources.tokenizer(target, model) if sample.chat else None
        if not names:
            return
        template = _template(
            self._load(names), model, "data.chat_template in the job that trains it"
        )
        given: list[object] = [] if sample.input else [sample.prompt]
        if sample.input and not self._sources.is_to_come(sample.input):
            given += read_conversations(self._sources.local(sample.input), Reading())[:ROWS]
        for number, each in enumerate(given, 1):
            try:
                template.render(as_prompt(each, sample.system), prompt=True)
            except TemplateRefusal as error:
                raise UserError(f"Input {number}: {error.message}") from None

    def _check_prepare(self, target: StackTarget, section: PrepareSettings, output: str) -> None:
        sources = self._sources
        if not all(names_files(path) and not sources.is_to_come(path) for path in section.input):
            return
        inputs = raw_files(list(map(sources.local, section.input)))
        reading = Reading(**section.model_dump(include=set(Reading.model_fields)))
        if (kind := section.kind or detect_kind(inputs, reading)) not in CHAT_KINDS:
            self._prepared[output] = ""
            return
        names = sources.named_tokenizer(target, section.tokenizer)
        names = sources.with_template(target, names, section.chat_template)
        if names:
            if kind == "chat":
                _template(self._load(names), section.tokenizer, "prepare.chat_template")
            tokenizer, prefix = self._load(names), f"{sources.new_folder()}/data"
            size = tokenizer.vocab_size
            conversion = Conversion(inputs, reading, kind, tokenizer, size, max_rows=ROWS)
            prepare.prepare(conversion, prefix)
            self._prepared[output] = prefix

    def _check_data(self, job: Job, names: TokenizerNames, paths: list[str]) -> list[str]:
        if job.objective not in CHAT_OBJECTIVES:
            return []
        reading, warnings = Reading(**job.data.model_dump(include=set(Reading.model_fields))), []
        for path in paths:
            is_to_come = self._sources.is_to_come(path)
            local = self._prepared.get(re.sub(r"\.(bin|idx)$", "", path)) if is_to_come else path
            if local == "":
                raise UserError(
                    f"{path} will hold neither conversations nor preference pairs, which "
                    f"objective={job.objective} needs. Set prepare.kind in the job that writes it."
                )
            if local:
                local = self._sources.local(local)
                warnings += self._corpus(job.objective, job.sequence_length, reading, names, local)
        return warnings

    def _check_corpus(
        self, objective: str, length: int, reading: Reading, names: TokenizerNames, path: str
    ) -> list[str]:
        """As `trainer preview`, with any model, since the job's may be out of reach."""
        keys = {"steps": 1, "batch": 1, "objective": objective, "sequence_length": length}
        data = reading.model_dump() | {"train": path, "chat_template": names.template}
        job = load_job(keys | {"tokenizer": names.tokenizer, "data": data})
        warnings = []
        for corpus in preview(job, 0, ROWS)["corpora"]:
            counts, name = corpus["counts"], corpus["path"]
            if not counts["sequences"]:
                raise UserError(
                    f"No answer in {name} fits in sequence_length={length}. Raise sequence_length."
                )
            if counts["truncated"] or counts["dropped"]:
                warnings.append(
                    f"Of {counts['documents']:,} examples checked in {name}, sequence_length="
                    f"{length} truncates {counts['truncated']:,} and drops {counts['dropped']:,}."
                )
        return warnings

    def _check_tasks(self, options: Tasks) -> list[str]:
        folder = options.include_path
        if not options.tasks or (folder and self._sources.is_to_come(folder)):
            return []
        own = options.model_dump(include=set(Tasks.model_fields))
        own["include_path"] = folder and self._sources.local(folder)
        return list(self._tasks(Tasks(**own)))

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[list[str]]:
        """The trainer prints its progress, of which only the warnings matter here."""

        def renamed(text: str) -> str:
            outputs = {local: output for output, local in self._prepared.items() if local}
            for local, name in (self._sources.hub_ids() | outputs).items():
                text = text.replace(local, name)
            return text

        warnings: list[str] = []
        try:
            with contextlib.redirect_stderr(io.StringIO()) as printed:
                yield warnings
        except UserError as error:
            raise UserError(renamed(error.message)) from None
        lines = printed.getvalue().splitlines()
        warnings += [line.removeprefix("Warning: ") for line in lines if line.startswith("Warning")]
        warnings[:] = map(renamed, warnings)


def _load(names: TokenizerNames) -> Tokenizer:
    return use_chat_template(load_tokenizer(names.tokenizer), names.template)


def _template(tokenizer: Tokenizer, owner: str, key: str) -> ChatTemplate:
    if not tokenizer.chat_template:
        raise UserError(
            f"{owner} has no chat template. Name an instruction-tuned model, or set {key} to a "
            "Jinja file or to a model whose template it borrows."
        )
    return ChatTemplate(tokenizer)
