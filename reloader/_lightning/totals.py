"""Keeping a Trainer's running totals, those of `self.log` and of torchmetrics, equal to one process's."""

import copy
from typing import TYPE_CHECKING, Any

import torch

from reloader._lightning import internals

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

_FIELDS = ("value", "cumulated_batch_size")


class BeforePadding:
    """The totals as they are before a padding batch."""

    def __init__(self, trainer: "Trainer") -> None:
        self._trainer = trainer
        self._logged = {id(total): _fields(total) for total in internals.epoch_totals(trainer)}
        self._metrics = [(metric, copy.deepcopy(metric.metric_state)) for metric in _metrics(trainer)]

    def restore(self) -> None:
        """It may be called more than once."""
        for metric, state in self._metrics:
            vars(metric).update(copy.deepcopy(state))
        for total in internals.epoch_totals(self._trainer):
            if id(total) in self._logged:
                vars(total).update(self._logged[id(total)])
            elif total.meta.reduce_fx in (torch.mean, torch.sum):  # the padding batch was the first to log it
                vars(total).update({name: torch.zeros_like(value) for name, value in _fields(total).items()})


def count_in_floats(trainer: "Trainer") -> None:
    """The Trainer takes the mean of the ranks' sample counts, which an integer would round."""
    for total in internals.epoch_totals(trainer):
        if total.meta.is_mean_reduction and not total.cumulated_batch_size.is_floating_point():
            total.cumulated_batch_size = total.cumulated_batch_size.to(total.value.dtype)


def _fields(total: object) -> dict[str, torch.Tensor]:
    return {name: getattr(total, name) for name in _FIELDS if hasattr(total, name)}


def _metrics(trainer: "Trainer") -> list[Any]:
    """Those of torchmetrics in the module, and in the callbacks' attributes."""
    holders: list[torch.nn.Module] = [trainer.lightning_module]
    for callback in internals.callbacks_of(trainer):
        holders += [value for value in vars(callback).values() if isinstance(value, torch.nn.Module)]
    return [part for holder in holders for part in holder.modules() if hasattr(type(part), "metric_state")]
