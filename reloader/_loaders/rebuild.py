"""The one rebuild: copy a loader with changed parts, and run a constructor again where a copy would be stale."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

from torch.utils.data import BatchSampler, DataLoader

from reloader._caching import cached
from reloader._errors import ReloaderTypeError
from reloader._loaders.capture import after_each_init
from reloader._loaders.dropping import drop_flags, droppers, holds_batches, turn_drop_last_off
from reloader._loaders.iterators import Reopened, reopen_iterators, stored_iterators
from reloader._loaders.keys import Key
from reloader._loaders.memory import private_copy
from reloader._loaders.objects import assign, attributes, blank
from reloader._loaders.observing import RECORD, Construction, Held, construction_of
from reloader._loaders.parts import STOCK_ATTRIBUTES, Kind, LoaderParts, describe, is_dataloader, yields_batches
from reloader._loaders.references import Redirector
from reloader._loaders.staleness import Rerun, Staleness
from reloader._loaders.tracking import Cycle, IndexBatchSamplerWrapper, set_pass, tracker
from reloader._random import RandomState
from reloader._signatures import get_signature


class NoEffect(ReloaderTypeError):
    """The loader's batches do not follow from its sampler. It can still be read as a stream."""


@dataclasses.dataclass(frozen=True)
class Change:
    """What a rebuild changes."""

    # Replaces the sampler inside the batch samplers.
    sampler: Iterable[Key] | None = None
    # Replaces all that yields an epoch's keys.
    source: Iterable[Key] | None = None
    # Turns `drop_last` off.
    keep_all: bool = False
    # Records each batch's indices.
    track: bool = False
    # Attributes of torch's to overwrite.
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    # Runs the constructors again, to be rid of what iterating has stored.
    afresh: bool = False


@dataclasses.dataclass(frozen=True)
class Rebuilt:
    # The wrappers, outermost first, and last the loader.
    layers: list[Any]
    ran_a_constructor: bool

    @property
    def outermost(self) -> Any:
        return self.layers[0]

    @property
    def loader(self) -> DataLoader[Any]:
        return self.layers[-1]


def rebuild(parts: LoaderParts, change: Change) -> Rebuilt:
    """A copy of a loader and its wrappers with `change` made. The originals are only read."""
    rebuilt = _Rebuild(parts, change).run()
    source = attributes(rebuilt.loader)[parts.source_attribute]
    if isinstance(source, IndexBatchSamplerWrapper):
        is_plain = parts.kind is Kind.STOCK and parts.batch_samplers and parts.has_stock_batching
        if not is_plain:
            _tell_tracker_of_passes(source, rebuilt.loader)
    return rebuilt


def _tell_tracker_of_passes(tracked: IndexBatchSamplerWrapper, loader: DataLoader[Any]) -> None:
    parts = describe(loader)
    if parts is None:
        return
    cycle = None
    if parts.is_endless:
        cycle = Cycle(len(parts.loader), parts.drawn_ahead)
    set_pass(tracked, cycle, parts.coverage())


