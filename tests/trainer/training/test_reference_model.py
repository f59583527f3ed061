"""DPO's reference model stays the one that the run began with."""

import math

import numpy as np
import pytest

import trainer
from tests import processes, references
from tests.matrices import sampled
from tests.sessions import JOB, on_one_device
from trainer.runs import Run, metrics

DPO = [word for word in JOB if not word.startswith(("model.", "sequence_length", "eval"))]
DPO += ["objective=dpo", "dpo.beta=0.3", "sequence_length=32", "optimizer.learning_rate=0.01"]
DPO += ["log_every=1", "eval.every=4", "eval.batches=null"]
TRAINED = "lora=null", "lora.rank=2", "freeze=[tokens,blocks.mlp]"


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dpo")
    rows = (f'{{"prompt": "{n}+1=", "chosen": "{n + 1}", "rejected": "{n}"}}\n' for n in range(40))
    (folder / "pairs.jsonl").write_text("".join(rows))
    base = references.saved(references.small_model("llama", num_hidden_layers=4), folder / "base")
    data = (f"data.{part}={folder}/pairs.jsonl" for part in ("train", "validation"))
    return [*DPO, f"init_from={base}", *data]


def train(job, output, steps, *words):
    with on_one_device():
        return trainer.train("tiny", [*job, f"output={output}", f"steps={steps}", *words])


def losses(folder, event="step"):
    return [row["loss"] for row in metrics.stream(Run(folder)) if row["event"] == event]


@pytest.mark.parametrize("trained", sampled(TRAINED, *TRAINED[:2]))
def test_it_resumes_bit_for_bit_and_is_evaluated_against_that_model(job, tmp_path, trained):
    whole = train(job, tmp_path / "whole", 4, trained)
    first, *_, last = losses(whole.folder)
    assert first == pytest.approx(math.log(2)) and last != pytest.approx(math.log(2), rel=0.01)
    train(job, tmp_path / "parts", 2, trained)
    assert train(job, tmp_path / "parts", 4, trained).fingerprint == whole.fingerprint

    with on_one_device():
        model = trainer.load(whole)
        (validation,) = losses(whole.folder, "validation")
        assert model.evaluate(part="validation")["loss"] == pytest.approx(validation, rel=1e-4)
        model.export(tmp_path / "export")
        with pytest.raises(trainer.UserError, match="needs a reference model"):
            trainer.load(tmp_path / "export").evaluate(job[-1].partition("=")[2])


def test_a_run_that_starts_from_a_lora_run_takes_that_as_its_reference(job, tmp_path):
    first = train(job, tmp_path / "first", 4, "lora.rank=2")
    tuned = "lora.rank=2", f"init_from={first.folder}", "optimizer.learning_rate=1e-20"
    second = train(job, tmp_path / "second", 1, *tuned)
    assert losses(second.folder) == pytest.approx([math.log(2)])
    with on_one_device():
        before, after = (
            trainer.load(run).log_likelihood([("3+1=", "4")]) for run in (first, second)
        )
    assert after == pytest.approx(before, rel=1e-5)


MESHES = [
    ("lora=null", "mesh.stage=2 mesh.rounds=2 mesh.fsdp=2 microbatch=1"),
    ("lora.rank=2", "mesh.fsdp=2 mesh.tensor=2"),
]


@pytest.mark.exhaustive
@pytest.mark.parametrize(("trained", "mesh"), MESHES)
def test_it_resumes_on_another_mesh(job, tmp_path, trained, mesh):
    def on_mesh(steps):
        words = *job, trained, *mesh.split(), f"output={tmp_path}/moved", f"steps={steps}"
        processes.trainer("run", "tiny", *words, processes=2, devices=2)

    on_mesh(2)
    train(job, tmp_path / "moved", 4, trained)
    on_mesh(6)
    expected = losses(train(job, tmp_path / "whole", 6, trained).folder)
    assert len(expected) == 6
    np.testing.assert_allclose(losses(tmp_path / "moved"), expected, rtol=1e-4)
