"""Recognising what a loader's samplers do."""

import copy
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import BatchSampler, DistributedSampler

from reloader._loaders import (
    Key,
    LoaderParts,
    assign,
    attributes,
    holds_running_generator,
    indices_of,
    is_batch,
    length,
    private_copy,
)
from reloader._random import RandomState, seed_globals
from reloader._sharding.stock import is_stock, iterates_like

_TRIAL_SAMPLES = 61


def plain_batching(parts: LoaderParts) -> BatchSampler | None:
    """The loader's batch sampler, if all it does is to cut its sampler's order into equal batches."""
    source = parts.epoch_source
    if not isinstance(source, BatchSampler) or not {"sampler", "batch_size", "drop_last"} <= attributes(source).keys():
        return None
    if iterates_like(source, BatchSampler):
        return source
    if parts.loader.batch_size is None:
        return None
    # The loader has chosen this class for itself, so it may well do what torch's does.
    keys = list(range(3 * source.batch_size + 1, 0, -1))
    trial = private_copy(source, share=[parts.dataset, source.sampler])
    trial.sampler = keys
    try:
        with RandomState():
            if list(trial) == list(BatchSampler(keys, source.batch_size, source.drop_last)):
                return source
    except Exception:
        return None
    return None


def unsplit(sampler: "DistributedSampler[Any]", dataset: object, of_batches: bool) -> Iterable[Key] | None:
    """A sampler that gives all of `sampler`'s ranks' samples once, or None if it does more than split them.

    One that yields batches counts only with `of_batches`.
    """
    size = length(getattr(sampler, "dataset", dataset)) or 0
    is_resized = abs(getattr(sampler, "total_size", size) - size) >= sampler.num_replicas
    whole = _on_one_rank(sampler, size)
    if is_stock(sampler):
        return None if is_resized else whole
    if holds_running_generator(sampler, [dataset]):
        return None

    def only_splits(trial: Iterable[Key], count: int) -> bool:
        keys = _drawn(trial, dataset)
        if not (keys and _has_each_once(keys, count)):
            return False
        if is_batch(keys[0]):
            return of_batches
        return not is_resized

    # Most go by their dataset's length alone, so a short one tells at once.
    if size > _TRIAL_SAMPLES and only_splits(_shortened(sampler), _TRIAL_SAMPLES):
        return whole
    if only_splits(whole, size):
        return whole
    if of_batches:
        return _all_shares(sampler, dataset, size)
    return None


def _all_shares(sampler: "DistributedSampler[Any]", dataset: object, size: int) -> "_AllShares | None":
    every = _AllShares(sampler)
    keys = _drawn(every, dataset)
    if keys and is_batch(keys[0]) and sum(map(len, keys)) == size:
        return every
    return None


def _shortened(sampler: "DistributedSampler[Any]") -> "DistributedSampler[Any]":
    short = _on_one_rank(sampler, _TRIAL_SAMPLES)
    assign(short, {"dataset": range(_TRIAL_SAMPLES)})
    return short


def _on_one_rank(sampler: "DistributedSampler[Any]", size: int) -> "DistributedSampler[Any]":
    whole = copy.copy(sampler)
    assign(whole, {"rank": 0, "num_replicas": 1, "num_samples": size, "total_size": size})
    return whole


def _drawn(sampler: Iterable[Key], dataset: object) -> list[Key]:
    try:
        with RandomState():
            seed_globals(0)
            return [key for key in private_copy(sampler, share=[dataset])]  # noqa: C416 (`list` would call `len`)
    except Exception:
        return []


def _has_each_once(keys: list[Key], size: int) -> bool:
    """What is split may be samples, of which a last batch may be dropped, or whole batches."""
    indices = keys
    if type(keys[0]) is not int:
        indices = [index for key in keys for index in indices_of(key, batched=False)]
    largest_batch = max(len(indices_of(key, batched=False)) for key in keys[:8])
    is_complete = len(keys) == size or 0 <= size - len(indices) < largest_batch
    return is_complete and len(set(indices)) == len(indices)


class _AllShares:
    """Every rank's batches of a sampler that pads its shares in its own way, without the repeats."""

    def __init__(self, sampler: "DistributedSampler[Any]") -> None:
        self.sampler = sampler
        self._lengths: dict[int, int] = {}

    def __iter__(self) -> Iterator[Key]:
        shares = [copy.copy(self.sampler) for _ in range(self.sampler.num_replicas)]
        for rank, share in enumerate(shares):
            assign(share, {"rank": rank})
        seen: set[int] = set()
        for batches in itertools.zip_longest(*shares, fillvalue=[]):
            for batch in batches:
                if not is_batch(batch):
                    raise TypeError("it yields single indices")
                new = [index for index in dict.fromkeys(indices_of(batch, batched=True)) if index not in seen]
                seen.update(new)
                if new:
                    yield new

    def __len__(self) -> int:
        if self.sampler.epoch not in self._lengths:
            self._lengths = {self.sampler.epoch: sum(1 for _ in self)}
        return self._lengths[self.sampler.epoch]


def shuffles_with_generator(sampler: object) -> bool:
    """Whether `sampler` is one of torch's random samplers, or modelled on `RandomSampler`, and has a generator."""
    own = attributes(sampler)
    like_stock = is_stock(sampler) or {"data_source", "replacement"} <= own.keys()
    return like_stock and isinstance(own.get("generator"), torch.Generator)


def with_own_generator(sampler: Any) -> Any:
    """A copy of `sampler` whose generator can be seeded without touching the user's."""
    new = copy.copy(sampler)
    new.generator = torch.Generator(sampler.generator.device)
    return new
