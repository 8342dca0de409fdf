"""Keeping ranks in step whose loaders each have their own share, of a size that the others do not know."""

import dataclasses
from collections.abc import Callable
from typing import Any

from reloader._ranks import Failure, require_same, shared
from reloader._sharding.agreement import Agreement
from reloader._sharding.first_round import FirstRound
from reloader._sharding.ledger import A_PRESHARDED_PASS
from reloader._sharding.loans import Loan, OwnDevices
from reloader._sharding.padding import padded_batch
from reloader._sharding.sketches import Tally
from reloader._sharding.source import BatchInfo, EpochSpec, Peers, Reader
from reloader._sharding.state import other_order


class LockstepReader(Reader):
    """A presharded rank's batches with true loss weights, and then padding until every rank's have ended.

    A step takes one small reduction. In a pass that may be a look, the first waits for no rank unless it must.
    Each batch's `trail` is the sum of all ranks' tallies.
    """

    is_collective = True

    def __init__(
        self, own: Reader, peers: Peers, spec: EpochSpec, agreement: Agreement, batch_size: int | None
    ) -> None:
        self._batch_size = batch_size
        self._peers = peers
        self._spec = spec
        self._agreement = agreement
        self._has_confirmed_start = False
        self.steps_in_whole_epoch = own.steps_in_whole_epoch
        self.evidence = own.evidence
        self._own = own
        self._channel = peers.channel
        self._position = spec.position
        self._first_round: _FirstBatches | None = None
        if not peers.all_make_it:
            self._first_round = _FirstBatches(peers, spec)
        self._has_started = False
        # Loaded, and not yet handed out. It stays here if another rank's batch fails.
        self._item: tuple[BatchInfo, Any] | None = None
        self._devices = OwnDevices(peers.channel)

    def __next__(self) -> tuple[BatchInfo, Any]:
        first_round = self._first_round
        if first_round is not None and not self._has_started:
            self._has_started = True
            return self._first_step(first_round)
        with self._channel.call(A_PRESHARDED_PASS, lane=self._peers.lane):
            self._first_round = None
            if first_round is not None:
                first_round.finish()
            item = self._step()
        if item is None:
            raise StopIteration
        return item

    def _load(self) -> None:
        if self._item is None:
            self._item = next(self._own, None)

    def _load_and_tell(self) -> tuple[str, list[float]]:
        """This rank's samples, whether it has run out, whether it goes on after this step, and its tally."""
        self._load()
        samples = 0
        goes_on = False
        if self._item is not None:
            samples = self._item[0].samples
            goes_on = not self._item[0].last
        return self._peers.loader, [samples, self._item is None, goes_on, *self._own.tally()]

    def _confirm_start(self) -> None:
        self._has_confirmed_start = True
        longest = self._agreement.confirm_length(self._channel, self.steps_in_whole_epoch)
        replayed = Tally(*self._channel.add_up(lambda: self._own.tally(at_start=True)))
        resumed = self._spec.resumed
        if resumed is None:
            return
        if longest is not None and resumed.position > longest:
            raise shared(resumed.beyond_the_end())
        stored = resumed.stream and resumed.stream["tally"]
        if stored and resumed.is_verified and replayed.differs_from(Tally(*stored)):
            raise shared(other_order("some rank's stream", "Build it as it was then, and seed it."))

    def _take(self) -> tuple[BatchInfo, Any] | None:
        item = self._item
        self._item = None
        if item is not None:
            self._devices.learn(item[1])
        return item

    def _first_step(self, first_round: "_FirstBatches") -> tuple[BatchInfo, Any]:
        try:
            self._load()
        except Exception as error:
            first_round.post_failure(error)
            raise
        item = self._take()
        first_round.post(item)
        if item is None:
            loan = first_round.borrow()
            if loan is None:
                raise StopIteration
            item = self._padding(loan)
        if self._spec.pads_samples and item[0].rows != self._batch_size:
            item = padded_batch(*item, first_round.most_rows())
        self._position += 1
        return self._in_round(item, first_round.samples, last=False, tally=None)

    def _step(self) -> tuple[BatchInfo, Any] | None:
        channel = self._channel
        loaders, (in_round, idle, going_on, *tally) = channel.share_and_add(self._load_and_tell)
        require_same(list(loaders), "which presharded loader they read", "Read them in one order.")
        if not self._has_confirmed_start:
            self._confirm_start()
        item = self._take()
        if idle == channel.size:
            return None
        self._position += 1
        if idle:
            item = self._lend_or_borrow(item)
        assert item is not None
        if self._spec.pads_samples:
            item = padded_batch(*item, channel.reduce_number(item[0].rows, "max"))
        return self._in_round(item, int(in_round), last=not going_on, tally=Tally(*tally))

    def _lend_or_borrow(self, own: tuple[BatchInfo, Any] | None) -> tuple[BatchInfo, Any]:
        """The lowest rank that has a batch sends it to all, as padding for those that have none."""
        channel = self._channel
        if own is not None:
            channel.send_from(channel.reduce_number(channel.rank, "min"), lambda: _as_loan(own))
            return own
        loan: Loan | None = channel.send_from(channel.reduce_number(channel.size, "min"), lambda: None)
        assert loan is not None
        return self._padding(loan)

    def _padding(self, loan: Loan) -> tuple[BatchInfo, Any]:
        return BatchInfo(loan.key, loan.batched, loan.start, position=0, is_padding=True), self._devices.unpack(loan)

    def _in_round(
        self, item: tuple[BatchInfo, Any], samples: int | Callable[[], int], last: bool, tally: Tally | None
    ) -> tuple[BatchInfo, Any]:
        info, batch = item
        world = self._channel.size
        info = info._replace(
            position=self._position, in_round=samples, world=world, last=last, spent=False, trail=tally
        )
        return info, batch

    def steps(self) -> int | None:
        return self._own.steps()

    def commit(self) -> None:
        self._own.commit()

    def close(self) -> None:
        self._own.close()


def _as_loan(item: tuple[BatchInfo, Any]) -> Loan:
    info, batch = item
    return Loan.of(info.key, info.batched, info.start, batch)


class _FirstBatches:
    """The size of each rank's first batch, or why it has failed."""

    def __init__(self, peers: Peers, spec: EpochSpec) -> None:
        self._round = FirstRound(peers, spec, A_PRESHARDED_PASS)
        self._rank = peers.channel.rank
        self._has_told_failure = False

    def post(self, item: tuple[BatchInfo, Any] | None) -> None:
        if item is None:
            self._round.post({"size": None}, [])
        else:
            self._round.post({"size": item[0].samples, "rows": item[0].rows}, [_as_loan(item)])

    def post_failure(self, error: Exception) -> None:
        self._has_told_failure = True
        self._round.post({"size": None, "failure": dataclasses.asdict(Failure.of(self._rank, error))}, [])

    def _sizes(self) -> list[int | None]:
        notes = self._round.notes() or []
        for note in notes:
            if "failure" in note and not self._has_told_failure:
                self._has_told_failure = True
                raise Failure(**note["failure"]).error()
        return [note["size"] for note in notes]

    def samples(self) -> int:
        return sum(size or 0 for size in self._sizes())

    def most_rows(self) -> int:
        return max(note.get("rows", 0) for note in self._round.notes(may_be_alone=True) or [{}])

    def borrow(self) -> Loan | None:
        """Another rank's first batch, or None if no rank has one."""
        for rank, size in enumerate(self._sizes()):
            if size is not None:
                return self._round.borrow(rank, 0)
        return None

    def finish(self) -> None:
        self._sizes()
        self._round.finish()
