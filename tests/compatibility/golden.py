"""The jobs whose batches and states are recorded in `tests/fixtures/golden-0.2.0.jsonl`, and their recorder.

The file was written by release 0.2.0 (commit 3538e67), and is never rewritten by a later one. To record a release, put
its checkout first on the path:

    PYTHONPATH=path/to/release:. python -P -m tests.compatibility.golden tests/fixtures/golden-X.Y.Z.jsonl
"""

import json
import pathlib
import random
import sys
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, WeightedRandomSampler, get_worker_info

from reloader import Shards, distribute
from tests.sharding.samplers import ByEpoch, Shuffling, Stateful, Uneven
from tests.support import on_ranks, plain, seed_all

SIZE = 23
EPOCH_COUNT = 2
# A state is recorded after these (epoch, step count) pairs. None stands for the epoch's end.
CHECKPOINTS = [(0, 1), (0, None), (1, 2)]


def load_sample(sample_id):
    """Return the sample's ID, and an integer that depends on all three global RNGs."""
    return torch.tensor([sample_id, torch.randint(999, ()).item() + np.random.randint(999) + random.randrange(999)])


def read_shard(sample_ids):
    return map(load_sample, random.sample(sample_ids, len(sample_ids)))


class IndexedDataset:
    def __init__(self, sample_ids=range(SIZE)):
        self.sample_ids = sample_ids

    def __len__(self):
        return len(self.sample_ids)

    def __getitem__(self, index):
        return load_sample(self.sample_ids[index])


class UserRngDataset(IndexedDataset):
    def __init__(self):
        super().__init__()
        self.rng = np.random.default_rng(0)

    def __getitem__(self, index):
        return torch.tensor([index, self.rng.integers(999)])


class Stream(IterableDataset):
    def __init__(self, sample_ids=range(SIZE)):
        self.sample_ids = sample_ids

    def get_worker_sample_ids(self):
        worker = get_worker_info()
        return self.sample_ids[worker.id :: worker.num_workers] if worker else self.sample_ids

    def __iter__(self):
        return map(load_sample, self.get_worker_sample_ids())


class StatefulStream(Stream):
    position = 0

    def __iter__(self):
        for sample_id in self.get_worker_sample_ids()[self.position :]:
            self.position += 1
            yield load_sample(sample_id)
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class EpochCountingStream(Stream):
    epoch_count = 0

    def __iter__(self):
        self.epoch_count += 1
        return map(load_sample, random.Random(self.epoch_count).sample(self.sample_ids, SIZE))


