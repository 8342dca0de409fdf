"""Turning an order and a plan into this rank's keys, with what is known about each batch."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from reloader._loaders import Coverage, Key, indices_of
from reloader._sharding.orders import Drawn, Order
from reloader._sharding.padding import padded_key
from reloader._sharding.plan import Plan, Share
from reloader._sharding.source import BatchInfo


class KeyLayout(NamedTuple):
    """How units become keys and positions."""

    # Whether units are samples that are cut into batches here. If not, each unit is a key.
    cuts_batches: bool
    batched: bool
    # Presharded ranks have different samples, so their common position counts rounds.
    units_per_position: int
    # False where other ranks have orders of their own.
    knows_all_ranks: bool
    coverage: Coverage | None
    # Whether a key is filled up with repeats, to the largest of its round or at least to this size.
    pad_to: int | None = None


class PlannedSteps:
    """This rank's steps through an order, from unit `start` on.

    A step is known for sure only once the order has been drawn beyond it. But a sampler may change the dataset for each
    batch, so `guess` gives a key before that.
    """

    def __init__(self, order: Order, plan: Plan, start: int, stated: int | None, layout: KeyLayout) -> None:
        self._order = order
        self._drawn = order if isinstance(order, Drawn) else None
        self._drawn_sparingly = self._drawn is not None and self._drawn.sparing
        self._plan = plan
        self._layout = layout
        self._stated = stated
        self._next_round = start
        self._shares: Iterator[Share] = plan.shares(order.count, start, stated)
        self._coverage = layout.coverage if not start else None
        self._samples = 0
        self._latest: Share | None = None
        self._data_marks: Callable[[], object] | None = None
        # Whether drawing beyond the first batch has changed the dataset, so that the batch cannot be loaded again.
        self.has_changed_the_data = False
        if self._drawn is not None:
            self._drawn.need_from(id(self), start)

    def skip_all(self) -> None:
        """The epoch has nothing left. The sampler still runs to its end, as it did before the state was saved."""
        self._order.count(self._next_round + self._plan.batch * self._plan.world)
        self._shares = iter(())
        self._drawn_sparingly = False
        self._coverage = None

    def watch_first_step(self, data_marks: Callable[[], object]) -> None:
        self._data_marks = data_marks

    def guess(self) -> tuple[Share, Key] | None:
        """This rank's share and key if the next round is a full one. It draws nothing beyond that share."""
        may_be_padded = self._layout.pad_to is not None and not self._layout.cuts_batches
        if self._drawn is None or not self._drawn_sparingly or may_be_padded:
            return None
        share = self._plan.full_share(self._next_round)
        if self._drawn.count(share.stop) < share.stop:
            return None
        keys = self._order.take(share.start, share.stop)
        return share, keys if self._layout.cuts_batches else keys[0]

    def has_come_true(self, guess: Share) -> bool:
        """Whether the latest step is the one that was guessed."""
        latest = self._latest
        return latest is not None and (latest.start, latest.stop) == (guess.start, guess.stop)

    def is_sure_of(self, share: Share) -> bool:
        """Whether a guess will hold. The last rounds of samples are spread, which only a stated length can rule out.

        That may be untrue, so it is relied on only for a sampler that has changed the dataset, or may yet.
        """
        plan = self._plan
        if (plan.world == 1 and plan.least < 2) or not (plan.least or plan.drop_round):
            return True
        is_needed = self._latest is None or self.has_changed_the_data
        return is_needed and self._stated is not None and share.round_stop + plan.batch * plan.world <= self._stated

    def _next_share(self) -> Share | None:
        data_marks = self._data_marks
        if data_marks is None:
            return next(self._shares, None)
        self._data_marks = None
        before = data_marks()
        share = next(self._shares, None)
        self.has_changed_the_data = data_marks() != before
        return share

    def next(self) -> BatchInfo | None:
        share = self._latest = self._next_share()
        if share is None:
            self._require_coverage()
            return None
        plan = self._plan
        key, own, total = self._key_and_sizes(share)
        self._next_round = share.round_stop
        checksum = None
        if self._drawn is not None:
            checksum = self._drawn.checksum(share.round_stop)
            self._drawn.need_from(id(self), share.round_stop)
            self._drawn.horizon = max(self._drawn.horizon, share.round_start + 3 * plan.batch * plan.world + plan.world)
        if share.rank_ends:
            self._require_coverage()
        return BatchInfo(
            key,
            self._layout.batched,
            share.start,
            position=-(-share.round_stop // self._layout.units_per_position),
            samples=0 if share.is_padding else own,
            in_round=total,
            world=plan.world,
            is_padding=share.is_padding,
            last=share.rank_ends,
            spent=share.rounds_end and self._layout.knows_all_ranks,
            checksum=checksum,
        )

    def _key_and_sizes(self, share: Share) -> tuple[Key, int, int]:
        """The key, the number of its samples, and that of the round's."""
        stride = self._plan.batch * self._plan.world
        if self._layout.cuts_batches:
            key = self._order.take(share.start, share.stop, stride)
            total = share.round_stop - share.round_start
            return self._padded(key, len(key), -(-total // self._plan.world)), len(key), total
        keys = self._order.take(share.round_start, share.round_stop, stride)
        sizes = list(map(self._size, keys))
        self._samples += sum(sizes)
        own = share.start - share.round_start
        return self._padded(keys[own], sizes[own], max(sizes)), sizes[own], sum(sizes)

    def _padded(self, key: Key, samples: int, largest: int) -> Key:
        pad_to = self._layout.pad_to
        return key if pad_to is None else padded_key(key, samples, max(largest, pad_to))

    @property
    def may_plan_ahead(self) -> bool:
        """A sampler that is drawn sparingly may change the dataset for each batch."""
        return not self._drawn_sparingly

    def _size(self, key: Key) -> int:
        return len(key) if type(key) is list else len(indices_of(key, self._layout.batched))

    def _require_coverage(self) -> None:
        coverage = self._coverage
        self._coverage = None
        if coverage is not None and self._order.size is not None:
            rest = self._order.take(self._next_round, self._order.size) if self._next_round < self._order.size else []
            coverage.require(self._order.size, self._samples + sum(map(self._size, rest)))

    def close(self) -> None:
        if self._drawn is not None:
            self._drawn.release(id(self))
