"""The code of a `step` that gives an output a row for each sample."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from reloader._outputs import is_a_split, tree

_ARRAYS = (torch.Tensor, np.ndarray)


def advice_for(output: Any, batch: Any, size: int | None, call: str | None) -> str:
    """`call` is the code that has given `output`, or None if that was the user's own `step`."""
    if not size:
        return ""
    parts = _usable_parts(output, "out", "", batch, size) or _as_batch_value(batch, size)
    if len(parts) == 1:
        (code,) = parts.values()
    else:
        code = "{" + ", ".join(f"{name!r}: {part}" for name, part in parts.items()) + "}"
    is_cut_evenly = ".unflatten(" in code or ".reshape(" in code
    caveat = " If samples differ in their number of rows, split them into a list." if is_cut_evenly else ""
    if call is None:
        return f"{caveat} Where `out` is what your step returns now, return: {code}"
    if len(parts) == 1:
        body = code.replace("out", call, 1)
    else:
        body = f"(lambda out: {code})({call})"
    return f"{caveat} This works: step=lambda model, batch: {body}"


def _usable_parts(value: Any, code: str, name: str, batch: Any, size: int) -> dict[str, str]:
    """By name, the code for each part of `value` that has rows, or can be given some."""
    if isinstance(value, _ARRAYS):
        with_rows = _with_rows(value, code, batch, size)
        return {} if with_rows is None else {name: with_rows}
    if type(value) in (list, tuple) and len(value) == size and _are_samples(value):
        if _look_like_fields(value):
            return {name: f"[{{'value': each}} for each in {code}]"}
        return {name: f"list({code})"}
    found: dict[str, str] = {}
    for key, access, part in _parts(value, code):
        found |= _usable_parts(part, access, f"{name}.{key}".lstrip("."), batch, size)
    return found


def _look_like_fields(items: Any) -> bool:
    return all(isinstance(item, _ARRAYS) and item.shape[:1] == (len(items),) for item in items)


def _are_samples(items: Any) -> bool:
    return type(items) is list or is_a_split(items) or all(isinstance(item, str) for item in items)


def _with_rows(array: Any, code: str, batch: Any, size: int) -> str | None:
    if not array.ndim:
        return None
    if isinstance(array, torch.Tensor) and array.layout is not torch.strided:
        return f"{code}.to_dense()" if len(array) == size else None
    starts = getattr(batch, "ptr", None)
    if isinstance(starts, torch.Tensor) and isinstance(array, torch.Tensor) and starts[-1] == len(array) != size:
        return f"[{{'nodes': each}} for each in {code}.split(batch.ptr.diff().tolist())]"
    if len(array) == size:
        return f"{code}.filled()" if isinstance(array, np.ma.MaskedArray) else code
    is_divisible = len(array) > 0 and not len(array) % size
    if array.shape[1:2] == (size,):
        return None if is_divisible and size > 1 else f"{code}.swapaxes(0, 1)"  # it could be either
    if is_divisible:
        each = len(array) // size
        if isinstance(array, torch.Tensor):
            return f"{code}.unflatten(0, (-1, {each}))"
        return f"{code}.reshape(-1, {each}, *{array.shape[1:]})"
    return None


def _as_batch_value(batch: Any, size: int) -> dict[str, str]:
    """The last resort: each sample gets its batch's whole output."""
    return {"": f"[{{'of its batch': out}}] * len({_first_column(batch, 'batch', size) or 'batch'})"}


def _first_column(value: Any, code: str, size: int) -> str | None:
    """The code for a part of a batch that is as long as the batch is large."""
    if isinstance(value, _ARRAYS):
        return code if value.shape[:1] == (size,) else None
    if type(value) in (list, tuple) and len(value) == size and not _look_like_fields(value):
        return code
    columns = (_first_column(part, access, size) for _, access, part in _parts(value, code))
    return next(filter(None, columns), None)


def _parts(value: Any, code: str) -> Iterator[tuple[Any, str, Any]]:
    """The key, code and value of each part of a container."""
    node = tree.container_node(type(value))
    if node is not None:
        for key, part in tree.children(value, node[0]):
            yield key, f"{code}.{key}" if node[0] in ("dataclass", "namedtuple") else f"{code}[{key!r}]", part
