"""Redirecting what a loader holds, from old objects to their replacements."""

import contextlib
import copy
import functools
import gc
import types
import weakref
from collections import deque
from collections.abc import Collection, Iterator
from typing import Any

from reloader._loaders.objects import ATOMS, SHORT, attributes, first_items, is_a, is_plain_container, walk

_CALLABLES = (types.MethodType, types.FunctionType, functools.partial, weakref.ref, *weakref.ProxyTypes)
_NEVER_REPLACED = ATOMS - {range}  # a range may be the sampler


class Redirector:
    """Maps a value to what a new loader should hold in its place.

    Short containers are copied. Methods, partials and closures are bound anew if they hold a replaced object itself.
    Everything else is shared, so that a change to the user's own objects shows in the new loader.
    """

    def __init__(self, replacements: dict[int, Any], shared: Collection[object]) -> None:
        self.replacements = replacements
        self._shared = shared
        self._copies: dict[int, Any] = {id(obj): obj for obj in shared}

    def __call__(self, value: Any) -> Any:
        if type(value) in _NEVER_REPLACED:
            return value
        if id(value) in self.replacements:
            return self.replacements[id(value)]
        if id(value) in self._copies:
            return self._copies[id(value)]
        if type(value) in _CALLABLES:
            if self.leads_to_old(value):
                return self._rebound(value)
        elif is_plain_container(value) and len(value) <= SHORT:
            return self._container(value)
        return value

    def leads_to_old(self, value: object) -> bool:
        """Whether a callable or an iterator holds a replaced object."""
        if type(value) is types.FunctionType and not (value.__closure__ or value.__defaults__ or value.__kwdefaults__):
            return False

        def inside(obj: object) -> list[object]:
            if id(obj) in self.replacements or id(obj) in shared:
                return []
            return _bound_to(obj)

        shared = set(map(id, self._shared))
        return any(id(obj) in self.replacements for obj in walk([value], inside))

    def _container(self, old: Any) -> Any:
        if isinstance(old, tuple):
            items = [self(item) for item in old]
            if all(new is item for new, item in zip(items, old)):
                return old
            return tuple.__new__(type(old), items)
        new = self._copies[id(old)] = copy.copy(old)
        if isinstance(new, dict):
            for key, item in list(new.items()):
                new[key] = self(item)
        elif isinstance(new, (list, deque)):
            for index, item in enumerate(list(new)):
                new[index] = self(item)
        return new

    def _rebound(self, old: Any) -> Any:
        cls = type(old)
        if cls is types.FunctionType:
            return self._function(old)
        if cls is functools.partial:
            return functools.partial(self(old.func), *self(old.args), **self(old.keywords))
        target = self(_bound_to(old)[0])
        if cls is types.MethodType:
            return types.MethodType(old.__func__, target)
        if cls is weakref.ref:
            return weakref.ref(target)
        return weakref.proxy(target)

    def _function(self, old: types.FunctionType) -> types.FunctionType:
        before = old.__closure__ or ()
        cells = tuple(types.CellType() if self.leads_to_old(cell) else cell for cell in before)
        new = self._copies[id(old)] = types.FunctionType(old.__code__, old.__globals__, old.__name__, None, cells)
        for cell, earlier in zip(cells, before):
            if cell is not earlier:
                cell.cell_contents = self(earlier.cell_contents)
        new.__defaults__ = self(old.__defaults__)
        new.__kwdefaults__ = self(old.__kwdefaults__)
        new.__qualname__ = old.__qualname__
        vars(new).update(vars(old))
        return new


def _bound_to(value: Any) -> list[Any]:
    """What a callable, a reference or an iterator holds directly."""
    cls = type(value)
    if cls is types.MethodType:
        return [value.__self__]
    if cls is types.FunctionType:
        return [*(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__]
    if cls is types.CellType:
        with contextlib.suppress(ValueError):  # it is empty
            return [value.cell_contents]
    if cls is functools.partial:
        return [value.func, value.args, value.keywords]
    if cls is weakref.ref:
        return [value()]
    if cls in weakref.ProxyTypes:
        with contextlib.suppress(ReferenceError):
            return [value.__repr__.__self__]
    if is_a(value, Iterator):
        return [*gc.get_referents(value), *attributes(value).values()]
    return first_items(value)
