"""Batches from two workers, beside torch's loader, torchdata's and SPDL's."""

import functools

import torch
from spdl.dataloader import get_pytorch_dataloader
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import reloader
from benchmarks.measure import OURS, Row, drain, race

SPDL = {"in_order": True, "multiprocessing_context": "fork"}


def tokens():
    return {name: torch.randint(50_000, (128,)) for name in ("input_ids", "attention_mask", "labels")}


def detection():
    target = {"boxes": torch.rand(7, 4), "labels": torch.randint(80, (7,)), "area": torch.rand(7)}
    return torch.zeros(3, 64, 64, dtype=torch.uint8), target


class Made:
    def __init__(self, make, size):
        self.make = make
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.make()


def rows():
    for name, data, options, times in [
        ("token", [tokens()] * 32_000, {"batch_size": 32}, 3),
        ("detection", Made(detection, 2000), {"batch_size": 8, "collate_fn": list}, 5),
        ("18 MiB image", [torch.rand(3, 224, 224)] * 1600, {"batch_size": 32}, 1),
    ]:

        def loader(cls=DataLoader, data=data, options=options):
            return cls(data, num_workers=2, **options)

        contestants = {
            OURS: lambda loader=loader: drain(reloader.distribute(loader(), "train")),
            "DataLoader": lambda loader=loader: drain(loader()),
            "torchdata": lambda loader=loader: drain(loader(StatefulDataLoader)),
            "SPDL": lambda loader=loader: drain(loader(functools.partial(get_pytorch_dataloader, **SPDL))),
        }
        seconds = race(contestants, 7)
        what = f"{len(loader()):,} {name} batches from 2 workers"
        yield Row(what, {way: seconds[way] for way in (OURS, "DataLoader")}, times=times)
        for peer in ("torchdata", "SPDL"):
            yield Row(f"{what}, beside {peer}", {way: seconds[way] for way in (OURS, peer)}, times=1)
