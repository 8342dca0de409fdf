"""Drawing each epoch's order from a sampler of the user's own, with nothing undone and no draw wasted."""

import dataclasses
import json
import sys
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from reloader._errors import ReloaderRuntimeError
from reloader._loaders import Key, length, marks, private_copy, with_method
from reloader._outputs import plain
from reloader._random import RandomState, derive_seed, may_seed_globals, seed_globals
from reloader._sharding.digests import Checksum
from reloader._sharding.epochs import EpochSender
from reloader._sharding.orders import Drawn
from reloader._sharding.sampler_memory import Memory, SamplerInspector
from reloader._sharding.source import EpochSpec
from reloader._sharding.state import LoaderState, OrderRecord, other_order

_PREVIEW_UNITS = 16
# How much of an unfinished pass of unknown length is put aside before another pass starts the sampler again.
_MOST_PUT_ASIDE = 1 << 16
_LOOK = "look"
_FIX = (
    "Build it as it was then, and make it depend only on set_epoch and on generators, or give it state_dict and "
    "load_state_dict."
)
# Dropping an iterator closes a generator that it yields from, and that one may be the sampler's own.
_never_dropped: list[Iterator[Any]] = []


@dataclasses.dataclass
class Draw:
    """One epoch's order, and the sampler as it was just before."""

    spec: EpochSpec
    order: Drawn
    memory: Memory
    marks_before: int
    stated_size: int | None
    # Of the dataset, once the first unit is drawn.
    data_marks: list[object]
    iterators_before: list[object]
    readers: int = 0
    # Of the first round's units.
    first_checksum: Checksum | None = None
    can_serve_again: bool = True
    # The marks as a look has left them. If they differ later, the user has changed something.
    marks_after_look: int | None = None


class _Aftermath(NamedTuple):
    """How a pass has left the sampler."""

    # The units that it drew, if it did not reach its end.
    broken_off_at: int | None = None
    marks: int | None = None


