"""Small jobs, compiled in this process."""

import dataclasses

import jax
import numpy as np

from trainer.config.job import load_job
from trainer.parallel.attention_plan import AttentionPlan
from trainer.parallel.mesh import describe_devices
from trainer.parallel.search import choose_layout
from trainer.training.step import Program

SMALL = [
    "precision=float32",
    "batch=16",
    "sequence_length=16",
    "model.width=32",
    "model.layers=4",
    "model.vocab_size=200",
    "model.max_positions=128",
]


def build(*overrides, devices=1, kernel=None):
    job = load_job("tiny", [*SMALL, *overrides])
    used = jax.devices()[:devices]
    accelerator = describe_devices(used)
    program = Program(job, choose_layout(job, accelerator), accelerator, used)
    if kernel:
        plan = AttentionPlan(kernel) if isinstance(kernel, str) else kernel
        program.context = dataclasses.replace(program.context, attention=plan)
    return program


def random_batch(program, seed=0):
    random = np.random.default_rng(seed)
    shape = program.layout.batch, program.job.sequence_length
    tokens, targets = random.integers(0, program.job.model.vocab_size, (2, *shape), np.int32)
    weights = (random.random(shape) < 0.8).astype(np.float32)
    batch = {"tokens": tokens, "targets": targets, "weights": weights}
    return jax.device_put(batch, program.batch_sharding)


def random_weights(program, seed=0):
    """In stored order. Unlike initial ones, no bias is zero and no scale is one."""
    random = np.random.default_rng(seed)
    return {
        name: (name.endswith("scale") + 0.1 * random.standard_normal(shape)).astype(np.float32)
        for name, shape in program.architecture.shapes.items()
    }


def placed_state(program, weights):
    shardings = program.states.shardings()["weights"]
    return program.states.from_weights(jax.device_put(weights, shardings))


def loss_and_gradients(program, weights, batch):
    state = placed_state(program, weights)
    metrics, gradients = jax.jit(program.loss_and_gradients)(state["weights"], batch, state["step"])
    gradients = program.states.to_stored(state | {"weights": state["weights"] | gradients})
    return jax.device_get((metrics["loss"], program.states.trainable(gradients["weights"])))


def train(program, weights, steps):
    """The final state, in stored order, and each step's metrics."""
    step, state, log = program.lower_train_step().compile(), placed_state(program, weights), []
    stop_flags = jax.device_put(
        np.zeros(program.layout.devices, np.int32), program.stop_flag_sharding
    )
    for number in range(steps):
        state, metrics = step(state, random_batch(program, number), stop_flags)
        log.append(jax.device_get(metrics))
    return jax.device_get(program.states.to_stored(state)), log


def assert_trees_close(actual, expected, tolerance=1e-4):
    """Each array agrees to `tolerance` of its own largest value."""
    assert actual.keys() == expected.keys()
    for name, array in expected.items():
        bound = tolerance * np.abs(array).max() + 1e-8
        np.testing.assert_allclose(actual[name], array, rtol=0, atol=bound, err_msg=name)
