"""Sharding a loader that can only be read from its start: an `IterableDataset`, or any other iterable."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

from reloader._errors import ReloaderTypeError
from reloader._loaders import (
    Change,
    LoaderParts,
    carries_an_iterator,
    describe,
    held_iterators,
    layers,
    length,
    marks,
    rebuild,
    with_method,
)
from reloader._sharding.plan import Plan
from reloader._sharding.source import EpochSpec, Peers, Reader, Source
from reloader._sharding.state import LoaderState, OrderRecord
from reloader._sharding.streams.memory import Memory
from reloader._sharding.streams.mirror import Mirror
from reloader._sharding.streams.past import Past, Shelf, StreamRecord
from reloader._sharding.streams.reader import StreamReader
from reloader._sharding.streams.reading import Reading
from reloader._sharding.streams.resuming import Tape, catch_up, jump, passes_made
from reloader._sharding.streams.stream import Origin, PassMade, Stream

# Without a generator of its own, torch seeds the workers from the global one, which a pass sets.
_SETTINGS = {"in_order": True, "generator": None}


@dataclasses.dataclass
class _Look:
    """A pass that has not gone beyond its first batch. It stays open, since a stream may not begin alike twice."""

    tape: Tape
    spec: EpochSpec
    origin: Origin
    # What the dataset looked like after it.
    marks: list[object] | None = None


class StreamSource(Source):
    indexed = False

    def __init__(
        self, loader: Any, given: LoaderParts | None, mode: str, presharded: bool, has_true_length: bool
    ) -> None:
        self.pristine = own = loader
        self.presharded = presharded
        if given is not None:
            with contextlib.suppress(ReloaderTypeError):  # one that cannot be copied is read as it is
                self.pristine = rebuild(given, Change()).outermost
                own = rebuild(given, Change(keep_all=mode == "predict", settings=_SETTINGS)).outermost
        self._is_rebuilt = own is not loader
        self._stream = Stream(own, self._is_rebuilt, presharded)
        inner = loader if given is None else given.loader
        self.dataset = getattr(inner, "dataset", None)
        if self.dataset is None:
            self.dataset = loader
        self.batch_size = getattr(inner, "batch_size", None)
        self.batched = given is None or given.batched
        self.counted = self._stream.is_counted
        parts = describe(own)
        self.drop_last = getattr(inner if parts is None else parts.loader, "drop_last", None) is True
        # Each worker ends on a short batch of its own, which the loader's length does not count.
        self._has_true_length = has_true_length and not (self._stream.workers > 1 and self.counted)
        # Its dataset holds an iterator, which a look that is dropped would have taken samples from.
        self._is_one_shot = bool(held_iterators(self.dataset)) and not with_method("set_epoch", [self.dataset, own])
        self._look: _Look | None = None
        self._past = Past()
        self.shelf = Shelf()

    def __getstate__(self) -> dict[str, Any]:
        look = self._look
        # One that is loading its first batch is starting workers, whose `collate_fn` may be what leads to this object.
        if look is not None and (look.tape.kept or look.marks is not None):
            self._drop_look()
        return {**vars(self), "_look": None}

    @property
    def loader(self) -> Any:
        return self._stream.loader

    def signature(self) -> dict[str, Any]:
        return {
            "unit": "stream",
            "length": None if self.presharded else length(self.dataset),
            "batch_size": self.batch_size if isinstance(self.batch_size, int) else None,
            "num_workers": self._stream.workers,
            "presharded": self.presharded,
        }

    def stated_size(self) -> int | None:
        if not self._has_true_length:
            return None
        return length(self.loader)

    def length(self, spec: EpochSpec, start: int = 0) -> int | None:
        size = self.stated_size()
        if size is None:
            return None
        rank, world = self.share_to_take(spec)
        return Plan(batch=1, world=world, rank=rank, pad=spec.pad).steps(size, start)

    def set_epoch(self, seed: int, epoch: int) -> None:
        look = self._look
        if look is not None and (look.spec.seed != seed or (look.spec.epoch != epoch and not self._is_one_shot)):
            self._drop_look()
        if self._look is None:
            self._stream.set_epoch(seed, epoch)

    def keep_epoch(self, spec: EpochSpec) -> None:
        self._stream.keep_epoch(spec)

    def check_state(self, state: LoaderState) -> None:
        if state.stream is not None:
            StreamRecord.from_stored(state.stream)

    def open(self, spec: EpochSpec, peers: Peers | None) -> Reader:
        self.set_epoch(spec.seed, spec.epoch)
        record = self._record_for(spec)
        if self._stream.has_state:
            self.shelf.begin(spec, peers if self.presharded else None, record.bookmarks.get(self.shelf_number(spec)))
        return StreamReader(self, spec, record)

    def shelf_number(self, spec: EpochSpec) -> int:
        return spec.rank if self.presharded else 0

    def _record_for(self, spec: EpochSpec) -> StreamRecord:
        """What is known of the stream where the pass begins."""
        restored = spec.restored
        if restored is None or restored.stream is None:
            return StreamRecord(self._past)
        record = StreamRecord.from_stored(restored.stream)
        if self.presharded and restored.world_size != spec.world:
            record = dataclasses.replace(record, bookmarks={})
        if spec.resumed is None or spec.is_spent:
            past = record.past
            if restored.position and spec.resumed is None:
                past = past.after(_pass_up_to(restored), past.memory)
            if past.memory is Memory.WHOLE_PASS:  # a bookmark then saves reading the earlier passes again
                return StreamRecord(past, record.bookmarks)
            return StreamRecord(past)
        if not (restored.is_verified and restored.describes(spec.rank, spec.world)):
            return dataclasses.replace(record, sketch=None)
        return record

    def record_before(self, spec: EpochSpec) -> OrderRecord:
        record = self._record_for(spec)
        bookmarks = record.bookmarks
        if spec.restored is None:
            bookmarks = self.shelf.latest(self.shelf_number(spec), record.past, spec.epoch, position=0)
        stored = StreamRecord(record.past, bookmarks).to_stored()
        return OrderRecord(digest=self._digest_by_a_look(spec), stream=stored)

    def _digest_by_a_look(self, spec: EpochSpec) -> str | None:
        """A wrapper may go on where its last pass has stopped, which a restored one would not. A look shows that."""
        if not (self._stream.has_been_read and self._is_rebuilt and carries_an_iterator(self.loader)):
            return None
        with (
            contextlib.closing(StreamReader(self, spec, self._record_for(spec))) as reader,
            contextlib.suppress(Exception),
        ):
            next(reader, None)
        return reader.evidence.digest

    def tape_for(self, spec: EpochSpec, record: StreamRecord) -> Tape:
        """A tape that stands at the pass's position, unless the stream has ended before."""
        look = self._look
        if look is None or not self._can_go_on(look, spec):
            self._drop_look()
            look = self._look = self._new_look(spec, record)
            look.tape.reading.on_bookmark = self.shelf.add
        look.spec = spec
        look.marks = None
        look.tape.seek(spec.position)
        return look.tape

    def _can_go_on(self, look: _Look, spec: EpochSpec) -> bool:
        if isinstance(self.loader, Iterator):
            return True
        if self._is_one_shot and look.tape.before.batches <= spec.position and not look.tape.reading.has_ended:
            return True
        return look.spec == spec and look.marks in (None, self._marks())

    def _marks(self) -> list[object]:
        collate = getattr(self.loader, "collate_fn", None)
        return marks(self.dataset) + marks(getattr(collate, "__self__", collate))

    def pause_look(self, tape: Tape) -> None:
        if self._look is not None and self._look.tape is tape:
            self._look.marks = self._marks()
            self._look.origin.pause()

    def _drop_look(self) -> None:
        look = self._look
        if look is None or isinstance(self.loader, Iterator):
            return
        self._look = None
        look.tape.kept = None
        look.tape.reading.close()
        if self._stream.has_living_workers:  # the look has counted in them
            self._stream.start_over()
        else:
            look.origin.go_back(self._stream)

    def _new_look(self, spec: EpochSpec, record: StreamRecord) -> _Look:
        if self._stream.is_busy and self._stream.has_living_workers:  # they belong to a pass that is still open
            self._stream = self._stream.with_other_workers()
        if spec.restored is not None and spec.restored.stream is not None and self._is_ahead_of(record.past):
            self._stream.start_over()
        origin = self._stream.note_origin()
        tape = self._jump(spec, record)
        if tape is None:
            catch_up(self._stream, spec, record.past)
            reading = Reading(self._stream, spec, len(record.past.passes))
            tape = Tape(reading, record.past, compares_ranks=spec.world > 1 and not self.presharded)
        return _Look(tape, spec, origin)

    def _is_ahead_of(self, past: Past) -> bool:
        stream = self._stream
        made = stream.history[: passes_made(stream)]
        if stream.memory is Memory.FIRST_BATCH:
            return [each.epoch for each in made] != [each.epoch for each in past.passes[: len(made)]]
        return tuple(made) != past.passes[: len(made)] or stream.is_busy

    def _jump(self, spec: EpochSpec, record: StreamRecord) -> Tape | None:
        stream = self._stream
        past = record.past
        number = self.shelf_number(spec)
        bookmark = record.bookmarks.get(number)
        is_behind = passes_made(stream) < len(past.passes)
        if bookmark is None and is_behind:
            bookmark = self.shelf.latest(number, past, spec.epoch, position=0).get(number)
        if bookmark is None or not stream.has_state:
            return None
        if bookmark.passes < len(past.passes) and not is_behind:  # the stream is past the bookmark already
            return None
        if stream.has_state_in_workers:  # new ones, which have copies anyway
            stream.start_over()
            return jump(stream, spec, past, bookmark, record.sketch)
        # A state that is inexact, or that stays in force for later epochs, must not get into the user's own stream.
        copy = stream.copy()
        mirror = Mirror(_users_objects(stream), _users_objects(copy), lambda: stream.passes_ever)
        tape = jump(copy, spec, past, bookmark, record.sketch)
        if tape is None:
            return None
        if past.memory is not Memory.WHOLE_PASS:
            tape.mirror = mirror
            return tape
        # Catching up with the copy would cost whole epochs. Its state has proven exact, so the stream itself takes it.
        tape.reading.close()
        stream.stop_workers()
        return jump(stream, spec, past, bookmark, record.sketch)

    def commit(self, tape: Tape | None) -> None:
        if self._look is not None and self._look.tape is tape:
            self._look = None
        self._stream.has_been_read = True
        self._stream.use_up_epoch()

    def note_pass(self, past: Past, made: PassMade, memory: Memory) -> None:
        self._past = past.after(made, memory)


def _pass_up_to(state: LoaderState) -> PassMade:
    if state.spent:
        return PassMade(state.epoch, None)
    return PassMade(state.epoch, state.position)


def _users_objects(stream: Stream) -> list[object]:
    """What the user may change in the middle of a pass."""
    inner = layers(stream.loader)
    if not inner:
        return [stream.loader]
    return [stream.dataset, inner[-1].collate_fn]
