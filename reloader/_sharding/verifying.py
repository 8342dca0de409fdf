"""What the ranks compare in a pass: its terms, its order, and once for each loader the data."""

import json
from collections.abc import Callable
from typing import Any

from reloader._loaders import length
from reloader._ranks import in_main_thread
from reloader._sharding.cursor import Progress
from reloader._sharding.digests import hash_contents
from reloader._sharding.ledger import Entry, Ledger
from reloader._sharding.options import Placement
from reloader._sharding.registry import Registry
from reloader._sharding.samples import SampleProbe
from reloader._sharding.sharder import Sharder
from reloader._sharding.source import BatchInfo, EpochSpec, Evidence, Source
from reloader._sharding.summaries import batches_differ

_OWN_SHARE = "If each rank's loader holds only its own share, use distribute(loader, mode, presharded=True)."
_SAME_LOADER = f"Every rank must pass the same loader and arguments. {_OWN_SHARE}"
_SAME_PLACE = (
    "Load the same state on every rank, give all the same set_epoch, and let all make each pass that goes beyond the "
    "first batch."
)
_SEED_THE_SPLIT = (
    "If it comes from a random split, seed the split alike on all ranks, as in "
    "random_split(dataset, sizes, generator=torch.Generator().manual_seed(0))."
)
_SAME_SHARDS = "Give Shards all shards on every rank, and in one order: sort lists of files, and seed every shuffle."
_FIXES = {
    "the seed": "Pass the same seed or none, and if you load a state, load the same one on every rank.",
    "the epoch": _SAME_PLACE,
    "the position": _SAME_PLACE,
    "the loader's Subset indices' hash": _SEED_THE_SPLIT,
    "the loader's shards": _SAME_SHARDS,
    "the loader's shard names' hash": _SAME_SHARDS,
}
# Shares count as identical once they have this many different batches in common, among the first few.
_TELLING_BATCHES = 8
_MOST_HASHED = 32
# How often a rank tries to raise together with the others, before it raises alone.
_MOST_ATTEMPTS = 4


def terms_of(spec: EpochSpec, source: Source) -> dict[str, Any]:
    """What must be the same in all ranks' loaders."""
    terms: dict[str, Any] = {"the mode": spec.mode, "pad": spec.pad, "presharded": source.presharded}
    if not source.presharded:
        terms |= {f"the loader's {name}": value for name, value in source.signature().items()}
        terms |= {"the batch size": source.units_per_batch, "drop_last": source.drop_last}
    return json.loads(json.dumps(terms))


