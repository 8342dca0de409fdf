"""One rank's work in sharding and resuming, beside torch, Lightning, Accelerate and torchdata."""

import itertools

import numpy as np
import torch
from accelerate.data_loader import prepare_data_loader, skip_first_batches
from lightning_fabric.utilities.distributed import DistributedSamplerWrapper
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset, WeightedRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

import reloader
from benchmarks.measure import FLOOR, OURS, Busy, Row, drain, extra_memory, race

N = 10**7


class Indices:
    """A dataset that costs nothing, so that only the order is timed."""

    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitems__(self, indices):
        return indices


class OwnIter(DataLoader):
    def __iter__(self):
        for (batch,) in super().__iter__():
            yield 2 * batch


class Numbers(IterableDataset):
    def __iter__(self):
        return iter(range(10**6))


class Buckets:
    """A batch sampler with batches of 128 to 383 samples."""

    batch_size = None

    def __len__(self):
        return N // 256

    def __iter__(self):
        order = np.random.default_rng(0).permutation(N)
        return (order[256 * n : 256 * n + 128 + n % 256].tolist() for n in range(len(self)))


def indices(size=N, cls=DataLoader, **options):
    return cls(Indices(size), collate_fn=_same, **{"batch_size": 256, **options})


def _same(batch):
    return batch


def ours(loader, world, **options):
    return reloader.distribute(loader, "train", rank=0, world_size=world, **options)


def accelerate(loader, world, **options):
    return prepare_data_loader(loader, num_processes=world, process_index=0, rng_types=[], **options)


def rows():
    def shuffled(world, read, size=N):
        return {
            OURS: lambda: read(ours(indices(size, shuffle=True), world)),
            "DistributedSampler": lambda: read(indices(size, sampler=DistributedSampler(range(size), world, 0))),
        }

    def first(loader):
        return next(iter(loader))

    yield Row("First batch of 10⁷ shuffled samples", race(shuffled(8, first), 3), times=100)
    yield Row("An epoch's indices, N = 10⁷, W = 8", race(shuffled(8, drain), 3), times=3)
    yield Row("An epoch's indices, N = 10⁷, W = 1", race(shuffled(1, drain), 3), times=1)
    yield Row("An epoch's indices, N = 1,000, W = 8", race(shuffled(8, drain, 1000), 9, 50))
    yield Row("First batch of 10⁹ samples", {OURS: extra_memory(shuffled(8, first, 10**9)[OURS])}, "MiB", at_most=20)

    weighted = WeightedRandomSampler(torch.rand(N, dtype=torch.float64), N)
    contestants = {
        OURS: lambda: drain(ours(indices(sampler=weighted), 8)),
        "Lightning": lambda: drain(indices(sampler=DistributedSamplerWrapper(weighted, 8, 0, shuffle=False))),
        "Accelerate": lambda: drain(accelerate(indices(sampler=weighted), 8)),
    }
    yield Row("Weighted sampler, N = 10⁷, W = 8", race(contestants, 3))
    contestants = {
        OURS: lambda: drain(ours(indices(batch_size=1, batch_sampler=Buckets()), 8)),
        "Accelerate": lambda: drain(accelerate(indices(batch_size=1, batch_sampler=Buckets()), 8, even_batches=False)),
        FLOOR: lambda: drain(Buckets()),
    }
    yield Row("Custom batch sampler, N = 10⁷, W = 8", race(contestants), batches=len(Buckets()))
    contestants = {
        OURS: lambda: drain(ours(DataLoader(Numbers(), 256), 8, presharded=False)),
        "Accelerate": lambda: drain(accelerate(DataLoader(Numbers(), 256), 8)),
        FLOOR: lambda: drain(Numbers()),
    }
    yield Row("Dealing a stream of 10⁶ numbers, W = 8", race(contestants), batches=10**6 // 256)

    for batch, workers in [(1, 0), (32, 0), (4096, 0), (1, 2), (32, 2)]:
        data, options = Busy(8192 if batch > 1 else 4096), {"num_workers": workers, "shuffle": True}
        contestants = {
            OURS: lambda d=data, b=batch, o=options: drain(ours(DataLoader(d, b, **o), 1)),
            FLOOR: lambda d=data, b=batch, o=options: drain(DataLoader(d, b, **o)),
        }
        yield Row(f"Iterating at 100 µs a sample, B = {batch:,}, {workers} workers", race(contestants))
    yield from _resuming()
    yield from _distributing_a_subclass()


def _distributing_a_subclass():
    """The floor is the same work on a thousand samples."""
    large = OwnIter(TensorDataset(torch.rand(N, 4)), batch_size=256, shuffle=True)
    small = OwnIter(TensorDataset(torch.rand(1000, 4)), batch_size=256, shuffle=True)
    contestants = {OURS: lambda: len(ours(large, 8)), FLOOR: lambda: len(ours(small, 8))}
    what = "`distribute` and `len` with an own `__iter__`, N = 10⁷ beside 10³"
    yield Row(f"Time of {what}", race(contestants, 9, 5), over_floor=0.25)
    memory = {name: extra_memory(function) for name, function in contestants.items()}
    yield Row(f"Memory of {what}", memory, "MiB", at_most=1)


def _resuming():
    done = int(0.9 * N / 8 / 256)
    makers = {
        OURS: lambda: ours(indices(shuffle=True), 8),
        "torchdata": lambda: indices(cls=StatefulDataLoader, sampler=StatefulDistributedSampler(range(N), 8, 0)),
    }
    loaders = {name: make() for name, make in makers.items()}
    iterators = [iter(loader) for loader in loaders.values()]
    for iterator in iterators:
        drain(itertools.islice(iterator, done))
    states = {name: loader.state_dict() for name, loader in loaders.items()}

    def resume(name):
        loader = makers[name]()
        loader.load_state_dict(states[name])
        return next(iter(loader))

    assert resume(OURS) == next(iterators[0])
    contestants = {name: lambda name=name: resume(name) for name in makers}
    contestants["Accelerate"] = lambda: next(iter(skip_first_batches(accelerate(indices(shuffle=True), 8), done)))
    yield Row("Resuming at 90% of 10⁷ samples", race(contestants, 3), times=100)
    yield Row("`state_dict`", race({name: loader.state_dict for name, loader in loaders.items()}, 9, 500))
