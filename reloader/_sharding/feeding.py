"""Making a rebuilt loader's own iterator load the batches of a plan, each under its own seed."""

import dataclasses
import functools
import itertools
import threading
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from reloader._errors import ReloaderRuntimeError, ReloaderTypeError
from reloader._loaders import (
    Change,
    DatasetAccess,
    Key,
    Kind,
    LoaderParts,
    Message,
    Rebuilt,
    batches_received,
    close_iterator,
    indices_of,
    length,
    rebuild,
    reopen_iterators,
    try_longer,
    try_out,
    widen_pipe,
    with_method,
)
from reloader._random import RandomState, derive_seed, generator_for_workers, seed_globals, seeds_globals
from reloader._sharding.epochs import send_epoch
from reloader._sharding.first_batch import FirstBatchCheck
from reloader._sharding.plan import Share
from reloader._sharding.source import BatchInfo, EpochSpec
from reloader._sharding.steps import PlannedSteps
from reloader._sharding.workers import BatchSeeder, WorkerPass, before_worker_batch, begin_worker_pass, prepare_workers

# Drawing in a loader's own thread would race for the global generators, so the caller's plans this far ahead.
_PLANNED_AHEAD = 64
_LONG_TRIAL = 10_000
_END = object()
_pass_numbers = itertools.count()
_AS_A_STREAM = (
    "To shard it as a stream of batches, write an IterableDataset whose __iter__ returns iter(loader), and use "
    "distribute(DataLoader(that, batch_size=None), mode, presharded=False)."
)


class PlannedBatchSampler:
    """Stands where a loader had its batch sampler. Between passes it behaves as that did."""

    def __init__(self, original: Any) -> None:
        self._original = original
        self.queue: KeyQueue | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Workers that are not forked get a pickled loader if its `collate_fn` is its method. They need only `len`."""
        return {**vars(self), "queue": self.queue and types.SimpleNamespace(count=self.queue.count)}

    def __iter__(self) -> Iterator[Key]:
        if self.queue is None:
            return iter(self._original)
        self.queue.take_back_early_keys()
        return self.queue

    def __len__(self) -> int:
        size = len(self._original) if self.queue is None else self.queue.count
        if size is None:
            raise ReloaderTypeError("This loader's sampler has no length.")
        return size

    def __getattr__(self, name: str) -> Any:
        if name in ("_original", "queue") or name.startswith("__"):
            raise AttributeError(name)
        if name == "set_epoch" and self.queue is not None and hasattr(self._original, name):
            return lambda epoch: None  # it has had its epoch, and is being drawn from
        return getattr(self._original, name)


class KeyQueue(Iterator[Key]):
    """Hands one pass's keys to the loader, and keeps the facts of the batches that are under way."""

    def __init__(
        self,
        steps: PlannedSteps,
        count: int | None,
        seeder: BatchSeeder,
        endless: bool,
        access: DatasetAccess,
        first_batch: FirstBatchCheck | None,
    ) -> None:
        self.count = count
        self.caller = threading.get_ident()
        self.has_workers = False
        # Sent with each key if the workers outlive the pass.
        self.worker_pass: tuple[int, int, int, int] | None = None
        self.on_first_key: Callable[[], None] | None = None
        self._steps = steps
        self.seeder = seeder
        self._endless = endless
        self._access = access
        self._first_batch = first_batch
        # False while a constructor takes keys, before the pass's own iterator does.
        self._has_begun = False
        self._lock = threading.RLock()
        self._planned: deque[BatchInfo] = deque()
        self._loading: deque[BatchInfo] = deque()
        # The share whose key was handed out on a guess.
        self._guessed: Share | None = None
        self._latest: Any = _END
        self._has_ended = False
        # Whether keys may have gone to the loader's constructor, as when it starts its workers or looks at a batch.
        self.has_early_keys = False

    def take_back_early_keys(self) -> None:
        """The loader starts on its sampler anew, and so expects the first key."""
        with self._lock:
            if self.has_early_keys:
                self.has_early_keys = False
                self._confirm_guess()
                self._planned.extendleft(reversed(self._loading))
                self._loading.clear()

    def plan(self, count: int) -> bool:
        """Plan up to `count` steps ahead. Says whether there is one."""
        with self._lock:
            self._confirm_guess()
            while len(self._planned) < count and not self._has_ended:
                info = self._steps.next()
                if info is None:
                    self._has_ended = True
                else:
                    self._planned.append(info)
            return bool(self._planned)

    def is_empty(self) -> bool:
        """Whether no key is left to hand out."""
        with self._lock:
            self._confirm_guess()
            return not self._planned and self._sure_guess() is None and not self.plan(1)

    def _sure_guess(self) -> tuple[Share, Key] | None:
        guess = None if self._planned or self._has_ended else self._steps.guess()
        if guess is None or not self._steps.is_sure_of(guess[0]):
            return None
        return guess

    def _confirm_guess(self) -> None:
        if self._guessed is None:
            return
        guessed = self._guessed
        self._guessed = None
        info = self._steps.next()
        if info is None or not self._steps.has_come_true(guessed):
            raise ReloaderRuntimeError("The loader's sampler has ended before its stated length. Make its len true.")
        self._loading.append(info)

    def __next__(self) -> Key:
        on_first_key, self.on_first_key = self.on_first_key, None
        if on_first_key is not None:
            on_first_key()
            # The loader's workers have started by now, and none of them has a batch to load.
            self._access.attach_calling_iterator(functools.partial(begin_worker_pass, self.worker_pass))
            self._has_begun = True
        start, key = self._take_key()
        self._latest = key
        if self._has_begun and self._first_batch is not None and self._first_batch.is_recording:
            is_seeded = self.has_workers or (threading.get_ident() == self.caller and seeds_globals())
            key = self._first_batch.before_batch(key, self.seeder.seed_of(start) if is_seeded else None)
        return self._prepared(start, key)

    def _take_key(self) -> tuple[int, Key]:
        """Return the next batch's first unit and its key."""
        with self._lock:
            self._confirm_guess()
            if guess := self._sure_guess():
                self._guessed = guess[0]
                return guess[0].start, guess[1]
            if self.plan(1):
                info = self._planned.popleft()
                self._loading.append(info)
                return info.start, info.key
        if self._endless and self._latest is not _END:  # what it loads ahead for the next epoch is never read
            return 0, self._latest
        raise StopIteration

    def _prepared(self, start: int, key: Key) -> Key:
        if self.has_workers:
            indices = indices_of(key, False)
            seed = self.seeder.seed_of(start)
            return Message(key, indices, before_worker_batch, seed, self.worker_pass, indices[:1])
        if threading.get_ident() == self.caller:
            self.seeder.seed_here(start, key)
        return key

    def upcoming(self, count: int) -> list[BatchInfo]:
        with self._lock:
            self.plan(count)
            return [*self._loading, *self._planned][:count]

    def under_way(self) -> int:
        with self._lock:
            return len(self._loading) + (self._guessed is not None)

    def pop(self) -> BatchInfo:
        """The facts of the oldest batch that is under way."""
        with self._lock:
            self.has_early_keys = False
            if not self._loading:
                self._confirm_guess()
            return self._loading.popleft()


