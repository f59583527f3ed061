"""The Hub models and tokenizers that a job needs, and their one copy in the stack's bucket.

The job keeps the Hub's ids, so its hash and its run stay the same. A variable tells the trainer
where the copies are.
"""

import dataclasses
import functools
import hashlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import huggingface_hub
from rich.filesize import decimal

from infra.config.target import StackTarget
from infra.deploy.uploads import hub_folder
from infra.gcp import credentials, rest, transfer
from infra.preflight.hub import Denied, HubFile, HubRevision
from trainer.config.data import TOKENIZER_FILES
from trainer.config.model import ModelConfig
from trainer.errors import UserError
from trainer.hf.folder import HubUnreachable, read_json
from trainer.hf.source import published_model
from trainer.io import files, gcs, hub_copies, storage
from trainer.io.hub_copies import HubCopy

_TOKEN_VARIABLES = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")


@dataclasses.dataclass(frozen=True)
class Download:
    """A copy that `up` has yet to make."""

    source: HubRevision
    files: list[HubFile]
    copy: HubCopy

    def describe(self) -> str:
        size = decimal(sum(self.copy.sizes.values()))
        return f"{self.copy.repository} ({size}) from the Hugging Face Hub to {self.copy.folder}"

    def run(self, project: str, report: Callable[[str], None]) -> None:
        """Resumes where an earlier call was interrupted."""
        there, total, done = _present(self.copy), sum(self.copy.sizes.values()), 0

        def count(size: int) -> None:
            nonlocal done
            done += size
            report(f"Copying {self.copy.repository}: {decimal(done)} of {decimal(total)}")

        try:
            with credentials.storage_client(project) as client:
                bucket = client.bucket(gcs.split(self.copy.root)[0])
                for file in self.files:
                    if there.get(file.name) == file.size:  # it got its name once it was verified
                        count(file.size)
                    else:
                        self._send(file, bucket, count)
        except (Denied, HubUnreachable) as error:
            reason = getattr(error, "message", "The Hugging Face Hub refused a file.")
            raise UserError(f"{reason} Run `pulumi up` again to resume the copy.") from None
        self.copy.mark_complete()

    def _send(self, file: HubFile, bucket: Any, count: Callable[[int], None]) -> None:
        digest = hashlib.sha256()
        if len(file.etag) == 40:
            digest = hashlib.sha1(f"blob {file.size}\0".encode())
        is_hash = re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", file.etag)

        def verify(parts: Iterator[bytes]) -> None:
            for part in parts:
                digest.update(part)
                count(len(part))
            if is_hash and digest.hexdigest() != file.etag:
                raise HubUnreachable(f"{source.path} arrived with another checksum.")

        source = files.File(f"{self.copy.repository}/{file.name}", file.size)
        copy = transfer.Copy(source, f"{self.copy.folder}/{file.name}")
        transfer.relay(copy, functools.partial(self.source.read, file.name), verify, bucket)


@dataclasses.dataclass(frozen=True)
class Found:
    """What is known of a repository. Nothing is, if only the hosts can read it."""

    config: dict[str, Any] | None = None
    has_tokenizer: bool | None = None
    download: Download | None = None
    warning: str | None = None
    tokenizer_folder: Callable[[str], str] | None = None
    """Where the tokenizer's files can be read, given an empty folder to fetch them to."""


class Lookups:
    """Asks about each repository once, however many jobs name it."""

    def __init__(self, bucket_exists: bool, preview: bool) -> None:
        self._options = bucket_exists, preview
        self._found: dict[tuple[str, bool], Found] = {}

    @property
    def downloads(self) -> tuple[Download, ...]:
        """A copy with the weights has the tokenizer too."""
        needed = (
            f
            for (name, weights), f in self._found.items()
            if weights or (name, True) not in self._found
        )
        return tuple(found.download for found in needed if found.download)

    @property
    def warnings(self) -> tuple[str, ...]:
        return tuple(found.warning for found in self._found.values() if found.warning)

    def model(self, target: StackTarget, name: str) -> tuple[ModelConfig | None, bool]:
        """The model, if it can be read from here, and whether it may bring a tokenizer."""
        found = self._look_up(target, name, weights=True)
        model = None if found.config is None else published_model(name, found.config)
        return model, found.has_tokenizer is not False

    def tokenizer(self, target: StackTarget, name: str) -> None:
        self._look_up(target, name, weights=False)

    def tokenizer_folder(self, target: StackTarget, name: str, empty: str) -> str | None:
        """None if only the hosts can read it."""
        found = self._look_up(target, name, weights=(name, True) in self._found)
        try:
            return found.tokenizer_folder(empty) if found.tokenizer_folder else None
        except Denied:
            raise UserError(f"The Hugging Face Hub refused a file of {name}.") from None

    def _look_up(self, target: StackTarget, name: str, weights: bool) -> Found:
        if (name, weights) not in self._found:
            self._found[name, weights] = look_up(target, name, weights, *self._options)
        return self._found[name, weights]


