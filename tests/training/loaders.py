"""The same samples through every kind of loader. Each is made inside a rank."""

import functools

import torch.distributed as dist
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, SequentialSampler, get_worker_info

from reloader import Shards, distribute


class Stream(IterableDataset):
    def __init__(self, data, indices):
        self.data, self.indices = data, indices

    def __iter__(self):
        worker = get_worker_info()
        return (self.data[n] for n in (self.indices[worker.id :: worker.num_workers] if worker else self.indices))


class Part:
    def __init__(self, data, indices):
        self.data, self.indices = data, indices

    def __len__(self):
        return len(self.indices)

    def __getitem__(self, place):
        return self.data[self.indices[place]]


class OwnBatches(BatchSampler):
    def __iter__(self):
        yield from super().__iter__()


class Wrapper:
    """Not a `DataLoader`, and none that can be rebuilt."""

    def __init__(self, loader):
        self.start = lambda: iter(loader)

    def __iter__(self):
        return self.start()


def uneven_share(size):
    """Rank 0 has about half."""
    rank, world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    if world == 1:
        return range(size)
    return range(size // 2 + 2) if rank == 0 else range(size // 2 + 1 + rank, size, world - 1)


KINDS = ["indexed", "batch sampler", "presharded", "stream", "presharded stream", "foreign", "shards"]


def make(kind, data, batch_size, mode="train", workers=0, collate_fn=None, **options):
    size = len(data)
    settings = {"num_workers": workers, "collate_fn": collate_fn}
    if kind == "indexed":
        loader = DataLoader(data, batch_size, shuffle=True, **settings)
    elif kind == "batch sampler":
        loader = DataLoader(data, batch_sampler=OwnBatches(SequentialSampler(data), batch_size, False), **settings)
    elif kind == "presharded":
        loader = DataLoader(Part(data, uneven_share(size)), batch_size, **settings)
    elif kind == "stream":
        loader = DataLoader(Stream(data, range(size)), batch_size, **settings)
    elif kind in ("presharded stream", "foreign"):
        loader = DataLoader(Stream(data, uneven_share(size)), batch_size, **settings)
    else:
        shards = [range(size // 2), range(size // 2, size - 3), range(0), range(size - 3, size)]
        loader = DataLoader(
            Shards(shards, functools.partial(map, data.__getitem__), shuffle=True), batch_size, **settings
        )
    presharded = {"stream": False, "presharded": True, "presharded stream": True, "foreign": True}.get(kind)
    return distribute(Wrapper(loader) if kind == "foreign" else loader, mode, presharded=presharded, **options)
