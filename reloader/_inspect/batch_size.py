"""The number of samples in a batch."""

import dataclasses
import itertools
import numbers
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from reloader._caching import cached
from reloader._errors import ReloaderTypeError, ReloaderValueError, ReloaderWarning

_Tensor = torch.Tensor
_MAX_DEPTH = 64
# A sequence that begins with this many numbers or strings holds samples, whatever follows.
_MOST_FIELDS = 16
# More like records than this are samples, whatever they hold.
_MOST_VIEWS = 3
_registered: dict[type, Callable[[Any], int]] = {}
_warned: set[tuple[str, ...]] = set()


def _graph_size(graph: Any) -> int:
    """A sampled subgraph says how many seed nodes or links it was drawn for. Any other graph is one sample."""
    for store in graph.stores:
        if "input_id" in store:
            return len(store["input_id"])
        if "batch_size" in store:
            return store["batch_size"]
    return 1


# Other libraries' batches, by module and class. A class that was never imported cannot occur.
_FOREIGN: dict[tuple[str, str], Callable[[Any], int | None]] = {
    ("torch_geometric.data", "Batch"): lambda batch: batch.num_graphs,
    ("torch_geometric.data.data", "BaseData"): _graph_size,
    ("tensordict", "TensorDictBase"): lambda batch: batch.batch_size[0] if batch.batch_size else None,
    ("pandas", "DataFrame"): len,
    ("pandas", "Series"): len,
    ("pyarrow", "Table"): len,
    ("pyarrow", "RecordBatch"): len,
}

# What `_size` returns in place of a size: it has found nothing, only scalars, or sizes that disagree.
_UNKNOWN = -1
_SCALARS = -2
_CONFLICT = -3

# How a type is read. Plain numbers compare faster than an enum's members.
_ARRAY, _SCALAR, _TEXT, _MAPPING, _RECORD, _DATACLASS, _SEQUENCE, _OPAQUE = range(1, 9)
_kinds: dict[type, int | Callable[[Any], int | None]] = {}


def register_batch_type(cls: type, size_fn: Callable[[Any], int]) -> None:
    """Teach `extract_batch_size` that a `cls`, or a subclass, holds `size_fn(batch)` samples.

    >>> class Episodes:
    ...     count = 3
    >>> register_batch_type(Episodes, lambda batch: batch.count)
    >>> extract_batch_size({"episodes": Episodes()})
    3
    """
    if not isinstance(cls, type) or not callable(size_fn) or cls is _Tensor:
        raise ReloaderTypeError(f"Expected a class other than Tensor and a function, got {cls!r} and {size_fn!r}.")
    _registered[cls] = size_fn
    _kinds.clear()


def extract_batch_size(batch: Any, strict: bool = True) -> int:
    """The number of samples in `batch`. It never consumes an iterator.

    >>> extract_batch_size({"image": torch.zeros(4, 3), "name": ["a", "b", "c", "d"], "split": "val"})
    4

    If its parts disagree it raises, naming them; with `strict=False` it warns once and returns the first size.
    """
    if type(batch) is _Tensor:
        return batch.size(0) if batch.ndim else 1
    size = _size(batch, 0)
    if size >= 0:
        return size
    if size == _CONFLICT:
        sizes = list(_sizes(batch, "batch"))
        listing = ", ".join(f"{path} has {size}" for path, size in sizes[:8])
        text = f"The parts of this batch disagree on its size: {listing}."
        if len({size for _, size in sizes}) == 1:
            text = f"This batch could hold a few samples, or a few views of one batch: {listing}."
        if strict:
            raise ReloaderValueError(f"{text} Use strict=False to take the first, or reloader.register_batch_type.")
        paths = tuple(path for path, _ in sizes[:2])
        if paths not in _warned:
            _warned.add(paths)
            warnings.warn(f"{text} Taking {sizes[0][1]}.", ReloaderWarning, stacklevel=2)
        return sizes[0][1]
    if size == _SCALARS:
        return 1
    raise ReloaderTypeError(
        f"Cannot tell the size of a batch of type {type(batch).__name__}: it holds no tensor, array or list of "
        "samples. Pass the size yourself, or teach its class to reloader.register_batch_type(cls, size_fn)."
    )


