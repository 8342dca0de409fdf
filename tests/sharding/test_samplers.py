"""Samplers that keep something between batches or passes behave as they do in a plain loader."""

import math
import random
from itertools import count, islice

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, SubsetRandomSampler, WeightedRandomSampler

from reloader import ReloaderError, distribute
from tests.libraries import checks
from tests.support import flat, on_ranks

N = 12
DATA = list(range(N))


def loader_of(sampler):
    return DataLoader(DATA, batch_size=3, sampler=sampler)


def shuffled(seed):
    return random.Random(seed).sample(DATA, N)


def first(steps, loader):
    return checks.read(islice(loader, steps))


class DelegatesToAStoredGenerator:
    def __init__(self):
        self.indices = (index for lap in count() for index in shuffled(lap))

    def __iter__(self):
        yield from self.indices


class ClaimsALength(DelegatesToAStoredGenerator):
    def __len__(self):
        return N


class ReturnsAStoredGenerator(DelegatesToAStoredGenerator):
    def __iter__(self):
        return self.indices


class MakesAGeneratorForEachPass:
    def __iter__(self):
        return (index for lap in count() for index in shuffled(lap))


every_endless_sampler = pytest.mark.parametrize(
    "cls", [DelegatesToAStoredGenerator, ClaimsALength, ReturnsAStoredGenerator, MakesAGeneratorForEachPass]
)


@every_endless_sampler
def test_an_endless_sampler_is_dealt_out_in_its_own_order(cls):
    expected = first(12, loader_of(cls()))
    for rank in range(2):
        assert first(6, distribute(loader_of(cls()), "train", rank=rank, world_size=2)) == expected[rank::2]


@every_endless_sampler
def test_on_real_ranks_an_endless_share_and_its_original_both_work(cls):
    def read_both(rank):
        loader = loader_of(cls())
        # Kept to the end: even with a plain loader, dropping an iterator closes the stored generator.
        batches = iter(distribute(loader, "train"))
        return first(6, batches), first(6, loader)

    expected = first(12, loader_of(cls()))
    for rank, (from_share, from_original) in enumerate(on_ranks(2, read_both)):
        assert from_share == expected[rank::2]
        assert len(from_original) == 6


@every_endless_sampler
def test_an_endless_sampler_resumes(cls):
    share = distribute(loader_of(cls()), "train", seed=0)
    batches = iter(share)
    for _ in range(5):
        next(batches)
    restored = distribute(loader_of(cls()), "train", seed=0)
    restored.load_state_dict(checks.saved(share))
    assert first(4, restored) == first(9, loader_of(cls()))[5:]


