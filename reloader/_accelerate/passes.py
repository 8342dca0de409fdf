"""A loader, and a pass over it, as Accelerate's gradient state expects them."""

import functools
import sys
from collections.abc import Mapping
from typing import Any

import torch
from accelerate import Accelerator, skip_first_batches

from reloader._errors import ReloaderTypeError, ReloaderValueError
from reloader._outputs import tree
from reloader._sharding import BatchInfo, DistributedLoader, EpochIterator, Sharder, WindowWeights, sharder_of


class AcceleratedPass(EpochIterator):
    # `gather_for_metrics` is to cut nothing off by itself.
    remainder = 0

    def __init__(self, accelerator: Accelerator, sharder: Sharder, in_windows: bool = False) -> None:
        # With `windows`, the user applies the weights.
        self.weighs_losses = sharder.options.mode == "train" and not in_windows
        super().__init__(sharder, in_windows=in_windows, begins_windows=self.weighs_losses)
        self.sharder = sharder
        self._accelerator = accelerator
        self._is_registered = False
        self._window: WindowWeights | None = None
        self._left_in_window = 0
        self._batches_in_a_row = 0
        self._backwards_in_a_row = 0

    @property
    def end_of_dataloader(self) -> bool:
        """`accumulate` asks on all ranks, so this may look ahead."""
        # `zip` ends with the shortest loader.
        beside = [each for each in open_passes(self._accelerator) if each.weighs_losses == self.weighs_losses]
        is_last = any(each._is_at_last_batch() for each in beside)
        if is_last and self._window is not None:
            self._window.is_done = True
        return is_last

    def _is_at_last_batch(self) -> bool:
        return self.info is not None and (self.info.last or not self.upcoming(1))

    def __next__(self) -> Any:
        before = self.info
        try:
            batch = super().__next__()
        except StopIteration:
            self._deregister()
            raise
        finally:
            if self.weighs_losses and self.info is not before and not self.is_closed:
                self._follow_window(before)
        if not self._is_registered:
            self._is_registered = True
            self._accelerator.gradient_state._add_dataloader(self)
        if not self._accelerator.device_placement or self._accelerator.device.type == "cpu":
            return batch
        return tree.to_device(batch, self._accelerator.device, non_blocking=self._accelerator.non_blocking)

    def _follow_window(self, before: BatchInfo | None) -> None:
        info = self.info
        assert info is not None
        if self._window is None or not self._left_in_window:
            steps = self._accelerator.gradient_state.num_steps
            self._left_in_window = steps - self._accelerator.step % steps
            self._window = self.begin_window(self._left_in_window, before, [info], waits=False)
            self._window.scale = steps
        self._left_in_window -= 1
        if self._backwards_in_a_row:
            self._batches_in_a_row = 0
        self._batches_in_a_row += 1
        self._backwards_in_a_row = 0
        self._window.is_done = info.last or not self._left_in_window

    def weight_for_backward(self) -> float | torch.Tensor:
        self._backwards_in_a_row += 1
        if self._batches_in_a_row > 1 and self._backwards_in_a_row > 1:
            raise ReloaderValueError(
                "This loop takes several batches before it trains on them, so backward cannot know each one's weight. "
                "Train on each batch as it comes, and pass count= for a mean over tokens. Or use "
                "loader.windows(steps), and multiply by loader.loss_weight yourself."
            )
        if self._window is None or self.info is None:
            return 1.0
        return self._window.loss_weight(self.info)

    def _deregister(self) -> None:
        if self._is_registered:
            self._is_registered = False
            self._accelerator.gradient_state._remove_dataloader(self)

    def close(self) -> None:
        super().close()
        self._deregister()


def open_passes(accelerator: Accelerator) -> list[AcceleratedPass]:
    """Ours that are under way, the latest last."""
    return [each for each in accelerator.gradient_state.dataloader_references if isinstance(each, AcceleratedPass)]


def active_pass(accelerator: Accelerator) -> AcceleratedPass | None:
    """The latest pass that is under way, if it is ours."""
    active = accelerator.gradient_state.active_dataloader
    if isinstance(active, AcceleratedPass):
        return active
    return None


class PreparedLoader(DistributedLoader):
    def __init__(self, sharder: Sharder, accelerator: Accelerator) -> None:
        super().__init__(sharder, functools.partial(AcceleratedPass, accelerator))
        self._accelerator = accelerator

    @property
    def dataset(self) -> Any:
        # That function asks for this first, to build a loader around it that is no longer sharded.
        if sys._getframe(1).f_code is skip_first_batches.__code__:
            raise ReloaderTypeError(
                "The function accelerate.skip_first_batches cannot rebuild this loader. Call the method "
                "accelerator.skip_first_batches(loader, batches), after accelerator.load_state."
            )
        return super().dataset

    @property
    def loss_weight(self) -> Any:
        """`accelerator.backward` applies the weight, so one that is applied here too must change nothing."""
        if any(each.weighs_losses and each.sharder is sharder_of(self) for each in open_passes(self._accelerator)):
            return float(not self.is_padding)
        return super().loss_weight

    def load_state_dict(self, state: Mapping[str, Any], *, verify: bool = True) -> None:
        super().load_state_dict(state, verify=verify)
        # A state from inside a window starts that again.
        self._accelerator.step -= self._accelerator.step % self._accelerator.gradient_state.num_steps
