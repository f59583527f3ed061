import jax
import numpy as np
import pytest

from tests.programs import build
from trainer.models.lookup import look_up


@pytest.mark.parametrize("row_axis", ["vocab", None])
@pytest.mark.parametrize(("length", "gathers"), [(2, False), (32, True), (33, False)])
def test_rows_and_their_gradients_equal_numpys(length, gathers, row_axis):
    context = build("mesh.fsdp=2", "mesh.context=2", "mesh.tensor=2", devices=8).context
    random = np.random.default_rng(0)
    table, direction = (random.standard_normal(s, np.float32) for s in [(64, 8), (4, length, 8)])
    ids = random.integers(0, 64, (4, length))

    def both(table):
        found, back = jax.vjp(
            lambda t: look_up(t, jax.numpy.asarray(ids), row_axis, context), table
        )
        return found, *back(direction)

    found, gradient = jax.jit(both)(table)
    expected = np.zeros_like(table)
    np.add.at(expected, ids, direction)
    np.testing.assert_array_equal(found, table[ids])
    np.testing.assert_allclose(gradient, expected, atol=1e-5)
    assert ("all_gather" in str(jax.make_jaxpr(both)(table))) == gathers
