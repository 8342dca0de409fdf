"""Samplers, loaders and datasets that change something as they are used."""

import itertools
import random

import numpy as np
import pytest
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler

from reloader import ReloaderError, distribute, predict, replace_dataloader_init_method
from tests import zoo
from tests.support import batches, flat


def over_two_ranks(make, mode="train"):
    seen = []
    for rank in range(2):
        random.seed(rank)
        loader = distribute(make(), mode, seed=5, rank=rank, world_size=2)
        seen += flat([batch.tolist() for batch in loader if not loader.is_padding])
    return sorted(seen)


class PlansWhenAsked(Sampler):
    """Makes an epoch's batches for `len` or for `iter`, whichever comes first."""

    planned = None

    def plan(self):
        indices = random.sample(range(24), 24)
        return [indices[start : start + 3] for start in range(0, 24, 3)]

    def __len__(self):
        self.planned = self.planned or self.plan()
        return len(self.planned)

    def __iter__(self):
        planned = self.planned or self.plan()
        self.planned = None
        return iter(planned)


def test_an_order_that_len_has_drawn_is_the_same_on_all_ranks():
    assert over_two_ranks(lambda: DataLoader(range(24), batch_sampler=PlansWhenAsked())) == list(range(24))


class Shufflable(Sampler):
    def __init__(self):
        self.indices = list(range(24))

    def __len__(self):
        return 24

    def shuffle(self):
        random.shuffle(self.indices)

    def __iter__(self):
        return iter(self.indices)


class ShufflesItsSampler(DataLoader):
    def __iter__(self):
        self.sampler.shuffle()
        return super().__iter__()


@pytest.mark.parametrize("mode", ["train", "predict"])
def test_a_loader_that_shuffles_its_sampler_does_so_alike_on_all_ranks(mode):
    assert over_two_ranks(lambda: ShufflesItsSampler(range(24), 3, sampler=Shufflable()), mode) == list(range(24))


class Counter:
    calls = 0

    def __call__(self, batch):
        self.calls += 1
        return batch


class Applies:
    def __init__(self, loader, transform):
        self.loader = loader
        self.transform = transform

    def __len__(self):
        return len(self.loader)

    def __iter__(self):
        return map(self.transform, self.loader)


def test_a_wrappers_helper_sees_only_real_batches():
    counter = Counter()
    loader = distribute(Applies(DataLoader(range(300), 3), counter), "train")
    assert counter.calls == 0
    assert len(batches(loader)) == counter.calls == 100


class NextRecord(Dataset):
    def __init__(self):
        self.records = itertools.count()

    def __len__(self):
        return 24

    def __getitem__(self, index):
        return next(self.records)


def test_a_state_uses_up_no_record():
    loader = distribute(DataLoader(NextRecord(), 4), "train")
    seen = []
    for batch in loader:
        seen += batch.tolist()
        loader.state_dict()
    assert seen == list(range(24))


class ReusesItsBuffer(Sampler):
    def __len__(self):
        return 5

    def __iter__(self):
        buffer = np.zeros(4, int)
        for start in range(0, 20, 4):
            buffer[:] = range(start, start + 4)
            yield buffer


def test_a_batch_sampler_may_reuse_one_array():
    result = predict(lambda batch: batch, DataLoader(range(20), batch_sampler=ReusesItsBuffer()))
    assert result.outputs.tolist() == list(range(20))


class MakesItsGeneratorLate(Sampler):
    generator = None

    def __iter__(self):
        self.generator = self.generator or np.random.default_rng(3)
        return iter(self.generator.permutation(12).tolist())


class GoesRound(Sampler):
    def __init__(self):
        self.indices = itertools.cycle(range(30))

    def __iter__(self):
        return itertools.islice(self.indices, 12)


@pytest.mark.parametrize("sampler", [MakesItsGeneratorLate, GoesRound])
def test_a_state_between_epochs_brings_back_what_a_sampler_hides(sampler):
    original, restored = [distribute(DataLoader(range(30), 4, sampler=sampler()), "train") for _ in range(2)]
    first_epoch = batches(original)
    restored.load_state_dict(original.state_dict())
    assert batches(restored) == batches(original) != first_epoch


class SkipsBadBatches(DataLoader):
    def __iter__(self):
        return (batch for batch in super().__iter__() if batch is not None)


class Batches(IterableDataset):
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return iter(self.loader)


def test_a_loader_that_drops_a_real_batch_is_refused_and_works_as_a_stream():
    def make():
        return SkipsBadBatches(range(30), 3, collate_fn=lambda samples: None if 15 in samples else np.array(samples))

    with pytest.raises(ReloaderError, match="write an IterableDataset"):
        batches(distribute(make(), "train"))
    seen = []
    for rank in range(2):
        stream = DataLoader(Batches(make()), batch_size=None)
        seen += flat(batches(distribute(stream, "test", presharded=False, rank=rank, world_size=2)))
    assert sorted(seen) == [*range(15), *range(18, 30)]


class StartsItsWorkers(zoo.Endless):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.steps = len(self.batch_sampler.sampler)


class LooksAtABatch(DataLoader):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.shape = next(super().__iter__()).shape


class CountsItsBatches(DataLoader):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.steps = sum(1 for _ in self.batch_sampler)

    def __iter__(self):
        yield from super().__iter__()


class LooksAndIterates(LooksAtABatch):
    def __iter__(self):
        yield from super().__iter__()


class ListsItsBatches(DataLoader):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.keys = list(self.batch_sampler)

    def __iter__(self):
        return (self.collate_fn([self.dataset[index] for index in key]) for key in self.keys)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("count", [7, 40])
@pytest.mark.parametrize("cls", [StartsItsWorkers, LooksAtABatch, CountsItsBatches, LooksAndIterates, ListsItsBatches])
def test_a_constructor_that_reads_its_sampler_costs_no_batch(cls, count, workers):
    with replace_dataloader_init_method():
        original = cls(range(count), 2, shuffle=True, num_workers=workers)
    loaders = [distribute(original, "validate", rank=rank, world_size=2) for rank in range(2)]
    for _epoch in range(2):
        steps = [(batch.tolist(), loader.batch_indices) for loader in loaders for batch in loader]
        assert sorted(flat([batch for batch, _ in steps])) == list(range(count))
        assert all(batch == indices for batch, indices in steps)
