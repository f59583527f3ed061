"""Runs that train a LoRA adapter, and what they store."""

import json
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers

import trainer
from tests import processes, programs, references
from tests.sessions import JOB, on_one_device
from trainer.checkpoint.stored_arrays import StoredArrays
from trainer.config.job import load_job
from trainer.runs import FROZEN, Run

TUNING = [word for word in JOB if not word.startswith("model.")]
TUNING += ["lora.rank=2", "optimizer.learning_rate=0.03", "checkpoint.every=2", "log_every=1"]


def train(base, output, steps, *words):
    with on_one_device():
        words = f"init_from={base}", f"output={output}", f"steps={steps}", *words
        return trainer.train("tiny", [*TUNING, *words])


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return references.saved(references.small_model("llama"), tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def whole(base, tmp_path_factory):
    return train(base, tmp_path_factory.mktemp("runs") / "whole", 4)


@pytest.fixture
def copy(whole, tmp_path):
    return Run(shutil.copytree(whole.folder, tmp_path / "copy"))


def stored_weights(run, step):
    names = StoredArrays.at(run.checkpoint_folder(step) / "state").names()
    return {name.removeprefix("weights.") for name in names if name.startswith("weights.")}


def test_checkpoints_hold_only_the_adapter(whole):
    run = Run(whole.folder)
    assert run.checkpoints() == [2, 4] and run.manifest(4)["format"] == 2
    assert {name.rpartition(".")[2] for name in stored_weights(run, 4)} == {"lora_a", "lora_b"}
    assert stored_weights(run, FROZEN) == set(run.manifest(4)["frozen"]) > {"tokens.table"}


def test_it_resumes_bit_for_bit_and_branches_without_its_base(base, whole, tmp_path):
    gone = shutil.copytree(base, tmp_path / "base")
    train(gone, tmp_path / "a", 2)
    shutil.rmtree(gone)
    written = (tmp_path / "a/frozen/complete.json").stat().st_mtime_ns
    assert train(gone, tmp_path / "a", 4).fingerprint == whole.fingerprint
    assert (tmp_path / "a/frozen/complete.json").stat().st_mtime_ns == written

    branch = f"branch_from={tmp_path}/a/checkpoints/2"
    train(gone, tmp_path / "b", 3, branch)
    shutil.rmtree(tmp_path / "a")
    assert train(gone, tmp_path / "b", 4, branch).fingerprint == whole.fingerprint


def test_the_merged_export_and_the_adapter_are_the_same_model(base, whole, tmp_path):
    def logits(model):
        with torch.no_grad():
            return model(torch.arange(12)[None]).logits

    def load(folder):
        return transformers.AutoModelForCausalLM.from_pretrained(folder)

    with on_one_device():
        model = trainer.load(whole)
        model.export(tmp_path, adapter=True)
        adapted = logits(peft.PeftModel.from_pretrained(load(base), tmp_path))
        assert base not in "".join(f.read_text() for f in tmp_path.glob("[aR]*.[jm]*"))
        with pytest.raises(trainer.UserError, match="a LoRA adapter without its model"):
            trainer.load(tmp_path)
        model.export(tmp_path, overwrite=True)
        with pytest.raises(trainer.UserError, match="has no adapter"):
            trainer.load(tmp_path).export(tmp_path / "again", adapter=True)
    assert not list(tmp_path.glob("adapter*"))  # transformers would apply it a second time
    torch.testing.assert_close(logits(load(tmp_path)), adapted, atol=1e-4, rtol=0)
    assert (adapted - logits(load(base))).abs().max() > 0.1


def test_the_adapter_names_the_model_that_it_was_trained_on(base, copy, tmp_path, capsys):
    other = references.saved(references.small_model("llama"), tmp_path / "other")
    train(other, copy.folder, 5)
    assert Run(copy.folder).origin() == base
    stretched = train(base, tmp_path / "stretched", 1, "model.rotary_base=100")
    capsys.readouterr()
    with on_one_device():
        trainer.load(copy.folder).export(tmp_path / "a", adapter=True)
        said = capsys.readouterr().err
        assert f"on top of {base}," in said and "Warning" not in said
        trainer.load(stretched).export(tmp_path / "b", adapter=True)
    assert "Warning: the run set model.rotary_base" in capsys.readouterr().err


@pytest.mark.parametrize("damage", ["removed", "flipped", "swapped"])
def test_damaged_frozen_weights_are_named_and_no_checkpoint_is_set_aside(base, copy, damage):
    folder = copy.checkpoint_folder(FROZEN)
    if damage == "flipped":
        file = max(folder.glob("state/ocdbt.process_0/d/*"), key=lambda f: f.stat().length)
        file.write_bytes(file.read_bytes()[::-1])
    else:
        shutil.rmtree(folder)
    if damage == "swapped":
        other = references.small_model("llama", initializer_range=0.5)
        other = train(references.saved(other, f"{copy.folder}-base"), f"{copy.folder}-2", 1)
        shutil.copytree(f"{other.folder}/frozen", folder)
    with pytest.raises(trainer.UserError, match=r"The frozen weights in .*copy/frozen cannot"):
        train(base, copy.folder, 6)
    with on_one_device(), pytest.raises(trainer.UserError, match="The frozen weights in"):
        trainer.load(copy.folder).generate("a")
    assert copy.checkpoints() == [2, 4]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("lora.rank=3", "lora.rank was 2, not 3"),
        ("lora.alpha=2", "lora.alpha was 4.0, not 2.0"),
        ("lora.targets=attention", "lora.targets was"),
        ("lora=null", "lora.rank was 2, not None"),
    ],
)
def test_another_adapter_cannot_resume_it(base, copy, change, message):
    with pytest.raises(trainer.UserError, match=message):
        train(base, copy.folder, 6, change)


