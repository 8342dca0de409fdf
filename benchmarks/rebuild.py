"""Rebuilding and inspecting, beside Lightning's private helpers."""

import torch
from lightning_fabric.utilities.data import _replace_dunder_methods, has_iterable_dataset, has_len, sized_len
from pytorch_lightning.trainer.states import RunningStage
from pytorch_lightning.utilities.data import _update_dataloader, extract_batch_size
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

import reloader
from benchmarks.measure import OURS, Row, race

DATA = range(10_000)


class Options(DataLoader):
    def __init__(self, dataset, scale, **options):
        self.scale = scale
        super().__init__(dataset, **options)


class OwnIter(Options):
    def __iter__(self):
        return (batch * self.scale for batch in super().__iter__())


def rows():
    sampler = DistributedSampler(DATA, 2, 0)
    makers = {
        "a stock loader": lambda: DataLoader(DATA, batch_size=32),
        "a subclass": lambda: Options(DATA, 3, batch_size=32),
        "a subclass with its own `__iter__`": lambda: OwnIter(DATA, 3, batch_size=32),
    }
    for name, make in makers.items():

        def ours(make=make):
            with reloader.replace_dataloader_init_method():
                loader = make()
            return reloader.update_dataloader(loader, sampler, "predict")

        def theirs(make=make):
            with _replace_dunder_methods(DataLoader, "dataset"), _replace_dunder_methods(BatchSampler):
                loader = make()
            return _update_dataloader(loader, sampler, RunningStage.PREDICTING)

        assert next(iter(ours())).tolist() == next(iter(theirs())).tolist()
        target = 2 if name == "a stock loader" else 3
        yield Row(f"Capture and rebuild {name}", race({OURS: ours, "Lightning": theirs}, 9, 200), times=target)

    x = torch.zeros(32, 8)
    for name, batch in {
        "a tensor": x,
        "a pair": [x, x],
        "a nested dict": {"a": x, "b": {"c": x, "d": (x, x)}, "e": x},
        "a dict with 4,096 strings": {"x": torch.zeros(4096), "text": ["text"] * 4096},
    }.items():
        pair = {
            OURS: lambda b=batch: reloader.extract_batch_size(b),
            "Lightning": lambda b=batch: extract_batch_size(b),
        }
        calls = 20 if "strings" in name else 5000
        yield Row(f"`extract_batch_size` of {name}", race(pair, 9, calls), times=1 if batch is x else 2)

    loader = DataLoader(DATA, 32)
    pair = {
        OURS: lambda: (reloader.has_len(loader), reloader.get_len(loader), reloader.has_iterable_dataset(loader)),
        "Lightning": lambda: (has_len(loader), sized_len(loader), has_iterable_dataset(loader)),
        "floor": lambda: (len(loader), len(loader), isinstance(loader.dataset, torch.utils.data.IterableDataset)),
    }
    yield Row("`has_len`, `get_len` and `has_iterable_dataset`", race(pair, 9, 5000))