def look_up(
    stack: StackTarget, name: str, weights: bool, bucket_exists: bool, preview: bool
) -> Found:
    """Refuses what the hosts could not read. Without `weights`, only the tokenizer is wanted."""
    environment, root = stack.settings.environment, hub_folder(stack)
    if "HF_ENDPOINT" in environment:  # the user's token is not for a server that a config names
        return _left_to_hosts(name, "the stack's environment sets HF_ENDPOINT")
    given = environment.get(hub_copies.VARIABLE, root)
    is_copied = given == root
    copy = hub_copies.find_copy(name, given) if given and (bucket_exists or not is_copied) else None
    if copy and (copy.has_weights or not weights) and copy.sizes.items() <= _present(copy).items():
        config = files.File(f"{copy.folder}/config.json", copy.sizes.get("config.json", 0))
        described, there = read_json(config) if weights else None, copy.folder
        return Found(described, _has_tokenizer(copy), tokenizer_folder=lambda _: there)
    try:
        source = _open(stack, name, copy.revision if copy else None, is_copied)
        small = source.tokenizer_files()
        wanted = small + (source.model_files() if weights or (copy and copy.has_weights) else [])
        described = source.read_json("config.json") if weights else None
    except rest.Refused as refusal:
        return _left_to_hosts(name, f"you cannot read the secret that it needs. {refusal}")
    except (Denied, HubUnreachable) as error:
        reason = getattr(error, "message", f"The Hugging Face Hub refused a file of {name}.")
        if preview or not is_copied:
            return Found(warning=f"{reason} It was not checked.")
        raise UserError(
            f"{reason} Try again. To let every host download it at the pod's price, set "
            f'`environment: {{{hub_copies.VARIABLE}: ""}}`.'
        ) from None
    copy = HubCopy(root, name, source.revision, {file.name: file.size for file in wanted})
    if not (weights or _has_tokenizer(copy)):
        raise UserError(f"{name} has no tokenizer: none of {', '.join(TOKENIZER_FILES)}.")
    download = Download(source, wanted, copy) if is_copied else None
    fetch = functools.partial(_fetch, source, small)
    return Found(described, _has_tokenizer(copy), download, tokenizer_folder=fetch)


def _fetch(source: HubRevision, wanted: list[HubFile], folder: str) -> str:
    for file in wanted:
        files.write_bytes(f"{folder}/{file.name}", source.read(file.name, 0, file.size))
    return folder


def _open(stack: StackTarget, name: str, revision: str | None, is_copied: bool) -> HubRevision:
    """Tries the user's own token, which serves only for a copy, then none, then the stack's."""
    local = huggingface_hub.get_token() if is_copied else None
    secrets = stack.settings.secrets
    secret = next((secrets[key] for key in _TOKEN_VARIABLES if key in secrets), None)

    def tokens() -> Iterator[str | None]:
        yield from dict.fromkeys([local, None])
        if secret:
            yield _read_secret(stack.project, secret)

    gated = False
    for token in tokens():
        try:
            return HubRevision(name, token, revision)
        except Denied as denial:
            gated |= denial.gated
    problem = (
        f"{name} is gated. Accept its terms at https://huggingface.co/{name}."
        if gated
        else f"{name} is no local path, and on the Hugging Face Hub it is private or absent."
    )
    tried = ["your own token"] * bool(local) + [f"the secret {secret}"] * bool(secret)
    state = f"The Hub refuses {' and '.join(tried)}." if tried else "There is no token."
    own = "Run `hf auth login` or set HF_TOKEN, or store" if is_copied else "Store"
    raise UserError(
        f"{problem} {state} {own} a token that may read it in Secret Manager and set "
        "`secrets: {HF_TOKEN: NAME}`."
    )


def _read_secret(project: str, name: str) -> str:
    try:
        return rest.secret(project, name)
    except rest.Refused as refusal:
        if refusal.status != 404:
            raise
        raise UserError(
            f"The secret {name} does not exist in {project}, or has no version. Store the token "
            f"with `gcloud secrets create {name} --project {project} --data-file=-`."
        ) from None


def _left_to_hosts(name: str, reason: str) -> Found:
    return Found(warning=f"{name} is not checked or copied, so every host downloads it: {reason}")


def _present(copy: HubCopy) -> dict[str, int]:
    if not storage.in_bucket(copy.folder):
        return copy.sizes
    return {file.path.rpartition("/")[2]: file.size for file in files.objects(f"{copy.folder}/")}


def _has_tokenizer(copy: HubCopy) -> bool:
    return any(name in copy.sizes for name in TOKENIZER_FILES)
