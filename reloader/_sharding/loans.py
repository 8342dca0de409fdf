"""Batches that one rank loads and another hands out."""

import atexit
import contextlib
import threading
from typing import Any, NamedTuple

import torch

from reloader._devices import is_pinned
from reloader._loaders import Key
from reloader._outputs import tree
from reloader._ranks import Channel, Failure, Session, wire

_LENDING_PAUSE = 0.1
# Looks that no pass follows keep their batches ready, but only the latest few.
_MOST_LENDERS = 4
_PINNED = "pinned"


class Loan(NamedTuple):
    """A batch for a rank that has run out. Its tensors travel through the CPU."""

    key: Key
    batched: bool
    start: int
    batch: Any
    # For each tensor of the sender's batch, its device type or `_PINNED`.
    memory_types: list[str]

    @classmethod
    def of(cls, key: Key, batched: bool, start: int, batch: Any) -> "Loan":
        memory_types = [_PINNED if is_pinned(tensor) else tensor.device.type for tensor in tree.tensors(batch)]
        return cls(key, batched, start, batch, memory_types)


class OwnDevices:
    """Where this rank's own batches lie."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._devices: dict[str, torch.device] = {}

    def learn(self, batch: object) -> None:
        if not self._devices:
            self._devices = {tensor.device.type: tensor.device for tensor in tree.tensors(batch)}
            self._devices["cpu"] = torch.device("cpu")

    def unpack(self, loan: Loan) -> Any:
        """The batch, with each tensor in this rank's memory of the type that the sender had it in."""
        if all(memory_type == "cpu" for memory_type in loan.memory_types):
            return loan.batch
        return tree.replace_tensors(loan.batch, map(self._move_tensor, tree.tensors(loan.batch), loan.memory_types))

    def _move_tensor(self, tensor: torch.Tensor, memory_type: str) -> torch.Tensor:
        if memory_type == _PINNED:
            return tensor.pin_memory()
        return tree.moved(tensor, self._devices.get(memory_type) or self._channel.own_device(memory_type))


class Lender:
    """Serves this rank's first batches from a thread, since the rank itself may be in the user's collective by then."""

    def __init__(self, session: Session, desk: str, loans: list[Loan]) -> None:
        self._session = session
        self._desk = desk
        self._waiting = dict(enumerate(loans))
        self._notes: list[str] = []
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()
        _lenders.append(self)
        for old in _lenders[:-_MOST_LENDERS]:
            old.stop()

    @staticmethod
    def ask(session: Session, desk: str, number: int) -> str:
        """Ask for a batch. Returns the name under which it will be posted."""
        session.board.post(f"{desk} wish {number}", note=True)
        session.board.post(f"{desk} bell", note=True)
        return Lender.name_of(desk, number)

    @staticmethod
    def name_of(desk: str, number: int) -> str:
        return f"{desk} loan {number}"

    def _serve(self) -> None:
        board = self._session.board
        with contextlib.suppress(RuntimeError):  # the store may be gone
            while self._waiting and not self._stopped.wait(_LENDING_PAUSE) and not self._session.is_over:
                if board.has(f"{self._desk} bell"):
                    for number in [each for each in self._waiting if board.has(f"{self._desk} wish {each}")]:
                        self._post(number, self._waiting.pop(number))
        self._waiting.clear()

    def _post(self, number: int, loan: Loan) -> None:
        session = self._session
        try:
            data = wire.encode(loan).numpy().data
        except Exception as error:
            session.report(Failure.of(session.rank, error))
            return
        self._notes += [f"{self._desk} bell", f"{self._desk} wish {number}"]
        self._notes += session.board.post_bytes(self.name_of(self._desk, number), data)

    def stop(self) -> list[str]:
        """Returns the notes that lending has left."""
        self._stopped.set()
        self._thread.join()
        with contextlib.suppress(ValueError):
            _lenders.remove(self)
        return self._notes


_lenders: list[Lender] = []


@atexit.register
def _stop_lending() -> None:
    for lender in list(_lenders):
        lender.stop()
