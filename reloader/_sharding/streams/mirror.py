"""Passing the user's changes to their stream on to the copy that a resumed epoch is read from."""

import itertools
import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from reloader._errors import ReloaderRuntimeError
from reloader._loaders import assign, attributes, is_generator
from reloader._ranks import wire

_ARRAYS = (torch.Tensor, np.ndarray)
_CONTAINERS = (list, tuple, deque, set)
_PLAIN = (type(None), bool, int, float, str)
_MISSING = object()


class Mirror:
    """It must be made before the copy is read. Whatever changes in the original from then on is the user's doing.

    Long containers and large arrays are shared with the copy, and need no mirror.
    """

    def __init__(self, originals: Iterable[object], copies: Iterable[object], passes: Callable[[], int]) -> None:
        """`passes()` counts the passes over the original. What these change in it is not the user's doing."""
        self._passes = passes
        self._passes_seen = passes()
        # The originals whose attributes the user has set, by their `id` and the attribute's name.
        self._set_by_user: dict[tuple[int, str], Any] = {}
        self._copies: dict[int, Any] = {}
        # Each object or container that was copied, and each array, with what it held at the latest update.
        self._holders: list[tuple[Any, dict[Any, Any]]] = []
        self._arrays: list[tuple[Any, bytes]] = []
        for original, copy in zip(originals, copies):
            self._pair(original, copy)
        self._views = [_live_view(original) for original, _ in self._holders]
        self._values = self._current_values()

    def _pair(self, original: Any, copy: Any) -> None:
        if original is copy or type(original) is not type(copy) or id(original) in self._copies:
            return
        self._copies[id(original)] = copy
        if isinstance(original, _ARRAYS):
            if _can_be_watched(original):
                self._arrays.append((original, _contents(original)))
        elif not is_generator(original):
            parts = _parts(original)
            self._holders.append((original, parts))
            copied_parts = _parts(copy)
            for name, part in parts.items():
                self._pair(part, copied_parts.get(name))

    def _current_values(self) -> list[object]:
        return list(itertools.chain.from_iterable(self._views))

    def update(self) -> None:
        """It runs for every batch, so all values are first compared in one sweep."""
        if self._passes() != self._passes_seen:
            self._passes_seen = self._passes()
            self._take_as_it_is()
        values = self._current_values()
        if len(values) != len(self._values) or not all(map(operator.is_, values, self._values)):
            self._values = values
            self._holders = [(original, self._pass_on(original, before)) for original, before in self._holders]
        for number, (original, before) in enumerate(self._arrays):
            contents = _contents(original)
            if contents != before:
                copy = self._copies[id(original)]
                if _contents(copy) not in (before, contents):
                    raise _conflict("an array")
                self._arrays[number] = original, contents
                with torch.no_grad():
                    copy[...] = original

    def pass_back(self) -> None:
        """The original must show that the stream has reset a flag, or setting that again would be no change."""
        for (key, name), original in self._set_by_user.items():
            value = attributes(self._copies[key]).get(name, _MISSING)
            if type(value) in _PLAIN and value is not attributes(original).get(name):
                assign(original, {name: value})
                self._take_as_it_is()

    def _take_as_it_is(self) -> None:
        self._holders = [(original, _parts(original)) for original, _ in self._holders]
        self._arrays = [(original, _contents(original)) for original, _ in self._arrays]
        self._values = self._current_values()

    def _pass_on(self, original: Any, before: dict[Any, Any]) -> dict[Any, Any]:
        """Returns what `original` holds now."""
        now = _parts(original)
        changed = {name: self._in_copy(part) for name, part in now.items() if part is not before.get(name, _MISSING)}
        removed = before.keys() - now.keys()
        copy = self._copies[id(original)]
        if not (changed or removed):
            return now
        self._require_no_conflict(copy, before, now, changed)
        if isinstance(copy, dict):
            copy.update(changed)
            for name in removed:
                copy.pop(name, None)
        elif type(copy) in _CONTAINERS:
            copy.clear()
            fill = copy.update if isinstance(copy, set) else copy.extend
            fill(map(self._in_copy, now.values()))
        else:
            assign(copy, changed)
            self._set_by_user |= {(id(original), name): original for name in changed}
        return now

    def _require_no_conflict(
        self, copy: Any, before: dict[Any, Any], now: dict[Any, Any], changed: Iterable[Any]
    ) -> None:
        """The original lacks the restored state, so a change such as `+= 1` may start from a stale value."""
        in_copy = _parts(copy)
        if type(copy) in _CONTAINERS:
            changed = before.keys() | in_copy.keys()
        for name in changed:
            value = in_copy.get(name, _MISSING)
            if not any(_are_same(value, self._in_copy(parts.get(name, _MISSING))) for parts in (before, now)):
                raise _conflict(f"a {type(copy).__name__}" if type(copy) in _CONTAINERS else f"`{name}`")

    def _in_copy(self, value: object) -> object:
        return self._copies.get(id(value), value)


def _are_same(one: object, other: object) -> bool:
    return one is other or (type(one) in _PLAIN and type(other) in _PLAIN and one == other)


def _conflict(what: str) -> ReloaderRuntimeError:
    return ReloaderRuntimeError(
        f"You have changed {what} in a stream whose resumed epoch is read from a copy, where the stream's state or its "
        "reading has given that another value. So samples could be repeated or lost. Change it between epochs, or use "
        "a setting that only you change and that is not in the stream's state_dict."
    )


def _parts(obj: Any) -> dict[Any, Any]:
    if isinstance(obj, dict):
        return dict(dict.items(obj))
    if type(obj) in _CONTAINERS:
        return dict(enumerate(obj))
    return attributes(obj)


def _live_view(obj: Any) -> Iterable[object]:
    """What gives the values that `obj` holds whenever it is iterated."""
    if isinstance(obj, dict):
        return dict.values(obj)
    if type(obj) in _CONTAINERS:
        return obj
    if hasattr(type(obj), "__slots__") and attributes(obj).keys() != getattr(obj, "__dict__", {}).keys():
        return _Slots(obj)
    return getattr(obj, "__dict__", {}).values()


class _Slots:
    def __init__(self, obj: object) -> None:
        self._obj = obj

    def __iter__(self) -> Iterator[object]:
        return iter(attributes(self._obj).values())


def _can_be_watched(array: Any) -> bool:
    """Reading an accelerator's memory would wait for it in every step."""
    return isinstance(array, np.ndarray) or (array.is_cpu and array.layout is torch.strided and not array.is_quantized)


def _contents(array: Any) -> bytes:
    if isinstance(array, torch.Tensor):
        array = wire.tensor_bytes(array)
    return array.tobytes()
