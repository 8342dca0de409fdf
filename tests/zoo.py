"""Loaders of many shapes. Each gives the numbers 0 to 10, some with an offset, and `found` reads them from a batch."""

import dataclasses
import functools
import weakref

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, Sampler, SequentialSampler, Subset, TensorDataset

from tests.support import flat, import_library, plain

N = 11
DATA = list(range(N))


def values(batch):
    if hasattr(batch, "keys") and "id" in batch.keys():  # noqa: SIM118
        return values(batch["id"])
    if isinstance(batch, (list, tuple)) and any(hasattr(item, "keys") for item in batch):
        return flat([values(item) for item in batch])
    return flat(plain(batch))


class Renamed(DataLoader):
    def __init__(self, data, size, /, *, workers=0):
        self._size = size
        super().__init__(data, batch_size=size, num_workers=workers)


class Doubled(DataLoader):
    def __init__(self, dataset, batch_size, **swallowed):
        super().__init__(dataset, batch_size=batch_size * 2)


class OwnDataset(DataLoader):
    def __init__(self, numbers, offsets):
        super().__init__(list(np.array(list(numbers)) + offsets), 4, sampler=SequentialSampler(DATA))


class Shifts(DataLoader):
    """Changes its data, so that a second construction would show."""

    def __init__(self, data):
        data[:] = [value + 70 for value in data]
        super().__init__(data, 4)
        self.steps = len(self)

    def __len__(self):
        return getattr(self, "steps", None) or super().__len__()


@dataclasses.dataclass(eq=False)
class AsDataclass(DataLoader):
    numbers: list
    size: int = 4

    def __post_init__(self):
        super().__init__(self.numbers, self.size)


class Slotted(DataLoader):
    __slots__ = ("offset",)

    def __init__(self, data, offset):
        self.offset = offset
        super().__init__(data, 4, collate_fn=self.collate)

    def collate(self, samples):
        return torch.tensor(samples) + self.offset


class Deeper(Slotted):
    def __init__(self, hundreds):
        super().__init__(DATA, 100 * hundreds)


class Closure(DataLoader):
    def __init__(self, data):
        self.offset = 100
        super().__init__(data, 4, collate_fn=lambda samples: torch.tensor(samples) + self.offset)


def _shifted(loader, samples):
    return torch.tensor(samples) + loader.offset


class Partial(DataLoader):
    def __init__(self, data, weak=False):
        self.offset = 100
        super().__init__(data, 4, collate_fn=functools.partial(_shifted, weakref.proxy(self) if weak else self))


class CachedLength(DataLoader):
    def __init__(self, data):
        super().__init__(data, 4)
        self.steps = len(self.batch_sampler)

    def __len__(self):
        return self.steps


class CachedProperty(DataLoader):
    @functools.cached_property
    def steps(self):
        return len(self.batch_sampler)

    def __len__(self):
        return self.steps


class PostProcessing(DataLoader):
    def __iter__(self):
        for batch in super().__iter__():
            yield batch + 100


class ByHand(DataLoader):
    def __iter__(self):
        for indices in self.batch_sampler:
            yield torch.tensor([self.dataset[index] for index in indices])


class Repeat:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        while True:
            yield from self.sampler


class Endless(DataLoader):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        object.__setattr__(self, "batch_sampler", Repeat(self.batch_sampler))
        self.iterator = super().__iter__()

    def __len__(self):
        return len(self.batch_sampler.sampler)

    def __iter__(self):
        for _ in range(len(self)):
            yield next(self.iterator)


class Closing(DataLoader):
    def __init__(self, data):
        self.handle = {"open": True}
        super().__init__(data, 4, collate_fn=self.collate)

    def collate(self, samples):
        assert self.handle["open"]
        return torch.tensor(samples)

    def __del__(self):
        self.handle["open"] = False


