"""`trainer inspect`, `trainer report` and `meshpod logs --tail 10`, as a run grows older.

    python benchmarks/long_runs.py metrics [ROWS...]
    python benchmarks/long_runs.py logs [DAYS...]

The metrics are made up, in files as the trainer writes them. The logs are in the stand-in's bucket.
"""

import itertools
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import click

DAY = 86_400
PIECE_SECONDS = 300


@click.group()
def main() -> None:
    pass


def events(rows: int) -> Iterator[dict[str, Any]]:
    """A validation every 10 rows, a checkpoint every 50, and a restart every 10,000."""
    draw, now = random.Random(0), 1.8e9
    for number in range(rows):
        step, now = 10 * (number + 1), now + 5
        if number % 10_000 == 0:
            hardware = {"accelerator": "v3-128", "slices": 1, "layout": "fsdp 128"}
            back = max(0, step - 25)
            yield {"event": "start", "step": back, "time": now, "startup_seconds": 1, **hardware}
        names = "loss", "gradient_norm", "learning_rate", "step_seconds", "mfu"
        row: dict[str, Any] = {name: draw.random() for name in names}
        row |= {"tokens_per_second": 1e6 * draw.random(), "peak_bytes": 2**33}
        yield {"event": "step", "step": step, "time": now, **row}
        if number % 10 == 9:
            yield {"event": "validation", "step": step, "time": now, "loss": draw.random()}
        if number % 50 == 49:
            yield {"event": "checkpoint", "step": step, "time": now}


def write_run(folder: Path, rows: int) -> None:
    (folder / "metrics").mkdir()
    description = {"format": 1, "batch": 1, "tokenizer": "bytes", "data": None}
    (folder / "run.json").write_text(json.dumps(description | {"job": {"steps": 1, "batch": 1}}))
    lines = (json.dumps(event) + "\n" for event in events(rows))
    for number, text in enumerate(iter(lambda: "".join(itertools.islice(lines, 500)), ""), 1):
        (folder / f"metrics/{number:06}.jsonl").write_text(text)


@main.command()
@click.argument("sizes", nargs=-1, type=int)
def metrics(sizes: tuple[int, ...]) -> None:
    click.echo("| Rows | `inspect` | `inspect --json` | `report` |\n|---|---|---|---|")
    for rows in sizes or (100_000, 1_000_000):
        cells = [f"{rows:,}"]
        with tempfile.TemporaryDirectory() as folder:
            write_run(Path(folder), rows)
            for words in (["inspect"], ["inspect", "--json"], ["report"]):
                command = [sys.executable, "-m", "trainer", *words, folder]
                process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
                _, status, used = os.wait4(process.pid, 0)
                if status:
                    raise click.ClickException(f"`trainer {words[0]}` failed.")
                seconds = used.ru_utime + used.ru_stime
                cells.append(f"{used.ru_maxrss * 1024 / 1e6:,.0f} MB, {seconds:.0f} CPU-s")
        click.echo(f"| {' | '.join(cells)} |")


@main.command()
@click.argument("ages", nargs=-1, type=int)
def logs(ages: tuple[int, ...]) -> None:
    from infra.operations.logs import LogReader
    from infra.rehearsal.buckets import Bucket
    from infra.rehearsal.storage import StorageServer
    from infra.runtime.records import Records

    pages: list[int] = []

    def counted(bucket: Bucket, query: Any, listing: Any = Bucket.listing) -> Any:
        page = listing(bucket, query)
        pages.append(len(page.get("items", ())))
        return page

    click.echo("| Days | Pieces | Ended | List requests | Names listed |\n|---|---|---|---|---|")
    with StorageServer() as server, mock.patch.object(Bucket, "listing", counted):
        os.environ.update(server.environment, GOOGLE_OAUTH_ACCESS_TOKEN="none")
        for days, ago in itertools.product(ages or (30, 300), (0, 30)):
            server.buckets.clear()
            bucket, records = server.create_bucket("logs"), Records("logs", "pod")
            end, pieces = time.time() - ago * DAY, days * DAY // PIECE_SECONDS
            for number in range(pieces):
                name = records.folder.log(end - number * PIECE_SECONDS, "0")
                bucket.put(name, f"{number}\n".encode())
            pages.clear()
            if LogReader(records).new_lines(10) != [f"[0] {n}" for n in range(9, -1, -1)]:
                raise click.ClickException("The tail is wrong.")
            ended = f"{ago} days ago" if ago else "now"
            click.echo(f"| {days} | {pieces:,} | {ended} | {len(pages)} | {sum(pages):,} |")


if __name__ == "__main__":
    main()
