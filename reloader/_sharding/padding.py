"""Making a batch larger by repeats, and finding its real rows again."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from reloader._devices import is_pinned
from reloader._errors import ReloaderTypeError
from reloader._loaders import Key, copy_if_possible
from reloader._outputs import tree
from reloader._sharding.source import BatchInfo

_ARRAYS = (torch.Tensor, np.ndarray)
_PLAIN = (type(None), int, float, str, bytes, np.generic)


def repeated(items: Sequence[Any], size: int) -> list[Any]:
    """`items`, and then the first ones again, up to `size` in all."""
    if not len(items):
        return []
    return [items[place % len(items)] for place in range(max(size, len(items)))]


def with_repeats(samples: list[Any], size: int) -> list[Any]:
    """The repeats are copies, since a `collate_fn` may change its samples."""
    return [*samples, *map(copy_if_possible, repeated(samples, size)[len(samples) :])]


def padded_key(key: Key, samples: int, size: int) -> Key:
    if not 0 < samples < size:
        return key
    if isinstance(key, _ARRAYS):
        return key[repeated(range(samples), size)]
    if isinstance(key, (list, tuple, range)) and len(key) == samples:
        return repeated(key, size)
    raise ReloaderTypeError(
        f"pad='samples' cannot repeat the indices in a {type(key).__name__}. Have the sampler yield lists."
    )


def padded_batch(info: BatchInfo, batch: Any, size: int) -> tuple[BatchInfo, Any]:
    """For a batch that is collated already."""
    indices = info.indices
    if not 0 < len(indices) < size:
        return info, batch
    rows = repeated(range(len(indices)), size)
    return info._replace(key=repeated(indices, size), batched=True), _with_rows(batch, len(indices), rows)


def without_repeats(info: BatchInfo, value: Any) -> Any:
    """A batch or an output with only the rows that are real."""
    rows = info.rows
    if not 0 < info.samples < rows:
        return value
    return _with_rows(value, rows, list(range(info.samples)))


def _with_rows(value: Any, size: int, rows: list[int]) -> Any:
    if _is_scalar(value):
        return value
    if isinstance(value, _ARRAYS) and len(value) == size:
        if len(rows) < size:  # the real rows come first, and a slice copies nothing
            return value[: len(rows)]
        padded: Any = value[rows]
        return padded.pin_memory() if is_pinned(value) else padded
    if _lists_samples(value, size):
        return type(value)(value[row] for row in rows)
    if tree.container_node(type(value)) is None:
        what = f"shape {tuple(value.shape)}" if isinstance(value, _ARRAYS) else f"a {type(value).__name__}"
        raise ReloaderTypeError(
            f"With pad='samples', the rows of a batch of {size} samples must be told apart, but it holds {what}. Use "
            "containers of tensors with the samples in their first dimension, or pad=True."
        )
    return tree.map_parts(value, lambda part: _with_rows(part, size, rows))


def _lists_samples(value: Any, size: int) -> bool:
    if type(value) not in (list, tuple) or len(value) != size:
        return False
    return all(map(_is_scalar, value)) or not all(_has_all_samples(item, size) for item in value)


def _has_all_samples(field: object, size: int) -> bool:
    if isinstance(field, Mapping):
        return all(_has_all_samples(part, size) for part in field.values())
    return isinstance(field, (*_ARRAYS, list, tuple)) and not _is_scalar(field) and len(field) == size


def _is_scalar(value: object) -> bool:
    return isinstance(value, _PLAIN) or (isinstance(value, _ARRAYS) and not value.ndim)
