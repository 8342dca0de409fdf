"""Reading shards into batches. A lane is the shards that one worker of one rank reads, one after the other."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from reloader._loaders import OwnGenerators, WorkerError, copy_if_possible, outside_any_worker, set_generator_state
from reloader._random import RandomState, derive_seed, seed_globals
from reloader._ranks import Failure
from reloader._sharding.digests import hash_contents
from reloader._sharding.padding import repeated, with_repeats
from reloader._sharding.shards.dataset import Shards, describe_shard, read_shard
from reloader._sharding.shards.places import ENDS_SHARD, HEAD_SAMPLES, TO_NEXT_PLACE, Opening, Places, Stop, place_of
from reloader._sharding.sketches import Marks, Sketch, Tally
from reloader._sharding.state import other_order
from reloader._sharding.workers import collated

_END = object()


class News(NamedTuple):
    """What the other ranks hear of a batch. For a full batch from the middle of a shard it is the same on all."""

    lane: int
    size: int
    # None if the batch only goes on in the shard of the lane's last one.
    stop: Stop | None = None
    # Set in place of all else if there is no batch.
    failure: Failure | None = None

    def to_json(self) -> list[Any]:
        return [self.lane, self.size, self.stop, self.failure and dataclasses.astuple(self.failure)]

    @classmethod
    def from_json(cls, data: list[Any]) -> "News":
        lane, size, stop, failure = data
        return cls(lane, size, stop and Stop.from_json(stop), failure and Failure(*failure))


@dataclasses.dataclass
class Facts:
    """About one batch. It is no tuple, so that pinning leaves it alone."""

    news: News
    places: Places
    error: Exception | WorkerError | None = None


@dataclasses.dataclass(frozen=True)
class LaneTerms:
    """What decides the batches of any lane in a pass."""

    seed: int
    epoch: int
    # None for `batch_size=None`.
    batch_size: int | None
    drop_last: bool
    collate: Callable[[Any], Any]
    # The shards that an earlier run has begun.
    begun: dict[int, Opening]
    verifies: bool
    # Whether the last two batches are spread where the last would have one sample, and a short one is filled up.
    avoid_ones: bool
    fills: bool
    # Seeded for each shard, and for each batch.
    reads_generators: OwnGenerators
    collates_generators: OwnGenerators | None
    # Then keys hold their shard's head, and a batch ends with its shard, so that it is the same in any lane.
    predicts: bool = False
    # The places to leave out, and a limit on a lane's samples.
    skipped: frozenset[int] = frozenset()
    most_samples: int | None = None

    @contextlib.contextmanager
    def putting_generators_back(self) -> Iterator[None]:
        try:
            yield
        finally:
            if self.collates_generators is not None:
                self.collates_generators.restore()
            self.reads_generators.restore()


@dataclasses.dataclass(frozen=True)
class RankLanes:
    """One rank's lanes. Called with the dataset, it yields their batches in turn, or in a worker those of its own."""

    terms: LaneTerms
    rank: int
    lanes: list[list[int]]
    first_lane: int

    def __call__(self, shards: Shards) -> Iterator[tuple[Facts, Any]]:
        worker = get_worker_info()
        turns = list(range(len(self.lanes)))
        if worker is not None:
            turns = [worker.id]
        numbers = [(self.first_lane + turn) % len(self.lanes) for turn in turns]
        lanes = [_Lane(shards, self.terms, self.rank, number, self.lanes[number]) for number in numbers]
        with self.terms.putting_generators_back():
            while lanes:
                for lane in list(lanes):
                    item = lane.next_batch(in_callers_process=worker is None)
                    if item is None or item[0].news.failure is not None:
                        lanes.remove(lane)
                    if item is not None:
                        yield item


def _unshared(samples: Iterator[Any]) -> Iterator[Any]:
    """Copies, if a sample's memory is used again for later ones. A plain loader of single samples allows that."""
    first = []
    copies = []
    for sample in itertools.islice(samples, HEAD_SAMPLES):
        first.append(sample)
        copies.append(copy_if_possible(sample))
    # A chain over a list's iterator lets go of the list once that is used up.
    if first and hash_contents(first[0]) != hash_contents(copies[0]):
        return itertools.chain(iter(copies), map(copy_if_possible, samples))
    return itertools.chain(iter(first), samples)


# A sample's place, itself, and the checksum of its shard's first samples. A named tuple is slow to make.
_Sample = tuple[int, Any, Tally]


