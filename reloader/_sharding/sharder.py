"""`Sharder`: what a `DistributedLoader` is made of, and the interface of `predict` and the frameworks' adapters."""

import functools
import json
import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Protocol

from reloader._errors import ReloaderTypeError, ReloaderValueError
from reloader._ranks import Channel
from reloader._sharding.agreement import Agreement
from reloader._sharding.counting import weight_of
from reloader._sharding.cursor import Cursor, Mark, Progress
from reloader._sharding.options import Options, Placement
from reloader._sharding.samples import SampleProbe
from reloader._sharding.source import BatchInfo, Count, EpochSpec, Selection, Source
from reloader._sharding.state import LoaderState, OrderRecord, RankSeeds
from reloader._sharding.weights import own_count

if TYPE_CHECKING:
    from reloader._sharding.iterator import EpochIterator


class Driver(Protocol):
    """A framework's loop, which names the epochs, and may take batches before it uses them."""

    def set_epoch(self, epoch: int) -> None: ...

    def owns(self, iterator: object) -> bool:
        """Whether a pass is the loop's own, which all ranks make, and not one that a hook has started."""

    def took(self, iterator: "EpochIterator", progress: Progress, info: BatchInfo | None) -> None:
        """The loop has taken a batch of its own pass. None says that the pass has no batch at all."""

    def makes_windows(self) -> bool:
        """Whether the loop that is running begins a window for each step of its optimizer."""

    def in_use(self, latest: BatchInfo) -> BatchInfo:
        """The batch that the loop is working on."""

    def trained_on(self, latest: Mark | None) -> Mark | None:
        """How far training has come. None is the start of the next epoch."""


