"""Dealing an epoch out to the ranks, in integer arithmetic alone.

An epoch is a sequence of units: samples under plain batching, and otherwise whole batches. A round gives each rank one
batch. Its size depends only on how many units remain, so one position describes where all ranks stand.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple


class Share(NamedTuple):
    """One rank's part of a round: the units from `start` to `stop`."""

    start: int
    stop: int
    round_start: int
    round_stop: int
    is_padding: bool
    rounds_end: bool  # no round follows
    rank_ends: bool  # this rank takes no further step


@dataclasses.dataclass(frozen=True)
class Plan:
    batch: int  # units in a full batch
    world: int
    rank: int
    pad: bool = False
    drop_round: bool = False  # leave out an incomplete last round
    drop_batch: bool = False  # leave out the units of an incomplete last batch
    avoid_ones: bool = False  # spread the last two rounds where that leaves no batch of one unit
    whole_batches: bool = False  # make the batches of one process, and spread none. It needs `pad`

    @property
    def least(self) -> int:
        """The last two rounds are spread if the last would have fewer units than this for each rank."""
        if self.batch == 1 or self.drop_round or self.whole_batches:
            return 0
        if self.avoid_ones and self.batch > 2:
            return 2
        return 1

    def start_of_round(self, number: int, count: Callable[[int], int]) -> int:
        """The first unit of a round, or where it would be."""
        full = self.batch * self.world
        if not number or self.least < 2:
            return number * full
        before = (number - 1) * full
        left = count(before + full + self.least * self.world) - before
        if left > full:
            return before + self._round(left)
        return before + full

    def steps(self, total: int, start: int = 0) -> int:
        """How many steps this rank takes over the units from `start` to `total`."""
        left = max(self._end(total) - start, 0)
        rounds, rest = divmod(left, self.batch * self.world)
        if self.drop_round or not rest:
            return rounds
        is_spread = rounds > 0 and self.batch > 1
        if self.pad or is_spread or self.rank < rest:
            return rounds + 1
        return rounds

    def full_share(self, start: int) -> Share:
        """This rank's part of the round at `start`, if that is a full one and not the last."""
        first = start + self.batch * self.rank
        stop = start + self.batch * self.world
        return Share(first, first + self.batch, start, stop, is_padding=False, rounds_end=False, rank_ends=False)

    def shares(self, count: Callable[[int], int], start: int = 0, stated: int | None = None) -> Iterator[Share]:
        """This rank's steps from `start` on. `count(n)` is the lesser of n and the number of units.

        It asks no further than it must, as a rule to the end of this rank's next batch. With `drop_round` that cannot
        tell the last round, so it asks for the whole next one unless the `stated` number of units is far off.
        """
        full = self.batch * self.world
        horizon = full + self.batch * (self.rank + 1)
        horizon = max(horizon, full + math.ceil(self.least * self.world / self.batch) * self.batch)
        while True:
            if self.drop_round and (stated is None or stated < start + 2 * full):
                horizon = 2 * full
            total = count(start + horizon)
            if total < start + horizon:
                break
            yield self.full_share(start)
            start += full
        yield from self._last_shares(start, total)

    def _last_shares(self, start: int, total: int) -> Iterator[Share]:
        end = self._end(total)
        while size := self._round(end - start):
            each, extra = divmod(size, self.world)
            first = start + self.rank * each + min(self.rank, extra)
            units = each + (self.rank < extra)
            if self.whole_batches:
                first = start + self.rank * self.batch
                units = max(min(self.batch, start + size - first), 0)
            stop = start + size
            ends = {"rounds_end": not self._round(end - stop), "rank_ends": not self.steps(total, stop)}
            if units:
                yield Share(first, first + units, start, stop, is_padding=False, **ends)
            elif self.pad:
                first = start + self.rank % size
                yield Share(first, first + 1, start, stop, is_padding=True, **ends)
            start = stop

    def _end(self, total: int) -> int:
        if self.drop_batch:
            return total - total % self.batch
        return total

    def _round(self, left: int) -> int:
        """The units in the next round, when `left` remain."""
        full = self.batch * self.world
        if left < full and self.drop_round:
            return 0
        if left < full:
            return max(left, 0)
        if full < left < full + self.world and self.least:
            return self.world * ((self.batch + 1) // 2)  # a full round would leave some rank nothing
        if self.least == 2 and max(full + 1, 4 * self.world) <= left < full + 2 * self.world:
            # After a full round some rank would have one unit. So halve what is left, and keep two for each rank.
            return min(self.world * math.ceil(left / (2 * self.world)), left - 2 * self.world)
        return full
