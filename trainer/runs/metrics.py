"""Reads what a run logged. A damaged line is skipped, with a warning."""

import codecs
import concurrent.futures
import contextlib
import json
import os
import re
import time
from collections.abc import Iterator, Mapping
from typing import IO, Any

import pydantic_core

from trainer.io import files, storage
from trainer.io.console import say
from trainer.runs import Run
from trainer.runs.metrics_table import LARGEST_VALUE, MEASURES, Event, MetricsTable

CORPUS_LOSS = "loss/"  # and a corpus's path: a key of a validation, if it has several

# Each of these is absent, null, or a number whose magnitude is below its limit.
_LIMITS = [*((key, LARGEST_VALUE) for key in MEASURES), ("time", 1e11), ("startup_seconds", 1e11)]
_LISTS = {"starts": "start", "metrics": "step", "validation": "validation", "tasks": "tasks"}
_MAX_LINE_BYTES = 4 << 20  # a `start` holds the job
_FILES_IN_PARALLEL = 8
_MAX_WARNINGS = 5
# A live run rewrites its status every few seconds.
_STALE_SECONDS = 120


def stream(run: Run) -> Iterator[Event]:
    """Everything that every attempt logged, in order, with a few files in memory at a time."""
    damaged_files, may_lack_start, reached = 0, False, -1
    for file, content in _opened(run):
        first = skipped = 0
        for number, line in enumerate(_lines(content), 1):
            event = _event(line)
            if event is None:
                if not line.isspace():
                    first, skipped, may_lack_start = first or number, skipped + 1, True
                continue
            if event["event"] == "step" and may_lack_start and event["step"] <= reached:
                yield {"event": "start", "step": event["step"] - 1, "time": event.get("time")}
            if event["event"] in ("start", "step"):
                may_lack_start, reached = False, event["step"]
            yield event
        if skipped and (damaged_files := damaged_files + 1) <= _MAX_WARNINGS:
            lines = f"{skipped:,} damaged lines, from" if skipped > 1 else "the damaged"
            say(f"{file.path}: skipped {lines} line {first}.")
    if (more := damaged_files - _MAX_WARNINGS) > 0:
        say(f"Skipped damaged lines in {more:,} more of {run.metrics_folder}.")


def corpus_losses(validation: Mapping[str, float]) -> list[tuple[str, float]]:
    keys = [key for key in validation if key.startswith(CORPUS_LOSS)]
    return [(key.removeprefix(CORPUS_LOSS), validation[key]) for key in keys]


def overview(run: Run) -> dict[str, Any]:
    """A run without its metrics. The job is not validated, which could import a user's code."""
    job, status, checkpoints = run.stored_job(), run.status(), run.checkpoints()
    state = status.get("state", "stopped")
    if state == "running" and time.time() - status["updated"] > _STALE_SECONDS:
        state = "interrupted"
    newest = run.manifest(checkpoints[-1]) if checkpoints else None
    return {
        "state": state,
        "cause": status.get("cause"),
        "step": status.get("step", max(checkpoints, default=0)),
        "steps": status.get("steps", job["steps"] if type(job.get("steps")) is int else None),
        "checkpoints": checkpoints,
        "fingerprint": newest and newest["fingerprint"],
        "job": job,
    }


def summary(run: Run) -> dict[str, Any]:
    """What `trainer inspect --json` prints."""
    return json.loads("".join(summary_json(run)))


def summary_json(run: Run) -> Iterator[str]:
    """The summary's JSON in pieces, since a long run's does not fit in memory."""
    facts = overview(run)
    job = facts.pop("job")
    with MetricsTable(stream(run), with_json=True) as table:
        yield json.dumps(facts).removesuffix("}")
        for key, kind in _LISTS.items():
            yield f', "{key}": ['
            for number, text in enumerate(table.json_rows(kind)):
                yield f", {text}" if number else text
            yield "]"
    yield f', "job": {json.dumps(job)}}}'


def _opened(run: Run) -> Iterator[tuple[files.File, IO[bytes]]]:
    folder = os.fspath(run.metrics_folder)
    if storage.in_bucket(folder):
        listed = files.objects(f"{folder}/")
    else:
        paths = (os.path.join(folder, name) for name in storage.children(run.metrics_folder))
        listed = [file for path in paths if path.endswith(".jsonl") and (file := files.stat(path))]
    is_ours = re.compile(re.escape(folder) + r"/[^./][^/]*\.jsonl").fullmatch  # not a hidden one
    wanted = [file for file in listed if is_ours(file.path)]
    with concurrent.futures.ThreadPoolExecutor(_FILES_IN_PARALLEL) as pool:
        for start in range(0, len(wanted), _FILES_IN_PARALLEL):
            batch = wanted[start : start + _FILES_IN_PARALLEL]
            with contextlib.ExitStack() as exits:
                opened = map(exits.enter_context, pool.map(files.open_binary, batch))
                yield from zip(batch, opened, strict=True)


def _lines(content: IO[bytes]) -> Iterator[bytes]:
    """Yields only the start of a line that is too long."""
    while line := content.readline(_MAX_LINE_BYTES):
        yield line
        while line and not line.endswith(b"\n"):
            line = content.readline(_MAX_LINE_BYTES)


def _event(line: bytes) -> Event | None:
    """The event on a line, or None if the line is damaged."""
    try:  # several times faster than `json.loads`
        event = pydantic_core.from_json(line.strip(b"\0").removeprefix(codecs.BOM_UTF8))
        kind, step = event["event"], event["step"]
        if not (kind.isidentifier() and type(step) is int and 0 <= step < 2**53):
            return None
        for key, limit in _LIMITS:
            if (value := event.get(key)) is not None and not abs(value) < limit:
                return None
    except (ValueError, TypeError, KeyError, AttributeError):
        return None
    return event if "loss" in event or kind not in ("step", "validation") else None
