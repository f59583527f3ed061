"""Every family and objective, by the real compiler of each accelerator's runtime."""

import pytest

from tests.compilers import FAMILIES, MODERN, compile_jobs
from tests.matrices import sampled
from trainer.config import plugins
from trainer.config.job import load_job
from trainer.config.model import family_named
from trainer.objectives import Objective

pytestmark = pytest.mark.slow
exhaustive = pytest.mark.exhaustive

# Eight devices of each kind, and the job that CI compiles for them.
SAMPLE = {
    "v2-8": "gpt2",
    "v3-8": "t5",
    "v4-16": "gptj",
    "v5e-8": "gpt2-pairs",
    "v5p-16": "llama",
    "v6e-8": "gptj-pairs",
    "tpu7x-8": "bert",
    "a100-8": "llama-dpo",
    "h100-8": "llama-pairs",
}
ACCUMULATING = "mesh.replica=2 mesh.fsdp=2 mesh.tensor=2 batch=8 microbatch=1"
PIPELINED = "mesh.stage=2 mesh.replica=-1 batch=8 microbatch=1"


def assert_compile(accelerator, names):
    results = compile_jobs(accelerator, *(f"{FAMILIES[name]} {ACCUMULATING}" for name in names))
    for name, result in zip(names, results, strict=True):
        assert result.get("microbatches") == 2, (name, result)
        assert result["collectives"]["all-gather"] > 0
        fused = "cudnn" if accelerator[0] in "ah" else "splash"
        is_capped = fused == "cudnn" and name.startswith("gemma2")  # which cuDNN cannot do
        assert any(fused in kernel for kernel in result["kernels"]) != is_capped, name


def test_the_matrix_has_every_family_and_objective():
    jobs = [load_job("tiny", words.split()) for words in FAMILIES.values()]
    every = {
        (family, objective)
        for family in plugins.FAMILIES
        for objective in plugins.OBJECTIVES
        if family_named(family).kind in plugins.load("objective", objective, Objective).model_kinds
    }
    assert {(job.model.family, job.objective) for job in jobs} == every
    basic = {name for name in FAMILIES if name.partition("-")[0] not in MODERN}
    # Chat compiles to the program of pairs. DPO's differs between families only as theirs do.
    others = {name for name in basic if name.endswith(("-chat", "-dpo"))} - {"llama-dpo"}
    assert set(SAMPLE.values()) == basic - others


@pytest.mark.parametrize("accelerator", sampled(SAMPLE, "v3-8", "v6e-8"))
def test_alternating_windows_and_expert_parallelism(accelerator):
    mixture = f"{FAMILIES['qwen3_moe']} mesh.expert=2 mesh.fsdp=2 mesh.tensor=2 batch=8"
    windows, experts = compile_jobs(
        accelerator, f"{FAMILIES['gemma3']} mesh.fsdp=8 batch=8", mixture
    )
    on_gpu = accelerator[0] in "ah"
    assert any(("cudnn" if on_gpu else "splash") in kernel for kernel in windows["kernels"])
    assert any("gmm" in kernel for kernel in experts["kernels"]) != on_gpu
    assert experts["collectives"]["all-to-all"] > 0


@pytest.mark.parametrize("accelerator", sampled(SAMPLE, "v3-8", "v6e-8", "h100-8"))
def test_dpo_with_lora(accelerator):
    (result,) = compile_jobs(accelerator, f"{FAMILIES['llama-dpo']} lora.rank=8 {ACCUMULATING}")
    assert result.get("microbatches") == 2, result
    assert any(("cudnn" if accelerator[0] in "ah" else "splash") in k for k in result["kernels"])


# The test of masked cuDNN attention compiles for an A100 too.
@pytest.mark.parametrize("accelerator", sampled(SAMPLE, *SAMPLE.keys() - {"a100-8"}))
def test_matrix_sample(accelerator):
    assert_compile(accelerator, [SAMPLE[accelerator]])


@exhaustive
@pytest.mark.parametrize("accelerator", SAMPLE)
def test_matrix_rest(accelerator):
    assert_compile(accelerator, [name for name in FAMILIES if name != SAMPLE[accelerator]])


@pytest.mark.parametrize(
    "accelerator",
    ["v6e-4", *(pytest.param(a, marks=exhaustive) for a in ("v4-8", "v5e-4", "v5p-8", "tpu7x-8"))],
)
def test_the_options_for_several_slices_are_accepted(accelerator):
    (result,) = compile_jobs(accelerator, "mesh.fsdp=-1 model.layers=1", slices=2)
    assert result["collectives"]["all-gather"] > 0


@pytest.mark.parametrize(
    "accelerator", ["h100-4", "v6e-4", pytest.param("v5p-8", marks=exhaustive)]
)
def test_context_parallelism_with_offloaded_activations_and_int8(accelerator):
    mesh = "mesh.context=2 mesh.fsdp=2 batch=4 microbatch=2 sequence_length=256"
    saving = "remat=attention offload_activations=true precision=int8"
    (result,) = compile_jobs(accelerator, f"{FAMILIES['llama']} {mesh} {saving}")
    assert result["collectives"]["all-to-all"] > 0
    assert result["int8"] and result["host_memory"]
    # Two layers. The forward kernel is not repeated.
    assert set(result["kernels"].values()) == {2}


