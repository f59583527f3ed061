"""LoRA's arithmetic and files, with peft as the judge."""

import warnings

import jax
import numpy as np
import peft
import pytest

from tests import programs, references
from tests.matrices import sampled
from trainer.data.tokenizers import load_tokenizer
from trainer.export.adapter import AdapterExport, peft_tensors
from trainer.hf.source import open_source

LORA = "lora.rank=4", "lora.alpha=6"
CASES = [
    *((kind, "null") for kind in references.SMALL),
    ("llama", "[q_proj, value]"),
    ("gpt2", "[value, mlp.c_proj]"),
    ("gpt_neox", "[query, value]"),
    ("flan", "[encoder_blocks.attention, cross_attention.key, wi_0]"),
    ("mixtral", "[attention, mlp]"),
    ("qwen3_moe", "[query, up]"),
    ("qwen3_moe", "down_proj"),
]
SAMPLE = ("gpt_neox", "[query, value]"), ("t5", "null"), ("mixtral", "[attention, mlp]")


def adapted(folder, *words, devices=1):
    """The program, and its weights with an adapter of which no part is zero."""
    program, own = references.imported(folder, *words, devices=devices)
    random = programs.random_weights(program)
    return program, jax.device_get(own) | {n: random[n] for n in program.architecture.lora.shapes}


def in_peft(model, base, program, weights, folder):
    folder.mkdir()
    export = AdapterExport(open_source(base), program.architecture, load_tokenizer(base), "float32")
    export.write(peft_tensors(program.architecture, weights), folder, 10**9, "adapter")
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)  # which is how peft reports a missing tensor
        return peft.PeftModel.from_pretrained(model, folder, is_trainable=True).eval()


@pytest.mark.parametrize(("kind", "targets"), sampled(CASES, *SAMPLE))
def test_peft_loads_the_adapter_and_gives_our_logits_loss_and_gradients(tmp_path, kind, targets):
    model = references.small_model(kind)
    base = references.saved(model, tmp_path / "base")
    program, weights = adapted(base, *LORA, f"lora.targets={targets}")
    batch = references.padded_batch(program)
    assert references.logit_error(program, weights, model, batch) > 0.05  # the adapter matters
    theirs = in_peft(model, base, program, weights, tmp_path / "adapter")
    assert references.logit_error(program, weights, theirs.base_model.model, batch) < 1e-4

    loss, gradients = programs.loss_and_gradients(program, weights, batch)
    assert gradients.keys() == program.architecture.lora.shapes.keys()
    expected = references.their_loss(theirs.base_model.model, batch)
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    ours = dict(peft_tensors(program.architecture, gradients))
    trained = {
        n.replace(".default", ""): p for n, p in theirs.named_parameters() if p.requires_grad
    }
    # Where a fused matrix is adapted in part, peft also has a gradient for the rest of B.
    wanted = {name: (p.grad * (p != 0)).numpy() for name, p in trained.items()}
    programs.assert_trees_close(ours, wanted)


@pytest.mark.parametrize("kind", sampled(["gpt2", "gptj", "gpt_neox", "gemma3", "flan"], "gpt2"))
def test_the_default_targets_and_initial_weights_are_pefts_all_linear(tmp_path, kind):
    model = references.small_model(kind)
    program, _ = references.imported(references.saved(model, tmp_path), *LORA)
    config = peft.LoraConfig(r=4, target_modules="all-linear", fan_in_fan_out=kind == "gpt2")
    theirs = peft.get_peft_model_state_dict(peft.get_peft_model(model, config))
    initial = jax.device_get(program.architecture.lora.initial_weights(0))
    ours = dict(peft_tensors(program.architecture, initial))
    assert {n: t.shape for n, t in ours.items()} == {n: t.shape for n, t in theirs.items()}
    assert program.states.trainable_parameters == sum(t.numel() for t in theirs.values())
    for name, tensor in ours.items():
        assert np.abs(tensor).max() == pytest.approx(theirs[name].abs().max().item(), rel=0.1)


MESHES = [
    ("llama", "mesh.fsdp=2 mesh.tensor=2"),
    ("gpt2", "mesh.stage=2 mesh.tensor=2 microbatch=2"),
    ("gptj", "mesh.replica=2 mesh.context=2 microbatch=1 remat=full"),
    ("flan", "mesh.fsdp=2 mesh.tensor=2 remat=attention"),
    ("mixtral", "mesh.expert=2 mesh.tensor=2"),
]


@pytest.mark.parametrize(("kind", "mesh"), sampled(MESHES, MESHES[0]))
def test_a_mesh_gives_the_gradients_of_one_device(tmp_path, kind, mesh):
    base = references.saved(references.small_model(kind), tmp_path)
    words = *LORA, "lora.targets=[attention, mlp]"
    alone, weights = adapted(base, *words)
    sharded, _ = adapted(base, *words, *mesh.split(), devices=4)
    batch = references.padded_batch(alone)
    loss, gradients = programs.loss_and_gradients(sharded, weights, batch)
    expected_loss, expected = programs.loss_and_gradients(alone, weights, batch)
    assert loss == pytest.approx(expected_loss, rel=1e-5)
    programs.assert_trees_close(gradients, expected)
