"""What a job's MODEL will be on the pod, even if earlier jobs have yet to write it."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, Self

from infra.config import sizing
from infra.config.jobs import Earlier, StackJob, writer_of
from infra.config.target import StackTarget
from infra.deploy.uploads import on_this_machine
from infra.preflight.models import Lookups
from trainer.config.data import TOKENIZER_FILES
from trainer.config.job import Job, load_job
from trainer.config.model import ModelConfig
from trainer.hf.folder import ModelFolder
from trainer.hf.source import open_source
from trainer.runs import Run, named_checkpoint


class TokenizerNames(NamedTuple):
    """As `load_tokenizer` and `use_chat_template` take them on this machine."""

    tokenizer: str
    template: str | None = None


class Sources:
    """A method gives None where only the pod can tell. Fetched files last within the context."""

    def __init__(
        self,
        hub: Lookups,
        uploads: Mapping[str, Path],
        bucket_exists: bool,
        to_come: Mapping[str, Earlier],
    ) -> None:
        self._hub, self._uploads = hub, uploads
        self._bucket_exists, self._to_come = bucket_exists, to_come
        self._scratch = tempfile.TemporaryDirectory(prefix="meshpod-preflight-")
        self._fetched: dict[str, str | None] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._scratch.cleanup()

    def new_folder(self) -> str:
        return tempfile.mkdtemp(dir=self._scratch.name)

    def local(self, path: str) -> str:
        return on_this_machine(path, self._uploads)

    def hub_ids(self) -> dict[str, str]:
        """Of the folders that it has given for them."""
        return {folder: name for name, folder in self._fetched.items() if folder}

    def is_to_come(self, path: str) -> bool:
        return writer_of(path, self._to_come) is not None

    def job(self, name: str) -> Job | None:
        """The job that has trained the model, or will. Its own classes must be importable."""
        writer = writer_of(name, self._to_come)
        if writer is None:
            run = named_checkpoint(self.local(name))[0] if "://" in name else None
            return run.job() if run and run.description() else None
        if writer.kind != "train":
            return None
        return writer.train if isinstance(writer, StackJob) else load_job(writer.config or {})

    def model(self, target: StackTarget, name: str) -> ModelConfig | None:
        if not (writer := writer_of(name := self._exported(name), self._to_come)):
            if "://" not in name:
                return self._hub.model(target, name)[0]
            return open_source(self.local(name)).model
        if not (job := self.job(name)):
            return None
        if sizing.is_known_offline(job):
            return sizing.sized(job).model
        if begun := self._begun(writer.run):
            return begun.job().model
        model = self.model(target, job.branch_from or job.init_from or "")
        return model and sizing.with_model(job, model).model

    def tokenizer(self, target: StackTarget, name: str) -> TokenizerNames | None:
        """The one that comes with a MODEL."""
        if writer := writer_of(name := self._exported(name), self._to_come):
            job = self.job(name)
            return self.tokenizer_of(target, job, writer.run) if job else None
        folder = self._folder(target, name)
        if folder and (run := named_checkpoint(folder)[0]).description():
            return TokenizerNames(str(run.tokenizer_folder))
        return TokenizerNames(folder) if folder else None

    def tokenizer_of(self, target: StackTarget, job: Job, run: str) -> TokenizerNames | None:
        """The one that a training job will use, and leave in its run."""
        if begun := self._begun(run):
            return TokenizerNames(str(begun.tokenizer_folder))
        origin = job.branch_from or job.init_from
        found = self.tokenizer(target, origin) if origin else None
        is_bare = found and found.tokenizer != "bytes" and not _holds_tokenizer(found.tokenizer)
        if is_bare or not origin:
            found = self.named_tokenizer(target, job.tokenizer)
        return self.with_template(target, found, job.data.chat_template)

    def named_tokenizer(self, target: StackTarget, name: str) -> TokenizerNames | None:
        folder = name if name == "bytes" else self._folder(target, name)
        return TokenizerNames(folder) if folder else None

    def with_template(
        self, target: StackTarget, names: TokenizerNames | None, template: str | None
    ) -> TokenizerNames | None:
        if not (names and template):
            return names
        folder = self._folder(target, template)
        return names._replace(template=folder) if folder else None

    def _folder(self, target: StackTarget, name: str) -> str | None:
        if "://" in name:
            return None if self.is_to_come(name) else self.local(name)
        if name not in self._fetched:
            self._fetched[name] = self._hub.tokenizer_folder(target, name, self.new_folder())
        return self._fetched[name]

    def _exported(self, name: str) -> str:
        """An export to come stands for the model that it reads."""
        writer = writer_of(name, self._to_come)
        if not (writer and writer.kind == "export"):
            return name
        read = writer.section.model if isinstance(writer, StackJob) else writer.arguments[1]
        return self._exported(read)

    def _begun(self, run: str) -> Run | None:
        return Run(run) if self._bucket_exists and Run(run).checkpoints() else None


def _holds_tokenizer(name: str) -> bool:
    is_file = name.endswith((".json", ".model", ".txt"))
    return is_file or ModelFolder(name).first(TOKENIZER_FILES) is not None
