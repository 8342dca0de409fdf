"""Torch iterators that a loader has stored, and their fresh stand-ins."""

import weakref
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _BaseDataLoaderIter

from reloader._loaders.objects import assign, attributes, is_a

# Where torch keeps the iterator of persistent workers.
TORCHS_ITERATOR = "_iterator"
# A finalizer that looks for these must not start any workers.
_FOR_STOPPING = ("_workers", "_shutdown_workers", "_shutdown")


class Reopened(Iterator[Any]):
    """An iterator over `loader` that starts its workers and reads its sampler only when first used."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        # Weak, since workers that only the cycle collector frees take five seconds each to stop.
        self._loader: Any = weakref.ref(loader)
        self._opened: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Reopened, (self._loader(),)

    def _open(self) -> Any:
        if self._opened is None:
            self._opened = self._loader()._get_iterator()
        return self._opened

    def _reset(self, *args: Any, **kwargs: Any) -> None:
        if self._opened is None:
            self._open()
        else:
            self._opened._reset(*args, **kwargs)

    def __next__(self) -> Any:
        return next(self._open())

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in ("_opened", "_loader") or (self._opened is None and name in _FOR_STOPPING):
            raise AttributeError(name)
        return getattr(self._open(), name)


def is_torch_iterator(value: object) -> bool:
    return is_a(value, (Reopened, _BaseDataLoaderIter))


def stored_iterators(obj: object, dataset: object) -> list[str]:
    """The attributes of a loader or wrapper that hold an iterator of torch's over `dataset`."""

    def is_one(name: str, value: Any) -> bool:
        if name == TORCHS_ITERATOR and is_a(obj, DataLoader):
            return value is not None
        return type(value) is Reopened or (is_torch_iterator(value) and value._dataset is dataset)

    return [name for name, value in attributes(obj).items() if is_one(name, value)]


def carries_an_iterator(obj: object) -> bool:
    """Whether a wrapper holds an iterator, and so may go on in its next pass where the last has stopped."""
    return not is_a(obj, DataLoader) and any(is_a(value, Iterator) for value in attributes(obj).values())


def reopen_iterators(layers: list[Any], dataset: object, keep_workers: bool) -> None:
    """Make a rebuilt loader, the last of `layers`, and its wrappers start afresh where they carry an iterator on."""
    for obj in layers:
        for name in stored_iterators(obj, dataset):
            if not (keep_workers and name == TORCHS_ITERATOR and obj is layers[-1]):
                assign(obj, {name: Reopened(layers[-1])})


def forget_workers(loader: DataLoader[Any]) -> None:
    """Have `loader` start new workers for its next pass, though it has persistent ones."""
    assign(loader, {TORCHS_ITERATOR: None})


def has_own_iterator(loader: DataLoader[Any]) -> bool:
    return type(loader)._get_iterator is not DataLoader._get_iterator


def iterate_with(loader: DataLoader[Any], iterator: Iterator[Any]) -> None:
    """Make torch's `__iter__` of `loader` give `iterator`. It must not have persistent workers."""
    assign(loader, {"_get_iterator": lambda: iterator})


def batches_received(iterator: object) -> int | None:
    """How many batches, failed ones too, an iterator of torch's has had from its workers. None for any other."""
    return attributes(iterator).get("_rcvd_idx")
