"""The one description of a loader: its wrappers, the loader inside them, its batch samplers and its sampler."""

import dataclasses
import enum
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils import data
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, Sampler

from reloader._caching import cached
from reloader._loaders.coverage import Coverage
from reloader._loaders.keys import Key, is_batch
from reloader._loaders.memory import holds_running_generator, private_copy
from reloader._loaders.objects import ARRAYS, CONTAINERS, attributes, has_method, held, is_a, length, walk
from reloader._loaders.tracking import untracked
from reloader._random import RandomState, seed_globals

STOCK_ATTRIBUTES = frozenset(vars(DataLoader(data.TensorDataset(torch.zeros(1, device="cpu")))))
STOCK_SAMPLERS = (
    data.SequentialSampler,
    data.RandomSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
    data.DistributedSampler,
)
_ITERATION = ("__iter__", "__len__", "__getattribute__", "_get_iterator", "_index_sampler", "_auto_collation")


class Kind(enum.Enum):
    """Whose code turns the sampler's keys into batches."""

    STOCK = "torch's alone"
    CUSTOM = "a subclass's or a wrapper's"


@dataclasses.dataclass(frozen=True, eq=False)
class LoaderParts:
    """What `describe` finds in a loader."""

    # Outermost first.
    wrappers: tuple[Any, ...]
    loader: DataLoader[Any]
    kind: Kind
    # What torch reads. A subclass may show something else as its `.dataset`.
    dataset: Any
    # What yields the keys that the loader turns into batches, one for one.
    source: Any
    # The batch samplers, from `source` inwards.
    batch_samplers: tuple[Any, ...]
    # The one sampler inside them, or None if there is not one.
    sampler: Any
    # What yields one epoch's keys: `source`, or what that repeats without end.
    epoch_source: Any

    @property
    def outermost(self) -> Any:
        return self.wrappers[0] if self.wrappers else self.loader

    @property
    def name(self) -> str:
        return type(self.outermost).__name__

    @property
    def is_stream(self) -> bool:
        return isinstance(self.dataset, IterableDataset)

    @property
    def is_endless(self) -> bool:
        return self.epoch_source is not self.source

    @property
    def batched(self) -> bool:
        """False for `batch_size=None`, where a key may name a single sample."""
        return self.loader.batch_sampler is not None

    @property
    def source_attribute(self) -> str:
        return "batch_sampler" if self.batched else "sampler"

    @property
    def drawn_ahead(self) -> int:
        """How many keys torch draws for its workers in advance."""
        return self.loader.num_workers * (self.loader.prefetch_factor or 0)

    @property
    def has_stock_batching(self) -> bool:
        return all(type(each) is BatchSampler for each in self.batch_samplers)

    def coverage(self) -> Coverage | None:
        """What a pass must cover in predict mode. None where the user has written the keys out, or torch makes them."""
        if self.is_stream or (self.batch_samplers and self.has_stock_batching):
            return None
        if type(self.source) in (list, tuple, range, *STOCK_SAMPLERS) and type(self.loader) is DataLoader:
            return None
        if not self.batch_samplers:
            return Coverage(self.source, None, self.dataset, self.batched)
        return Coverage(self.batch_samplers[-1], self.sampler, self.dataset, self.batched)


def describe(obj: object, thorough: bool = False) -> LoaderParts | None:
    """The parts of a `DataLoader`, or of a wrapper around exactly one. None for anything else.

    A sampler that holds no other is taken to yield indices. With `thorough` a private copy is drawn from, to be sure.
    """
    found = layers(obj)
    if not found:
        return None
    *wrappers, loader = found
    dataset = vars(loader).get("dataset", loader.dataset)
    stock = not wrappers and _iterates_as_stock(type(loader))
    batched = loader.batch_sampler is not None
    source = untracked(loader.batch_sampler if batched else loader.sampler)
    batch_samplers, sampler = _samplers(loader, source, dataset, thorough)
    epoch_source = source
    if not _iterates_as_stock(type(loader)) and not has_method(source, "__len__"):
        epoch_source = _repeated(source, [*batch_samplers[1:], sampler, *held(source)], length(loader))
    return LoaderParts(
        wrappers=tuple(wrappers),
        loader=loader,
        kind=Kind.STOCK if stock else Kind.CUSTOM,
        dataset=dataset,
        source=source,
        batch_samplers=tuple(batch_samplers),
        sampler=sampler,
        epoch_source=epoch_source,
    )


