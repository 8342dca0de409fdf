"""A sampler's items, called keys, and the dataset indices in them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from reloader._loaders.objects import ARRAYS, has_method, length

# What a sampler yields: an index, a batch of them, or any object that the dataset understands.
Key = Any


def is_batch(key: Key) -> bool:
    """Whether `key` names several samples. A tuple or a mapping is one key, as in `dataset[row, column]`."""
    if isinstance(key, (list, slice)):
        return True
    if isinstance(key, ARRAYS):
        return key.ndim > 0
    return not isinstance(key, (int, str, bytes, tuple, Mapping)) and length(key) is not None


def indices_of(key: Key, batched: bool) -> list[Any]:
    """A new list of the dataset indices in `key`, which is a batch if `batched` or if it looks like one."""
    if isinstance(key, (*ARRAYS, np.generic)):
        key = key.tolist()
    if isinstance(key, slice):
        return list(range(key.start or 0, key.stop, key.step or 1))
    if not (batched or is_batch(key)):
        return [key]
    if not (has_method(key, "__iter__") or has_method(key, "__getitem__")):
        return [key] * len(key)
    indices = list(key)
    if indices and isinstance(indices[0], (torch.Tensor, np.generic)):
        return [index.tolist() for index in indices]
    return indices
