"""`trainer check`, on virtual CPU devices and with the real compilers."""

import json
import sys

import pytest
import yaml

from infra.config.pins import versions
from tests.compilers import CLEAN
from tests.matrices import sampled
from tests.processes import ROOT, started, trainer
from tests.runtimes import python_for
from trainer.check.display import compare, render

# Billions of parameters, devices, batch, and the mesh's replica, tensor and stage.
SERIES = {
    "1b": (1.3, 128, 512, 128, 1, 1),
    "5b": (5.0, 160, 1280, 80, 2, 1),
    "8b": (8.3, 128, 512, 32, 4, 1),
    "10b": (10.3, 640, 1440, 80, 8, 1),
    "20b": (20.3, 640, 1440, 80, 8, 1),
    "40b": (20.3, 640, 1440, 20, 8, 4),
    "116b": (116.6, 1024, 1536, 16, 8, 8),
    "175b": (174.6, 1024, 1536, 16, 8, 8),
}


def check(job, accelerator, *settings, python=sys.executable):
    command = python, "-m", "trainer", "check", job, *settings, "--accelerator", accelerator
    with started([*command, "--json"], [CLEAN]) as (done,):  # the figures that a user would get
        done.ends_with(0)
    assert "involuntary full rematerialization" not in done.stderr.lower()
    return json.loads(done.stdout)


@pytest.mark.long
@pytest.mark.parametrize("size", sampled(SERIES, "175b"))
def test_the_scaling_series_fits_its_gpus(size):
    billions, devices, batch, replica, tensor, stage = SERIES[size]
    facts = check(f"pax-{size}", f"a100-{devices}")
    assert facts["parameters"] / 1e9 == pytest.approx(billions, abs=0.06)
    assert facts["mesh"] == {
        "replica": replica,
        "fsdp": 1,
        "expert": 1,
        "context": 1,
        "tensor": tensor,
        "stage": stage,
    }
    assert facts["batch"] == batch
    assert facts["estimated"] and facts["fits"] and facts["bytes_per_device"] < 80e9
    shard = 4 * facts["parameters"] / (tensor * stage)
    assert shard <= facts["memory"]["weights"] < 1.07 * shard  # every stage has the embeddings
    assert ("collective-permute" in facts["collective_bytes"]) == (stage > 1)


@pytest.mark.long
def test_a_job_that_does_not_fit_gets_settings_that_do():
    words = (
        "check",
        "pax-5b",
        "mesh.tensor=1",
        "optimizer.shard_over_replicas=false",
        "--accelerator",
        "h100-8",
    )
    refusal = trainer(*words, status=1).stdout
    assert "ESTIMATES" in refusal
    proposal = refusal.partition("It fits with: ")[2].split()
    assert proposal
    assert check(*words[1:2], "h100-8", *words[2:4], *proposal)["fits"]


@pytest.mark.long
def test_time_and_cost_are_predicted_unless_an_mfu_is_given():
    small = "model.layers=1", "eval.every=0"
    predicted, assumed = (check("tiny", "v5e-4", *small, *mfu) for mfu in ([], ["--mfu=0.5"]))
    at_peak = predicted["model_flops"] / (4 * 197e12)
    assert assumed["step_seconds"] == pytest.approx(at_peak / 0.5)
    assert predicted["step_seconds"] == assumed["predicted_step_seconds"] > at_peak
    assert predicted["step_seconds"] == pytest.approx(sum(predicted["predicted_parts"].values()))
    assert predicted["mfu"] == pytest.approx(at_peak / predicted["step_seconds"])
    assert predicted["dollars"] / assumed["dollars"] == pytest.approx(0.5 / predicted["mfu"])
    assert "predicted run" in render(predicted) and "at 50% MFU" in render(assumed)


@pytest.mark.long
def test_several_accelerators_are_compared_and_an_unsuitable_one_stops_no_other():
    pods = (f"--accelerator={name}" for name in ("v3-8", "v5e-4", "v6e-4"))
    done = trainer("check", "tiny", "model.layers=1", "precision=int8", *pods, "--json")
    v3, v5e, v6e = results = json.loads(done.stdout)["accelerators"]
    assert not v3["fits"] and v5e["fits"] and v6e["step_seconds"] < v5e["step_seconds"]
    lines = compare(results).splitlines()
    assert [line.split()[0] for line in lines[:3]] == ["accelerator", "v5litepod-4", "v6e-4"]
    assert "Times and costs are predictions." in lines
    assert any(line.startswith("v3-8") and "no faster than bfloat16" in line for line in lines)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("accelerator", "pins", "source"),
    [("v3-8", "tpu-v3", "the TPU compiler"), ("h100-1", "cuda", "the GPU compiler")],
)
def test_a_runtime_brings_its_compiler(accelerator, pins, source):
    small = "model.layers=1", "eval.every=0"
    facts = check("tiny", accelerator, *small, python=python_for(accelerator))
    assert facts["fits"] and not facts["estimated"] and facts["memory"]["activations"] > 0
    assert facts["compiler"] == {name: pin for name, pin in versions(pins).items() if pin}
    assert f"{source} (jax {versions(pins)['jax']}" in render(facts)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_job_of_the_v3_128_stack_fits_with_a_fused_kernel(tmp_path):
    stack = yaml.safe_load((ROOT / "infra/stacks/Pulumi.v3-128.yaml").read_text())
    (tmp_path / "job.json").write_text(json.dumps(stack["config"]["meshpod:job"]))
    facts = check(tmp_path / "job.json", "v3-128", python=python_for("v3-128"))
    assert facts["fits"] and not facts["estimated"]
    assert facts["compiler"] == versions("tpu-v3")
    assert (facts["parameters"], facts["devices"], facts["batch"]) == (354_823_168, 128, 512)
    assert any("splash" in name for name in facts["kernels"])
    # All products but attention's, which the kernel hides, and none of them twice.
    assert facts["compiled_flops"] == pytest.approx(6 * 353.5e6 * 512 * 1024, rel=0.01)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_gpu_compiler_takes_the_largest_recipe():
    facts = check("pax-175b", "a100-1024", "eval.every=0", python=python_for("a100-1024"))
    assert facts["fits"] and not facts["estimated"]
    assert facts["kernels"] == ["cudnn_fmhaSoftmax", "cudnn_fmhaSoftmaxBackward"]
    # Full rematerialisation adds up to a third, and the bubble 7%.
    assert 1.2 < facts["compiled_flops"] / facts["model_flops"] < 1.45


@pytest.mark.slow
@pytest.mark.exhaustive
def test_an_offloaded_optimizer_does_not_count_against_a_gpu():
    job = "model.layers=1", "model.width=1024", "model.heads=8", "batch=1", "eval.every=0"
    facts = check("tiny", "a100-1", *job, "optimizer.offload=true", python=python_for("a100-1"))
    assert 0 < facts["memory"]["activations"] < facts["memory"]["offloaded"]


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("recipe", "accelerator"),
    [
        ("llama-8b-lora", "v3-8"),
        ("llama-8b-lora", "v6e-4"),
        ("llama-70b-lora", "v6e-16"),
        ("llama-70b-lora", "h100-8"),
    ],
)
def test_lora_fits_a_small_pod(recipe, accelerator):
    facts = check(recipe, accelerator, python=python_for(accelerator))
    assert facts["fits"] and not facts["estimated"]
    assert facts["trainable_parameters"] < facts["parameters"] / 100
    assert facts["memory"]["weights"] < 2.2 * facts["parameters"] / facts["devices"]
