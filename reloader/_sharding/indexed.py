"""Sharding a loader whose batches follow from indices: each rank loads only its own."""

import json
import warnings
from collections.abc import Callable
from typing import Any

from torch.utils.data import DistributedSampler, RandomSampler, SequentialSampler, Subset

from reloader._errors import ReloaderWarning
from reloader._loaders import (
    Change,
    DatasetAccess,
    LoaderParts,
    OwnGenerators,
    describe,
    length,
    own_generators,
    rebuild,
    try_out,
    with_method,
)
from reloader._random import derive_seed
from reloader._sharding.drawing import Draw, Drawer
from reloader._sharding.drawing_ahead import guarding
from reloader._sharding.epochs import EpochSender
from reloader._sharding.feeding import Feeder
from reloader._sharding.first_batch import FirstBatchCheck
from reloader._sharding.indexed_reader import IndexedReader
from reloader._sharding.orders import Listed, Order
from reloader._sharding.plan import Plan
from reloader._sharding.samplers import plain_batching, shuffles_with_generator, unsplit, with_own_generator
from reloader._sharding.samples import SampleProbe
from reloader._sharding.source import BatchInfo, EpochSpec, Evidence, Peers, Reader, Source
from reloader._sharding.state import LoaderState, OrderRecord, other_order
from reloader._sharding.steps import KeyLayout, PlannedSteps
from reloader._sharding.stock import computed_order, is_stock, iterates_like
from reloader._sharding.workers import BatchSeeder

_WRITTEN_OUT = (list, tuple, range)


class _NotedEpoch(int):
    """Stands in a `DistributedSampler` for its epoch, so that `set_epoch` shows also where the number stays."""

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


