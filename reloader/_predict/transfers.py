"""Keeping an accelerator busy: batches go to it, and outputs come back, while it computes."""

import copy
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from reloader._devices import Fence, can_pin, is_plain_tensor, start_copy_to_host
from reloader._outputs import tree
from reloader._ranks import wire

# The program runs ahead of the device by this many batches, or this many bytes of outputs, at most.
_MOST_BATCHES = 4
_MOST_BYTES = 256 << 20


class Uploader:
    """Copies through pinned memory, on a stream of its own if the device has streams."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._module: Any = getattr(torch, device.type, object())
        self._waits = device.type in ("cpu", "meta")
        has_streams = all(hasattr(self._module, name) for name in ("Stream", "stream", "current_stream"))
        self._stream = self._module.Stream(device) if has_streams and not self._waits and can_pin(device.type) else None

    def __call__(self, batch: Any) -> Any:
        if self._waits:
            return tree.to_device(batch, self._device)
        moved = self._moved(batch)
        if self._stream is not None:
            self._module.current_stream(self._device).wait_stream(self._stream)
        return moved

    def _moved(self, value: Any) -> Any:
        if type(value) is torch.Tensor and value.is_cpu and value.layout is torch.strided:
            return self._moved_tensor(value)
        if hasattr(type(value), "to") and not isinstance(value, Mapping):
            return tree.to_device(value, self._device)
        return tree.map_parts(value, self._moved)

    def _moved_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        if can_pin(self._device.type):
            tensor = tensor.pin_memory()
        if self._stream is None:
            return tree.moved(tensor, self._device, non_blocking=True)
        with self._module.stream(self._stream):
            moved = tree.moved(tensor, self._device, non_blocking=True)
        moved.record_stream(self._module.current_stream(self._device))
        return moved


class _Download(NamedTuple):
    deliver: Callable[[Any], None]
    output: Any
    size: int
    fences: list[Fence]


class Downloader:
    """Delivers each output, in order, once its copy to the CPU has ended."""

    def __init__(self) -> None:
        self._under_way: deque[_Download] = deque()
        self._started: list[torch.Tensor] = []
        # The first output tells. Should a later one lie on a device after all, keeping it waits for its copy.
        self._is_needed: bool | None = None

    def add(self, output: Any, deliver: Callable[[Any], None]) -> None:
        if self._is_needed is None and output is not None:
            self._is_needed = any(map(_is_on_accelerator, tree.tensors(output)))
        if not self._is_needed:
            return deliver(output)
        self._started = []
        copied = self._copied(output)
        fences = [Fence(device) for device in {tensor.device for tensor in self._started}]
        self._under_way.append(_Download(deliver, copied, sum(tensor.nbytes for tensor in self._started), fences))
        self._started = []
        while len(self._under_way) > _MOST_BATCHES or sum(each.size for each in self._under_way) > _MOST_BYTES:
            self._deliver_oldest()

    def finish(self) -> None:
        while self._under_way:
            self._deliver_oldest()

    def _deliver_oldest(self) -> None:
        download = self._under_way.popleft()
        for fence in download.fences:
            fence.wait()
        download.deliver(download.output)

    def _copied(self, value: Any) -> Any:
        """All of it, since the model may use its buffers again."""
        if isinstance(value, torch.Tensor):
            return self._copied_tensor(wire.materialized(value).detach())
        if isinstance(value, (str, int, float)):
            return value
        if tree.container_node(type(value)) is not None:
            return tree.map_parts(value, self._copied)
        return copy.deepcopy(value, {id(tensor): self._copied(tensor) for tensor in tree.tensors(value)})

    def _copied_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        if not (is_plain_tensor(tensor) and _is_on_accelerator(tensor)):
            return tensor.to("cpu", copy=True)
        self._started.append(tensor)
        return start_copy_to_host(tensor)


def _is_on_accelerator(tensor: torch.Tensor) -> bool:
    return not (tensor.is_cpu or tensor.is_meta)
