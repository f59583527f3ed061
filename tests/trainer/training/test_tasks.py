"""`eval.tasks`: scores of the live weights, which leave the training as it was."""

import json
import os
import signal
from unittest import mock

import jax
import pytest

import trainer
from tests import processes, task_files
from tests.matrices import sampled
from tests.trainer.tracking.test_wandb import attempts, rows
from trainer.inference.tasks.results import as_metrics
from trainer.report import comparison, inspection, page
from trainer.tracking import wandb_tracker

JOB = {
    "data.train": "synthetic",
    "precision": "float32",
    "steps": 3,
    "batch": 8,
    "sequence_length": 32,
    "model": {"width": 16, "heads": 2, "layers": 1},
    "eval.every": 0,
    "optimizer.learning_rate": 0.05,
}
NAMES = ["last_word", "prose", "answers"]
# The letters of a generated text, as one number that any other text would change.
SCORING = """
def checksum(doc, results):
    return {"checksum": float(sum(results[0].encode()))}
def broken(doc, results):
    raise KeyError("label")
"""


@pytest.fixture
def tasks(tmp_path):
    folder = task_files.write(tmp_path / "tasks", answers={"metric_list": [{"metric": "checksum"}]})
    (folder / "scoring.py").write_text(SCORING)
    text = (
        (folder / "answers.yaml").read_text().replace("- metric:", "- aggregation: mean\n  metric:")
    )
    text = text.replace("function: regex", "function: regex\n    fallback: ''")
    (folder / "answers.yaml").write_text(f"{text}process_results: !function scoring.checksum\n")
    return {"eval.tasks": NAMES, "eval.include_path": folder}


def train(output, keys, devices=1, trackers=()):
    with mock.patch.object(jax, "devices", return_value=jax.devices()[:devices]):
        return trainer.train("tiny", JOB | keys | {"output": output}, trackers=trackers)


def scores_of_checkpoint(run, tasks):
    with mock.patch.object(jax, "devices", return_value=jax.devices()[:1]):
        model = trainer.load(run)
    return as_metrics(model.evaluate_tasks(NAMES, include_path=tasks["eval.include_path"]))


def logged(row):
    return {key: value for key, value in row.items() if "/" in key}


def test_scores_reach_every_tracker_and_change_no_bit(tasks, tmp_path, capsys):
    with mock.patch("trainer.inference.tasks.live._SPARE_SHARE", 1e-12):  # no room for a copy
        run = train(tmp_path / "a", tasks | {"eval.tasks_every": 2, "lora.rank": 2})
    plain = train(tmp_path / "b", {"lora.rank": 2})
    assert run.fingerprint == plain.fingerprint and run.checkpoints == [3] and plain.tasks == []
    first, last = run.tasks
    assert (first["step"], last["step"]) == (2, 3) and logged(first) != logged(last)
    assert logged(last) == pytest.approx(scores_of_checkpoint(run, tasks), rel=1e-4)
    name = "prose/bits_per_byte"
    value = f"{last[name]:.4f}"
    assert f"{name} {value}" in capsys.readouterr().err
    assert f"tasks/{name}".encode() in next((tmp_path / "a/tensorboard").iterdir()).read_bytes()
    for text in (
        "".join(inspection.inspect(run.folder, as_json=False)),
        "".join(comparison.compare([run.folder, plain.folder], as_json=False)),
        page.render([run.folder, plain.folder]),
    ):
        assert name in text and value in text
    assert json.loads((tmp_path / "a/status.json").read_text())["validation_batches"] >= 6


