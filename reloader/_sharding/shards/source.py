"""Sharding a loader over `Shards`."""

import dataclasses
import functools
import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from torch.utils.data import DataLoader

from reloader._errors import ReloaderTypeError, ReloaderValueError
from reloader._loaders import (
    Change,
    Kind,
    LoaderParts,
    OwnGenerators,
    describe,
    has_own_iterator,
    in_its_workers,
    iterate_with,
    rebuild,
    unchanged,
    with_method,
)
from reloader._random import RandomState, derive_seed, seed_globals
from reloader._sharding.digests import hash_contents
from reloader._sharding.epochs import EpochSender
from reloader._sharding.permutation import permutation
from reloader._sharding.shards import huggingface
from reloader._sharding.shards.dataset import Shards, count_shards, makes_its_shards, name_of
from reloader._sharding.shards.feed import Feed
from reloader._sharding.shards.lanes import Facts, LaneTerms, RankLanes
from reloader._sharding.shards.places import Opening, Standing
from reloader._sharding.shards.reader import ShardReader
from reloader._sharding.sketches import Tally
from reloader._sharding.source import EpochSpec, Peers, Reader, Source
from reloader._sharding.state import LoaderState
from reloader._sharding.workers import WorkerPass, prepare_workers

_END = object()


def reads_shards(loader: object, parts: LoaderParts | None) -> bool:
    dataset = loader if parts is None else parts.dataset
    return getattr(type(dataset), "__iter__", None) is Shards.__iter__


class ShardSource(Source):
    indexed = False
    presharded = False
    has_places = True

    def __init__(self, loader: Any, given: LoaderParts | None, mode: str) -> None:
        parts = given or describe(DataLoader(loader, batch_size=None, collate_fn=unchanged))
        assert parts is not None
        if has_own_iterator(parts.loader):
            raise _unfit_loader(parts, "it has an iterator of its own")
        self.pristine = rebuild(parts, Change()).outermost
        self._parts = describe(rebuild(parts, Change(keep_all=mode == "predict")).outermost) or parts
        self.dataset: Shards = parts.dataset
        self.batch_size = parts.loader.batch_size
        self.batched = self.counted = parts.batched
        self.drop_last = self._parts.loader.drop_last
        self._sender = EpochSender()
        self._names = _hash_of_names(self.dataset)
        self._reads_generators = OwnGenerators([self.dataset.read], streams=[self.dataset.source])
        self._collates_generators = None
        if mode == "train":
            self._collates_generators = OwnGenerators([parts.loader.collate_fn])

    @property
    def loader(self) -> Any:
        return self._parts.outermost

    def signature(self) -> dict[str, Any]:
        return {"unit": "shard", "shards": count_shards(self.dataset), "shard names' hash": self._names}

    def length(self, spec: EpochSpec, start: int = 0) -> None:
        return None

    def set_epoch(self, seed: int, epoch: int) -> None:
        if not self._sender.has_sent(seed, epoch):
            shards = self.dataset
            roots: list[object] = [shards.read]  # a shard gets its epoch when it is read
            if makes_its_shards(shards.source):
                roots.append(shards.source)
            targets = with_method("set_epoch", roots) + with_method("set_epoch", [self.loader], skip=[shards])
            self._sender.send([*targets, shards], seed, epoch)

    def keep_epoch(self, spec: EpochSpec) -> None:
        self._sender.keep(spec.seed, spec.epoch)

    def check_state(self, state: LoaderState) -> None:
        if state.mid_epoch:
            Standing.from_stored(state.shards, count_shards(self.dataset))

    def _start_and_terms(self, spec: EpochSpec) -> tuple[Standing, LaneTerms]:
        count = count_shards(self.dataset)
        start = Standing.at_start(count)
        skipped: frozenset[int] = frozenset()
        most_samples = None
        if spec.selection is not None and spec.selection.limit is not None:
            skipped = frozenset(spec.selection.places_done().tolist())
            most_samples = spec.selection.limit * (self.batch_size or 1)
        elif spec.selection is not None:
            start, skipped = Standing.of_rows(spec.selection.places_done(), count)
        elif spec.resumed is not None and spec.resumed.shards is not None:
            _require_own_state(spec.resumed, spec)
            start = Standing.from_stored(spec.resumed.shards, count)
        terms = LaneTerms(
            seed=spec.seed,
            epoch=spec.epoch,
            batch_size=self.batch_size,
            drop_last=self.drop_last,
            collate=self._parts.loader.collate_fn,
            begun=start.begun | _heads_of_stored_rows(spec),
            predicts=spec.selection is not None,
            verifies=spec.resumed is None or spec.resumed.is_verified,
            avoid_ones=spec.mode == "train" and not self.drop_last,
            fills=spec.pads_samples and spec.world > 1,
            reads_generators=self._reads_generators,
            collates_generators=self._collates_generators,
            skipped=skipped,
            most_samples=most_samples,
        )
        return start, terms

    def open(self, spec: EpochSpec, peers: Peers | None) -> Reader:
        self.set_epoch(spec.seed, spec.epoch)
        start, terms = self._start_and_terms(spec)
        order = self._order(spec, len(start.finished))
        layout = _Layout(order, start, terms, spec.world, workers=max(self._parts.loader.num_workers, 1))
        ranks = list(range(spec.world))
        if peers is None and not spec.pad:  # with `rank=` and no equal steps, the others' shards do not concern it
            ranks = [spec.rank]
        if len(start.latest_lanes) != len(ranks):
            start = dataclasses.replace(start, latest_lanes=[-1] * len(ranks))

        def new_feed(number: int) -> Feed:
            lanes = layout.lanes_of(ranks[number], first_lane=start.latest_lanes[number] + 1)
            return Feed(lanes.rank, functools.partial(self._batches, lanes, is_own=lanes.rank == spec.rank))

        dealing = dataclasses.replace(spec, rank=ranks.index(spec.rank), world=len(ranks))
        reader = ShardReader(dealing, peers, start, new_feed, layout.busy_ranks())
        reader.evidence.covers_all_ranks = len(ranks) == spec.world
        return reader

    def _order(self, spec: EpochSpec, count: int) -> "np.ndarray[Any, Any]":
        order = np.arange(count)
        if not self.dataset.shuffle or (spec.selection is not None and spec.selection.any_order):
            return order
        return permutation(count, derive_seed(spec.seed, spec.epoch, "shards"))(order)

    def _batches(self, lanes: RankLanes, is_own: bool) -> Iterator[tuple[Facts, Any]]:
        """Only this rank's own are loaded in workers."""
        settings: dict[str, object] = {"persistent_workers": False}
        if not is_own:
            settings |= {"num_workers": 0, "timeout": 0}
        rebuilt = rebuild(self._parts, Change(settings=settings))
        prepare_workers(rebuilt.loader, WorkerPass(lanes.terms.seed, lanes.terms.epoch, lanes.rank))
        batches = in_its_workers(rebuilt.loader, self.dataset, lanes) if is_own else lanes(self.dataset)
        if self._parts.kind is Kind.STOCK:
            return batches
        tap = _Tap(batches)
        iterate_with(rebuilt.loader, tap)
        return self._through_own_code(rebuilt.outermost, tap, derive_seed(lanes.terms.seed, lanes.terms.epoch))

    def _through_own_code(self, loader: Iterable[Any], tap: "_Tap", seed: int) -> Iterator[tuple[Facts, Any]]:
        """The batches as a subclass or wrapper changes them, which it must do one for one."""
        tap.seed = seed
        with RandomState():
            seed_globals(seed)
            batches = iter(loader)
        while True:
            with RandomState():
                batch = next(batches, _END)
            if batch is _END and tap.has_ended and not tap.taken:
                break
            if batch is _END or len(tap.taken) != 1:
                raise _unfit_loader(self._parts, "its __iter__ does not give one batch for each that it takes")
            yield tap.taken.popleft(), batch
        if tap.failed is not None:
            yield tap.failed, None


