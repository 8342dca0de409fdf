"""What `DistributedLoader.windows` gives."""

from collections.abc import Iterator
from typing import Any

from reloader._errors import ReloaderRuntimeError
from reloader._sharding.iterator import EpochIterator
from reloader._sharding.weights import WindowWeights


class Window(Iterator[Any]):
    """The batches of one step of the optimizer. Its `len` is their number."""

    def __init__(self, epoch: EpochIterator, weights: WindowWeights, first: Any, error: Exception | None) -> None:
        self._epoch = epoch
        self._weights = weights
        self._first = first
        self._error = error
        self._size = len(weights.infos)
        self._given = 0

    def __len__(self) -> int:
        return self._size

    def __next__(self) -> Any:
        if self._given == self._size:
            self._weights.is_done = True
            raise StopIteration
        self._given += 1
        if self._given > 1:
            return next(self._epoch)
        first = self._first
        self._first = None
        if self._error is not None:
            raise self._error
        return first

    @property
    def batches_left(self) -> int:
        return self._size - self._given


class Windows(Iterator[Window]):
    def __init__(self, epoch: EpochIterator, steps: int) -> None:
        """`epoch` must be `in_windows`."""
        self._epoch = epoch
        self._steps = steps
        self._latest: Window | None = None

    def __next__(self) -> Window:
        if self._latest is not None:
            self._finish(self._latest)
        epoch = self._epoch
        before = epoch.info
        first = error = None
        try:
            first = next(epoch)
        except StopIteration:
            raise
        except Exception as failure:  # a dataset's error belongs inside the window, where it may be caught
            if epoch.info is before or epoch.is_closed:
                raise
            error = failure
        assert epoch.info is not None
        weights = epoch.begin_window(self._steps, before, [epoch.info])
        weights.total()
        self._latest = Window(epoch, weights, first, error)
        return self._latest

    def _finish(self, window: Window) -> None:
        if window.batches_left and not self._epoch.was_interrupted:
            raise ReloaderRuntimeError(
                f"The window before still has {window.batches_left} batches, which would be lost. Take all of a "
                "window's batches before you ask for the next window."
            )
        next(window, None)  # a loop that counts its batches has not asked beyond the last, which ends the window

    def has_more(self) -> bool:
        """Whether another batch is to come. Every rank must ask."""
        info = self._epoch.info
        return not (info is not None and info.last) and bool(self._epoch.upcoming(1))

    def close(self) -> None:
        self._epoch.close()
