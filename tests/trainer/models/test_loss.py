import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from tests.programs import build, random_weights
from trainer.parallel import memory


@pytest.mark.parametrize(
    ("devices", "mesh"),
    [(1, []), (8, ["replica=2", "fsdp=2", "tensor=2"]), (4, ["fsdp=2", "context=2"])],
)
def test_log_probs_and_their_gradients_equal_pytorchs(devices, mesh, monkeypatch):
    monkeypatch.setattr(memory, "tokens_per_loss_chunk", lambda *_: 4)  # the last chunk is padded
    program = build("model.family=gptj", *(f"mesh.{axis}" for axis in mesh), devices=devices)
    random = np.random.default_rng(0)
    shapes = (4, 13, 32), (256, 32), (256,)
    arrays = [random.standard_normal(shape, np.float32) for shape in shapes]
    targets = random.integers(0, 200, (4, 13))

    def ours(hidden, table, bias):
        head = {"output.table": table, "output_bias": bias}
        model = program.architecture.model(random_weights(program) | head)
        found = model.log_probs(hidden, targets, program.context)
        return jnp.sin(found).sum(), found

    gradients, found = jax.jit(jax.grad(ours, (0, 1, 2), has_aux=True))(*arrays)
    hidden, table, bias = tensors = [torch.tensor(x, requires_grad=True) for x in arrays]
    logits = (hidden @ table.T + bias)[..., :200]
    expected = logits.log_softmax(-1).gather(-1, torch.tensor(targets)[..., None])[..., 0]
    expected.sin().sum().backward()
    np.testing.assert_allclose(found, expected.detach(), atol=1e-4)
    for gradient, tensor in zip(gradients, tensors, strict=True):
        np.testing.assert_allclose(gradient, tensor.grad, atol=2e-4)
