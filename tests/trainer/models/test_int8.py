import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.programs import build, loss_and_gradients, random_batch, random_weights
from trainer.models.quantized import int8_matmul


def relative_error(actual, expected, axis=None):
    return np.linalg.norm(actual - expected, axis=axis) / np.linalg.norm(expected, axis=axis)


def test_each_token_is_accurate_however_small_beside_the_others():
    random = np.random.default_rng(0)
    sizes = np.logspace(-6, 2, 16, dtype=np.float32).reshape(2, 8, 1)
    x, direction = (sizes * random.standard_normal((2, 8, n), np.float32) for n in (64, 48))
    x[0, 0] = 0
    kernel = random.standard_normal((64, 48), np.float32)

    def results(matmul):
        product, back = jax.vjp(matmul, x, kernel)
        return product, *back(direction)

    (product, d_x, d_kernel), exact = results(int8_matmul), results(jnp.matmul)
    assert not product[0, 0].any()
    errors = relative_error(product[:, 1:], exact[0][:, 1:], 2), relative_error(d_x, exact[1], 2)
    assert all(error.min() > 1e-3 and error.max() < 0.02 for error in errors)
    assert relative_error(d_kernel, exact[2]) < 1e-6


def test_a_sharded_model_multiplies_in_int8_and_stays_near_float32():
    exact = build("model.layers=1")
    program = build("model.layers=1", "precision=int8", "mesh.fsdp=2", "mesh.tensor=2", devices=4)
    text = program.lower_train_step().as_text()
    assert len(re.findall(r"dot_general.*xi8>, tensor<\S+xi8>\)", text)) == 12  # 6 each way
    (loss, gradients), (expected_loss, expected) = (
        loss_and_gradients(each, random_weights(each), random_batch(each))
        for each in (program, exact)
    )
    assert loss == pytest.approx(expected_loss, rel=1e-3)
    kernels = [name for name in expected if name.endswith("kernel")]
    assert max(relative_error(gradients[name], expected[name]) for name in kernels) < 0.06
