"""One pass over a stream: reading every batch in turn, and keeping this rank's."""

import dataclasses
from collections import deque
from typing import TYPE_CHECKING, Any

from reloader._random import RandomState
from reloader._sharding.padding import padded_batch, repeated
from reloader._sharding.sketches import Sketch, Tally
from reloader._sharding.source import BatchInfo, EpochSpec, Evidence, Reader
from reloader._sharding.state import OrderRecord, other_order
from reloader._sharding.streams.past import Past, Shelf, StreamRecord
from reloader._sharding.streams.reading import Item
from reloader._sharding.streams.resuming import Tape
from reloader._sharding.streams.stream import PassMade
from reloader._sharding.summaries import Summary

if TYPE_CHECKING:
    from reloader._sharding.streams.source import StreamSource

_FIX = "Sort its list of files, and seed it or let it use the global generators."


@dataclasses.dataclass
class StreamEvidence(Evidence):
    epoch: int
    past: Past
    shelf: Shelf
    shelf_number: int
    # Of the first batch.
    digest: str | None = None
    summary: Summary | None = None
    # Of all batches, once the stream has ended.
    sketch: Sketch | None = None

    def record(self, info: BatchInfo | None) -> OrderRecord:
        bookmarks = self.shelf.latest(self.shelf_number, self.past, self.epoch, 0 if info is None else info.position)
        record = StreamRecord(self.past, bookmarks)
        if info is not None:
            record = dataclasses.replace(record, tally=info.trail)
        if info is not None and isinstance(info.checksum, Sketch) and info.checksum.batches == info.position:
            record = dataclasses.replace(record, sketch=info.checksum)
        return OrderRecord(digest=self.digest, stream=record.to_stored())

    def opening(self) -> Summary | None:
        return self.summary

    def whole(self) -> Sketch | None:
        return self.sketch


