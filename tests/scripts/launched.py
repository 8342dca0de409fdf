"""Fits, resumes and predicts under one of Lightning's own launchers: launched.py PACKAGE STRATEGY DEVICES."""

import importlib
import os
import pathlib
import sys

sys.path.insert(0, str(pathlib.Path(__file__).parents[2]))

from torch.utils.data import DataLoader

from reloader.lightning import OrderedPredictionWriter
from tests.lightning.models import Steps, eleven, trainer
from tests.support import Noisy

package, strategy, world = sys.argv[1], sys.argv[2], int(sys.argv[3])
pl = importlib.import_module(package)


class Module(Steps, pl.LightningModule):
    pass


if __name__ == "__main__":
    weights = []
    for checkpoint in (None, "saved/step=3.ckpt"):
        saving = pl.callbacks.ModelCheckpoint("saved", "{step}", save_top_k=-1, every_n_train_steps=3)
        running = trainer(package, world, strategy=strategy, max_epochs=3, callbacks=saving, enable_checkpointing=True)
        running.fit(model := Module(), eleven("train", batch=2), eleven("validate"), ckpt_path=checkpoint)
        assert all(abs(value - 5) < 1e-6 for value in running.callback_metrics.values()), running.callback_metrics
        assert len(running.callback_metrics) == 3
        weights.append(model.weight.detach())
    assert weights[0].any() and (weights[0] - weights[1]).abs().max() <= (0 if world < 3 else 1e-14)

    writers = [OrderedPredictionWriter(), OrderedPredictionWriter("rows")]
    loaders = [eleven("predict"), DataLoader(Noisy(11), 2)]
    running = trainer(package, world, strategy=strategy, callbacks=list(writers))
    running.predict(Module(), loaders, return_predictions=False)
    for writer in writers:
        results = writer.gather_all_predictions()
        writer.cleanup()
        assert [result["index"].tolist() for result in results] == [list(range(11))] * 2
    assert running.global_rank or not os.path.exists("rows/0/job.json")
    print("all right")
