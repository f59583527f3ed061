"""The tracker that writes TensorBoard's event files.

The usual writers append to a file, which a bucket cannot do, and import TensorFlow or PyTorch.
"""

from typing import Any

from etils import epath

from trainer.io import storage, tfrecord
from trainer.io.protos import message_class
from trainer.runs import Run
from trainer.tracking.buffered import BufferedTracker

_Event = message_class(
    {
        "Value": ["1 string tag", "2 float simple_value"],
        "Summary": ["1 Value* value"],
        "SessionLog": ["1 int32 status"],
        "Event": [
            "1 double wall_time",
            "2 int64 step",
            "3 string file_version",
            "5 Summary summary",
            "7 SessionLog session_log",
        ],
    }
)
_SESSION_START = 1
SECTIONS = {"step": "train", "validation": "validation", "tasks": "tasks"}


class TensorBoardWriter(BufferedTracker):
    def __init__(self, run: Run) -> None:
        super().__init__(run, run.folder / "tensorboard", "events.out.tfevents.{}")

    def _write_file(self, file: epath.Path, events: list[dict[str, Any]]) -> None:
        storage.extend(file, records(events), self._run.guard)


def records(events: list[dict[str, Any]]) -> bytes:
    found = [_Event(wall_time=events[0]["time"], file_version="brain.Event:2")]
    for event in events:
        step, when = event["step"], event["time"]
        if event["event"] == "start":  # tells TensorBoard to forget the steps that are redone
            restart = {"status": _SESSION_START}
            found.append(_Event(wall_time=when, step=step + 1, session_log=restart))
        elif section := SECTIONS.get(event["event"]):
            values = [
                {"tag": f"{section}/{name}", "simple_value": value}
                for name, value in event.items()
                if isinstance(value, float) and name != "time"
            ]
            found.append(_Event(wall_time=when, step=step, summary={"value": values}))
    return b"".join(tfrecord.framed(record.SerializeToString()) for record in found)
