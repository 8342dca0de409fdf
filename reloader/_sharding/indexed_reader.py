"""One pass over an indexed loader: loading each planned batch, here or through the loader's own iterator."""

import contextlib
from collections import deque
from typing import Any

from reloader._loaders import DatasetAccess, Key, Kind, bulk_fetch, create_fetcher, indices_of, marks
from reloader._random import RandomState, seeds_globals
from reloader._sharding.drawing import Draw, Drawer
from reloader._sharding.epochs import EpochSender
from reloader._sharding.feeding import FedLoader, Feeder, KeyQueue
from reloader._sharding.first_batch import MAX_RECORDED_SAMPLES, FirstBatchCheck
from reloader._sharding.source import BatchInfo, EpochSpec, Evidence, Reader
from reloader._sharding.steps import PlannedSteps
from reloader._sharding.workers import BatchSeeder


class DirectLoader:
    """Loads batches with torch's fetcher alone, which is all that a stock loader without workers does."""

    def __init__(
        self,
        feeder: Feeder,
        steps: PlannedSteps,
        seeder: BatchSeeder,
        spec: EpochSpec,
        access: DatasetAccess,
        first_batch: FirstBatchCheck | None,
    ) -> None:
        loader = feeder.rebuilt.loader
        # `predict` seeds each step, and gives the caller's random state back once, at its end.
        self._keeping_random_state: Any = RandomState if spec.selection is None else contextlib.nullcontext
        self._steps = steps
        self._seeder = seeder
        self._planned: deque[BatchInfo] = deque()
        # It runs none of the user's code, so it needs no seed.
        self._bulk = bulk_fetch(loader)
        self._fetcher = create_fetcher(loader)
        access.attach_fetcher(self._fetcher)
        self._first_batch = first_batch
        self.failed: BatchInfo | None = None

    def next(self) -> tuple[BatchInfo, Any] | None:
        guess = self._steps.guess()
        batch = error = None
        if guess is not None:
            batch, error = self._load(guess[0].start, guess[1])
        info = self._planned.popleft() if self._planned else self._steps.next()
        if info is None:
            return None
        if guess is None or not self._steps.has_come_true(guess[0]):
            batch, error = self._load(info.start, info.key)
        if error is not None:
            self.failed = info
            try:
                raise error
            finally:
                del error  # its traceback holds this frame
        return info, batch

    def plan_ahead(self, steps: int) -> list[BatchInfo]:
        while len(self._planned) < steps and (info := self._steps.next()) is not None:
            self._planned.append(info)
        return list(self._planned)[:steps]

    def _load(self, start: int, key: Key) -> tuple[Any, Exception | None]:
        try:
            if self._first_batch is not None and self._first_batch.is_recording:
                self._record_samples(self._first_batch, start, key)
            if self._bulk is not None:
                return self._bulk(key), None
            with self._keeping_random_state():
                self._seeder.seed_here(start, key)
                return self._fetcher.fetch(key), None
        except Exception as error:
            return None, error

    def _record_samples(self, first_batch: FirstBatchCheck, start: int, key: Key) -> None:
        first_batch.before_batch(key, self._seeder.seed_of(start) if seeds_globals() else None)
        if self._bulk is not None:  # it makes no samples to record, and runs none of the user's code
            self._fetcher.fetch(indices_of(key, batched=True)[:MAX_RECORDED_SAMPLES])

    def close(self) -> None:
        """It has nothing to stop."""


class IndexedReader(Reader):
    def __init__(
        self,
        spec: EpochSpec,
        steps: PlannedSteps,
        count: int | None,
        seeder: BatchSeeder,
        feeder: Feeder,
        sender: EpochSender,
        drawer: Drawer | None,
        draw: Draw | None,
        evidence: Evidence,
        access: DatasetAccess,
    ) -> None:
        self.evidence = evidence
        self._access = access
        self._spec = spec
        self._steps = steps
        self._count = count
        self._seeder = seeder
        self._sender = sender
        self._drawer = drawer
        self._draw = draw
        self._is_first = True
        if spec.is_spent:
            steps.skip_all()
        loader = feeder.parts.loader
        self._loader: DirectLoader | FedLoader
        if feeder.parts.kind is Kind.STOCK and not (loader.num_workers or loader.pin_memory):
            self._loader = DirectLoader(feeder, steps, seeder, spec, access, evidence.first_batch)
        else:
            queue = KeyQueue(steps, count, seeder, feeder.parts.is_endless, access, evidence.first_batch)
            self._loader = feeder.start(spec, queue)
        if draw is not None:
            draw.readers += 1
            if draw.order.sparing:
                dataset = feeder.parts.dataset
                steps.watch_first_step(lambda: marks(dataset))

    def __next__(self) -> tuple[BatchInfo, Any]:
        self._sender.keep(self._spec.seed, self._spec.epoch)
        try:
            item = self._loader.next()
        except Exception:
            self._check_data()  # other data can be the cause
            self.failed = self._loader.failed
            raise
        self._check_data()
        if item is None:
            raise StopIteration
        if self._is_first and self._drawer is not None and self._draw is not None:
            self._draw.first_checksum = item[0].checksum
            self._drawer.note_look(self._draw, can_serve_again=not self._steps.has_changed_the_data)
        self._is_first = False
        return item

    def _check_data(self) -> None:
        if self.evidence.first_batch is not None:
            self.evidence.first_batch.after_batch()

    def plan_ahead(self, steps: int) -> list[BatchInfo] | None:
        return self._loader.plan_ahead(steps) if self._steps.may_plan_ahead else None

    def steps(self) -> int | None:
        return self._count

    def commit(self) -> None:
        self._sender.used_up()
        if self._drawer is not None and self._draw is not None:
            self._drawer.commit(self._draw)

    def close(self) -> None:
        if self._draw is not None:
            self._draw.readers -= 1
        self._steps.close()
        self._loader.close()
        self._access.close()
        self._seeder.end_pass()
