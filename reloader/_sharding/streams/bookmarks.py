"""Places in a stream that its own state can bring it back to."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from reloader._loaders import has_method
from reloader._outputs import plain
from reloader._random import random_states
from reloader._sharding.sketches import Sketch

# A bookmark is made once in this many batches, and proven by as many. So a resume reads up to twice as many again.
STRIDE = 24
# A larger state would slow each epoch down by more than it saves in a resume.
_MOST_BYTES = 1 << 20


class Bookmark(NamedTuple):
    # The number of passes before this one, and its epoch.
    passes: int
    epoch: int
    # Of the batches before the bookmark.
    samples: int
    sketch: Sketch
    # As JSON text: the loader's or the dataset's, or one for each worker with None for those that have ended.
    states: list[str | None]
    # Of the batches up to a later place. The states are exact if they lead there.
    proof: Sketch

    @classmethod
    def from_json(cls, data: Sequence[Any]) -> "Bookmark":
        passes, epoch, samples, sketch, states, proof = data
        return cls(int(passes), int(epoch), int(samples), Sketch(*sketch), list(states), Sketch(*proof))


def has_own_state(obj: object) -> bool:
    return has_method(obj, "state_dict") and has_method(obj, "load_state_dict")


def changed_random_states(before: dict[str, Any]) -> dict[str, Any]:
    return {name: state for name, state in random_states().items() if state != before.get(name)}


def state_text(holder: Any, generators: dict[str, Any], holders: int = 1) -> str | None:
    """None where the state cannot be had, is no plain data, or is too large. The stream is then replayed."""
    try:
        text = json.dumps([plain.encode(holder.state_dict(), "a state"), generators], separators=(",", ":"))
    except Exception:
        return None
    if len(text) * holders > _MOST_BYTES:
        return None
    return text


def load_state_text(holder: Any, text: str) -> dict[str, Any]:
    """Returns the states of the global generators that go with it."""
    state, generators = json.loads(text)
    holder.load_state_dict(plain.decode(state))
    return generators


class BookmarkMaker:
    """Collects the states of one pass. Workers take turns, so after a round of theirs the first is next again."""

    def __init__(self, passes: int, epoch: int, workers: int, start: Bookmark | None) -> None:
        self._passes = passes
        self._epoch = epoch
        self._workers = workers
        self._states: list[str | None] = [None] * workers
        self._count = 0
        self._unproven = start

    def note(self, worker: int, count: int, state: str) -> None:
        """A worker has given its state after its `count`-th batch."""
        self._states[worker] = state
        self._count = count

    def before_batch(self, count: int, samples: int, sketch: Sketch) -> Bookmark | None:
        """Called before some worker's `count`-th batch. Gives a bookmark once it has its proof."""
        if not self._count or count <= self._count:
            return None
        proven = None
        if self._unproven is not None:
            proven = self._unproven._replace(proof=sketch)
        self._unproven = Bookmark(self._passes, self._epoch, samples, sketch, self._states, sketch)
        self._states = [None] * self._workers
        self._count = 0
        return proven