class _Rebuild:
    def __init__(self, parts: LoaderParts, change: Change, in_place: bool = False) -> None:
        """With `in_place` the loader itself is changed, which is only for one that we are constructing."""
        self._parts = parts
        self._change = change
        self._in_place = in_place
        holders, swaps = _replacement(parts, change)
        self._dropping: list[Any] = []
        if change.keep_all:
            self._dropping = droppers(parts)
        self._reordered = bool(swaps or self._dropping)
        if self._dropping:
            holders = [*parts.batch_samplers, *self._dropping]
        # Innermost first. Batch samplers in which nothing changes are shared, so that the user can still steer them.
        layers = [parts.loader, *reversed(parts.wrappers)]
        inner = [obj for obj in reversed(holders) if obj is not parts.loader and id(obj) not in swaps]
        self._copied = list({id(obj): obj for obj in (*inner, *layers)}.values())
        # By the old object's id. The copies are filled in by `run`.
        self._new: dict[int, Any] = {**dict.fromkeys(map(id, self._copied)), **swaps}
        self._redirect = Redirector(self._new, [parts.dataset, parts.source, parts.sampler, parts.loader.sampler])

    def run(self) -> Rebuilt:
        parts = self._parts
        # All are judged first, since a copy that is dropped half made would run its `__del__`.
        reruns = [self._rerun_for(obj) for obj in self._copied]
        for obj in self._copied:
            if self._stays(obj):
                self._new[id(obj)] = obj
            else:
                self._new[id(obj)] = blank(obj)
        if "dataset" in self._change.settings and type(parts.dataset) is not range:
            self._new[id(parts.dataset)] = self._change.settings["dataset"]
        for obj, rerun in zip(self._copied, reruns):
            new = self._new[id(obj)]
            if rerun is not None:
                self._construct(obj, rerun)
            elif new is obj:
                assign(new, self._edits(obj))
            else:
                edits = self._edits(obj)
                assign(new, self._copied_attributes(obj) | edits)
        layers = [self._new[id(obj)] for obj in (*parts.wrappers, parts.loader)]
        return Rebuilt(layers, ran_a_constructor=any(reruns))

    def _stays(self, obj: object) -> bool:
        return self._in_place and obj is self._parts.loader

    def _rerun_for(self, obj: object) -> Rerun | None:
        if type(obj) in (DataLoader, BatchSampler) or self._stays(obj):
            return None
        change = self._change
        made_with_drop_last = obj is not self._parts.loader and self._drops(obj) and holds_batches(obj)
        staleness = Staleness(
            self._parts,
            self._redirect,
            reordered=self._reordered,
            new_sampler=change.sampler is not None,
            afresh=change.afresh or made_with_drop_last,
        )
        return staleness.rerun_for(obj)

    def _drops(self, obj: object) -> bool:
        return any(obj is each for each in self._dropping)

    def _edits(self, obj: object) -> dict[str, Any]:
        edits: dict[str, Any] = {}
        if self._drops(obj):
            edits = dict.fromkeys(drop_flags(obj), False)
        if obj is self._parts.loader:
            edits |= self._loader_edits()
        return edits

    def _loader_edits(self) -> dict[str, Any]:
        parts = self._parts
        change = self._change
        name = parts.source_attribute
        source = self._new.get(id(parts.source), parts.source)
        old_attribute = getattr(parts.loader, name)
        was_tracked = old_attribute is not parts.source
        if change.track or (was_tracked and change.source is None):
            source = tracker(source, parts.batched)
        if was_tracked:
            self._new[id(old_attribute)] = source
        edits = {"dataset": parts.dataset, name: source}
        if parts.batched:
            edits["sampler"] = parts.loader.sampler
            if change.sampler is not None:
                edits["sampler"] = change.sampler
        return edits | {name: value for name, value in change.settings.items() if name in STOCK_ATTRIBUTES}

    def _copied_attributes(self, old: object) -> dict[str, Any]:
        own = attributes(old)
        if self._reordered:
            for name in _cached_properties(type(old)):
                own.pop(name, None)
        copied = {name: self._redirect(value) for name, value in own.items()}
        for name in stored_iterators(old, self._parts.dataset):
            if self._parts.kind is Kind.STOCK and name in STOCK_ATTRIBUTES:
                copied[name] = None  # torch makes it anew
            else:
                copied[name] = Reopened(self._redirect(self._parts.loader))
        if own.get(RECORD) is not None:
            copied[RECORD] = self._redirected(own[RECORD])
        return copied

    def _redirected(self, call: Construction) -> Construction:
        redirect = self._redirect
        derived = {name: Held(redirect(held.value), held.size) for name, held in call.derived.items()}
        args, kwargs, changed = redirect((call.args, call.kwargs, call.changed))
        return dataclasses.replace(call, args=args, kwargs=kwargs, derived=derived, changed=changed)

    def _construct(self, old: object, rerun: Rerun) -> None:
        """Run `old`'s constructor on its copy, keep the stale attributes from that, and copy all others."""
        parts = self._parts
        new = self._new[id(old)]
        edits = self._edits(old)
        try:
            self._call_constructor(old, new, rerun.construction)
        except Exception as error:
            raise ReloaderTypeError(
                f"Cannot rebuild {type(old).__name__}: it depends on its sampler through "
                f"{sorted(rerun.stale - {RECORD})}, and its constructor failed when run again ({error!r}). "
                "Create it with the new sampler yourself."
            ) from error
        built = attributes(new)
        fresh = set(rerun.stale) - edits.keys()
        if old is parts.loader:
            fresh |= {"sampler", "batch_sampler"}
        copied = self._copied_attributes(old) | edits
        assign(new, {name: value for name, value in copied.items() if name not in fresh})
        if construction_of(old) is not None:
            assign(new, {RECORD: self._record_after_rerun(old, built, fresh)})
        if old is parts.loader:
            source = built[parts.source_attribute]
            if self._change.track and not isinstance(source, IndexBatchSamplerWrapper):
                assign(new, {parts.source_attribute: tracker(source, parts.batched)})
            reopen_iterators([new], built.get("dataset"), keep_workers=False)

    def _record_after_rerun(self, old: object, built: dict[str, Any], fresh: set[str]) -> Construction:
        """What the constructor made of the new sampler is what a later rebuild must compare with."""
        record = self._redirected(attributes(old)[RECORD])
        record.derived |= {name: Held.of(built[name]) for name in record.derived.keys() & fresh & built.keys()}
        return record

    def _call_constructor(self, old: object, new: object, call: Construction) -> None:
        # A constructor that wrote to an argument would do so again, so it gets a copy to write to.
        copies = {id(value): private_copy(value) for value in call.changed if id(value) not in self._new}
        dataset = self._parts.dataset
        # The constructor gets the real dataset even where a trial replaces that.
        if id(dataset) not in copies and any(value is dataset for value in call.changed):
            copies[id(dataset)] = private_copy(dataset)
        dataset = copies.setdefault(id(dataset), dataset)

        def argument(value: object) -> object:
            if id(value) in copies:
                return copies[id(value)]
            return self._redirect(value)

        args = [argument(value) for value in call.args]
        kwargs = {name: argument(value) for name, value in call.kwargs.items()}
        bound = get_signature(type(old).__init__).bind(new, *args, **kwargs)
        if self._drops(old):
            turn_drop_last_off(bound)
        is_edited = False

        def after_init(obj: object) -> None:
            nonlocal is_edited
            if not is_edited and obj is new and (old is not self._parts.loader or is_dataloader(obj)):
                is_edited = True
                self._edit_half_built(old, obj, dataset)

        with RandomState(), after_each_init(after_init):
            if call.random is not None:
                call.random.restore()
            type(old).__init__(*bound.args, **bound.kwargs)

    def _edit_half_built(self, old: object, new: object, dataset: object) -> None:
        """Make the change in an object whose base constructor has just run, so that its own goes on from that."""
        if old is not self._parts.loader:
            assign(new, self._edits(old))
            return
        # The constructor may have made another dataset, as by a random split. The old loader's stays.
        assign(new, {"dataset": dataset})
        change = dataclasses.replace(self._change, afresh=False, settings={})
        if change.sampler is None and change.source is None:
            change = dataclasses.replace(change, sampler=self._parts.sampler)
        half_built = describe(new, thorough=change.source is None)
        if half_built is not None:
            _Rebuild(half_built, change, in_place=True).run()


