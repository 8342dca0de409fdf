"""The user's dataset, sampler and data module are not copied, not rolled back, and not left in another's epoch."""

import functools
import itertools
import threading
import tracemalloc

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils.data import ConcatDataset, DataLoader, Subset

from reloader import distribute, update_dataloader
from tests.libraries import checks


class OwnIter(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


class Holder:
    """A dataset of what it holds, or a sampler of it."""

    def __init__(self, items):
        self.items = items

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index]

    def __iter__(self):
        return iter(self.items)


def distribute_and_len(loader):
    return len(distribute(loader, "train", rank=0, world_size=2))


def len_between_passes(loader):
    share = distribute(loader, "train", rank=0, world_size=2)
    checks.read(share)
    return len(share)


def rebuild(loader):
    return update_dataloader(loader, None, "predict")


@pytest.mark.parametrize("call", [distribute_and_len, len_between_passes, rebuild])
@pytest.mark.parametrize("owner", ["dataset", "sampler"])
def test_what_another_thread_appends_meanwhile_is_kept(call, owner):
    numbers = itertools.count(100)

    def let_another_thread_append():
        thread = threading.Thread(target=lambda: shared.append(next(numbers)))
        thread.start()
        thread.join()

    class InterruptedSampler(Holder):
        def __len__(self):
            let_another_thread_append()
            return super().__len__()

    class InterruptedLoader(DataLoader):
        def __iter__(self):
            let_another_thread_append()
            yield from super().__iter__()

    dataset = Holder(list(range(12)))
    sampler = InterruptedSampler(range(12))
    sampler.for_later = []
    shared = dataset.items if owner == "dataset" else sampler.for_later
    before = list(shared)

    loader = InterruptedLoader(dataset, batch_size=2, sampler=sampler)
    call(loader)
    len(loader)
    assert shared == before + list(range(100, next(numbers)))


LARGE = 200_000
LITTLE_MEMORY = 300_000  # bytes; a copy of LARGE numbers or pointers takes five times as much