class _Lane:
    def __init__(self, shards: Shards, terms: LaneTerms, rank: int, number: int, shard_numbers: list[int]) -> None:
        self._shards = shards
        self._terms = terms
        self._rank = rank
        self._number = number
        self._shard_numbers = shard_numbers
        samples = itertools.chain.from_iterable(map(self._read, shard_numbers))
        self._samples: Iterator[_Sample] = itertools.islice(samples, terms.most_samples)
        if terms.skipped:
            self._samples = (
                (place, content, head) for place, content, head in self._samples if place not in terms.skipped
            )
        # `read` has random numbers of its own, whatever is drawn between its samples.
        self._random: RandomState | None = None
        self._own_states: list[tuple[Any, Any]] = []
        self._ahead: list[_Sample] = []
        # How many of the lane's shards are known to be finished, and the head of the latest sample that has left it.
        self._finished = 0
        self._latest_head: Tally | None = None

    def _read(self, shard: int) -> Iterator[_Sample]:
        terms = self._terms
        seed = derive_seed(terms.seed, terms.epoch, "shard", shard)
        seed_globals(seed)
        terms.reads_generators.seed(seed)
        samples = read_shard(self._shards, shard, terms.epoch)
        begun = terms.begun.get(shard, Opening(0, None))
        if (terms.batch_size or 1) == 1:
            samples = _unshared(samples)
        first = list(itertools.islice(samples, HEAD_SAMPLES))
        head = functools.reduce(Sketch.extended, (Marks([sample]) for sample in first), Sketch()).tally
        if begun.head is not None and head.differs_from(begun.head):
            self._refuse_resume(shard)
        samples = itertools.chain(iter(first), samples)
        del first
        rest = itertools.islice(samples, begun.offset, None)
        sample = next(rest, _END)
        if sample is _END:
            if begun.offset:
                self._refuse_resume(shard)
            return
        place = place_of(shard, begun.offset)
        for following in rest:
            yield place, sample, head
            sample = following
            place += TO_NEXT_PLACE
        yield place | ENDS_SHARD, sample, head

    def _refuse_resume(self, shard: int) -> None:
        if self._terms.verifies:
            fix = (
                "Restore its file. Let read use the global generators, which are seeded for each shard, or take its "
                "seed from them, as in shuffle(1000, seed=random.getrandbits(32))."
            )
            raise other_order(describe_shard(self._shards, shard), fix)

    def next_batch(self, in_callers_process: bool) -> tuple[Facts, Any] | None:
        callers_state = RandomState() if in_callers_process else None
        try:
            return self._next_batch()
        except Exception as error:
            kept = error if in_callers_process else WorkerError(where="in a worker")
            return Facts(News(self._number, 0, failure=Failure.of(self._rank, error)), Places([]), kept), None
        finally:
            if callers_state is not None:
                callers_state.restore()

    def _next_batch(self) -> tuple[Facts, Any] | None:
        terms = self._terms
        size = terms.batch_size or 1
        samples = self._read_batch(size)
        if not samples or (terms.drop_last and len(samples) < size):
            return None
        news = News(self._number, len(samples), self._stop(samples))
        places = [place for place, _, _ in samples]
        contents = [content for _, content, _ in samples]
        heads = {}
        if terms.predicts:  # then all are from one shard
            shard, _, _ = Places.parts(places[0])
            _, _, heads[shard] = samples[0]
        if terms.fills and terms.batch_size is not None:
            places = repeated(places, terms.batch_size)
            contents = with_repeats(contents, terms.batch_size)
        seed = derive_seed(terms.seed, terms.epoch, "collate", places[0])
        seed_globals(seed)
        if terms.collates_generators is not None:
            terms.collates_generators.seed(seed)
        given = contents[0] if terms.batch_size is None else contents
        return Facts(news, Places(places, heads)), collated(terms.collate, given, terms.collates_generators)

    def _read_batch(self, size: int) -> list[_Sample]:
        if self._random is not None:
            self._random.restore()
        for generator, state in self._own_states:
            set_generator_state(generator, state)
        may_spread = self._terms.avoid_ones and size > 2
        wanted = size
        if may_spread:
            wanted += 2  # to see whether exactly one sample would be left
        with outside_any_worker():
            samples = self._ahead + self._take(wanted - len(self._ahead))
        self._random = RandomState()
        self._own_states = self._terms.reads_generators.states()
        if may_spread and len(samples) == size + 1:
            size = size // 2 + 1
        self._ahead = samples[size:]
        return samples[:size]

    def _take(self, count: int) -> list[_Sample]:
        if not self._terms.predicts:
            return list(itertools.islice(self._samples, count))
        samples: list[_Sample] = []
        for sample in itertools.islice(self._samples, count):
            place, _, head = sample
            if samples and head is not samples[0][2]:  # the rest of the last shard was skipped
                self._samples = itertools.chain([sample], self._samples)
                break
            samples.append(sample)
            if place & ENDS_SHARD:
                break
        return samples

    def _stop(self, samples: list[_Sample]) -> Stop | None:
        """Where the lane stands after `samples`, unless that follows from their number."""
        place, _, head = samples[-1]
        is_same_shard = head is self._latest_head
        self._latest_head = head
        shard, position, is_last = Places.parts(place)
        if is_same_shard and not is_last:
            return None
        finished = self._shard_numbers.index(shard, self._finished) + is_last
        newly_finished = self._shard_numbers[self._finished : finished]
        self._finished = finished
        opening = Opening(position + 1, head)
        if is_last:
            return Stop(newly_finished, None, opening)
        return Stop(newly_finished, shard, opening)
