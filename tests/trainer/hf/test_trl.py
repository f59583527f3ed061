"""The losses of chat and DPO, with transformers and TRL as the judges."""

import copy

import datasets
import jax
import numpy as np
import peft
import pytest
import torch
import trl

from tests import chats, programs, references
from tests.chats import real_template, turns, write_rows
from tests.corpora import sentences
from tests.matrices import sampled
from trainer.data.tokenizers import load_tokenizer
from trainer.export.adapter import AdapterExport, peft_tensors
from trainer.export.writer import hf_tensors
from trainer.hf.source import open_source
from trainer.training import feed

TEXTS = sentences(24)
TRIPLES = list(zip(TEXTS[0:15:3], TEXTS[1::3], TEXTS[2::3], strict=False))
PREFERENCES = {
    # A prompt that ends in a space gives its last token to the answer.
    "text": [{"prompt": f"{p} ", "chosen": c[2:], "rejected": r[2:]} for p, c, r in TRIPLES],
    "implicit": [{"chosen": f"{p} a{c}", "rejected": f"{p} b{r}"} for p, c, r in TRIPLES],
    "messages": [
        {"prompt": turns(p), "chosen": turns("-", c)[1:], "rejected": turns("-", r)[1:]}
        for p, c, r in TRIPLES
    ],
    "whole": [
        {"chosen": turns("a", "b", p, c), "rejected": turns("a", "b", p, r)} for p, c, r in TRIPLES
    ],
}
METRICS = {"chosen_reward": "chosen", "rejected_reward": "rejected"}
METRICS |= {"reward_margin": "margins", "reward_accuracy": "accuracies"}


def with_tokenizer(kind, template, folder):
    model = references.small_model(kind, vocab_size=320)
    model.save_pretrained(folder)
    return model, str(chats.tokenizer_for(real_template(template), folder))


def opened(base, rows, folder, *words, devices=1):
    """A program, its weights, and all of the rows as one batch, padded with empty sequences."""
    data = write_rows(folder / "rows.jsonl", rows)
    words = f"data.cache={folder}/cache", "batch=8", "sequence_length=320", *words
    program, weights = references.imported(base, *words, devices=devices)
    tokenizer = load_tokenizer(base)
    feed.prepare_data(program.job, tokenizer, [str(data)])
    examples = feed.open_evaluation(program.job, tokenizer, [str(data)])
    assert len(examples) < 8
    return program, jax.device_get(weights), examples.read(0, 8)


def step(program, weights, batch):
    """The metrics, and the gradients by transformers' names. Copies make the reference."""
    state = programs.placed_state(program, weights)
    metrics, gradients = jax.jit(program.loss_and_gradients)(state["weights"], batch, state["step"])
    stored = program.states.to_stored(state | {"weights": state["weights"] | gradients})
    return jax.device_get((metrics, program.states.trainable(stored["weights"])))


def named(program, gradients):
    return dict(hf_tensors(program.architecture, program.rules, lambda wanted: gradients))


CHATS = [("llama", "llama3"), ("qwen3", "qwen3"), ("gemma3", "gemma3"), ("mistral", "mistral")]
CHATS += [("gpt2", "smollm2")]


@pytest.mark.parametrize(("kind", "template"), sampled(CHATS, CHATS[0]))
def test_packed_and_unpacked_chat_losses_are_transformers(kind, template, tmp_path):
    model, base = with_tokenizer(kind, f"{template}_training", tmp_path / "base")
    rows = [{"messages": turns(*TEXTS[n : n + 2 + n % 3])} for n in range(0, 24, 4)]
    tokenizer, losses, count = chats.theirs(base), [], 0
    for row in rows:
        given = tokenizer.apply_chat_template(
            row["messages"], return_assistant_tokens_mask=True, return_tensors="pt"
        )
        labels = given["input_ids"].masked_fill(given["assistant_masks"] == 0, -100)
        scored = int(given["assistant_masks"].sum())
        losses.append(model(given["input_ids"], labels=labels).loss * scored)
        count += scored
    (expected := sum(losses) / count).backward()
    wanted = references.their_gradients(model, tmp_path / "gradients")

    program, weights, packed = opened(base, rows, tmp_path, "objective=chat")
    unpacked = opened(base, rows, tmp_path, "objective=chat", "data.pack=false")[2]
    assert packed["segments"].max() > 1 == unpacked["segments"].max()
    run = jax.jit(program.loss_and_gradients)
    for batch in packed, unpacked:
        metrics, gradients = run(weights, batch, 0)
        assert metrics["loss"] == pytest.approx(expected.item(), rel=1e-6)
        programs.assert_trees_close(named(program, gradients), wanted)


