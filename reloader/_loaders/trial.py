"""Seeing that a rebuilt loader really follows its sampler, by a pass over stand-ins."""

import dataclasses
import enum
import itertools
import types
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from reloader._errors import ReloaderError
from reloader._loaders.iterators import is_torch_iterator
from reloader._loaders.keys import Key, indices_of
from reloader._loaders.memory import holds_running_generator, private_copy
from reloader._loaders.objects import assign, attributes, has_method, length
from reloader._loaders.observing import RECORD, construction_of
from reloader._loaders.parts import STOCK_ATTRIBUTES, Kind, LoaderParts
from reloader._loaders.rebuild import Change, NoEffect, Rebuilt, rebuild
from reloader._loaders.staleness import USE_THE_BLOCK
from reloader._loaders.standins import Inert, StandInData, StandInSampler
from reloader._random import RandomState, seed_globals

SHORT_TRIAL = 8
_SAMPLER_BATCHES = 3
# A loader that yields this many more batches than it was given is not read to its end.
_SURPLUS = 24
_IN_PROCESS = {"num_workers": 0, "persistent_workers": False, "prefetch_factor": None, "timeout": 0}
_IGNORES_SAMPLER = "it yields its batches without reading the sampler"


class _Data(enum.Enum):
    """What a trial runs on. Each is tried only if the loader's own code raises on the one before."""

    STAND_INS = enum.auto()
    REAL_SAMPLES = enum.auto()
    REAL_KEYS_AND_WORKERS = enum.auto()


@dataclasses.dataclass(frozen=True)
class Habits:
    """How a loader's own code reads its sampler, as a trial has seen it."""

    # The most keys that it has drawn beyond the batch that it hands out. None if that shows no bound.
    reads_ahead: int | None = None
    reads_in_a_thread: bool = False
    # Whether a second pass comes from what the first has stored.
    caches: bool = False
    # Whether it does something to its sampler, such as shuffle it, before it reads it.
    changes_its_sampler: bool = False
    # Whether it works on stand-ins alone, so that a long trial loads nothing.
    takes_stand_ins: bool = False
    # Whether the dataset was indexed, and only by the thread that iterates the loader.
    is_read_by_caller: bool = False


@dataclasses.dataclass(frozen=True)
class Verdict:
    # The change that was asked for, amended if that makes it take effect.
    change: Change
    habits: Habits = Habits()


class _Fault(Exception):
    """Why a change does not take effect."""


def try_out(parts: LoaderParts, change: Change, batches: int = SHORT_TRIAL) -> Verdict:
    """See that `change` takes effect, in a pass of `batches` batches. Raises `NoEffect` if it does not."""
    if parts.kind is Kind.STOCK and (change.sampler is None or parts.has_stock_batching):
        return Verdict(change)
    if change.sampler is None and change.source is None and not change.track:
        return Verdict(change)
    try:
        return Verdict(change, _observe(parts, change, batches))
    except _Fault as error:
        fault = error
    afresh = dataclasses.replace(change, afresh=True)
    captured = any(map(construction_of, (parts.loader, *parts.batch_samplers)))
    if captured or not parts.has_stock_batching:
        try:
            return Verdict(afresh, _observe(parts, afresh, batches))
        except _Fault:
            pass
    hint = ""
    if not (captured or parts.wrappers):
        hint = f" If it keeps a length or results from before: {USE_THE_BLOCK}"
    raise NoEffect(
        f"Cannot rebuild {parts.name}: {fault}. To shard it as a stream of batches, use "
        f"reloader.distribute(loader, mode, presharded=False).{hint}"
    ) from fault.__cause__


def try_longer(parts: LoaderParts, verdict: Verdict, batches: int) -> Verdict:
    """Repeat a trial that has passed over more batches, to see what only starts later."""
    if batches <= SHORT_TRIAL or not verdict.habits.takes_stand_ins:
        return verdict
    return try_out(parts, verdict.change, batches)