class ResetsItself:
    """Its own iterator, which `__iter__` rewinds."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        self.left = iter(shuffled(self.epoch))
        return self

    def __next__(self):
        return next(self.left)


class ResetsItselfAndHasALength(ResetsItself):
    def __len__(self):
        return N


class ResetsItselfAndYieldsBatches(ResetsItself):
    def __next__(self):
        return [next(self.left), next(self.left)]


RESETTING = {
    "no length": lambda: loader_of(ResetsItself()),
    "length": lambda: loader_of(ResetsItselfAndHasALength()),
    "batch sampler": lambda: DataLoader(DATA, batch_sampler=ResetsItselfAndYieldsBatches()),
    "batches as keys": lambda: DataLoader(torch.arange(N), batch_size=None, sampler=ResetsItselfAndYieldsBatches()),
}


@pytest.mark.parametrize("make", RESETTING.values(), ids=RESETTING)
def test_a_sampler_that_is_its_own_iterator_gives_every_epoch(make):
    share = distribute(make(), "train")
    for epoch in range(3):
        assert checks.numbers(list(share)) == shuffled(epoch)
    checks.check_shards(make, DATA)
    checks.check_resumes(make)


def test_a_sampler_that_cannot_start_again_is_refused_in_its_second_epoch():
    share = distribute(loader_of(iter(DATA)), "train")
    assert checks.numbers(list(share)) == DATA
    with pytest.raises(ReloaderError):
        list(share)


class CannotBeSaved:
    def state_dict(self):
        raise NotImplementedError("this source has no state")

    def load_state_dict(self, state):
        raise NotImplementedError("this source has no state")

    def __iter__(self):
        return iter(DATA)

    def __len__(self):
        return N


class StateIsNoData(CannotBeSaved):
    def state_dict(self):
        return {"handle": object()}


class Around:
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        return iter(self.source)


UNSAVABLE = {
    "inside the sampler": lambda: loader_of(Around(CannotBeSaved())),
    "two levels down": lambda: loader_of(Around(Around(CannotBeSaved()))),
    "the sampler itself": lambda: loader_of(CannotBeSaved()),
    "a state that is no data": lambda: loader_of(Around(StateIsNoData())),
}


@pytest.mark.parametrize("make", UNSAVABLE.values(), ids=UNSAVABLE)
def test_a_state_dict_that_fails_does_not_stop_a_pass(make):
    checks.check_shards(make, DATA)
    checks.check_predicts(make(), DATA)


@pytest.mark.parametrize("make", UNSAVABLE.values(), ids=UNSAVABLE)
def test_a_state_dict_that_fails_gives_no_wrong_state(make):
    share = distribute(make(), "train")
    batches = iter(share)
    next(batches)
    next(batches)
    try:
        state = checks.saved(share)
    except ReloaderError, NotImplementedError:
        assert checks.numbers(list(batches)) == DATA[6:]
    else:
        restored = distribute(make(), "train")
        restored.load_state_dict(state)
        assert checks.numbers(list(restored)) == DATA[6:]


class BatchesItsShare(DistributedSampler):
    """Groups its share of the indices, with torch's repeats, into batches."""

    def __iter__(self):
        indices = list(super().__iter__())
        return (indices[start : start + 2] for start in range(0, len(indices), 2))

    def __len__(self):
        return math.ceil(self.num_samples / 2)


class SharesOutBatches(DistributedSampler):
    """Splits a list of batches, and repeats whole batches to make the shares equal."""

    def __iter__(self):
        return (self.dataset[position] for position in super().__iter__())


def batches_its_share(size):
    return DataLoader(range(size), batch_sampler=BatchesItsShare(range(size)))


def shares_out_batches(size):
    batches = [list(range(size)[start : start + 2]) for start in range(0, size, 2)]
    return DataLoader(range(size), batch_sampler=SharesOutBatches(batches))


def batches_as_keys(size):
    return DataLoader(torch.arange(size), batch_size=None, sampler=BatchesItsShare(range(size)))


@pytest.mark.parametrize("size", [9, 12], ids=["with repeats", "without"])
@pytest.mark.parametrize("make", [batches_its_share, shares_out_batches, batches_as_keys])
def test_a_distributed_sampler_that_yields_batches_gives_each_sample_once(make, size):
    checks.check_shards_on_ranks(lambda: make(size), range(size))


def test_a_distributed_sampler_that_yields_batches_predicts_each_sample_once():
    on_ranks(2, lambda rank: checks.check_predicts(batches_its_share(9), range(9)))


class OwnGenerator:
    """`draw(generator)` is an epoch's order. The generator runs on from epoch to epoch."""

    def __init__(self, generator, draw):
        self.generator = generator
        self.draw = draw

    def __len__(self):
        return N

    def __iter__(self):
        return iter(self.draw(self.generator))


def seeded():
    return torch.Generator().manual_seed(1)


WITH_A_GENERATOR = {
    "python": lambda: OwnGenerator(random.Random(1), lambda generator: generator.sample(DATA, N)),
    "numpy": lambda: OwnGenerator(np.random.default_rng(1), lambda generator: generator.permutation(N).tolist()),
    "old numpy": lambda: OwnGenerator(np.random.RandomState(1), lambda generator: generator.permutation(N).tolist()),
    "torch": lambda: OwnGenerator(seeded(), lambda generator: torch.randperm(N, generator=generator).tolist()),
    "weighted": lambda: WeightedRandomSampler([1] * N, N, generator=seeded()),
    "subset": lambda: SubsetRandomSampler(DATA, generator=seeded()),
}


