"""What a state holds of a stream, and the bookmarks that the ranks keep for it."""

import contextlib
import dataclasses
from collections import deque
from typing import Any

from reloader._sharding.sketches import Sketch, Tally
from reloader._sharding.source import EpochSpec, Peers
from reloader._sharding.state import damaged
from reloader._sharding.streams.bookmarks import Bookmark
from reloader._sharding.streams.memory import Memory
from reloader._sharding.streams.stream import PassMade

# The latest may lie beyond the batch that a state is asked for.
_KEPT_BOOKMARKS = 3


@dataclasses.dataclass(frozen=True)
class Past:
    """The earlier passes that have left something in a stream."""

    memory: Memory = Memory.NONE
    passes: tuple[PassMade, ...] = ()

    def after(self, made: PassMade, memory: Memory) -> "Past":
        if not memory:
            return Past()
        return Past(memory, (*self.passes, made))


@dataclasses.dataclass(frozen=True)
class StreamRecord:
    past: Past = Past()
    # By rank. Dealt ranks all have that of rank 0.
    bookmarks: dict[int, Bookmark] = dataclasses.field(default_factory=dict)
    # Of the batches before the position: this rank's, and the sum of all presharded ranks'.
    sketch: Sketch | None = None
    tally: Tally | None = None

    def to_stored(self) -> dict[str, Any]:
        runs: list[list[Any]] = []  # of like passes: the first epoch, the last, and the batches of each
        for epoch, batches in self.past.passes:
            if runs and runs[-1][1:] == [epoch - 1, batches]:
                runs[-1][1] = epoch
            else:
                runs.append([epoch, epoch, batches])
        return {
            "memory": int(self.past.memory),
            "passes": runs,
            "bookmarks": [[rank, _listed(bookmark)] for rank, bookmark in self.bookmarks.items()],
            "sketch": _listed(self.sketch),
            "tally": _listed(self.tally),
        }

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "StreamRecord":
        try:
            runs = stored["passes"]
            passes = [PassMade(epoch, batches) for first, last, batches in runs for epoch in range(first, last + 1)]
            return cls(
                Past(Memory(stored["memory"]), tuple(passes)),
                {int(rank): Bookmark.from_json(bookmark) for rank, bookmark in stored["bookmarks"]},
                stored["sketch"] and Sketch(*stored["sketch"]),
                stored["tally"] and Tally(*stored["tally"]),
            )
        except (KeyError, TypeError, ValueError) as error:
            raise damaged("stream") from error


def _listed(value: object) -> Any:
    """Named tuples as the lists that JSON gives back."""
    if isinstance(value, (tuple, list)):
        return [_listed(item) for item in value]
    return value


class Shelf:
    """A rank's latest bookmarks. Presharded ranks post theirs, so that any rank's state can hold all, with no wait."""

    def __init__(self) -> None:
        self._own: deque[Bookmark] = deque(maxlen=_KEPT_BOOKMARKS)
        self._peers: Peers | None = None
        self._seed = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Shelf, ()

    def begin(self, spec: EpochSpec, peers: Peers | None, restored: Bookmark | None) -> None:
        """`peers` are ranks with streams of their own."""
        self._peers = peers
        self._seed = spec.seed
        if spec.restored is not None:
            self._own.clear()
        self.add(restored)

    def _name(self, peers: Peers, rank: int) -> str:
        return f"{peers.lane} bookmarks {rank}"

    def add(self, bookmark: Bookmark | None) -> None:
        if bookmark is not None:
            self._own.append(bookmark)
        peers = self._peers
        if peers is not None:
            note = [peers.loader, self._seed, list(self._own)]
            with contextlib.suppress(RuntimeError):  # the store may be gone
                peers.channel.session.board.post(self._name(peers, peers.channel.rank), note)

    def _of_the_others(self) -> dict[int, list[Bookmark]]:
        peers = self._peers
        if peers is None:
            return {}
        board = peers.channel.session.board
        names = [self._name(peers, rank) for rank in range(peers.channel.size)]
        with contextlib.suppress(RuntimeError):
            notes = enumerate(board.read_all(names) or map(board.read, names))
            ours = {rank: note[2] for rank, note in notes if note and note[:2] == [peers.loader, self._seed]}
            return {rank: list(map(Bookmark.from_json, bookmarks)) for rank, bookmarks in ours.items()}
        return {}

    def latest(self, rank: int, past: Past, epoch: int, position: int) -> dict[int, Bookmark]:
        """For each rank that has one, the best bookmark to go on from at `position`."""

        def is_of_use(bookmark: Bookmark) -> bool:
            if bookmark.passes < len(past.passes):
                return past.memory is Memory.WHOLE_PASS and past.passes[bookmark.passes].epoch == bookmark.epoch
            return (bookmark.passes, bookmark.epoch) == (len(past.passes), epoch) and bookmark.proof.batches <= position

        shelves = self._of_the_others() | {rank: list(self._own)}
        useful = {each: list(filter(is_of_use, bookmarks)) for each, bookmarks in sorted(shelves.items())}
        return {each: bookmarks[-1] for each, bookmarks in useful.items() if bookmarks}
