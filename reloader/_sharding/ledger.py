"""The ranks' common record of their passes, in which they verify each other without waiting in a step.

Each loader's passes are numbered as they go beyond a look. For each fact about a pass, the first rank posts its value
and every later one compares its own with that. So a rank makes a few requests a pass, whatever the number of ranks.
"""

import atexit
import collections
import contextlib
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from reloader._errors import ReloaderError, ReloaderValueError, ReloaderWarning
from reloader._ranks import Channel, Failure, Session, in_main_thread, wait_until
from reloader._sharding.sketches import Sketch
from reloader._sharding.state import GO_ON_REGARDLESS

# How long to wait for the other ranks' word on a pass: at its end, in the next pass, and at exit. What comes later is
# compared then. A wait with no limit would hang a job in which this rank has made a pass alone.
_WAIT_FOR_BEGINNINGS = 5.0
_WAIT_FOR_ENDS = 1.0
_WAIT_IN_NEXT_PASS = 10.0
_WAIT_AT_EXIT = 60.0
_LOOK_SECONDS = 0.05
# Ranks may break off a pass this many rounds apart, as by a limit that is a fraction of uneven lengths.
_SLACK_ROUNDS = 16
# Orders are compared after 2, 4, 8, ... rounds, and from here on at this distance.
_LONGEST_STRETCH = 4096
# A pass that some rank never ends is forgotten after this many others, as are the notes of a loader with no pass.
_MOST_KEPT = 64
_COUNTERS = ("begun", "settled", "ended", "retired")
A_PASS = "a pass over a DistributedLoader"
A_PRESHARDED_PASS = "a pass over a presharded loader"
_SAME_PASSES = (
    "Every rank must make each pass that goes beyond the first batch, and go as far in it. For work on one rank alone, "
    "use distribute(loader, mode, rank=0, world_size=1)."
)
_OTHER_ORDER = (
    "If the sampler has a generator of its own, seed that alike on all ranks. If it splits by rank, use "
    "distribute(loader, mode, presharded=True)."
)


class Claim(NamedTuple):
    """What the first rank has posted."""

    rank: int
    value: Any


# Ledgers with passes that not all ranks are known to have ended.
_unfinished: set["Ledger"] = set()


class Ledger:
    def __init__(self, session: Session) -> None:
        self.session = session
        self._lock = threading.RLock()
        self._entries: list[Entry] = []
        self._passes: collections.Counter[str] = collections.Counter()
        self._turns: collections.Counter[str] = collections.Counter()
        self._attached: dict[str, set[str]] = {}
        # Loaders for which a wait has run out. They are not waited for again.
        self.given_up: set[str] = set()

    @classmethod
    def of(cls, channel: Channel) -> "Ledger":
        return channel.session.part(cls)

    def next_pass(self, loader: str) -> str:
        """The name of the loader's next pass that goes beyond a look."""
        return f"{loader} pass {self._passes[loader]}"

    def next_turn(self, likeness: str) -> str:
        """Count a first pass over one of some like loaders, and give its name."""
        self._turns[likeness] += 1
        return f"{likeness} turn {self._turns[likeness]}"

    def attach(self, loader: str, *notes: str) -> None:
        """Have notes removed once all ranks have ended the loader's next pass."""
        with self._lock, _unless_the_store_is_gone():
            self._attached.setdefault(loader, set()).update(notes)
            if len(self._attached) > _MOST_KEPT:
                for note in self._attached.pop(next(iter(self._attached))):
                    self.session.board.remove(note)

    def begin(self, loader: str) -> "Entry":
        """Count a pass that has gone beyond a look."""
        with self._lock:
            entry = Entry(self, loader, self.next_pass(loader), self._attached.pop(loader, set()))
            self._passes[loader] += 1
            self._entries = [*self._entries[-_MOST_KEPT:], entry]
            _unfinished.add(self)
        return entry

    def settle_earlier(self, current: "Entry") -> bool:
        """Wait for the others' word on the passes that this thread has left. Says whether they have left them too."""
        with self._lock:
            earlier = [entry for entry in self._entries if entry is not current and entry.thread == current.thread]
        for entry in earlier:
            entry.leave()
        left = [entry for entry in earlier if entry.is_over]
        for entry in left:
            entry.wait_for_the_others()
        all_have_left = bool(left) and all(entry.all_have_ended() for entry in left)
        self._tidy()
        return all_have_left

    def _tidy(self) -> None:
        with self._lock:
            self._entries = [entry for entry in self._entries if not entry.retire()]
            if not self._entries:
                _unfinished.discard(self)

    def keep_the_store_up(self) -> None:
        """Rank 0 may host the store, and be done before a slow rank has read its seed there."""
        if self._entries and not self.session.rank and not self.session.is_over:
            latest = self._entries[-1]
            wait_until(lambda: latest.all_have_begun() or self._another_has_gone(), _WAIT_AT_EXIT)

    def _another_has_gone(self) -> bool:
        try:
            self.session.require_alive()
        except RuntimeError:
            return True
        return False


