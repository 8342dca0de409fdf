"""Which attributes a plain copy would get wrong, so that the constructor must run again."""

import dataclasses
import re
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader

from reloader._errors import ReloaderTypeError
from reloader._loaders.capture import can_be_recorded
from reloader._loaders.iterators import TORCHS_ITERATOR, is_torch_iterator
from reloader._loaders.memory import private_copy
from reloader._loaders.mentions import constants_in_constructor, names_in, names_in_constructor, parameter_names
from reloader._loaders.objects import ATOMS, attributes, is_a, length
from reloader._loaders.observing import RECORD, Construction, construction_of
from reloader._loaders.parts import STOCK_ATTRIBUTES, LoaderParts
from reloader._loaders.references import Redirector
from reloader._random import RandomState
from reloader._signatures import get_signature

USE_THE_BLOCK = "Create it inside `with reloader.replace_dataloader_init_method():`, so that it can be built again."
# As in "0 of 5", "steps=5" or "0/5", but not in a path, a version or "cuda:5".
_NUMBER_IN_TEXT = re.compile(r"(?:^|[\s(\[=]|(?<![\w/])\d+/)(\d{1,12})(?![\w/-]|\.\w)", re.ASCII)
# A longer dict is data.
_MOST_ENTRIES = 32


@dataclasses.dataclass(frozen=True)
class Rerun:
    """A constructor call to repeat, and the attributes to keep from it."""

    construction: Construction
    stale: frozenset[str]


@dataclasses.dataclass(frozen=True)
class Staleness:
    """Judges the objects that one rebuild copies."""

    parts: LoaderParts
    redirect: Redirector
    # Whether the keys change.
    reordered: bool
    # Whether the sampler itself is replaced.
    new_sampler: bool
    # Whether to be rid of what passes have stored.
    afresh: bool

    def rerun_for(self, obj: object) -> Rerun | None:
        """How to build `obj` again, or None if a copy will do. Raises if it must be built again and cannot be."""
        own = self._own_attributes(obj)
        recorded = construction_of(obj)
        unsafe = self._unsafe_to_share(obj, own, recorded)
        measured = {}
        if self.reordered and not (recorded and recorded.was_watched):
            measured = self._old_lengths(obj, own)
        reasons = unsafe | measured
        if recorded is not None:
            stale = {*reasons, *self._derived(obj, recorded)}
            if not stale:
                return None
            return Rerun(recorded, frozenset(stale))
        if not can_be_recorded(type(obj)) and (reasons or (self.afresh and self._is_batch_sampler(obj))):
            inferred = _inferred_construction(obj, self.parts.dataset)
            if inferred is not None:
                return Rerun(inferred, frozenset(own.keys() - inferred.kwargs.keys()))
        if reasons:
            raise _refusal(obj, next(iter(reasons.values())), use_the_block=can_be_recorded(type(obj)))
        return None

    def _is_batch_sampler(self, obj: object) -> bool:
        return any(obj is each for each in self.parts.batch_samplers)

    def _own_attributes(self, obj: object) -> dict[str, Any]:
        """Those that torch has not set, and that the rebuild does not replace anyway."""
        own = {}
        for name, value in attributes(obj).items():
            is_torchs = obj is self.parts.loader and (name in STOCK_ATTRIBUTES or name == TORCHS_ITERATOR)
            is_replaced = id(value) in self.redirect.replacements or is_torch_iterator(value)
            if not (is_torchs or is_replaced or name == RECORD):
                own[name] = value
        return own

    def _derived(self, obj: object, recorded: Construction) -> set[str]:
        now = attributes(obj)
        if self.afresh:
            return {*recorded.derived, *recorded.empty, RECORD}
        if not self.reordered:
            return set()
        # What the user has set since then stays.
        return {name for name, held in recorded.derived.items() if name in now and held.is_still(now[name])}

    def _unsafe_to_share(self, obj: object, own: dict[str, Any], recorded: Construction | None) -> dict[str, str]:
        reasons = {}
        closed = names_in(type(obj), "__del__")
        for name, value in own.items():
            if name in closed and type(value) not in (type(None), bool, int, float):
                reasons[name] = f"its `__del__` would close `{name}` under a copy"
                if recorded and any(value is given for given in recorded.arguments):
                    raise _refusal(obj, reasons[name], use_the_block=False)
            elif is_a(value, Iterator) and self.redirect.leads_to_old(value):
                reasons[name] = f"`{name}` is an iterator over the old order"
        return reasons

    def _old_lengths(self, obj: object, own: dict[str, Any]) -> dict[str, str]:
        """Where nobody has watched the constructor, a number that equals an old length is taken to be one."""
        cls = type(obj)
        names_a_sampler = any("sampler" in name for name in names_in_constructor(cls))
        may_measure = names_a_sampler or bool(names_in_constructor(cls) & {"len", "__len__"})
        if obj is self.parts.loader and not may_measure:
            return {}
        computed = {name: value for name, value in own.items() if name.lstrip("_") not in parameter_names(cls)}
        if not may_measure:
            computed = {name: value for name, value in computed.items() if type(value) is int}
        constants = constants_in_constructor(cls)
        numbers = {name: _numbers_in(value, constants) for name, value in computed.items()}
        if not any(numbers.values()):
            return {}
        lengths = self._lengths(obj, with_sampler=self.new_sampler and names_a_sampler)
        reason = "`{}` holds its old length, so its constructor seems to compute it from the old order"
        return {name: reason.format(name) for name, found in numbers.items() if found & lengths}

    def _lengths(self, obj: object, with_sampler: bool) -> set[int | None]:
        """Those that the change makes stale."""
        parts = self.parts
        lengths = {length(parts.epoch_source)}
        if obj is not parts.loader:
            lengths.add(length(obj))
        lengths.discard(length(parts.dataset))
        if with_sampler:
            lengths.add(length(parts.sampler))
        return lengths - {0, 1, parts.loader.batch_size}  # too common to mean anything


