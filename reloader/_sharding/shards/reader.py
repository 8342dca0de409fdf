"""One pass over `Shards`: each rank loads its own, and all hand them out in rounds."""

import math
from collections.abc import Callable
from typing import Any, NoReturn

from reloader._errors import ReloaderRuntimeError
from reloader._loaders import WorkerError
from reloader._ranks import ALONE, Failure, require_same, shared
from reloader._sharding.first_round import FirstRound
from reloader._sharding.ledger import A_PASS
from reloader._sharding.loans import Loan, OwnDevices
from reloader._sharding.shards.dealer import Dealer, Pick, Report, Round
from reloader._sharding.shards.feed import Feed
from reloader._sharding.shards.lanes import Facts, News
from reloader._sharding.shards.places import Standing
from reloader._sharding.source import BatchInfo, EpochSpec, Evidence, Peers, Reader
from reloader._sharding.state import OrderRecord

# In the first round a rank cannot ask whether others have run out, so it loads this many batches for them.
_SPARE_BATCHES = 8


class ShardEvidence(Evidence):
    """Each batch's `trail` is a function that gives its round."""

    # False if this rank knows nothing of the others' shards.
    covers_all_ranks = True

    def record(self, info: BatchInfo | None) -> OrderRecord:
        if info is None:
            return OrderRecord()
        return OrderRecord(shards=info.trail().cut.standing().to_stored() | {"all ranks": self.covers_all_ranks})

    def opening(self) -> None:
        return None


class ShardReader(Reader):
    """Without `peers`, this process loads the other ranks' batches too, to know where they stand."""

    evidence: ShardEvidence
    steps_in_whole_epoch = None

    def __init__(
        self, spec: EpochSpec, peers: Peers | None, start: Standing, new_feed: Callable[[int], Feed], busy_ranks: int
    ) -> None:
        """`busy_ranks` is the number of ranks that have a shard to read."""
        self.evidence = ShardEvidence()
        self._spec = spec
        self._peers = peers
        self.is_collective = peers is not None
        self._channel = ALONE if peers is None else peers.channel
        self._dealer = Dealer(spec.world, start)
        if peers is None:
            self._feeds = {rank: new_feed(rank) for rank in range(spec.world)}
        else:
            self._feeds = {spec.rank: new_feed(spec.rank)}
        self._devices = OwnDevices(self._channel)
        self._position = spec.position
        self._failure: Failure | None = None
        self._has_ended = spec.is_spent
        self._first: _FirstDeal | None = None
        if peers is not None and not peers.all_make_it:
            spare = min(spec.world - 1, max(_SPARE_BATCHES, 2 * math.ceil(spec.world / max(busy_ranks, 1))))
            self._first = _FirstDeal(FirstRound(peers, spec, A_PASS), spec, start, new_feed, 1 + spare)

    def __next__(self) -> tuple[BatchInfo, Any]:
        if self._failure is not None:
            raise ReloaderRuntimeError(
                f"This pass cannot go on after an error, or samples would be lost. Resume from the loader's state. "
                f"{self._failure.text}"
            )
        item = None
        if self._first is not None and self._position == self._spec.position and not self._has_ended:
            item = self._first_step(self._first)
        if item is None and not self._has_ended:
            with self._channel.call(A_PASS, lane=self._peers and self._peers.lane):
                item = self._step()
        if item is None:
            self._has_ended = True
            raise StopIteration
        return item

    def _first_step(self, first: "_FirstDeal") -> tuple[BatchInfo, Any] | None:
        feed = self._feeds[self._spec.rank]
        first.post(feed)
        self._position += 1
        if feed.loaded and feed.loaded[0][0].news.failure is None:
            facts, batch = feed.loaded[0]
            self._devices.learn(batch)
            return self._info(_as_loan(facts, None), facts.news.size, first.round), batch
        # The others are in their first step, so a shard that has failed raises in the second, where all ranks can.
        dealt = first.round()
        if dealt.failure is not None and first.is_alone:
            self._fail(dealt.failure)
        pick = self._pick_for(self._spec.rank, dealt)
        if pick is None:
            self._has_ended = dealt.is_last and dealt.failure is None
            return None
        loan = first.borrow(pick)
        return self._info(loan, self._own_samples(dealt), first.round), self._devices.unpack(loan)

    def _step(self) -> tuple[BatchInfo, Any] | None:
        dealer = self._dealer
        if self._first is not None:
            self._catch_up(self._first)
        if dealer.is_done():
            return None
        for feed in self._feeds.values():
            feed.keep_up(dealer.batches_a_round())
        while dealer.needs_news():
            dealer.hear(self._reports())
        dealt = self._deal()
        if not any(dealt.picks):
            return None
        loan = self._hand_over(dealt)
        self._forget(dealt)
        self._position += 1
        if loan is None:
            return None
        is_last = dealt.is_last or not (self._spec.pad or dealer.will_deal_to(self._spec.rank))
        info = self._info(loan, self._own_samples(dealt), lambda: dealt)
        return info._replace(last=is_last, spent=dealt.is_last), loan.batch

    def _catch_up(self, first: "_FirstDeal") -> None:
        """Deal the first round, which this rank has handed out its batch of without knowing the others'."""
        self._first = None
        self._dealer.hear(first.reports(may_be_alone=False))
        dealt = self._dealer.deal()
        rank = self._spec.rank
        have_some_ended = dealt.is_last and dealt.failure is None and not self._spec.pad and None in dealt.picks
        if have_some_ended:
            first.board.serve([pick.number for pick in dealt.picks if pick and pick.rank == rank and pick.number])
        else:
            first.board.finish()
        if dealt.failure is not None:
            self._fail(dealt.failure)
        self._forget(dealt)

    def _reports(self) -> list[Report]:
        for feed in self._feeds.values():
            feed.load_until(self._dealer.batches_a_round() + 1)
        if self._peers is None:
            return [feed.report() for feed in self._feeds.values()]
        spec = self._spec
        place = self._peers.loader, spec.seed, spec.epoch, self._position
        places, reports = zip(*self._channel.exchange((place, self._feeds[spec.rank].report())))
        fix = "Load the same state on every rank, give all the same seed and set_epoch, and read loaders in one order."
        require_same(list(places), "(loader, seed, epoch, position)", fix)
        return list(reports)

    def _deal(self) -> Round:
        dealt = self._dealer.deal()
        if dealt.failure is not None:
            self._fail(dealt.failure)
        return dealt

    def _fail(self, failure: Failure) -> NoReturn:
        self._failure = failure
        loaded = [facts for feed in self._feeds.values() for facts, _ in feed.loaded.values()]
        own = next((facts.error for facts in loaded if facts.news.failure == failure), None)
        self.close()
        try:
            if isinstance(own, WorkerError):
                own.reraise()
            if isinstance(own, Exception):
                raise own
            raise failure.error()
        except Exception as error:
            raise shared(error)  # noqa: B904  # every rank raises in this step

    def _pick_for(self, rank: int, dealt: Round) -> Pick | None:
        """The batch that `rank` hands out, be it as padding."""
        own = dealt.picks[rank]
        if own is not None and own.size:
            return own
        real = [pick for pick in dealt.picks if pick is not None and pick.size]
        if not (real and self._spec.pad):
            return None
        return real[rank % len(real)]

    def _hand_over(self, dealt: Round) -> Loan | None:
        """This rank's batch of the round, after the ranks have sent each other what they lend."""
        rank = self._spec.rank
        own = self._pick_for(rank, dealt)
        if self._peers is not None:
            lent = self._lent(dealt)
            if lent:
                loaded = self._feeds[rank].loaded
                received = self._channel.send_each(
                    lambda: {to: _as_loan(*loaded[pick.number]) for to, pick in lent.items() if pick.rank == rank}
                )
                for loan in received.values():
                    return loan._replace(batch=self._devices.unpack(loan))
        if own is None:
            return None
        facts, batch = self._feeds[own.rank].loaded[own.number]
        self._devices.learn(batch)
        return _as_loan(facts, None)._replace(batch=batch)  # it stays here, so its tensors need not be listed

    def _lent(self, dealt: Round) -> dict[int, Pick]:
        """For each rank that hands out a batch which it has not loaded, that batch."""
        lent = {}
        for borrower, own in enumerate(dealt.picks):
            if own is None or own.rank != borrower:
                pick = self._pick_for(borrower, dealt)
                if pick is not None:
                    lent[borrower] = pick
        return lent

    def _forget(self, dealt: Round) -> None:
        for pick in dealt.picks:
            if pick is not None and pick.rank in self._feeds:
                del self._feeds[pick.rank].loaded[pick.number]

    def _info(self, loan: Loan, samples: int, dealt: Callable[[], Round]) -> BatchInfo:
        return BatchInfo(
            loan.key,
            batched=True,
            start=loan.start,
            position=self._position,
            samples=samples,
            in_round=lambda: sum(pick.size for pick in dealt().picks if pick is not None),
            world=self._spec.world,
            is_padding=not samples,
            trail=dealt,
        )

    def _own_samples(self, dealt: Round) -> int:
        pick = dealt.picks[self._spec.rank]
        return 0 if pick is None else pick.size

    def steps(self) -> None:
        return None

    def close(self) -> None:
        self._has_ended = True
        for feed in self._feeds.values():
            feed.stop()
            feed.loaded.clear()


