"""A column of outputs as plain tensors, from which any rows can be read without the others."""

import json
from typing import Any

import numpy as np
import torch

from reloader._errors import ReloaderTypeError
from reloader._outputs import plain, tree
from reloader._outputs.dense import bytes_of
from reloader._outputs.joining import Integers


def encode_column(column: Any, where: str) -> dict[str, Any]:
    kind = _kind(column)
    if kind is not None:
        data = torch.from_numpy(bytes_of(column))
        return {"form": "dense", "type": kind, "shape": list(column.shape[1:]), "data": data}
    if not isinstance(column, list):  # an array of objects
        return _items("arrays", [_json(column[row : row + 1], where) for row in range(len(column))])
    _refuse_metadata(column, where)
    kind = _kind(column[0])
    if kind is not None and all(_kind(item) == kind and item.ndim == column[0].ndim for item in column):
        shapes = torch.tensor([tuple(item.shape) for item in column], dtype=torch.int64, device="cpu")
        return {**_items("ragged", [bytes_of(item).data for item in column]), "type": kind, "shapes": shapes}
    return _items("json", [_json(item, where) for item in column])


def decode_column(stored: dict[str, Any], total: int, rows: Integers) -> Any:
    """A copy of `rows`, out of a column of `total` rows."""
    data = stored["data"].numpy()
    if stored["form"] == "dense":
        picked = data.reshape(total, len(data) // total).take(rows, axis=0)
        return _typed(picked.reshape(-1), stored["type"], [len(rows), *stored["shape"]])
    bounds = stored["bounds"].numpy()
    items = [data[start:stop] for start, stop in zip(bounds[rows].tolist(), bounds[rows + 1].tolist())]
    if stored["form"] == "ragged":
        shapes = stored["shapes"].numpy()[rows].tolist()
        return [_typed(item.copy(), stored["type"], shape) for item, shape in zip(items, shapes)]
    values = plain.decode(json.loads(b"[" + b",".join(items) + b"]"))
    return np.concatenate(values) if stored["form"] == "arrays" else values


def _refuse_metadata(items: list[Any], where: str) -> None:
    for leaf in tree.leaves(items[0]):
        if isinstance(leaf, torch.Tensor) and type(leaf) is not torch.Tensor and vars(leaf):
            raise ReloaderTypeError(
                f"Cannot store {where}: its {type(leaf).__name__}s would lose their {', '.join(vars(leaf))}. Return "
                "item.as_subclass(torch.Tensor) for each, and what else you need as plain values beside it."
            )


def row_shape(column: Any) -> list[int] | None:
    return None if isinstance(column, list) else list(column.shape[1:])


def _kind(value: Any) -> str | None:
    """The dtype of a tensor or array whose memory is all there is to it."""
    if isinstance(value, torch.Tensor) and value.layout is torch.strided:
        return str(value.dtype)
    if isinstance(value, np.ndarray) and value.dtype.kind not in "OVT":
        return value.dtype.str
    return None


def _typed(memory: Any, kind: str, shape: list[int]) -> Any:
    if not kind.startswith("torch."):
        return memory.view(kind).reshape(shape)
    return plain.tensor_from_bytes(memory, kind, shape)


def _json(value: Any, where: str) -> bytes:
    return json.dumps(plain.encode(value, where), separators=(",", ":")).encode()


def _items(form: str, items: list[Any]) -> dict[str, Any]:
    bounds = np.cumsum([0, *map(len, items)], dtype=np.int64)
    data = np.frombuffer(bytearray().join(items), np.uint8)
    return {"form": form, "bounds": torch.from_numpy(bounds), "data": torch.from_numpy(data)}
