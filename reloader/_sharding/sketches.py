"""A running checksum of a stream, which tells other samples apart but not rounding or the time of day.

Whole numbers and text are hashed. Floats and images are summed under weights, and count only for as long as the hashed
part has not varied: where ids or labels show the same samples, they may differ by augmentation.
"""

import contextlib
import itertools
import math
import os
import struct
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from reloader._loaders import attributes, has_method
from reloader._sharding.summaries import GOLDEN_RATIO

_DEPTH = 6
_MOST_FIELDS = 32
# How many values of a long list or array are looked at, for each sample and for a collated batch.
_VALUES_A_SAMPLE = 32
_VALUES_A_BATCH = 1024
_SMALL_ARRAY = 1024
_TOLERANCE = 1e-4
# Seconds since 1970 that may be a clock's, and the same in smaller units.
_TIMES = [(1.7e9 * 1000**power, 3e9 * 1000**power) for power in range(4)]
_WEIGHTS = np.arange(1, 4097) * GOLDEN_RATIO % 1 * 2 - 1


class Tally(NamedTuple):
    """What is compared. Those of several ranks can be added."""

    exact: float = 0
    total: float = 0
    # The square of how far `total` may be off.
    slack: float = 0

    def differs_from(self, other: "Tally") -> bool:
        return self.exact != other.exact or abs(self.total - other.total) > math.sqrt(max(self.slack, other.slack))


