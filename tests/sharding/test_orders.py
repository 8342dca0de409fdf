import collections
import itertools

import numpy as np
import pytest
from torch.utils.data import DataLoader, RandomSampler, WeightedRandomSampler

from reloader import distribute
from reloader._random import derive_seed
from reloader._sharding.permutation import permutation
from tests.support import batches, flat


def chi_square_is_plausible(counts, expected=None):
    counts = np.asarray(counts, float).ravel()
    expected = counts.mean() if expected is None else np.asarray(expected)
    freedom = len(counts) - 1
    return ((counts - expected) ** 2 / expected).sum() < freedom + 5 * (2 * freedom) ** 0.5


@pytest.mark.parametrize("power", range(21))
def test_the_shuffle_is_a_permutation_around_each_power_of_two(power):
    for size in (2**power - 1, 2**power, 2**power + 1):
        values = permutation(size, derive_seed(size))(np.arange(size))
        assert np.array_equal(np.sort(values), np.arange(size))


@pytest.mark.parametrize("size", [2, 3, 4, 5])
def test_every_order_of_a_few_samples_is_equally_likely(size):
    counts = collections.Counter(tuple(permutation(size, derive_seed(n))(np.arange(size))) for n in range(2400))
    assert chi_square_is_plausible([counts[order] for order in itertools.permutations(range(size))])


@pytest.mark.parametrize("size", [2**16 + 1, 2**17 - 1, 2**17, 2**20 + 1, 10**9])
def test_large_shuffles_are_uniform_over_seeds_and_along_the_order(size):
    firsts = np.array([permutation(size, derive_seed(n))(np.arange(2)) for n in range(1000)])
    along = permutation(size, 7)(np.arange(60_000)).reshape(-1, 2)
    for pairs, bins in ((firsts, 6), (along, 32)):
        for cells in (pairs * bins // size, pairs % bins):
            assert chi_square_is_plausible(np.bincount(cells[:, 0] * bins + cells[:, 1], minlength=bins**2))


@pytest.mark.parametrize("replacement", [True, False])
def test_weights_set_the_odds(replacement):
    loader = distribute(DataLoader(range(4), sampler=WeightedRandomSampler([1, 0, 2, 5], 1, replacement)), "train")
    counts = np.bincount(flat([batches(loader) for _ in range(800)]), minlength=4)
    assert counts[1] == 0 and chi_square_is_plausible(counts[[0, 2, 3]], [100, 200, 500])


def test_more_draws_than_samples_go_through_whole_permutations():
    drawn = flat(batches(distribute(DataLoader(range(5), 4, sampler=RandomSampler(range(5), num_samples=12)), "train")))
    assert sorted(drawn[:5]) == sorted(drawn[5:10]) == [0, 1, 2, 3, 4] and len(set(drawn[10:])) == 2


def test_seed_and_epoch_do_not_trade_places():
    def order(seed, epoch):
        loader = distribute(DataLoader(range(50), 50, True), "train", seed=seed)
        loader.set_epoch(epoch)
        return batches(loader)

    assert order(0, 1) == order(0, 1) != order(1, 0)


@pytest.mark.parametrize(("size", "first"), [(10, [6, 2, 8, 7]), (10**9, [648386989, 453078301, 661375780, 922535028])])
def test_the_order_for_a_seed_is_part_of_the_stored_format(size, first):
    assert next(iter(distribute(DataLoader(range(size), 4, True), "train", seed=0))).tolist() == first
