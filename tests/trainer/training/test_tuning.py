"""Layouts that are chosen by trying them: `trainer tune`, and a run that did not fit."""

import json
from unittest import mock

import jax
import pytest

from tests import sessions
from tests.processes import trainer
from trainer.check.display import as_words
from trainer.config.job import load_job
from trainer.distributed.placement import Placement
from trainer.errors import Exit, UserError
from trainer.training import tuning

OUT_OF_MEMORY = "RESOURCE_EXHAUSTED: Ran out of memory in memory space hbm."


@pytest.mark.long
def test_two_hosts_agree_on_overrides_that_a_run_then_follows(tmp_path):
    job = "tiny", *sessions.JOB
    done = trainer("tune", *job, "data.train=/no/such.txt", "--layouts=2", "--json", processes=2)
    found = json.loads(done.stdout.splitlines()[-1])
    first, second = found["trials"]
    assert 0 < first["step_seconds"] <= second["step_seconds"]
    assert found["overrides"] == first["overrides"] != second["overrides"]
    words = as_words(second["overrides"])
    run = trainer("run", *job, *words, "steps=1", f"output={tmp_path}", devices=2)
    assert second["layout"] in run.stderr


def tune(monkeypatch, *outcomes):
    monkeypatch.setattr(tuning._Tuner, "_time", mock.Mock(side_effect=outcomes))
    return tuning.tune(load_job("tiny"), len(outcomes), 1, Placement(), None)


def test_the_fastest_comes_first_and_one_that_does_not_fit_comes_last(monkeypatch):
    trials = tune(monkeypatch, jax.errors.JaxRuntimeError(OUT_OF_MEMORY), 2.0, 1.0)
    assert [trial["step_seconds"] for trial in trials] == [1.0, 2.0, None]
    with pytest.raises(UserError, match="Every layout ran out of memory"):
        tune(monkeypatch, jax.errors.JaxRuntimeError(OUT_OF_MEMORY))
    with pytest.raises(jax.errors.JaxRuntimeError, match="INTERNAL"):
        tune(monkeypatch, 1.0, jax.errors.JaxRuntimeError("INTERNAL"))


def test_a_run_takes_a_smaller_layout_if_the_compiler_cannot_fit_the_first(tmp_path, capsys):
    failures = [jax.errors.JaxRuntimeError(OUT_OF_MEMORY)]

    def fail_once(compiled):
        if failures:
            raise failures.pop()
        return compiled

    assert sessions.train(tmp_path, "steps=1", tamper=fail_once) == Exit.FINISHED
    lines = [line for line in capsys.readouterr().err.splitlines() if "parameters on" in line]
    assert len(lines) == len(set(lines)) == 2


def test_a_run_fails_once_no_smaller_layout_is_left(tmp_path):
    fail = mock.Mock(side_effect=jax.errors.JaxRuntimeError(OUT_OF_MEMORY))
    with pytest.raises(Exception, match="memory"):
        sessions.train(tmp_path, "steps=1", tamper=fail)
