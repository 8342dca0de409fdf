"""Finding out which of rank 0's loaders a loader is, and so its seed. Rank 0 never waits for that.

Where ranks make one loader from different lines, or several from one line in different orders, its name does not tell.
They then take the one that rank 0 is reading. That is a guess, which is checked once the pass is more than a look.
"""

import collections
import contextlib
import dataclasses
import os
import time
import weakref
from typing import Any, NamedTuple

from reloader._ranks import Channel, Failure, Session, in_main_thread, wait_until
from reloader._sharding.identity import Identity, LoaderName

# After this long without a loader of the same name on rank 0, one of another name will do.
_PATIENCE = 0.3
# Of several like loaders from one line, a rank waits this long to see which one rank 0 reads.
_WAIT_FOR_RANK_0_TO_READ = 10.0
# Threads start in no fixed order, so rank 0 gets this long to open the loader of the same name as well.
_WAIT_FOR_RANK_0S_THREADS = 3.0
# What waits for a seed only to call `set_epoch` or `len` gives up after this long, and asks again in the pass.
_WAIT_BEFORE_A_PASS = 60.0
_WAIT_FOR_REFUSAL = 2.0
# Rank 0 lists its latest few loaders, and keeps more posted by name while they live. Reading one posts it again.
_MOST_POSTED = 1024
_MOST_LISTED = 32


class _Listed(NamedTuple):
    """One of rank 0's loaders."""

    identity: Identity
    was_opened: bool
    # In a pass that is open, or that was more than a look.
    is_read: bool
    was_more_than_a_look: bool
    # Whether it is the latest that rank 0 has made or opened.
    is_latest: bool


