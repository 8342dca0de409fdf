"""Which of a loader's samples a prediction job computes, and in what order."""

import dataclasses
import functools
import json
import pathlib
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from reloader._errors import ReloaderTypeError, ReloaderValueError
from reloader._loaders import Key, indices_of, length
from reloader._outputs import Directory, Integers, Part, PartSummary, another_job
from reloader._random import RandomState
from reloader._ranks import ALONE, require_same
from reloader._sharding import ENDS_SHARD, BatchInfo, Order, Placement, Source, hash_contents

# A cost for each sample, or a function of the sample.
SortBy = Callable[[Any], float] | Sequence[float] | torch.Tensor | np.ndarray


@dataclasses.dataclass(frozen=True)
class StoredBatch:
    """The rows of one batch in a part."""

    part: pathlib.Path
    places: list[int]
    # A summary of the batch itself, if it is known and was made of the same samples.
    input: dict[str, Any] | None
    is_batched_alike: bool
    has_the_same_seed: bool

    def columns(self) -> dict[Any, Any]:
        part = Part(self.part)
        return part.columns(np.flatnonzero(np.isin(part.places, self.places)))


class _Checked(NamedTuple):
    """The stored batch that is computed again."""

    part: PartSummary
    places: list[int]


class PendingRows:
    """The units within the first `limit` batches that no earlier run has written, the costliest first.

    With `checks`, one batch that has been written comes before them.
    """

    def __init__(
        self,
        source: Source,
        placement: Placement,
        limit: int | None,
        sort_by: SortBy | None,
        out: Directory | None,
        checks: bool,
    ) -> None:
        # Not the source itself: its persistent workers hold this, and a cycle would keep them running.
        self._dataset = source.dataset
        self._units_per_batch = source.units_per_batch
        self._batched = source.batched
        self._has_places = source.has_places
        self._sort_by = sort_by
        self._out = out
        self._rank = 0
        self._world = 1
        self._channel = placement.channel
        if source.presharded:  # each rank numbers its own units, and they take turns in the common order
            self._rank = placement.rank
            self._world = placement.world
            self._channel = ALONE
        self.limit = None if limit is None else len(range(self._rank, limit, self._world))
        self.any_order = limit is None
        self.digest: str | None = None
        self._positions: Callable[[Integers], Integers] | None = None
        self._parts = [part for part in (out.parts if out else []) if len(self._own(part.all_places))]
        self._done_places = self._places_in_parts()
        self._done = np.zeros(0, bool)
        if len(self._done_places) and not source.has_places:
            self._done = np.zeros(self._done_places[-1] // self._world + 1, bool)
            self._done[self._done_places // self._world] = True
        self._checked: _Checked | None = None
        if checks:
            self._checked = self._choose_batch(source.batch_size)

    def _own(self, places: Integers) -> Integers:
        return places[places % self._world == self._rank]

    def _places_in_parts(self) -> Integers:
        places = np.sort(
            np.concatenate([np.empty(0, np.int64), *(np.unique(self._own(part.all_places)) for part in self._parts)])
        )
        repeated = places[1:][places[1:] == places[:-1]]
        if len(repeated):
            part = next(part for part in self._parts if repeated[0] in part.all_places)
            raise ReloaderValueError(
                f"{self._path_of(part)} repeats rows of another part. Delete it, and run again with resume=True."
            )
        return places

    def _path_of(self, part: PartSummary) -> pathlib.Path:
        assert self._out is not None
        return self._out.path / part.name

    def _choose_batch(self, batch_size: int | None) -> _Checked | None:
        """The earliest that a part has notes on, or else the first rows that make a whole batch."""
        if self._has_places:
            return self._noted_batch(batch_size or 1)
        units = self._units_per_batch or 1
        return self._noted_batch(units) or self._first_whole_batch(units)

    def _noted_batch(self, units: int) -> _Checked | None:
        is_complete = self._out is not None and self._out.complete
        noted = [(part, part.notes["first batch"]["places"]) for part in self._parts if "first batch" in part.notes]
        for part, places in sorted(noted, key=lambda each: min(each[1])):
            may_be_short = is_complete or (self._has_places and places[-1] & ENDS_SHARD)
            if len(places) == units or (len(places) < units and may_be_short):
                return _Checked(part, places)
        return None

    def _first_whole_batch(self, units: int) -> _Checked | None:
        for part in sorted(self._parts, key=lambda part: self._own(part.all_places).min()):
            stored = np.unique(self._own(part.places))
            if len(stored) >= units:
                return _Checked(part, stored[:units].tolist())
        return None

    def is_to_be_checked(self, place: int) -> bool:
        return self._checked is not None and place == self._checked.places[0]

    def stored_batch(self, device_type: str) -> StoredBatch:
        assert self._checked is not None
        part, places = self._checked
        noted = part.notes.get("first batch", {})
        is_noted = noted.get("places") == places
        return StoredBatch(
            self._path_of(part),
            places,
            input=noted["input"] if is_noted else None,
            is_batched_alike=is_noted,
            has_the_same_seed=is_noted and noted["device"] == device_type,
        )

    def place_of(self, info: BatchInfo) -> int:
        """Of a batch's first unit, in the order of all ranks' rows."""
        return info.start if self._has_places else self.origin(info.start) * self._world + self._rank

    def places_of(self, info: BatchInfo) -> list[int]:
        if self._has_places:
            return list(info.key.places)
        units = np.arange(info.start, info.start + (info.samples if self._units_per_batch else 1))
        return (self.origins(units) * self._world + self._rank).tolist()

    def heads(self) -> dict[int, list[float]]:
        return {int(shard): head for part in self._parts for shard, head in json.loads(part.digest or "{}").items()}

    def places_done(self) -> Integers:
        return self._done_places if self._checked is None else np.setdiff1d(self._done_places, self._checked.places)

    def check_digest(self, digest: str | None) -> None:
        if self._out is not None and not self._has_places and {part.digest for part in self._parts} - {digest}:
            raise another_job(self._out.path, "the loader gave other samples, or another order")
        self.digest = digest

    def wants(self, unit: int) -> bool:
        is_missing = unit >= len(self._done) or not self._done[unit]
        return is_missing or self.is_to_be_checked(unit * self._world + self._rank)

    def origin(self, position: int) -> int:
        return position if self._positions is None else int(self._positions(np.array([position]))[0])

    def origins(self, positions: Integers) -> Integers:
        return positions if self._positions is None else self._positions(positions)

    def arrange(self, order: Order) -> Order:
        if self._out is not None:
            self.check_digest(order.digest())
        if self.limit is None and self._sort_by is None and not len(self._done):
            return order
        size = order.count(sys.maxsize if self.limit is None else self.limit * (self._units_per_batch or 1))
        self._check_indices(order, size)
        size, positions = _missing(self._done, size)
        if self._sort_by is not None:
            wanted = positions(np.arange(size))
            wanted = wanted[np.argsort(-self._costs(order.at(wanted), self._sort_by), kind="stable")]
            require_same(self._channel.exchange(hash_contents(wanted)), "sort_by", "Give all ranks the same costs.")
            positions = wanted.__getitem__
        if self._checked is not None:
            first = np.array(self._checked.places) // self._world
            positions = functools.partial(_after_first, first, positions)
            size += len(first)
        self._positions = positions
        return order.arranged(size, positions)

    def _check_indices(self, order: Order, size: int) -> None:
        for part in self._parts:
            if not self._has_same_indices(part, order, size):
                raise another_job(self._path_of(part).parent, "the loader gave other indices")

    def _has_same_indices(self, part: PartSummary, order: Order, size: int) -> bool:
        rows = part.places % self._world == self._rank
        units = np.unique(part.places[rows] // self._world)
        if len(units) and units[-1] >= size:
            return False
        if part.has_labels:
            return True
        keys = order.at(units)
        if self._units_per_batch is None:
            keys = [index for key in keys for index in indices_of(key, self._batched)]
        if "left out" in part.notes:
            return bool(np.isin(part.keys[rows], keys).all())
        return np.array_equal(np.sort(keys), part.keys[rows])

    def _costs(self, keys: list[Key], sort_by: SortBy) -> "np.ndarray[Any, Any]":
        dataset = self._dataset
        ranks = self._channel
        if not callable(sort_by):
            if not all(isinstance(key, (int, np.integer)) for key in keys[:1]):
                raise ReloaderTypeError("This loader's keys are not integers, so sort_by must be a function.")
            return _as_costs(sort_by)[np.array(keys, np.int64)]

        def cost_of(key: Key) -> Any:
            sample = dataset[key]
            return 0 if sample is None else sort_by(sample)

        costs = np.empty(len(keys))
        with RandomState():
            shares = ranks.share(lambda: _as_costs([cost_of(key) for key in keys[ranks.rank :: ranks.size]]))
        for rank, share in enumerate(shares):
            costs[rank :: ranks.size] = share
        return costs


def check_sort_by(sort_by: SortBy, source: Source) -> None:
    if not source.indexed or source.units_per_batch is None:
        raise ReloaderValueError(
            "sort_by makes new batches, so it needs a loader with indices and a batch_size, not a stream or a batch "
            "sampler of its own. Leave it out, or use DataLoader(dataset, batch_size=...)."
        )
    if not callable(sort_by) and len(_as_costs(sort_by)) != length(source.dataset):
        raise ReloaderValueError(
            f"sort_by has {len(sort_by)} costs, but the dataset has {length(source.dataset)} samples. Give one "
            "for each, or a function of the sample."
        )


def _as_costs(values: Any) -> "np.ndarray[Any, Any]":
    if isinstance(values, list) and values and isinstance(values[0], torch.Tensor):
        values = [value.tolist() for value in values]
    if isinstance(values, torch.Tensor):
        costs = values.cpu().double().numpy(force=True)
    else:
        costs = np.asarray(values, dtype=object)
    try:
        if costs.ndim == 1 and not any(isinstance(cost, str) for cost in costs[:1]):
            return costs.astype(np.float64)
    except (TypeError, ValueError):
        pass
    raise ReloaderTypeError(
        "sort_by must give one number a sample: pass a sequence of numbers, or a function like len."
    )


def _after_first(first: Integers, rest: Callable[[Integers], Integers], numbers: Integers) -> Integers:
    """The positions of `first`, followed by those that `rest` gives."""
    positions = np.empty_like(numbers)
    is_first = numbers < len(first)
    positions[is_first] = first[numbers[is_first]]
    positions[~is_first] = rest(numbers[~is_first] - len(first))
    return positions


def _missing(done: "np.ndarray[Any, Any]", size: int) -> tuple[int, Callable[[Integers], Integers]]:
    """How many of `size` units are not `done`, and a function from their numbers to their positions."""
    edges = np.flatnonzero(np.diff(done, prepend=False, append=False))
    starts = edges[::2]
    lengths = edges[1::2] - starts
    skipped = np.concatenate([[0], np.cumsum(lengths)])
    missing_before = starts - skipped[:-1]
    return size - int(skipped[-1]), lambda numbers: numbers + skipped[np.searchsorted(missing_before, numbers, "right")]
