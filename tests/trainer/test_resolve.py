"""What `init_from` brings to a job, and which jobs are refused."""

import shutil

import pytest

from tests.references import saved, small_model
from tests.stored_runs import stored_run
from trainer.config.job import load_job
from trainer.errors import UserError
from trainer.hf.source import open_source
from trainer.training.resolve import resolve, resolve_architecture

SCALING = "model.family=llama model.rotary_scaling"


def begun(folder, job, tokenizer, steps=()):
    run = stored_run(folder, job.to_dict(), steps)
    tokenizer.save(run.tokenizer_folder)
    return run


def test_the_source_decides_all_but_dropout_and_is_not_needed_to_resume(tmp_path):
    source = saved(small_model("llama", attention_dropout=0.3), tmp_path / "source")
    given = load_job("gptj-6b", [f"init_from={source}", "model.dropout=0.2"])
    job, tokenizer = resolve(given)
    model = job.model
    assert (model.family, model.width, model.kv_heads, model.rotary_width) == ("llama", 32, 2, None)
    assert (model.dropout, model.attention_dropout, tokenizer.name) == (0.2, 0, "bytes")
    assert model.max_positions == 2048  # rotary positions go on
    assert resolve(job)[0] == job
    assert resolve_architecture(given).model == model

    run = begun(tmp_path / "run", job, tokenizer)
    shutil.rmtree(source)
    assert resolve(given, run)[0] == job
    with pytest.raises(UserError, match="There is no model at"):
        resolve(given.replace({"init_from": f"{source}-moved"}), run)


def test_a_run_is_a_source_at_any_complete_step(tmp_path):
    job, tokenizer = resolve(load_job("tiny"))
    begun(tmp_path, job, tokenizer)
    with pytest.raises(UserError, match="no complete checkpoint yet"):
        open_source(str(tmp_path))
    begun(tmp_path, job, tokenizer, steps=[5, 10]).checkpoint_folder(15).mkdir()
    names = tmp_path, tmp_path / "checkpoints" / "5"
    assert [open_source(str(name)).step for name in names] == [10, 5]
    with pytest.raises(UserError, match=r"no checkpoint of step 15\. Choose from: 5, 10"):
        open_source(str(tmp_path), 15)
    with pytest.raises(UserError, match="Set sequence_length=64 or less"):
        resolve(load_job("gpt2-345m", [f"init_from={tmp_path}"]))


def test_a_source_without_a_tokenizer_takes_the_jobs_and_says_so(tmp_path, capsys):
    small_model("gpt2").save_pretrained(tmp_path / "large")
    assert resolve(load_job("tiny", [f"init_from={tmp_path}/large"]))[0].tokenizer == "bytes"
    assert "has no tokenizer" in capsys.readouterr().err
    small_model("gpt2", vocab_size=100).save_pretrained(tmp_path / "small")
    with pytest.raises(UserError, match="has 257 ids"):
        resolve(load_job("tiny", [f"init_from={tmp_path}/small"]))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("model.family=t5", "Set objective=pairs"),
        ("model.family=bert objective=pairs", "Set objective=masked_lm"),
        ("objective=masked_lm", "Set objective=next_token or pairs"),
        ("objective=pairs input_length=8", "input_length=null"),
        ("model.kv_heads=2", "model.kv_heads is not a setting of model.family=gpt2.* llama"),
        ("model.rotary_base=100", "model.rotary_base is not a setting"),
        ("model.family=gptj model.tied_head=true", "model.tied_head is not a setting"),
        ("model.family=llama model.gated_mlp=false", "model.gated_mlp is not a setting"),
        ("model.family=t5 model.max_positions=64", "model.max_positions is not a setting"),
        ("model.family=gptj model.rotary_width=18", "no larger than the head"),
        ("model.family=llama model.head_width=7", "an even number"),
        (f"{SCALING}.factor=2 model.rotary_scaling.method=yarn", "needs .*original_positions"),
        (f'{SCALING}={{"method":"linear","factor":2,"amplitude":2}}', "has no amplitude"),
    ],
)
def test_keys_that_do_not_suit_the_family_are_refused(words, message):
    with pytest.raises(UserError, match=message):
        resolve(load_job("tiny", words.split()))


@pytest.mark.slow
def test_a_recipe_describes_the_model_that_it_starts_from():
    job = load_job("bert-pretrain", ["dropout_rng=hash"])  # which only a run fills in
    assert resolve_architecture(job) == resolve(job)[0]


def test_a_run_may_itself_be_named_like_a_checkpoint(tmp_path):
    job, tokenizer = resolve(load_job("tiny"))
    run = begun(tmp_path / "checkpoints" / "1", job, tokenizer, [5])
    assert open_source(str(run.folder)).step == 5
