import dataclasses
import random

import pytest

from benchmarks.published_runs import RUNS
from trainer.config.hardware import accelerator
from trainer.config.job import load_job
from trainer.parallel.candidates import candidates
from trainer.parallel.layout import Layout
from trainer.parallel.network import Network
from trainer.parallel.step_time import Predictor

GIGABYTE = 1e9


def test_the_error_against_published_runs_is_what_the_docs_say():
    errors = []
    for run in RUNS:
        predictor = Predictor(run.job, run.accelerator, attention=run.attention)
        errors.append(abs(predictor.predict(run.layout, run.kept).seconds / run.seconds - 1))
    assert max(errors) < 0.21 and max(errors[1::2]) < 0.14
    assert sum(errors) / len(errors) < 0.07


@pytest.mark.parametrize("pod", ["v3-32", "v5e-64", "v5p-128", "v6e-256", "tpu7x-8", "h100-16"])
@pytest.mark.parametrize("recipe", ["gpt2-345m", "bert-pretrain", "pax-1b"])
@pytest.mark.parametrize("scan", [False, True])
def test_no_layout_beats_the_peak_and_none_gains_by_recomputing_or_offloading(recipe, pod, scan):
    settings = ["mesh=null", "remat=null", "batch=512", f"scan_layers={scan}"]
    job, pod = load_job(recipe, settings), accelerator(pod)
    predict = Predictor(job, pod).predict
    at_peak = 512 * job.flops_per_sequence / (pod.flops * pod.devices)
    for layout in random.Random(0).sample(candidates(job, pod), 10):
        assert min(predict(layout)) >= 0 and predict(layout).seconds > at_peak
        on_device = dataclasses.replace(layout, offload_activations=False)
        assert predict(on_device).seconds <= predict(layout).seconds
        levels = ["dots", "attention", "attention_output", "full"]
        if not scan:  # in a scan, `none` pays for what it stores: see the next test
            levels.insert(0, "none")
        busy = [sum(predict(dataclasses.replace(layout, remat=name))[:3]) for name in levels]
        assert busy == sorted(set(busy))


def test_a_scan_pays_for_storing_what_unrolled_layers_fuse():
    def seconds(scan, remat):
        job = load_job("gpt2-345m", [f"scan_layers={scan}"])
        return Predictor(job, accelerator("h100-1")).predict(Layout(16, 16, remat=remat)).seconds

    assert seconds(False, "none") < seconds(False, "dots") == seconds(True, "dots")
    assert seconds(True, "dots") < seconds(True, "none")


def gather(pod, axis, slices=1, dcn=None, **mesh):
    network = Network(accelerator(pod, slices), Layout(1, 1, mesh, dcn or {}))
    return network.gather(GIGABYTE, axis, count=0)


def test_a_gather_uses_every_link_that_its_axis_spans():
    # 90 GB/s each way on each link. A side of 16 is a ring, and one of 8 is a line.
    assert gather("v6e-256", "fsdp", fsdp=256) == pytest.approx(255 / 256 / (4 * 90))
    assert gather("v6e-256", "fsdp", replica=16, fsdp=16) == pytest.approx(15 / 16 / (2 * 90))
    assert gather("v6e-64", "fsdp", fsdp=64) == pytest.approx(63 / 64 / (2 * 90))


def test_slices_exchange_their_shards_over_the_slower_network():
    within = gather("v6e-64", "fsdp", fsdp=64)
    across = gather("v6e-64", "fsdp", slices=4, dcn={"fsdp": 4}, fsdp=256)
    assert across - within == pytest.approx(3 / 4 / 64 / 12.5)


def test_gpus_leave_their_host_only_on_the_outer_axis():
    assert gather("h100-16", "tensor", replica=2, tensor=8) == pytest.approx(7 / 8 / 450)
    assert gather("h100-16", "replica", replica=2, tensor=8) == pytest.approx(1 / 2 / 25)
