"""Watching a constructor run: whether it reads its sampler, what it sets afterwards, and which arguments it changes."""

import dataclasses
import functools
import pickle
import threading
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader

from reloader._loaders.iterators import is_torch_iterator
from reloader._loaders.memory import marks
from reloader._loaders.objects import ARRAYS, ATOMS, CONTAINERS, attributes, has_method, is_a, length
from reloader._loaders.parts import STOCK_ATTRIBUTES, is_dataloader
from reloader._loaders.patches import patches
from reloader._random import RandomState

# The attribute in which an object keeps its `Construction`.
RECORD = "_reloader_record"
# These can be read without learning anything about the order.
_HARMLESS = frozenset({"batch_size", "data_source", "dataset", "set_epoch"})
_UNWATCHABLE = (*CONTAINERS, *ARRAYS, range)


@dataclasses.dataclass(frozen=True)
class Held:
    """What an attribute held at some moment."""

    value: Any
    size: int | None

    @classmethod
    def of(cls, value: object) -> "Held":
        if type(value) in CONTAINERS:
            return cls(value, length(value))
        return cls(value, size=None)

    def is_still(self, value: object) -> bool:
        if type(value) in ATOMS:
            return type(value) is type(self.value) and value == self.value
        return value is self.value and Held.of(value).size == self.size


@dataclasses.dataclass
class Construction:
    """One constructor call, and what was seen of it."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # The attributes that it set or filled after it had first read its sampler.
    derived: dict[str, Held] = dataclasses.field(default_factory=dict)
    # The attributes that it left empty, as it would a cache.
    empty: frozenset[str] = frozenset()
    # The arguments that it wrote to.
    changed: list[Any] = dataclasses.field(default_factory=list)
    # The arguments that the object did not keep.
    loose: list[Any] = dataclasses.field(default_factory=list)
    # False if only the arguments are known.
    was_watched: bool = True
    random: RandomState | None = None

    @property
    def arguments(self) -> list[Any]:
        return [*self.args, *self.kwargs.values()]

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            pickle.dumps(self.loose)
        except Exception:  # a generator or a lambda, say, which must not make the loader unpicklable
            return type(None), ()
        fields = self.args, self.kwargs, self.derived, self.empty, self.changed, self.loose, self.was_watched
        return Construction, fields


def construction_of(obj: object) -> Construction | None:
    return attributes(obj).get(RECORD)


class _Running(threading.local):
    def __init__(self) -> None:
        self.observations: list[Observation] = []


_running = _Running()


def is_observed(obj: object) -> bool:
    return any(each.obj is obj for each in _running.observations)


def note_base_init(obj: object) -> None:
    for observation in _running.observations:
        if observation.obj is obj:
            observation.after_base_init()


class Observation:
    """Watches the construction of `obj`, inside a `with` block."""

    def __init__(self, obj: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.obj = obj
        self._call = Construction(args, kwargs, random=RandomState())
        self._watched: dict[int, object] = {}
        # For each watched object that has been read, the attributes as they were just before.
        self._reads: dict[int, dict[str, Held]] = {}
        self._marks = [(value, marks(value)) for value in self._call.arguments if type(value) not in ATOMS]
        self._has_base = False
        for value in self._call.arguments:
            if has_method(value, "__iter__") and not has_method(value, "__getitem__"):
                self._watch(value)

    def __enter__(self) -> None:
        _running.observations.append(self)

    def __exit__(self, *error: object) -> None:
        _running.observations.remove(self)

    def after_base_init(self) -> None:
        """Watch the samplers too that `DataLoader.__init__` has made."""
        if self._has_base or not is_dataloader(self.obj):
            return
        self._has_base = True
        own = attributes(self.obj)
        for name in ("sampler", "batch_sampler"):
            self._watch(own[name])
        dataset = own.get("dataset")
        if type(dataset) not in ATOMS and not any(dataset is value for value, _ in self._marks):
            self._marks.append((dataset, marks(dataset)))

    def _watch(self, sampler: object) -> None:
        if sampler is not None and not is_a(sampler, _UNWATCHABLE) and not isinstance(sampler, Iterator):
            self._watched[id(sampler)] = sampler
            _report_reads(type(sampler))

    def note_read(self, sampler: object) -> None:
        if id(sampler) in self._watched and id(sampler) not in self._reads:
            self._reads[id(sampler)] = {name: Held.of(value) for name, value in attributes(self.obj).items()}

    def result(self) -> Construction:
        own = {name: value for name, value in attributes(self.obj).items() if not is_torch_iterator(value)}
        # No class can write such a name by assignment. It is a framework's note on the constructor.
        own = {name: value for name, value in own.items() if not name.startswith("__")}
        kept = set(map(id, own.values()))
        if is_a(self.obj, DataLoader):
            own = {name: value for name, value in own.items() if name not in STOCK_ATTRIBUTES}
        return dataclasses.replace(
            self._call,
            derived=self._derived(own),
            empty=frozenset(name for name, value in own.items() if value is None or Held.of(value).size == 0),
            changed=[value for value, before in self._marks if marks(value) != before],
            loose=[value for value in self._call.arguments if id(value) not in kept],
        )

    def _derived(self, own: dict[str, Any]) -> dict[str, Held]:
        before = self._before_first_read()
        if before is None:
            return {}
        given = {id(value) for value in self._call.arguments if type(value) not in ATOMS}
        return {
            name: Held.of(value)
            for name, value in own.items()
            if id(value) not in given and not callable(value)
            if name not in before or not before[name].is_still(value)
        }

    def _before_first_read(self) -> dict[str, Held] | None:
        own = attributes(self.obj)
        inner = attributes(own.get("batch_sampler"))
        for sampler in (own.get("sampler"), inner.get("sampler"), own.get("batch_sampler")):
            # Nothing shows whether a list or a range was read, so it counts as read from the start.
            if is_a(sampler, _UNWATCHABLE) and length(sampler) is not None:
                return {}
        reads = [before for key, before in self._reads.items() if self._watched[key] is not own.get("dataset")]
        return next(iter(reads), None)


def _report_reads(cls: type) -> None:
    """Patch `cls` so that the running observations hear of its instances being measured, iterated or looked into."""
    with patches.lock:
        if patches.has(cls, "__getattribute__"):
            return
        try:
            patches.add(cls, "__getattribute__", _reporting_attribute(cls.__getattribute__))
        except TypeError:  # a class that is written in C
            return
        for name in ("__len__", "__iter__"):
            if callable(method := getattr(cls, name, None)):
                patches.add(cls, name, _reporting(method))


def _report(sampler: object) -> None:
    for observation in _running.observations:
        observation.note_read(sampler)


def _reporting(method: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @functools.wraps(method)
    def reporting(self: object) -> Any:
        _report(self)
        return method(self)

    return reporting


def _reporting_attribute(get: Callable[..., Any]) -> Callable[[Any, str], Any]:
    def __getattribute__(self: object, name: str) -> Any:
        if _running.observations and name not in _HARMLESS and not name.startswith("__"):
            _report(self)
        return get(self, name)

    return __getattribute__
