"""What each of two torchrun nodes runs. Every node has its own working and temporary folders."""

import os

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

import reloader
from reloader.lightning import OrderedPredictionWriter


class Double(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.factor = torch.nn.Parameter(torch.tensor(2.0))

    def forward(self, batch):
        return self.factor * batch


rank, loader, expected = int(os.environ["RANK"]), DataLoader(range(2001), 64, shuffle=True), [*range(0, 4002, 2)]
torch.manual_seed(rank)
assert reloader.predict(Double(), loader).outputs.tolist() == expected
assert reloader.gather({"name": [f"host {rank}"] * (rank + 1)}) == {"name": ["host 0", "host 1", "host 1"]}

writer = OrderedPredictionWriter()
trainer = pl.Trainer(accelerator="cpu", num_nodes=2, devices=1, strategy="ddp", callbacks=[writer], logger=False)
trainer.predict(Double(), reloader.distribute(loader, "predict"), return_predictions=False)
assert writer.gather_all_predictions().outputs.tolist() == expected

try:
    reloader.predict(Double(), loader, out="not shared")
except reloader.ReloaderError as error:
    print("refused:", error)