class SubclassLoader(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


def get_rank_partition(size=SIZE):
    """Return this rank's sample IDs. Rank 0 has the most, so that the others need padding batches."""
    bounds = {1: [0, 1], 2: [0, 0.7, 1], 3: [0, 0.6, 0.9, 1]}[dist.get_world_size()]
    start, stop = bounds[dist.get_rank() :][:2]
    return range(int(start * size), int(stop * size))


def make_shards(shuffle=True):
    return Shards([range(9), range(9, 9), range(9, 12), range(12, 19), range(19, SIZE)], read_shard, shuffle=shuffle)


class Job(NamedTuple):
    make_source: object
    options: dict = {}
    mode: str = "train"
    checkpoints: list = CHECKPOINTS

    def make_loader(self):
        seed_all(0)
        return distribute(self.make_source(), self.mode, **self.options)


PRESHARDED = {"presharded": True}
PARTITIONED = {"presharded": False}
# A stream's own state is stored only after some dozens of batches.
LATE_CHECKPOINTS = [(0, 55)]
JOBS = {
    "sequential": Job(lambda: DataLoader(IndexedDataset(), 3)),
    "sequential, validate": Job(lambda: DataLoader(IndexedDataset(), 3), mode="validate"),
    "shuffled": Job(lambda: DataLoader(IndexedDataset(), 3, True)),
    "shuffled, explicit seed": Job(lambda: DataLoader(IndexedDataset(), 3, True), {"seed": 5}),
    "shuffled, drop_last": Job(lambda: DataLoader(IndexedDataset(), 3, True, drop_last=True)),
    "shuffled, batch size 1": Job(lambda: DataLoader(IndexedDataset(range(11)), 1, True)),
    "shuffled, workers": Job(lambda: DataLoader(IndexedDataset(), 3, True, num_workers=2, persistent_workers=True)),
    "shuffled, padded samples": Job(lambda: DataLoader(IndexedDataset(), 3, True), {"pad": "samples"}),
    "shuffled, count": Job(lambda: DataLoader(IndexedDataset(), 3, True), {"count": lambda batch: batch[:, 1].sum()}),
    "shuffled, user RNG": Job(lambda: DataLoader(UserRngDataset(), 3, True)),
    "subclass": Job(lambda: SubclassLoader(IndexedDataset(), 3, True)),
    "weighted": Job(lambda: DataLoader(IndexedDataset(), 3, sampler=WeightedRandomSampler(range(SIZE), 20))),
    "DistributedSampler": Job(lambda: DataLoader(IndexedDataset(), 3, sampler=DistributedSampler(range(SIZE)))),
    "custom sampler": Job(lambda: DataLoader(IndexedDataset(), 3, sampler=Shuffling(SIZE))),
    "stateful sampler": Job(lambda: DataLoader(IndexedDataset(), 3, sampler=Stateful(SIZE, 1))),
    "batch sampler": Job(lambda: DataLoader(IndexedDataset(), batch_sampler=Uneven(ByEpoch(SIZE)))),
    "presharded": Job(lambda: DataLoader(IndexedDataset(get_rank_partition()), 3, True), PRESHARDED),
    "presharded stream": Job(lambda: DataLoader(Stream(get_rank_partition()), 3), PRESHARDED),
    "presharded stream, workers": Job(lambda: DataLoader(Stream(get_rank_partition()), 3, num_workers=2), PRESHARDED),
    "presharded stateful stream": Job(
        lambda: DataLoader(StatefulStream(get_rank_partition(100))), PRESHARDED, checkpoints=LATE_CHECKPOINTS
    ),
    "stream": Job(lambda: DataLoader(Stream(), 3), PARTITIONED),
    "stream, validate": Job(lambda: DataLoader(Stream(), 3), PARTITIONED, "validate"),
    "stream, workers": Job(lambda: DataLoader(Stream(), 3, num_workers=2), PARTITIONED),
    "stateful stream": Job(lambda: DataLoader(StatefulStream(range(170))), PARTITIONED, checkpoints=LATE_CHECKPOINTS),
    "epoch-counting stream": Job(lambda: DataLoader(EpochCountingStream(), 3), PARTITIONED),
    "shards": Job(lambda: DataLoader(make_shards(), 3)),
    "shards, validate": Job(lambda: DataLoader(make_shards(shuffle=False), 3), mode="validate"),
    "shards, workers": Job(lambda: DataLoader(make_shards(), 3, num_workers=2)),
}
WORLD_SIZES = [1, 2, 3]


def describe_step(loader, batch):
    """Return a step as JSON data: the batch, its indices, its number of real samples, and its loss weight."""
    return [batch.tolist(), plain(loader.batch_indices), int(loader.sample_mask.sum()), round(loader.loss_weight, 9)]


def run_epoch(loader):
    return [describe_step(loader, batch) for batch in loader]


def record_job(job, world_size):
    """Return `steps[rank][epoch]`, and rank 0's `states` as triples of an epoch, a step count and the state."""

    def main(rank):
        loader = job.make_loader()
        epochs, states = [], []
        for epoch in range(EPOCH_COUNT):
            epochs.append(steps := [])
            for batch in loader:
                steps.append(describe_step(loader, batch))
                if (epoch, len(steps)) in job.checkpoints:
                    states.append([epoch, len(steps), loader.state_dict()])
            if (epoch, None) in job.checkpoints:
                states.append([epoch + 1, 0, loader.state_dict()])
        return epochs, states

    steps, states = zip(*on_ranks(world_size, main))
    return {"steps": list(steps), "states": states[0]}


def write_fixture(path):
    records = (
        {"job": name, "world_size": world_size, **record_job(job, world_size)}
        for name, job in JOBS.items()
        for world_size in WORLD_SIZES
    )
    path.write_text("".join(json.dumps(record, separators=(",", ":")) + "\n" for record in records))


if __name__ == "__main__":
    from tests.compatibility import golden  # under the name by which workers import its datasets
    from tests.forkserver import start_fork_server

    start_fork_server()
    golden.write_fixture(pathlib.Path(sys.argv[1]))
