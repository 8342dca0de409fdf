"""`Stream`: a loader that is read from its start, with what its passes have left in it."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from reloader._loaders import (
    Change,
    Kind,
    OwnGenerators,
    describe,
    forget_workers,
    has_own_iterator,
    innermost,
    layers,
    private_copy,
    rebuild,
    reopen_iterators,
    with_method,
)
from reloader._random import derive_seed, generator_for_workers
from reloader._sharding.epochs import EpochSender
from reloader._sharding.source import EpochSpec
from reloader._sharding.streams.bookmarks import Bookmark, has_own_state, load_state_text, state_text
from reloader._sharding.streams.memory import Memory, MemoryWatch, Recollection, Rewind
from reloader._sharding.streams.workers import Collating, Jump, Mailbox, WorkerWatcher
from reloader._sharding.workers import WorkerPass, init_sending_inline, prepare_workers


class PassMade(NamedTuple):
    epoch: int
    # How many batches it has read, or None for all.
    batches: int | None


class Origin:
    """A stream before a pass."""

    def __init__(self, stream: "Stream") -> None:
        self._rewind: Rewind = MemoryWatch(stream.loader).rewind()
        holder = stream.state_holder
        # A loader with an iterator class of its own keeps its state in workers, and would start some to be asked.
        is_in_workers = stream.workers and isinstance(holder, DataLoader) and has_own_iterator(holder)
        self._state = None if holder is None or is_in_workers else state_text(holder, {})
        self._history = list(stream.history)
        self._memory = stream.memory
        self._begun = stream.passes_begun

    def pause(self) -> None:
        self._rewind.pause()

    def go_back(self, stream: "Stream") -> None:
        if self._state is not None and self._rewind.has_moved():
            with contextlib.suppress(Exception):  # then the pass's own checks will show
                load_state_text(stream.state_holder, self._state)
        self._rewind.apply(passes=stream.passes_begun - self._begun)
        stream.passes_begun = self._begun
        stream.history = list(self._history)
        stream.memory = self._memory
        stream.recollection = Recollection()


class Stream:
    def __init__(self, loader: Any, is_rebuilt: bool, presharded: bool) -> None:
        """Only a loader that `is_rebuilt` may be given other settings."""
        self.loader = loader
        self._is_rebuilt = is_rebuilt
        self._presharded = presharded
        self._parts = describe(loader) if is_rebuilt else None
        inner = innermost(loader)
        self.dataset = getattr(inner, "dataset", None) if self._parts is None else self._parts.dataset
        self.workers: int = getattr(inner, "num_workers", 0) if layers(loader) else 0
        # Whether torch's code alone iterates it, so that each batch can come with its facts.
        self.is_stock = self._parts is not None and self._parts.kind is Kind.STOCK
        self.is_counted = self.is_stock and inner.batch_sampler is not None
        # Dealt ranks without workers collate only their own batches, so they compare the samples.
        self.marks_samples = self.is_counted and not (self.workers or presharded)
        self._is_persistent = self._parts is not None and inner.persistent_workers
        self._worker_init = inner.worker_init_fn if self._parts is not None else None
        # The passes that have left something in it.
        self.history: list[PassMade] = []
        self.memory = Memory.NONE
        self.recollection = Recollection()
        # Undoes all passes that have been made in this process.
        self._origin: Origin | None = None
        self.has_been_read = False
        self.passes_begun = 0
        # With those that were undone.
        self.passes_ever = 0
        self.is_busy = False
        self._sender = EpochSender()
        self._jump: Jump | None = None
        self._generators: OwnGenerators | None = None
        # The loader whose workers live on, with their mailbox.
        self._living: tuple[Any, Mailbox] | None = None

    def __getstate__(self) -> dict[str, Any]:
        history = [] if self._living else self.history
        return {**vars(self), "_living": None, "_origin": None, "is_busy": False, "history": history}

    @property
    def has_living_workers(self) -> bool:
        return self._living is not None

    def copy(self) -> "Stream":
        """One that can be read without changing this. It shares all long containers and large arrays."""
        loader = private_copy(self.loader, share_data=True)
        stream = Stream(loader, self._is_rebuilt, self._presharded)
        stream._worker_init = self._worker_init
        stream.history = [] if self._living else list(self.history)
        stream.memory = self.memory
        stream.has_been_read = self.has_been_read
        return stream

    def with_other_workers(self) -> "Stream":
        parts = self._parts
        assert parts is not None
        stream = Stream(rebuild(parts, Change()).outermost, self._is_rebuilt, self._presharded)
        stream._worker_init = self._worker_init
        return stream

    @property
    def state_holder(self) -> Any:
        """The object in this process whose state says where the stream stands, if there is one."""
        holders: list[Any] = [*(layers(self.loader) or [self.loader])]
        if not self.workers:
            holders.append(self.dataset)
        return next(filter(has_own_state, holders), None)

    @property
    def has_state_in_workers(self) -> bool:
        return self.is_stock and self.workers > 0 and self.state_holder is None and has_own_state(self.dataset)

    @property
    def has_state(self) -> bool:
        return self.state_holder is not None or self.has_state_in_workers

    def set_epoch(self, seed: int, epoch: int) -> None:
        if not self._sender.has_sent(seed, epoch):
            self._sender.send(with_method("set_epoch", [self.dataset, self.loader]), seed, epoch)

    def keep_epoch(self, spec: EpochSpec) -> None:
        self._sender.keep(spec.seed, spec.epoch)

    def use_up_epoch(self) -> None:
        self._sender.used_up()

    def salt(self, spec: EpochSpec) -> int:
        return derive_seed(spec.seed, spec.epoch, "stream", *(spec.rank_salt if self._presharded else ()))

    def own_salt(self, spec: EpochSpec) -> int:
        """For the transforms' and the collator's generators, which no two ranks share on purpose."""
        return derive_seed(spec.seed, spec.epoch, "own", spec.rank if self._presharded else 0)

    def own_generators(self, spec: EpochSpec) -> OwnGenerators | None:
        """Not the dataset's own, which may decide an order that its workers and ranks must have alike."""
        if not spec.trains_by_todays_rules:
            return None
        if self._generators is None and self._parts is not None:
            self._generators = OwnGenerators([self._parts.loader.collate_fn], streams=[self.dataset])
        return self._generators

    def expect_jump(self, bookmark: Bookmark, after_passes: int) -> None:
        """Workers can be given their states only when they start."""
        if self.has_state_in_workers:
            self._jump = Jump(after_passes, bookmark.states)

    def load(self, bookmark: Bookmark) -> None:
        if self.state_holder is not None:
            (state,) = bookmark.states
            load_state_text(self.state_holder, state or "")

    def memory_of_workers(self, is_broken_off: bool) -> Memory:
        return Memory.NONE if self._living is None else self._living[1].memory(is_broken_off)

    def note_origin(self) -> "Origin":
        """What brings the stream back to where it stands now."""
        origin = Origin(self)
        self._origin = self._origin or origin
        return origin

    def start_over(self) -> None:
        """Undo all passes."""
        self.stop_workers()
        self.history = []
        if self._origin is not None:
            self._origin.go_back(self)

    def stop_workers(self) -> None:
        if self._living is not None and self._parts is not None:
            forget_workers(self._living[0] if self.is_stock else self._parts.loader)
        self._living = None

    def start(self, spec: EpochSpec, collates: bool) -> Iterator[Any]:
        """Begin a pass. It gives batches, or if the loader `is_stock`, pairs of `Facts` and a batch."""
        if self._living is not None:
            loader, mailbox = self._living
            mailbox.send(spec.epoch, self.salt(spec))
            return iter(loader)
        if self._parts is None:
            return iter(self.loader)
        if self.is_stock:
            inner = outermost = rebuild(self._parts, Change()).loader
        else:
            inner = self._parts.loader
            outermost = self.loader
            reopen_iterators([inner], self._parts.dataset, keep_workers=False)
        watcher = self._prepare_workers(inner, outermost, spec)
        if self.is_stock:
            inner.collate_fn = Collating(
                inner.collate_fn,
                batched=self.is_counted,
                marks_samples=self.marks_samples,
                is_skipped=not collates,
                watcher=watcher,
                generators=self.own_generators(spec),
                full_size=inner.batch_size if spec.pads_samples else None,
                fills=spec.world > 1,
            )
        inner.generator = generator_for_workers(self.salt(spec))
        return iter(outermost)

    def _prepare_workers(self, inner: Any, outermost: Any, spec: EpochSpec) -> WorkerWatcher | None:
        watcher = None
        mailbox = Mailbox(self.workers) if self._is_persistent else None
        if mailbox is not None:
            self._living = outermost, mailbox
        generators = self.own_generators(spec)
        if self.workers and (mailbox is not None or self.has_state_in_workers or generators is not None):
            own_rank = spec.rank if self._presharded else 0
            watcher = WorkerWatcher(self._worker_init, spec, own_rank, mailbox, self._jump, generators)
        self._jump = None
        inner.worker_init_fn = watcher or self._worker_init
        if self._presharded:
            prepare_workers(inner, WorkerPass(spec.seed, spec.epoch, spec.rank), reseed=spec.rank_salt != ())
        elif self.workers:
            inner.worker_init_fn = functools.partial(init_sending_inline, inner.worker_init_fn)
        return watcher
