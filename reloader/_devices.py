"""Tensors on devices, and copies to the CPU that do not make the program wait."""

import functools

import torch


class Fence:
    """The work that a device has been given so far. Waiting for that leaves later work running."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._module = getattr(torch, device.type)
        self._event = None
        if hasattr(self._module, "Event") and hasattr(self._module, "current_stream"):
            self._event = self._module.Event()
            self._event.record(self._module.current_stream(device))

    def wait(self) -> None:
        if self._event is not None:
            self._event.synchronize()
        elif hasattr(self._module, "synchronize"):  # it has one queue, and no way to mark a place in it
            self._module.synchronize()


def is_plain_tensor(value: object) -> bool:
    """Whether `value` is torch's own dense tensor, with one size in each dimension."""
    return type(value) is torch.Tensor and value.layout is torch.strided and not value.is_nested


def is_pinned(value: object) -> bool:
    """Whether `value` is a tensor in pinned memory. Copying, indexing or unpickling one gives a pageable tensor."""
    return isinstance(value, torch.Tensor) and value.is_cpu and not value.is_mkldnn and value.is_pinned()


def start_copy_to_host(tensor: torch.Tensor) -> torch.Tensor:
    """A CPU tensor that has `tensor`'s values once a `Fence` from after this call has been waited for."""
    host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=can_pin(tensor.device.type))
    return host.copy_(tensor, non_blocking=True)


@functools.cache
def can_pin(device_type: str) -> bool:
    try:
        return torch.empty(1, device="cpu", pin_memory=True).is_pinned()
    except RuntimeError:
        return False