LAYOUTS = {
    "lora in a circular pipeline": {
        "mesh": {"stage": 2, "rounds": 2, "fsdp": 2},
        "model.layers": 4,
        "lora.rank": 2,
    },
    "context": {"mesh": {"context": 2, "tensor": 2}, "model.heads": 4},
    "dpo": {"objective": "dpo", "mesh.fsdp": 4},
    "t5": {"model.family": "t5", "objective": "pairs", "mesh.stage": 4, "model.layers": 4},
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("share", [0.08, 1e-12], ids=["copied", "in place"])
def test_live_scores_equal_the_checkpoints(layout, share, tasks, tmp_path):
    with mock.patch("trainer.inference.tasks.live._SPARE_SHARE", share):
        run = train(tmp_path / "run", tasks | LAYOUTS[layout], devices=4)
    assert logged(run.tasks[0]) == pytest.approx(scores_of_checkpoint(run, tasks), rel=1e-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize("keys", [{}, {"lora.rank": 2, "frozen_dtype": "bfloat16"}])
def test_in_bfloat16_they_are_close(keys, tasks, tmp_path):
    run = train(tmp_path / "run", tasks | keys | {"precision": "bfloat16"})
    name = "prose/bits_per_byte"
    assert run.tasks[0][name] == pytest.approx(scores_of_checkpoint(run, tasks)[name], rel=0.01)


@pytest.mark.exhaustive
def test_wandb_gets_the_scores(tasks, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setitem(wandb_tracker._END_SECONDS, "finished", processes.DEADLINE)
    run = train(tmp_path / "run", tasks | {"tracking.wandb.project": "scores"})
    sent = rows(attempts(tmp_path / "run")[0])[-1]
    expected = {f"tasks/{name}": value for name, value in logged(run.tasks[0]).items()}
    assert logged(sent) == pytest.approx(expected)


class StopsAtBatch(trainer.Tracker):
    def __init__(self, batch):
        self.batch, self.seen = batch, 0

    def update(self, status):
        if self.seen < self.batch == status["validation_batches"]:
            os.kill(os.getpid(), signal.SIGTERM)
        self.seen = status["validation_batches"]


@pytest.mark.parametrize("batch", sampled([1, 2, 4], 2))
def test_a_signal_cuts_the_tasks_short(batch, tasks, tmp_path, capsys):
    """In the log-likelihoods, the generation and the scoring."""
    stopper, keys = StopsAtBatch(batch), tasks | {"eval.tasks_every": 2}
    with (
        mock.patch("trainer.inference.tasks.evaluator._SECONDS_BETWEEN_CHECKS", 0),
        pytest.raises(trainer.Stopped, match="step 2"),
    ):
        train(tmp_path / "run", keys, trackers=[stopper])
    run = trainer.api.RunResult(tmp_path / "run")
    assert (stopper.seen, run.checkpoints, run.tasks) == (batch, [2], [])
    assert "step 2: tasks cut short" in capsys.readouterr().err


def test_a_bad_task_stops_a_run_before_it_begins_and_never_after(tasks, tmp_path, capsys):
    file = tasks["eval.include_path"] / "answers.yaml"
    text, keys = file.read_text(), tasks | {"eval.tasks": "answers"}
    file.write_text(text.replace("scoring.checksum", "scoring.missing"))
    with pytest.raises(trainer.UserError, match="no function 'missing'"):
        train(tmp_path / "run", keys)
    assert not (tmp_path / "run").exists()
    file.write_text(text.replace("scoring.checksum", "scoring.broken"))
    assert train(tmp_path / "run", keys).state == "finished"
    assert "Warning: Cannot compute the scores of answers: KeyError" in capsys.readouterr().err


@pytest.mark.long
@pytest.mark.exhaustive
def test_two_processes_agree_with_one_and_stop_together(tasks, tmp_path):
    keys = JOB | tasks | {"eval.tasks_every": 1, "mesh.fsdp": 2, "output": tmp_path / "run"}
    (tmp_path / "job.yaml").write_text(json.dumps(keys | {"base": "tiny"}, default=str))
    command = [*processes.TRAINER, "run", tmp_path / "job.yaml", "steps=1000"]
    with processes.started(command, processes.hosts(2)) as group:
        group[0].wait_for("step 2: last_word")
        group[1].popen.terminate()
        for process in group:
            process.ends_with(75)
    steps = trainer.api.RunResult(tmp_path / "run").step + 1
    processes.trainer("run", tmp_path / "job.yaml", f"steps={steps}", processes=2)
    run = trainer.api.RunResult(tmp_path / "run")
    assert logged(run.tasks[-1]) == pytest.approx(scores_of_checkpoint(run, tasks), rel=1e-4)