class Sharder:
    """A source, the options that it is sharded by, and where it stands. `EpochIterator(sharder)` opens an epoch."""

    def __init__(self, source: Source, options: Options, seed: int, cursor: Cursor) -> None:
        self.source = source
        self.options = options
        self.cursor = cursor
        self.driver: Driver | None = None
        self.home_thread = threading.get_ident()
        kind = f"{options.mode}, {type(source).__name__}, presharded={source.presharded}"
        if options.works_alone:
            kind = "alone"
        size = source.signature().get("length")
        self.agreement = Agreement(kind, size, seed, seed_is_final=not options.draws_its_seed)

    @property
    def seed(self) -> int:
        return self.agreement.seed

    def __getstate__(self) -> dict[str, Any]:
        """A copy goes on from where this stands, as if it had loaded its state."""
        cursor = Cursor(self.cursor.next_epoch, self.cursor.restored)
        mark = self.mark()
        if mark is not None:
            cursor.restore(self.state_at(mark, with_data=False))
        return {**vars(self), "driver": None, "cursor": cursor}

    def placement(self, reading: bool = False) -> Placement:
        placement = self.options.placement(reading)
        if reading and placement.world > 1:
            self._require_known_split()
            if not placement.channel.connected:
                self._require_no_need_to_communicate()
        return placement

    def _require_known_split(self) -> None:
        is_plain_stream = not (self.source.indexed or self.source.has_places)
        if is_plain_stream and self.options.presharded is None:
            raise ReloaderValueError(
                f"{type(self.source.dataset).__name__} is a stream, and whether it splits itself by rank cannot be "
                "seen from outside. If it consists of files or other shards, use reloader.Shards, which reads each "
                "once. Otherwise use distribute(loader, mode, presharded=True) if it splits itself, or "
                "presharded=False to have every rank read all of it and keep its share."
            )

    def _require_no_need_to_communicate(self) -> None:
        options = self.options
        if options.count is not None:
            raise ReloaderValueError(
                "count needs the other ranks' counts, and with rank= nothing is communicated. Leave out rank=, and "
                "start a process group."
            )
        # A `DistributedSampler` makes its shares equal by itself, and `predict` pads only as a precaution.
        needs_equal_steps = options.pads and options.split is None and options.mode != "predict"
        # Without a process group there is no collective in which the longer share could wait.
        if self.source.presharded and needs_equal_steps and Channel.of().connected:
            raise ReloaderValueError(
                "Presharded ranks can pad to equal steps only by communicating, which rank= turns off, so the job "
                "would hang if their shares differ. Leave out rank= and world_size=, and with model parallelism pass "
                "the data-parallel group=. If the shares are known to be equal, pass pad=False."
            )

    def is_in_lockstep(self, placement: Placement) -> bool:
        return self.source.presharded and self.options.pads and placement.channel.connected

    def _rank_seeds(self, placement: Placement) -> RankSeeds:
        rank_seeds = self.agreement.rank_seeds
        if rank_seeds is RankSeeds.UNDECIDED and not placement.channel.connected:
            return RankSeeds.OWN
        return rank_seeds

    def spec(self, placement: Placement, selection: Selection | None = None) -> EpochSpec:
        """The terms of the next pass."""
        return EpochSpec(
            seed=self.seed,
            epoch=self.cursor.next_epoch,
            rank=placement.rank,
            world=placement.world,
            mode=self.options.mode,
            pad=self.options.pads,
            rank_salt=self._rank_seeds(placement).salt(placement.rank),
            restored=self.cursor.restored,
            selection=selection,
            pads_samples=self.options.pad == "samples",
            verify=self.options.verify,
        )

    def introduce(self, placement: Placement) -> None:
        """Make a new loader known to the other ranks."""
        self.agreement.introduce(placement.channel)
        if self.is_in_lockstep(placement):
            self.agreement.post_length(placement.channel, self._own_length(placement))

    def agree_now(self, placement: Placement) -> None:
        """Settle the seed and presharded ranks' lengths by an exchange, where all ranks are known to be here."""
        own_length = None
        if self.is_in_lockstep(placement):
            own_length = functools.partial(self._own_length, placement)
        self.agreement.settle_together(placement.channel, own_length)

    def set_epoch(self, epoch: int) -> None:
        self.cursor.name(epoch)
        if self.cursor.running is None:
            self.agreement.expect_seed(self.placement().channel)
            self.source.set_epoch(self.seed, epoch)

    def _own_length(self, placement: Placement) -> int | None:
        running = self.cursor.running
        if running is not None:
            return running.steps_in_whole_epoch
        if self.source.length_depends_on_epoch:
            self.agreement.expect_seed(placement.channel)
        return self.source.length(self.spec(placement))

    def length(self) -> int:
        placement = self.placement()
        length = self._own_length(placement)
        if length is not None and self.is_in_lockstep(placement):
            length = self.agreement.longest_share(placement.channel, length)
        if length is None:
            raise ReloaderTypeError("This loader has no length, since its sampler or stream has none that is exact.")
        return length

    def steps_left(self) -> int:
        """This rank's steps in the next pass, if the loader has a length."""
        spec = self.spec(self.placement())
        if self.source.presharded:
            return self.length() - spec.position
        return self.source.length(spec, spec.position) or 0

    def batch_in_use(self) -> BatchInfo | None:
        info = self.cursor.info
        if info is None or self.driver is None:
            return info
        return self.driver.in_use(info)

    def loss_weight(self) -> Count:
        """Of the batch in use."""
        info = self.batch_in_use()
        if info is None:
            return 1.0
        window = self.cursor.window
        if window is not None:
            return window.loss_weight(info)
        if info.counted_in_round is not None:
            return weight_of(own_count(info), info.counted_in_round(), self.placement().world)
        if not info.samples:  # asking for the round's size may wait for the other ranks
            return 0.0
        return weight_of(info.samples, info.samples_in_round, info.world)

    def mark(self) -> Mark | None:
        mark = self.cursor.mark()
        if self.driver is not None:
            mark = self.driver.trained_on(mark)
        if mark is None:
            return None
        return mark.outside_its_window()

    def state_at(self, mark: Mark | None, with_data: bool = True) -> LoaderState:
        """The state after a given batch, or with None before the next pass."""
        placement = self.placement()
        self.agreement.expect_seed(placement.channel)
        if self.source.presharded:
            self.agreement.learn_rank_seeds(placement.channel)
        if mark is None:
            spec = self.spec(placement)
            return spec.resumed or self._state(spec, placement, self.source.record_before(spec))
        progress, info = mark
        if info is None and progress.spec.resumed is not None:
            return progress.spec.resumed
        record = progress.evidence.record(info)
        left = not progress.is_open and self.driver is None
        data = None
        if info is not None and with_data and not info.spent:
            data = self.fingerprint(progress)
        return self._state(progress.spec, placement, record, info, left=left, data=data)

    def _state(
        self,
        spec: EpochSpec,
        placement: Placement,
        record: OrderRecord,
        info: BatchInfo | None = None,
        left: bool = False,
        data: str | None = None,
    ) -> LoaderState:
        next_epoch = None
        if self.driver is None and not self.source.needs_consecutive_epochs:  # a driver names each epoch itself
            next_epoch = self.cursor.epoch_after_nested_passes(spec.epoch)
        return LoaderState(
            seed=spec.seed,
            epoch=spec.epoch,
            position=0 if info is None else info.position,
            spent=info is not None and info.spent,
            source=self.source.signature(),
            rank=placement.rank,
            world_size=placement.world,
            rank_seeds=self._rank_seeds(placement).value,
            left=left,
            data=data,
            has_earlier_rules=spec.resumed is not None and spec.resumed.has_earlier_rules,
            next_epoch=next_epoch,
            **vars(record),
        )

    def _has_comparable_samples(self, progress: Progress) -> bool:
        """False if the sampler changes the samples. It gives the dataset the pass's epoch again."""
        if not progress.evidence.data_is_steady():
            return False
        self.source.keep_epoch(progress.spec)
        return True

    def probe_for(self, progress: Progress) -> SampleProbe | None:
        """What loads single samples as an open pass has them. None if it has no batch, and so no reader."""
        probe = progress.evidence.probe
        if probe is None or progress.info is None or not self._has_comparable_samples(progress):
            return None
        return probe.for_keys_like(progress.info.key)

    def fingerprint(self, progress: Progress) -> str | None:
        """Of the data, as JSON text."""
        first_batch = progress.evidence.first_batch
        if first_batch is None or not self._has_comparable_samples(progress):
            return None
        return json.dumps(first_batch.get_fingerprint())

    def load_state(self, stored: Mapping[str, Any], verify: bool) -> None:
        state = LoaderState.from_dict(stored)
        verify = verify and self.options.verify
        source = self.source.for_state(state, self.options.mode)
        state.check_source(source.signature(), verify)
        source.check_state(state)
        self.source = source
        if not verify:
            state = state.unverified()
        self.cursor.restore(state)
        self.agreement.fix_seed(state.seed)
        self.agreement.rank_seeds = RankSeeds(state.rank_seeds)
