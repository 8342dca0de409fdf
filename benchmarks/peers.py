"""Ordered prediction as an expert would write it by hand, with Accelerate and with Lightning."""

import itertools

import pytorch_lightning as pl
import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch.utils.data import DataLoader, DistributedSampler

from benchmarks.measure import drain


def trainer(**options):
    quiet = {
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "enable_checkpointing": False,
    }
    return pl.Trainer(accelerator="cpu", devices=dist.get_world_size(), strategy="ddp", **quiet, **options)


class Module(pl.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model, self.needed_by_ddp = model, torch.nn.Parameter(torch.zeros(1))

    def forward(self, batch):
        return self.model(batch)


def joined(outputs):
    def join(chunks):
        return torch.cat(chunks) if torch.is_tensor(chunks[0]) else list(itertools.chain.from_iterable(chunks))

    return {key: join([output[key] for output in outputs]) for key in outputs[0]}


class BatchWriter(pl.callbacks.BasePredictionWriter):
    """Keeps whole batches, and gathers and sorts once at the end."""

    def __init__(self):
        super().__init__()
        self.outputs, self.indices = [], []

    def write_on_batch_end(self, trainer, module, prediction, batch_indices, *rest):
        self.outputs.append(prediction)
        self.indices += batch_indices

    def result(self):
        shares = [None] * dist.get_world_size()
        dist.all_gather_object(shares, {**joined(self.outputs), "index": torch.tensor(self.indices)})
        columns = joined(shares)
        order = columns.pop("index").argsort()
        return {k: v[order] if torch.is_tensor(v) else [v[i] for i in order.tolist()] for k, v in columns.items()}


def with_lightning(model, loader):
    writer = BatchWriter()
    trainer(callbacks=[writer]).predict(Module(model), loader, return_predictions=False)
    return writer.result()


@torch.inference_mode()
def with_accelerate(model, loader):
    accelerator, outputs = Accelerator(cpu=True), []
    for batch in accelerator.prepare(loader):
        outputs.append({key: _gathered(accelerator, value) for key, value in model(batch).items()})
    return joined(outputs)


def _gathered(accelerator, value):
    return accelerator.gather_for_metrics(value, use_gather_object=not torch.is_tensor(value))


@torch.inference_mode()
def by_hand(model, loader):
    """A `DistributedSampler`, one `all_gather` for each output at the end, and the sampler's repeats cut off."""
    sampler = DistributedSampler(loader.dataset, shuffle=False)
    own = joined([model(batch) for batch in _with_sampler(loader, sampler)])
    return {key: _interleaved(column)[: len(loader.dataset)] for key, column in own.items()}


def _interleaved(column):
    if torch.is_tensor(column):
        shares = [torch.empty_like(column) for _ in range(dist.get_world_size())]
        dist.all_gather(shares, column)
        return torch.stack(shares, 1).flatten(0, 1)
    shares = [None] * dist.get_world_size()
    dist.all_gather_object(shares, column)
    return list(itertools.chain.from_iterable(zip(*shares)))


def _with_sampler(loader, sampler):
    options = {"num_workers": loader.num_workers, "collate_fn": loader.collate_fn}
    return DataLoader(loader.dataset, loader.batch_size, sampler=sampler, **options)


@torch.inference_mode()
def bare_loop(model, loader):
    """This rank's share, with nothing kept, checked or gathered."""
    share = range(dist.get_rank(), len(loader.dataset), dist.get_world_size())
    drain(map(model, _with_sampler(loader, share)))
