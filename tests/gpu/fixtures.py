"""The datasets, loaders and model that the GPU tests share."""

import itertools

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from reloader import Shards, distribute

SAMPLE_COUNT = 17
TOKEN_COUNT = 4
BATCH_SIZE = 4
SOURCES = [
    "indexed",
    "batch-sampler",
    "presharded-indexed",
    "partitioned-stream",
    "presharded-stream",
    "presharded-stream-empty-rank",
    "shards",
    "single-shard",
]


def make_sample(index):
    """A sequence of `TOKEN_COUNT` tokens with 3 features each. `mask` selects 1 to `TOKEN_COUNT` of them."""
    features = torch.randn(TOKEN_COUNT, 3, generator=torch.Generator().manual_seed(index))
    return {"index": torch.tensor(index), "features": features, "mask": torch.arange(TOKEN_COUNT) <= index % 4}


def make_samples(indices=range(SAMPLE_COUNT)):
    return [make_sample(index) for index in indices]


class SampleStream(IterableDataset):
    def __init__(self, indices):
        self.indices = indices

    def __iter__(self):
        worker = get_worker_info()
        return map(make_sample, self.indices[worker.id :: worker.num_workers] if worker else self.indices)


class AugmentedSamples(Dataset):
    """Adds noise from the global RNG, which a resumed run must reproduce."""

    def __len__(self):
        return SAMPLE_COUNT

    def __getitem__(self, index):
        sample = make_sample(index)
        return sample | {"features": sample["features"] + torch.rand(3)}


def make_loader(source, mode, num_workers=0, pin_memory=False, **options):
    """A loader of `SAMPLE_COUNT` samples for two ranks. Its batches do not divide evenly between them."""
    all_indices = range(SAMPLE_COUNT)
    partitions = [all_indices[:14], all_indices[14:]]
    rank = dist.get_rank()
    dataset, presharded = {
        "indexed": (make_samples(), None),
        "batch-sampler": (make_samples(), None),
        "presharded-indexed": (make_samples(partitions[rank]), True),
        "partitioned-stream": (SampleStream(all_indices), False),
        "presharded-stream": (SampleStream(partitions[rank]), True),
        "presharded-stream-empty-rank": (SampleStream([all_indices, range(0)][rank]), True),
        "shards": (Shards(partitions, make_samples), None),
        "single-shard": (Shards([all_indices], make_samples), None),
    }[source]
    batching = {"batch_size": BATCH_SIZE}
    if source == "batch-sampler":
        batching = {"batch_sampler": [[0], *map(list, itertools.batched(all_indices[1:], BATCH_SIZE))]}
    loader = DataLoader(dataset, **batching, num_workers=num_workers, pin_memory=pin_memory)
    return distribute(loader, mode, seed=0, presharded=presharded, **options)


def make_model(seed=0, dropout=0.0):
    torch.manual_seed(seed)
    layers = [torch.nn.Linear(3, 8), torch.nn.Tanh(), torch.nn.Dropout(dropout), torch.nn.Linear(8, 2)]
    return torch.nn.Sequential(*layers)


def start_nccl():
    torch.cuda.set_device(0)
    dist.init_process_group("nccl")
    return dist.get_rank()