class StreamReader(Reader):
    evidence: StreamEvidence

    def __init__(self, source: "StreamSource", spec: EpochSpec, record: StreamRecord) -> None:
        self.evidence = StreamEvidence(spec.epoch, record.past, source.shelf, source.shelf_number(spec))
        self._source = source
        self._spec = spec
        self._record = record
        self._world = 1 if source.presharded else spec.world
        self._rank = 0 if source.presharded else spec.rank
        self._stated = source.stated_size()
        self.steps_in_whole_epoch = source.length(spec)
        self._tape: Tape | None = None
        self._is_committed = False
        self._waiting: deque[Item] = deque()
        self._next_number = spec.position
        self._has_ended = spec.is_spent
        self._limit = None if spec.selection is None else spec.selection.limit
        # Of the batches before the pass, and of those up to the latest round.
        self._before = self._handed_out = Sketch()

    def __next__(self) -> tuple[BatchInfo, Any]:
        if self._tape is None:
            self._source.keep_epoch(self._spec)
        else:
            self._tape.reading.stream.keep_epoch(self._spec)
        with RandomState():
            return self._step()

    def _step(self) -> tuple[BatchInfo, Any]:
        dealt = self._next_round()
        is_padding = self._rank >= len(dealt)
        if not dealt or (is_padding and not self._spec.pad):
            raise StopIteration
        item = dealt[self._rank % len(dealt)]
        item.make()
        self._hand_out(item)
        self._handed_out = dealt[-1].sketch
        position = dealt[-1].number + 1
        is_short = len(dealt) < self._world
        in_round = sum(len(each.positions) for each in dealt)
        info = BatchInfo(
            repeated(item.positions, item.rows) if item.rows > len(item.positions) else item.positions,
            batched=True,
            start=item.number,
            position=position,
            samples=0 if is_padding else len(item.positions),
            in_round=in_round,
            world=self._world,
            is_padding=is_padding,
            last=is_short or self._ends_as_stated(position),
            spent=is_short and (not self._source.presharded or self._spec.world == 1),
            checksum=self._handed_out,
        )
        if item.error is not None:
            self.failed = info
            item.raise_error()
        if self._spec.pads_samples:
            return padded_batch(info, item.content, max(each.rows for each in dealt))
        return info, item.content

    def _hand_out(self, item: Item) -> None:
        if self._tape is not None:
            self._tape.hand_out(item)

    def _next_round(self) -> list[Item]:
        count = 0
        while count < self._world and self._read_ahead(count + 1):
            item = self._waiting[count]
            if item.was_unreadable:  # every rank has met this error, and can go on without the batch
                del self._waiting[count]
                self._hand_out(item)
                item.raise_error()
            # This rank's batch is made before the stream moves on, which may reuse its samples' memory.
            if count == self._rank:
                item.make()
            count += 1
        return [self._waiting.popleft() for _ in range(count)]

    def _ends_as_stated(self, position: int) -> bool:
        """Whether this rank's batch was its last by the stated length, and reading on shows that to be true."""
        needed = 1 if self._spec.pad else self._rank + 1
        return self._stated is not None and position + needed > self._stated and not self._read_ahead(needed)

    def _read_ahead(self, count: int) -> bool:
        """Read until `count` wanted batches wait. Says whether there were so many."""
        selection = self._spec.selection
        while len(self._waiting) < count and not self._has_ended:
            item = None if self._next_number == self._limit else self._read()
            if item is None:
                self._end()
            elif selection is None or selection.wants(item.number):
                self._waiting.append(item)
        return len(self._waiting) >= count

    def _read(self) -> Item | None:
        tape = self._tape
        if tape is None or (tape.kept is None and not self._is_committed):  # another pass has gone on with the look
            tape = self._start()
        item = tape.item(self._next_number)
        if self._next_number == self._spec.position:
            self._note_start(tape, item)
        elif self._next_number == self._spec.position + 1:  # after a single sample, a position has risen by one too
            self._note_memory(tape)
        self._next_number += 1
        return item

    def _start(self) -> Tape:
        try:
            tape = self._tape = self._source.tape_for(self._spec, self._record)
        except BaseException:
            self._has_ended = True
            raise
        self._before = self._handed_out = tape.before
        for number in range(self._spec.position, self._next_number):
            tape.item(number)
        if self._is_committed or self._spec.selection is not None:
            self.commit()
        return tape

    def _note_start(self, tape: Tape, first: Item | None) -> None:
        resumed = self._spec.resumed
        self.evidence.digest = tape.digest or (resumed.digest if resumed else None)
        self.evidence.summary = tape.summary
        self._note_memory(tape)
        self._has_ended = True
        if first is None and tape.unreadable is not None:  # the run that saved the state may have caught it too
            tape.unreadable.raise_error()  # but it has ended the stream
        if resumed is not None:
            self._require_same_replay(tape)
        self._has_ended = False

    def _require_same_replay(self, tape: Tape) -> None:
        spec = self._spec
        resumed = spec.resumed
        assert resumed is not None
        expected = self._record.sketch
        begins_otherwise = resumed.digest and tape.digest and resumed.digest != tape.digest
        if (
            (expected is None or not tape.before.begins_like(expected))
            and begins_otherwise
            and resumed.describes(spec.rank, spec.world)
        ):
            raise other_order("the stream", _FIX)
        if tape.before.batches < resumed.position:
            may_have_ended = self._source.presharded and spec.world > 1 and (spec.pad or resumed.rank != spec.rank)
            if expected is not None or not may_have_ended:
                raise resumed.beyond_the_end()
        elif expected is not None and tape.before.parts_from(expected):
            raise other_order("the stream", _FIX)

    def _end(self) -> None:
        self._has_ended = True
        if self._tape is not None:
            self.evidence.sketch = self._tape.reading.sketch
            self._note_memory(self._tape)

    def _note_memory(self, tape: Tape) -> None:
        """A state after the last batch must say that the pass has left something in the stream."""
        past = self._record.past
        memory = tape.reading.memory()
        self.evidence.past = Past(max(memory, past.memory) if past.passes else memory, past.passes)

    def tally(self, at_start: bool = False) -> Tally:
        return (self._before if at_start else self._handed_out).tally

    def steps(self) -> int | None:
        return self._source.length(self._spec, self._spec.position)

    def commit(self) -> None:
        tape = self._tape
        if tape is not None and tape.kept is None and not self._is_committed:
            self._tape = tape = None
        self._is_committed = True
        if tape is not None:
            tape.kept = None
        self._source.commit(tape)
        self._source.note_pass(self._record.past, PassMade(self._spec.epoch, None), self.evidence.past.memory)

    def close(self) -> None:
        tape = self._tape
        self._tape = None
        self._has_ended = True
        if tape is not None and not self._is_committed:
            self._source.pause_look(tape)
        elif tape is not None:
            tape.reading.close()
            self._source.note_pass(self._record.past, tape.reading.made(), tape.reading.memory())
