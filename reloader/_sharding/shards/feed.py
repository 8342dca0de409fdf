"""One rank's batches, loaded a little ahead of the round that is being handed out."""

from collections.abc import Callable, Iterator
from typing import Any

from reloader._outputs import tree
from reloader._ranks import Failure, wire
from reloader._sharding.shards.dealer import Report
from reloader._sharding.shards.lanes import Facts, News
from reloader._sharding.shards.places import Places

# The ranks exchange news once in this many rounds, or more often if the batches in between would take this much memory.
_MOST_AHEAD = 32
_BYTES_AHEAD = 8 << 20
# A tensor from a worker may hold a file descriptor.
_TENSORS_AHEAD = 256


class Feed:
    def __init__(self, rank: int, start: Callable[[], Iterator[tuple[Facts, Any]]]) -> None:
        self._rank = rank
        self._start = start
        self._batches: Iterator[tuple[Facts, Any]] | None = None
        self._has_ended = False
        self._count = 0
        self._untold: list[News] = []
        self._ahead = 1
        # The batches that are loaded and not yet dealt, by number.
        self.loaded: dict[int, tuple[Facts, Any]] = {}

    def load_until(self, count: int) -> None:
        while len(self.loaded) < count and not self._has_ended:
            self._load()

    def keep_up(self, batches_a_round: int) -> None:
        """Load a little more than a round takes, until enough is ahead. So no step waits for many batches."""
        self.load_until(min(len(self.loaded) + batches_a_round + 1, batches_a_round + self._ahead))

    def _load(self) -> None:
        try:
            if self._batches is None:
                self._batches = self._start()
            item = next(self._batches, None)
        except Exception as error:  # a worker has died or timed out
            item = Facts(News(0, 0, failure=Failure.of(self._rank, error)), Places([]), error), None
        if item is None:
            self.stop()
            return
        facts, batch = item
        if not self._count:
            self._ahead = _batches_to_keep_ahead(batch)
        self.loaded[self._count] = facts, batch
        self._count += 1
        self._untold.append(facts.news)
        if facts.news.failure is not None:
            self.stop()

    def report(self) -> Report:
        news = self._untold
        self._untold = []
        return Report(news, self._has_ended)

    def stop(self) -> None:
        self._has_ended = True
        self._batches = None


def _batches_to_keep_ahead(batch: object) -> int:
    try:
        size = len(wire.encode(batch))
    except Exception:  # it need not pickle unless it is lent
        return 1
    return max(1, min(_MOST_AHEAD, _BYTES_AHEAD // size, _TENSORS_AHEAD // (len(tree.tensors(batch)) + 1)))
