"""Seeding the global generators of torch, NumPy and `random`, and putting them back."""

import base64
import contextlib
import ctypes
import hashlib
import os
import random
import threading
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy as np
import torch

# NumPy's `mt19937_state`: 624 words and a position.
_TWISTER_BYTES = 625 * 4
_NEEDED_TO_SEED = ("is_initialized", "manual_seed_all", "get_rng_state")
# The threads in which another thread may be drawing from the global generators. A worker has no such other.
_left_alone_by: set[int] = set()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_left_alone_by.clear)


def derive_seed(*parts: int | str) -> int:
    """Hash `parts` to 64 bits. Stored states depend on the result, so it must never change."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little")


def seeds_globals() -> bool:
    return not _left_alone_by or threading.get_ident() not in _left_alone_by


@contextlib.contextmanager
def may_seed_globals(allowed: bool) -> Iterator[None]:
    """Unless `allowed`, `seed_globals` and `RandomState` do nothing in this block and this thread."""
    thread = threading.get_ident()
    was_allowed = seeds_globals()
    _allow_seeding(allowed, thread)
    try:
        yield
    finally:
        _allow_seeding(was_allowed, thread)


def _allow_seeding(allowed: bool, thread: int) -> None:
    if allowed:
        _left_alone_by.discard(thread)
    else:
        _left_alone_by.add(thread)


def generator_for_workers(seed: int) -> torch.Generator | None:
    """For a loader to draw its workers' seeds from as it would after `seed_globals(seed)`, if that does nothing."""
    return None if seeds_globals() else torch.Generator().manual_seed(seed & 0xFFFFFFFF)


def seed_globals(seed: int) -> None:
    """Seed all global generators from 64 bits, also those of an accelerator that is in use."""
    if not seeds_globals():
        return
    # torch and NumPy take 32 bits and share an algorithm, so each gets its own half.
    torch.default_generator.manual_seed(seed & 0xFFFFFFFF)
    np.random.seed(seed >> 32)
    random.seed(seed)
    accelerator = _accelerator_in_use()
    if accelerator is not None:
        accelerator.manual_seed_all(seed)


def accelerator_type() -> str | None:
    """The type of device, such as "cuda", that this build of torch computes on beside the CPU."""
    device = torch.accelerator.current_accelerator()
    return None if device is None else device.type


def _accelerator_in_use() -> ModuleType | None:
    """The accelerator's module once it has started. Seeding it before that would leave a seed that we cannot undo."""
    kind = accelerator_type()
    if kind is None:
        return None
    module = getattr(torch, kind)
    if all(hasattr(module, name) for name in _NEEDED_TO_SEED) and module.is_initialized():
        return module
    return None


class RandomState:
    """The global generators as they are now. As a context manager, it puts them back on exit."""

    __slots__ = ("_devices", "_is_kept", "_numpy", "_python", "_torch", "_twister")

    def __init__(self) -> None:
        self._is_kept = seeds_globals()
        if not self._is_kept:
            return
        self._torch = torch.default_generator.get_state()
        self._python = random.getstate()
        self._twister = np.random.get_bit_generator()
        self._numpy: Any = _twister_bytes(self._twister) or np.random.get_state(legacy=False)
        self._devices: list[torch.Tensor] = []
        accelerator = _accelerator_in_use()
        if accelerator is not None:
            self._devices = [accelerator.get_rng_state(index) for index in range(accelerator.device_count())]

    def equals(self, other: "RandomState") -> bool:
        if type(self._numpy) is not bytes or self._numpy != other._numpy or self._python != other._python:
            return False
        return all(map(torch.equal, [self._torch, *self._devices], [other._torch, *other._devices]))

    def restore(self) -> None:
        if not (self._is_kept and seeds_globals()):
            return
        torch.default_generator.set_state(self._torch)
        random.setstate(self._python)
        np.random.set_bit_generator(self._twister)  # also forgets a Gaussian cached since
        if type(self._numpy) is bytes:
            ctypes.memmove(self._twister.ctypes.state_address, self._numpy, _TWISTER_BYTES)
        else:
            np.random.set_state(self._numpy)
        if self._devices and (accelerator := _accelerator_in_use()):
            for index, state in enumerate(self._devices):
                accelerator.set_rng_state(state, index)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        self.restore()


def random_states() -> dict[str, Any]:
    """The global generators' states as plain data, with that of the current device if an accelerator is in use."""
    version, words, gaussian = random.getstate()
    states = {
        "torch": _as_text(torch.get_rng_state().numpy()),
        "numpy": _without_arrays(np.random.get_state(legacy=False)),
        "random": [version, _as_text(np.array(words, np.uint32)), gaussian],
    }
    accelerator = _accelerator_in_use()
    if accelerator is not None:
        states["device"] = _as_text(accelerator.get_rng_state(accelerator.current_device()).numpy())
    return states


def set_random_states(states: dict[str, Any]) -> None:
    """The inverse of `random_states`, for those that are given."""
    if "torch" in states:
        torch.set_rng_state(torch.from_numpy(_as_array(states["torch"], np.uint8)))
    if "numpy" in states:
        np.random.set_state(states["numpy"])
    if "random" in states:
        version, words, gaussian = states["random"]
        random.setstate((version, tuple(_as_array(words, np.uint32).tolist()), gaussian))
    accelerator = _accelerator_in_use()
    if "device" in states and accelerator is not None:
        accelerator.set_rng_state(torch.from_numpy(_as_array(states["device"], np.uint8)), accelerator.current_device())


def _without_arrays(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_arrays(part) for name, part in value.items()}
    return value.tolist() if isinstance(value, np.ndarray) else value


def _as_text(array: Any) -> str:
    return base64.b64encode(array.tobytes()).decode()


def _as_array(text: str, dtype: type) -> "np.ndarray[Any, Any]":
    return np.frombuffer(base64.b64decode(text), dtype).copy()


def _twister_layout_is_known() -> bool:
    """Whether the memory that NumPy publishes for a generator is laid out as `_TWISTER_BYTES` says."""
    twister = np.random.MT19937(0)
    state = twister.state["state"]
    expected = np.array([*state["key"], state["pos"]], np.uint32).tobytes()
    return ctypes.string_at(twister.ctypes.state_address, _TWISTER_BYTES) == expected


_CAN_COPY_TWISTER = _twister_layout_is_known()


def _twister_bytes(twister: np.random.BitGenerator) -> bytes | None:
    """NumPy's global state as raw bytes, or None where these are not all of it.

    This runs for every batch, and `get_state` with `set_state` takes 80 microseconds.
    """
    if type(twister) is not np.random.MT19937 or not _CAN_COPY_TWISTER:
        return None
    address = twister.ctypes.state_address
    before = ctypes.string_at(address, _TWISTER_BYTES)
    gaussian = np.random.standard_normal()
    if ctypes.string_at(address, _TWISTER_BYTES) == before:  # it came from the cache: put it back there
        np.random.set_state({**twister.state, "has_gauss": 1, "gauss": gaussian})
        return None
    np.random.set_bit_generator(twister)
    ctypes.memmove(address, before, _TWISTER_BYTES)
    return before
