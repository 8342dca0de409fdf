"""Tensors and arrays as rows of bytes, so that one piece of code keeps, sends and orders them whatever their dtype."""

import contextlib
import math
import mmap
from typing import Any, NamedTuple

import numpy as np
import torch

from reloader._ranks import wire

Bytes = wire.Bytes
_MAPPED_BYTES = 1 << 16
_BLOCK_BYTES = 8 << 20


class Form(NamedTuple):
    """What each row of a tensor or array is like."""

    dtype: "torch.dtype | np.dtype[Any]"
    shape: tuple[int, ...]

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def typed(self, memory: Bytes) -> "torch.Tensor | np.ndarray[Any, Any]":
        """The rows whose bytes are `memory`, without a copy."""
        if isinstance(self.dtype, torch.dtype):
            return torch.from_numpy(memory).view(self.dtype).view(-1, *self.shape)
        return memory.view(self.dtype).reshape(-1, *self.shape)


def form_of(chunk: object) -> Form | None:
    """None unless `chunk` has some values, in this process's memory, and their bytes are all there is to it."""
    if type(chunk) is torch.Tensor:
        is_dense = chunk.is_cpu and not chunk.is_quantized
    elif type(chunk) is np.ndarray:
        is_dense = not chunk.dtype.hasobject
    else:
        return None
    return Form(chunk.dtype, tuple(chunk.shape)[1:]) if is_dense and chunk.nbytes else None


def bytes_of(chunk: "torch.Tensor | np.ndarray[Any, Any]") -> Bytes:
    """Without a copy if `chunk` is contiguous."""
    if isinstance(chunk, torch.Tensor):
        return wire.tensor_bytes(chunk)
    return np.ravel(chunk).view(np.uint8)


class _Block(NamedTuple):
    """A tensor over it is made only in the end. Made at once, it would pin the heap's holes between the outputs."""

    form: Form
    memory: Bytes
    used: int


class KeptColumn:
    """One column's chunks, batch after batch. Dense ones are copied into a few blocks that grow in size."""

    def __init__(self) -> None:
        self._chunks: list[Any] = []
        self._form: Form | None = None
        self._block: Bytes = np.empty(0, np.uint8)
        self._used = 0

    def append(self, chunk: object) -> None:
        self._close_block()
        self._chunks.append(chunk)

    def append_copy(self, memory: Bytes, form: Form) -> None:
        if form != self._form or self._used + len(memory) > len(self._block):
            grown = min(4 * len(self._block), _BLOCK_BYTES) if form == self._form else 0
            self._close_block()
            # For whole batches, since huge pages make a block's unused end count too.
            self._block = _new_block(max(grown // len(memory), 1) * len(memory))
            self._form = form
        self._block[self._used : self._used + len(memory)] = memory
        self._used += len(memory)

    def chunks(self) -> list[Any]:
        self._close_block()
        for number, chunk in enumerate(self._chunks):
            if type(chunk) is _Block:
                self._chunks[number] = chunk.form.typed(chunk.memory[: chunk.used])
        return self._chunks

    def _close_block(self) -> None:
        if self._form is not None and self._used:
            self._chunks.append(_Block(self._form, self._block, self._used))
        self._form = None
        self._used = 0


def _new_block(size: int) -> Bytes:
    """Memory that goes back to the system when it is freed. The heap would keep it beside the result."""
    if size < _MAPPED_BYTES:
        return np.empty(size, np.uint8)
    memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    with contextlib.suppress(AttributeError, OSError):  # huge pages fill five times as fast, where there are any
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)
