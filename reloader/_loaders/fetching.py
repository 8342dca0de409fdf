"""Loading a batch in this process, without an iterator's per-batch overhead."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset, default_collate
from torch.utils.data.dataloader import _DatasetKind, _SingleProcessDataLoaderIter

from reloader._loaders.keys import Key

Fetch = Callable[[Key], Any]


def create_fetcher(loader: DataLoader[Any]) -> Any:
    """Return torch's own object whose `fetch(key)` loads and collates a batch."""
    return _DatasetKind.create_fetcher(
        loader._dataset_kind, loader.dataset, loader._auto_collation, loader.collate_fn, loader.drop_last
    )


def without_profiling(iterator: Iterator[Any]) -> Callable[[], Any]:
    """Its `__next__`, without the profiler's range that torch opens for each batch if it has no workers."""
    if type(iterator) is _SingleProcessDataLoaderIter:
        return iterator._next_data
    return iterator.__next__


def bulk_fetch(loader: DataLoader[Any]) -> Fetch | None:
    """A fetch in one indexing operation a tensor, if the loader only stacks rows of a `TensorDataset`."""
    dataset = loader.dataset
    if type(dataset) is not TensorDataset or loader.collate_fn is not default_collate or not loader._auto_collation:
        return None
    if not all(type(tensor) is torch.Tensor and tensor.layout is torch.strided for tensor in dataset.tensors):
        return None
    one_by_one = create_fetcher(loader).fetch

    def fetch(key: Key) -> Any:
        if type(key) is not list or len(key) < 2 or type(key[0]) is not int:
            return one_by_one(key)
        rows = np.array(key)
        if rows.dtype != np.int64:
            return one_by_one(key)
        index = torch.from_numpy(rows)
        return [tensor[index].contiguous() for tensor in dataset.tensors]

    return fetch
