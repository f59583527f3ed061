"""However a job is spread, it computes what one device does, dropout included."""

import functools

import pytest

from tests.matrices import sampled
from tests.programs import (
    assert_trees_close,
    build,
    loss_and_gradients,
    random_batch,
    random_weights,
)

DROPOUT = "model.dropout=0.1"


@functools.cache
def result(devices, settings):
    program = build(DROPOUT, *settings.split(), devices=devices)
    return loss_and_gradients(program, random_weights(program), random_batch(program))


@pytest.mark.parametrize(
    ("devices", "settings"),
    [
        *sampled((2, f"mesh.{axis}=2") for axis in ("replica", "fsdp", "context", "tensor")),
        (2, "mesh.tensor=2 mesh.shard_sequence=false remat=dots"),
        (4, "mesh.stage=4 microbatch=2"),
        (2, "mesh.stage=2 mesh.rounds=2 microbatch=4"),
        (8, "mesh.replica=2 mesh.fsdp=2 mesh.tensor=2 microbatch=2 remat=full"),
        (8, "mesh.stage=2 mesh.fsdp=2 mesh.tensor=2 microbatch=2 mesh.rounds=2 remat=full"),
        (8, "mesh.dcn.stage=2 mesh.replica=2 mesh.tensor=2 microbatch=4 scan_layers=false"),
        (8, "mesh.fsdp=2 mesh.context=2 mesh.tensor=2 microbatch=4 remat=attention"),
        (8, "mesh.stage=2 mesh.replica=2 mesh.context=2 microbatch=2 remat=attention_output"),
        *sampled([(4, "mesh.dcn.context=2 mesh.context=2 mesh.shard_sequence=false")]),
        (2, "mesh.fsdp=2 remat=attention offload_activations=true"),
        (1, "microbatch=4 scan_layers=false remat=full"),
    ],
)
def test_loss_and_gradients_match_one_device(devices, settings):
    expected_loss, expected_gradients = result(1, "")
    loss, gradients = result(devices, settings)
    assert loss == pytest.approx(expected_loss, abs=1e-5)
    assert_trees_close(gradients, expected_gradients)
