"""Whether loaders have a length, on one rank and on all."""

import warnings
import weakref
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from reloader._errors import ReloaderValueError, ReloaderWarning
from reloader._loaders import innermost, length
from reloader._ranks import Channel, Group

_EMPTY = "Check that the dataset has samples, and at least one whole batch of them if drop_last is set."
_warned: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


def has_iterable_dataset(loader: object) -> bool:
    """Whether `loader`, or the loader that it wraps, reads an `IterableDataset`."""
    return isinstance(getattr(_innermost(loader), "dataset", None), IterableDataset)


def get_len(loader: object) -> int | float:
    """The length of `loader`, 0 included, or infinity if it has none.

    >>> get_len(DataLoader(range(5), batch_size=2)), get_len(iter([]))
    (3, inf)
    """
    size = length(loader)
    if size is None:
        return float("inf")
    return size


def has_len(loader: object) -> bool:
    """Whether `loader` has a length. A length of 0 raises `ValueError`."""
    size = _checked_length(loader)
    if size == 0:
        raise ReloaderValueError(f"This {type(loader).__name__} has length 0. {_EMPTY}")
    return size is not None


def has_len_all_ranks(loader: object, *, group: "Group | None" = None, allow_zero_length: bool = False) -> bool:
    """Whether `loader` has a length on every rank. All ranks must call it, and all get the same answer or error.

    It raises if the loader is empty on every rank. If it is empty on some, it raises too, or with `allow_zero_length`
    warns and returns False.

    Args:
        loader: This rank's loader, or any other iterable.
        group: The process group or one-dimensional `DeviceMesh`, by default the whole job.
        allow_zero_length: Whether a loader that is empty on some ranks only is let through.
    """
    channel = Channel.of(group)
    with channel.call("has_len_all_ranks"):
        sizes = channel.share(lambda: _checked_length(loader))
    if None in sizes:
        return False
    empty = [rank for rank, size in enumerate(sizes) if size == 0]
    if len(empty) == len(sizes):
        raise ReloaderValueError(f"This {type(loader).__name__} has length 0 on every rank. {_EMPTY}")
    if empty:
        text = f"This {type(loader).__name__} has length 0 on ranks {empty}, and the lengths are {sizes}."
        if not allow_zero_length:
            raise ReloaderValueError(f"{text} Give each rank a batch, or pass allow_zero_length=True.")
        warnings.warn(text, ReloaderWarning, stacklevel=2)
    return not empty


def _innermost(loader: object) -> Any:
    if type(loader) is DataLoader:
        return loader
    return innermost(loader)


def _checked_length(loader: object) -> int | None:
    size = length(loader)
    inner = _innermost(loader)
    if size and getattr(inner, "num_workers", 0) > 1 and has_iterable_dataset(inner) and id(inner) not in _warned:
        _warned[id(inner)] = inner
        warnings.warn(
            f"{type(inner.dataset).__name__} is an IterableDataset with a length, read by {inner.num_workers} workers. "
            "Each worker batches its own copy, so the loader may yield more batches than its length says.",
            ReloaderWarning,
            stacklevel=3,
        )
    return size