class Drawer:
    def __init__(
        self, sampler: Iterable[Key], others: list[object], dataset: object, batches: bool, presharded: bool
    ) -> None:
        """`others` are further objects in which to look for `set_epoch`. With `batches`, a unit is a whole batch."""
        self.sampler = sampler
        self._roots = [*others, sampler]
        self._dataset = dataset
        self._batches = batches
        self._presharded = presharded
        self._inspector = SamplerInspector(sampler, dataset)
        self._sender = EpochSender()
        # A copy of one of torch's random samplers inside `sampler`, whose generator is seeded for each epoch.
        self.reseeded: Any = None
        # An order that no pass has gone far into. It serves the next pass, since a draw cannot be undone.
        self._look: Draw | None = None
        self._latest: Draw | None = None
        self._passes = 0
        # Whether a pass has left something behind in the sampler, beyond its states and generators.
        self.remembers = self._inspector.is_opaque
        self._left_by_latest = _Aftermath()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_look": None, "_latest": None}

    def set_epoch(self, seed: int, epoch: int) -> None:
        if self._look is not None and (self._look.spec.seed, self._look.spec.epoch) == (seed, epoch):
            return
        self._drop_look()
        if not self._sender.has_sent(seed, epoch):
            self._finish_latest()
            self._sender.send(with_method("set_epoch", self._roots, [self._dataset]), seed, epoch)

    def stated_size(self, spec: EpochSpec, epoch: int) -> int | None:
        """`len(sampler)`. Some samplers find it by drawing, and some keep that draw for the pass."""
        if not hasattr(type(self.sampler), "__len__"):
            return None
        inspector = self._inspector
        states = inspector.generator_states()
        before = inspector.marks(with_generators=False) if states else None
        with may_seed_globals(allowed=True), RandomState():
            seed_globals(self._seed(spec, epoch))
            size = length(self.sampler)
        if states and inspector.marks(with_generators=False) == before:
            inspector.load_generators(states)
        return size

    def data_marks(self) -> list[object]:
        return marks(self._dataset, [self.sampler])

    def begin(self, spec: EpochSpec) -> Draw:
        """The order for `spec`. It is a look until `commit`."""
        look = self._look
        if look is None or look.spec != spec or not (look.can_serve_again and self._is_untouched(look)):
            self._drop_look()
            look = self._look = self._new_look(spec)
            self.note_look(look)
        return look

    def _new_look(self, spec: EpochSpec) -> Draw:
        look = self._restore(spec, spec.restored) if spec.restored else self._draw(spec, spec.epoch)
        if spec.selection is None and not self._presharded:
            look.order.need_from(_LOOK, spec.position)
        else:  # the position does not count this order's units
            look.order.need_from(_LOOK, 0)
        return look

    def note_look(self, draw: Draw, can_serve_again: bool = True) -> None:
        """The look has drawn further."""
        if draw is self._look:
            draw.marks_after_look = self._inspector.marks(with_generators=True)
            draw.can_serve_again = can_serve_again

    def commit(self, draw: Draw) -> None:
        draw.order.release(_LOOK)
        if draw is self._look:
            self._look = None
            self._latest = draw
            self._passes += 1

    def _is_untouched(self, look: Draw) -> bool:
        return look.marks_after_look == self._inspector.marks(with_generators=True)

    def _drop_look(self) -> None:
        look = self._look
        self._look = None
        if look is not None and self._is_untouched(look) and not isinstance(self.sampler, Iterator):
            self._inspector.load_generators(look.memory.generators)

    def _finish_latest(self) -> None:
        """Leave the sampler alike on all ranks, and note whether the pass has left anything behind in it."""
        draw = self._latest
        if draw is None:
            return
        self._latest = None
        order = draw.order
        order.sparing = False
        order.count(order.horizon)
        if draw.readers and not self._inspector.is_opaque:
            self._put_aside(draw)
        after = self._inspector.marks(with_generators=self._presharded)
        iterators = self._inspector.iterators()
        self.remembers |= after != draw.marks_before or bool(iterators)
        # An iterator that outlasts a pass has a position that no mark shows.
        self._inspector.is_opaque |= any(one is other for one in iterators for other in draw.iterators_before)
        if order.size is None:
            self._left_by_latest = _Aftermath(broken_off_at=order.drawn, marks=after)
        else:
            self._left_by_latest = _Aftermath(marks=after)

    def _put_aside(self, draw: Draw) -> None:
        """Draw the rest of a pass that is still being read, since the next one will change the sampler under it."""
        order = draw.order
        order.count(max(draw.stated_size or 0, order.drawn + _MOST_PUT_ASIDE) + 1)
        if order.size is None and order.iterator is self.sampler:
            order.iterator = _Restarted(type(self.sampler).__name__)

    def _memory(self) -> Memory:
        broken_off_at, after = self._left_by_latest
        return Memory(
            own_states=self._inspector.own_states(),
            generators=self._inspector.generator_states(),
            passes=self._passes if self.remembers else 0,
            broken_off_at=broken_off_at,
            marks=None if self._inspector.is_opaque else after,
        )

    def _seed(self, spec: EpochSpec, epoch: int) -> int:
        if not self._presharded:
            return derive_seed(spec.seed, epoch, "order")
        if self.reseeded is not None:
            return derive_seed(spec.seed, epoch, "order", spec.rank)
        # A sampler of the user's own may shuffle first and then take this rank's share.
        return derive_seed(spec.seed, epoch, "order", *spec.rank_salt)

    def _draw(self, spec: EpochSpec, epoch: int) -> Draw:
        self.set_epoch(spec.seed, epoch)
        self._finish_latest()
        return self._start(spec, epoch)

    def _start(self, spec: EpochSpec, epoch: int) -> Draw:
        seed = self._seed(spec, epoch)
        if self.reseeded is not None:
            self.reseeded.generator.manual_seed(seed)
        memory = self._memory()
        before = self._inspector.marks(with_generators=self._presharded)
        iterators = self._inspector.iterators()
        stated_size = self.stated_size(spec, epoch)
        self._sender.used_up()
        order = Drawn(self.sampler, seed, self._batches)
        if self._inspector.is_opaque and order.iterator is not self.sampler:
            _never_dropped.append(order.iterator)
        order.sparing = True
        if not order.count(1) and self._passes and order.iterator is self.sampler and not memory.stored_states:
            raise ReloaderRuntimeError(
                "The loader's sampler is an iterator, which an earlier pass has used up. Give the loader a list, or an "
                "object with __iter__."
            )
        return Draw(spec, order, memory, before, stated_size, self.data_marks(), iterators)

    def _restore(self, spec: EpochSpec, state: LoaderState) -> Draw:
        """Bring the sampler to where `state` has it, check its order, and draw `spec`'s epoch."""
        is_own = state.describes(spec.rank, spec.world)
        epoch = state.epoch
        if state.digest_at:  # format 1 may describe an earlier epoch's order
            epoch = state.digest_at[0]
        self._bring_back_memory(spec, state, epoch)
        if epoch != spec.epoch and state.position == 0 and state.digest_at is None:
            return self._draw(spec, spec.epoch)
        draw = self._start(spec, epoch)
        if is_own and state.samplers and not self._matches(draw.order, state):
            draw = self._start(spec, epoch)  # its own state stood at the end of the epoch before, which is now finished
        if is_own and not self._matches(draw.order, state):
            raise other_order(type(self.sampler).__name__, _FIX)
        if epoch == spec.epoch and state.digest_at is None:
            return draw
        self._passes += 1
        draw.order.horizon = draw.order.drawn + 1
        self._latest = draw
        return self._draw(spec, spec.epoch)

    def _bring_back_memory(self, spec: EpochSpec, state: LoaderState, epoch: int) -> None:
        """Leave the sampler as it was just before it drew `epoch`."""
        is_own = state.describes(spec.rank, spec.world)
        memory = json.loads(state.memory or "null")
        if memory is not None and not (state.samplers and is_own):
            self._catch_up(spec, state.epoch, memory)
        self.set_epoch(spec.seed, epoch)
        self._finish_latest()
        if memory is not None and is_own and not self._presharded:
            self._inspector.load_generators(plain.decode(memory["generators"]))
        if state.samplers and (is_own or memory is None or not memory["passes"]):
            self._load_own_states(state.samplers, is_own)

    def _load_own_states(self, states: list[Any], is_own: bool) -> None:
        try:
            self._inspector.load_own_states(states)
        except ReloaderRuntimeError:
            if is_own:  # another rank's state may well be refused, and the pass is drawn from its start anyway
                raise

    def _catch_up(self, spec: EpochSpec, epoch: int, memory: dict[str, Any]) -> None:
        """Draw the earlier passes again, until the sampler looks as it did after them."""
        self._finish_latest()
        for earlier in range(epoch - (memory["passes"] - self._passes), epoch):
            if memory["marks"] is not None and memory["marks"] == self._left_by_latest.marks:
                break
            draw = self._draw(spec, max(earlier, 0))
            draw.order.need_from(self, sys.maxsize)
            draw.order.horizon = memory["broken_off_at"] or _MOST_PUT_ASIDE * draw.order.block
            self._latest = draw
            self._passes += 1
            self._finish_latest()
        self._passes = max(self._passes, memory["passes"])

    def _matches(self, order: Drawn, state: LoaderState) -> bool:
        if state.checksum is not None:
            expected = Checksum(*state.checksum)
            if self._presharded:
                order.need_from(_LOOK, 0)
            else:
                order.need_from(_LOOK, min(state.position, expected.units))
            return order.count(expected.units) == expected.units and order.checksum(expected.units) == expected
        if state.digest is None:
            return True
        if state.digest_at:
            return order.digest(state.digest_at[1]) == state.digest
        units_per_position = state.source.get("batch_size") or 1
        return order.digest(state.position * units_per_position) == state.digest

    def record(self, memory: Memory, checksum: Checksum | None) -> OrderRecord:
        return OrderRecord(checksum=checksum and list(checksum), samplers=memory.stored_states, memory=memory.stored)

    def record_before(self, spec: EpochSpec) -> OrderRecord:
        """The record for a pass that has not begun. Only a sampler that remembers something is tried, on a copy."""
        look = self._look
        if look is not None and look.spec == spec and self._is_untouched(look):
            return self.record(look.memory, look.first_checksum)
        self.set_epoch(spec.seed, spec.epoch)
        self._finish_latest()
        memory = self._memory()
        can_be_copied = not self._inspector.is_opaque and (memory.stored_states or not self._inspector.iterators())
        if not (memory.stored_states or memory.passes) or not can_be_copied:
            return self.record(memory, None)
        return self.record(memory, self._preview(spec))

    def _preview(self, spec: EpochSpec) -> Checksum | None:
        seed = self._seed(spec, spec.epoch)
        if self.reseeded is not None:
            self.reseeded.generator.manual_seed(seed)
        trial = private_copy(self.sampler, share=[self._dataset])
        if trial is self.sampler:
            return None
        order = Drawn(trial, seed, self._batches)
        order.sparing = True
        return order.checksum(order.count(_PREVIEW_UNITS))


class _Restarted(Iterator[Any]):
    def __init__(self, name: str) -> None:
        self._name = name

    def __next__(self) -> Any:
        raise ReloaderRuntimeError(
            f"{self._name} is its own iterator, and another pass has started it again in the middle of this one. Give "
            "the other pass a loader and a sampler of its own."
        )