def _observe(parts: LoaderParts, change: Change, batches: int) -> Habits:
    with RandomState(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for data in _Data:
            seed_globals(0)
            try:
                return _Trial(parts, change, data, batches).run()
            except (_Fault, ReloaderError):
                raise
            except Exception as error:
                failure = error
            batches = SHORT_TRIAL  # real samples take long to load
    raise _Fault(f"a trial pass failed ({failure!r})") from failure


@dataclasses.dataclass
class _Pass:
    loader: Any
    batches: list[Any]
    # For each batch, how many keys had been drawn beyond its own.
    ahead: list[int]


class _Trial:
    def __init__(self, parts: LoaderParts, change: Change, data: _Data, batches: int) -> None:
        self._parts = parts
        self._change = change
        self._data = data
        self._count = batches
        self._stand_in = StandInData(parts.dataset, parts.loader.collate_fn, most_samples=4 * batches)
        self._settings: dict[str, Any] = {"pin_memory": False, "generator": None, "persistent_workers": False}
        if data is not _Data.REAL_KEYS_AND_WORKERS:
            self._settings |= _IN_PROCESS
        if data is _Data.STAND_INS:
            self._settings |= {"dataset": self._stand_in, "collate_fn": self._stand_in}
        elif data is _Data.REAL_SAMPLES and not has_method(parts.dataset, "__getitems__"):
            self._settings["dataset"] = Inert(parts.dataset, [], most_items=4 * batches)

    def run(self) -> Habits:
        change = self._change
        if change.sampler is not None:
            self._require_that_it_follows_the_sampler()
            if not change.track:
                return Habits()
        return self._require_one_batch_a_key()

    def _keys(self, count: int, real: Any) -> list[Key]:
        """`count` indices, or as a last resort the first keys of a private copy of the `real` sampler."""
        dataset = self._parts.dataset
        if self._data is _Data.REAL_KEYS_AND_WORKERS and not holds_running_generator(real, [dataset]):
            trial = private_copy(real, [dataset])
            if not (trial is real and isinstance(real, Iterator)):
                return list(itertools.islice(itertools.cycle(trial), count))
        return [index % len(self._stand_in) for index in range(count)]

    def _read(self, sampler: StandInSampler, change: Change, most: int) -> _Pass:
        settings = self._settings
        if self._parts.batched and change.sampler is None and self._data is not _Data.REAL_KEYS_AND_WORKERS:
            settings = settings | {"sampler": Inert(self._parts.loader.sampler, sampler.calls)}
        rebuilt = rebuild(self._parts, dataclasses.replace(change, settings=settings, track=False))
        _detach(rebuilt, share=[sampler, self._parts.dataset, *settings.values()])
        seen = _Pass(rebuilt.outermost, batches=[], ahead=[])
        batches = iter(seen.loader)
        try:
            for batch in itertools.islice(_rest_of(batches), most + _SURPLUS):
                seen.batches.append(batch)
                seen.ahead.append(sampler.drawn - len(seen.batches))
        finally:
            close_iterator(batches, seen.loader)
        if not sampler.drawn:
            raise _Fault(_IGNORES_SAMPLER)
        return seen

    def _require_that_it_follows_the_sampler(self) -> None:
        parts = self._parts
        count = _SAMPLER_BATCHES * _guessed_batch_size(parts)
        old_length = length(parts.sampler)
        if old_length in range(count // 2, count + count // 2):
            count *= 2  # a stale length must show
        sampler = StandInSampler(self._keys(count, self._change.sampler), self._change.sampler)
        seen = self._read(sampler, dataclasses.replace(self._change, sampler=sampler), count)
        stated = length(seen.loader)
        is_the_old_one = stated == length(parts.outermost) == length(parts.epoch_source)
        is_resized = length(self._change.sampler) != old_length
        if stated is None or not (is_the_old_one and is_resized):
            return
        if stated != len(seen.batches):
            raise _Fault(f"its length stays {stated} whatever the sampler")
        last_batch = count // _SAMPLER_BATCHES  # which it may drop
        if sampler.drawn < count - last_batch:
            raise _Fault(f"it stops after {stated} batches whatever the sampler")

    def _stand_in_keys(self) -> list[Key]:
        parts = self._parts
        count = self._count
        if self._data is _Data.REAL_KEYS_AND_WORKERS:
            keys = self._keys(count, parts.epoch_source)
            if parts.batched:
                return [indices_of(key, batched=True) for key in keys]
            return keys
        indices = self._keys(2 * count, real=None)
        indices = indices[::-2] + indices[::2]  # neither rising nor falling, so that sorting shows
        if parts.batched or parts.batch_samplers:
            return [indices[number::count] for number in range(count)]
        return indices[::2]

    def _require_one_batch_a_key(self) -> Habits:
        parts = self._parts
        keys = self._stand_in_keys()
        if len(keys) == SHORT_TRIAL == length(parts.epoch_source):
            keys.append(keys[0])  # a stale length must show
        asked = _all_indices(keys)
        sampler = StandInSampler(keys, parts.epoch_source)
        self._stand_in.made.clear()
        self._stand_in.read.clear()
        seen = self._read(sampler, dataclasses.replace(self._change, sampler=None, source=sampler), len(keys))
        if len(seen.batches) != len(keys):
            raise _Fault(
                f"it turns {len(keys)} batches from its sampler into {len(seen.batches)}, so their indices are unknown"
            )
        self._require_a_true_length(length(seen.loader), len(keys))
        if self._was_reordered(seen.batches, asked):
            raise _Fault("it reorders what its sampler yields, so its indices are unknown")
        takes_stand_ins = self._data is _Data.STAND_INS and not self._stand_in.used_real_data
        return Habits(
            reads_ahead=self._bound_on_reading_ahead(seen, sampler),
            reads_in_a_thread=sampler.read_in_a_thread,
            caches=self._change.source is not None and not parts.is_endless and _caches(seen.loader, sampler),
            changes_its_sampler=bool(set(sampler.calls) - {"set_epoch"}),
            takes_stand_ins=takes_stand_ins,
            is_read_by_caller=takes_stand_ins and bool(self._stand_in.read) and not parts.loader.num_workers,
        )

    def _bound_on_reading_ahead(self, seen: _Pass, sampler: StandInSampler) -> int | None:
        if sampler.read_in_a_thread or self._data is _Data.REAL_KEYS_AND_WORKERS:
            return None
        most = max(seen.ahead, default=0)
        if most >= len(sampler) - 2:  # it may have stopped only because the keys ran out
            return None
        return most

    def _require_a_true_length(self, rebuilt_length: int | None, keys: int) -> None:
        parts = self._parts
        stated = length(parts.outermost)
        expected = length(parts.epoch_source)
        if stated is None or expected is None or stated in (length(parts.dataset), length(parts.loader.sampler)):
            return
        if stated != expected:
            raise _Fault(f"its length is {stated} but its sampler's is {expected}, so its indices are unknown")
        if rebuilt_length == stated != keys:
            raise _Fault(f"its length stays {stated} whatever the sampler")

    def _was_reordered(self, batches: list[Any], asked: list[Any]) -> bool:
        made = [id(batch) for batch in self._stand_in.made]
        got = [id(batch) for batch in batches]
        if set(got) <= set(made):
            return got != made[: len(got)]
        read = _all_indices(self._stand_in.read)
        if read and read != asked and sorted(read) == sorted(asked):
            return True
        marks = [batch.item() for batch in batches if isinstance(batch, torch.Tensor) and batch.numel() == 1]
        are_marks = made and len(set(marks)) == len(batches) and max(map(abs, marks), default=0) > 1
        return bool(are_marks) and marks not in (sorted(marks), sorted(marks, reverse=True))


def _guessed_batch_size(parts: LoaderParts) -> int:
    if not parts.batch_samplers:
        return 1
    size = getattr(parts.batch_samplers[-1], "batch_size", None)
    if isinstance(size, int):
        return size
    return 2


def _all_indices(keys: list[Key]) -> list[Any]:
    return [index for key in keys for index in indices_of(key, batched=False)]


def _detach(rebuilt: Rebuilt, share: list[object]) -> None:
    """Give a trial's loader copies of the helpers that it shares with the user's, such as running statistics."""
    for layer in rebuilt.layers:
        own = {name: value for name, value in attributes(layer).items() if name not in STOCK_ATTRIBUTES | {RECORD}}
        own = {name: value for name, value in own.items() if not is_torch_iterator(value)}
        assign(layer, vars(private_copy(types.SimpleNamespace(**own), [*share, *rebuilt.layers], share_data=True)))


def _caches(loader: Any, sampler: StandInSampler) -> bool:
    before = sampler.drawn
    batches = iter(loader)
    # A loader's thread reads the real dataset. Left unfinished, it would go on reading beside the first real epoch.
    for _ in itertools.islice(_rest_of(batches), len(sampler) + 1 if sampler.read_in_a_thread else 1):
        pass
    close_iterator(batches, loader)
    return sampler.drawn == before


def _rest_of(iterator: Iterator[Any]) -> Iterator[Any]:
    """`iterator`'s items, without the second call of `__iter__` that would start some wrappers again."""
    end = object()
    while (item := next(iterator, end)) is not end:
        yield item


def close_iterator(iterator: Any, loader: object) -> None:
    """Stop what `iter(loader)` has started. A loader that is its own iterator may mean something else by `close`."""
    if iterator is not loader and has_method(iterator, "close"):
        iterator.close()
