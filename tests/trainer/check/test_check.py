"""`trainer check`, on virtual CPU devices and with the real TPU compiler."""

import importlib.util
import json
import os

import pytest

from tests.processes import trainer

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

needs_libtpu = pytest.mark.skipif(
    not importlib.util.find_spec("libtpu") and not os.environ.get("CI"), reason="needs jax[tpu]"
)


def check(job, accelerator, *settings, status=0):
    words = "check", job, *settings, "--accelerator", accelerator, "--json"
    done = trainer(*words, status=status, XLA_FLAGS=None)  # the figures that a user would get
    assert "involuntary full rematerialization" not in done.stderr.lower()
    return json.loads(done.stdout)


@pytest.mark.parametrize(
    "size", [pytest.param(s, marks=[pytest.mark.exhaustive] * (s != "175b")) for s in SERIES]
)
def test_the_scaling_series_fits_its_gpus(size):
    billions, devices, batch, replica, tensor, stage = SERIES[size]
    facts = check(f"pax-{size}", f"a100-{devices}")
    assert facts["parameters"] / 1e9 == pytest.approx(billions, abs=0.06)
    assert facts["mesh"] == {"replica": replica, "fsdp": 1, "tensor": tensor, "stage": stage}
    assert facts["batch"] == batch
    assert facts["estimated"] and facts["fits"] and facts["bytes_per_device"] < 80e9
    shard = 4 * facts["parameters"] / (tensor * stage)
    assert shard <= facts["memory"]["weights"] < 1.07 * shard  # every stage has the embeddings
    assert ("collective-permute" in facts["collective_bytes"]) == (stage > 1)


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
    proposal = refusal.partition("It does with: ")[2].split()
    assert proposal
    assert check(*words[1:2], "h100-8", *words[2:4], *proposal)["fits"]


@pytest.mark.slow
@needs_libtpu
def test_gpt2_345m_compiles_for_v3_128_with_a_fused_kernel():
    facts = check("gpt2-345m", "v3-128")
    assert facts["fits"] and not facts["estimated"]
    assert (facts["parameters"], facts["devices"], facts["batch"]) == (354_823_168, 128, 512)
    assert any("splash" in name for name in facts["kernels"])
    # All products but attention's, which the kernel hides, and none of them twice.
    assert facts["compiled_flops"] == pytest.approx(6 * 353.5e6 * 512 * 1024, rel=0.01)


@pytest.mark.slow
@needs_libtpu
@pytest.mark.parametrize(
    ("accelerator", "slices", "devices"),
    [
        ("v2-8", 1, 8),
        ("v4-8", 1, 4),
        ("v5e-4", 1, 4),
        ("v5p-8", 1, 4),
        ("v6e-4", 2, 8),
        ("tpu7x-8", 1, 8),
    ],
)
def test_each_generation_accepts_its_compiler_options(accelerator, slices, devices):
    small = (
        "sequence_length=128",
        "model.width=512",
        "mesh.fsdp=-1",
        "mesh.tensor=2",
        "eval.every=0",
    )
    facts = check("tiny", accelerator, *small, f"--slices={slices}")
    assert (facts["estimated"], facts["devices"]) == (False, devices)
    assert any("splash" in name for name in facts["kernels"])


@pytest.mark.slow
@needs_libtpu
def test_the_tpu_compiler_takes_a_circular_pipeline_with_an_offloaded_optimizer():
    mesh = "mesh.stage=2", "mesh.rounds=2", "mesh.fsdp=2", "microbatch=2", "model.layers=4"
    facts = check("tiny", "v5p-8", *mesh, "optimizer.offload=true", "eval.every=0")
    assert facts["fits"] and not facts["estimated"]
    assert facts["collective_bytes"]["collective-permute"] > 0
