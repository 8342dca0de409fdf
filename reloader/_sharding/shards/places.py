"""Where samples lie in `Shards`, and how far an epoch has come. Stored states and predictions depend on both."""

import base64
import dataclasses
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from reloader._sharding.sketches import Tally
from reloader._sharding.state import damaged

# A shard that is read again must begin with this many of the same samples.
HEAD_SAMPLES = 8
ENDS_SHARD = 1
TO_NEXT_PLACE = 2
_POSITION_BITS = 32
_POSITION_MASK = (1 << _POSITION_BITS) - 1


def place_of(shard: int, position: int) -> int:
    """One number that sorts by shard and position. Its lowest bit is left for `ENDS_SHARD`."""
    return ((shard << _POSITION_BITS) | position) << 1


@dataclasses.dataclass(frozen=True)
class Places:
    """A batch's key. It iterates over the shard and position of each sample."""

    places: list[int]
    # By shard, a checksum of its first samples.
    heads: dict[int, Tally] = dataclasses.field(default_factory=dict)

    @staticmethod
    def parts(place: Any) -> tuple[Any, Any, Any]:
        """The shard, the position and whether it is the last, of a place or of an array of them."""
        return place >> (_POSITION_BITS + 1), (place >> 1) & _POSITION_MASK, place & ENDS_SHARD

    def __len__(self) -> int:
        return len(self.places)

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return (self.parts(place)[:2] for place in self.places)


class Opening(NamedTuple):
    """How far a shard has been handed out."""

    offset: int
    head: Tally | None


class Stop(NamedTuple):
    """Where a lane stands after a batch."""

    newly_finished: list[int]
    # The shard that it is in the middle of, if any.
    shard: int | None
    opening: Opening

    @classmethod
    def from_json(cls, data: list[Any]) -> "Stop":
        newly_finished, shard, (offset, head) = data
        return cls(newly_finished, shard, Opening(offset, Tally(*head)))


@dataclasses.dataclass(frozen=True)
class Standing:
    """What all ranks have handed out of an epoch. It fits any number of ranks and workers."""

    # For each shard.
    finished: "np.ndarray[Any, Any]"
    begun: dict[int, Opening]
    # For each rank, the lane of its latest batch. It matters only for resuming in the same order.
    latest_lanes: list[int]

    @classmethod
    def at_start(cls, shards: int) -> "Standing":
        return cls(np.zeros(shards, bool), {}, [])

    def to_stored(self) -> dict[str, Any]:
        return {
            "finished": base64.b64encode(zlib.compress(np.packbits(self.finished).tobytes())).decode(),
            "begun": [[shard, offset, head and list(head)] for shard, (offset, head) in sorted(self.begun.items())],
            "lanes": list(self.latest_lanes),
        }

    @classmethod
    def from_stored(cls, stored: Any, shards: int) -> "Standing":
        try:
            bits = np.frombuffer(zlib.decompress(base64.b64decode(stored["finished"])), np.uint8)
            begun = {int(shard): Opening(int(offset), head and Tally(*head)) for shard, offset, head in stored["begun"]}
            return cls(np.unpackbits(bits, count=shards).astype(bool), begun, list(map(int, stored["lanes"])))
        except (KeyError, TypeError, ValueError, zlib.error) as error:
            raise damaged("shards") from error

    @classmethod
    def of_rows(cls, places: "np.ndarray[Any, Any]", shards: int) -> tuple["Standing", frozenset[int]]:
        """From the places of the rows that are stored. Also gives those of them that lie in unfinished shards."""
        shard, position, is_last = Places.parts(places)
        rows = np.bincount(shard, minlength=shards)
        ends = is_last.astype(bool) & (rows[shard] == position + 1)
        standing = cls.at_start(shards)
        standing.finished[shard[ends]] = True
        return standing, frozenset(places[~standing.finished[shard]].tolist())
