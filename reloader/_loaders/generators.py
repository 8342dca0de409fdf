"""The random generators that a dataset, its transforms or a `collate_fn` own."""

import contextlib
import functools
import inspect
import itertools
import re
import types
from collections.abc import Callable, Collection
from typing import Any

import torch

from reloader._caching import cached
from reloader._loaders.memory import (
    GLOBAL_GENERATORS,
    RandomGenerator,
    generator_state,
    is_generator,
    is_opaque,
    seed_generator,
    set_generator_state,
)
from reloader._loaders.objects import ATOMS, SHORT, attributes, closure_of, first_items, has_method, walk
from reloader._random import RandomState, derive_seed

# A collator may hold a whole trainer, so only this many objects are looked into.
_MOST_OBJECTS = 10_000
_NAME_OF_A_GENERATOR = re.compile("rng|generator|random_state", re.IGNORECASE)
_NAME_OF_AN_ORDER = re.compile("shuffler|sampler|splitter|shard", re.IGNORECASE)


def _parts(obj: Any) -> dict[str, Any]:
    """What `obj` holds, by name. Transforms also hide in partials, bound methods and closures."""
    if isinstance(obj, functools.partial):
        return {"func": obj.func, "args": obj.args, "keywords": obj.keywords}
    if isinstance(obj, types.MethodType):
        return {"self": obj.__self__}
    if isinstance(obj, types.FunctionType):
        return {"defaults": obj.__defaults__, **closure_of(obj)}
    if is_opaque(obj):
        return {}
    items = first_items(obj, SHORT + 1)
    if len(items) > SHORT:  # samples, unless they are datasets or transforms
        are_parts = isinstance(items[0], torch.utils.data.Dataset) or callable(items[0])
        items = first_items(obj, _MOST_OBJECTS) if are_parts else []
    return _generators_of_class(type(obj)) | attributes(obj) | {str(place): item for place, item in enumerate(items)}


@cached
def _generators_of_class(cls: type) -> dict[str, Any]:
    members = (member for base in reversed(cls.__mro__) for member in vars(base).items())
    return {name: value for name, value in members if is_generator(value)}


def _is_transform(obj: object) -> bool:
    """Whether `obj` is called with a sample, as far as that shows, and has no say in a stream's order."""
    if not callable(obj) or has_method(obj, "__iter__") or _NAME_OF_AN_ORDER.search(type(obj).__name__):
        return False
    return not (inspect.isroutine(obj) or inspect.isgeneratorfunction(type(obj).__call__))


class Search:
    """The generators inside `roots`, each under the path to it. Inside `streams`, only those of transforms."""

    def __init__(self, roots: list[object], streams: list[object], skip: Collection[object] = ()) -> None:
        self.generators: dict[str, RandomGenerator] = {}
        # Whether some object seems to make its generator only when it is first used.
        self.expects_more = False
        self._paths = {id(root): str(number) for number, root in enumerate([*roots, *streams])}
        self._taken = set(map(id, [*skip, *GLOBAL_GENERATORS]))
        self._visits = itertools.count()
        for _ in walk(roots, functools.partial(self._inside, any_owner=True), [*skip, *streams]):
            pass
        for _ in walk(streams, functools.partial(self._inside, any_owner=False), skip):
            pass

    def _inside(self, obj: object, any_owner: bool) -> list[object]:
        if next(self._visits) >= _MOST_OBJECTS:
            return []
        parts = _parts(obj)
        counts = any_owner or _is_transform(obj)
        found = []
        for name, part in parts.items():
            if part is None and counts and _NAME_OF_A_GENERATOR.search(name):
                self.expects_more |= parts.get("seed", 0) is not None
            if type(part) in ATOMS:
                continue
            path = self._paths.setdefault(id(part), f"{self._paths[id(obj)]}.{name}")
            if not is_generator(part):
                found.append(part)
            elif counts and id(part) not in self._taken:
                self._taken.add(id(part))
                self.generators[path] = part
        return found


class OwnGenerators:
    """Seeds them for each batch. Those that were first found in the same state get the same seed."""

    def __init__(self, roots: list[object], streams: list[object] | None = None, skip: Collection[object] = ()) -> None:
        self._roots = roots
        self._streams = streams or []
        self._skip = list(skip)
        # For each generator's path, that of the first one in the same state.
        self._groups: dict[str, str] = {}
        self.start_over()
        self._search()

    def start_over(self) -> None:
        """Search again at the next batches. In a worker, its `worker_init_fn` or the first batch may make new ones."""
        self._found: dict[str, RandomGenerator] = {}
        self._searches_left = 2
        self._expects_more = False
        self._has_tried = False
        self._seed = 0
        self._saved: dict[int, tuple[RandomGenerator, Any]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_found": {}, "_saved": {}, "_searches_left": 2, "_skip": []}

    def __bool__(self) -> bool:
        return bool(self._found or self._expects_more)

    def _search(self) -> None:
        search = Search(self._roots, self._streams, self._skip)
        self._found = search.generators
        self._expects_more = search.expects_more
        first_by_state: dict[str, str] = {}
        for path, generator in self._found.items():
            if path not in self._groups:
                self._groups[path] = first_by_state.setdefault(_state_as_text(generator), path)

    def seed(self, seed: int) -> None:
        if self._searches_left:
            self._searches_left -= 1
            self._search()
        self._seed = seed
        for path, generator in self._found.items():
            if id(generator) not in self._saved:
                self._saved[id(generator)] = generator, generator_state(generator)
            seed_generator(generator, derive_seed(seed, self._groups[path]) >> 32)

    def bring_out(self, use_once: Callable[[], object]) -> None:
        """After `seed`, have the generators that are made only at their first use made now, and seeded too."""
        if self._expects_more and not self._has_tried:
            self._has_tried = True
            with RandomState(), contextlib.suppress(Exception):  # the batch itself will show an error
                use_once()
            self._search()
            self.seed(self._seed)

    def states(self) -> list[tuple[RandomGenerator, Any]]:
        return [(generator, generator_state(generator)) for generator in self._found.values()]

    def restore(self) -> None:
        """Put them back as they were before they were seeded, at the end of a pass."""
        for generator, state in self._saved.values():
            set_generator_state(generator, state)
        self._saved = {}
        self._searches_left = max(self._searches_left, 1)


def _state_as_text(generator: RandomGenerator) -> str:
    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return [plain(part) for part in value.values()]
        if hasattr(value, "tolist"):
            return value.tolist()
        return value

    return repr(plain(generator_state(generator)))