class IndexedSource(Source):
    indexed = True

    def __init__(self, given: LoaderParts, mode: str, presharded: bool | None, as_format_1: bool = False) -> None:
        """In format 1, a `DistributedSampler` that yields batches counts as presharded."""
        self._as_format_1 = as_format_1
        self.pristine = rebuild(given, Change()).outermost
        self.dataset = given.loader.dataset
        self._data = given.dataset
        holders = with_method("set_epoch", [given.source], skip=[self._data])
        self.split = next((each for each in holders if isinstance(each, DistributedSampler)), None)
        original, parts = self._for_one_process(_described(self.pristine), mode, bool(presharded))

        plain = plain_batching(parts)
        self._sampler: Any = parts.epoch_source
        if plain is not None:
            self._sampler = plain.sampler
            self.units_per_batch = plain.batch_size
        self.order_may_be_random = not iterates_like(self._sampler, SequentialSampler)
        self.drop_last = plain is not None and plain.drop_last and mode != "predict"
        self.batched = plain is not None or parts.batched
        self.batch_size = self.units_per_batch or parts.loader.batch_size or getattr(parts.source, "batch_size", None)
        self._coverage = None
        if mode == "predict" and plain is None and not self.presharded:
            self._coverage = parts.coverage()
        self._sampler_roots = [original, parts.epoch_source, parts.loader.sampler]
        self._drawer = None
        if not is_stock(self._sampler) and type(self._sampler) not in _WRITTEN_OUT:
            self._drawer = Drawer(
                self._sampler, self._sampler_roots, self._data, batches=plain is None, presharded=self.presharded
            )
            self.length_depends_on_epoch = True
            if shuffles_with_generator(original):
                self._drawer.reseeded = parts.sampler
        self._feeder = Feeder(parts, try_at_length=presharded is not None)
        self._sender = EpochSender()
        self._generators: OwnGenerators | None = None
        self._split_epoch = 0
        self._length_may_vary = bool(with_method("set_epoch", [self._data]))
        # A random split that differs between ranks or runs has the same length, and other samples.
        self._subset = {}
        if isinstance(self._data, Subset) and not hasattr(self._data, "set_epoch"):
            self._subset = {"Subset indices' hash": Listed(self._data.indices).digest()}

    def _for_one_process(self, parts: LoaderParts, mode: str, presharded: bool) -> tuple[Any, LoaderParts]:
        """The loader with no sampler that splits by rank or holds the user's generator, and the sampler replaced."""
        sampler = parts.sampler
        plain = plain_batching(parts)
        change = Change(keep_all=mode == "predict" and plain is None)
        self.presharded = presharded or self.split is not None
        original = None
        if self.split is not None and any(self.split is each for each in (sampler, parts.epoch_source)):
            whole = unsplit(self.split, self._data, of_batches=not self._as_format_1)
            if whole is not None:
                self.presharded = False
                original = self.split
                if self.split is sampler and isinstance(whole, DistributedSampler):
                    change = Change(sampler=whole, keep_all=change.keep_all)
                else:
                    change = Change(source=whole)
                if mode == "predict" and not is_stock(whole) and getattr(whole, "drop_last", False):
                    whole.drop_last = False  # type: ignore[attr-defined]
        elif shuffles_with_generator(sampler):
            is_computed = is_stock(sampler) and (plain is not None or sampler is parts.epoch_source)
            if not is_computed:
                original = sampler
                change = Change(sampler=with_own_generator(sampler), keep_all=change.keep_all)
        if original is None and not change.keep_all:
            return None, parts
        return original, _described(rebuild(parts, try_out(parts, change).change).outermost)

    @property
    def loader(self) -> Any:
        return self._feeder.rebuilt.outermost

    def signature(self) -> dict[str, Any]:
        if self.presharded:
            return {"unit": "round", "presharded": True, "batch_size": self.units_per_batch}
        size = None  # where it may vary, the order's digest has to tell
        if not self._length_may_vary:
            size = length(self._data)
        return {"unit": "batch" if self.units_per_batch is None else "sample", "length": size, **self._subset}

    def for_state(self, state: LoaderState, mode: str) -> Source:
        if state.source.get("presharded") and self.split is not None and not self.presharded:
            return IndexedSource(_described(self.pristine), mode, presharded=None, as_format_1=True)
        return self

    @property
    def needs_consecutive_epochs(self) -> bool:
        return self._drawer is not None and self._drawer.remembers

    def shuffles_whole_dataset(self) -> bool:
        sampler = self._sampler
        is_shuffle = iterates_like(sampler, RandomSampler) and not sampler.replacement
        return is_shuffle and len(sampler) == length(self._data)

    def _plan(self, spec: EpochSpec) -> Plan:
        rank, world = self.share_to_take(spec)
        return Plan(
            batch=self.units_per_batch or 1,
            world=world,
            rank=rank,
            pad=spec.pad,
            drop_round=self.drop_last and spec.mode == "train",
            drop_batch=self.drop_last,
            avoid_ones=spec.trains_by_todays_rules,
            whole_batches=spec.selection is not None,
        )

    def length(self, spec: EpochSpec, start: int = 0) -> int | None:
        if self._drawer is None:
            size = length(self._sampler)
        else:
            self._drawer.set_epoch(spec.seed, spec.epoch)
            self._note_split_epoch()
            size = self._drawer.stated_size(spec, spec.epoch)
        if size is None:
            return None
        return self._plan(spec).steps(size, start)

    def set_epoch(self, seed: int, epoch: int) -> None:
        self._send_to_data(seed, epoch)
        if self._drawer is not None:
            self._drawer.set_epoch(seed, epoch)
        self._note_split_epoch()

    def _note_split_epoch(self) -> None:
        """Whatever epoch the user's `DistributedSampler` is given later is one that the user has named."""
        if self.split is not None and type(getattr(self.split, "epoch", None)) is int:
            self.split.epoch = _NotedEpoch(self.split.epoch)
        self._split_epoch = getattr(self.split, "epoch", 0)

    def _send_to_data(self, seed: int, epoch: int) -> None:
        if not self._sender.has_sent(seed, epoch):
            targets = with_method("set_epoch", [self._data, self.dataset]) + self._feeder.epoch_targets()
            if self._drawer is None:
                targets += with_method("set_epoch", [*self._sampler_roots, self._sampler], skip=[self._data])
            self._sender.send(targets, seed, epoch)

    def keep_epoch(self, spec: EpochSpec) -> None:
        self._sender.keep(spec.seed, spec.epoch)

    def epoch_named(self) -> int | None:
        epoch = getattr(self.split, "epoch", 0)
        was_set_again = type(self._split_epoch) is _NotedEpoch and epoch is not self._split_epoch
        if epoch == self._split_epoch and not was_set_again:
            return None
        return epoch

    def record_before(self, spec: EpochSpec) -> OrderRecord:
        if self._drawer is None:
            return OrderRecord()
        record = self._drawer.record_before(spec)
        self._note_split_epoch()
        return record

    def open(self, spec: EpochSpec, peers: Peers | None) -> Reader:
        self._send_to_data(spec.seed, spec.epoch)
        draw = None
        if self._drawer is None:
            order = self._computed_order(spec)
            evidence: Evidence = _FixedEvidence(order)
            stated = order.size
            order = _selected(order, spec)
        else:
            draw = self._drawer.begin(spec)
            evidence = _DrawnEvidence(self._drawer, draw)
            stated = draw.stated_size
            samplers = [*self._sampler_roots, self._sampler]
            with guarding(draw, self._feeder.parts.loader, samplers, self.units_per_batch):
                self._draw_ahead(draw)
                order = _selected(draw.order, spec)
        self._note_split_epoch()
        if spec.selection is not None and order.size is not None:
            stated = order.size

        plan = self._plan(spec)
        layout = KeyLayout(
            cuts_batches=self.units_per_batch is not None,
            batched=self.batched,
            units_per_position=plan.batch if self.presharded else 1,
            knows_all_ranks=not self.presharded or spec.world == 1,
            coverage=self._coverage if draw is None or order is draw.order else None,
            pad_to=self._pad_to(spec),
        )
        start = spec.position
        if self.presharded:  # its position counts rounds
            start = plan.start_of_round(spec.position, order.count)
        steps = PlannedSteps(order, plan, start, stated, layout)
        self._check_start(spec, order, plan, start)
        count = None if stated is None else plan.steps(stated, start)
        seeder = BatchSeeder(
            self._seeds(spec), self._own_generators(spec), self._data, self._feeder.parts.loader.collate_fn
        )
        access = DatasetAccess(self._data, self._feeder.is_read_by_caller)
        self._add_data_checks(evidence, spec, access)
        reader = IndexedReader(
            spec, steps, count, seeder, self._feeder, self._sender, self._drawer, draw, evidence, access
        )
        reader.steps_in_whole_epoch = None if stated is None else plan.steps(stated)
        return reader

    def _add_data_checks(self, evidence: Evidence, spec: EpochSpec, access: DatasetAccess) -> None:
        if not spec.verify:
            return
        batch_size = self.batch_size if isinstance(self.batch_size, int) else 2
        evidence.probe = SampleProbe(self._feeder.parts.loader, self._data, access, batch_size)
        stored = None
        resumed = spec.resumed
        if resumed is not None and resumed.data is not None and resumed.describes(spec.rank, spec.world):
            stored = json.loads(resumed.data)
        needs_random_access = self.order_may_be_random and not self.presharded
        evidence.first_batch = FirstBatchCheck(evidence.probe, stored, evidence.data_is_steady, needs_random_access)

    def _draw_ahead(self, draw: Draw) -> None:
        """Where the pass cannot draw batch by batch, its first batches are drawn now, while the guard watches."""
        order = draw.order
        order.sparing = not self._feeder.parts.loader.num_workers
        pads_whole_batches = self._pad_to(draw.spec) is not None and self.units_per_batch is None
        if order.sparing and pads_whole_batches:
            order.count(order.block)
        if self._feeder.changes_its_sampler and draw.stated_size is not None:
            order.count(draw.stated_size + 1)  # or the change would fall into the middle of the draw

    def _pad_to(self, spec: EpochSpec) -> int | None:
        if not spec.pads_samples or spec.world == 1:
            return None
        if self.presharded:  # it loads before it knows the others' sizes
            return self.units_per_batch or 0
        return 0

    def _own_generators(self, spec: EpochSpec) -> OwnGenerators | None:
        if not spec.trains_by_todays_rules:
            return None
        if self._generators is None:
            samplers = own_generators(self._sampler_roots, skip=[self._data])
            self._generators = OwnGenerators([self._data, self._feeder.parts.loader.collate_fn], skip=samplers)
        return self._generators

    def _computed_order(self, spec: EpochSpec) -> Order:
        if self.presharded:
            seed = derive_seed(spec.seed, spec.epoch, "order", spec.rank)
        else:
            seed = derive_seed(spec.seed, spec.epoch, "order")
        any_order = spec.selection is not None and spec.selection.any_order
        order = computed_order(self._sampler, seed, any_order)
        if order is None and self._feeder.changes_its_sampler:
            order = Listed(tuple(self._sampler))
        elif order is None:
            order = Listed(self._sampler)
        resumed = spec.resumed
        if resumed and resumed.describes(spec.rank, spec.world) and resumed.digest not in (None, order.digest()):
            raise other_order(type(self._sampler).__name__, "Build it as it was then.")
        return order

    def _check_start(self, spec: EpochSpec, order: Order, plan: Plan, start: int) -> None:
        resumed = spec.resumed
        if resumed is not None:
            # A presharded position may come from a rank with a longer share.
            may_have_ended = self.presharded and spec.world > 1 and (spec.pad or resumed.rank != spec.rank)
            least_units = start
            if self.presharded:  # its last round may have had a single sample
                least_units = start - plan.batch + 1
            if not may_have_ended and order.count(least_units) < least_units:
                raise resumed.beyond_the_end()
        full = plan.batch * plan.world
        if plan.drop_round and not start and order.size is not None and 0 < order.size < full:
            warnings.warn(
                f"No batch is left: drop_last needs {plan.batch} samples on each of {plan.world} ranks, and there are "
                f"{order.size} in all. Lower the batch size, or turn drop_last off.",
                ReloaderWarning,
                stacklevel=2,
            )

    def _seeds(self, spec: EpochSpec) -> Callable[[int], int]:
        """A function from a batch's first unit to its seed."""
        salt = derive_seed(spec.seed, spec.epoch, "batch", spec.rank if self.presharded else 0)
        selection = spec.selection
        if selection is None:
            return lambda unit: derive_seed(salt, unit)
        return lambda unit: derive_seed(salt, selection.origin(unit))