def trl_step(policy, reference, base, rows, folder, before=lambda: None):
    """TRL's loss and metrics for all the rows at once. The gradients are left in the policy."""
    settings = trl.DPOConfig(
        folder / "trl",
        beta=0.3,
        use_cpu=True,
        bf16=False,
        report_to=[],
        activation_checkpointing=False,
    )
    data, tokenizer = datasets.Dataset.from_list(rows), chats.theirs(base)
    judge = trl.DPOTrainer(
        policy, reference, settings, train_dataset=data, processing_class=tokenizer
    )
    before()
    loss = judge.compute_loss(judge.model.train(), judge.data_collator(list(judge.train_dataset)))
    loss.backward()
    logged = judge._metrics["train"]
    return {"loss": loss.item()} | {k: logged[f"rewards/{name}"][0] for k, name in METRICS.items()}


def assert_same_metrics(ours, theirs):
    assert abs(theirs["reward_margin"]) > 0.01 and abs(theirs["loss"] - np.log(2)) > 0.005
    assert {key: ours[key] for key in theirs} == pytest.approx(theirs, abs=1e-4)


DPO = [
    ("llama", "llama3", "messages", ""),
    ("llama", "llama3", "text", "data.pack=false"),
    ("gpt2", "smollm2", "implicit", "model.dropout=0.5 microbatch=2"),
    ("qwen3", "qwen3", "whole", "mesh.fsdp=2 mesh.tensor=2"),
    ("qwen3", "qwen3_thinking_2507", "messages", "mesh.replica=2 mesh.context=2 microbatch=2"),
    ("gemma3", "gemma3", "whole", "mesh.stage=2 mesh.fsdp=2 microbatch=2"),
    ("mixtral", "mistral", "messages", "mesh.expert=2 mesh.tensor=2"),
]


@pytest.mark.parametrize(("kind", "template", "form", "words"), sampled(DPO, DPO[0]))
def test_dpo_gives_trls_loss_rewards_and_gradients(kind, template, form, words, tmp_path):
    reference, base = with_tokenizer(kind, template, tmp_path / "base")
    policy, rows = copy.deepcopy(reference), PREFERENCES[form]
    with torch.no_grad():
        for parameter in policy.parameters():
            parameter += 0.02 * torch.randn_like(parameter)
    policy.save_pretrained(tmp_path / "policy")
    expected = trl_step(policy, reference, base, rows, tmp_path)

    words, devices = ("objective=dpo", "dpo.beta=0.3", *words.split()), 4 if "mesh" in words else 1
    program, frozen, batch = opened(base, rows, tmp_path, *words, devices=devices)
    assert (batch["segments"].max() > 2) == program.job.data.pack
    alone, weights = references.imported(tmp_path / "policy")
    weights = jax.device_get(weights) | {f"reference.{name}": w for name, w in frozen.items()}
    metrics, gradients = step(program, weights, batch)
    assert_same_metrics(metrics, expected)
    wanted = references.their_gradients(policy, tmp_path / "gradients")
    programs.assert_trees_close(named(alone, gradients), wanted, 2e-4)


@pytest.mark.exhaustive
def test_dpo_under_lora_switches_the_adapter_off_as_trl_does(tmp_path):
    model, base = with_tokenizer("llama", "llama3", tmp_path / "base")
    words, rows = ("objective=dpo", "dpo.beta=0.3", "lora.rank=4"), PREFERENCES["messages"]
    program, weights, batch = opened(base, rows, tmp_path, *words)
    random = programs.random_weights(program)
    weights |= {name: 0.3 * random[name] for name in program.architecture.lora.shapes}
    (folder := tmp_path / "adapter").mkdir()
    export = AdapterExport(open_source(base), program.architecture, load_tokenizer(base), "float32")
    export.write(peft_tensors(program.architecture, weights), folder, 10**9, "adapter")
    policy = peft.PeftModel.from_pretrained(model, folder, is_trainable=True)
    # TRL would take a copy of an adapter that is already there for the reference.
    trained = copy.deepcopy(peft.get_peft_model_state_dict(policy))
    peft.set_peft_model_state_dict(policy, {name: 0 * tensor for name, tensor in trained.items()})
    expected = trl_step(
        policy, None, base, rows, tmp_path, lambda: peft.set_peft_model_state_dict(policy, trained)
    )

    metrics, gradients = step(program, weights, batch)
    assert_same_metrics(metrics, expected)
    wanted = {
        name.replace(".default", ""): parameter.grad.numpy()
        for name, parameter in policy.named_parameters()
        if ".default" in name
    }
    programs.assert_trees_close(dict(peft_tensors(program.architecture, gradients)), wanted, 2e-4)