class PassVerifier:
    """Follows one pass through the ledger, and raises what the ranks find at a moment when all of them can."""

    def __init__(self, sharder: Sharder, placement: Placement) -> None:
        self._sharder = sharder
        self._channel = placement.channel
        self._session = placement.channel.session
        self._ledger = Ledger.of(self._channel)
        self._registry = Registry.of(self._channel)
        self.identity = sharder.agreement.settle(self._channel, presharded=sharder.source.presharded)
        self.name = self._ledger.next_pass(self.identity.id)
        self._is_first_pass = not sharder.agreement.has_compared_data
        if self._is_first_pass:
            self._session.opened.append(self.identity.id)
            self._registry.note_pass(self.identity, 1)
        self._entry: Entry | None = None
        self._comparer: _Comparer | None = None
        self._share: _ShareDigest | None = None
        if self._is_first_pass and sharder.source.presharded and sharder.options.verify:
            self._share = _ShareDigest()
        self._first: BatchInfo | None = None
        self._evidence: Evidence | None = None
        # Set if the dataset may only read forward, so that its samples are compared after the last batch.
        self._deferred_progress: Progress | None = None
        self._attempts = 0

    def begin(self, progress: Progress) -> None:
        """The pass has gone beyond a look."""
        if self._entry is not None or self._session.is_over:
            return
        sharder = self._sharder
        self._evidence = progress.evidence
        self._ledger.attach(self.identity.id, f"loader {self.identity.id}")
        entry = self._entry = self._ledger.begin(self.identity.id)
        if self._is_first_pass:
            self._registry.note_more_than_a_look(self.identity)
        if sharder.options.verify and not (sharder.options.pads or sharder.driver) and in_main_thread():
            self._channel.uneven_passes.add(entry)
        entry.verifies = sharder.options.verify
        entry.compares_at_end = self._share is not None
        entry.compares_stops &= sharder.source.has_equal_shares or sharder.options.pads
        if entry.verifies:
            self._comparer = _Comparer(entry, progress.spec, sharder.source, self._channel.rank)
            self._compare(self._comparer, progress)
        entry.has_begun()
        if self._first is not None:
            self._note_round(entry, self._first)
        all_ended_earlier = self._ledger.settle_earlier(entry)
        sharder.agreement.has_compared_data = True
        # A rank that is between passes cannot be waiting for this one's step, and will hear before it takes its own.
        self._raise_if_all_can(regardless=lambda: all_ended_earlier and not entry.all_have_begun())

    def _compare(self, comparer: "_Comparer", progress: Progress) -> None:
        comparer.compare_start(progress.evidence, has_batches=progress.info is not None)
        if not self._is_first_pass or self._session.failure is not None:
            return
        first_batch = progress.evidence.first_batch
        if first_batch is None or first_batch.allows_extra_loads:
            self._compare_data(comparer, progress)
        else:
            self._deferred_progress = progress

    def _compare_data(self, comparer: "_Comparer", progress: Progress) -> None:
        probe = self._sharder.probe_for(progress)
        if probe is None:
            return
        if self._sharder.source.presharded:
            comparer.require_other_dataset(probe)
        else:
            comparer.compare_samples(probe)

    def step(self, info: BatchInfo, batch: object) -> None:
        """A batch is about to be handed out."""
        if self._share is not None and batch is not None:
            self._share.add(info, batch)
        if self._entry is None:
            self._first = info
        elif not self._session.is_over:
            self._note_round(self._entry, info)
            if self._session.failure is not None and self._entry.rounds > 2:
                self._raise_if_all_can(regardless=lambda: self._attempts >= _MOST_ATTEMPTS)

    def _note_round(self, entry: Entry, info: BatchInfo) -> None:
        entry.step(None if self._sharder.source.presharded else info.checksum)
        if self._may_be_another_loader():
            if in_main_thread():
                self._check_loader(entry, info)
            elif entry.rounds.bit_count() == 1:
                self._check_threads_loader(entry)
        if info.last:
            self._conclude(entry)
        else:
            self._compare_share(at_end=False)

    def _may_be_another_loader(self) -> bool:
        """Whether the seed still rests on a guess."""
        sharder = self._sharder
        return self._is_first_pass and sharder.options.draws_its_seed and not sharder.agreement.is_certain

    def _check_threads_loader(self, entry: Entry) -> None:
        """Threads start their passes in no fixed order, so the ranks cannot compare that order."""
        if self._registry.may_be_mistaken(self.identity):
            entry.refuse_loader(0)

    def _check_loader(self, entry: Entry, info: BatchInfo) -> None:
        """Compare once, at a round that shows on all ranks alike that the pass is more than a look."""
        source = self._sharder.source
        likeness = self._sharder.agreement.likeness
        if self._sharder.options.pads:
            if entry.rounds == 1:
                entry.require_same_loader(likeness)
        elif source.has_equal_shares and entry.rounds == 2 and not info.spent:
            entry.require_same_loader(likeness)
        elif source.has_equal_shares and entry.rounds <= 2 and info.last and source.order_may_be_random:
            # Some ranks may have no batch of so short a pass. They miss all that have this many in a batch.
            entry.require_same_loader(f"{likeness}, short, {source.batch_size}")

    def _conclude(self, entry: Entry) -> None:
        if entry.is_whole:
            return
        self._compare_share(at_end=True)
        if self._deferred_progress is not None and self._comparer is not None:
            entry.compares_at_end = True
            self._compare_data(self._comparer, self._deferred_progress)
        whole = None
        if entry.verifies and self._evidence is not None and not self._sharder.source.presharded:
            whole = self._evidence.whole()
        entry.compares_at_end |= whole is not None
        entry.conclude(whole)

    def _compare_share(self, at_end: bool) -> None:
        if self._share is None:
            return
        digest = self._share.take(at_end)
        if digest is not None and self._comparer is not None:
            self._comparer.require_other_share(digest)

    def finish(self) -> None:
        """The pass has come to its end on this rank."""
        entry = self._entry
        if entry is None or self._session.is_over:
            return
        self._conclude(entry)
        entry.linger(self._is_first_pass)
        if self._may_be_another_loader() and not in_main_thread():
            self._check_threads_loader(entry)
        if self._sharder.source.presharded:
            self._sharder.agreement.learn_rank_seeds(self._channel)
        if self._is_first_pass and not entry.all_have_begun():
            self._registry.raise_if_refused_elsewhere()
            entry.warn_that_it_may_be_alone()
        # A rank that is still in some pass will raise at its end at the latest, so the error cannot get lost.
        self._raise_if_all_can(regardless=lambda: entry.all_have_ended() and not entry.another_pass_has_begun())

    def _raise_if_all_can(self, regardless: Callable[[], bool]) -> None:
        if self._session.failure is None:
            return
        self._attempts += 1
        if self._session.all_can_stop() or regardless():
            self._session.raise_failure()

    def announce(self, error: Exception) -> None:
        self._channel.announce(error)

    def close(self) -> None:
        """It may be called by the garbage collector, so it waits for no rank."""
        if self._entry is not None:
            self._entry.is_over = True
            self._channel.uneven_passes.discard(self._entry)
        elif self._is_first_pass:
            self._registry.note_pass(self.identity, -1)