class Prefetcher:
    def __init__(self, loader):
        self.inner = loader

    def __len__(self):
        return len(self.inner)

    def __iter__(self):
        waiting = []
        for batch in self.inner:
            yield from waiting
            waiting = [batch]
        yield from waiting


class Chunks:
    """A batch sampler with no parent and a signature of its own."""

    def __init__(self, width, source, drop_last=False):
        self.width, self.source, self.drop_last = width, source, drop_last

    def __iter__(self):
        order = list(self.source)
        stop = len(order) - len(order) % self.width * self.drop_last
        return (order[start : start + self.width] for start in range(0, stop, self.width))

    def __len__(self):
        return len(list(iter(self)))


class Extra(BatchSampler):
    def __init__(self, factor, sampler):
        super().__init__(sampler, 2 * factor, False)


class Precomputed(BatchSampler):
    def __init__(self, sampler, size):
        super().__init__(sampler, size, False)
        self.batches = list(super().__iter__())

    def __iter__(self):
        return iter(self.batches)

    def __len__(self):
        return len(self.batches)


class Around(Sampler):
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        yield from self.inner

    def __len__(self):
        return len(self.inner)


class IgnoresSampler(DataLoader):
    def __iter__(self):
        return iter(torch.tensor(self.dataset).split(4))


class Caching(DataLoader):
    def __init__(self, data):
        super().__init__(data, 4)
        self.cache = None

    def __iter__(self):
        if self.cache is None:
            self.cache = list(super().__iter__())
        return iter(self.cache)


def used(loader):
    list(loader)
    len(loader)
    return loader


def graphs():
    return [import_library("torch_geometric.data").Data(id=torch.tensor([i]), num_nodes=3) for i in DATA]


def timm_prefetcher():
    images = [(torch.full((3, 1, 1), i, dtype=torch.uint8), i) for i in DATA]
    timm = import_library("timm.data.loader")
    loader = DataLoader(images, 4, collate_fn=timm.fast_collate)
    return timm.PrefetchLoader(loader, mean=(0, 0, 0), std=(1 / 255,) * 3, device=torch.device("cpu"))


def node_loader():
    data = import_library("torch_geometric.data").Data(
        id=torch.arange(N), edge_index=torch.zeros(2, 0).long(), num_nodes=N
    )
    return import_library("torch_geometric.loader").RandomNodeLoader(data, num_parts=3)


def sequential():
    return SequentialSampler(DATA)