def _replacement(parts: LoaderParts, change: Change) -> tuple[list[Any], dict[int, Any]]:
    """The batch samplers that lead to what `change` replaces, and the replacement by the old object's id."""
    new_source = change.source
    if new_source is None and _replaces_all_keys(parts, change.sampler):
        new_source = change.sampler
    if new_source is not None:
        if new_source is parts.epoch_source:
            return [], {}
        return _around_epoch_source(parts), {id(parts.epoch_source): new_source}
    if change.sampler is None or change.sampler is parts.sampler:
        return [], {}
    if parts.sampler is None:
        raise NoEffect(
            f"Cannot give {type(parts.batch_samplers[-1]).__name__} a new sampler: it draws its batches from no single "
            "sampler. To shard it, use reloader.distribute(loader, mode), which deals out whole batches."
        )
    return list(parts.batch_samplers), {id(parts.sampler): change.sampler}


def _replaces_all_keys(parts: LoaderParts, sampler: Iterable[Key] | None) -> bool:
    """With `batch_size=None`, a new sampler goes inside the old batch sampler only if it yields single indices."""
    if sampler is None or sampler is parts.sampler or parts.batched:
        return False
    return not parts.batch_samplers or parts.sampler is None or yields_batches(sampler, parts.dataset)


def _around_epoch_source(parts: LoaderParts) -> list[Any]:
    around = []
    for batch_sampler in parts.batch_samplers or [parts.source]:
        if batch_sampler is parts.epoch_source:
            break
        around.append(batch_sampler)
    return around


@cached
def _cached_properties(cls: type) -> frozenset[str]:
    members = (member for base in cls.__mro__ for member in vars(base).items())
    return frozenset(name for name, member in members if isinstance(member, functools.cached_property))
