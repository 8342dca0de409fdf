"""One epoch's units in the order that a single process would see them."""

import abc
import copy
import functools
import itertools
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from reloader._loaders import Key
from reloader._random import RandomState, may_seed_globals, seed_globals, seeds_globals
from reloader._sharding.digests import Checksum, hash_keys
from reloader._sharding.permutation import Integers

_FIRST_BLOCK = 1024
_LARGEST_BLOCK = 1 << 15
_DIGEST_UNITS = 64


class Order(abc.ABC):
    # The number of units, once it is known.
    size: int | None = None

    def count(self, limit: int) -> int:
        """The lesser of `limit` and the number of units."""
        return limit if self.size is None else min(limit, self.size)

    @abc.abstractmethod
    def take(self, start: int, stop: int, stride: int = 0) -> list[Key]:
        """The units from `start` to `stop`. The next call is expected `stride` further on."""

    @abc.abstractmethod
    def at(self, positions: Integers) -> list[Key]:
        """The units at `positions`."""

    def digest(self) -> str:
        """A short hash of some of the units. Stored states and prediction directories hold it."""
        return self._sampled_digest

    @functools.cached_property
    def _sampled_digest(self) -> str:
        size = self.count(sys.maxsize)
        return hash_keys([size, *self.at(np.arange(0, size, size // _DIGEST_UNITS + 1))])

    def whole_checksum(self) -> int | None:
        """Of all units, where the user has written them out, so that any one of them may differ."""
        return None

    def arranged(self, size: int, positions: Callable[[Integers], Integers]) -> "Order":
        """An order of `size` units, whose unit i is this one's unit `positions(i)`."""
        return _Arranged(self, size, positions)


class Computed(Order):
    """An order that is a function of the position, so that a rank computes only its own share."""

    size: int

    def __init__(self, size: int, look_up: Callable[[Integers], "np.ndarray[Any, Any]"]) -> None:
        self.size = size
        self._look_up = look_up
        self._ready: dict[int, list[Key]] = {}
        self._block = _FIRST_BLOCK

    def take(self, start: int, stop: int, stride: int = 0) -> list[Key]:
        units = self._ready.pop(start, None)
        if units is not None and len(units) == stop - start:
            return units
        width = stop - start
        rows = max(1, min(self._block // width, (self.size - stop) // stride + 1)) if stride else 1
        self._block = min(4 * self._block, _LARGEST_BLOCK)
        starts = start + stride * np.arange(rows, dtype=np.int64)
        values = self._look_up((starts[:, None] + np.arange(width)).ravel())
        self._ready = dict(zip(starts.tolist(), values.reshape(rows, width).tolist()))
        return self._ready.pop(start)

    def at(self, positions: Integers) -> list[Key]:
        return self._look_up(positions).tolist()

    def arranged(self, size: int, positions: Callable[[Integers], Integers]) -> Order:
        return Computed(size, lambda places: self._look_up(positions(places)))


class Listed(Order):
    """An order that the user has written out."""

    def __init__(self, units: Sequence[Any]) -> None:
        self.size = len(units)
        self._units = units

    def take(self, start: int, stop: int, stride: int = 0) -> list[Key]:
        return list(self._units[start:stop])

    def at(self, positions: Integers) -> list[Key]:
        return list(map(self._units.__getitem__, positions.tolist()))

    def whole_checksum(self) -> int | None:
        if isinstance(self._units, range):
            return None
        return Checksum().extended(self.take(0, len(self._units))).value


class _Arranged(Order):
    def __init__(self, order: Order, size: int, positions: Callable[[Integers], Integers]) -> None:
        self.size = size
        self._order = order
        self._positions = Computed(size, positions)

    def take(self, start: int, stop: int, stride: int = 0) -> list[Key]:
        return self._order.at(np.array(self._positions.take(start, stop, stride)))

    def at(self, positions: Integers) -> list[Key]:
        return self._order.at(np.array(self._positions.at(positions), np.int64))

    def whole_checksum(self) -> int | None:
        return self._order.whole_checksum()


class Drawn(Order):
    """An order read from a user's sampler, with the global generators set aside for it.

    Several passes may read it. Each says from where on it still needs units, and the rest are forgotten.
    """

    def __init__(self, sampler: Iterable[Key], seed: int, batches: bool) -> None:
        self._batches = batches
        self.block = _DIGEST_UNITS if batches else _FIRST_BLOCK
        # Whether to draw only as far as asked, and not to the end of the block.
        self.sparing = False
        self.drawn = 0
        # How far it is drawn before the sampler goes on to the next pass, so that all ranks leave it alike.
        self.horizon = 0
        self._units: list[Key] = []
        self._forgotten = Checksum()
        self._latest_checksum = Checksum()
        self._needed_from: dict[object, int] = {}
        with may_seed_globals(True), RandomState():
            seed_globals(seed)
            self._seeded = RandomState()
            self.iterator = iter(sampler)
            self._random = RandomState()

    def count(self, limit: int) -> int:
        if self.drawn < limit and self.size is None:
            # A background thread leaves the global generators alone once the sampler has shown that it does.
            if self.drawn and not seeds_globals() and self._random.equals(self._seeded):
                self._draw_up_to(limit)
                return min(limit, self.drawn)
            with may_seed_globals(True), RandomState():
                self._random.restore()
                try:
                    self._draw_up_to(limit)
                finally:
                    self._random = RandomState()
        return min(limit, self.drawn)

    def _draw_up_to(self, limit: int) -> None:
        while self.drawn < limit and self.size is None:
            rest_of_block = self.block - self.drawn % self.block
            self._draw(min(rest_of_block, limit - self.drawn) if self.sparing else rest_of_block)

    def _draw(self, count: int) -> None:
        self._forget()
        before = len(self._units)
        # Not `islice`, which calls `__iter__` again and so restarts a sampler that is its own iterator.
        keys = map(next, itertools.repeat(self.iterator, count))
        try:
            self._units += map(_own_copy, keys) if self._batches else keys
        finally:
            self.drawn += len(self._units) - before
        if len(self._units) - before < count:
            self.size = self.drawn

    def need_from(self, reader: object, position: int) -> None:
        self._needed_from[reader] = position

    def release(self, reader: object) -> None:
        if len(self._needed_from) > 1:
            self._needed_from.pop(reader, None)

    def _forget(self) -> None:
        needed = min(min(self._needed_from.values(), default=0), self.drawn)
        if needed - self._forgotten.units >= self.block:
            checksum = self.checksum(needed)
            del self._units[: needed - self._forgotten.units]
            self._forgotten = checksum

    def take(self, start: int, stop: int, stride: int = 0) -> list[Key]:
        return self._units[start - self._forgotten.units : stop - self._forgotten.units]

    def at(self, positions: Integers) -> list[Key]:
        return list(map(self._units.__getitem__, (positions - self._forgotten.units).tolist()))

    def checksum(self, position: int) -> Checksum:
        """Of the units before `position`, which must have been drawn."""
        known = self._latest_checksum
        if not self._forgotten.units <= known.units <= position:
            known = self._forgotten
        known = known.extended(self.take(known.units, position))
        if known.units > self._latest_checksum.units:
            self._latest_checksum = known
        return known

    def digest(self, position: int = 0) -> str:
        """A chained hash of the blocks up to `position`, as format 1 has it. No unit may have been forgotten."""
        drawn = self.count((position // self.block + 1) * self.block)
        digest = hash_keys(self.take(0, self.block))
        for start in range(self.block, min(position, drawn) + 1, self.block):
            digest = hash_keys([digest, *self.take(start, start + self.block)[-1:]])
        return digest


def _own_copy(batch: Key) -> Key:
    """A batch sampler may go on to refill the list or buffer that it has yielded."""
    if type(batch) is list or isinstance(batch, Iterator):
        return list(batch)
    if isinstance(batch, torch.Tensor):
        return batch.clone()
    return copy.copy(batch) if isinstance(batch, (np.ndarray, list, deque, set)) else batch
