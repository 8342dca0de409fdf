"""Gathering one round's values, where batches may differ in size or be repeats."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from reloader._errors import ReloaderValueError
from reloader._outputs import tree
from reloader._ranks import Channel
from reloader._sharding import BatchInfo, Sharder

_CALL = "gather_for_metrics"


def gather_real_rows(
    data: Any, info: BatchInfo, sharder: Sharder, gather_all: Callable[[Any], Any], are_objects: bool
) -> Any:
    """Every rank's `data`, in the order of one process. `gather_all` does so where all have full, real batches."""
    channel = sharder.placement().channel
    # A loss is often repeated for the loader's batch size, whatever the batch's own.
    full = sharder.source.batch_size or info.rows
    if not channel.connected and (info.samples == full or sharder.placement().world > 1):
        return gather_all(data)
    if channel.connected and not sharder.options.pads:
        raise ReloaderValueError(f"{_CALL} needs every rank in every step. Leave out pad=False.")
    with channel.call(_CALL):
        sizes = channel.exchange((info.rows, info.samples))
        if set(sizes) == {(full, full)} and sharder.options.group is None:
            return gather_all(data)
        if are_objects and isinstance(data, (list, tuple)):
            data = _Objects(data)
        shares = channel.exchange(_real_rows(data, info.samples, sizes={info.rows, full}))
    joined = _joined([share for share, (_, samples) in zip(shares, sizes) if samples])
    device = tree.device_of(data)
    if device is None:
        return joined
    return tree.to_device(joined, device)


def gather_unequal_rows(data: Any, gather_equal: Callable[[Any], Any]) -> Any:
    """Every rank's tensors, joined. `gather_equal` would hang where their first dimensions differ."""
    channel = Channel.of()
    own = [len(leaf) if isinstance(leaf, torch.Tensor) and leaf.ndim else 1 for leaf in tree.leaves(data)]
    with channel.call("accelerator.gather"):
        rows_by_rank = channel.exchange(own)
    if all(rows == own for rows in rows_by_rank):
        return gather_equal(data)
    rows_by_leaf = zip(*rows_by_rank)
    return tree.map_leaves(data, lambda leaf: _gather_tensor(leaf, next(rows_by_leaf), gather_equal))


def _gather_tensor(
    tensor: torch.Tensor, rows_by_rank: tuple[int, ...], gather_equal: Callable[[torch.Tensor], torch.Tensor]
) -> torch.Tensor:
    most = max(rows_by_rank)
    if min(rows_by_rank) == most:
        return gather_equal(tensor)
    filling = tensor.new_zeros(most - len(tensor), *tensor.shape[1:])
    shares = gather_equal(torch.cat([tensor, filling])).split(most)
    return torch.cat([share[:rows] for share, rows in zip(shares, rows_by_rank)])


class _Objects(list[Any]):
    """One for each sample, whatever they hold."""


def _lists_rows(value: object) -> bool:
    """Whether `value` has an item for each sample, and not for each field."""
    if type(value) not in (list, tuple):
        return type(value) is _Objects
    return not any(isinstance(leaf, (torch.Tensor, np.ndarray)) for leaf in tree.leaves(value))


def _real_rows(value: Any, samples: int, sizes: set[int | None]) -> Any:
    if isinstance(value, torch.Tensor) and not value.ndim:
        return value[None]
    if isinstance(value, (torch.Tensor, np.ndarray)) or _lists_rows(value):
        if len(value) in sizes:
            value = value[:samples]
        if isinstance(value, (list, tuple)):
            return _Objects(value)
        return value
    return tree.map_parts(value, functools.partial(_real_rows, samples=samples, sizes=sizes))


def _joined(shares: list[Any]) -> Any:
    first = shares[0]
    if isinstance(first, torch.Tensor):
        if len(shares) == 1:
            return first
        return torch.cat([share.cpu() for share in shares])
    if isinstance(first, np.ndarray):
        return np.concatenate(shares)
    if _lists_rows(first):
        return [row for share in shares for row in share]
    node = tree.container_node(type(first))
    if node is None:
        return shares
    kind, _ = node
    parts_by_rank = [[part for _, part in tree.children(share, kind)] for share in shares]
    columns = zip(*parts_by_rank)
    return tree.map_parts(first, lambda _: _joined(list(next(columns))))
