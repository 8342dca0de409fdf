"""What one group's ranks share from their first message until a failure. After a failure, a new session begins."""

import contextlib
import dataclasses
import math
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable
from typing import Any, NoReturn

from reloader._errors import ReloaderRuntimeError, ReloaderWarning
from reloader._ranks.board import Board, wait_until
from reloader._ranks.failures import Failure, different_calls, lost_contact
from reloader._ranks.link import Link, require_alive

_LINGER_SECONDS = 2.0
_LOOK_SECONDS = 0.1
_LIFE_SIGN_SECONDS = 1.0
_LONG_WAIT_SECONDS = 60.0


class Wait:
    """It has no time-out, so a user who has left a rank out would see nothing but a hang."""

    def __init__(self, call: str) -> None:
        self._call = call
        self._warn_at = time.monotonic() + _LONG_WAIT_SECONDS

    def warn_if_long(self) -> None:
        if time.monotonic() > self._warn_at:
            self._warn_at = math.inf
            warnings.warn(
                f"This rank is still waiting for another in {self._call}. Unless that one is only slow, it has left "
                "the call out, as under `if rank == 0`. For work on one rank alone, use distribute(loader, mode, "
                "rank=0, world_size=1).",
                ReloaderWarning,
                stacklevel=1,
            )


class Session:
    def __init__(self, board: Board, rank: int, size: int, users_gloo: Callable[[], Any]) -> None:
        self.board = board
        self.rank = rank
        self.size = size
        self._users_gloo = users_gloo
        self._links: dict[str, Link] = {}
        self.is_over = False
        # The exchanges that this rank has completed outside background threads.
        self.exchanges = 0
        # The latest loaders that it has opened a pass over.
        self.opened: deque[str] = deque(maxlen=32)
        self._parts: dict[object, Any] = {}
        self._lock = threading.Lock()
        # A failure that this rank has heard of, and not yet raised.
        self.failure: Failure | None = None
        # Large jobs ask less often, so that the store answers a thousand questions a second at most.
        self.poll_seconds = max(0.25, size / 1000)
        self._next_life_sign = time.monotonic() + _LIFE_SIGN_SECONDS
        self._said_blocked_at = -1

    def part[Part](self, cls: Callable[["Session"], Part]) -> Part:
        """The one `cls(self)`, for those who keep something of their own for as long as the session lasts."""
        with self._lock:
            if cls not in self._parts:
                self._parts[cls] = cls(self)
            return self._parts[cls]

    def link(self, name: str, call: str) -> Link:
        """The gloo group called `name`. Connecting cannot be interrupted, so the ranks first meet at the board."""
        if name not in self._links:
            with contextlib.suppress(RuntimeError):  # the wait will say that the store is gone
                self.board.count(f"{name} arrived", 1)

            wait = Wait(call)

            def while_waiting() -> None:
                wait.warn_if_long()
                self.say_blocked(call)
                self.require_alive()

            self.wait(lambda: self.board.count(f"{name} arrived") == self.size, while_waiting)
            self.raise_if_failed()  # a rank may have arrived, and given up since
            self._next_life_sign = 0
            self.require_alive()
            self._links[name] = Link(self.board, name, self.rank, self.size)
        return self._links[name]

    def wait(self, condition: Callable[[], object], while_waiting: Callable[[], None]) -> None:
        """Wait for as long as it takes, unless a rank fails or `while_waiting` raises."""
        try:
            while not wait_until(condition, _LOOK_SECONDS):
                self.raise_if_failed()
                try:
                    while_waiting()
                except ReloaderRuntimeError:
                    if condition():  # the other rank has done its part, and then gone on or ended
                        return
                    raise
        except RuntimeError as error:
            if isinstance(error, ReloaderRuntimeError):
                raise
            raise lost_contact(error) from error

    def require_alive(self, rank: int | None = None) -> None:
        """Raise if `rank`, by default the next one, has died. It takes gloo to tell, be it ours or the user's."""
        if time.monotonic() < self._next_life_sign:
            return
        self._next_life_sign = time.monotonic() + _LIFE_SIGN_SECONDS
        backend = next((link.backend for link in self._links.values()), None) or self._users_gloo()
        if backend is None:
            return
        following = [(self.rank + step) % self.size for step in range(1, min(self.size, 9))]
        for other in following if rank is None else [rank]:
            require_alive(backend, other)

    def say_blocked(self, call: str) -> None:
        """Note that this rank waits in its next exchange, for ranks that wait for it elsewhere."""
        if self._said_blocked_at != self.exchanges and in_main_thread():
            self._said_blocked_at = self.exchanges
            note = {"rank": self.rank, "call": call, "exchanges": self.exchanges, "opened": list(self.opened)}
            for name in (f"blocked {self.rank}", "blocked"):
                self.board.post(name, note)

    def blocked(self, rank: int | None) -> dict[str, Any] | None:
        """The note of `rank`, or with None of any rank, if it waits in an exchange that this thread has yet to make."""
        if not in_main_thread():
            return None
        note = self.board.read("blocked" if rank is None else f"blocked {rank}")
        return note if note is not None and note["exchanges"] == self.exchanges else None

    def require_not_blocked(self, rank: int | None, call: str, unless_it_opened: str | None = None) -> None:
        """Raise if `rank`, which this rank needs for `call`, waits for this rank in an exchange."""
        note = self.blocked(rank)
        if note is not None and unless_it_opened not in note["opened"]:
            raise different_calls(self.rank, call, note["rank"], note["call"])

    def report(self, failure: Failure) -> None:
        """Tell all ranks of `failure`, unless another has come first."""
        self.failure = failure
        try:
            self.failure = Failure(**self.board.first("failure", dataclasses.asdict(failure)))
        except RuntimeError:  # the store is gone with its host
            for link in self._links.values():
                link.break_off()

    def has_failed(self) -> bool:
        if self.failure is None:
            with contextlib.suppress(RuntimeError):  # the store may be gone
                note = self.board.read("failure")
                if note is not None and note["after_exchanges"] <= self.exchanges:
                    self.failure = Failure(**note)
        return self.failure is not None

    def raise_if_failed(self) -> None:
        if self.has_failed():
            self.raise_failure()

    def raise_failure(self) -> NoReturn:
        assert self.failure is not None
        self.end()
        raise self.failure.error()

    def end(self) -> None:
        """Stay a moment: this process may host the store, and a launcher ends the others as soon as it exits."""
        if self.is_over:
            return
        self.is_over = True
        with contextlib.suppress(RuntimeError):
            self.board.count("informed", 1)
            wait_until(lambda: self.board.count("informed") >= self.size, _LINGER_SECONDS)
        self._links.clear()

    def all_can_stop(self) -> bool:
        """Wait a moment for every rank to hear of the failure. Those that do not may be in a collective of the user's.

        They would wait there for ever if this rank raised, so it should take one more step with them and ask again.
        """
        board = self.board

        def all_are_here() -> bool:
            return board.count("stopping") >= self.size or board.count("informed") > 0

        try:
            board.count("stopping", 1)
            return wait_until(all_are_here, 4 * self.poll_seconds) or board.count("stopping", -1) + 1 >= self.size
        except RuntimeError:
            return True


def in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
