"""Writes samples one per line, or as JSON Lines together with their inputs."""

import json
import os
from collections.abc import Iterable

import click

from trainer.errors import UserError
from trainer.io import files, storage

_ESCAPES = str.maketrans({"\\": "\\\\", "\t": "\\t", "\n": "\\n", "\r": "\\r"})


def require_writable(output: str, *inputs: str | None) -> None:
    """Refuse a bad output before any work is done."""
    path = storage.path(output)
    if any(given and path == storage.path(given) for given in inputs):
        raise UserError(f"--output {output} would replace the input. Name another file.")
    if output.endswith("/") or os.path.isdir(path):
        raise UserError(f"--output {output} is a folder. Name a file.")
    probe = path.with_name(f".{path.name}.writable")
    files.write_bytes(os.fspath(probe), b"")
    storage.remove(probe)


def write(results: Iterable[tuple[object, list[str]]], output: str | None) -> None:
    """A file appears whole at the end; standard output gets each input's samples as they come."""
    render = _record if output and output.lower().endswith(".jsonl") else _lines
    pieces = (render(*result).encode(errors="replace") for result in results)
    if output:
        files.write_bytes(output, b"".join(pieces))
    else:
        for piece in pieces:
            click.echo(piece, nl=False)


def _lines(prompt: object, samples: list[str]) -> str:
    return "".join(f"{text.translate(_ESCAPES)}\n" for text in samples)


def _record(prompt: object, samples: list[str]) -> str:
    return json.dumps({"input": prompt, "samples": samples}, ensure_ascii=False) + "\n"