# Each takes a new sampler, and then gives batches of 4.
REBUILT = {
    "stock": lambda: DataLoader(DATA, batch_size=4),
    "positional": lambda: DataLoader(DATA, 4, True),
    "tensors": lambda: DataLoader(TensorDataset(torch.arange(N)), 4),
    "subset": lambda: DataLoader(Subset(range(20), DATA), 4),
    "generator": lambda: DataLoader(DATA, 4, True, generator=torch.Generator().manual_seed(1)),
    "renamed": lambda: Renamed(DATA, 4),
    "transformed": lambda: Doubled(DATA, 2, colour="red"),
    "spent generator and array": lambda: OwnDataset((i for i in DATA), np.full(N, 100)),
    "changes its data": lambda: Shifts([i + 30 for i in DATA]),
    "dataclass": lambda: AsDataclass(DATA),
    "slots": lambda: Slotted(DATA, 100),
    "deep": lambda: Deeper(2),
    "closure": lambda: Closure(DATA),
    "partial": lambda: Partial(DATA),
    "weak": lambda: Partial(DATA, weak=True),
    "cached length": lambda: CachedLength(DATA),
    "cached property": lambda: used(CachedProperty(DATA, 4)),
    "own iter": lambda: PostProcessing(DATA, 4),
    "by hand": lambda: ByHand(DATA, 4),
    "endless": lambda: used(Endless(DATA, 4)),
    "endless with workers": lambda: Endless(DATA, 4, num_workers=1),
    "finalizer": lambda: Closing(DATA),
    "persistent": lambda: used(DataLoader(DATA, 4, num_workers=2, persistent_workers=True)),
    "wrapper": lambda: Prefetcher(Renamed(DATA, 4)),
    "two wrappers": lambda: Prefetcher(Prefetcher(DataLoader(DATA, 4, num_workers=1))),
    "batch sampler": lambda: DataLoader(DATA, batch_sampler=BatchSampler(RandomSampler(DATA), 4, False)),
    "batches as sampler": lambda: DataLoader(torch.arange(N), None, sampler=BatchSampler(sequential(), 4, False)),
    "no parent": lambda: DataLoader(DATA, batch_sampler=Chunks(4, sequential())),
    "extra options": lambda: DataLoader(DATA, batch_sampler=Extra(2, sequential())),
    "precomputed": lambda: DataLoader(DATA, batch_sampler=Precomputed(sequential(), 4)),
    "nested": lambda: DataLoader(DATA, batch_sampler=Around(BatchSampler(sequential(), 4, False))),
    "warm cache": lambda: used(Caching(DATA)),
    "pyg": lambda: import_library("torch_geometric.loader").DataLoader(graphs(), 4, follow_batch=["id"]),
    "pyg list": lambda: import_library("torch_geometric.loader").DataListLoader(graphs(), 4),
    "pyg nodes": node_loader,
    "pyg prefetch": lambda: import_library("torch_geometric.loader").PrefetchLoader(
        DataLoader(DATA, 4), torch.device("cpu")
    ),
    "monai": lambda: import_library("monai.data").DataLoader([{"id": i} for i in DATA], batch_size=4, num_workers=1),
    "monai thread": lambda: import_library("monai.data").ThreadDataLoader([{"id": i} for i in DATA], batch_size=4),
    "torchdata": lambda: used(import_library("torchdata.stateful_dataloader").StatefulDataLoader(DATA, 4, True)),
    "torchdata workers": lambda: import_library("torchdata.stateful_dataloader").StatefulDataLoader(
        DATA, 4, num_workers=2
    ),
    "timm epochs": lambda: import_library("timm.data.loader").MultiEpochsDataLoader(DATA, batch_size=4),
    "timm prefetch": timm_prefetcher,
    "accelerate": lambda: import_library("accelerate.data_loader").prepare_data_loader(
        DataLoader(DATA, 4, True), None, 1, 0
    ),
    "hugging face": lambda: DataLoader(
        import_library("datasets").Dataset.from_dict({"id": DATA}).with_format("torch"), 4
    ),
}
# Outside the block these are refused.
NEED_THE_BLOCK = {"changes its data", "cached length", "finalizer", "precomputed", "warm cache"}
# These draw from no sampler, and can be sharded.
WHOLE_BATCHES = {
    "list of lists": lambda: DataLoader(DATA, batch_sampler=[[0], [1, 2, 3, 4], [5, 6], [7, 8, 9], [10]]),
    "transformers": lambda: DataLoader(
        DATA,
        4,
        sampler=import_library("transformers.trainer_pt_utils").LengthGroupedSampler(2, lengths=[1 + i for i in DATA]),
    ),
    "pyg dynamic": lambda: import_library("torch_geometric.loader").DataLoader(
        graphs(), batch_sampler=import_library("torch_geometric.loader").DynamicBatchSampler(graphs(), 9, shuffle=True)
    ),
    "unbatched": lambda: DataLoader(DATA, None, True),
}
# What these add to every number, exactly once.
OFFSETS = {
    "spent generator and array": 100,
    "changes its data": 100,
    "slots": 100,
    "deep": 200,
    "closure": 100,
    "partial": 100,
    "weak": 100,
    "own iter": 100,
}


def found(name, batch):
    """The numbers in a batch of the loader called `name`, less that loader's offset."""
    if name == "timm prefetch":
        _images, batch = batch
    return [value - OFFSETS.get(name, 0) for value in values(batch)]