@pytest.mark.parametrize("make_sampler", WITH_A_GENERATOR.values(), ids=WITH_A_GENERATOR)
def test_a_sampler_with_a_seeded_generator_resumes_in_any_epoch(make_sampler):
    share = distribute(loader_of(make_sampler()), "train")
    assert checks.read(share) != checks.read(share)
    checks.check_resumes(lambda: loader_of(make_sampler()))


class CountsItsPasses:
    def __init__(self):
        self.passes = 0

    def __len__(self):
        return N

    def __iter__(self):
        self.passes += 1
        return iter(shuffled(self.passes))


class CountsWhenAPassEnds(CountsItsPasses):
    def __iter__(self):
        yield from shuffled(self.passes)
        self.passes += 1


class ReshufflesEverySecondPass(CountsItsPasses):
    """Epochs 0 and 1 are alike, so the order of a restored epoch 1 looks right even if the count is not."""

    def __iter__(self):
        order = shuffled(self.passes // 2)
        self.passes += 1
        return iter(order)


class SavesItsCount(CountsItsPasses):
    def state_dict(self):
        return {"passes": self.passes}

    def load_state_dict(self, state):
        self.passes = state["passes"]


@pytest.mark.parametrize("step", [0, 1, 2, 4])
@pytest.mark.parametrize("cls", [CountsItsPasses, CountsWhenAPassEnds, ReshufflesEverySecondPass])
def test_a_sampler_that_counts_its_passes_resumes_in_epoch_1_or_is_refused(cls, step):
    share = distribute(loader_of(cls()), "train", seed=0)
    checks.read(share)
    states = [checks.saved(share)]
    epoch_1 = []
    for batch in share:
        epoch_1.append(batch.tolist())
        states.append(checks.saved(share))
    epoch_2 = checks.read(share)

    restored = distribute(loader_of(cls()), "train", seed=0)
    with checks.right_or_refused():
        restored.load_state_dict(states[step])
        assert checks.read(restored) == epoch_1[step:]
        assert checks.read(restored) == epoch_2


def test_a_sampler_that_saves_its_count_of_passes_resumes():
    checks.check_resumes(lambda: loader_of(SavesItsCount()))


class Resized:
    """Each sample is its index, and the size that the dataset was set to when it was loaded."""

    size = 0

    def __len__(self):
        return N

    def __getitem__(self, index):
        return torch.tensor([index, self.size])


class ResizesBeforeEachBatch:
    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return N // 2

    def __iter__(self):
        for start in range(0, N, 2):
            self.dataset.size = 100 + start
            yield [start, start + 1]


class ResizesBeforeEachPair(ResizesBeforeEachBatch):
    def __len__(self):
        return N

    def __iter__(self):
        for indices in super().__iter__():
            yield from indices


def resized_by_a_batch_sampler():
    dataset = Resized()
    return DataLoader(dataset, batch_sampler=ResizesBeforeEachBatch(dataset))


def resized_by_a_sampler():
    dataset = Resized()
    return DataLoader(dataset, batch_size=2, sampler=ResizesBeforeEachPair(dataset))


every_resizing_loader = pytest.mark.parametrize("make", [resized_by_a_batch_sampler, resized_by_a_sampler])


@every_resizing_loader
@pytest.mark.parametrize("world_size", [1, 2])
def test_a_samplers_changes_to_the_dataset_come_when_they_do_in_a_plain_loader(make, world_size):
    expected = checks.read(make())
    for rank in range(world_size):
        share = distribute(make(), "train", rank=rank, world_size=world_size)
        for _ in range(2):
            assert checks.read(share) == expected[rank::world_size]


@every_resizing_loader
def test_a_sampler_that_changes_the_dataset_resumes_and_predicts(make):
    checks.check_resumes(make)
    sizes = checks.predicted(make(), lambda batch: batch[:, 1].tolist())
    assert sizes.outputs.tolist() == flat([batch[:, 1].tolist() for batch in make()])
