"""Summaries of samples, which tell different samples apart but not rounding or the time of day."""

import itertools
import math
import os
import time
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from reloader._loaders import has_method
from reloader._ranks import wire
from reloader._sharding.digests import leaves

# For each leaf by its path, a hash of its text, or its `_Sums` as a list.
Summary = dict[str, Any]

_MOST_LEAVES = 64
_ROUNDING = 1e-4
_SMALLEST = 1e-5
# Whole numbers beyond this may be file times, which differ a little between hosts.
_LARGE = 1e9
_HOUR = 3600
GOLDEN_RATIO = (5**0.5 - 1) / 2


class _Sums(NamedTuple):
    """Of a leaf's numbers. Stored states hold them in this order."""

    # Relative, and 0 where the numbers must be equal.
    tolerance: float
    size: int
    total: float
    magnitude: float
    squares: float
    by_position: float


def summarize(sample: object, max_elements: int | None = None) -> Summary:
    """With `max_elements`, a larger array is represented by an evenly spaced grid of at most that many elements."""
    found = itertools.islice(leaves(_prepared(sample)), _MOST_LEAVES)
    return {path: summary for path, leaf in found if (summary := _summary(_subsample(leaf, max_elements))) is not None}


def _subsample(leaf: Any, max_elements: int | None) -> Any:
    if max_elements is None or not isinstance(leaf, (np.ndarray, torch.Tensor)):
        return leaf
    while math.prod(leaf.shape) > max_elements:
        longest_axis = int(np.argmax(leaf.shape))
        leaf = leaf[(*[slice(None)] * longest_axis, slice(None, None, 2))]
    return leaf


def _prepared(value: Any, depth: int = 4) -> Any:
    """`value` with images and lists of numbers as arrays, and paths as text."""
    if isinstance(value, os.PathLike):
        return str(value)
    if isinstance(value, (np.ndarray, np.generic, torch.Tensor)) or not depth:
        return value
    if has_method(value, "getpixel"):
        return np.asarray(value)
    if isinstance(value, Mapping):
        return {name: _prepared(part, depth - 1) for name, part in value.items()}
    if isinstance(value, (list, tuple)):
        if len(value) > _MOST_LEAVES // 4 and set(map(type, value)) in ({int}, {float}):
            return np.array(value, np.float64)
        return [_prepared(part, depth - 1) for part in value[:_MOST_LEAVES]]
    return value


def _summary(leaf: Any) -> int | list[float] | None:
    if isinstance(leaf, str) and os.path.isabs(leaf):  # hosts may keep the same file in different places
        leaf = os.path.basename(leaf)
    if isinstance(leaf, (str, bytes)):
        return zlib.crc32(repr(leaf).encode())
    tolerance = _ROUNDING
    if isinstance(leaf, torch.Tensor):
        leaf = wire.materialized(leaf).detach().cpu()
        if leaf.is_floating_point():
            tolerance = max(_ROUNDING, 2 * torch.finfo(leaf.dtype).eps)
            leaf = leaf.double()
        if leaf.is_quantized:
            leaf = leaf.int_repr()
        leaf = leaf.numpy(force=True)
    values = np.asarray(leaf)
    if values.dtype.kind not in "biufc":
        return zlib.crc32(repr(values.tolist()).encode())
    return _summary_of_numbers(values, tolerance)


def _summary_of_numbers(values: "np.ndarray[Any, Any]", tolerance: float) -> list[float] | None:
    is_whole = values.dtype.kind in "biu"
    is_image = values.dtype == np.uint8 and values.ndim > 1  # decoders differ in the last bit
    values = np.nan_to_num(values.real.astype(np.float64), nan=0, posinf=0, neginf=0).clip(-1e100, 1e100)
    magnitudes = np.abs(values)
    if values.size and _is_the_time(values.min()) and _is_the_time(values.max()):
        return None
    if is_whole and not is_image and magnitudes.max(initial=0) < _LARGE:
        tolerance = 0
    by_position = values.ravel() * (np.arange(1, values.size + 1) * GOLDEN_RATIO % 1)
    sums = _Sums(
        tolerance,
        values.size,
        total=float(values.sum()),
        magnitude=float(magnitudes.sum()),
        squares=float(np.square(values).sum()),
        by_position=float(by_position.sum()),
    )
    return list(sums)


def _is_the_time(value: float) -> bool:
    """Whether `value` is about now, in seconds or a fraction of them."""
    now = time.time()
    return any(abs(value / 1000**power - now) < _HOUR for power in range(4))


def differing(one: Summary, other: Summary) -> list[str]:
    """The paths that both have, with values that differ by more than rounding."""
    return [path for path in one if path in other and not _are_close(one[path], other[path])]


def _are_close(one: object, other: object) -> bool:
    if isinstance(one, list) and isinstance(other, list):
        return _sums_are_close(_Sums(*one), _Sums(*other))
    return one == other


def _sums_are_close(one: _Sums, other: _Sums) -> bool:
    tolerance = max(one.tolerance, other.tolerance)
    slack = tolerance * one.magnitude
    slack_of_squares = 2 * tolerance * one.squares
    if tolerance:  # values near 0 have rounding errors that are not relative
        slack += _SMALLEST * math.sqrt(one.size)
        slack_of_squares += 2 * _SMALLEST * (one.magnitude + _SMALLEST)
    return (
        one.size == other.size
        and abs(one.total - other.total) <= slack
        and abs(one.squares - other.squares) <= slack_of_squares
        and abs(one.by_position - other.by_position) <= slack + 1e-9 * one.magnitude
    )


def steady(summaries: list[Summary]) -> Summary:
    """The leaves that were the same each time that one sample was loaded."""
    first, *others = summaries
    unsteady = {path for other in others for path in (*differing(first, other), *(first.keys() - other.keys()))}
    return {path: value for path, value in first.items() if path not in unsteady}


def is_relabeled(samples: list[Summary], expected: list[Summary]) -> bool:
    """Whether the samples are those that are `expected`, by an array that is larger than any field that differs."""

    def get_size(summary: object) -> int:
        return _Sums(*summary).size if isinstance(summary, list) else 1

    def has_equal_input(sample: Summary, other: Summary) -> bool:
        changed = differing(sample, other)
        # A field that is equal in all samples, such as an attention mask, does not identify one.
        distinctive = {path for each in samples for path in differing(sample, each)}
        equal_sizes = [get_size(sample[path]) for path in distinctive & other.keys() if path not in changed]
        return max(equal_sizes, default=0) > max((get_size(sample[path]) for path in changed), default=0)

    return all(map(has_equal_input, samples, expected))


def batches_differ(one: Summary, other: Summary) -> bool:
    """Whether two batches hold other samples. Floats may differ by augmentation if whole numbers show the same ones."""
    paths = differing(one, other)
    if any(_is_exact(one[path]) for path in paths):
        return True
    return bool(paths) and not any(map(_are_varied_whole_numbers, one.values()))


def _is_exact(summary: object) -> bool:
    return not isinstance(summary, list) or not _Sums(*summary).tolerance


def _are_varied_whole_numbers(summary: object) -> bool:
    if not isinstance(summary, list):
        return False
    sums = _Sums(*summary)
    are_all_equal = sums.total**2 == sums.size * sums.squares
    return not sums.tolerance and not are_all_equal
