"""A sampler that passes settings by changing the dataset gives right batches, or is refused where it is drawn ahead."""

import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from reloader import ReloaderError, distribute, predict
from tests.ranks.harness import TIMEOUT
from tests.support import batches, flat, raises_on_all

N = 12


class Sized:
    """Each sample is its index and its size, which comes with the index or else from the dataset."""

    size = 0

    def __len__(self):
        return N

    def __getitem__(self, key):
        if isinstance(key, tuple):
            return torch.tensor(key)
        return torch.tensor([key, self.size])


class Resizing:
    """The first and the last batch have the same size."""

    def __init__(self, target):
        self.target = target

    def __len__(self):
        return N

    def __iter__(self):
        for index in range(N):
            self.target.size = [224, 256, 288, 256, 288, 224][index // 2]
            yield index


class ResizingBatches(Resizing):
    def __len__(self):
        return N // 2

    def __iter__(self):
        indices = super().__iter__()
        return ([index, next(indices)] for index in indices)


class YieldsTheSize(Resizing):
    def __iter__(self):
        return ((index, self.target.size) for index in super().__iter__())


class Collator:
    size = 0

    def __call__(self, samples):
        return torch.tensor([[index, self.size] for index in samples])


def by_a_sampler(cls=Resizing, **settings):
    dataset = Sized()
    return DataLoader(dataset, 2, sampler=cls(dataset), **settings)


def by_a_batch_sampler(**settings):
    dataset = Sized()
    return DataLoader(dataset, batch_sampler=ResizingBatches(dataset), **settings)


def in_the_collator(**settings):
    collator = Collator()
    return DataLoader(range(N), 2, sampler=Resizing(collator), collate_fn=collator, **settings)


def rows(loader, **options):
    return predict(lambda batch: batch, loader, **options).outputs.tolist()


EXPECTED = [row for batch in batches(by_a_sampler()) for row in batch]
every_way = pytest.mark.parametrize("make", [by_a_sampler, by_a_batch_sampler, in_the_collator])


@every_way
@pytest.mark.parametrize("options", [{"out": "rows"}, {"limit_batches": 3}, {"limit_batches": 6}], ids=str)
def test_predict_refuses_where_it_draws_ahead_and_is_right_without(make, options):
    with pytest.raises(ReloaderError, match="leave out what draws ahead"):
        rows(make(), **options)
    assert rows(make()) == EXPECTED


def test_sorting_is_refused_on_every_rank():
    raises_on_all(2, lambda rank: rows(by_a_sampler(), sort_by=range(N)), "another batch's settings", timeout=TIMEOUT)


@every_way
def test_workers_keep_one_setting_as_in_a_plain_loader(make):
    for loader in (make(num_workers=1), distribute(make(num_workers=1), "train")):
        indices, sizes = zip(*(row for batch in batches(loader) for row in batch))
        assert indices == tuple(range(N)) and len(set(sizes)) == 1
    assert flat(batches(distribute(make(), "train"))) == flat(EXPECTED)


def test_a_single_change_is_refused_also_in_a_dataset_that_cannot_be_copied():
    class Closing(Sized):
        def __del__(self):
            pass

    class ResizesOnce(Resizing):
        def __iter__(self):
            for index in range(N):
                self.target.size = int(index >= 6)
                yield index

    dataset = Closing()
    with pytest.raises(ReloaderError, match="is drawn ahead here"):
        rows(DataLoader(dataset, 2, sampler=ResizesOnce(dataset)), out="rows")


def test_padding_whole_batches_by_samples_is_refused():
    loader = distribute(by_a_batch_sampler(), "train", pad="samples", rank=0, world_size=2)
    for _ in range(2):
        with pytest.raises(ReloaderError, match="pad='samples'"):
            batches(loader)


@pytest.mark.parametrize("workers", [0, 1])
def test_settings_that_come_with_each_index_are_right(workers):
    assert rows(by_a_sampler(YieldsTheSize, num_workers=workers), limit_batches=5) == EXPECTED[:10]
    stored = predict(lambda batch: batch, by_a_sampler(YieldsTheSize, num_workers=workers), out="rows")
    assert [row.tolist() for row in stored] == EXPECTED


class Measured:
    """It caches what the sampler asks for, and augments from three kinds of generator."""

    def __init__(self):
        self.lengths = {}
        self.generator = random.Random(0)

    def length(self, index):
        return self.lengths.setdefault(index, self.generator.random())

    def __len__(self):
        return N

    def __getitem__(self, index):
        return index, random.random(), self.generator.random(), np.random.default_rng().random() < 0.2


class Measuring(Resizing):
    def __iter__(self):
        return (index for index in range(N) if self.target.length(index))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_change_that_leaves_the_batches_alone_is_not_refused(workers):
    dataset = Measured()
    loader = DataLoader(dataset, 2, sampler=Measuring(dataset), num_workers=workers)
    assert predict(lambda batch: batch[0], loader, limit_batches=5).outputs.tolist() == list(range(10))


class ResizesBetweenEpochs(Resizing):
    def __iter__(self):
        yield from range(N)
        self.target.size += 1


def test_a_change_after_the_last_batch_is_not_refused_with_workers():
    loader = distribute(by_a_sampler(ResizesBetweenEpochs, num_workers=1), "train")
    assert [index for batch in batches(loader) for index, _ in batch] == list(range(N))
