"""The loss weights of the batches whose gradients are added up for one step of the optimizer."""

from collections.abc import Callable
from typing import Any

from reloader._sharding.counting import CountAdder, weight_of
from reloader._sharding.source import BatchInfo, Count


class WindowWeights:
    """It is told of each batch that is handed out, and asks for the rest when it needs them."""

    def __init__(
        self,
        size: int,
        before: BatchInfo | None,
        taken: list[BatchInfo],
        upcoming: Callable[[int], list[BatchInfo]],
        adder: CountAdder | None,
    ) -> None:
        """`before` is the batch before the window. Without an `adder`, the batches know their rounds' sizes."""
        self.before = before
        self._size = size
        self._infos = taken[:size]
        self._upcoming = upcoming
        self._adder = adder
        self._is_complete = False
        self._total: Count | None = None
        # What a framework divides each loss by.
        self.scale = 1
        # Until this is set, a state starts the window again.
        self.is_done = False

    def note(self, info: BatchInfo) -> None:
        if not self._is_complete and len(self._infos) < self._size:
            self._infos.append(info)

    @property
    def infos(self) -> list[BatchInfo]:
        if not self._is_complete:
            missing = self._size - len(self._infos)
            if missing:
                self._infos += self._upcoming(missing)
            self._is_complete = True
        return self._infos

    def total(self) -> Count:
        """On all ranks. With an adder, every rank must first ask for this at the same step."""
        if self._total is None:
            infos = self.infos
            if self._adder is None:
                self._total = sum(info.samples_in_round for info in infos)
            else:
                goes_on = len(infos) == self._size and not infos[-1].last
                self._total = self._adder.add(list(map(own_count, infos)), goes_on)
        return self._total

    def loss_weight(self, info: BatchInfo) -> Count:
        total = self.total()
        world = info.world
        if self._adder is not None:
            world = self._adder.world
        return weight_of(own_count(info), total, self.scale * world)


def own_count(info: BatchInfo) -> Any:
    """A `Count`, or the error that the user's `count` has raised."""
    if info.counted is None:
        return info.samples
    return info.counted
