"""Deciding which rank hands out which batch. Every rank does so for all, from the same news."""

import dataclasses
import math
from collections import deque
from typing import NamedTuple

from reloader._ranks import Failure
from reloader._sharding.shards.lanes import News
from reloader._sharding.shards.places import Opening, Standing


class Report(NamedTuple):
    """What a rank tells the others: the batches that it has loaded since its last report."""

    news: list[News]
    has_ended: bool


class Pick(NamedTuple):
    """One batch: the rank that has loaded it, and how many it had loaded before."""

    rank: int
    number: int
    size: int


@dataclasses.dataclass(frozen=True)
class Cut:
    """The place after a round. It is quick to make, and shares the growing list of finished shards."""

    start: Standing
    finished: list[int]
    finished_count: int
    # By rank and lane.
    current: dict[tuple[int, int], tuple[int, Opening]]
    latest_lanes: list[int]

    def standing(self) -> Standing:
        finished = self.start.finished.copy()
        finished[self.finished[: self.finished_count]] = True
        begun = self.start.begun | dict(self.current.values())
        still_open = {
            shard: opening for shard, opening in begun.items() if shard < len(finished) and not finished[shard]
        }
        return Standing(finished, still_open, self.latest_lanes)


class Round(NamedTuple):
    # For each rank. None if nothing is left for it.
    picks: list[Pick | None]
    cut: Cut
    failure: Failure | None
    is_last: bool


class Dealer:
    """A rank hands out its own batches. One that has run out gets the others' next ones, from each in turn.

    That depends on nothing but each rank's sequence of batches, so a resumed epoch is dealt as it was.
    """

    def __init__(self, world: int, start: Standing) -> None:
        self._start = start
        self._queues: list[deque[News]] = [deque() for _ in range(world)]
        self._has_ended = [False] * world
        self._dealt = [0] * world
        self._finished: list[int] = []
        self._current: dict[tuple[int, int], tuple[int, Opening]] = {}
        self._latest_lanes = list(start.latest_lanes)
        self._failure: Failure | None = None

    def hear(self, reports: list[Report]) -> None:
        for rank, report in enumerate(reports):
            self._queues[rank].extend(report.news)
            self._has_ended[rank] = report.has_ended

    def batches_a_round(self) -> int:
        """How many batches a round may take from a rank that has not ended."""
        world = len(self._queues)
        return math.ceil(world / max(world - sum(self._has_ended), 1))

    def needs_news(self) -> bool:
        """Whether the next round, or whether it is the last, depends on batches that no rank has told of."""
        needed = self.batches_a_round()
        return any(len(queue) <= needed and not ended for queue, ended in zip(self._queues, self._has_ended))

    def is_done(self) -> bool:
        return all(self._has_ended) and not any(self._queues)

    def will_deal_to(self, rank: int) -> bool:
        """False if it is certain that the next round has no batch for `rank`."""
        if self._queues[rank] or not all(self._has_ended):
            return True
        spare = sum(len(queue) - 1 for queue in self._queues if queue)
        return spare > sum(not queue for queue in self._queues[:rank])

    def deal(self) -> Round:
        picks = [self._take(rank) if queue else None for rank, queue in enumerate(self._queues)]
        lenders = deque(rank for rank, queue in enumerate(self._queues) if queue)
        for rank, pick in enumerate(picks):
            if pick is None and lenders:
                picks[rank] = self._take(lenders[0])
                if self._queues[lenders[0]]:
                    lenders.rotate(-1)
                else:
                    lenders.popleft()
        cut = Cut(self._start, self._finished, len(self._finished), dict(self._current), list(self._latest_lanes))
        return Round(picks, cut, self._failure, self.is_done())

    def _take(self, rank: int) -> Pick:
        news = self._queues[rank].popleft()
        lane = rank, news.lane
        if news.failure is not None:
            self._failure = self._failure or news.failure
        elif news.stop is None:
            shard, opening = self._current[lane]
            self._current[lane] = shard, Opening(opening.offset + news.size, opening.head)
        else:
            self._finished += news.stop.newly_finished
            self._current.pop(lane, None)
            if news.stop.shard is not None:
                self._current[lane] = news.stop.shard, news.stop.opening
        self._latest_lanes[rank] = news.lane
        self._dealt[rank] += 1
        return Pick(rank, self._dealt[rank] - 1, news.size)
