"""The hash must pass for random: no bias, and no link between elements or between masks."""

import jax
import numpy as np
import pytest

from trainer.models.dropout import hash_mask

SHAPE = 256, 1024
SIGMAS = 5


def masks(count, rate):
    keys = jax.random.split(jax.random.key(0), count)
    return np.asarray(jax.vmap(lambda key: hash_mask(key, SHAPE, rate))(keys), np.float64)


def standardized(count, rate):
    return (masks(count, rate) - (1 - rate)) / np.sqrt(rate * (1 - rate))


@pytest.mark.parametrize("rate", [0.001, 0.1, 0.5, 0.9])
def test_every_mask_row_and_column_keeps_its_share(rate):
    drawn = standardized(16, rate)
    for axes in [(0, 1, 2), (1, 2), (0, 1), (0, 2)]:
        means = drawn.mean(axes)
        assert np.abs(means).max() * np.sqrt(drawn.size / means.size) < SIGMAS + (rate < 0.01)


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_no_shift_of_a_mask_resembles_it_or_another(rate):
    spectra = np.fft.rfft(standardized(4, rate).reshape(4, -1))
    correlations = np.fft.irfft(spectra[:, None] * spectra.conj()) / np.sqrt(np.prod(SHAPE))
    correlations[range(4), range(4), 0] = 0  # a mask and itself
    # The largest of four million normal values is about 5.3. Half a turn counts each pair twice.
    assert np.abs(correlations).max() < 6.5
    assert correlations.std() == pytest.approx(1, abs=0.01)


def test_the_masks_of_a_stored_run_never_change():
    mask = hash_mask(jax.random.key(7), (4, 8), 0.5)
    assert np.packbits(mask).tolist() == [115, 17, 12, 208]