class Feeder:
    """Holds the loader that does the loading: a copy of the one in `parts`, with a `PlannedBatchSampler` in it."""

    def __init__(self, parts: LoaderParts, try_at_length: bool) -> None:
        self.parts = parts
        self._sampler = PlannedBatchSampler(parts.epoch_source)
        # Without a generator of its own, torch seeds the workers from the global one, which a pass sets.
        change = Change(source=self._sampler, settings={"in_order": True, "generator": None})
        self._verdict = try_out(parts, change)
        self._tried_at_length = parts.kind is Kind.STOCK
        if try_at_length:
            self._try_at_length()
        self._rebuild()

    def __getstate__(self) -> dict[str, Any]:
        return {"parts": self.parts}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Feeder.__init__(self, state["parts"], try_at_length=False)

    def _try_at_length(self) -> None:
        """A wrapper may stop or reorder only after many batches. That is tried once, and costs too much to do early."""
        if not self._tried_at_length:
            with RandomState():
                seed_globals(0)
                batches = length(self.parts.epoch_source)
            self._verdict = try_longer(self.parts, self._verdict, min(batches or _LONG_TRIAL, _LONG_TRIAL))
            self._tried_at_length = True

    def _rebuild(self) -> None:
        self.rebuilt: Rebuilt = rebuild(self.parts, dataclasses.replace(self._verdict.change, source=self._sampler))
        self._built_for = self._sampler.queue and self._sampler.queue.count

    @property
    def changes_its_sampler(self) -> bool:
        return self._verdict.habits.changes_its_sampler

    @property
    def is_read_by_caller(self) -> bool:
        return self._verdict.habits.is_read_by_caller

    def epoch_targets(self) -> list[Any]:
        """The wrappers and the loader that have `set_epoch`, and what they hold beside dataset and samplers."""
        parts = self.parts
        others = [parts.dataset, self._sampler, parts.epoch_source, parts.loader.sampler]
        return with_method("set_epoch", [self.rebuilt.outermost], skip=others)

    def start(self, spec: EpochSpec, queue: KeyQueue) -> "FedLoader":
        self._try_at_length()
        habits = self._verdict.habits
        is_busy = self._sampler.queue is not None
        if is_busy:
            self._sampler = PlannedBatchSampler(self.parts.epoch_source)
        self._sampler.queue = queue
        is_stale = self.rebuilt.ran_a_constructor and (self._built_for != queue.count or self._verdict.change.afresh)
        if is_busy or is_stale or habits.caches:
            self._rebuild()
            queue.has_early_keys = queue.under_way() > 0
            send_epoch(self.epoch_targets(), spec.seed, spec.epoch)
        elif self.parts.kind is Kind.CUSTOM:
            reopen_iterators(self.rebuilt.layers, self.parts.dataset, keep_workers=not self.parts.is_endless)
        return FedLoader(self, self._sampler, spec, queue, habits.reads_ahead, habits.reads_in_a_thread)