def test_gpus_overlap_fsdp_with_the_next_layer_and_repeat_no_kernel_for_it():
    meshes = "mesh.fsdp=4 microbatch=1", "mesh.tensor=4 microbatch=4"
    jobs = (f"{mesh} batch=4 model.layers=4 remat=full" for mesh in meshes)
    fsdp, tensor = compile_jobs("h100-4", *jobs)
    assert fsdp["pipelined_collectives"]
    for result in (fsdp, tensor):
        assert result["kernels"] == {"cudnn_fmhaSoftmax": 8, "cudnn_fmhaSoftmaxBackward": 4}


def test_the_compiler_judges_the_users_options():
    fusion, limit = "xla_tpu_enable_async_collective_fusion", "xla_tpu_scoped_vmem_limit_kib"
    fused_gathers = f"{fusion}=true compiler_options.{fusion}_fuse_all_gather=true"
    settings = f"{limit}=98304", "xla_no_such=1", f"{limit}=lots", fused_gathers
    jobs = (f"mesh.fsdp=4 model.layers=1 compiler_options.{setting}" for setting in settings)
    accepted, *refused = compile_jobs("v6e-4", *jobs, step="eval")
    assert accepted["kernels"]
    for setting, result in zip(settings[1:], refused, strict=True):
        assert f"refuses compiler_options.{setting.partition('=')[0]}" in result["mistake"]


@pytest.mark.parametrize(
    "accelerator",
    ["v3-8", *(pytest.param(a, marks=exhaustive) for a in [*SAMPLE][:-2] if a != "v3-8")],
)
def test_float32_on_a_tpu(accelerator):
    (result,) = compile_jobs(accelerator, "precision=float32 mesh.replica=-1 model.layers=1")
    assert set(result["float32_matmuls"]) == set(result["float32_kernels"]) == {True}


@exhaustive
def test_bfloat16_is_not_slowed_to_float32():
    (result,) = compile_jobs("v3-8", "mesh.replica=-1 model.layers=1")
    assert set(result["float32_matmuls"]) == set(result["float32_kernels"]) == {False}


@exhaustive
def test_float32_and_fp8_on_a_gpu():
    exact, fp8 = compile_jobs("h100-1", "precision=float32 model.layers=1", "precision=fp8")
    assert set(exact["float32_matmuls"]) == {True} and not exact["fp8"]
    assert fp8["fp8"] and fp8["kernels"]
    assert fp8["flops"] == 6 * 16 * 128 * (2 * 12 * 256**2 + 384 * 256)


@pytest.mark.parametrize(
    "name", ["gpt2-pairs", *(pytest.param(n, marks=exhaustive) for n in ("t5", "bert"))]
)
def test_masked_cudnn_attention_in_a_pipeline_at_an_odd_length(name):
    lengths = "sequence_length=63" + " input_length=32" * (name == "t5")
    (result,) = compile_jobs("a100-40gb-4", f"{FAMILIES[name]} {PIPELINED} {lengths}")
    assert result["collectives"]["collective-permute"] > 0
    # Five ticks of one layer. Activation checkpointing does not repeat the forward kernel.
    assert result["kernels"] == {
        "cudnn_fmhaScaleBiasSoftmax": 5,
        "cudnn_fmhaScaleBiasSoftmaxBackward": 5,
    }


@exhaustive
def test_masked_cudnn_attention_in_evaluation():
    jobs = f"{FAMILIES['bert']} {PIPELINED} sequence_length=63", f"{FAMILIES['t5']} mesh.fsdp=4"
    for result in compile_jobs("h100-4", *jobs, step="eval"):
        assert set(result["kernels"]) == {"cudnn_fmhaScaleBiasSoftmax"}


@exhaustive
def test_an_h100_fuses_heads_of_256():
    (result,) = compile_jobs("h100-1", f"{FAMILIES['gptj']} model.heads=1 model.layers=1")
    assert result["kernels"] == {"cudnn_fmhaSoftmax": 1, "cudnn_fmhaSoftmaxBackward": 1}


@exhaustive
@pytest.mark.parametrize("accelerator", ["v3-8", "v5e-8", "v6e-8", "h100-8"])
def test_sampling_compiles(accelerator):
    job = f"{FAMILIES['t5']} model.layers=1 precision=float32 mesh.replica=-1 mesh.fsdp=2"
    (result,) = compile_jobs(accelerator, job, step="sample")
    assert set(result["float32_matmuls"]) == {True}


@exhaustive
@pytest.mark.parametrize("accelerator", ["v5p-8", "v3-8"])
def test_a_tpu_takes_a_circular_pipeline_with_an_offloaded_optimizer(accelerator):
    mesh = "mesh.stage=2 mesh.rounds=2 mesh.fsdp=2 microbatch=2 model.layers=4"
    (result,) = compile_jobs(accelerator, f"{mesh} mesh.replica=-1 optimizer.offload=true")
    assert result["collectives"]["collective-permute"] > 0
