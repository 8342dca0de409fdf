"""`concat_outputs` and `gather`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from reloader._errors import ReloaderTypeError, ReloaderValueError
from reloader._outputs import tree
from reloader._outputs.joining import inverse, join_columns
from reloader._outputs.pooling import Pool
from reloader._outputs.rows import Rows
from reloader._ranks import Channel, Group, shared

Indices = Sequence[Any] | torch.Tensor | np.ndarray


def concat_outputs(batches: Iterable[Any]) -> Any:
    """Join per-batch outputs into one output of the same structure. No batches give None.

    >>> concat_outputs([{"y": torch.tensor([1, 2]), "name": ["a", "b"]}, {"y": torch.tensor([3]), "name": ["c"]}])
    {'y': tensor([1, 2, 3]), 'name': ['a', 'b', 'c']}

    Dicts, tuples and dataclasses are structure. A tensor or array has one row per sample and a list one item per
    sample. Tensors whose other dimensions vary become a list of per-sample tensors.

    Args:
        batches: One output for each batch, all of one structure.
    """
    if isinstance(batches, (Mapping, str, torch.Tensor, np.ndarray)) or not isinstance(batches, Iterable):
        raise ReloaderTypeError(f"Expected a list of per-batch outputs, got a {type(batches).__name__}.")
    rows = Rows()
    for batch in batches:
        rows.add(batch)
        if batch is None:
            rows.schema.adopt({(): ("none", "")}, "in one batch", "in another")
    if rows.schema.layout is None:
        return rows.empty and tree.unflatten(*rows.empty)
    rows.schema.require_settled()
    return tree.unflatten(rows.schema.layout, join_columns([rows.columns]))


class _Header(NamedTuple):
    """What every rank learns of one rank's data, also if the rows go to one rank alone."""

    # None if it has no rows.
    has_indices: bool | None
    empty: tuple[tree.Layout, dict[tree.Path, Any]] | None
    device_types: dict[tree.Path, str]


def gather(data: Any, *, indices: Indices | None = None, dst: int | None = None, group: "Group | None" = None) -> Any:
    """Join every rank's `data` as `concat_outputs` does.

    >>> gather({"y": torch.tensor([30, 10]), "name": ["c", "a"]}, indices=[3, 1])
    {'y': tensor([10, 30]), 'name': ['a', 'c']}

    Tensors come back detached, on the device that they went in on.

    Args:
        data: This rank's rows. Sizes may differ, and a rank with nothing passes None.
        indices: One for each row, by which the rows are sorted. Without them they come in rank order.
        dst: The only rank that gets the result. The others get None.
        group: The process group or one-dimensional `DeviceMesh`, by default the whole job.
    """
    channel = Channel.of(group)
    rows = Rows()
    own_devices: dict[tree.Path, torch.device] = {}

    def prepare() -> tuple[_Header, Any]:
        keys = None if indices is None else _as_array(indices)
        rows.add(data, None if keys is None or data is None else len(keys))
        for column in rows.columns.values():
            column[0] = _detached(column[0])
        if not rows.count:
            return _Header(None, rows.empty, {}), None
        own_devices.update(_devices(rows))
        device_types = {path: device.type for path, device in own_devices.items()}
        return _Header(keys is not None, rows.empty, device_types), keys

    with channel.call("gather"):
        return _gathered(Pool(channel, rows, dst, prepare), channel, own_devices)


def _gathered(pool: Pool, channel: Channel, own_devices: dict[tree.Path, torch.device]) -> Any:
    headers: list[_Header] = pool.headers
    if len({header.has_indices for header in headers} - {None}) > 1:
        raise shared(
            ReloaderValueError("Only some ranks passed indices= to gather. Pass them on every rank that has rows.")
        )
    # An idle rank has no tensor to go by.
    kinds = {path: kind for header in headers for path, kind in header.device_types.items()}
    for part in pool.parts:
        for path, kind in kinds.items():
            device = own_devices.get(path) or channel.own_device(kind)
            part[path] = [tree.to_device(chunk, device) for chunk in part.get(path, ())]
    keys = [each for each in pool.keys if each is not None]
    columns = pool.join(inverse(np.argsort(np.concatenate(keys), kind="stable")) if keys else None)
    if not pool.has_result:
        return None
    if pool.schema.layout is None:
        return next((tree.unflatten(*header.empty) for header in headers if header.empty), None)
    return tree.unflatten(pool.schema.layout, columns)


def _detached(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.detach() if value.requires_grad else value
    if type(value) is list and set(map(type, value)) <= {str, int, float}:
        return value
    if any(isinstance(leaf, torch.Tensor) and leaf.requires_grad for leaf in tree.leaves(value)):
        return tree.map_parts(value, _detached)
    return value


def _as_array(indices: Indices) -> "np.ndarray[Any, Any]":
    if isinstance(indices, torch.Tensor):
        indices = indices.cpu().numpy()
    try:
        keys = np.asarray(indices)
    except ValueError as error:
        raise ReloaderValueError(
            "indices= must be a flat sequence. Collect each batch's with +=, not append."
        ) from error
    if keys.ndim != 1 or keys.dtype == object:
        raise ReloaderValueError(f"indices= must be a flat sequence with one index a row, but has shape {keys.shape}.")
    return keys


def _devices(rows: Rows) -> dict[tree.Path, torch.device]:
    """The device of each column whose tensors are not on the CPU."""
    found = {
        path: tree.device_of(chunk[0] if type(chunk) is list else chunk) for path, (chunk,) in rows.columns.items()
    }
    return {path: device for path, device in found.items() if device is not None and device.type != "cpu"}
