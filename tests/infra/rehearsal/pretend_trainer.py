"""Takes the trainer's place where only the machinery around it is tested. It costs nothing.

It says what it was given, and goes on until SIGTERM or until a test puts an exit status in the file
`exit-all` or `exit-RANK` of the folder that PRETEND names. Its self-test passes, unless the file
`selftest-RANK` there holds an exit status and a message.
"""

import contextlib
import json
import os
import signal
import sys
import time
import urllib.request
from pathlib import Path

signal.signal(signal.SIGTERM, lambda *_: (print("saved"), sys.exit(75)))
orders, rank = Path(os.environ["PRETEND"]), os.environ["TRAINER_PROCESS_ID"]
if sys.argv[1] == "selftest":
    with open(orders / "selftests", "a") as record:
        print(rank, *sys.argv[2:], file=record)
    with contextlib.suppress(FileNotFoundError):
        status, message = (orders / f"selftest-{rank}").read_text().split(" ", 1)
        print(f"Error: {message}")
        sys.exit(int(status))
    sys.exit(0)

job = json.loads(Path(sys.argv[2]).read_text()) if sys.argv[1] == "run" else {}
given = {"arguments": sys.argv[1:], "job": job, "environment": dict(os.environ)}
(orders / f"given-{rank}").write_text(json.dumps(given))
print(f"rank {rank} has the token {os.environ.get('HF_TOKEN')}")

for step in range(1, 10_000):
    if (own := orders / f"exit-{rank}").exists():
        status = int(own.read_text())
        own.unlink()
        sys.exit(status)
    if (orders / "exit-all").exists():
        print("told to exit")
        sys.exit(int((orders / "exit-all").read_text()))
    if rank == "0" and "REPORT_STEPS" in os.environ:
        bucket, _, folder = job["output"].removeprefix("gs://").partition("/")
        url = f"{os.environ['STORAGE_EMULATOR_HOST']}/upload/storage/v1/b/{bucket}/o"
        progress = {"format": 1, "step": step, "steps": job["steps"], "loss": 2.5}
        with contextlib.suppress(OSError):
            query = f"uploadType=media&name={folder}/status.json"
            urllib.request.urlopen(f"{url}?{query}", json.dumps(progress).encode(), 10)
    time.sleep(0.25)
