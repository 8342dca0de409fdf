"""`all_reduce` over nested data."""

import functools
import math
import numbers
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from reloader._errors import ReloaderTypeError, ReloaderValueError
from reloader._outputs import tree
from reloader._outputs.tree import Layout, Node, Path, show
from reloader._ranks import Channel, Group, require_same, shared, wire

type Op = str | dist.ReduceOp | dist.ReduceOp.RedOpType

_CPU = torch.device("cpu")
_NUMERIC = ("tensor", "array", "scalar")
_NONE: Node = ("none", "")
# Up to this many values of one dtype go through the CPU. More stay on their accelerator, and in the user's group.
_FEW_VALUES = 4096
# Sums of Python's integers below this fit 64 bits. Any other number travels as it is.
_MACHINE_INTEGER = 1 << 47
_OP_NAMES = {"sum": "sum", "mean": "mean", "avg": "mean", "min": "min", "max": "max"}


class _Offer(NamedTuple):
    """What a rank says before any value moves. It is the same on all ranks as a rule, which makes it cheap to share."""

    op: str
    is_weighted: bool
    has_no_samples: bool
    layout: Layout
    # The type of accelerator that its tensors lie on, if the user's group can reduce them there.
    device_type: str | None


class _Values(NamedTuple):
    """What a layout says of a tensor or an array."""

    dtype: torch.dtype
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"({self.dtype}, {self.shape})"


class _Leaf(NamedTuple):
    path: Path
    shape: tuple[int, ...]
    # None if this rank adds nothing.
    value: Any
    # The ranks that add something.
    holders: tuple[int, ...]


def all_reduce(
    data: Any, op: Op = "sum", *, weight: float | torch.Tensor | None = None, group: "Group | None" = None
) -> Any:
    """Reduce nested tensors, arrays and numbers over the ranks, matched by key. The input is not changed.

    >>> all_reduce({"loss": torch.tensor(0.5), "errors": 3}, "mean", weight=10)
    {'loss': tensor(0.5000), 'errors': 3.0}

    Args:
        data: What to reduce. A key that some ranks lack is reduced over the others.
        op: "sum", "mean" (or "avg"), "min", "max" or a `ReduceOp`.
        weight: This rank's sample count, which makes a mean exact. A rank of weight 0 is ignored by every op.
        group: The process group or one-dimensional `DeviceMesh`, by default the whole job.
    """
    return reduce_result("all_reduce", lambda: data, op, weight, group)


def reduce_result(call: str, compute: Callable[[], Any], op: Op, weight: object, group: "Group | None") -> Any:
    """`all_reduce` of `compute()`. If that raises on any rank, this raises on all."""
    channel = Channel.of(group)
    with channel.call(call):
        return _Reduction(channel, compute, op, weight).result()


def reduce_op_name(op: Op) -> str:
    """One of "sum", "mean", "min" or "max", from such a name or a `ReduceOp`."""
    if isinstance(op, str):
        if op.lower() in _OP_NAMES:
            return _OP_NAMES[op.lower()]
    elif isinstance(op, (dist.ReduceOp, dist.ReduceOp.RedOpType)):
        for name, meaning in _OP_NAMES.items():
            if hasattr(dist.ReduceOp, name.upper()) and op == getattr(dist.ReduceOp, name.upper()):
                return meaning
    raise ReloaderValueError(f"Unknown reduction {op!r}. Use 'sum', 'mean', 'min' or 'max'.")