def first_batch_size(batch: Any) -> int:
    """The first size found in `batch`, or 1 if it has none."""
    size = _size(batch, 0)
    if size == _CONFLICT:
        return next(_sizes(batch, ""))[1]
    if size < 0:
        return 1
    return size


def clear_batch_size(batch: Any) -> int | None:
    """The size of `batch`, if all its parts agree on one."""
    size = _size(batch, 0)
    if size < 0:
        return None
    return size


def _kind(cls: type) -> int | Callable[[Any], int | None]:
    kind: Any = next((_registered[base] for base in cls.__mro__ if base in _registered), None)
    for (module, name), size_fn in _FOREIGN.items():
        if kind is None and issubclass(cls, getattr(sys.modules.get(module), name, ())):
            kind = size_fn
    if kind is None:
        kind = next(kind for kind, matches in _BUILT_IN if matches(cls))
    _kinds[cls] = kind
    return kind


def _subclass_of(*bases: type) -> Callable[[type], bool]:
    return lambda cls: issubclass(cls, bases)


_BUILT_IN: list[tuple[Any, Callable[[type], bool]]] = [
    (_ARRAY, _subclass_of(_Tensor, np.ndarray)),
    (_SCALAR, _subclass_of(numbers.Number, np.bool_)),
    (_TEXT, _subclass_of(str, bytes, type(None))),
    (lambda packed: int(packed.batch_sizes[0]), _subclass_of(PackedSequence)),
    (_MAPPING, _subclass_of(Mapping)),
    (_RECORD, lambda cls: issubclass(cls, tuple) and hasattr(cls, "_fields")),
    (_DATACLASS, dataclasses.is_dataclass),
    (_SEQUENCE, _subclass_of(Sequence)),
    (_OPAQUE, _subclass_of(object)),
]


@cached
def _field_names(cls: Any) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(cls))


def _size(value: Any, depth: int) -> int:
    """One function, since it runs for every batch, and a further call for each container costs 5 to 10 percent."""
    cls = type(value)
    kind = _kinds.get(cls) or _kind(cls)
    parts: Iterable[Any]
    if kind == _MAPPING:
        parts = value.values()
    elif kind == _SEQUENCE:
        if not value:
            return _UNKNOWN
        parts = value
        if type(value[0]) is not _Tensor and _holds_samples(value, depth):
            return _CONFLICT if _could_be_views(value) else len(value)
    elif kind == _ARRAY:
        if not value.ndim:
            return _SCALARS
        return value.size(0) if isinstance(value, _Tensor) else len(value)
    elif kind == _RECORD:
        parts = value
    elif kind == _DATACLASS:
        parts = [getattr(value, name, None) for name in _field_names(cls)]
    elif callable(kind):
        told = kind(value)
        if told is not None:
            return int(told)
        parts = value.values()
    else:
        return _SCALARS if kind == _SCALAR else _UNKNOWN
    if depth > _MAX_DEPTH:
        raise ReloaderValueError(f"This batch contains itself, or is over {_MAX_DEPTH} levels deep, so it has no size.")

    found = _UNKNOWN
    for part in parts:
        if type(part) is _Tensor:
            try:
                size = part.shape[0]
            except (IndexError, RuntimeError):  # a scalar, or a nested tensor
                size = _size(part, depth + 1)
        else:
            size = _size(part, depth + 1)
        if size != found and size != _UNKNOWN:
            if size == _CONFLICT or (size >= 0 and found >= 0):
                return _reconciled(value, kind, depth)
            if found < 0:
                found = size
    if found == _SCALARS and kind == _SEQUENCE:
        return len(value)
    return found