class FedLoader:
    """One pass over a `Feeder`'s loader."""

    def __init__(
        self,
        feeder: Feeder,
        sampler: PlannedBatchSampler,
        spec: EpochSpec,
        queue: KeyQueue,
        reads_ahead: int | None,
        reads_in_a_thread: bool,
    ) -> None:
        self._parts = feeder.parts
        self._rebuilt = feeder.rebuilt
        self._sampler = sampler
        self._queue = queue
        self._seeds = _LoaderSeeds(spec)
        self._reads_ahead = reads_ahead
        self._reads_in_a_thread = reads_in_a_thread
        self._most_under_way: int | None = None
        self._batches: Any = None
        self._has_failed = False
        self.failed: BatchInfo | None = None
        queue.on_first_key = self._seeds.begin
        loader = self._rebuilt.loader
        if loader.num_workers:
            terms = WorkerPass(spec.seed, spec.epoch, spec.rank, next(_pass_numbers))
            prepare_workers(loader, terms, generators=queue.seeder.generators)
            queue.has_workers = True
            queue.worker_pass = (*terms,) if loader.persistent_workers else None

    def next(self) -> tuple[BatchInfo, Any] | None:
        queue = self._queue
        if (self._batches is None or self._parts.is_endless) and not queue.under_way() and queue.is_empty():
            return None
        received = batches_received(self._batches)
        try:
            batch = self._next_batch()
        except Exception:
            self._skip_failed_batch(received)
            raise
        if batch is _END:
            if queue.under_way() or not queue.is_empty():
                raise self._miscount("fewer")
            return None
        if not queue.under_way():
            raise self._miscount("more")
        self._require_usual_lead()
        info = queue.pop()
        self._seeds.position = info.position
        return info, batch

    def plan_ahead(self, steps: int) -> list[BatchInfo]:
        return self._queue.upcoming(steps)

    def _next_batch(self) -> Any:
        if self._batches is not None and self._parts.kind is Kind.STOCK and self._rebuilt.loader.num_workers:
            return next(self._batches, _END)
        self._queue.caller = self._seeds.caller = threading.get_ident()
        if self._reads_in_a_thread:
            self._queue.plan(_PLANNED_AHEAD)
        with RandomState():
            if self._batches is None:
                seed_globals(self._seeds.current())
                self._rebuilt.loader.generator = generator_for_workers(self._seeds.current())
                self._batches = iter(self._rebuilt.outermost)
                widen_pipe(self._batches)
            seed_globals(self._seeds.current())
            return next(self._batches, _END)

    def _skip_failed_batch(self, received_before: int | None) -> None:
        """After a dataset's error torch goes on with the next batch. After a time-out it waits for the same again."""
        received = batches_received(self._batches)
        is_known = received is not None or self._parts.kind is Kind.STOCK or self._reads_ahead == 0
        if received is not None and received == (received_before or 0):
            return
        if is_known and self._queue.under_way():
            self.failed = self._queue.pop()
        elif self._batches is not None:
            close_iterator(self._batches, self._rebuilt.outermost)
            self._batches = iter(())  # which batch has failed is unknown, and so are the later ones' indices
        self._has_failed = True

    def _require_usual_lead(self) -> None:
        """A loader cannot reorder or drop batches without drawing further ahead than it has in its trial."""
        if self._reads_ahead is None:
            return
        under_way = self._queue.under_way()
        if self._most_under_way is None:
            self._most_under_way = max(under_way, 1 + self._reads_ahead + self._parts.drawn_ahead)
        if under_way > self._most_under_way:
            raise ReloaderRuntimeError(
                f"{self._parts.name} has begun to hold batches back, so it reorders them or yields fewer batches than "
                f"its sampler does, and their indices are unknown. {_AS_A_STREAM}"
            )

    def _miscount(self, fewer_or_more: str) -> ReloaderRuntimeError:
        if self._has_failed:
            return ReloaderRuntimeError(
                f"{self._parts.name} cannot go on after an error, so the rest of the epoch would be lost. Catch the "
                "error inside the dataset, or start a new pass."
            )
        return ReloaderRuntimeError(
            f"{self._parts.name} yields {fewer_or_more} batches than its sampler does, so samples would be lost or "
            f"repeated. {_AS_A_STREAM}"
        )

    def close(self) -> None:
        try:
            if self._batches is not None:
                close_iterator(self._batches, self._rebuilt.outermost)
        finally:
            self._batches = None
            self._sampler.queue = None


class _LoaderSeeds:
    """Seeds for a loader's own code. What it does before it reads its sampler is alike on all ranks."""

    def __init__(self, spec: EpochSpec) -> None:
        self._spec = spec
        self._has_begun = False
        self.position = spec.position
        self.caller = threading.get_ident()

    def current(self) -> int:
        spec = self._spec
        if self._has_begun:
            return derive_seed(spec.seed, spec.epoch, spec.rank, self.position, "loader")
        return derive_seed(spec.seed, spec.epoch, "opening")

    def begin(self) -> None:
        self._has_begun = True
        if threading.get_ident() == self.caller:
            seed_globals(self.current())
