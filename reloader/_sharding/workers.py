"""Seeds and epochs for a loader's workers."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from reloader._errors import ReloaderTypeError
from reloader._loaders import (
    Key,
    OwnGenerators,
    indices_of,
    layers,
    send_small_tensors_inline,
    set_worker_seed,
    with_method,
)
from reloader._random import derive_seed, seed_globals
from reloader._ranks import global_rank, has_group
from reloader._sharding.epochs import send_epoch


class WorkerPass(NamedTuple):
    """Which pass a worker loads for."""

    seed: int
    epoch: int
    rank: int
    # Tells two passes over one epoch apart.
    number: int = 0


# In a worker, the pass that it was last set up for.
_current_pass: WorkerPass | None = None
_current_init: "_WorkerInit | None" = None


def _seed_worker(base: tuple[int, ...], rank: int) -> int:
    """Set this worker's `get_worker_info().seed`, alike whether it is new or persistent. Returns all 64 bits."""
    worker: Any = get_worker_info()
    seed = derive_seed(*base, worker.id, rank)
    set_worker_seed(seed >> 1)
    return seed


class BatchSeeder(NamedTuple):
    """Seeds the global generators for each batch of a pass, and in training the dataset's and collator's own."""

    # From a batch's first unit.
    seed_of: Callable[[int], int]
    generators: OwnGenerators | None
    dataset: Any
    collate: Callable[[Any], Any]

    def seed_here(self, start: int, key: Key) -> None:
        _seed_batch(self.seed_of(start), self.generators, self.dataset, self.collate, key)

    def end_pass(self) -> None:
        if self.generators is not None:
            self.generators.restore()


def collated(collate: Callable[[Any], Any], samples: Any, generators: OwnGenerators | None) -> Any:
    """`collate(samples)`, also with a generator seeded that it makes only now."""
    if generators is not None:
        generators.bring_out(lambda: collate(copy.deepcopy(samples)))
    return collate(samples)


def _seed_batch(
    seed: int, generators: OwnGenerators | None, dataset: Any, collate: Callable[[Any], Any], key: Key
) -> None:
    seed_globals(seed)
    if generators is not None:
        generators.seed(seed)
        generators.bring_out(lambda: _load_one(dataset, collate, indices_of(key, False)[:1]))


def _load_one(dataset: Any, collate: Callable[[Any], Any], indices: list[Any]) -> None:
    collate([dataset[index] for index in indices])


def begin_worker_pass(terms: tuple[int, int, int, int] | None) -> None:
    """Give a persistent worker the seed and epoch in `terms`, unless it has them."""
    global _current_pass
    if terms is None or terms == _current_pass:
        return
    worker: Any = get_worker_info()
    current = _current_pass = WorkerPass(*terms)
    _seed_worker((current.seed, current.epoch), current.rank)
    if _current_init is not None and _current_init.generators is not None:
        _current_init.generators.restore()
    send_epoch(with_method("set_epoch", [worker.dataset]), current.seed, current.epoch)


def before_worker_batch(batch_seed: int, terms: tuple[int, int, int, int] | None, first_index: list[Any]) -> None:
    """Runs in a worker before it loads a batch. A persistent one learns of a new pass from its `terms`."""
    begin_worker_pass(terms)
    worker: Any = get_worker_info()
    init = _current_init
    if init is None:  # the loader has put a `worker_init_fn` of its own in place of ours
        seed_globals(batch_seed)
    else:
        _seed_batch(batch_seed, init.generators, worker.dataset, init.collate, first_index)


@dataclasses.dataclass
class _WorkerInit:
    previous: Callable[[int], None] | None
    collate: Callable[[Any], Any]
    rank: int | None
    # None outside a `DistributedLoader`.
    terms: WorkerPass | None
    # Whether the global generators follow the worker's seed, and so differ by rank.
    reseed: bool
    # Those to seed for each batch.
    generators: OwnGenerators | None = None

    def __call__(self, worker_id: int) -> None:
        global _current_pass, _current_init
        _current_pass = self.terms
        _current_init = self
        worker: Any = get_worker_info()
        # Torch's seed differs by worker and epoch, but is the same on ranks that were seeded alike.
        base = (worker.seed,) if self.terms is None else (self.terms.seed, self.terms.epoch)
        seed = _seed_worker(base, self._rank())
        if self.reseed:
            seed_globals(seed)
        if self.terms is None:
            _seed_own_generators(worker.dataset, self.collate, seed)
        else:
            send_small_tensors_inline()
        if self.generators is not None:
            self.generators.start_over()
        if self.previous is not None:
            self.previous(worker_id)

    def _rank(self) -> int:
        return global_rank() if self.rank is None else self.rank

    def __reduce__(self) -> tuple[Any, ...]:
        # A spawned worker has no process group, so a rank that is known by now travels with it.
        fields = vars(self) | {"rank": self._rank() if has_group() else self.rank}
        return _WorkerInit, tuple(fields.values())


def init_sending_inline(previous: Callable[[int], None] | None, worker_id: int) -> None:
    """The `worker_init_fn` for workers that keep torch's seeds."""
    send_small_tensors_inline()
    if previous is not None:
        previous(worker_id)


def _seed_own_generators(dataset: Any, collate: Callable[[Any], Any], seed: int) -> None:
    if isinstance(dataset, IterableDataset):
        OwnGenerators([collate], streams=[dataset]).seed(seed)
        return
    generators = OwnGenerators([dataset, collate])
    generators.seed(seed)
    generators.bring_out(lambda: _load_one(dataset, collate, [0]))


def _users_own_init(loader: DataLoader[Any]) -> Callable[[int], None] | None:
    own = loader.worker_init_fn
    return own.previous if isinstance(own, _WorkerInit) else own


def prepare_workers(
    loader: DataLoader[Any], terms: WorkerPass, reseed: bool = True, generators: OwnGenerators | None = None
) -> None:
    """Seed the workers that `loader` starts next, before its own `worker_init_fn` runs."""
    loader.worker_init_fn = _WorkerInit(
        _users_own_init(loader), loader.collate_fn, terms.rank, terms, reseed, generators
    )


def auto_add_worker_init_fn(loader: object, rank: int | None = None) -> None:
    """Give `loader`'s workers distinct torch, NumPy and `random` streams for each rank, worker and epoch.

    >>> loader = DataLoader(range(4), num_workers=2)
    >>> auto_add_worker_init_fn(loader)

    That includes the generators that its dataset, transforms and `collate_fn` own. A `DistributedLoader` needs none of
    this.

    Args:
        loader: It is changed in place. A `worker_init_fn` that it has still runs, afterwards.
        rank: By default this process's rank when the workers start.
    """
    found = layers(loader)
    if not found:
        raise ReloaderTypeError(f"Expected a DataLoader or a wrapper around one, got a {type(loader).__name__}.")
    inner = found[-1]
    inner.worker_init_fn = _WorkerInit(_users_own_init(inner), inner.collate_fn, rank, terms=None, reseed=True)
