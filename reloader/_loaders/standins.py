"""A sampler and a dataset for trials, which load nothing and leave the user's own alone."""

import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import Sampler

from reloader._loaders.keys import Key
from reloader._loaders.objects import attributes, has_method, length

# Stand-in batches hold multiples of this, so that their order shows after scaling or noise.
_MARK = 1000.0
_MOST_ITEMS = 256


class Inert:
    """Shows one of the user's objects, but lets nothing change it. `calls` notes the attempts."""

    def __init__(self, original: Any, calls: list[str], most_items: int | None = None) -> None:
        vars(self).update(_original=original, _calls=calls, _most_items=most_items)

    def __len__(self) -> int:
        size = len(self._original)
        if self._most_items is None:
            return size
        return min(size, self._most_items)

    def __iter__(self) -> Iterator[Any]:
        if has_method(self._original, "__getitem__"):
            return (self._original[index] for index in range(min(len(self), _MOST_ITEMS)))
        return iter(range(min(length(self._original) or 0, _MOST_ITEMS)))

    def __getitem__(self, key: Any) -> Any:
        return self._original[key]

    def __setitem__(self, key: object, value: object) -> None:
        self._calls.append("__setitem__")

    def __setattr__(self, name: str, value: object) -> None:
        self._calls.append(name)

    def __getattr__(self, name: str) -> Any:
        if "_original" not in vars(self):
            raise AttributeError(name)
        return _look_up(self._original, name, self._calls)


def _look_up(original: object, name: str, calls: list[str]) -> Any:
    """An attribute of the user's object. Its methods do nothing here, since they might change it."""
    if name.startswith("__"):
        raise AttributeError(name)
    value = getattr(original, name)
    if callable(value) and getattr(value, "__self__", None) is original:
        return lambda *args, **kwargs: calls.append(name)
    if type(value) in (list, np.ndarray):
        return Inert(value, calls, _MOST_ITEMS)
    if has_method(value, "__iter__") and attributes(value):
        return Inert(value, calls)
    return value


class StandInSampler(Sampler[Key]):
    """Yields `keys`, and notes how they were taken."""

    def __init__(self, keys: list[Key], original: object) -> None:
        self._keys = keys
        self._original = original
        self._thread = threading.get_ident()
        self.drawn = 0
        self.calls: list[str] = []
        self.read_in_a_thread = False

    def __iter__(self) -> Iterator[Key]:
        for key in self._keys:
            self.drawn += 1
            self.read_in_a_thread |= threading.get_ident() != self._thread
            yield key

    def __len__(self) -> int:
        return len(self._keys)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return _look_up(self._original, name, self.calls)


class StandInData:
    """A short dataset and its `collate_fn`. Other threads get real data, since an error there could block us."""

    def __init__(self, dataset: Any, collate: Callable[[Any], Any], most_samples: int) -> None:
        self._dataset = dataset
        self._collate = collate
        self._thread = threading.get_ident()
        self._size = min(length(dataset) or 1, most_samples)
        self.made: list[Any] = []
        self.read: list[Key] = []
        self.used_real_data = False

    def _is_elsewhere(self) -> bool:
        elsewhere = threading.get_ident() != self._thread
        self.used_real_data |= elsewhere
        return elsewhere

    def __getitem__(self, key: Key) -> Any:
        if self._is_elsewhere():
            return self._dataset[key]
        if type(key) is int and key >= self._size:
            raise IndexError(key)  # ends `for sample in dataset`
        self.read.append(key)
        return 0

    def __setitem__(self, key: Key, value: object) -> None:
        """A loader may shuffle its dataset in place."""
        self.read.clear()

    def __call__(self, samples: Any) -> Any:
        if self._is_elsewhere():
            batch = self._collate(samples)
        else:
            batch = torch.full((1,), _MARK * len(self.made), device="cpu")
        self.made.append(batch)
        return batch

    def __len__(self) -> int:
        return self._size

    def __getattr__(self, name: str) -> Any:
        return _look_up(self._dataset, name, [])
