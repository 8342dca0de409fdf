"""Keeping a sharded loader's outputs under their indices, for `predict` and for the frameworks' writers."""

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from reloader._errors import ReloaderTypeError, ReloaderValueError
from reloader._inspect import clear_batch_size
from reloader._loaders import Key, attributes, is_batch, length
from reloader._outputs import Collector, Directory, KeyLog, Part, Predictions, UnfitOutput, another_job, files
from reloader._predict.advice import advice_for
from reloader._predict.selection import PendingRows
from reloader._ranks import Channel, shared
from reloader._sharding import BatchInfo, Placement, Source, batches_differ, summarize, without_repeats


class _RowKeys(NamedTuple):
    """The arguments of `Collector.add` that say whose rows an output has."""

    indices: list[Any] | None
    start: int | list[int]
    size: int | None
    single: bool = False


class Recorder:
    def __init__(
        self,
        channel: Channel,
        source: Source,
        placement: Placement,
        directory: Directory | None,
        pending: PendingRows | None = None,
    ) -> None:
        self._channel = channel
        self._source = source
        self._placement = placement
        self._directory = directory
        self._pending = pending
        self._collector = self._new_collector(directory)
        # Whether the rows that are added are all that the loader has.
        self._is_whole = pending is not None and pending.limit is None and not (directory and directory.parts)
        self._largest_batch = 0
        # Of the shards that have rows in memory.
        self._heads: dict[int, Any] = {}
        self._first_batch: dict[str, Any] | None = None
        # What to do about the first output, should its lists prove ambiguous to the end.
        self._advice = ""
        if pending is not None and source.has_places:
            self._collector.digest = functools.partial(_taken, self._heads)
        elif pending is not None:
            self._collector.digest = lambda: pending.digest

    def _new_collector(self, directory: Directory | None) -> Collector:
        source = self._source
        world, rank = (self._placement.world, self._placement.rank) if source.presharded else (1, 0)
        keys = KeyLog(source.indexed, per_sample=source.units_per_batch is not None, world=world, rank=rank)
        if self._pending is not None:
            keys.origins = self._pending.origins
        return Collector(self._channel, keys, directory)

    def add(
        self,
        info: BatchInfo,
        batch: Any,
        output: Any,
        missing: Sequence[int] = (),
        device_type: str = "cpu",
        as_code: Callable[[Any], str | None] = lambda batch: None,
    ) -> None:
        """`missing` are the places of samples that were None. `as_code(batch)` is how the model was called."""
        collector = self._collector
        before = collector.count
        if info.samples < info.rows:
            output = without_repeats(info, output)
        keys = self._keys_of(info, batch, output, missing)
        if self._source.has_places:
            self._heads.update(info.key.heads)
        if self._pending is not None and self._directory is not None:
            self._note_batch(self._pending, info, batch, keys, missing, device_type)
        try:
            collector.add(output, *keys)
        except UnfitOutput as error:
            kind = ReloaderTypeError if isinstance(error, TypeError) else ReloaderValueError
            raise kind(f"{error}{advice_for(output, batch, keys.size, as_code(batch))}") from None
        if not before and collector.has_ambiguous_lists:
            self._advice = advice_for(output, batch, keys.size, as_code(batch))
        self._largest_batch = max(self._largest_batch, collector.count - before)

    def _keys_of(self, info: BatchInfo, batch: Any, output: Any, missing: Sequence[int]) -> _RowKeys:
        source = self._source
        kept: Sequence[int] = range(info.samples)
        if missing and (output is None or clear_batch_size(output) != info.samples):  # or `collate_fn` has kept them
            kept = sorted(set(kept) - set(missing))
        if source.has_places and source.counted:
            return _RowKeys(None, [info.key.places[row] for row in kept], len(kept))
        if source.has_places:
            return _RowKeys(None, info.key.places[0], None)
        if source.counted and not source.indexed:
            return _RowKeys(None, info.start, len(kept))
        if not source.indexed:
            size = clear_batch_size(batch) if source.batched else None
            return _RowKeys(None, info.start, info.samples if info.samples < info.rows else size)
        indices = info.indices
        if len(kept) < len(indices):
            starts = [info.start + row * (source.units_per_batch is not None) for row in kept]
            return _RowKeys([indices[row] for row in kept], starts, len(kept))
        is_single = not (info.batched or is_batch(info.key))
        if is_single:
            _require_one_sample(info.key, output)
        return _RowKeys(indices, info.start, len(indices), is_single)

    def _note_batch(
        self,
        pending: PendingRows,
        info: BatchInfo,
        batch: Any,
        keys: _RowKeys,
        missing: Sequence[int],
        device_type: str,
    ) -> None:
        """Store what a resume needs to know beside the rows."""
        if missing and keys.size != info.samples:
            places = pending.places_of(info)
            self._collector.notes.setdefault("left out", []).extend(
                places if not keys.size or len(places) == 1 else [places[row] for row in missing]
            )
        if self._first_batch is None and keys.size != 0:
            self._first_batch = {"places": pending.places_of(info), "input": summarize(batch), "device": device_type}
            self._collector.notes["first batch"] = self._first_batch

    def columns_of(self, info: BatchInfo, batch: Any, output: Any, missing: Sequence[int]) -> dict[Any, Any]:
        """One batch's rows as a part would hold them."""
        collector = self._new_collector(None)
        collector.add(output, *self._keys_of(info, batch, output, missing))
        self._collector.require_like(collector)
        return collector.sorted_columns()

    def require_stored_input(self) -> None:
        """For a group that has not written its rows: the one that has must have had the same samples."""
        own = self._first_batch
        if own is None or self._directory is None:
            return
        for path in self._directory.path.glob(files.PARTS):
            theirs = Part(path).notes.get("first batch")
            if theirs and theirs["places"] == own["places"] and batches_differ(theirs["input"], own["input"]):
                raise another_job(self._directory.path, "another group of ranks has written other samples' rows there")

    def compare_ranks(self) -> None:
        self._collector.compare_ranks()

    def save_what_there_is(self) -> None:
        self._collector.save_what_there_is()

    def finish(self, dst: int | None) -> Predictions | None:
        if self._is_whole and not (self._source.counted or self._source.presharded or self._source.has_places):
            self._require_last_batch()
        try:
            return self._collector.finish(dst)
        except UnfitOutput as error:
            raise shared(ReloaderValueError(f"{error}{self._advice}")) from None

    def _require_last_batch(self) -> None:
        """A loader of another library may drop its last batch by a setting that cannot be turned off from here."""
        source = self._source
        counts = self._channel.exchange((self._collector.count, self._largest_batch))
        rows = sum(count for count, _ in counts)
        batch = max(largest for _, largest in counts)
        samples = None if source.dataset is source.loader else length(source.dataset)
        is_short = samples is not None and batch > 0 and rows == samples - samples % batch < samples
        if is_short or (samples is None and source.drop_last):
            self.save_what_there_is()
            of = "" if samples is None else f" of {samples}"
            raise shared(
                ReloaderValueError(
                    f"{type(source.loader).__name__} gives {rows} samples{of}, and seems to drop its last batch, so "
                    "some would have no prediction. Build it with drop_last, or whatever it calls that, turned off."
                )
            )


def _taken(heads: dict[int, Any]) -> str:
    text = json.dumps(heads)
    heads.clear()
    return text


def _require_one_sample(key: Key, output: object) -> None:
    """Refuse a key that has no length, but holds as many items as the output has rows."""
    collections = {name: value for name, value in attributes(key).items() if is_batch(value)}
    rows = clear_batch_size(output) if collections else None
    for name, value in collections.items():
        if rows is not None and rows > 1 and length(value) == rows:
            raise ReloaderValueError(
                f"The sampler's key, a {type(key).__name__}, has {rows} items in `{name}`, and the output has as many "
                "rows, so it could be one sample or several. For a row each, give that class __len__ and __iter__. "
                "For one row, make the key a named tuple."
            )
