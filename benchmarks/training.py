"""What `count`, windows and private generators cost, on two processes."""

import random

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, TensorDataset

import reloader
from benchmarks.measure import OURS, Row, drain, race
from reloader._ranks import Channel

BATCH, STEPS, WINDOW = 8, 2000, 4


def tokens(batch):
    return (batch[0] != -100).sum()


def by_hand(loader):
    """The usual way: keep a window's batches, and add their counts up over the ranks."""
    batches = iter(loader)
    while window := [batch for _, batch in zip(range(WINDOW), batches)]:
        counts = torch.stack(list(map(tokens, window)))
        dist.all_reduce(total := counts.sum())
        (dist.get_world_size() * counts / total).tolist()


def in_windows(loader):
    for window in loader.windows(WINDOW):
        for _ in window:
            float(loader.loss_weight)


def reductions_a_window(loader):
    run, calls = Channel._run, []
    Channel._run = lambda *arguments: (calls.append(None), run(*arguments))[1]
    try:
        in_windows(loader)
    finally:
        Channel._run = run
    return len(calls) / (STEPS / WINDOW)


class Owning:
    def __init__(self, generators):
        self.generators = generators

    def __len__(self):
        return STEPS

    def __getitem__(self, index):
        return index


def seeding(make):
    def epoch(count):
        data = Owning([make(seed) for seed in range(count)])
        return lambda: drain(reloader.distribute(DataLoader(data), "train", rank=0, world_size=1))

    times = race({"ten": epoch(10), "none": epoch(0)})
    return (times["ten"] - times["none"]) / STEPS * 1e6


def rows():
    torch.manual_seed(0)
    data = TensorDataset(torch.randint(0, 1000, (2 * STEPS * BATCH, 128)))
    counted = reloader.distribute(DataLoader(data, BATCH), "train", count=tokens)
    plain = DataLoader(data, BATCH, sampler=torch.utils.data.DistributedSampler(data, shuffle=False))
    times = race({OURS: lambda: in_windows(counted), "`all_reduce` by hand": lambda: by_hand(plain)})
    yield Row("An epoch in windows of 4, with `count`", times, times=1)
    yield Row("Reductions for a window with `count`", {OURS: reductions_a_window(counted)}, "calls", at_most=1)
    kinds = {
        "NumPy `Generator`s": np.random.default_rng,
        "NumPy `RandomState`s": np.random.RandomState,
        "`random.Random`s": random.Random,
        "torch generators": lambda seed: torch.Generator().manual_seed(seed),
    }
    for name, make in kinds.items():
        yield Row(f"Seeding ten {name} for a batch", {OURS: seeding(make)}, "µs", at_most=200)