def _holds_samples(sequence: Any, depth: int) -> bool:
    """Whether the items of a sequence are alike in a way that makes them samples and not fields."""
    first = sequence[0]
    kind = _kinds.get(type(first)) or _kind(type(first))
    if kind in (_SCALAR, _TEXT, _OPAQUE):
        kinds = {_kinds.get(cls) or _kind(cls) for cls in set(map(type, itertools.islice(sequence, _MOST_FIELDS)))}
        return kinds <= {_SCALAR, _TEXT, _OPAQUE} and not isinstance(first, Iterator)
    if any(type(item) is not type(first) for item in sequence):
        return False
    if kind == _MAPPING:
        return all(item.keys() == first.keys() for item in sequence)
    if kind == _SEQUENCE:
        if all(not item or isinstance(item[0], numbers.Number) for item in sequence):
            return any(sequence)  # token ids; `default_collate` would have made tensors of fields
        # Uncollated records such as (image, label).
        return len(sequence) > 1 and all(len(set(map(type, item))) > 1 and _has_scalar(item) for item in sequence)
    if callable(kind):
        return kind is _FOREIGN["torch_geometric.data.data", "BaseData"]
    return kind in (_RECORD, _DATACLASS) and len(sequence) > 1


def _could_be_views(records: Any) -> bool:
    """Whether a few like records hold only arrays with one number of rows, as two augmented views of a batch do."""
    if len(records) > _MOST_VIEWS or _kinds.get(type(records[0])) not in (_MAPPING, _RECORD, _DATACLASS):
        return False
    parts = [part for record in records for _, part in _children(record)]
    if any(isinstance(part, (numbers.Number, str)) or getattr(part, "ndim", None) == 0 for part in parts):
        return False
    sizes = {_size(record, 0) for record in records}
    return len(records) > 1 and len(sizes) == 1 and min(sizes) >= 0 and sizes != {len(records)}


def _has_scalar(record: Any) -> bool:
    return any(isinstance(item, (numbers.Number, str)) for item in record)


def _reconciled(container: Any, kind: Any, depth: int) -> int:
    """The size that all parts allow once a list of like items may count as either samples or fields."""
    if kind == _SEQUENCE and all(isinstance(item, (_Tensor, np.ndarray)) for item in container):
        return _CONFLICT
    readings = []
    preferred = []
    settled = False
    for _, part in _children(container):
        size = _size(part, depth + 1)
        options = [size] if size >= 0 else []
        settled |= size >= 0
        if _kinds.get(type(part)) == _SEQUENCE and len(set(map(type, part))) == 1:
            options.append(len(part))
            if _holds_samples(part, depth + 1) and not _could_be_views(part):
                preferred.append(len(part))
            inner = {_size(item, depth + 2) for item in part}
            options += [size for size in inner if size >= 0 and len(inner) == 1]
        if options or size == _CONFLICT:
            readings.append(options)
    agreed = [size for size in preferred + readings[0] if all(size in options for options in readings)]
    if not agreed or (len(set(agreed)) > 1 and not settled):
        return _CONFLICT
    return agreed[0]


def _children(container: Any) -> Iterable[tuple[str, Any]]:
    kind = _kinds[type(container)]
    if kind == _RECORD:
        return zip((f".{name}" for name in container._fields), container)
    if kind == _DATACLASS:
        return ((f".{name}", getattr(container, name, None)) for name in _field_names(type(container)))
    if kind == _SEQUENCE:
        return ((f"[{place}]", part) for place, part in enumerate(container))
    return ((f"[{key!r}]", part) for key, part in container.items())


def _sizes(value: Any, path: str) -> Iterator[tuple[str, int]]:
    """The path and size of each largest part of `value` that has one size."""
    size = _size(value, 0)
    if size == _CONFLICT:
        for step, part in _children(value):
            yield from _sizes(part, path + step)
    elif size >= 0:
        yield path, size
