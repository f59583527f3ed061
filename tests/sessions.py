"""`trainer.train` on one device, with each program compiled once for all tests."""

import contextlib
from unittest import mock

import jax

import trainer
from trainer.errors import Exit
from trainer.training import compilation

JOB = [
    "data.train=synthetic",
    "precision=float32",
    "sequence_length=8",
    "batch=4",
    "model.width=16",
    "model.heads=2",
    "model.layers=1",
    "optimizer.schedule=constant",
    "optimizer.warmup_steps=null",
    "eval.every=0",
]

_compiled = {}


@contextlib.contextmanager
def on_one_device(tamper=lambda compiled: compiled):
    """`tamper` may put other programs in place of the compiled ones."""

    def compile_once(program, validates, compile_all=compilation.compile_all):
        job = program.job
        trained = job.objective, job.objective_options, job.freeze, job.frozen_dtype
        trained += job.lora, job.dpo
        key = repr((job.model, job.precision, job.optimizer, trained, validates))
        if key not in _compiled:
            _compiled[key] = compile_all(program, validates)
        return tamper(_compiled[key])

    with (
        mock.patch.object(compilation, "compile_all", compile_once),
        mock.patch.object(jax, "devices", return_value=jax.devices()[:1]),
    ):
        yield


def train(output, *words, tamper=lambda compiled: compiled):
    """The status with which `trainer run` would exit. A mistake or a failure is raised."""
    with on_one_device(tamper):
        try:
            trainer.train("tiny", [*JOB, *words, f"output={output}"], writer="test")
        except trainer.Diverged:
            return Exit.DIVERGED
        except trainer.Stopped:
            return Exit.STOPPED
    return Exit.FINISHED