class Marks:
    """What one batch adds to a sketch."""

    __slots__ = ("_most", "exact", "size", "slack", "total")

    def __init__(self, samples: Sequence[Any], is_collated: bool = False) -> None:
        """A collated batch is given as the only sample."""
        self.size = len(samples)
        self.exact = 0
        self.total = 0.0
        self.slack = 0.0
        self._most = _VALUES_A_BATCH if is_collated else _VALUES_A_SAMPLE
        with contextlib.suppress(Exception):  # what cannot be read does not count
            self._add(list(samples), _DEPTH)

    def _add(self, column: list[Any], depth: int) -> None:
        """`column` has the same field of each sample."""
        kinds = set(map(type, column))
        if len(kinds) > 1:
            for item in column:
                self._add([item], depth)
        elif column and depth:
            self._add_alike(column, depth - 1)

    def _add_alike(self, column: list[Any], depth: int) -> None:
        first = column[0]
        if type(first) is int:
            self._add_values(_whole_numbers(column))
        elif isinstance(first, (int, float, np.number)):
            self._add_values(np.array(column))
        elif isinstance(first, (torch.Tensor, np.ndarray)):
            self._add_arrays(column)
        elif isinstance(first, (str, os.PathLike)):
            self._hash("\0".join(map(_without_location, map(str, column))).encode(errors="replace"))
        elif isinstance(first, bytes):
            self._hash(b"".join(item[:: len(item) // _VALUES_A_BATCH + 1] for item in column))
        elif isinstance(first, (list, tuple)):
            self._add_sequences(column, depth)
        elif has_method(first, "getpixel"):  # its pixels may not be decoded yet
            self._add([image.size for image in column], depth)
        else:
            fields = column if isinstance(first, Mapping) else list(map(attributes, column))
            for name in itertools.islice(fields[0], _MOST_FIELDS):
                self._add([each.get(name) for each in fields], depth)

    def _add_sequences(self, column: list[Sequence[Any]], depth: int) -> None:
        sizes = list(map(len, column))
        if min(sizes) == max(sizes) <= _MOST_FIELDS and len(set(map(type, column[0]))) > 1:
            for field in zip(*column):
                self._add(list(field), depth)
        else:
            self._add([value for item in column for value in item[:: len(item) // self._most + 1]], depth)

    def _add_arrays(self, column: list[Any]) -> None:
        first = column[0]
        if isinstance(first, torch.Tensor) and not _can_be_read(first):
            return
        if len({(item.shape, item.dtype) for item in column}) > 1 or math.prod(first.shape) > _SMALL_ARRAY:
            for item in column:
                self._add_rows(item[None])
        elif len(column) == 1:
            self._add_rows(first[None])
        else:
            self._add_rows(torch.stack(column) if isinstance(first, torch.Tensor) else np.stack(column))

    def _add_rows(self, rows: Any) -> None:
        is_image = rows.ndim > 2 and rows.dtype in (torch.uint8, np.uint8)  # decoders differ in the last bit
        tolerance = _TOLERANCE
        if isinstance(rows, torch.Tensor):
            rows = rows.as_subclass(torch.Tensor)
            if rows.is_floating_point() and rows.element_size() < 4:
                tolerance = 2 * torch.finfo(rows.dtype).eps
                rows = rows.reshape(len(rows), -1)[:, :: rows[0].numel() // self._most | 1].float()
            rows = rows.numpy(force=True)
        # An odd stride does not keep to one column of an even number.
        values = rows.flat[:: rows.size // (len(rows) * self._most) | 1]
        self._add_values(values.astype(np.float64) if is_image else values, 1e-2 if is_image else tolerance)

    def _add_values(self, values: "np.ndarray[Any, Any]", tolerance: float = _TOLERANCE) -> None:
        kind = values.dtype.kind
        if kind not in "biuf" or not len(values) or _are_times(values):
            return
        if kind != "f":
            self._hash(values.astype("<i8").data)
            return
        values = values[: len(_WEIGHTS)].astype(np.float64)
        values[~(np.abs(values) < 1e100)] = 0
        self.total += float(values @ _WEIGHTS[: len(values)])
        self.slack += float(values @ values) * (4 * tolerance) ** 2

    def _hash(self, data: Any) -> None:
        self.exact = zlib.crc32(data, self.exact)


def _whole_numbers(column: list[int]) -> "np.ndarray[Any, Any]":
    try:
        return np.frombuffer(struct.pack(f"{len(column)}q", *column), np.int64)  # three times as fast
    except struct.error:
        return np.array(column)


def _can_be_read(tensor: torch.Tensor) -> bool:
    """Reading an accelerator's memory would wait for it in every step."""
    return tensor.is_cpu and tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)


def _are_times(values: "np.ndarray[Any, Any]") -> bool:
    first = values.item(0)
    return first > 1e9 and any(least < first < most for least, most in _TIMES)


def _without_location(text: str) -> str:
    """Hosts keep the same file in different places, and a link may be signed anew."""
    if text.startswith(("/", "pipe:", "http")):
        return text.partition("?")[0].rpartition("/")[2]
    return text


class Sketch(NamedTuple):
    """Of a stream's first batches."""

    batches: int = 0
    exact: int = 0
    total: float = 0.0
    slack: float = 0.0
    # The first batch's size and hash, and whether a later one of that size has had another.
    first_size: int = 0
    first_exact: int = 0
    has_varied: bool = False
    first_total: float = 0.0
    first_slack: float = 0.0

    def extended(self, marks: Marks) -> "Sketch":
        first_size = self.first_size if self.batches else marks.size
        first_exact = self.first_exact if self.batches else marks.exact
        # Weights of both signs keep a rounding error that always points one way from adding up.
        weight = (1 + self.batches * GOLDEN_RATIO % 1) * (-1) ** self.batches / 2
        return Sketch(
            self.batches + 1,
            zlib.crc32(marks.exact.to_bytes(4, "little"), self.exact),
            self.total + weight * marks.total,
            self.slack + marks.slack,
            first_size,
            first_exact,
            self.has_varied or (marks.size == first_size and marks.exact != first_exact),
            self.first_total if self.batches else marks.total,
            self.first_slack if self.batches else marks.slack,
        )

    def begins_like(self, other: "Sketch") -> bool:
        if self.has_varied:
            return self.first_exact == other.first_exact
        first = Tally(self.first_exact, self.first_total, self.first_slack)
        return not first.differs_from(Tally(other.first_exact, other.first_total, other.first_slack))

    def parts_from(self, other: "Sketch") -> bool:
        """Whether two streams differ after their first batches, which are compared as they are handed out.

        If even those have other marks, the samples hold something unsteady that `collate_fn` drops, and cannot tell.
        """
        return self.batches != other.batches or (self.begins_like(other) and self.tally.differs_from(other.tally))

    @property
    def tally(self) -> Tally:
        """Differs if the samples do."""
        return Tally(self.exact) if self.has_varied else self.strict_tally

    @property
    def strict_tally(self) -> Tally:
        """Differs also if their augmentation does."""
        return Tally(self.exact, self.total, self.slack)