class Registry:
    """Rank 0 posts its loaders here, and the other ranks look theirs up."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._board = session.board
        self._pid = os.getpid()
        # On rank 0, its latest loaders with the number of passes that are open or have counted.
        self._reading: dict[Identity, int] = {}
        self._living: weakref.WeakValueDictionary[str, object] = weakref.WeakValueDictionary()
        self._opened: set[Identity] = set()
        self._counted: set[Identity] = set()
        self._latest: Identity | None = None
        # On the other ranks, the names of their own latest loaders, and the ids that those have turned out to have.
        self._known: collections.deque[str] = collections.deque(maxlen=4 * _MOST_POSTED)
        # Their loaders that no pass has identified yet, and those that one has, with the id that each has got.
        self._unread: collections.deque[LoaderName] = collections.deque(maxlen=_MOST_POSTED)
        self._identified: collections.deque[tuple[LoaderName, str]] = collections.deque(maxlen=_MOST_POSTED)
        # The ids that a thread has chosen by the order of reading alone, which says little in threads.
        self._doubtful: set[str] = set()
        self._has_refused = False

    @classmethod
    def of(cls, channel: Channel) -> "Registry":
        return channel.session.part(cls)

    def add(self, name: LoaderName, seed: int, owner: object) -> Identity | None:
        """Note a new loader. On rank 0 this gives its identity, which a rank that was ahead may have chosen."""
        self._known.append(str(name))
        self._unread.append(name)
        self._living[str(name)] = owner
        own = Identity.own(name, seed)
        with contextlib.suppress(RuntimeError):  # the store may be gone
            if self._has_refused:
                self._has_refused = False
                self._board.post("refused loader", note=False)
            if not self._session.rank:
                return self._post(str(name), own)
        if self._session.rank:
            return None
        return own

    def _post(self, name: str, proposal: Identity) -> Identity:
        identity = Identity(*self._board.first(f"loader {name}", proposal))
        self._reading[identity] = self._reading.pop(identity, 0)
        self._latest = identity
        for older in list(self._reading)[:-_MOST_LISTED]:
            if older.id not in self._living or len(self._reading) > _MOST_POSTED:
                self._reading.pop(older, None)
                self._opened.discard(older)
                self._counted.discard(older)
                self._board.remove(f"loader {older.id}")
        self._publish()
        return identity

    def _publish(self) -> None:
        latest = list(self._reading.items())[-_MOST_LISTED:]
        listed = [
            _Listed(
                each,
                was_opened=each in self._opened,
                is_read=count > 0,
                was_more_than_a_look=each in self._counted,
                is_latest=each == self._latest,
            )
            for each, count in latest
        ]
        self._board.post("loaders", listed)

    def _listed(self) -> list[_Listed]:
        return [_Listed(Identity(*each), *facts) for each, *facts in self._board.read("loaders") or ()]

    def note_pass(self, identity: Identity, change: int) -> None:
        """On rank 0, a first pass has opened, or has proved to be a look."""
        # A forked worker's garbage collector may close a pass too, and must keep off the store's socket.
        if self._session.rank or os.getpid() != self._pid:
            return
        with contextlib.suppress(RuntimeError):
            if change > 0:
                if identity not in self._reading:
                    self._post(identity.id, identity)
                self._reading[identity] = self._reading.pop(identity, 0) + change
                self._opened.add(identity)
                self._latest = identity
            elif identity in self._reading:
                self._reading[identity] += change
            self._publish()

    def note_more_than_a_look(self, identity: Identity) -> None:
        if identity in self._reading:
            self._counted.add(identity)
            with contextlib.suppress(RuntimeError):
                self._publish()

    def _named(self, name: LoaderName) -> Identity | None:
        note = self._board.peek(f"loader {name}")
        if note is None:
            return None
        return Identity(*note)

    def _likeliest(self, name: LoaderName, is_being_read: bool) -> Identity | None:
        """The first of rank 0's loaders that is none of this rank's others, one of the same kind if there is one."""
        listed = self._listed()
        for each in listed:
            if each.identity.id == str(name):
                return each.identity
        if is_being_read:
            listed = [each for each in listed if each.is_read or (each.was_opened and each.is_latest)]
        others = [each.identity for each in listed if each.identity.id not in self._known]
        alike = [each for each in others if each.kind == name.kind]
        if alike:
            return alike[0]
        if others and is_being_read:
            return others[0]
        return None

    def _among_siblings(self, name: LoaderName, named: Identity) -> Identity:
        """Ranks may make a line's loaders in different orders, as from a set of names, and still read them in one."""
        unread = {str(each) for each in list(self._unread) if each.site == name.site}
        taken = {loader_id for other, loader_id in list(self._identified) if other != name}
        if len(unread) < 2 and named.id not in taken:
            return named
        found = named
        start = time.monotonic()

        def is_found() -> bool:
            nonlocal found
            found, is_settled = self._choose_sibling(name, named, taken, waited=time.monotonic() - start)
            return is_settled or self._session.has_failed() or bool(self._session.blocked(0))

        wait_until(is_found, _WAIT_FOR_RANK_0_TO_READ)
        return found

    def _choose_sibling(
        self, name: LoaderName, named: Identity, taken: set[str], waited: float
    ) -> tuple[Identity, bool]:
        """The likeliest of the line's loaders, and whether waiting longer would tell no more."""
        siblings = [each for each in self._listed() if each.identity.id.startswith(name.site)]
        free = [each for each in siblings if each.identity.id not in taken]
        numbers_hold = named.id not in taken and all(name.has_been_made_here(each.identity.id) for each in siblings)
        for each in free:
            if each.identity == named and (each.was_more_than_a_look or (each.was_opened and numbers_hold)):
                return named, True
        for each in free:
            if each.was_more_than_a_look:
                return each.identity, in_main_thread() or not numbers_hold or waited > _WAIT_FOR_RANK_0S_THREADS
        for each in reversed(free):
            if each.is_read:  # it may be a look that rank 0 holds on to, so the number counts for more while it can
                return each.identity, not numbers_hold and waited > _PATIENCE
        return named, False

    def guess(self, name: LoaderName) -> Identity | None:
        """The loader's identity as far as it can be told before a pass, or None if rank 0 does not make it in time."""
        session = self._session
        start = time.monotonic()
        found: Identity | None = None

        def is_found() -> bool:
            nonlocal found
            found = self._named(name)
            if found is None and time.monotonic() > start + _PATIENCE:
                found = self._likeliest(name, is_being_read=False)
                return bool(found or session.has_failed() or session.blocked(0) or self._refusal())
            return found is not None

        with contextlib.suppress(RuntimeError):
            wait_until(is_found, _WAIT_BEFORE_A_PASS)
        return found

    def find(self, name: LoaderName, call: str) -> Identity:
        """The loader's identity, for which a rank other than 0 waits as long as it takes."""
        session = self._session
        start = time.monotonic()
        found: Identity | None = None

        def is_found() -> bool:
            nonlocal found
            found = self._named(name)
            if found is None and time.monotonic() > start + _PATIENCE:
                found = self._adopt_likeliest(name)
            return found is not None

        def while_waiting() -> None:
            if time.monotonic() > start + _WAIT_FOR_REFUSAL:
                self.raise_if_refused_elsewhere()
            session.require_not_blocked(0, call)
            session.require_alive(0)

        session.wait(is_found, while_waiting)
        assert found is not None
        identity = self._among_siblings(name, found)
        if identity != found and not in_main_thread():
            self._doubtful.add(identity.id)
        self._known.append(identity.id)
        self._identified.append((name, identity.id))
        if name in self._unread:
            self._unread.remove(name)
        return identity

    def _adopt_likeliest(self, name: LoaderName) -> Identity | None:
        """If rank 0 makes a loader of this name after all, it will go by this choice."""
        likeliest = self._likeliest(name, is_being_read=True)
        if likeliest is None:
            return None
        return Identity(*self._board.first(f"loader {name}", likeliest))

    def may_be_mistaken(self, identity: Identity) -> bool:
        """For a pass in a thread: whether it is in doubt, or rank 0 reads a like loader that this rank has none for."""
        if identity.id in self._doubtful:
            return True
        if not self._session.rank or any(each.kind == identity.kind for each in list(self._unread)):
            return False
        try:
            alike = [each for each in self._listed() if each.identity.kind == identity.kind]
        except RuntimeError:  # the store may be gone
            return False
        is_passed_over = any(each.identity == identity and not each.is_read for each in alike)
        unknown = [each for each in alike if each.was_more_than_a_look and each.identity.id not in self._known]
        return is_passed_over and bool(unknown)

    def report_refusal(self, error: Exception) -> None:
        """Leave word for ranks that wait for this loader in vain. It stops none, as the error may be handled."""
        self._has_refused = True
        with contextlib.suppress(RuntimeError):
            self._board.post("refused loader", dataclasses.asdict(Failure.of(self._session.rank, error)))

    def _refusal(self) -> dict[str, Any] | None:
        with contextlib.suppress(RuntimeError):
            return self._board.read("refused loader") or None
        return None

    def raise_if_refused_elsewhere(self) -> None:
        """Raise if another rank's latest `distribute` has failed."""
        refusal = self._refusal()
        if refusal:
            raise Failure(**refusal).error()