def test_the_same_adapter_in_other_words_can(base, copy):
    assert train(base, copy.folder, 5, "lora.alpha=4", "lora.targets=self_attn,mlp").step == 5


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("lora.rank=2 lora.targets=c_atn", "matches no linear layer.*Did you mean c_attn"),
        ("lora.rank=2 lora.targets=lm_head", "Choose from: c_attn, c_fc, c_proj, down, key"),
        ("lora.rank=33", "above the model's width of 32"),
        ("lora.alpha=2", "lora.rank is required"),
        ("lora.rank=2 freeze=tokens", "LoRA freezes the whole model"),
        ("lora.rank=2 lora.targets=[]", "lora.targets is empty"),
        ("lora.rank=2 optimizer.name=muon", "Set optimizer.name=adamw"),
        ("lora.rank=2 optimizer.name=adafactor", "Set optimizer.name=adamw"),
    ],
)
def test_mistakes(words, message):
    with pytest.raises(trainer.UserError, match=message):
        programs.build(*words.split())


def test_frozen_weights_are_bfloat16_unless_the_precision_or_the_job_says_otherwise():
    def dtypes(*words):
        weights = programs.build("lora.rank=2", *words).states.abstract_weights()
        return weights["tokens.table"].dtype.name, weights["blocks.mlp.up.lora_a"].dtype.name

    assert dtypes("precision=bfloat16") == ("bfloat16", "float32")
    assert dtypes("precision=bfloat16", "frozen_dtype=float32") == ("float32", "float32")
    assert dtypes("precision=float32") == ("float32", "float32")
    assert load_job("llama-8b-lora", ["lora.rank=null"]).lora is None


def losses(folder):
    lines = [line for f in sorted(folder.glob("metrics/*")) for line in f.read_text().splitlines()]
    return {r["step"]: r["loss"] for r in map(json.loads, lines) if r["event"] == "step"}


@pytest.mark.long
def test_it_resumes_on_another_mesh_of_two_processes(base, whole, tmp_path):
    def run(steps, *mesh, **hosts):
        words = *TUNING, f"init_from={base}", f"output={tmp_path}", f"steps={steps}", *mesh
        processes.trainer("run", "tiny", *words, **hosts)

    run(2, "mesh.fsdp=2", "mesh.tensor=2", processes=2, devices=2)
    train(base, tmp_path, 4)
    expected = losses(Run(whole.folder).folder)
    assert len(expected) == 4
    np.testing.assert_allclose([*losses(tmp_path).values()], [*expected.values()], rtol=1e-5)
