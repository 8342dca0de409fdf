"""Seeing whether a stream carries something from one pass to the next, as one does that counts its own epochs."""

import contextlib
import copy
import enum
import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from reloader._caching import cached
from reloader._loaders import (
    Search,
    assign,
    attributes,
    generator_state,
    has_method,
    is_generator,
    is_torch_iterator,
    owned,
    set_generator_state,
)
from reloader._sharding.digests import hash_contents
from reloader._sharding.streams.bookmarks import has_own_state

_NAME_OF_A_COUNT = re.compile("epoch|seed|pass", re.IGNORECASE)
_LISTED_ITEMS = 32
_MOST_ITEMS = 200_000
_MOST_ATTRIBUTES = 256
_NUMBERS = (int, np.integer)


class Memory(enum.IntEnum):
    """How much of an earlier pass must be made again, to leave a stream as that did."""

    NONE = 0
    FIRST_BATCH = 1
    WHOLE_PASS = 2


class _Kind(enum.Enum):
    NUMBER = enum.auto()
    GENERATOR = enum.auto()
    ORDER = enum.auto()
    ITERATOR = enum.auto()


class _Seen(NamedTuple):
    kind: _Kind
    value: Any


# By the place of an object among those that are watched, and the name of an attribute or item in it.
Sight = dict[tuple[int, Any], _Seen]


class MemoryWatch:
    """Compares a stream's numbers, generators and lists before a pass, after its first batch and at its end."""

    def __init__(self, root: object) -> None:
        skip = [value for value in attributes(root).values() if is_torch_iterator(value)]
        # What has `set_epoch` is told the epoch. If it has a state too, that answers for all inside it.
        skip += [obj for obj in owned([root], skip) if has_method(obj, "set_epoch") and has_own_state(obj)]
        transforms = Search([getattr(root, "collate_fn", None)], streams=[root], skip=skip)
        self._ignored = set(map(id, transforms.generators.values()))
        self._holders = [obj for obj in owned([root], skip) if not has_method(obj, "set_epoch")]
        self._before = self.sight()
        self.after_first: Sight | None = None

    def _values(self) -> Iterator[tuple[tuple[int, Any], Any]]:
        for place, holder in enumerate(self._holders):
            items = holder
            if type(holder) is not dict:
                items = _numbers_of_class(type(holder)) | attributes(holder)
            for name, value in itertools.islice(items.items(), _MOST_ATTRIBUTES):
                yield (place, name), value

    def sight(self) -> Sight:
        found = ((key, _seen(value)) for key, value in self._values() if id(value) not in self._ignored)
        return {key: seen for key, seen in found if seen is not None}

    def note_first_batch(self) -> None:
        self.after_first = self.sight()

    def memory(self, is_broken_off: bool, earlier_first: Sight | None) -> Memory | None:
        """What the pass has shown so far. None says that it has begun just as the one before, whatever that left."""
        now = self.sight()
        first = self.after_first or now
        found = [_memory_of(key[1], self._before.get(key), first.get(key), seen) for key, seen in now.items()]
        memory = max(found, default=Memory.NONE)
        has_iterator = any(seen.kind is _Kind.ITERATOR for seen in now.values())
        if first == earlier_first and memory is not Memory.WHOLE_PASS and not has_iterator:
            return None
        running = [key for key, seen in now.items() if seen.kind is _Kind.NUMBER and seen != first.get(key)]
        if not memory and is_broken_off and (running or has_iterator):  # the next may go on where it has stopped
            return Memory.WHOLE_PASS
        # A position that only the end of a pass sets back would stay where a shorter pass has left it.
        if memory and any(now[key].value == 0 and now[key] == self._before.get(key) for key in running):
            return Memory.WHOLE_PASS
        return memory

    def rewind(self) -> "Rewind":
        """What undoes the passes from now on."""
        return Rewind(self, {key: (value, _contents(value)) for key, value in self._values()}, self.sight())

    def put_back(self, key: tuple[int, Any], value: Any, contents: Any) -> None:
        holder = self._holders[key[0]]
        if type(holder) is dict:
            holder[key[1]] = value
        else:
            assign(holder, {key[1]: value})
        if is_generator(value):
            set_generator_state(value, contents)
        elif contents is not None:
            value[:] = contents


