"""Recording which indices went into each batch."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from torch.utils.data import BatchSampler

from reloader._errors import ReloaderTypeError
from reloader._loaders.coverage import Coverage
from reloader._loaders.keys import Key, indices_of


class Cycle(NamedTuple):
    """How a sampler that never restarts is cut into passes."""

    batches: int
    drawn_ahead: int


class IndexBatchSamplerWrapper:
    """A batch sampler that remembers what it yields: `seen_batch_indices[k]` belongs to batch k of the current pass.

    >>> tracked = IndexBatchSamplerWrapper([[4, 2], [7]])
    >>> next(iter(tracked)), tracked.seen_batch_indices
    ([4, 2], [[4, 2]])

    It is lazy, and forwards `len` and every other attribute. With workers the record runs ahead of the batches.
    """

    # False for `batch_size=None`, where an item may be a single key.
    _batched = True
    _cycle: Cycle | None = None
    _coverage: Coverage | None = None
    # What is still to be checked, and before which batch of a pass.
    _check: Callable[[], None] | None = None
    _check_before = -1

    def __new__(cls, batch_sampler: object = None, **batching: Any) -> "IndexBatchSamplerWrapper":
        looks_stock = type(batch_sampler) is not BatchSampler and hasattr(batch_sampler, "drop_last") and not batching
        if looks_stock and cls is IndexBatchSamplerWrapper:
            return super().__new__(_OfCustomBatches)
        return super().__new__(cls)

    def __init__(self, batch_sampler: Iterable[Key], **batching: Any) -> None:
        if batching:  # Lightning rebuilds a batch sampler by calling its class as if it were `BatchSampler`
            batch_sampler = BatchSampler(batch_sampler, **batching)
        if not isinstance(batch_sampler, Iterable):
            raise ReloaderTypeError(f"Expected a batch sampler to track, but {batch_sampler!r} is not iterable.")
        self._tracked: Any = batch_sampler
        self._seen: list[list[Any]] = []

    @property
    def seen_batch_indices(self) -> list[list[Any]]:
        if self._cycle is None:
            return self._seen
        return self._seen[: self._cycle.batches]

    def __iter__(self) -> Iterator[Key]:
        self._seen = []
        return self._record(iter(self._tracked), self._seen)

    def _record(self, keys: Iterator[Key], seen: list[list[Any]]) -> Iterator[Key]:
        cycle = self._cycle
        check_before = self._check_before
        for key in keys:
            if len(seen) == check_before and self._check is not None:
                self._check()
                self._check = None
            if isinstance(key, Iterator):
                key = list(key)
            if cycle is not None and len(seen) == cycle.batches + cycle.drawn_ahead:
                del seen[: cycle.batches]
            seen.append(indices_of(key, self._batched))
            yield key
        if self._coverage is not None:
            self._coverage.require(len(seen), sum(map(len, seen)))

    def __len__(self) -> int:
        return len(self._tracked)

    def __getattr__(self, name: str) -> Any:
        if name == "_tracked" or name.startswith("__"):  # unpickling asks before `_tracked` is set
            raise AttributeError(name)
        return getattr(self._tracked, name)


class _OfCustomBatches(IndexBatchSamplerWrapper):
    def __init__(self, batch_sampler: Iterable[Key], **batching: Any) -> None:
        if batching:
            raise ReloaderTypeError(
                "Rebuilding this tracked loader would lose its own batch sampler. To use it in a Trainer, pass "
                "reloader.distribute(loader, 'predict')."
            )
        super().__init__(batch_sampler)


def tracker(source: Iterable[Key], batched: bool) -> IndexBatchSamplerWrapper:
    tracked = IndexBatchSamplerWrapper(source)
    tracked._batched = batched
    return tracked


def set_pass(tracked: IndexBatchSamplerWrapper, cycle: Cycle | None, coverage: Coverage | None) -> None:
    """Tell a tracker where its passes end, and what each must cover."""
    tracked._cycle = cycle
    tracked._coverage = coverage


def check_long_passes(tracked: IndexBatchSamplerWrapper, batches: int, check: Callable[[], None]) -> None:
    """Have a tracker call `check` when a pass goes beyond so many `batches`, until that has once returned."""
    tracked._check = check
    tracked._check_before = batches


def untracked(source: Any) -> Any:
    if isinstance(source, IndexBatchSamplerWrapper):
        return source._tracked
    return source
