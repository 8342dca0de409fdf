"""What the ranks settle about one loader: which it is, its seed, and presharded ranks' seeds and lengths."""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import torch

from reloader._errors import ReloaderRuntimeError
from reloader._ranks import Channel, Session, shared, wait_until
from reloader._sharding.identity import Identity, LoaderName
from reloader._sharding.ledger import A_PASS, A_PRESHARDED_PASS, Ledger
from reloader._sharding.registry import Registry
from reloader._sharding.state import RankSeeds

# Rank 0 may have made a presharded loader alone, so it waits only this long for the other ranks' lengths.
_WAIT_FOR_LENGTHS_ON_FIRST = 10.0
_WAIT_FOR_LENGTHS = 600.0
_UNSIZED = 1 << 62


class Agreement:
    def __init__(self, kind: str, size: int | None, seed: int, seed_is_final: bool) -> None:
        self.seed = seed
        # False for a seed that this rank has drawn, until it is replaced by rank 0's.
        self.seed_is_final = seed_is_final
        self.rank_seeds = RankSeeds.UNDECIDED
        self._name = LoaderName.new(kind, size)
        # Equal for loaders that the ranks could mistake for each other.
        self.likeness = f"{kind}, {size}"
        self._start_over(None)

    def _start_over(self, session: Session | None) -> None:
        """Forget all that holds only within one session."""
        self._session = None if session is None else weakref.ref(session)
        self.identity: Identity | None = None
        self._guess: Identity | None = None
        # Whether the identity comes from an exchange, and so cannot be another loader's.
        self.is_certain = False
        # Whether a pass has compared the data, and found nothing.
        self.has_compared_data = False
        # The longest share's length, and what `len` has said before that was known for sure.
        self._longest: int | None = None
        self._told: int | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_session": None}

    def fix_seed(self, seed: int) -> None:
        """Use `seed`, which every rank must have."""
        self.seed = seed
        self.seed_is_final = True

    def succeed(self, earlier: "Agreement") -> None:
        """Go on with the random numbers of the loader that this one replaces."""
        self.fix_seed(earlier.seed)
        self.rank_seeds = earlier.rank_seeds

    def introduce(self, channel: Channel) -> None:
        """Make the loader known, once a session."""
        if channel.connected and (self._session is None or self._session() is not channel.session):
            self._start_over(channel.session)
            self._adopt(Registry.of(channel).add(self._name, self.seed, owner=self))

    def _adopt(self, identity: Identity | None) -> None:
        self.identity = identity
        if identity is not None and not self.seed_is_final:
            self.fix_seed(identity.seed)

    def expect_seed(self, channel: Channel) -> None:
        """Before the first pass, go by the seed that rank 0 has drawn, so that `set_epoch` draws alike on all ranks."""
        self.introduce(channel)
        if channel.connected and not self.seed_is_final:
            self.seed = self._likely_identity(channel).seed

    def _likely_identity(self, channel: Channel) -> Identity:
        if self.identity is not None:
            return self.identity
        if self._guess is None:
            self._guess = Registry.of(channel).guess(self._name) or Identity.own(self._name, self.seed)
        return self._guess

    def settle(self, channel: Channel, presharded: bool) -> Identity:
        """Before a pass, take rank 0's identity and seed, and learn how presharded ranks are seeded."""
        self.introduce(channel)
        if self.identity is None:
            call = A_PRESHARDED_PASS if presharded else A_PASS
            with channel.call(call):
                self._adopt(Registry.of(channel).find(self._name, call))
        assert self.identity is not None
        if presharded and self.rank_seeds is RankSeeds.UNDECIDED:
            self._decide_rank_seeds(channel, self.identity)
        return self.identity

    def settle_together(self, channel: Channel, own_length: Callable[[], int | None] | None) -> None:
        """The same by an exchange, where all ranks are known to be here. `own_length` is for presharded training."""
        if channel.connected:
            self.introduce(channel)
            self._adopt(channel.on_first(lambda: self.identity))
            self.is_certain = True
            if own_length is not None:
                self._longest = self._reduce_lengths(channel, channel.together(own_length))
                self._told = None

    def _decide_rank_seeds(self, channel: Channel, identity: Identity) -> None:
        """Rank 1 decides, by whether it is seeded like rank 0. Rank 0 does not wait for that."""
        session = channel.session
        note = f"{identity.id} rank seeds"
        Ledger.of(channel).attach(identity.id, note)
        if channel.rank == 1 and torch.initial_seed() == identity.initial_seed:
            session.board.first(note, RankSeeds.SHARED.value)
        elif channel.rank == 1:
            session.board.first(note, RankSeeds.OWN_AFTER_FIRST.value)
        elif channel.rank:

            def while_waiting() -> None:
                session.require_not_blocked(1, A_PRESHARDED_PASS)
                session.require_alive(1)

            with channel.call(A_PRESHARDED_PASS):
                session.wait(lambda: session.board.read(note), while_waiting)
        self.learn_rank_seeds(channel)

    def learn_rank_seeds(self, channel: Channel) -> None:
        if self.rank_seeds is RankSeeds.UNDECIDED and self.identity is not None and channel.connected:
            with contextlib.suppress(RuntimeError):  # the store may be gone
                note = channel.session.board.peek(f"{self.identity.id} rank seeds")
                self.rank_seeds = RankSeeds(note or RankSeeds.UNDECIDED.value)

    def post_length(self, channel: Channel, own: int | None, loader_id: str | None = None) -> None:
        loader_id = loader_id or str(self._name)
        note = f"{loader_id} length {channel.rank}"
        Ledger.of(channel).attach(loader_id, note)
        with contextlib.suppress(RuntimeError):
            channel.session.board.post(note, _as_number(own))

    def longest_share(self, channel: Channel, own: int) -> int | None:
        """The length of presharded training. None if some rank's share has none."""
        self.introduce(channel)
        if self._longest is None and self._told is None:
            self._told = self._wait_for_lengths(channel, own)
        return _as_length(max(own, self._longest or self._told or 0))

    def _wait_for_lengths(self, channel: Channel, own: int) -> int:
        session = channel.session
        loader_id = self._likely_identity(channel).id
        self.post_length(channel, own, loader_id)
        notes = [f"{loader_id} length {rank}" for rank in range(channel.size)]
        seconds = _WAIT_FOR_LENGTHS if channel.rank else _WAIT_FOR_LENGTHS_ON_FIRST
        with contextlib.suppress(RuntimeError):
            wait_until(lambda: session.board.has(*notes) or session.blocked(None) or session.has_failed(), seconds)
            return max(session.board.read_all(notes) or [own])
        return own

    def confirm_length(self, channel: Channel, own: int | None) -> int | None:
        """Called by all presharded ranks together. Raises on all if `len` has told some rank too short a length."""
        told = self._told
        self._told = None
        longest = self._longest = self._reduce_lengths(channel, own)
        if channel.reduce_number(told is not None and told < longest < _UNSIZED, "max"):
            raise shared(
                ReloaderRuntimeError(
                    "len(loader) was asked for long before every rank had called distribute, and has left out that "
                    f"the longest share has {longest} batches. Call torch.distributed.barrier() between the two."
                )
            )
        return _as_length(longest)

    @staticmethod
    def _reduce_lengths(channel: Channel, own: int | None) -> int:
        return channel.reduce_number(_as_number(own), "max")


def _as_number(length: int | None) -> int:
    """A share without a length counts as longer than any other."""
    if length is None:
        return _UNSIZED
    return length


def _as_length(number: int) -> int | None:
    if number == _UNSIZED:
        return None
    return number