def _as_loan(facts: Facts, batch: object) -> Loan:
    return Loan.of(facts.places, batched=True, start=facts.places.places[0], batch=batch)


class _FirstDeal:
    """The first round, which is worked out from the ranks' notes only when something asks for it."""

    def __init__(
        self, board: FirstRound, spec: EpochSpec, start: Standing, new_feed: Callable[[int], Feed], batches: int
    ) -> None:
        self.board = board
        self._spec = spec
        self._start = start
        self._new_feed = new_feed
        self._batches = batches
        self._report = Report([], has_ended=False)
        self._round: Round | None = None
        # The other ranks' batches, if this rank has turned out to be alone.
        self._loaded_here: dict[int, Feed] = {}

    @property
    def is_alone(self) -> bool:
        return bool(self._loaded_here)

    def post(self, feed: Feed) -> None:
        feed.load_until(self._batches)
        self._report = feed.report()
        loans = [_as_loan(facts, batch) for facts, batch in feed.loaded.values() if facts.news.failure is None]
        self.board.post([[news.to_json() for news in self._report.news], self._report.has_ended], loans)

    def reports(self, may_be_alone: bool) -> list[Report]:
        notes = self.board.notes(may_be_alone)
        if notes is not None:
            return [Report(list(map(News.from_json, news)), has_ended) for news, has_ended in notes]
        self._loaded_here = {rank: self._new_feed(rank) for rank in range(1, self._spec.world)}
        reports = [self._report]
        for feed in self._loaded_here.values():
            feed.load_until(self._batches)
            reports.append(feed.report())
            feed.stop()
        return reports

    def round(self) -> Round:
        if self._round is None:
            dealer = Dealer(self._spec.world, self._start)
            dealer.hear(self.reports(may_be_alone=True))
            self._round = dealer.deal()
        return self._round

    def borrow(self, pick: Pick) -> Loan:
        if self._loaded_here:
            return _as_loan(*self._loaded_here[pick.rank].loaded[pick.number])
        return self.board.borrow(pick.rank, pick.number)
