"""What runs beside a stream's dataset, be that in a worker or in this process."""

import dataclasses
import os
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils.data import get_worker_info

from reloader._errors import ReloaderWarning
from reloader._loaders import OwnGenerators, set_worker_seed, watch_passes, with_method
from reloader._random import derive_seed, random_states, seed_globals, set_random_states
from reloader._sharding.epochs import send_epoch
from reloader._sharding.padding import with_repeats
from reloader._sharding.sketches import Marks
from reloader._sharding.source import EpochSpec
from reloader._sharding.streams import bookmarks
from reloader._sharding.streams.memory import Memory, MemoryWatch, Recollection
from reloader._sharding.workers import collated


@dataclasses.dataclass
class Facts:
    """About one batch. It is no tuple, so that pinning leaves it alone."""

    # None where only the batch tells.
    size: int | None
    marks: Marks
    worker: int = 0
    # How many batches that worker has made, and now and then its state. The empty text if it can give none.
    count: int = 0
    state: str | None = None
    # With the repeats that fill it up.
    rows: int = 0


@dataclasses.dataclass
class Collating:
    """A `collate_fn` that gives each batch with its `Facts`."""

    collate: Callable[[Any], Any]
    batched: bool
    # If true the samples are marked, and else the batch.
    marks_samples: bool
    is_skipped: bool
    watcher: "WorkerWatcher | None"
    generators: OwnGenerators | None
    # With `pad="samples"`: the size of a full batch, and whether to fill a shorter one up to that.
    full_size: int | None
    fills: bool

    def __call__(self, samples: Any) -> tuple[Facts, Any]:
        size = len(samples) if self.batched else None
        is_short = size is not None and self.full_size is not None and size < self.full_size
        marks = Marks(samples) if self.marks_samples or is_short else None
        if is_short and self.fills and self.full_size is not None:
            samples = with_repeats(samples, self.full_size)
        rows = len(samples) if self.batched else 0
        batch = samples if self.is_skipped else collated(self.collate, samples, self.generators)
        facts = Facts(size, marks or Marks([batch], is_collated=True), rows=rows)
        if self.watcher is not None:
            self.watcher.describe(facts)
        return facts, batch


class RepeatWatch:
    """Warns of a stream that does not split itself by worker. It does not refuse, since the loader may be meant so."""

    def __init__(self, workers: int) -> None:
        self._workers = workers
        self._seen: list[tuple[int, float]] = []

    def note(self, marks: Marks) -> None:
        """Workers take turns, so it looks at two rounds of theirs."""
        workers = self._workers
        if workers < 2 or len(self._seen) == 2 * workers:
            return
        self._seen.append((marks.exact, marks.total))
        first = set(self._seen[:workers])
        second = set(self._seen[workers:])
        if len(self._seen) == 2 * workers and len(first) == len(second) == 1 and first != second:
            warnings.warn(
                f"The stream's {workers} workers give the same batches, so each sample comes {workers} times. Split it "
                "by torch.utils.data.get_worker_info(), use reloader.Shards, or set num_workers=1.",
                ReloaderWarning,
                stacklevel=1,
            )


class Jump(NamedTuple):
    """The states that workers load, and how many passes they make before that."""

    after_passes: int
    states: list[str | None]


class Mailbox:
    """Shared memory through which persistent workers learn each pass's terms, and tell what their stream remembers."""

    def __init__(self, workers: int) -> None:
        self._terms = torch.zeros(2, dtype=torch.int64, device="cpu").share_memory_()
        # For each worker, if the pass goes on to its end, and if it is broken off.
        self._memories = torch.zeros(workers, 2, dtype=torch.int64, device="cpu").share_memory_()

    def send(self, epoch: int, salt: int) -> None:
        self._terms[0] = epoch
        self._terms[1] = salt >> 1

    def terms(self) -> list[int]:
        return self._terms.tolist()

    def tell(self, worker: int, memory: Memory, if_broken_off: Memory) -> None:
        self._memories[worker] = torch.tensor([memory, if_broken_off], device="cpu")

    def memory(self, is_broken_off: bool) -> Memory:
        return Memory(int(self._memories[:, int(is_broken_off)].max()))