def peak_memory(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


class NewTensors(TorchFunctionMode):
    """Adds up the bytes of the tensors that are made, which tracemalloc does not see. Views are free."""

    def __init__(self):
        super().__init__()
        self.size = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result._base is None:
            self.size += result.nbytes
        return result


LARGE_DATA = {
    "tensor": lambda: Holder(torch.zeros(LARGE, 2)),
    "list of tensors": lambda: Holder([torch.zeros(1000) for _ in range(400)]),
    "array": lambda: Holder(np.zeros(LARGE)),
    "list": lambda: Holder([0] * LARGE),
    "bare list": lambda: [0] * LARGE,
    "subset": lambda: Subset(torch.zeros(LARGE), list(range(LARGE))),
}


@pytest.mark.parametrize("call", [distribute_and_len, rebuild])
@pytest.mark.parametrize("cls", [DataLoader, OwnIter])
@pytest.mark.parametrize("data", LARGE_DATA)
def test_the_dataset_is_not_copied(call, cls, data):
    call(cls(range(8), batch_size=2))  # imports and caches do not count
    loader = cls(LARGE_DATA[data](), batch_size=2)
    with NewTensors() as tensors:
        assert peak_memory(lambda: call(loader)) < LITTLE_MEMORY
    assert tensors.size < LITTLE_MEMORY


@pytest.mark.parametrize("make_order", [list, np.array], ids=["list", "array"])
@pytest.mark.parametrize("cls", [DataLoader, OwnIter])
def test_len_between_passes_neither_draws_from_a_sampler_nor_copies_it(make_order, cls):
    draws = itertools.count()

    class Counted(Holder):
        def __iter__(self):
            next(draws)
            return super().__iter__()

    class Blank:
        def __len__(self):
            return LARGE

        def __getitems__(self, indices):
            return [0]

    sampler = Counted(make_order(range(LARGE)))
    share = distribute(cls(Blank(), batch_size=LARGE // 4, sampler=sampler), "train")
    assert len(list(share)) == 4
    before = next(draws)
    assert peak_memory(lambda: len(share)) < LITTLE_MEMORY
    assert len(share) == 4
    assert next(draws) == before + 1


class DataModule:
    def __init__(self, collate):
        self.scale = 1
        collate_functions = {
            "method": self.collate,
            "partial": functools.partial(DataModule.collate, self),
            "closure": lambda samples: self.collate(samples),
            "callable": self,
        }
        self.loader = DataLoader(range(4), batch_size=2, collate_fn=collate_functions[collate])

    def collate(self, samples):
        assert len(samples) <= self.loader.batch_size
        return [self.scale * sample for sample in samples]

    def __call__(self, samples):
        return self.collate(samples)


@pytest.mark.parametrize("collate", ["method", "partial", "closure", "callable"])
def test_a_change_to_the_data_module_that_collates_shows(collate):
    module = DataModule(collate)
    original = module.loader
    rebuilt = update_dataloader(original, [3, 1])
    share = distribute(original, "train")
    module.scale = 10
    assert list(rebuilt) == [[30, 10]]
    assert list(share) == [[0, 10], [20, 30]]
    assert module.loader is original


def test_a_collate_fn_of_the_loader_itself_reads_the_new_loader():
    class Scaled(DataLoader):
        def __init__(self):
            super().__init__(range(4), batch_size=2, collate_fn=self.collate)
            self.scale = 1

        def collate(self, samples):
            return [self.scale * sample for sample in samples]

    loader = Scaled()
    rebuilt = update_dataloader(loader, [3, 1])
    rebuilt.scale = 10
    assert list(rebuilt) == [[30, 10]]
    assert list(loader) == [[0, 1], [2, 3]]


class TellsItsEpoch:
    """Each sample is the epoch that the dataset was last told."""

    def __init__(self, size):
        self.size = size
        self.epoch = -1

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.epoch


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("through_subsets", [False, True])
def test_loaders_that_share_a_dataset_each_see_their_own_epoch(through_subsets, workers):
    training_data = validation_data = TellsItsEpoch(6)
    if through_subsets:
        training_data = Subset(training_data, [0, 1, 2, 3])
        validation_data = Subset(validation_data, [4, 5])
    training = distribute(DataLoader(training_data, batch_size=1, num_workers=workers), "train")
    validation = distribute(DataLoader(validation_data, batch_size=1), "validate")

    training.set_epoch(20)
    for step, batch in enumerate(training):
        assert batch.item() == 20
        assert set(checks.numbers(list(validation))) == {step}


def test_zipped_loaders_that_share_a_dataset_each_see_their_own_epoch():
    dataset = TellsItsEpoch(4)
    first = distribute(DataLoader(dataset, batch_size=1), "train")
    second = distribute(DataLoader(dataset, batch_size=1), "train")
    first.set_epoch(3)
    second.set_epoch(8)
    assert checks.read(zip(first, second)) == [[3, 8]] * 4


class PartsByName:
    def __init__(self, parts):
        self.parts = dict(enumerate(parts))

    def __len__(self):
        return len(self.parts)

    def __getitem__(self, index):
        return self.parts[index][0]


class PartsInAList(PartsByName):
    def __init__(self, parts):
        self.parts = parts


def concatenated_subsets(parts):
    return ConcatDataset([Subset(part, [0]) for part in parts])


@pytest.mark.parametrize("count", [3, 257, 1100])
@pytest.mark.parametrize("join", [ConcatDataset, concatenated_subsets, PartsByName, PartsInAList])
def test_every_part_of_a_dataset_is_told_the_epoch(join, count):
    dataset = join([TellsItsEpoch(1) for _ in range(count)])
    share = distribute(DataLoader(dataset, batch_size=100), "train")
    for epoch in range(2):
        assert checks.numbers(list(share)) == [epoch] * count


def test_a_deeply_nested_dataset_is_told_the_epoch():
    dataset = TellsItsEpoch(2)
    for _ in range(12):
        dataset = Subset(dataset, [0, 1])
    share = distribute(DataLoader(dataset, batch_size=2), "train")
    share.set_epoch(5)
    assert checks.read(share) == [[5, 5]]