class _Comparer:
    """Compares one pass's facts with the first rank's. It only reports what it finds."""

    def __init__(self, entry: Entry, spec: EpochSpec, source: Source, rank: int) -> None:
        self._entry = entry
        self._spec = spec
        self._source = source
        self._rank = rank

    def compare_start(self, evidence: Evidence, has_batches: bool) -> None:
        spec = self._spec
        if not self._compare_terms("terms", terms_of(spec, self._source)):
            return
        # To a rank whose share is empty, a look is a whole pass. Its epoch may so run ahead, which harms nobody.
        if not has_batches and spec.resumed is None:
            return
        place = {"the epoch": spec.epoch, "the position": spec.position, "the seed": spec.seed}
        if not self._compare_terms("place", place):
            return
        if self._source.split is not None:
            self._require_own_share()
        if not self._source.presharded:
            self._compare_opening(evidence.opening())

    def _compare_terms(self, fact: str, terms: dict[str, Any]) -> bool:
        first = self._entry.claim(fact, terms)
        for name in {**terms, **first.value}:
            if terms.get(name) != first.value.get(name):
                self._refuse_term(name, {first.rank: first.value.get(name), self._rank: terms.get(name)})
                return False
        return True

    def _refuse_term(self, name: str, values: dict[int, Any]) -> None:
        listing = ", ".join(f"{value!r} on rank {rank}" for rank, value in sorted(values.items()))
        fix = _FIXES.get(name, _SAME_LOADER)
        self._entry.refuse(f"The ranks disagree on {name}: {listing}. {fix}")

    def _require_own_share(self) -> None:
        first = self._entry.claim(f"share {self._spec.rank}", None)
        if first.rank != self._rank:
            self._entry.refuse(
                f"The DistributedSamplers of ranks {sorted([first.rank, self._rank])} both have "
                f"rank={self._spec.rank}. Give each process its own."
            )

    def _compare_opening(self, opening: Any) -> None:
        if opening is None:
            return
        first = self._entry.claim("opening", opening)
        if self._source.indexed:
            if first.value != opening:
                self._entry.refuse_order(first.rank, "from the start")
        elif batches_differ(first.value, opening):
            self._entry.refuse_stream(first.rank, "stream's first batch differs")

    def compare_samples(self, probe: SampleProbe) -> None:
        """See that an index means the same sample here as on the first rank."""
        own = probe.fingerprint()
        if not (own["indices"] or own["splits"]):
            return
        first = self._entry.claim("samples", own)
        if first.rank == self._rank:
            return
        difference = probe.difference(first.value, own)
        if difference is None:
            return
        fix = f"Build it alike on all ranks: sort lists of files, and seed every shuffle. {_OWN_SHARE}"
        if "Subset" in difference:
            fix = _SEED_THE_SPLIT
        self._entry.refuse(
            f"An index means different samples on rank {first.rank} and rank {self._rank}: {difference}. So samples "
            f"would be repeated and lost. {fix}"
        )

    def require_other_dataset(self, probe: SampleProbe) -> None:
        """Presharded ranks that each shuffle all of one and the same dataset have identical shares.

        Without a shuffle their batches show that, and an extra load could consume a record of a sequential reader.
        """
        source = self._source
        if not source.shuffles_whole_dataset():
            return
        identity = probe.identity(self._rank)
        if identity is not None:
            self.require_other_share(hash_contents([length(source.dataset), identity]))

    def require_other_share(self, digest: str) -> None:
        first = self._entry.claim(f"holder of {digest}", None)
        if first.rank != self._rank:
            ranks = sorted([first.rank, self._rank])
            self._entry.refuse(
                f"With presharded=True, ranks {ranks[0]} and {ranks[1]} have the very same samples, so each would be "
                "used more than once. Split the data by rank, or have it split for you with presharded=False."
            )


class _ShareDigest:
    """A hash of a presharded rank's first batches, once they are varied enough to tell shares apart."""

    def __init__(self) -> None:
        self._hashes: list[str] = []
        self._is_done = False

    def add(self, info: BatchInfo, batch: object) -> None:
        if not (self._is_done or info.is_padding or self._is_telling() or len(self._hashes) == _MOST_HASHED):
            self._hashes.append(hash_contents(batch))

    def _is_telling(self) -> bool:
        return len(set(self._hashes)) >= _TELLING_BATCHES

    def take(self, at_end: bool) -> str | None:
        """The hash, once. A short share needs only two different batches, since it is compared whole."""
        is_whole = at_end and len(self._hashes) < _MOST_HASHED and len(set(self._hashes)) > 1
        if self._is_done or not (self._is_telling() or is_whole):
            return None
        self._is_done = True
        return hash_contents(self._hashes)
