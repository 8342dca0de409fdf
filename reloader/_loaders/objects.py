"""Reading any object's attributes without running its code, and the one walk over what objects hold."""

import contextlib
import functools
import itertools
import types
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from reloader._caching import cached

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, range})
CONTAINERS = (list, tuple, set, dict, deque)
ARRAYS = (torch.Tensor, np.ndarray)
# A longer container is taken for data, unless its first items say otherwise. So no walk grows with a dataset.
SHORT = 256
_MAX_DEPTH = 64
_CODE = (type, types.ModuleType, types.FunctionType, types.MethodType, types.BuiltinFunctionType, functools.partial)


@cached
def _slots(cls: type) -> dict[str, types.MemberDescriptorType]:
    return {
        name: member
        for base in cls.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    }


def attributes(obj: object) -> dict[str, Any]:
    """A new dict of what `obj` holds in its `__dict__` and its slots. Empty for classes, modules and functions."""
    cls = type(obj)
    if cls in ATOMS or issubclass(cls, _CODE):
        return {}
    found = {}
    if cls.__dictoffset__:
        found = object.__getattribute__(obj, "__dict__").copy()
    for name, slot in _slots(cls).items():
        try:
            found[name] = slot.__get__(obj)
        except AttributeError:
            continue
    return found


def closure_of(function: types.FunctionType) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # it has no value yet
            found[name] = cell.cell_contents
    return found


def assign(obj: object, values: dict[str, Any]) -> None:
    """Store `values` on `obj`, past its `__setattr__` and its properties."""
    slots = _slots(type(obj))
    if slots:
        for name in slots.keys() & values.keys():
            slots[name].__set__(obj, values[name])
        values = {name: value for name, value in values.items() if name not in slots}
    if values:
        object.__getattribute__(obj, "__dict__").update(values)


def blank[Instance](obj: Instance) -> Instance:
    """An instance of `obj`'s class with no attributes."""
    maker = types.SimpleNamespace if is_a(obj, types.SimpleNamespace) else object
    return maker.__new__(type(obj))


def is_a(obj: object, classes: type | tuple[type, ...]) -> bool:
    """`isinstance`, but not deceived by a wrapper that claims the class of what it wraps."""
    return issubclass(type(obj), classes)


def has_method(obj: object, name: str) -> bool:
    """Whether `obj`'s class has the method. A `__getattr__` may answer to any name, so `hasattr` cannot tell."""
    return callable(getattr(type(obj), name, None))


def with_subclasses(*roots: type) -> Iterator[type]:
    """`roots`, and every class that derives from one. Each comes after one of its bases, and may come twice."""
    pending = list(roots)
    while pending:
        cls = pending.pop()
        yield cls
        pending += type.__subclasses__(cls)


def is_plain_container(obj: object) -> bool:
    """Whether `obj` is a list, dict or the like that holds nothing but its items."""
    return type(obj) in CONTAINERS or (is_a(obj, CONTAINERS) and not attributes(obj))


def length(obj: Any) -> int | None:
    """`len(obj)`, or None if it has none."""
    try:
        return len(obj)
    except (TypeError, NotImplementedError, ValueError):
        return None


def first_items(container: Any, count: int = SHORT) -> list[Any]:
    """The first items of a list, dict or the like. Nothing for any other object."""
    for base in CONTAINERS:
        if is_a(container, base):
            # The base class's own iterator, since a subclass may load or draw something in its `__iter__`.
            every = dict.values(container) if base is dict else base.__iter__(container)
            return list(itertools.islice(every, count))
    return []


def _is_never_a_part(cls: type) -> bool:
    return False


def held(obj: object, is_part: Callable[[type], bool] = _is_never_a_part) -> list[Any]:
    """The distinct objects in `obj`'s attributes, and in the containers among them.

    A long container counts only if `is_part` accepts the class of one of its first items.
    """
    found = {id(value): value for value in attributes(obj).values() if type(value) not in ATOMS}
    for value in list(found.values()):
        for item in _members(value, is_part):
            found.setdefault(id(item), item)
    return list(found.values())


def _members(container: Any, is_part: Callable[[type], bool]) -> list[Any]:
    members = first_items(container, SHORT + 1)
    if len(members) > SHORT:
        if not any(map(is_part, set(map(type, members)))):
            return []
        members = first_items(container, len(container))
    return [member for member in members if type(member) not in ATOMS]


def walk(
    roots: Iterable[object], inside: Callable[[Any], Iterable[object]], skip: Collection[object] = ()
) -> Iterator[Any]:
    """Each object among `roots` or inside them, once, innermost first. `inside(obj)` says where to go on from `obj`."""
    return _visit(roots, inside, set(map(id, skip)), _MAX_DEPTH)


def _visit(
    objects: Iterable[object], inside: Callable[[Any], Iterable[object]], seen: set[int], depth: int
) -> Iterator[Any]:
    for obj in objects:
        if type(obj) not in ATOMS and id(obj) not in seen:
            seen.add(id(obj))
            if depth > 1:
                yield from _visit(inside(obj), inside, seen, depth - 1)
            yield obj


def with_method(name: str, roots: Iterable[object], skip: Collection[object] = ()) -> list[Any]:
    """The objects that have a method, among `roots` and the datasets and samplers inside them, innermost first."""

    def is_part(cls: type) -> bool:
        return issubclass(cls, (torch.utils.data.Dataset, torch.utils.data.Sampler)) or hasattr(cls, name)

    def inside(obj: object) -> list[object]:
        return [part for part in held(obj, is_part) if _gives_items(type(part))]

    return [obj for obj in walk(roots, inside, skip) if has_method(obj, name)]


@cached
def _gives_items(cls: type) -> bool:
    return hasattr(cls, "__iter__") or hasattr(cls, "__getitem__")
