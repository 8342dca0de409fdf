"""Calling a model on batches: its device, its modes and its random numbers."""

import collections
import contextlib
import functools
import itertools
import os
import socket
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from reloader._errors import ReloaderTypeError, ReloaderValueError
from reloader._predict.calling import KeywordCall, LightningCall, owner_of
from reloader._predict.transfers import Uploader
from reloader._random import RandomState, seed_globals
from reloader._ranks import Channel, is_fully_sharded, shared
from reloader._sharding import hash_contents

Device = torch.device | str | int


class Runner:
    def __init__(
        self, model: Any, step: Callable[[Any, Any], Any] | None, device: Device | None, several: bool
    ) -> None:
        if not callable(model if step is None else step):
            raise ReloaderTypeError(
                f"Cannot call a {type(model if step is None else step).__name__}. Use predict(model, loader), and if "
                "model(batch) is not the right call, add step=lambda model, batch: ..."
            )
        owner = owner_of(model)
        self._module = owner if isinstance(owner, torch.nn.Module) else None
        self._lightning = LightningCall.of(model, several) if step is None else None
        self._step = KeywordCall(model) if step is None else functools.partial(step, model)
        self._device = _module_device(self._module) if device is None else _named_device(device)
        self.device_type = "cpu" if self._device is None else self._device.type
        self._upload = None
        if self._device is not None and (device is not None or self._device.type != "cpu"):
            self._upload = Uploader(self._device)
        self._without_gradients: Any = torch.inference_mode if _allows_inference_mode(self._module) else torch.no_grad

    @contextlib.contextmanager
    def predicting(self) -> Iterator[None]:
        modes = [(module, module.training) for module in self._module.modules()] if self._module is not None else []
        if self._upload is not None:
            torch.empty(0, device=self._device)  # an accelerator is seeded only once it is in use
        lightning = self._lightning
        try:
            if self._module is not None:
                with contextlib.suppress(NotImplementedError):  # an exported module has its mode built in
                    self._module.eval()
            with RandomState():
                if lightning is not None:
                    lightning.hooks(*filter(lightning.overrides, ["on_predict_model_eval"]))
                    lightning.hooks("on_predict_start", "on_predict_epoch_start")
                yield
                if lightning is not None:
                    lightning.hooks("on_predict_epoch_end", "on_predict_end")
        finally:
            for module, training in modes:  # parents first, and through `train`, which a module may override
                if module.training != training:
                    module.train(training)

    def __call__(self, batch: Any, numbers: tuple[int, int], seed: int, is_real: bool) -> Any:
        """`numbers` are the batch's and the loader's. Unless it `is_real`, its output will be dropped."""
        seed_globals(seed)
        with self._without_gradients():
            if self._lightning is not None:
                return self._lightning(batch, self._lightnings_move(self._lightning), numbers, is_real)
            if self._upload is not None:
                batch = self._upload(batch)
            return self._step(batch)

    def _lightnings_move(self, lightning: LightningCall) -> Any:
        if self._upload is None or lightning.overrides("transfer_batch_to_device"):
            return self._device or lightning.module.device
        return self._upload

    def as_code(self, batch: Any) -> str | None:
        """How the model is called, unless that is by the user's own `step`."""
        if self._lightning is not None:
            return self._lightning.as_code(batch)
        if isinstance(self._step, KeywordCall):
            return self._step.as_code(batch)
        return None

    def weights(self) -> str | None:
        """A hash of the module's parameters and buffers. All ranks must call it: a sharded module gathers them."""
        if self._module is None:
            return None
        return hash_contents([hash_contents(value) for value in self._module.state_dict().values()])

    def require_own_device(self, channel: Channel) -> None:
        """Raise on all ranks if some share one accelerator while their host has one for each."""
        device = self._device
        places = channel.exchange(None if device is None or device.type in ("cpu", "meta") else _place_of(device))
        for place, sharing in collections.Counter(filter(None, places)).items():
            on_that_host = sum(other is not None and other.host == place.host for other in places)
            if sharing > 1 and place.visible >= on_that_host:
                raise shared(
                    ReloaderValueError(
                        f"{sharing} ranks have their model on {place.device}, while other devices stand idle. Move it "
                        "to the device that LOCAL_RANK names, or call set_device with that number first. To share a "
                        "device on purpose, start the process group yourself."
                    )
                )


class _DevicePlace(NamedTuple):
    host: str
    # The variables by which a launcher gives each task devices of its own.
    view: tuple[str, ...]
    device: str
    visible: int


def _place_of(device: torch.device) -> _DevicePlace:
    view = tuple(value for name, value in sorted(os.environ.items()) if name.endswith("_VISIBLE_DEVICES"))
    return _DevicePlace(socket.gethostname(), view, str(device), getattr(torch, device.type).device_count())


def _module_device(module: torch.nn.Module | None) -> torch.device | None:
    if module is None:
        return None
    device = next((tensor.device for tensor in itertools.chain(module.parameters(), module.buffers())), None)
    # Accelerate keeps offloaded weights on no device, and its hooks move the inputs.
    is_offloaded = (
        device is not None and device.type == "meta" and any("_hf_hook" in vars(part) for part in module.modules())
    )
    return None if is_offloaded else device


def _named_device(name: Device) -> torch.device:
    try:
        return torch.device(name)
    except (RuntimeError, TypeError) as error:
        raise ReloaderValueError(f"device={name!r} is not a device. Use one like 'cpu' or 'cuda:0'.") from error


def _allows_inference_mode(module: torch.nn.Module | None) -> bool:
    """FSDP would keep inference tensors and fail in later training."""
    return module is None or not any(map(is_fully_sharded, module.modules()))
