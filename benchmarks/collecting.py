"""Gathering and reducing on two processes, beside Fabric and Accelerate."""

import torch
from accelerate import Accelerator
from accelerate.utils import concatenate
from lightning_fabric import Fabric
from pytorch_lightning.utilities.data import has_len_all_ranks
from torch.utils.data import DataLoader

import reloader
from benchmarks.measure import OURS, Row, race, touch_free_memory

RANKS = 2


def rows():
    accelerator, fabric = Accelerator(cpu=True), Fabric(accelerator="cpu", devices=RANKS, strategy="ddp")
    fabric.launch()
    scalars = {f"metric {n}": torch.rand(()) for n in range(50)}
    contestants = {OURS: lambda: reloader.all_reduce(scalars, "mean"), "Fabric": lambda: fabric.all_reduce(scalars)}
    yield Row("`all_reduce` of 50 scalars", race(contestants, 7, 20), times=10)

    for name, tensor in {"one scalar": torch.rand(()), "10⁷ floats": torch.rand(10**7)}.items():
        contestants = {
            OURS: lambda t=tensor: reloader.all_reduce(t),
            "Fabric": lambda t=tensor: fabric.all_reduce(t.clone(), reduce_op="sum"),
            "Accelerate": lambda t=tensor: accelerator.reduce(t),
        }
        yield Row(f"`all_reduce` of {name}", race(contestants, 7, 3 if tensor.ndim else 200))

    def metric(guess, truth):
        return {
            "right": (guess == truth).sum(),
            "count": torch.tensor(len(truth)),
            "error": (guess - truth).abs().sum(),
        }

    reduced, values = reloader.tensor_collection_metric()(metric), torch.arange(256.0)
    contestants = {
        OURS: lambda: reduced(values, values),
        "Fabric": lambda: fabric.all_reduce(metric(values, values), reduce_op="sum"),
        "Accelerate": lambda: accelerator.reduce(metric(values, values)),
    }
    yield Row("A decorated metric with three outputs", race(contestants, 7, 100))

    for count in (64, 100_000, 1_000_000):
        nested = {f"head {n}": {"scores": torch.rand(count, 10), "label": torch.arange(count)} for n in range(5)}
        contestants = {OURS: lambda d=nested: reloader.gather(d), "Accelerate": lambda d=nested: accelerator.gather(d)}
        times = race(contestants, 7, 50 if count < 100 else 1, before=touch_free_memory)
        yield Row(f"`gather` of a nested dict, {count:,} rows", times)

    loader = DataLoader(range(100))
    contestants = {
        OURS: lambda: reloader.has_len_all_ranks(loader),
        "Lightning": lambda: has_len_all_ranks(loader, _Strategy(fabric)),
    }
    yield Row("`has_len_all_ranks`", race(contestants, 7, 200))

    outputs = [{"scores": torch.rand(128, 10), "label": torch.arange(128)} for _ in range(1000)]
    contestants = {OURS: lambda: reloader.concat_outputs(outputs), "Accelerate": lambda: concatenate(outputs)}
    yield Row("`concat_outputs` of 1,000 batches", race(contestants, 7, 5), batches=len(outputs))


class _Strategy:
    """Fabric's strategy under the name that the Trainer's helper calls."""

    def __init__(self, fabric):
        self.reduce, self.root_device = fabric.strategy.all_reduce, fabric.device