class _Tap(Iterator[Any]):
    """Gives a loader's own code the batches, and keeps their facts."""

    def __init__(self, batches: Iterator[tuple[Facts, Any]]) -> None:
        self._batches = batches
        self.seed = 0
        self.taken: deque[Facts] = deque()
        self.has_ended = False
        self.failed: Facts | None = None

    def __next__(self) -> Any:
        facts, batch = next(self._batches, (None, None))
        if facts is None or facts.news.failure is not None:
            self.has_ended = True
            self.failed = facts
            raise StopIteration
        self.taken.append(facts)
        seed_globals(derive_seed(self.seed, facts.places.places[0]))
        return batch


class _Layout:
    """Which lane reads which shards. Finished ones keep their turn, so that a resume moves no other."""

    def __init__(
        self, order: "np.ndarray[Any, Any]", start: Standing, terms: LaneTerms, world: int, workers: int
    ) -> None:
        self._order = order
        self._start = start
        self._terms = terms
        self._world = world
        self._workers = workers

    def _unfinished(self, shards: "np.ndarray[Any, Any]") -> list[int]:
        return shards[~self._start.finished[shards]].tolist()

    def busy_ranks(self) -> int:
        return len(np.unique(np.flatnonzero(~self._start.finished[self._order]) % self._world))

    def lanes_of(self, rank: int, first_lane: int) -> RankLanes:
        lanes: list[list[int]] = [[] for _ in range(self._workers)]
        if self._terms.most_samples is None:
            own = self._order[rank :: self._world]
            lanes = [self._unfinished(own[worker :: self._workers]) for worker in range(self._workers)]
        elif not rank:  # the first samples are the same for any ranks and workers only if one lane reads them
            lanes[0] = self._order.tolist()
        return RankLanes(self._terms, rank, lanes, first_lane)


def _heads_of_stored_rows(spec: EpochSpec) -> dict[int, Opening]:
    if spec.selection is None:
        return {}
    return {shard: Opening(0, Tally(*head)) for shard, head in spec.selection.heads().items()}


def _require_own_state(state: LoaderState, spec: EpochSpec) -> None:
    covers_all_ranks = state.shards is None or state.shards.get("all ranks")
    if not covers_all_ranks and (state.rank, state.world_size) != (spec.rank, spec.world):
        raise ReloaderValueError(
            f"This state is from rank={state.rank} of {state.world_size}, which has heard nothing of the other ranks' "
            "shards. Give each rank its own state, or leave out rank= so that the ranks communicate."
        )


def _hash_of_names(shards: Shards) -> str:
    """It leaves out the directory that all have in common, which may differ between hosts."""
    source = shards.source
    if not isinstance(source, (list, tuple, range, np.ndarray)):
        source = huggingface.shard_names(source)
    names = list(map(name_of, source))
    # Stored states depend on the result. `os.path.commonpath` would normalize it, and rejects mixed kinds of path.
    first, last = (name.split("/")[:-1] for name in (min(names, default=""), max(names, default="")))
    common_parts = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(first, last))
    directory = "/".join(part for part, _ in common_parts)
    return hash_contents("\n".join(name.replace(directory, "") for name in names))


def _unfit_loader(parts: LoaderParts, reason: str) -> ReloaderTypeError:
    return ReloaderTypeError(
        f"{parts.name} cannot read Shards, since {reason}. Use torch's DataLoader, and change the batches in its "
        "collate_fn. Or pass presharded=False, to have every rank read all shards."
    )
