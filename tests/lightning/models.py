"""Modules for either Lightning package."""

import importlib

import torch
import torchmetrics
from torch.utils.data import DataLoader

from reloader import distribute
from tests.support import Counting, Noisy

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}


def trainer(package="pytorch_lightning", world=1, **options):
    strategy = "ddp" if world > 1 else "auto"
    options = {**QUIET, "accelerator": "cpu", "devices": world, "strategy": strategy, **options}
    return importlib.import_module(package).Trainer(**options)


def eleven(mode, sized=True, batch=4, **options):
    data = Noisy(11) if sized else Counting(0, 11, noisy=True)
    return distribute(DataLoader(data, batch, shuffle=sized), mode, presharded=None if sized else False, **options)


class Steps:
    """Records the batches of `Noisy` data that it trains on, and logs their mean."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(3, dtype=torch.float64))
        self.means = torch.nn.ModuleList([torchmetrics.MeanMetric(), torchmetrics.MeanMetric()])
        self.seen = []

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.5)

    def training_step(self, batch, batch_idx):
        loaders, loss = self.trainer.train_dataloader, 0
        for loader, rows in zip(loaders, batch) if isinstance(loaders, list) else [(loaders, batch)]:
            assert loader.batch_indices == rows[:, 0].tolist()
            self.seen.append((self.current_epoch, [] if loader.is_padding else rows.tolist()))
            loss += (self.weight - rows[:, 1:]).square().mean() * loader.loss_weight
        self.log("trained", rows[:, 0].mean(), on_step=False, on_epoch=True, sync_dist=True, batch_size=len(rows))
        return loss

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("logged", batch[:, 0].mean(), sync_dist=True)
        self.means[dataloader_idx].update(batch[:, 0])
        self.log("metric", self.means[dataloader_idx])

    test_step = validation_step

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        index = batch[:, 0].long()
        return {"index": index, "name": [str(n) for n in index.tolist()]}


def module(package="pytorch_lightning", **methods):
    return type("Module", (Steps, importlib.import_module(package).LightningModule), methods)()
