"""What a sampler or dataset remembers: its generators, marks of the rest, and private copies to try things on."""

import contextlib
import copy
import itertools
import math
import multiprocessing.sharedctypes
import pathlib
import random
import types
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from reloader._loaders.objects import (
    ARRAYS,
    ATOMS,
    CONTAINERS,
    SHORT,
    assign,
    attributes,
    blank,
    first_items,
    held,
    is_a,
    is_plain_container,
    walk,
)

RandomGenerator = torch.Generator | random.Random | np.random.RandomState | np.random.Generator

_GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)
GLOBAL_GENERATORS = (torch.default_generator, random.seed.__self__, np.random.mtrand._rand)  # type: ignore[attr-defined]
# Their objects stand for threads, processes and files, which are nobody's own.
_SYSTEM_MODULES = frozenset({"_io", "concurrent", "logging", "multiprocessing", "queue", "tempfile", "threading"})
# A sampler may hold a whole trainer, so only this many objects are looked into.
_MOST_OBJECTS = 1000
_MARKED_ITEMS = 8
_SMALL_ARRAY = 1024
_UNCHANGING = (
    tuple,
    frozenset,
    type,
    types.ModuleType,
    types.FunctionType,
    types.BuiltinFunctionType,
    pathlib.PurePath,
)


def owned(roots: Iterable[object], skip: Collection[object] = ()) -> list[Any]:
    """`roots` and the objects inside them, apart from `skip` and the samples in long containers."""
    visits = itertools.count()

    def inside(obj: object) -> list[object]:
        if next(visits) > _MOST_OBJECTS or is_opaque(obj):
            return []
        return held(obj)

    return list(walk(roots, inside, [*skip, *GLOBAL_GENERATORS]))


def is_opaque(obj: object) -> bool:
    return is_a(obj, (*ARRAYS, *_GENERATORS)) or type(obj).__module__.partition(".")[0] in _SYSTEM_MODULES


def own_generators(roots: Iterable[object], skip: Collection[object] = ()) -> list[RandomGenerator]:
    """The random generators inside `roots` whose state can be read."""
    return list(filter(is_generator, owned(roots, skip)))


def is_generator(obj: object) -> bool:
    return is_a(obj, _GENERATORS) and not is_a(obj, random.SystemRandom)


def generator_state(generator: RandomGenerator) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.bit_generator.state