class _Reduction:
    def __init__(self, channel: Channel, compute: Callable[[], Any], op: Op, weight: object) -> None:
        self._channel = channel
        self._offers = channel.share(lambda: self._offer(compute(), op, weight))
        self._own = self._offers[channel.rank]
        self._op = self._own.op
        require_same([each.op for each in self._offers], "the reduction", "Pass the same op on every rank.")
        require_same([each.is_weighted for each in self._offers], "passing a weight", "Pass one on every rank.")
        self._is_weighted_mean = self._op == "mean" and self._own.is_weighted
        # Without samples anywhere, sums, minima and maxima are taken as they are, and means are NaN.
        self._counted = tuple(rank for rank, each in enumerate(self._offers) if not each.has_no_samples)
        self._totals: dict[tuple[int, ...], float] = {}

    def _offer(self, data: object, op: Op, weight: object) -> _Offer:
        layout, self._leaves = tree.flatten(data, _describe, lists_are_leaves=False)
        for path, node in layout.items():
            if node[0] == "other":
                raise ReloaderTypeError(
                    f"Cannot reduce {show(path, 'data')}, a {node[1]}. Pass tensors, numeric arrays and numbers."
                )
        self._weight = _checked_weight(weight)
        devices = [leaf.device for leaf in self._leaves.values() if isinstance(leaf, torch.Tensor) and not leaf.is_cpu]
        self._device = devices[0] if devices and self._channel.has_backend_for(devices[0]) else None
        device_type = None if self._device is None else self._device.type
        return _Offer(reduce_op_name(op), weight is not None, self._weight == 0, layout, device_type)

    def result(self) -> Any:
        layout = _union(self._offers)
        results = {}
        batches = defaultdict(list)
        for path, (kind, detail) in layout.items():
            if (kind, detail) == ("number", "other"):
                results[path] = self._reduce_odd_number(self._leaf(path, ()))
            elif kind == "number":
                batches[torch.int64 if detail == "int" else torch.float64, True].append(self._leaf(path, ()))
            elif kind in _NUMERIC:
                batches[detail.dtype, detail.shape == ()].append(self._leaf(path, detail.shape))
        for (dtype, _), batch in batches.items():
            for leaf, value in zip(batch, self._reduce_tensors(batch, dtype)):
                results[leaf.path] = _like(value, layout[leaf.path][0], self._leaves.get(leaf.path))
        # This rank's own key order and classes, where it has them.
        containers = {path: node for path, node in self._own.layout.items() if node[0] in tree.CONTAINERS}
        return tree.unflatten({**self._own.layout, **layout, **containers}, results)

    @functools.cached_property
    def _all_alike(self) -> bool:
        return all(each is self._own for each in self._offers)

    def _leaf(self, path: Path, shape: tuple[int, ...]) -> _Leaf:
        holders = self._counted or tuple(range(self._channel.size))
        if self._all_alike:
            return _Leaf(path, shape, self._leaves[path], holders)
        holders = tuple(rank for rank in holders if self._offers[rank].layout.get(path, _NONE) != _NONE)
        return _Leaf(path, shape, self._leaves[path] if self._channel.rank in holders else None, holders)

    def _total(self, holders: tuple[int, ...]) -> float:
        """What a mean over `holders` is divided by."""
        if self._weight is None:
            return len(holders)
        if holders not in self._totals:
            own = self._weight if self._channel.rank in holders else 0
            total = self._channel.reduce(torch.tensor([own], dtype=torch.float64, device=_CPU), "sum")
            self._totals[holders] = total.item()
        return self._totals[holders]

    def _reduce_odd_number(self, leaf: _Leaf) -> Any:
        """Reduce a number that no tensor holds exactly, such as a huge integer or a fraction."""
        weight = 1 if self._weight is None else self._weight
        pairs = [pair for pair in self._channel.exchange((leaf.value, weight)) if pair[0] is not None]
        if self._op == "mean":
            total = sum(weight for _, weight in pairs)
            return sum(value * weight for value, weight in pairs) / total if total else math.nan
        values = [value for value, _ in pairs]
        if self._op == "sum":
            return sum(values)
        if not values or any(value != value for value in values):
            return math.nan
        return min(values) if self._op == "min" else max(values)

    def _reduce_tensors(self, batch: list[_Leaf], dtype: torch.dtype) -> list[torch.Tensor]:
        """Reduce leaves of one dtype in one collective."""
        sizes = [math.prod(leaf.shape) for leaf in batch]
        are_scalars = batch[0].shape == ()
        is_exact = not (dtype.is_floating_point or dtype.is_complex)
        device = self._device_for(sum(sizes), is_exact)
        if is_exact:
            wide = torch.float64 if self._is_weighted_mean else torch.int64
        elif device == _CPU and (self._is_weighted_mean or are_scalars):
            wide = torch.promote_types(dtype, torch.float64)
        else:
            wide = torch.promote_types(dtype, torch.float32)
        buffer = self._combined(_packed(batch, wide, _neutral(self._op, wide), device))
        if self._op == "mean":
            buffer = self._divided(buffer.double() if is_exact else buffer, batch, sizes)
        if not (is_exact and self._op in ("sum", "mean")):
            buffer = buffer.to(dtype)
        if are_scalars:
            return list(buffer.unbind())
        return [part.view(leaf.shape) for part, leaf in zip(buffer.split(sizes), batch)]

    def _device_for(self, values: int, is_exact: bool) -> torch.device:
        """Alike on all ranks. Not every accelerator has float64, which a mean of integers needs."""
        stays = values > _FEW_VALUES and not (is_exact and self._op == "mean")
        if stays and self._device and all(each.device_type == self._own.device_type for each in self._offers):
            return self._device
        return _CPU

    def _combined(self, buffer: torch.Tensor) -> torch.Tensor:
        op = self._op
        if self._is_weighted_mean:
            buffer *= self._weight or 0
        if op in ("sum", "mean"):
            return self._channel.reduce(buffer, "sum")
        if not buffer.is_floating_point():
            return self._channel.reduce(buffer, op)
        # Backends differ in what they make of NaN, so it travels as a flag.
        flags = buffer.isnan().to(buffer.dtype) * (1 if op == "max" else -1)
        buffer, flags = self._channel.reduce(torch.stack([buffer, flags]), op)
        return buffer.masked_fill(flags != 0, math.nan)

    def _divided(self, buffer: torch.Tensor, batch: list[_Leaf], sizes: list[int]) -> torch.Tensor:
        totals = [self._total(leaf.holders) for leaf in batch]
        if len(set(totals)) == 1:
            return buffer.div_(totals[0])
        for part, total in zip(buffer.split(sizes), totals):
            part.div_(total)
        return buffer


