"""Reaching into a loader's worker processes."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch._utils import ExceptionWrapper
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torch.utils.data._utils import worker as torchs_worker
from torch.utils.data.dataloader import _DatasetKind

from reloader._loaders.keys import Key
from reloader._loaders.sending import widen_pipe

# The exception that is being handled, in a form that can leave a worker.
WorkerError = ExceptionWrapper


class Message(list[Any]):
    """A key that calls `function(*args)` in the worker which unpickles it, and there becomes `key`.

    It is also a list of the indices, for workers that are threads and unpickle nothing.
    """

    __slots__ = ("_call",)

    def __init__(self, key: Key, indices: list[Any], function: Callable[..., None], *args: object) -> None:
        super().__init__(indices)
        self._call = key, function, args

    def __reduce__(self) -> tuple[Any, ...]:
        return _deliver, self._call


def _deliver(key: Key, function: Callable[..., None], args: tuple[object, ...]) -> Key:
    if get_worker_info() is not None:
        function(*args)
    return key


def set_worker_seed(seed: int) -> None:
    """Change what `get_worker_info().seed` reads in this worker."""
    object.__setattr__(get_worker_info(), "seed", seed)


@contextlib.contextmanager
def outside_any_worker() -> Iterator[None]:
    """Make `get_worker_info()` give None in this block, so that a dataset does not split itself by worker."""
    info = torchs_worker._worker_info
    torchs_worker._worker_info = None
    try:
        yield
    finally:
        torchs_worker._worker_info = info


class PassWatcher(Protocol):
    """Follows the passes that a worker makes over its stream."""

    def before_pass(self, dataset: Any) -> None: ...

    def before_first_batch(self) -> None: ...

    def fetch(self, load: Callable[[], Any]) -> Any:
        """Give `load()`, which raises `StopIteration` at the stream's end."""


def watch_passes(watcher: PassWatcher) -> None:
    """Call this in a worker's `worker_init_fn`. A persistent worker makes a new fetcher for each pass."""
    create_fetcher = _DatasetKind.create_fetcher
    worker: Any = get_worker_info()

    def create_watched(kind: int, dataset: Any, *others: Any) -> Any:
        if dataset is not worker.dataset:  # the stream has a loader of its own inside
            return create_fetcher(kind, dataset, *others)
        watcher.before_pass(dataset)
        fetcher = create_fetcher(kind, dataset, *others)
        fetch = fetcher.fetch
        fetcher.fetch = lambda key: watcher.fetch(lambda: fetch(key))
        watcher.before_first_batch()
        return fetcher

    _DatasetKind.create_fetcher = staticmethod(create_watched)  # type: ignore[method-assign]


def in_its_workers(loader: DataLoader[Any], dataset: object, items: Callable[[Any], Iterator[Any]]) -> Iterator[Any]:
    """What `items(dataset)` yields in each of `loader`'s workers, from one after the other, pinned as it pins."""
    if not (loader.num_workers or loader.pin_memory):
        return items(dataset)
    names = ("num_workers", "prefetch_factor", "pin_memory", "multiprocessing_context", "timeout")
    task_loader = DataLoader(
        _Errand(dataset, items),
        batch_size=None,
        collate_fn=unchanged,
        worker_init_fn=_InitWithDataset(loader.worker_init_fn),
        generator=torch.Generator(torch.get_default_device()),
        **{name: getattr(loader, name) for name in names},
    )
    batches = iter(task_loader)
    widen_pipe(batches)
    return batches


class _Errand(IterableDataset[Any]):
    def __init__(self, dataset: object, items: Callable[[Any], Iterator[Any]]) -> None:
        self.dataset = dataset
        self._items = items

    def __iter__(self) -> Iterator[Any]:
        return self._items(self.dataset)


class _InitWithDataset:
    """Runs the user's `worker_init_fn`, which expects to find its own dataset in `get_worker_info()`."""

    def __init__(self, init: Callable[[int], None] | None) -> None:
        self._init = init

    def __call__(self, worker_id: int) -> None:
        worker: Any = get_worker_info()
        object.__setattr__(worker, "dataset", worker.dataset.dataset)
        if self._init is not None:
            self._init(worker_id)


def unchanged[Result](value: Result) -> Result:
    return value
