import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.corpora import seeded
from trainer.data.shuffle import Mixture, hashed, permute, shuffled

seeds = st.integers(0, 2**32 - 1)


@seeded
@given(st.integers(1, 3000), st.integers(1, 40), st.integers(1, 600), seeds, st.integers(0, 10**9))
def test_every_epoch_holds_every_row_once(rows, block, lanes, seed, epoch):
    positions = np.arange(epoch * rows, (epoch + 2) * rows)
    first, second = shuffled(positions, rows, block, lanes, seed).reshape(2, rows)
    assert sorted(first) == sorted(second) == list(range(rows))
    if rows >= 30 and lanes >= 30:
        assert (first != second).any()


def test_small_permutations_are_uniform():
    for size in (2, 3, 5, 16):
        counts = np.bincount(permute(np.zeros(20_000), size, hashed(np.arange(20_000))))
        assert np.abs(counts * size / 20_000 - 1).max() < 0.1


def test_a_batch_is_spread_over_a_corpus_of_any_size():
    rows = 10**12
    batch = shuffled(np.arange(512) + 512 * 10**6, rows, 16, 512, seed=0)
    assert len(set(batch // 16)) == 512
    assert np.bincount(batch * 4 // rows).min() > 90


def test_the_order_is_pinned():
    """Runs resume on it. A change here needs a new feed.ORDER."""
    assert shuffled(np.arange(6), 100_000, 16, 512, seed=1).tolist() == [
        72572,
        24862,
        67344,
        87215,
        11831,
        43051,
    ]


@seeded
@given(st.lists(st.floats(0.01, 1), min_size=1, max_size=5), seeds)
def test_a_mixture_keeps_its_weights_and_skips_or_repeats_nothing(weights, seed):
    lanes, shares = 64, np.array(weights) / sum(weights)
    positions = np.arange(lanes * 500)
    corpora, own = Mixture(weights, lanes, seed).locate(positions)
    assert (own % lanes == positions % lanes).all()
    for corpus, share in enumerate(shares):
        per_batch = (corpora == corpus).reshape(-1, lanes).sum(1)
        assert np.abs(per_batch - share * lanes).max() <= len(weights)
        visits = own[(corpora == corpus) & (positions % lanes == 7)] // lanes
        assert visits.tolist() == list(range(len(visits)))


def test_a_mixture_counts_on_across_its_period():
    corpora, own = Mixture([1, 3], 1, seed=0).locate(np.arange(200_000))
    assert own[corpora == 0].tolist() == list(range(50_000))