def is_dataloader(obj: object) -> bool:
    """Whether `obj` is a working `DataLoader`, and not a wrapper that claims to be one."""
    return is_a(obj, DataLoader) and "batch_sampler" in vars(obj)


def layers(obj: object) -> list[Any]:
    """`obj`, each wrapper inside it, and last the one loader that they wrap. Empty if there is no such loader."""
    if is_dataloader(obj):
        return [obj]
    # For each object that leads to a loader, the longest way there.
    inward: dict[int, list[Any]] = {}
    loaders = []
    for each in walk([obj], _wrapped):
        if is_dataloader(each):
            loaders.append(each)
            inward[id(each)] = [each]
        elif paths := [inward[id(inner)] for inner in _wrapped(each) if id(inner) in inward]:
            inward[id(each)] = [each, *max(paths, key=len)]
    if len(loaders) != 1:
        return []
    return inward.get(id(obj), [])


def innermost(obj: object) -> Any:
    """The one loader that `obj` wraps, or else `obj`."""
    found = layers(obj)
    if found:
        return found[-1]
    return obj


def _wrapped(obj: object) -> list[object]:
    if is_dataloader(obj) or not has_method(obj, "__iter__") or is_a(obj, (*CONTAINERS, *ARRAYS)):
        return []
    return [inner for inner in held(obj) if has_method(inner, "__iter__")]


@cached
def _iterates_as_stock(cls: type) -> bool:
    own_dataset = hasattr(cls, "dataset")
    return not own_dataset and all(getattr(cls, name, None) is getattr(DataLoader, name) for name in _ITERATION)


def _samplers(loader: DataLoader[Any], source: Any, dataset: object, thorough: bool) -> tuple[list[Any], Any]:
    """The batch samplers from `source` inwards, and the one sampler inside them."""

    def inside(holder: Any) -> list[object]:
        if is_a(holder, STOCK_SAMPLERS):
            return []
        return [untracked(value) for value in held(holder) if _is_sampler(value, holder, loader, dataset)]

    def makes_batches(sampler: Any) -> bool:
        if is_a(sampler, BatchSampler) or thorough or inside(sampler):
            return yields_batches(sampler, dataset)
        return False

    batch_samplers: list[Any] = []
    current = source
    # What stands in the loader's `batch_sampler` is one, whatever it looks like.
    while (not batch_samplers and loader.batch_sampler is not None) or makes_batches(current):
        batch_samplers.append(current)
        if type(current) is BatchSampler:
            return batch_samplers, current.sampler
        found = inside(current)
        # It may keep its inner batch sampler's sampler at hand as well.
        inner = [one for one in found if not any(one is each for other in found for each in held(other))]
        if not inner and type(attributes(current).get("sampler")) is range:
            inner = [current.sampler]
        if len(inner) != 1 or any(inner[0] is outer for outer in batch_samplers):
            return batch_samplers, None
        current = inner[0]
    return batch_samplers, current


def _is_sampler(value: object, holder: object, loader: DataLoader[Any], dataset: object) -> bool:
    if value is loader.sampler or isinstance(value, Sampler):
        return True
    if value is dataset or value is loader or not has_method(value, "__iter__") or isinstance(value, Iterator):
        return False
    if is_a(value, (list, *ARRAYS)):  # indices, if they stand where torch puts the sampler
        return value is attributes(holder).get("sampler")
    return not has_method(value, "__getitem__") and not is_a(value, CONTAINERS)


def _repeated(source: object, candidates: list[object], steps: int | None) -> object:
    """What an endless `source` repeats: the candidate that is as long as the loader."""
    if steps is not None:
        for candidate in candidates:
            if length(candidate) == steps:
                return candidate
    return source


def yields_batches(sampler: Iterable[Key], dataset: object) -> bool:
    """Whether `sampler` yields batches of indices. Where its class does not tell, a private copy is drawn from."""
    if isinstance(sampler, BatchSampler):
        return True
    if type(sampler) in STOCK_SAMPLERS:
        return False
    if type(sampler) in (list, tuple, range, *ARRAYS):
        return is_batch(next(iter(sampler), None))
    trial = private_copy(sampler, share=[dataset])
    if (trial is sampler and isinstance(sampler, Iterator)) or holds_running_generator(sampler, [dataset]):
        return "batch_size" in attributes(sampler)  # drawing would use up what the user's own sampler has
    with RandomState():
        seed_globals(0)
        return is_batch(next(iter(trial), None))
