"""The first round of ranks that depend on each other. It may be a look on rank 0 alone, so it takes no collective."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np

from reloader._errors import ReloaderValueError
from reloader._random import derive_seed
from reloader._ranks import wire
from reloader._sharding.ledger import Ledger
from reloader._sharding.loans import Lender, Loan
from reloader._sharding.source import EpochSpec, Peers

# How long a rank waits for notes that may never come, before it finds out by itself what they would say.
_PATIENCE = 10.0


class FirstRound:
    """Each rank posts a note on its first batches. Only one that needs the others' notes, or has no batch, waits."""

    def __init__(self, peers: Peers, spec: EpochSpec, call: str) -> None:
        self._peers = peers
        self._call = call
        self._channel = peers.channel
        self._session = peers.channel.session
        self._board = self._session.board
        # Ranks may look at one epoch or state and go on to another, each at its own pace.
        terms = derive_seed(spec.seed, spec.epoch, spec.position)
        self._latest = [f"{peers.name} first {rank}" for rank in range(self._channel.size)]
        self._names = [f"{name} {terms}" for name in self._latest]
        self._notes: list[Any] | None = None
        self._lender: Lender | None = None

    def post(self, note: object, loans: list[Loan]) -> None:
        """`note` is JSON data. The other ranks may borrow `loans`."""
        for names in (self._names, self._latest):
            Ledger.of(self._channel).attach(self._peers.loader, names[self._channel.rank])
            self._board.post(names[self._channel.rank], note)
        if loans:
            self._lender = Lender(self._session, self._names[self._channel.rank], loans)

    def _wait_for(self, condition: Callable[[], object]) -> None:
        session = self._session

        def while_waiting() -> None:
            missing = next((rank for rank, name in enumerate(self._names) if not self._board.has(name)), None)
            if missing is not None:
                session.require_not_blocked(missing, self._call)
            session.require_alive(missing)

        with self._channel.call(self._call):
            session.wait(condition, while_waiting)

    def notes(self, may_be_alone: bool = False) -> list[Any] | None:
        """Every rank's note. With `may_be_alone`, None where no other rank seems to take part in this pass."""
        if self._notes is None:
            deadline = time.monotonic() + _PATIENCE
            self._wait_for(lambda: self._read_notes(deadline) or (may_be_alone and self._is_alone(deadline)))
        return self._notes

    def _read_notes(self, deadline: float) -> bool:
        """Ranks that really are in other epochs are refused at their second batch, so they are not waited for long."""
        self._notes = self._board.read_all(self._names)
        if self._notes is None and time.monotonic() > deadline:
            self._notes = self._board.read_all(self._latest)
        return self._notes is not None

    def _is_alone(self, deadline: float) -> bool:
        if self._channel.rank or time.monotonic() < deadline:
            return False
        return not any(map(self._board.has, self._names[1:]))

    def borrow(self, rank: int, number: int) -> Loan:
        """One of the batches that `rank` has offered."""
        if not self._board.has(self._names[rank]):
            raise ReloaderValueError(
                f"Ranks {rank} and {self._channel.rank} differ in their seed, epoch or position. Load the same state "
                "on every rank, and give all the same set_epoch."
            )
        name = Lender.ask(self._session, self._names[rank], number)
        self._wait_for(lambda: self._board.has(name))
        return wire.decode(np.frombuffer(self._board.read_bytes(name) or b"", np.uint8))

    def serve(self, numbers: list[int]) -> None:
        """In place of `finish`, wait until the other ranks can have these batches."""
        names = [Lender.name_of(self._names[self._channel.rank], number) for number in numbers]
        if names:
            self._wait_for(lambda: self._board.has(*names))

    def finish(self) -> None:
        """Called by all ranks before the second round."""
        self._channel.exchange(None)  # no rank waits for a loan any more
        self._read_notes(deadline=0)
        if self._lender is not None:
            for note in self._lender.stop():
                self._board.remove(note)
