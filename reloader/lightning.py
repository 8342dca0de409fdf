"""For Lightning's Trainer, from `pytorch_lightning` or `lightning.pytorch`.

A `DistributedLoader` needs nothing from here: the callback that supports it is added through an entry point.
"""

import importlib
import importlib.util
from typing import Any

from reloader._lightning import Writer

__all__ = ["OrderedPredictionWriter"]

# A Trainer gives batch indices only to writers of its own package.
_PACKAGES = ["pytorch_lightning", *(["lightning.pytorch"] if importlib.util.find_spec("lightning") else [])]
_BASES: Any = [importlib.import_module(f"{package}.callbacks").BasePredictionWriter for package in _PACKAGES]


class OrderedPredictionWriter(Writer, *_BASES):  # type: ignore[misc]
    """A `BasePredictionWriter` that collects each sample's output once, by ascending dataset index.

    >>> import pytorch_lightning as pl
    >>> class Double(pl.LightningModule):
    ...     def forward(self, batch):
    ...         return 2 * batch
    >>> writer = OrderedPredictionWriter()
    >>> trainer = pl.Trainer(callbacks=[writer], logger=False, enable_progress_bar=False)
    >>> trainer.predict(Double(), DataLoader(range(3), batch_size=2), return_predictions=False)
    >>> writer.gather_all_predictions().outputs
    tensor([0, 2, 4])

    With `output_dir`, which all ranks must see, rows go to disk as they come and the result is lazy. Without it, no
    shared file system is needed. If the Trainer's own sharding loses or repeats a sample, it raises.
    """