@atexit.register
def _before_exit() -> None:
    for ledger in list(_unfinished):
        ledger.keep_the_store_up()


class Entry:
    """One pass in the ledger, as this rank has it."""

    def __init__(self, ledger: Ledger, loader: str, name: str, attached: set[str]) -> None:
        self.loader = loader
        self.name = name
        self.thread = threading.get_ident()
        self.verifies = True
        # Whether the ranks must stop at about the same step, and whether something is compared only at the end.
        self.compares_stops = in_main_thread()
        self.compares_at_end = False
        # Where the pass stands on this rank.
        self.rounds = 0
        self.is_whole = False
        self.is_over = False
        self._ledger = ledger
        self._session = ledger.session
        self._board = ledger.session.board
        self._notes = attached
        self._has_settled = False
        self._has_posted_end = False
        self._has_waited = False
        self._next_poll = time.monotonic() + ledger.session.poll_seconds

    def _name(self, fact: str) -> str:
        name = f"{self.name} {fact}"
        self._notes.add(name)
        return name

    def claim(self, fact: str, value: object) -> Claim:
        """Post this rank's `value` of a fact unless another rank has. Returns the one that stands."""
        own = Claim(self._session.rank, value)
        with _unless_the_store_is_gone():
            return Claim(*self._board.first(self._name(fact), own))
        return own

    def require_same_loader(self, likeness: str) -> None:
        """See that the ranks begin like loaders in one order. If not, some rank has taken another loader's seed."""
        turn = self._ledger.next_turn(likeness)
        self._notes.add(turn)
        with _unless_the_store_is_gone():
            first = Claim(*self._board.first(turn, Claim(self._session.rank, self.loader)))
            if first.value != self.loader:
                self.refuse_loader(first.rank)

    def refuse_loader(self, other: int) -> None:
        first, second = sorted([other, self._session.rank])
        self.refuse(
            f"Ranks {first} and {second} cannot tell which of several like loaders the other is reading, so their "
            "seeds may differ and samples would be repeated and lost. Pass a seed= to distribute, or make and read the "
            "same loaders in the same order on all ranks."
        )

    def _read(self, fact: str) -> Claim | None:
        with _unless_the_store_is_gone():
            note = self._board.peek(self._name(fact))
            if note is not None:
                return Claim(*note)
        return None

    def _count(self, fact: str, add: int = 0) -> int:
        with _unless_the_store_is_gone():
            return self._board.count(self._name(fact), add)
        return self._session.size

    def refuse(self, problem: str) -> None:
        """Have all ranks raise, at the first step at which they can do so together."""
        if self.verifies:
            self._session.report(Failure(ReloaderValueError.__name__, f"{problem} {GO_ON_REGARDLESS}"))

    def refuse_order(self, other: int, where: str) -> None:
        first, second = sorted([other, self._session.rank])
        self.refuse(
            f"The sampler's order differs between rank {first} and rank {second} {where}, so samples would be repeated "
            f"and lost. {_OTHER_ORDER}"
        )

    def refuse_stream(self, other: int, difference: str) -> None:
        first, second = sorted([other, self._session.rank])
        self.refuse(
            f"The {difference} between rank {first} and rank {second}, so samples would be repeated and lost. Sort "
            "its list of files, and seed a generator of its own alike on all ranks. If it splits by rank, use "
            "distribute(loader, mode, presharded=True)."
        )

    def has_begun(self) -> None:
        self._count("begun", 1)

    def all_have_begun(self) -> bool:
        return self._count("begun") >= self._session.size

    def step(self, checksum: object) -> None:
        """Note one more round, and now and then compare the order so far and look for news."""
        self.rounds += 1
        rounds = self.rounds
        if checksum is not None and (rounds.bit_count() == 1 or not rounds % _LONGEST_STRETCH):
            self._compare_order(f"round {rounds}", checksum, f"within {rounds} rounds")
        if time.monotonic() > self._next_poll:
            self._next_poll = time.monotonic() + self._session.poll_seconds
            self._session.has_failed()
            stopped = self._read("stopped")
            if self.compares_stops and stopped is not None and rounds > stopped.value + _SLACK_ROUNDS:
                self._refuse_stop(stopped, Claim(self._session.rank, rounds))

    def _compare_order(self, fact: str, checksum: object, where: str) -> None:
        if isinstance(checksum, Sketch):
            first = self.claim(fact, checksum)
            if checksum.parts_from(Sketch(*first.value)):
                self.refuse_stream(first.rank, f"stream differs {where}")
            return
        first = self.claim(fact, repr(checksum))
        if first.value != repr(checksum):
            self.refuse_order(first.rank, where)

    def conclude(self, checksum: object) -> None:
        """This rank has come to the last batch. Comparing now lets all ranks hear of a difference within that step."""
        self.is_whole = self.is_over = True
        if checksum is not None:
            self._compare_order("whole order", checksum, "in this epoch")
        self.post_end()

    def linger(self, is_first_pass: bool) -> None:
        """A job may have no other pass, so at the end of this one the others get a moment to answer."""
        if is_first_pass and self.verifies:
            self._wait(self.all_have_begun, _WAIT_FOR_BEGINNINGS, gives_up=False)
        if self.compares_at_end:
            self._wait(self._all_have_settled, _WAIT_FOR_ENDS, gives_up=False)
        self._session.has_failed()

    def warn_that_it_may_be_alone(self) -> None:
        """No error, since a rank that never begins the pass cannot be told from a slow one."""
        if self.verifies and not self._session.has_failed():
            warnings.warn(
                f"Rank {self._session.rank} has ended a pass that some other rank has not yet begun. It has read "
                f"only its own share of the samples. {_SAME_PASSES}",
                ReloaderWarning,
                stacklevel=1,
            )

    def another_pass_has_begun(self) -> bool:
        """Whether some rank has gone on to a pass over this loader that this rank has not begun."""
        with _unless_the_store_is_gone():
            return self._board.has(f"{self._ledger.next_pass(self.loader)} begun")
        return False

    def leave(self) -> None:
        """Another pass begins. This one may be over, or only put aside, and nobody should wait for it."""
        if self.is_over:
            self.post_end()
        self._settle()

    def _settle(self) -> None:
        if not self._has_settled:
            self._has_settled = True
            self._count("settled", 1)

    def post_end(self) -> None:
        if self._has_posted_end:
            return
        self._has_posted_end = True
        if self.compares_stops:
            self._compare_stops()
        self._count("ended", 1)
        self._settle()

    def _compare_stops(self) -> None:
        own = Claim(self._session.rank, self.rounds)
        if self.is_whole:
            self.claim("finished", self.rounds)
            stopped = self._read("stopped")
            if stopped is not None and stopped.value < self.rounds - 1:
                self._refuse_stop(stopped, own)
            return
        stopped = self.claim("stopped", self.rounds)
        finished = self._read("finished")
        if finished is not None and self.rounds < finished.value - 1:
            self._refuse_stop(own, finished)
        elif abs(stopped.value - self.rounds) > _SLACK_ROUNDS:
            self._refuse_stop(*sorted([own, stopped], key=lambda claim: claim.value))

    def _refuse_stop(self, early: Claim, late: Claim) -> None:
        self.refuse(
            f"Rank {early.rank} left a pass after {early.value} batches while rank {late.rank} went on to "
            f"{late.value}, so samples are lost and the ranks may be in different epochs. {_SAME_PASSES}"
        )

    def all_have_ended(self) -> bool:
        return self._count("ended") >= self._session.size

    def _all_have_settled(self) -> bool:
        return self._count("settled") >= self._session.size

    def wait_for_the_others(self) -> None:
        """Until they have said all that can still differ."""
        if self.verifies and not self._has_waited:
            self._has_waited = True
            condition = self.all_have_begun
            if self.compares_at_end:
                condition = self._all_have_settled
            self._wait(condition, _WAIT_IN_NEXT_PASS, gives_up=True)
            self._session.has_failed()

    def _wait(self, condition: Callable[[], bool], seconds: float, gives_up: bool) -> None:
        if self.loader in self._ledger.given_up or wait_until(condition, min(seconds, _LOOK_SECONDS)):
            return
        if not wait_until(lambda: condition() or self._is_in_vain(), seconds) and gives_up:
            self._ledger.given_up.add(self.loader)

    def _is_in_vain(self) -> bool:
        """Whether some rank has failed, or has died or is in another call before it has begun this pass."""
        session = self._session
        try:
            session.require_not_blocked(None, A_PASS, unless_it_opened=self.loader)
            session.require_alive()
            return session.has_failed() or session.blocked(None) is not None
        except RuntimeError as error:
            if isinstance(error, ReloaderError) and not self.all_have_begun() and not session.has_failed():
                session.report(Failure(type(error).__name__, str(error)))
            return True

    def retire(self) -> bool:
        """Say whether all ranks have ended the pass, and then remove its notes. The last rank removes the counters."""
        if not (self._has_posted_end and self.all_have_ended()):
            return False
        counters = {f"{self.name} {fact}" for fact in _COUNTERS}
        with _unless_the_store_is_gone():
            for name in self._notes - counters:
                self._board.remove(name)
            if self._count("retired", 1) >= self._session.size:
                for name in counters:
                    self._board.remove(name)
        return True


@contextlib.contextmanager
def _unless_the_store_is_gone() -> Iterator[None]:
    """A rank that has finished its work may take the store with it, which must not cost the others their results."""
    with contextlib.suppress(RuntimeError):
        yield
