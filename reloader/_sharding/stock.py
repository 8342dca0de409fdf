"""The orders of torch's own samplers, computed from a seed and not drawn."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch.utils import data

from reloader._errors import ReloaderValueError
from reloader._loaders import STOCK_SAMPLERS
from reloader._random import derive_seed
from reloader._sharding.orders import Computed, Listed, Order
from reloader._sharding.permutation import Integers, permutation, uniform


def iterates_like(sampler: object, cls: type[Iterable[Any]]) -> bool:
    return isinstance(sampler, cls) and type(sampler).__iter__ is cls.__iter__


def is_stock(sampler: object) -> bool:
    return any(iterates_like(sampler, cls) for cls in STOCK_SAMPLERS)


def computed_order(sampler: Any, seed: int, any_order: bool = False) -> Order | None:
    """The order of one of torch's own samplers, or None for any other. With `any_order` a plain shuffle is skipped."""
    if iterates_like(sampler, data.SequentialSampler):
        return Computed(len(sampler.data_source), _identity)
    if iterates_like(sampler, data.DistributedSampler):
        size = len(sampler.dataset)
        if sampler.shuffle and not any_order:
            return Computed(size, permutation(size, seed))
        return Computed(size, _identity)
    if iterates_like(sampler, data.RandomSampler):
        return _random(sampler, seed, any_order)
    if iterates_like(sampler, data.SubsetRandomSampler):
        return _shuffled(sampler.indices, seed)
    if iterates_like(sampler, data.WeightedRandomSampler):
        return _weighted(sampler, seed)
    return None


def _random(sampler: data.RandomSampler, seed: int, any_order: bool) -> Computed:
    size = len(sampler.data_source)
    draws = sampler.num_samples
    if sampler.replacement:
        return Computed(draws, lambda positions: (uniform(positions, seed) * size).astype(np.int64))
    if draws > size:
        return Computed(draws, lambda positions: _laps(positions, size, seed))
    if any_order and draws == size:
        return Computed(draws, _identity)
    return Computed(draws, permutation(size, seed))


def _shuffled(keys: Any, seed: int) -> Order:
    shuffle = permutation(len(keys), seed)
    if isinstance(keys, torch.Tensor) and keys.ndim == 1:
        keys = keys.numpy(force=True)
    if isinstance(keys, np.ndarray) and keys.ndim == 1:
        return Computed(len(keys), lambda positions: keys[shuffle(positions)])
    return Listed(keys).arranged(len(keys), shuffle)


def _identity(positions: Integers) -> Integers:
    return positions


def _laps(positions: Integers, size: int, seed: int) -> Integers:
    """One permutation after another."""
    laps, values = np.divmod(positions, size)
    for lap in np.unique(laps).tolist():
        values[laps == lap] = permutation(size, derive_seed(seed, "lap", lap))(values[laps == lap])
    return values


def _weighted(sampler: data.WeightedRandomSampler, seed: int) -> Computed:
    weights = np.asarray(torch.as_tensor(sampler.weights, device="cpu"), np.float64)
    draws = sampler.num_samples
    bounds = np.cumsum(weights)
    if not (len(weights) and weights.min() >= 0 and 0 < bounds[-1] < np.inf):
        raise ReloaderValueError("The sampler's weights must be finite, 0 or more, and not all 0.")
    if sampler.replacement:

        def look_up(positions: Integers) -> Integers:
            points = uniform(positions, seed) * bounds[-1]
            rising = np.argsort(points)  # searching in order keeps the bounds in the cache
            found = np.empty(len(points), np.int64)
            found[rising] = np.searchsorted(bounds, points[rising], side="right")
            return found

        return Computed(draws, look_up)
    if draws > np.count_nonzero(weights):
        raise ReloaderValueError(
            f"The sampler draws {draws} samples without replacement, but only {np.count_nonzero(weights)} have a "
            "weight above 0. Lower its num_samples."
        )
    # Each sample waits an exponential time at its own rate, and the first to arrive are drawn.
    with np.errstate(divide="ignore", invalid="ignore"):
        waits = -np.log1p(-uniform(np.arange(len(weights)), seed)) / weights
    return Computed(draws, np.argsort(waits)[:draws].__getitem__)