class Recollection:
    """What the passes over one copy of a stream have shown."""

    def __init__(self) -> None:
        self.memory = Memory.NONE
        self._first: Sight | None = None

    def including(self, watch: MemoryWatch, is_broken_off: bool) -> Memory:
        shown = watch.memory(is_broken_off, self._first)
        if shown is None:
            return Memory.NONE
        return max(shown, self.memory)

    def add(self, watch: MemoryWatch, is_broken_off: bool) -> None:
        self.memory = self.including(watch, is_broken_off)
        self._first = watch.after_first


class Rewind:
    """Undoes what reading has done to a stream's counters, generators and orders, and nothing else."""

    def __init__(self, watch: MemoryWatch, values: dict[tuple[int, Any], tuple[Any, Any]], sight: Sight) -> None:
        self._watch = watch
        self._values = values
        self._before = sight
        self._left: Sight | None = None

    def pause(self) -> None:
        """What changes from now on is the user's doing, and stays."""
        self._left = self._watch.sight()

    def has_moved(self) -> bool:
        return (self._left or self._watch.sight()) != self._before

    def apply(self, passes: int) -> None:
        for key, seen in self._watch.sight().items():
            before = self._before.get(key)
            is_ours = seen != before and (self._left is None or seen == self._left.get(key))
            if is_ours and _can_be_undone(key[1], before, seen, passes):
                with contextlib.suppress(KeyError):  # it did not exist before
                    self._watch.put_back(key, *self._values[key])


def _seen(value: Any) -> _Seen | None:
    if isinstance(value, _NUMBERS) and not isinstance(value, bool):
        return _Seen(_Kind.NUMBER, int(value))
    if type(value) is itertools.count:
        number = re.split("[(,)]", repr(value))[1]  # only its `repr` shows where it stands
        return _Seen(_Kind.NUMBER, int(float(number)))
    if is_generator(value):
        return _Seen(_Kind.GENERATOR, hash_contents(generator_state(value)))
    if _is_an_order(value):
        items = value[:_LISTED_ITEMS]
        if type(value) is not list:
            items = items.tolist()
        names = [repr(item) if type(item) in (int, float, str) else id(item) for item in items]
        return _Seen(_Kind.ORDER, (len(value), names))
    if type(value).__module__ in ("builtins", "itertools") and isinstance(value, Iterator):
        return _Seen(_Kind.ITERATOR, None)
    return None


def _is_an_order(value: object) -> bool:
    if type(value) is torch.Tensor:
        return value.is_cpu and value.layout is torch.strided and value.ndim == 1 and not value.requires_grad
    return type(value) is list or (type(value) is np.ndarray and value.ndim == 1)


def _contents(value: Any) -> Any:
    if is_generator(value):
        return generator_state(value)
    if not _is_an_order(value) or len(value) > _MOST_ITEMS:
        return None
    if isinstance(value, torch.Tensor):
        return value.clone()
    return copy.copy(value)


def _memory_of(name: object, before: _Seen | None, first: _Seen | None, now: _Seen) -> Memory:
    if now == before or now.kind is _Kind.ITERATOR:
        return Memory.NONE
    if now == first:
        return Memory.FIRST_BATCH
    if now.kind is _Kind.GENERATOR:
        return Memory.WHOLE_PASS
    if first == before and _can_be_undone(name, before, now, passes=1):
        return Memory.WHOLE_PASS
    return Memory.NONE  # a position or a buffer changes all the time, and means nothing once the pass is over


def _can_be_undone(name: object, before: _Seen | None, now: _Seen, passes: int) -> bool:
    """Whether this is a count of passes, a generator or a shuffled list, and not something that was set up once."""
    if now.kind is _Kind.NUMBER:
        counts_them = before is not None and before.kind is _Kind.NUMBER and now.value == before.value + passes
        return counts_them or bool(_NAME_OF_A_COUNT.search(str(name)))
    if now.kind is _Kind.ORDER:
        return before is not None and before.kind is _Kind.ORDER and before.value[0] == now.value[0]
    return now.kind is _Kind.GENERATOR


@cached
def _numbers_of_class(cls: type) -> dict[str, Any]:
    """A counter may start as an attribute of the class."""
    members = (member for base in reversed(cls.__mro__) for member in vars(base).items())
    return {name: value for name, value in members if type(value) is int or value is None}
