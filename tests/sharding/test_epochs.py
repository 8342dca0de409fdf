import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset, get_worker_info

from reloader import ReloaderError, ReloaderWarning, auto_add_worker_init_fn, distribute
from tests import zoo
from tests.sharding.samplers import Private, Shuffling
from tests.support import Noisy, batches, flat, noise, seed_all


def noisy(cls=DataLoader, rank=0, world=1, **options):
    options = options if "sampler" in options else {"shuffle": True, **options}
    return distribute(cls(Noisy(12), 2, **options), "train", rank=rank, world_size=world)


def epochs(loader, count=2):
    return [batches(loader) for _ in range(count)]


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": 1},
        {"num_workers": 2, "persistent_workers": True},
        {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "spawn"},
        {"pin_memory": True},
        {"cls": zoo.Endless},
        {"generator": torch.Generator()},
    ],
)
def test_randomness_does_not_depend_on_how_batches_are_loaded(options):
    assert epochs(noisy(**options)) == epochs(noisy())


def test_randomness_depends_on_epoch_and_position_but_not_on_the_world_size():
    alone = epochs(noisy())
    assert len({value for epoch in alone for batch in epoch for row in batch for value in row[1:]}) == 2 * 12 * 3
    for rank in range(3):
        assert epochs(noisy(rank=rank, world=3)) == [epoch[rank::3] for epoch in alone]


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"sampler": Shuffling(12)}, {"cls": zoo.PostProcessing}])
def test_iterating_leaves_the_callers_random_numbers_alone(options):
    drawn = [noise() for _ in noisy(**options)]
    seed_all(0)
    assert drawn == [noise() for _ in range(6)]


class Reporting:
    epoch = initialised = None

    def __len__(self):
        return 4

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return self.epoch, get_worker_info().seed, self.initialised


def initialise(worker):
    get_worker_info().dataset.dataset.initialised = True


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_learn_the_epoch_and_have_their_own_seeds(persistent):
    seeds = set()
    for rank in range(2):
        options = {"num_workers": 2, "persistent_workers": persistent, "worker_init_fn": initialise}
        loader = distribute(
            DataLoader(Subset(Reporting(), range(4)), None, **options), "train", rank=rank, world_size=2
        )
        for epoch in range(2):
            rows = batches(loader)
            assert [row[::2] for row in rows] == [[epoch, True]] * 2
            seeds |= {row[1] for row in rows}
    assert len(seeds) == 8


@pytest.mark.parametrize("make", [noisy, lambda: noisy(sampler=Private(12, 1)), lambda: noisy(num_workers=1)])
def test_one_look_changes_nothing_and_a_second_warns(make):
    expected, loader = epochs(make()), make()
    assert next(iter(loader)).tolist() == expected[0][0]
    assert batches(loader) == expected[0]
    next(iter(loader))
    with pytest.warns(ReloaderWarning, match=r"cycle\(\)"):
        next(iter(loader))
    kept = iter(loader)
    next(kept)
    assert batches(loader) == expected[1]


def test_a_negative_epoch_is_refused():
    with pytest.raises(ReloaderError, match="whole number"):
        noisy().set_epoch(-1)


def test_a_pass_inside_another_disturbs_neither():
    expected, loader, outer = epochs(noisy(), 3), noisy(num_workers=1, persistent_workers=True), []
    for batch in loader:
        outer.append(batch.tolist())
        if len(outer) == 3:
            assert batches(loader) == expected[1]
    assert [outer, batches(loader)] == [expected[0], expected[2]]


def test_cycle_runs_through_epochs_and_refuses_to_spin():
    cycle = noisy().cycle()
    assert flat([next(cycle).tolist() for _ in range(18)]) == flat(epochs(noisy(), 3))
    with pytest.raises(ReloaderError, match="no batch"):
        next(distribute(DataLoader([]), "train").cycle())


def test_a_subclass_keeps_its_own_state_from_pass_to_pass():
    class Counts(DataLoader):
        passes = 0

        def __iter__(self):
            self.passes += 1
            return super().__iter__()

    loader = noisy(Counts)
    epochs(loader)
    assert (loader.loader.passes, loader.batch_size, len(loader.dataset)) == (2, 2, 12)


@pytest.mark.fork_workers
def test_auto_add_worker_init_fn_separates_ranks_workers_and_epochs():
    drawn = []
    for rank in range(2):
        seed_all(0)
        loader = DataLoader(Subset(Noisy(2), range(2)), None, num_workers=2, worker_init_fn=initialise)
        loader.collate_fn = lambda row: [*row[1:].tolist()] * get_worker_info().dataset.dataset.initialised
        auto_add_worker_init_fn(loader, rank)
        drawn += flat(epochs(loader))
    assert len(set(drawn)) == 2 * 2 * 2 * 3


def test_cached_gaussians_survive_too():
    def gaussians():
        return random.gauss(0, 1), np.random.randn(), random.getstate()

    drawn = [gaussians() for _ in noisy()]
    seed_all(0)
    assert drawn == [gaussians() for _ in range(6)]