def _numbers_in(value: Any, constants: frozenset[object]) -> set[float]:
    """The numbers that an attribute shows, apart from those that stand in the constructor's code."""
    items = [value]
    if type(value) is dict and len(value) <= _MOST_ENTRIES:
        items = [item for key, item in value.items() if key in constants and type(key) is str]
    numbers: set[float] = set()
    for item in items:
        if type(item) in (int, float):
            numbers.add(item)
        elif type(item) is str and item not in constants:
            numbers.update(map(int, _NUMBER_IN_TEXT.findall(item)))
    return numbers - constants


def _refusal(obj: object, reason: str, use_the_block: bool) -> ReloaderTypeError:
    name = type(obj).__name__
    fix = f"Create a new {name} yourself, around a rebuilt loader or the new sampler."
    if use_the_block:
        fix = USE_THE_BLOCK
    return ReloaderTypeError(f"Cannot rebuild {name}: {reason}. {fix}")


def _inferred_construction(obj: object, dataset: object) -> Construction | None:
    """The call that made an object of a class that no block can record, if its attributes tell it and a test agrees."""
    kwargs = _arguments_from_attributes(obj)
    if kwargs is None or not _builds_an_equal(obj, kwargs, dataset):
        return None
    return Construction((), kwargs)


def _arguments_from_attributes(obj: object) -> dict[str, Any] | None:
    own = attributes(obj)
    parameters = list(get_signature(type(obj).__init__).parameters.values())[1:]
    if any(parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY) for parameter in parameters):
        return None
    named = {parameter.name for parameter in parameters}
    by_name = {name.lstrip("_"): value for name, value in own.items()}
    # Arguments that are kept under other names are mostly stored in their own order.
    renamed = (value for name, value in own.items() if name.lstrip("_") not in named)
    kwargs = {}
    for parameter in parameters:
        if parameter.name in by_name:
            kwargs[parameter.name] = by_name[parameter.name]
        elif parameter.default is parameter.empty:
            kwargs[parameter.name] = next(renamed, None)
    return kwargs


def _builds_an_equal(obj: object, kwargs: dict[str, Any], dataset: object) -> bool:
    """Whether copies of `kwargs` give an object with the same numbers and strings as `obj`."""
    try:
        with RandomState():
            copies = {
                name: private_copy(value, [dataset]) for name, value in kwargs.items() if not is_a(value, DataLoader)
            }
            twin = attributes(type(obj)(**(kwargs | copies)))
    except Exception:
        return False
    return all(name in twin and twin[name] == value for name, value in attributes(obj).items() if type(value) in ATOMS)