class WorkerWatcher:
    """A `worker_init_fn` that stays with the worker: it loads and takes the dataset's state, and begins passes."""

    def __init__(
        self,
        previous: Callable[[int], None] | None,
        spec: EpochSpec,
        own_rank: int,
        mailbox: Mailbox | None,
        jump: Jump | None,
        generators: OwnGenerators | None,
    ) -> None:
        """`own_rank` is 0 where all ranks read the same stream."""
        self.previous = previous
        self._seed = spec.seed
        self._epoch = spec.epoch
        self._own_rank = own_rank
        self._generators = generators
        # The batches that this worker had made before the state that it has loaded.
        self._count_before = 0
        self._mailbox = mailbox
        self._jump = jump
        self._main_process = os.getpid()
        self._passes = 0
        self._count = 0
        self._has_ended = False
        self._watch: MemoryWatch | None = None
        self._recollection = Recollection()
        self._own_seeding = ""
        self._random_at_start: dict[str, Any] = {}
        self._random_to_load: dict[str, Any] = {}

    def __call__(self, worker_id: int) -> None:
        before = random_states()
        if self.previous is not None:
            self.previous(worker_id)
        # Workers that the user has seeded alike may rely on that, and so stay alike in later passes.
        self._own_seeding = repr(bookmarks.changed_random_states(before) or worker_id)
        if os.getpid() != self._main_process:  # some loaders' workers are threads
            if self._generators is not None:
                self._generators.start_over()
            watch_passes(self)

    def before_pass(self, dataset: Any) -> None:
        worker: Any = get_worker_info()
        if self._watch is not None and self._mailbox is not None:
            self._recollection.add(self._watch, is_broken_off=not self._has_ended)
            self._epoch, salt = self._mailbox.terms()
            send_epoch(with_method("set_epoch", [dataset]), self._seed, self._epoch)
            set_worker_seed(derive_seed(salt, worker.id) >> 1)
            seed_globals(derive_seed(salt, self._own_seeding))
        self._random_at_start = random_states()
        self._random_to_load = {}
        self._count = 0
        self._has_ended = False
        if self._jump is not None and self._jump.after_passes == self._passes:
            state = self._jump.states[worker.id]
            self._has_ended = state is None
            self._random_to_load = {} if state is None else bookmarks.load_state_text(dataset, state)
        self._count_before = self._random_to_load.get("batches", 0)
        self._passes += 1
        if self._mailbox is not None:
            self._watch = MemoryWatch(dataset)

    def before_first_batch(self) -> None:
        set_random_states(self._random_to_load)

    def fetch(self, load: Callable[[], Any]) -> Any:
        if self._has_ended:
            raise StopIteration
        self._count += 1
        if self._generators is not None:
            worker: Any = get_worker_info()
            number = self._count_before + self._count
            self._generators.seed(derive_seed(self._seed, self._epoch, self._own_rank, worker.id, number))
        try:
            batch = load()
        except StopIteration:
            self._has_ended = True
            self._tell_memory()
            raise
        if self._count == 1 and self._watch is not None:
            self._watch.note_first_batch()
        if self._count <= 2:  # only the second batch tells a position from a count of passes
            self._tell_memory()
        return batch

    def _tell_memory(self) -> None:
        if self._mailbox is not None and self._watch is not None:
            worker: Any = get_worker_info()
            memory = self._recollection.including(self._watch, is_broken_off=False)
            self._mailbox.tell(worker.id, memory, self._recollection.including(self._watch, not self._has_ended))

    def describe(self, facts: Facts) -> None:
        worker: Any = get_worker_info()
        facts.worker = worker.id
        facts.count = self._count
        is_due = not self._count % max(bookmarks.STRIDE // worker.num_workers, 1)
        if is_due and bookmarks.has_own_state(worker.dataset):
            generators = bookmarks.changed_random_states(self._random_at_start)
            generators["batches"] = self._count_before + self._count
            facts.state = bookmarks.state_text(worker.dataset, generators, worker.num_workers) or ""