def _selected(order: Order, spec: EpochSpec) -> Order:
    if spec.selection is None:
        return order
    return spec.selection.arrange(order)


def _described(loader: object) -> LoaderParts:
    parts = describe(loader)
    assert parts is not None
    return parts


class _FixedEvidence(Evidence):
    """Of an order that is computed or written out."""

    def __init__(self, order: Order) -> None:
        self._order = order

    def record(self, info: BatchInfo | None) -> OrderRecord:
        return OrderRecord(digest=self._order.digest())

    def opening(self) -> str:
        return self._order.digest()

    def whole(self) -> int | None:
        return self._order.whole_checksum()


class _DrawnEvidence(Evidence):
    def __init__(self, drawer: Drawer, draw: Draw) -> None:
        self._drawer = drawer
        self._draw = draw

    def record(self, info: BatchInfo | None) -> OrderRecord:
        if info is None:
            return self._drawer.record(self._draw.memory, self._draw.first_checksum)
        return self._drawer.record(self._draw.memory, info.checksum)

    def opening(self) -> list[int | None]:
        return [self._draw.stated_size]

    def data_is_steady(self) -> bool:
        return self._drawer.data_marks() == self._draw.data_marks

    def whole(self) -> int | None:
        order = self._draw.order
        if order.size is None:
            return None
        return order.checksum(order.size).value
