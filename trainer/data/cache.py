"""A job's raw inputs, tokenized once, and verified whenever they are reused."""

import contextlib
import os
import posixpath
import shutil
import tempfile
from typing import Any

from trainer.data import prepare
from trainer.data.conversion import Conversion
from trainer.data.store import SCANNED_BYTES, Store, is_prepared
from trainer.errors import UserError
from trainer.io import files, storage
from trainer.io.console import say
from trainer.io.files import prepared_files


def fill(conversion: Conversion, prefix: str) -> dict[str, Any]:
    """Describe the data set at `prefix`, building it first if it is missing or damaged."""
    damaged = _is_damaged(conversion, prefix)
    if damaged:
        say(f"The token cache {prefix} is damaged, so it is being rebuilt.")
    return prepare.prepare(conversion, prefix, overwrite=damaged)


def seed(prefix: str, folder: str) -> None:
    """Copy the data set from another run's cache, if it is there. `fill` verifies the copy."""
    source = posixpath.join(folder, posixpath.basename(prefix))
    if is_prepared(prefix) or not is_prepared(source):
        return
    tokens, index, description = zip(prepared_files(source), prepared_files(prefix), strict=True)
    with tempfile.TemporaryDirectory() as scratch, contextlib.suppress(UserError, OSError):
        for origin, target in description, tokens, index:  # in the order of `prepare`
            if file := files.stat(origin):
                _copy(file, target, scratch)


def _copy(file: files.File, target: str, scratch: str) -> None:
    if not storage.in_bucket(target):  # an interrupted copy is seen as damage, and rebuilt
        os.makedirs(os.path.dirname(target), exist_ok=True)
    local = os.path.join(scratch, "copy") if storage.in_bucket(target) else target
    with files.open_binary(file) as source, open(local, "wb") as copy:
        shutil.copyfileobj(source, copy, 1 << 24)
    if local != target:
        files.publish(local, target)


def _is_damaged(conversion: Conversion, prefix: str) -> bool:
    tokens, index, description = map(files.stat, prepared_files(prefix))
    if not tokens or not index or not description:
        # The description is published first and the index last, perhaps by another run just now.
        return bool(index or (tokens and not description))
    expected: dict[str, object] = {
        "key": posixpath.basename(prefix),
        "kind": conversion.kind,
        "tokenizer_fingerprint": conversion.tokenizer.fingerprint,
    }
    try:
        store = Store(prefix)
        store.verify()
        # `verify` skips a large local file, but reading it is cheap compared with tokenizing it.
        if tokens.size > SCANNED_BYTES:
            expected["crc32c"] = files.checksum(tokens)
    except (UserError, KeyError):
        return True
    return any(store.description.get(name) != value for name, value in expected.items())
