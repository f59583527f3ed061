import functools

import jax
import numpy as np
import pytest

from tests.programs import (
    assert_trees_close,
    build,
    placed_state,
    random_batch,
    random_weights,
    train,
)
from trainer.data.held_out import EvalSubset
from trainer.parallel import memory
from trainer.training import state as state_module
from trainer.training.batches import batches
from trainer.training.validation import evaluate

# A large epsilon keeps Adam from blowing rounding errors up to whole steps.
SETTINGS = "model.layers=2", "optimizer.epsilon=1e-3"


@functools.cache
def plain():
    program = build(*SETTINGS)
    return train(program, random_weights(program), 3)


@pytest.mark.long
def test_sharded_and_offloaded_optimizer_state_changes_no_result():
    mesh = "mesh.replica=2", "mesh.fsdp=2", "optimizer.shard_over_replicas=true"
    program = build(*SETTINGS, *mesh, "optimizer.offload=true", devices=4)
    moment = program.states.abstract()["optimizer"]["blocks.mlp.up.kernel"]["mu"]
    assert moment.sharding.shard_shape(moment.shape) == (2, 32 // 4, 128)
    assert moment.sharding.memory_kind == "pinned_host"
    assert_trees_close(
        train(program, random_weights(program), 3)[0]["weights"], plain()[0]["weights"]
    )


def test_float16_skips_steps_until_its_scale_fits(monkeypatch):
    monkeypatch.setattr(state_module, "INITIAL_LOSS_SCALE", 2.0**26)
    program = build(*SETTINGS, "precision=float16")
    state, log = train(program, random_weights(program), 16)
    skipped = [not np.isfinite(row["gradient_norm"]) for row in log]
    assert skipped[0] and not skipped[-1] and all(row["healthy"] for row in log)
    assert state["loss_scale"] == 2.0 ** (26 - sum(skipped))
    assert (state["step"], state["updates"]) == (16, 16 - sum(skipped))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state))
    assert log[0]["loss"] == pytest.approx(plain()[1][0]["loss"], rel=1e-3)
    assert log[-1]["gradient_norm"] == pytest.approx(plain()[1][0]["gradient_norm"], rel=0.5)


def test_the_loss_in_uneven_chunks_equals_the_loss_at_once(monkeypatch):
    whole = build(*SETTINGS, "batch=3", "sequence_length=7")
    expected, expected_log = train(whole, random_weights(whole), 1)
    monkeypatch.setattr(memory, "tokens_per_loss_chunk", lambda *_: 6)
    chunked = build(*SETTINGS, "batch=3", "sequence_length=7")
    assert "6x256xf32" in chunked.lower_train_step().as_text()
    state, log = train(chunked, random_weights(chunked), 1)
    assert log[0]["loss"] == pytest.approx(expected_log[0]["loss"], rel=1e-6)
    assert_trees_close(state["weights"], expected["weights"])


class NumberedRows:
    """Rows of a batch, then rows of no weight. It notes what was asked for."""

    def __init__(self, batch):
        self.batch, self.reads = jax.device_get(batch), []

    def __len__(self):
        return len(self.batch["tokens"])

    def samples(self, batch, max_batches):
        return [EvalSubset("numbered", self, 1)]

    def read(self, start, count):
        self.reads.append((start, count))
        padded = {name: np.pad(rows, [(0, 64), (0, 0)]) for name, rows in self.batch.items()}
        return {name: rows[start : start + count] for name, rows in padded.items()}


def test_validation_counts_every_row_once_whatever_the_batch():
    rows = NumberedRows(random_batch(build(*SETTINGS)))
    program = build(*SETTINGS, "model.dropout=0.5", "batch=6", "mesh.fsdp=2", devices=2)
    weights = placed_state(program, random_weights(program))["weights"]
    result = evaluate(program, program.lower_eval_step().compile(), weights, rows)
    assert result["tokens"] == rows.batch["weights"].sum()
    assert result["loss"] == pytest.approx(plain()[1][0]["loss"], rel=1e-5)


def test_rows_are_read_once_and_land_on_their_devices():
    program = build("batch=8", "mesh.fsdp=4", "mesh.tensor=2", devices=8)
    rows = NumberedRows(random_batch(build()))
    (batch,) = batches(rows, [1], 8, program.batch_sharding)
    assert rows.reads == [(8, 8)]
    np.testing.assert_array_equal(batch["tokens"], rows.batch["tokens"][8:])


def test_fp8_products_stay_close_to_float32():
    program = build(*SETTINGS, "precision=fp8", "mesh.fsdp=2", "mesh.tensor=2", devices=4)
    assert "f8E5M2" in program.lower_train_step().as_text()
    for row, exact in zip(train(program, random_weights(program), 3)[1], plain()[1], strict=True):
        assert row["loss"] == pytest.approx(exact["loss"], rel=0.01)
        assert row["gradient_norm"] == pytest.approx(exact["gradient_norm"], rel=0.05)
