"""Bringing a stream to where a pass begins: by its own state where that proves exact, and else by reading."""

import contextlib
import dataclasses
from collections import deque

from reloader._sharding.digests import hash_contents
from reloader._sharding.sketches import Sketch
from reloader._sharding.source import EpochSpec
from reloader._sharding.streams.bookmarks import Bookmark
from reloader._sharding.streams.memory import Memory
from reloader._sharding.streams.mirror import Mirror
from reloader._sharding.streams.past import Past
from reloader._sharding.streams.reading import Item, Reading
from reloader._sharding.streams.stream import PassMade, Stream
from reloader._sharding.summaries import Summary, summarize


class Tape:
    """A reading from some position on. While its pass is a look it keeps what it gives, for the next pass to go on."""

    def __init__(self, reading: Reading, past: Past, compares_ranks: bool) -> None:
        self.reading = reading
        self.past = past
        # Of the batches before the position.
        self.before = reading.sketch
        # Of the stream's first batch, if that was read.
        self.digest: str | None = None
        self.summary: Summary | None = None
        # The last batch before the position, if it could not be read.
        self.unreadable: Item | None = None
        self.kept: deque[Item] | None = deque()
        # Set where a copy of the user's stream is read.
        self.mirror: Mirror | None = None
        self._compares_ranks = compares_ranks

    def _read(self) -> Item | None:
        if self.mirror is not None:
            self.mirror.update()
        item = self.reading.next()
        if self.mirror is not None:
            self.mirror.pass_back()
        if item is not None and not item.number and not item.was_unreadable:
            item.make()
            self.digest = hash_contents(item.content)
            if self._compares_ranks:
                self.summary = summarize(item.content)
        return item

    def seek(self, position: int) -> None:
        """Pass over batches, up to `position` or the stream's end."""
        while self.before.batches < position:
            item = self.kept.popleft() if self.kept else self._read()
            if item is None:
                return
            self.before = item.sketch
            self.unreadable = item if item.was_unreadable else None

    def item(self, number: int) -> Item | None:
        """The batch `number`, which is a kept one or the next."""
        if self.kept is not None and number - self.before.batches < len(self.kept):
            return self.kept[number - self.before.batches]
        item = self._read()
        if item is not None and self.kept is not None:
            self.kept.append(item)
        return item

    def hand_out(self, item: Item) -> None:
        if self.kept is not None:
            self.kept[item.number - self.before.batches] = item.spare_copy()


def catch_up(stream: Stream, spec: EpochSpec, past: Past) -> None:
    """Make the earlier passes that `stream` has not made."""
    if not past.passes:
        return
    first = passes_made(stream)
    stream.memory = max(stream.memory, past.memory)
    for number in range(first, len(past.passes)):
        made = past.passes[number]
        with contextlib.closing(Reading(stream, _earlier(spec, made), number)) as reading:
            reading.least_memory = past.memory
            if past.memory is Memory.FIRST_BATCH:
                _read_up_to(reading, 1)
            else:
                _read_up_to(reading, made.batches)
        stream.use_up_epoch()


def passes_made(stream: Stream) -> int:
    if not stream.memory:
        return 0
    return len(stream.history)


def _earlier(spec: EpochSpec, made: PassMade) -> EpochSpec:
    return dataclasses.replace(spec, epoch=made.epoch, restored=None)


def _read_up_to(reading: Reading, batches: int | None) -> None:
    while batches is None or reading.sketch.batches < batches:
        if reading.next() is None:
            return


def jump(stream: Stream, spec: EpochSpec, past: Past, bookmark: Bookmark, expected: Sketch | None) -> Tape | None:
    """A tape at the pass's position, or None if the stream's own state proves inexact.

    A state that was loaded may stay in `stream`, and make its later epochs start in the middle too.
    """
    tape = None
    # A state that does not load is as inexact as one that leads elsewhere.
    with contextlib.ExitStack() as on_failure, contextlib.suppress(Exception):
        on_failure.callback(stream.start_over)
        reading = _reading_from(bookmark, stream, spec, past)
        on_failure.callback(reading.close)
        _read_up_to(reading, bookmark.proof.batches)
        if not _agree(reading.sketch, bookmark.proof):
            return None
        if bookmark.passes < len(past.passes):
            _read_up_to(reading, past.passes[bookmark.passes].batches)
            reading.close()
            stream.use_up_epoch()
            catch_up(stream, spec, past)
            reading = Reading(stream, spec, len(past.passes))
            on_failure.callback(reading.close)
        candidate = Tape(reading, past, compares_ranks=False)
        candidate.seek(spec.position)
        if expected is None or _agree(candidate.before, expected):
            tape = candidate
            on_failure.pop_all()
    return tape


def _reading_from(bookmark: Bookmark, stream: Stream, spec: EpochSpec, past: Past) -> Reading:
    if past.memory is Memory.WHOLE_PASS:  # too costly to make again, so the state has to know of them
        stream.expect_jump(bookmark, after_passes=0)
        stream.history = list(past.passes[: bookmark.passes])
    else:
        stream.expect_jump(bookmark, after_passes=len(past.passes) - passes_made(stream))
        catch_up(stream, spec, past)
    if bookmark.passes < len(past.passes):
        spec = _earlier(spec, past.passes[bookmark.passes])
    reading = Reading(stream, spec, bookmark.passes, start=bookmark)
    reading.least_memory = past.memory
    return reading


def _agree(one: Sketch, other: Sketch) -> bool:
    return one.batches == other.batches and not one.strict_tally.differs_from(other.strict_tally)
