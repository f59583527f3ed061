"""Tokens are drawn from the distribution that transformers' filters leave."""

import jax
import numpy as np
import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from trainer.inference.choice import choose
from trainer.inference.options import Sampling

DRAWS = 20_000


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"),
    [(1.0, 0, 1.0), (0.5, 4, 1.0), (2.0, 0, 0.6), (1.5, 8, 0.8), (1.0, 99, 1e-9), (1e-20, 0, 0.5)],
)
def test_frequencies_match_transformers_filters(temperature, top_k, top_p):
    logits = np.random.default_rng(0).normal(size=(1, 16)).astype(np.float32)
    filtered = TemperatureLogitsWarper(temperature)(None, torch.from_numpy(logits))
    filtered = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 16)(None, filtered))
    expected = filtered.softmax(1)[0].numpy()

    sampling = Sampling(temperature=temperature, top_k=top_k, top_p=top_p)
    keys = jax.random.split(jax.random.key(0), DRAWS)
    drawn = jax.jit(choose, static_argnums=2)(logits.repeat(DRAWS, 0), keys, sampling)
    shares = np.bincount(drawn, minlength=16) / DRAWS
    assert (shares > 0).tolist() == (expected > 0).tolist()
    np.testing.assert_allclose(shares, expected, atol=0.012)