def set_generator_state(generator: RandomGenerator, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


def seed_generator(generator: RandomGenerator, seed: int) -> None:
    """Seed any kind of generator from 32 bits."""
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(seed)


@contextlib.contextmanager
def preserved(generators: list[RandomGenerator]) -> Iterator[None]:
    """Put `generators` back on exit."""
    states = list(map(generator_state, generators))
    try:
        yield
    finally:
        for generator, state in zip(generators, states):
            set_generator_state(generator, state)


def held_iterators(root: object, skip: Collection[object] = ()) -> list[Any]:
    """The iterators of Python's own inside `root`. Their position can be neither read nor copied."""
    found = owned([root], skip)
    return [obj for obj in found if type(obj).__module__ in ("builtins", "itertools") and isinstance(obj, Iterator)]


def holds_running_generator(root: object, skip: Collection[object] = ()) -> bool:
    """Whether `root` holds an iterator that may run on from pass to pass, as one over a list rarely does."""
    return any(
        type(obj) is types.GeneratorType or type(obj).__module__ == "itertools" for obj in held_iterators(root, skip)
    )


def marks(root: object, skip: Collection[object] = ()) -> list[object]:
    """Plain values that change, as a rule, if `root` or anything in it does. Their number does not grow with data."""
    found: list[object] = []
    for obj in owned([root], skip):
        found.append(type(obj).__name__)
        if is_a(obj, ARRAYS):
            found.append(_array_mark(obj))
        elif is_a(obj, multiprocessing.sharedctypes.Synchronized):  # how users change a setting in running workers
            found.append(repr(obj))
        elif not is_opaque(obj):
            found += [(name, value) for name, value in attributes(obj).items() if _is_plain(value)]
            if is_a(obj, CONTAINERS):
                found.append(_container_mark(obj))
    return found


def _container_mark(container: Any) -> object:
    return len(container), [_item_mark(item) for item in first_items(container, _MARKED_ITEMS)]


def _item_mark(item: Any) -> object:
    if _is_plain(item):
        return item
    if is_a(item, ARRAYS):
        return _array_mark(item)
    return list(filter(_is_plain, [*first_items(item, _MARKED_ITEMS), *attributes(item).values()]))


def _is_plain(value: object) -> bool:
    return (type(value) in ATOMS or isinstance(value, (np.number, np.str_))) and value == value  # not NaN


def _array_mark(array: Any) -> object:
    try:
        corner = array
        if array.ndim:
            first_of_each_row = [slice(1)] * (array.ndim - 1)
            corner = array[(slice(_MARKED_ITEMS), *first_of_each_row)]
        return tuple(array.shape), repr(corner.tolist())
    except (RuntimeError, NotImplementedError):  # sparse, nested or without data
        return None


def private_copy[Instance](root: Instance, share: Collection[object] = (), share_data: bool = False) -> Instance:
    """A copy of `root` that may be iterated or changed. It shares `share`, models and the items of long containers.

    With `share_data` it shares long containers and large arrays whole, so that its cost does not grow with them.
    """
    originals = [obj for obj in owned([root], share) if not is_a(obj, torch.nn.Module)]
    if share_data:
        originals = [obj for obj in originals if not _is_data(obj)]
    copies: dict[int, Any] = {}
    for obj in originals:  # innermost first, so that a container finds its items' copies
        with contextlib.suppress(Exception):  # what cannot be copied is shared
            copies[id(obj)] = _empty_or_flat_copy(obj)
    for obj in originals:
        new = copies.get(id(obj), obj)
        if new is not obj:
            _fill(new, obj, copies)
    return copies.get(id(root), root)


def have_common_parts(some: Iterable[object], others: Iterable[object]) -> bool:
    """Whether anything that can change lies both in `some` and in `others`."""
    own = {id(obj) for obj in owned(some) if not is_a(obj, _UNCHANGING)}
    return any(id(obj) in own for obj in owned(others))


def copy_if_possible[Instance](value: Instance, copies: dict[int, Any] | None = None) -> Instance:
    """A deep copy of a sample or a batch, or else the thing itself. `copies` are those of some parts, by `id`."""
    try:
        return copy.deepcopy(value, copies)
    except Exception:
        return value


def _is_data(obj: Any) -> bool:
    if is_a(obj, ARRAYS):
        return type(obj) not in ARRAYS or getattr(obj, "is_nested", False) or math.prod(obj.shape) > _SMALL_ARRAY
    return is_a(obj, CONTAINERS) and len(first_items(obj, SHORT + 1)) > SHORT


def _empty_or_flat_copy(obj: Any) -> Any:
    if is_a(obj, torch.Generator):
        return torch.Generator(obj.device).set_state(obj.get_state())
    if is_a(obj, torch.Tensor):
        return obj.detach().clone()
    if is_a(obj, (np.ndarray, *_GENERATORS)):
        return copy.deepcopy(obj)
    if is_a(obj, CONTAINERS):
        return copy.copy(obj)
    if is_opaque(obj) or hasattr(type(obj), "__del__") or not (attributes(obj) or _may_gain_attributes(obj)):
        return obj
    return blank(obj)


def _may_gain_attributes(obj: object) -> bool:
    """False for a sentinel, which has no methods but perhaps `__repr__`, and counts by its identity."""
    methods = {name for name, value in vars(type(obj)).items() if isinstance(value, types.FunctionType)}
    return hasattr(obj, "__dict__") and bool(methods - {"__repr__", "__bool__"})


def _fill(new: Any, old: Any, copies: dict[int, Any]) -> None:
    def copied(value: Any) -> Any:
        if type(value) is tuple and any(id(item) in copies for item in first_items(value)):
            return tuple(map(copied, value))
        if type(value) is types.MethodType and id(value.__self__) in copies:
            return types.MethodType(value.__func__, copies[id(value.__self__)])
        return copies.get(id(value), value)

    if is_opaque(old):
        return
    assign(new, {name: copied(value) for name, value in attributes(old).items()})
    if is_plain_container(old) and isinstance(old, (list, dict)):
        keys = old.keys() if isinstance(old, dict) else itertools.count()
        for key, item in zip(keys, first_items(old)):
            new[key] = copied(item)