def _describe(leaf: object) -> Node:
    if isinstance(leaf, torch.Tensor) and leaf.layout is torch.strided:
        return "tensor", _Values(leaf.dtype, tuple(leaf.shape))
    if isinstance(leaf, (np.ndarray, np.generic)) and leaf.dtype.kind in "biufc":
        dtype = torch.from_numpy(np.empty(0, leaf.dtype.newbyteorder("="))).dtype
        kind = "array" if isinstance(leaf, np.ndarray) else "scalar"
        return kind, _Values(dtype, leaf.shape)
    if leaf is None:
        return _NONE
    if isinstance(leaf, float):
        return "number", "float"
    if isinstance(leaf, int) and abs(leaf) < _MACHINE_INTEGER:
        return "number", "int"
    if isinstance(leaf, numbers.Number):
        return "number", "other"
    return "other", type(leaf).__name__


def _checked_weight(weight: Any) -> float | None:
    if weight is None:
        return None
    if isinstance(weight, numbers.Real) or getattr(weight, "shape", None) in ((), (1,)):
        value = weight.item() if hasattr(weight, "item") else weight
        if 0 <= value < math.inf:
            return value
    raise ReloaderValueError(f"weight must be one number, 0 or more, such as a sample count. It is {weight!r}.")


def _union(offers: list[_Offer]) -> Layout:
    """Every rank's paths. Ranks with samples must agree wherever they overlap."""
    offers = sorted(offers, key=lambda offer: offer.has_no_samples)
    layout = dict(offers[0].layout)
    for offer in offers[1:]:
        if offer.layout == layout:
            continue
        counts = not offer.has_no_samples or offers[0].has_no_samples
        for path, node in offer.layout.items():
            known = layout.get(path, _NONE)
            if known == _NONE:
                layout[path] = node
            elif node not in (known, _NONE) and (counts or node[0] in tree.CONTAINERS):
                layout[path] = _unified(known, node, path)
    return layout


def _unified(one: Node, other: Node, path: Path) -> Node:
    """What two ranks' leaves become together. A sum that starts from `0` is a number until its first batch."""
    (kind, detail), (other_kind, other_detail) = sorted([one, other], key=lambda node: node[0] != "number")
    if kind == other_kind == "number":
        return "number", "other" if "other" in (detail, other_detail) else "float"
    if kind == "number" and other_kind in _NUMERIC and other_detail.shape == ():
        if other_detail.dtype.is_floating_point:
            return other_kind, other_detail
        return other_kind, _Values(torch.float64 if detail == "float" else torch.int64, ())
    if kind in _NUMERIC and other_kind in _NUMERIC and detail.shape == other_detail.shape:
        return kind, _Values(torch.promote_types(detail.dtype, other_detail.dtype), detail.shape)
    raise shared(
        ReloaderValueError(
            f"Cannot reduce {show(path, 'data')}: it is {tree.show_node(one)} on one rank and {tree.show_node(other)} "
            "on another. Give it one shape on every rank, or use reloader.gather."
        )
    )


def _neutral(op: str, dtype: torch.dtype) -> float:
    """The value that does not change the result of `op`."""
    if op == "min":
        return torch.iinfo(dtype).max if dtype is torch.int64 else math.inf
    if op == "max":
        return torch.iinfo(dtype).min if dtype is torch.int64 else -math.inf
    return 0


def _packed(batch: list[_Leaf], dtype: torch.dtype, neutral: float, device: torch.device) -> torch.Tensor:
    """This rank's values of the leaves in `batch`, in a new flat tensor."""
    if batch[0].shape == () and device == _CPU:
        return torch.tensor([_number(leaf.value, neutral) for leaf in batch], dtype=dtype, device=_CPU)
    parts = []
    for leaf in batch:
        value = leaf.value
        if value is None:
            value = torch.full(leaf.shape, neutral, dtype=dtype, device=device)
        elif not isinstance(value, torch.Tensor):
            value = torch.from_numpy(np.array(value, dtype=np.asarray(value).dtype.newbyteorder("=")))
        parts.append(wire.materialized(value).detach().to(device).to(dtype).reshape(-1))
    return torch.cat(parts, out=wire.empty((sum(map(len, parts)),), dtype, device))


def _number(value: Any, neutral: float) -> Any:
    if value is None:
        return neutral
    if isinstance(value, torch.Tensor):
        return wire.materialized(value).item()
    return value.item() if isinstance(value, (np.ndarray, np.generic)) else value


def _like(value: torch.Tensor, kind: str, original: object) -> Any:
    """`value` as the kind of thing that went in."""
    if kind == "number":
        return value.item()
    if kind == "array":
        return value.cpu().numpy()
    if kind == "scalar":
        return value.cpu().numpy()[()]
    if isinstance(original, torch.Tensor) and original.device != value.device:
        return tree.moved(value, original.device)
    return value
