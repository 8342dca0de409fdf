"""`Reading`: one pass over a `Stream`, batch by batch, whichever rank each is for."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import default_collate

from reloader._errors import ReloaderRuntimeError
from reloader._inspect import first_batch_size
from reloader._loaders import close_iterator, widen_pipe, without_profiling
from reloader._outputs import tree
from reloader._random import RandomState, derive_seed, seed_globals
from reloader._sharding.sketches import Marks, Sketch
from reloader._sharding.source import EpochSpec
from reloader._sharding.streams.bookmarks import STRIDE, Bookmark, BookmarkMaker, state_text
from reloader._sharding.streams.memory import Memory, MemoryWatch
from reloader._sharding.streams.stream import PassMade, Stream
from reloader._sharding.streams.workers import Facts, RepeatWatch
from reloader._sharding.workers import collated


@dataclasses.dataclass
class Item:
    """One of the stream's batches."""

    number: int
    positions: range
    # With the repeats that fill it up.
    rows: int
    # Of the batches up to this one.
    sketch: Sketch
    content: Any
    # Turns `content` into the batch, if it is still a list of samples.
    collate: Callable[[Any], Any] | None = None
    # What reading or collating it has raised.
    error: Exception | None = None
    was_unreadable: bool = False

    def make(self) -> None:
        collate = self.collate
        self.collate = None
        if collate is not None:
            try:
                self.content = collate(self.content)
            except Exception as error:
                self.error = error

    def raise_error(self) -> None:
        if self.error is not None:
            try:
                raise self.error
            finally:
                self.error = None  # its traceback holds this item

    def spare_copy(self) -> "Item":
        """One that stays as it is, whatever the user does to this one's batch."""
        return dataclasses.replace(self, content=tree.copy_batch(self.content))


