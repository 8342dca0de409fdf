"""Turning nested data into one buffer of bytes and back. Tensors and arrays travel beside the pickle, not in it."""

import io
import math
import pickle
import struct
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from reloader._devices import is_plain_tensor

Bytes = npt.NDArray[np.uint8]
# An integer dtype of each width, as which values of any dtype can be moved.
WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_ALIGN = 16
_HUGE_BYTES = 4 << 20
_SMALL_BYTES = 16 << 10


def encode(data: object) -> torch.Tensor:
    """One CPU tensor of bytes: the number of pieces, their sizes, the pickle, and each tensor's memory."""
    stream = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []
    _Pickler(stream, protocol=5, buffer_callback=buffers.append).dump(data)
    pieces: list[Any] = [stream.getbuffer(), *(buffer.raw() for buffer in buffers)]
    header = struct.pack(f"<{len(pieces) + 1}q", len(pieces), *map(len, pieces))
    padded = [part for piece in (header, *pieces) for part in (piece, bytes(-len(piece) % _ALIGN))]
    if sum(map(len, pieces)) < _HUGE_BYTES:
        return torch.frombuffer(bytearray().join(padded), dtype=torch.uint8)
    return torch.from_numpy(np.concatenate([np.frombuffer(part, np.uint8) for part in padded]))


def empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """`torch.empty`. Large CPU tensors come from NumPy, which asks for huge pages and so is much faster to fill."""
    size = math.prod(shape) * dtype.itemsize
    if size < _HUGE_BYTES or device.type != "cpu":
        return torch.empty(shape, dtype=dtype, device=device)
    return torch.from_numpy(np.empty(size, np.uint8)).view(dtype).view(shape)


def decode(buffer: "np.ndarray[Any, Any]") -> Any:
    """The data that `encode` was given. Its tensors are on the CPU, and share `buffer`'s memory."""
    view = buffer.data
    (count,) = struct.unpack_from("<q", view)
    start = 0
    pieces = []
    for size in (8 * (count + 1), *struct.unpack_from(f"<{count}q", view, 8)):
        pieces.append(view[start : start + size])
        start += size + -size % _ALIGN
    return pickle.loads(pieces[1], buffers=pieces[2:])


def materialized(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor` with its values at hand: a `DTensor` whole, which takes all its ranks, or an awaited result."""
    if type(tensor) is torch.Tensor:
        return tensor
    for method in ("full_tensor", "wait"):
        if type(tensor).__module__.startswith("torch.distributed") and hasattr(tensor, method):
            tensor = getattr(tensor, method)()
    return tensor


def tensor_bytes(tensor: torch.Tensor) -> "np.ndarray[Any, Any]":
    """The memory of a dense tensor of any dtype, without a copy if it is contiguous and on the CPU."""
    tensor = materialized(tensor)
    try:
        values = tensor.numpy(force=True)
    except TypeError:  # NumPy lacks the dtype
        values = tensor.detach().resolve_conj().resolve_neg().view(WORDS[tensor.element_size()]).numpy(force=True)
    return values.ravel().view(np.uint8)


class Chunks(list[Any]):
    """Tensors, arrays and lists. A list of like tensors among them is sent as one tensor, and arrives as it was."""

    def __reduce__(self) -> tuple[Any, ...]:
        return list, ([_LikeTensors(chunk) if _are_like_tensors(chunk) else chunk for chunk in self],)


class _LikeTensors(list[torch.Tensor]):
    def __reduce__(self) -> tuple[Any, ...]:
        return _split, (torch.cat(self), [item.shape[0] for item in self])


def _are_like_tensors(items: object) -> bool:
    """Whether they are small, and differ only in their first dimension."""
    if type(items) is not list or len(items) < 2 or not all(map(is_plain_tensor, items)):
        return False
    if any(item.is_quantized or not item.ndim for item in items):
        return False
    if sum(item.nbytes for item in items) > _SMALL_BYTES * len(items):
        return False
    return len({(item.dtype, item.device, tuple(item.shape)[1:]) for item in items}) == 1


def _split(joined: torch.Tensor, lengths: list[int]) -> list[torch.Tensor]:
    return list(torch.split_with_sizes_copy(joined, lengths))  # type: ignore[func-returns-value, call-overload]


class _Pickler(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, torch.Tensor) and obj.layout is torch.strided and not (obj.is_nested or obj.is_quantized):
            if _is_of_another_library(type(obj)):
                return _subclass_tensor, (obj.as_subclass(torch.Tensor), type(obj), vars(obj))
            return _tensor, (pickle.PickleBuffer(tensor_bytes(obj).data), obj.dtype, tuple(obj.shape))
        return NotImplemented


def _is_of_another_library(cls: type) -> bool:
    """Whether `cls` is a subclass that adds to a tensor's own memory, such as an image with its metadata."""
    has_own_memory = cls.__torch_dispatch__ is torch.Tensor.__torch_dispatch__  # type: ignore[attr-defined]
    return has_own_memory and cls.__module__.partition(".")[0] != "torch" and "<locals>" not in cls.__qualname__


def _subclass_tensor(values: torch.Tensor, cls: type[torch.Tensor], attributes: dict[str, Any]) -> torch.Tensor:
    tensor = values.as_subclass(cls)
    vars(tensor).update(attributes)
    return tensor


def _tensor(memory: Any, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    if not len(memory):
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(memory, dtype=dtype).view(shape)
