"""Passing the epoch to the samplers and datasets that have `set_epoch`."""

import dataclasses
import weakref
from collections.abc import Iterable
from typing import Any

from reloader._random import RandomState, derive_seed, may_seed_globals, seed_globals


@dataclasses.dataclass(eq=False)
class _Receiver:
    """An object with `set_epoch`, and the epoch that it was last given. Loaders that share the one share the other."""

    target: Any
    epoch: int | None = None


_receivers: "weakref.WeakValueDictionary[int, _Receiver]" = weakref.WeakValueDictionary()


def send_epoch(targets: Iterable[Any], seed: int, epoch: int) -> None:
    """Call `set_epoch` on `targets`. Random numbers that they use are the same on every rank and in every worker."""
    for target in targets:
        with may_seed_globals(allowed=True), RandomState():
            seed_globals(derive_seed(seed, epoch, "set_epoch"))
            target.set_epoch(epoch)


class EpochSender:
    """Sends each epoch once, since `set_epoch` may do something each time, such as shuffle."""

    def __init__(self) -> None:
        self._receivers: list[_Receiver] = []
        self._sent: tuple[int, int] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return EpochSender, ()

    def has_sent(self, seed: int, epoch: int) -> bool:
        return self._sent == (seed, epoch) and all(receiver.epoch == epoch for receiver in self._receivers)

    def send(self, targets: list[Any], seed: int, epoch: int) -> None:
        self._receivers = [_receivers.setdefault(id(target), _Receiver(target)) for target in targets]
        self._tell(self._receivers, seed, epoch)
        self._sent = seed, epoch

    def used_up(self) -> None:
        """A pass has used what was sent, so the same epoch would have to be sent again."""
        self._sent = None

    def keep(self, seed: int, epoch: int) -> None:
        """Give a running pass its epoch back, where another pass has sent its own since."""
        for receiver in self._receivers:
            if receiver.epoch != epoch:
                self._tell([receiver], seed, epoch)

    @staticmethod
    def _tell(receivers: list[_Receiver], seed: int, epoch: int) -> None:
        for receiver in receivers:
            send_epoch([receiver.target], seed, epoch)
            receiver.epoch = epoch