class Reading:
    """The caller must keep the global generators' state, which this changes."""

    def __init__(self, stream: Stream, spec: EpochSpec, passes: int, start: Bookmark | None = None) -> None:
        """`passes` is the number of earlier passes that have left something in the stream."""
        self.stream = stream
        self.spec = spec
        self.sketch = Sketch() if start is None else start.sketch
        self.has_ended = False
        # Called with each new bookmark.
        self.on_bookmark: Callable[[Bookmark], None] | None = None
        self._samples = 0 if start is None else start.samples
        self._passes = passes
        # A rank that loads in its own process collates only the batches that it hands out.
        self._collates = not (
            stream.marks_samples and not stream.loader.pin_memory and (spec.world > 1 or spec.position)
        )
        self._is_closed = False
        self._memory = Memory.NONE
        # What is known from elsewhere: a pass that is resumed or cut short need not show it.
        self.least_memory = Memory.NONE
        self._start = start
        self._salt = stream.salt(spec)
        self._generators = stream.own_generators(spec)
        self._own_salt = stream.own_salt(spec)
        self._batches: Iterator[Any] | None = None
        self._count = 0
        self._repeats = RepeatWatch(stream.workers)
        self._watch: MemoryWatch | None = None
        self._holder = stream.state_holder
        self._maker: BookmarkMaker | None = None
        if stream.has_state:
            self._maker = BookmarkMaker(passes, spec.epoch, stream.workers if self._holder is None else 1, start)

    def _begin(self) -> Iterator[Any]:
        stream = self.stream
        stream.set_epoch(self.spec.seed, self.spec.epoch)
        stream.is_busy = True
        stream.passes_begun += 1
        stream.passes_ever += 1
        stream.history = [*stream.history[: self._passes], self.made()]
        seed_globals(self._salt)
        if self._start is not None:
            stream.load(self._start)
        self._watch = MemoryWatch(stream.loader)
        return stream.start(self.spec, self._collates)

    def next(self) -> Item | None:
        if self.has_ended or self._is_closed:
            return None
        if self._batches is None:
            self._batches = self._begin()
            widen_pipe(self._batches)
        number = self.sketch.batches
        seed_globals(derive_seed(self._salt, number))
        self._seed_own_generators(number)
        try:
            content = without_profiling(self._batches)()
        except StopIteration:
            self._end()
            return None
        except Exception as error:
            self._maker = None  # the workers' counts are unknown from here on
            self.sketch = self.sketch.extended(Marks([]))
            return Item(number, range(0), 0, self.sketch, None, error=error, was_unreadable=True)
        return self._item(number, content)

    def _seed_own_generators(self, number: int) -> None:
        if self._generators is not None and not self.stream.workers:
            self._generators.seed(derive_seed(self._own_salt, number))

    def _collate_late(self, number: int, after_reading: RandomState, samples: list[Any]) -> Any:
        after_reading.restore()
        self._seed_own_generators(number)
        return collated(self.stream.loader.collate_fn, samples, self._generators)

    def _item(self, number: int, content: Any) -> Item:
        collate: Callable[[Any], Any] | None = None
        if not self._collates and self.stream.loader.collate_fn is default_collate:  # it draws no random numbers
            collate = default_collate
        elif not self._collates:
            collate = functools.partial(self._collate_late, number, RandomState())
        if self.stream.is_stock:
            facts, content = content
        else:
            facts = Facts(None, Marks([content], is_collated=True))
        size = first_batch_size(content) if facts.size is None else facts.size
        self._count += 1
        if self._count == 1 and self._watch is not None:
            self._watch.note_first_batch()
        if self._maker is not None:
            self._make_bookmarks(self._maker, facts)
        self._repeats.note(facts.marks)
        self.sketch = self.sketch.extended(facts.marks)
        self._samples += size
        positions = range(self._samples - size, self._samples)
        return Item(number, positions, max(size, facts.rows), self.sketch, content, collate)

    def _make_bookmarks(self, maker: BookmarkMaker, facts: Facts) -> None:
        if self._holder is not None:
            facts = Facts(None, facts.marks, count=self._count)
            if not self._count % STRIDE:
                facts.state = state_text(self._holder, {}) or ""
        proven = maker.before_batch(facts.count, self._samples, self.sketch)
        if proven is not None and self.on_bookmark is not None:
            self.on_bookmark(proven)
        if facts.state == "":
            self._maker = None
        elif facts.state is not None:
            maker.note(facts.worker, facts.count, facts.state)

    def _end(self) -> None:
        self.has_ended = True
        stream = self.stream
        if not self.sketch.batches and stream.has_been_read and self._batches is stream.loader:
            raise ReloaderRuntimeError(
                f"This {type(stream.loader).__name__} is an iterator, which an earlier pass has used up. To read it "
                "again, pass an object whose __iter__ starts afresh."
            )

    def memory(self) -> Memory:
        """What the stream carries into its next pass, as far as that has shown."""
        stream = self.stream
        if self._watch is not None:
            is_broken_off = self._is_closed and not self.has_ended
            stream.recollection.memory = Memory.NONE if stream.has_living_workers else stream.memory
            here = stream.recollection.including(self._watch, is_broken_off)
            self._memory = max(here, stream.memory_of_workers(is_broken_off), self.least_memory)
        return self._memory

    def made(self) -> PassMade:
        return PassMade(self.spec.epoch, None if self.has_ended else self.sketch.batches)

    def close(self) -> None:
        if self._is_closed or self._watch is None:
            return
        self._is_closed = True
        stream = self.stream
        stream.memory = self.memory()
        stream.recollection.add(self._watch, is_broken_off=not self.has_ended)
        close_iterator(self._batches, stream.loader)
        self._batches = self._watch = None
        stream.is_busy = False
        if self._generators is not None:
            self._generators.restore()
        stream.history[self._passes : self._passes + 1] = [self.made()]
        if not stream.memory_of_workers(is_broken_off=not self.has_ended):
            stream.stop_workers()  # new ones give the same, and take the epoch in the usual way
