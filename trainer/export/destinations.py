"""Where an export goes: a folder, a bucket or the Hub. It never changes who may read one."""

import contextlib
import fnmatch
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from trainer.config.data import ALL_TOKENIZER_FILES, HUB_PREFIX
from trainer.errors import UserError
from trainer.hf import generation_settings
from trainer.hf.folder import ADAPTER_CONFIG
from trainer.io import files, storage

# Files of an earlier export that transformers would load instead of the new ones.
_SUPERSEDED = ["model.safetensors*", "model-*-of-*.safetensors", "adapter_model.safetensors"]
_SUPERSEDED += [*ALL_TOKENIZER_FILES, generation_settings.FILE]
# Sent last, so that an interrupted export cannot be taken for a model.
_LAST = ["config.json", ADAPTER_CONFIG]


def destination(output: str, overwrite: bool, public: bool) -> "FolderDestination | HubDestination":
    """Check the destination before any weights are converted."""
    if output.startswith(HUB_PREFIX):
        return HubDestination(output.removeprefix(HUB_PREFIX).strip("/"), overwrite, public)
    if public:
        raise UserError("--public is for the Hugging Face Hub, as in --output hf:OWNER/NAME.")
    return FolderDestination(output, overwrite)


class FolderDestination:
    def __init__(self, output: str, overwrite: bool) -> None:
        self._folder = storage.path(output)
        self.name, self.title = os.fspath(self._folder), self._folder.name
        if files.stat(self.name):
            raise UserError(f"{output} is a file. Name a folder.")
        present = [name for name in storage.children(self._folder) if not name.startswith(".")]
        if "run.json" in present:
            raise UserError(f"{output} is a run. Export to a folder of its own.")
        if present and not overwrite:
            raise _occupied(output)
        probe = os.fspath(self._folder / ".writable")
        files.write_bytes(probe, b"")
        storage.remove(storage.path(probe))

    @contextlib.contextmanager
    def staging(self) -> Iterator[Path]:
        """A local folder, whose files are published when the block ends."""
        same_disk = None if storage.in_bucket(self._folder) else self._folder
        with tempfile.TemporaryDirectory(prefix=".export-", dir=same_disk) as staged:
            yield Path(staged)
            for name in storage.children(self._folder):
                if any(fnmatch.fnmatch(name, pattern) for pattern in [*_LAST, *_SUPERSEDED]):
                    storage.remove(self._folder / name)
            for name in sorted(os.listdir(staged), key=lambda name: name in _LAST):
                files.publish(os.path.join(staged, name), os.fspath(self._folder / name))


class HubDestination:
    def __init__(self, name: str, overwrite: bool, public: bool) -> None:
        import huggingface_hub

        self._api, self.name = huggingface_hub.HfApi(), name
        with self._reaching():
            self.name = self._api.create_repo(name, private=not public, exist_ok=True).repo_id
            present = set(self._api.list_repo_files(self.name)) - {".gitattributes"}
        self.title = self.name.rpartition("/")[2]
        if present and not overwrite:
            raise _occupied(f"The repository {self.name}")

    @contextlib.contextmanager
    def staging(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="meshpod-export-") as staged:
            yield Path(staged)
            with self._reaching():
                self._api.upload_folder(
                    repo_id=self.name,
                    folder_path=staged,
                    commit_message="Export from meshpod",
                    delete_patterns=[*_LAST, *_SUPERSEDED],
                )

    @contextlib.contextmanager
    def _reaching(self) -> Iterator[None]:
        from huggingface_hub import errors

        try:
            yield
        except (errors.HTTPError, errors.HFValidationError, errors.OfflineModeIsEnabled) as error:
            raise UserError(
                f"Cannot write to {self.name} on the Hugging Face Hub: {error}\n"
                "Name it as hf:OWNER/NAME, and set HF_TOKEN to a token that may write there."
            ) from None


def _occupied(name: str) -> UserError:
    return UserError(f"{name} is not empty. Choose another output, or pass --overwrite.")
