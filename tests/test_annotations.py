"""User code whose annotations name something that is imported only under `TYPE_CHECKING`."""

import dataclasses
from typing import TYPE_CHECKING

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, SequentialSampler

from reloader import predict, replace_dataloader_init_method, update_dataloader
from tests.support import batches

if TYPE_CHECKING:
    from collections.abc import Sequence

    from torch import Tensor


class Model(torch.nn.Module):
    def forward(self, values: Tensor, offset: Tensor | None = None, **options: Tensor) -> Tensor:
        return values + offset


class LightningModel(pl.LightningModule):
    def predict_step(self, batch: Tensor, batch_idx: int) -> Tensor:
        return batch + batch_idx


class Loader(DataLoader):
    def __init__(self, data: Sequence[int]) -> None:
        super().__init__(data, 2)
        self.step_count = len(self)


class PrecomputedBatches:
    """No block can record this class, so its arguments are inferred from its signature."""

    def __init__(self, sampler: Sequence[int], batch_size: int) -> None:
        self.sampler = sampler
        self.batch_size = batch_size
        self.batch_count = len(sampler) // batch_size

    def __len__(self):
        return self.batch_count

    def __iter__(self):
        return iter(torch.tensor(list(self.sampler)).reshape(self.batch_count, -1).tolist())


def test_predict_passes_keywords_to_an_annotated_model():
    loader = DataLoader([{"values": value, "offset": 10} for value in range(3)], 2)
    assert predict(Model(), loader).outputs.tolist() == [10, 11, 12]


def test_predict_calls_an_annotated_predict_step():
    assert predict(LightningModel(), DataLoader(range(3), 2)).outputs.tolist() == [0, 1, 3]


def test_annotated_constructor_runs_again():
    with replace_dataloader_init_method():
        loader = Loader(range(10))
    assert update_dataloader(loader, [3, 1, 2]).step_count == 2


def test_annotated_dataclass_is_recorded():
    with replace_dataloader_init_method():

        @dataclasses.dataclass(eq=False)
        class DataclassLoader(DataLoader):
            data: Sequence[int]

            def __post_init__(self):
                super().__init__(self.data, 2)
                self.step_count = len(self)

        loader = DataclassLoader(range(10))
    assert update_dataloader(loader, [3, 1, 2]).step_count == 2


def test_arguments_of_an_annotated_batch_sampler_are_inferred():
    loader = DataLoader(range(10), batch_sampler=PrecomputedBatches(SequentialSampler(range(10)), 2))
    assert batches(update_dataloader(loader, [3, 1, 2, 0])) == [[3, 1], [2, 0]]
