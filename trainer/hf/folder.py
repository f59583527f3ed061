"""The files of a Hugging Face model: on a disk, in a bucket or on the Hub."""

import posixpath
from collections.abc import Sequence
from typing import Any

from trainer.config.data import is_hub_id
from trainer.errors import Exit, UserError
from trainer.io import files
from trainer.io.hub_copies import find_copy

ADAPTER_CONFIG = "adapter_config.json"


class HubUnreachable(UserError):
    """Reported like a user's mistake, but a retry may succeed."""

    exit_code = Exit.FAILED


class ModelFolder:
    def __init__(self, name: str) -> None:
        self.name = name
        self.on_hub = is_hub_id(name)
        copy = find_copy(name) if self.on_hub else None
        self._path = copy.folder if copy and copy.has_weights else None if self.on_hub else name

    def first(self, names: Sequence[str]) -> tuple[str, files.File] | None:
        """The first of these files that exists. One on the Hub is downloaded to its cache."""
        outage = None
        for name in names:
            try:
                path = posixpath.join(self._path, name) if self._path else self._download(name)
            except HubUnreachable as error:  # a later name may still be in the cache
                outage, path = error, None
            if path and (file := files.stat(path)):
                return name, file
        if outage:
            raise outage
        return None

    def _download(self, name: str) -> str | None:
        import huggingface_hub
        from huggingface_hub import errors

        try:
            return huggingface_hub.hf_hub_download(self.name, name)
        except (errors.RemoteEntryNotFoundError, errors.HFValidationError):
            return None
        except errors.GatedRepoError:
            raise UserError(
                f"{self.name} is gated. Accept its terms on the Hugging Face Hub, and set HF_TOKEN."
            ) from None
        except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError) as error:
            response = getattr(error.__cause__ or error, "response", None)
            refused = response is not None and response.status_code in (401, 403, 404)
            # The cache remembers which of the files once asked for were absent.
            absent = huggingface_hub.try_to_load_from_cache(self.name, name) is not None
            if refused or absent or huggingface_hub.constants.HF_HUB_OFFLINE:
                return None
            raise HubUnreachable(
                f"{self.name} is not on this disk, and the Hugging Face Hub cannot be reached "
                f"({str(error.__cause__ or error).splitlines()[0]}). Try again, or name a folder."
            ) from None


def read_json(file: files.File) -> dict[str, Any]:
    return files.json_object(files.read_range(file.path, 0, file.size), file.path)
