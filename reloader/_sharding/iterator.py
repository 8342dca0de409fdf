"""`EpochIterator`: one pass over a sharded loader, which alone knows whether it is only a look."""

import contextlib
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from reloader._errors import ReloaderError, ReloaderRuntimeError
from reloader._random import may_seed_globals
from reloader._ranks import in_main_thread
from reloader._sharding.counting import CountAdder
from reloader._sharding.cursor import Mark, Progress
from reloader._sharding.lockstep import LockstepReader
from reloader._sharding.lookahead import Lookahead
from reloader._sharding.options import Placement
from reloader._sharding.sharder import Driver, Sharder
from reloader._sharding.source import BatchInfo, EpochSpec, Peers, Reader, Selection
from reloader._sharding.state import LoaderState
from reloader._sharding.verifying import PassVerifier
from reloader._sharding.weights import WindowWeights, own_count

_NOTHING = contextlib.nullcontext()


class EpochIterator(Iterator[Any]):
    """It takes its epoch at the first `next`, and uses that up at the second. After a dataset's error it goes on.

    With a `selection`, as in `predict`, it covers only what is selected, and is never a look. Nor is it
    `in_windows`, where the caller begins a window for each step of the optimizer.
    """

    def __init__(
        self,
        sharder: Sharder,
        selection: Selection | None = None,
        in_windows: bool = False,
        begins_windows: bool = False,
    ) -> None:
        """With `begins_windows` the caller does so too, but the pass may be a look."""
        self._in_windows = in_windows
        self._begins_windows = begins_windows or in_windows
        self._sharder = sharder
        self._cursor = sharder.cursor
        self._selection = selection
        self._loads = sharder.cursor.loads
        self.is_closed = False
        self._progress: Progress | None = None
        self._batches: Lookahead | None = None
        self._adder: CountAdder | None = None
        self._driver: Driver | None = None
        self._verifier: PassVerifier | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker gets the whole Trainer, with its open passes, if `collate_fn` is a method of a data module."""
        return _PickledIterator, ()

    @property
    def info(self) -> BatchInfo | None:
        """The facts of the batch last handed out."""
        return None if self._progress is None else self._progress.info

    @property
    def was_interrupted(self) -> bool:
        """Whether a state was loaded during the pass."""
        return self._progress is not None and self._loads != self._cursor.loads

    def state(self) -> LoaderState:
        """The state after the batch last handed out."""
        if self._progress is None:
            return self._sharder.state_at(None)
        return self._sharder.state_at(Mark(self._progress, self.info))

    def open(self) -> tuple[Progress, Reader]:
        """Begin the pass, unless it has begun."""
        if self._progress is None or self._batches is None:
            sharder = self._sharder
            named = sharder.source.epoch_named()
            if named is not None:
                sharder.set_epoch(named)
            self._loads = self._cursor.loads
            self._driver = None
            if sharder.driver is not None and sharder.driver.owns(self):
                self._driver = sharder.driver
            placement = sharder.placement(reading=True)
            if placement.channel.connected:
                self._verifier = PassVerifier(sharder, placement)
            try:
                with self._minding_the_thread():
                    spec, reader = self._open_reader(placement)
            except Exception as error:
                self._give_up(error)
                raise
            self._batches = Lookahead(reader, sharder.options.count)
            self._progress = self._cursor.begin(spec, reader.evidence, reader.steps_in_whole_epoch)
        return self._progress, self._batches.reader

    def _minding_the_thread(self) -> contextlib.AbstractContextManager[None]:
        """In a background thread the global generators are left alone, since the model may be drawing from them."""
        if threading.get_ident() == self._sharder.home_thread or in_main_thread():
            return _NOTHING
        return may_seed_globals(allowed=False)

    @property
    def _all_ranks_make_it(self) -> bool:
        return self._driver is not None or self._selection is not None or self._in_windows

    @property
    def _makes_windows(self) -> bool:
        return self._begins_windows or (self._driver is not None and self._driver.makes_windows())

    def _open_reader(self, placement: Placement) -> tuple[EpochSpec, Reader]:
        sharder = self._sharder
        spec = sharder.spec(placement, selection=self._selection)
        if spec.resumed is not None:
            spec.resumed.check_world(placement.world)
        peers = None
        if self._verifier is not None:
            peers = Peers(placement.channel, self._verifier.identity.id, self._verifier.name, self._all_ranks_make_it)
        # Without padding, a rank knows nothing of the rounds after its last, which may be part of its window.
        if sharder.options.count is not None or (self._makes_windows and not spec.pad and peers is not None):
            self._adder = CountAdder(peers, spec)
        reader = sharder.source.open(spec, peers)
        if peers is None or not sharder.is_in_lockstep(placement):
            return spec, reader
        return spec, LockstepReader(reader, peers, spec, sharder.agreement, sharder.source.full_batch)

    def _give_up(self, error: Exception) -> None:
        """A state that one rank refuses must stop the others too, since the pass cannot take place."""
        if self._verifier is not None:
            self._verifier.close()
            if self._cursor.restored is not None and isinstance(error, ReloaderError):
                self._verifier.announce(error)

    def __next__(self) -> Any:
        if self.is_closed:
            raise StopIteration
        progress, reader = self.open()
        if self.was_interrupted:
            self.close()
            raise ReloaderRuntimeError("A state was loaded during this pass. Start a new pass to resume.")
        with self._minding_the_thread():
            return self._next(progress, reader)

    def _next(self, progress: Progress, reader: Reader) -> Any:
        assert self._batches is not None
        if progress.is_look and progress.info is not None:
            self._commit(progress, reader)
        loaded = self._batches.next()
        if loaded is None:
            return self._end(progress, reader)
        info, batch, error = loaded
        if info is not None and self._adder is not None and not self._makes_windows:
            info = self._with_rounds_count(self._adder, info, is_first=progress.info is None)
        if error is None:
            assert info is not None
            self._advance(progress, reader, info, batch)
            return batch
        self._note_failure(progress, info, error)
        try:
            raise error
        finally:
            del error, loaded  # its traceback holds this frame

    def _with_rounds_count(self, adder: CountAdder, info: BatchInfo, is_first: bool) -> BatchInfo:
        count = own_count(info)
        try:
            if is_first:
                return info._replace(counted_in_round=adder.add_first(count, goes_on=not info.last))
            total = adder.add([count], goes_on=not info.last)
            return info._replace(counted_in_round=lambda: total)
        except Exception:
            self.close()
            raise
        finally:
            if info.last and self._driver is not None and not self.is_closed:  # its loop may not ask again
                adder.finish()

    def begin_window(
        self, size: int, before: BatchInfo | None, taken: list[BatchInfo], waits: bool = True
    ) -> WindowWeights:
        """Weigh `size` batches together. They follow `before`, and `taken` are those that have been handed out.

        Unless it `waits` for the other ranks now, all must first ask for a weight at the same step.
        """
        assert self._progress is not None
        upcoming = functools.partial(_upcoming, weakref.ref(self))
        window = self._progress.window = WindowWeights(size, before, taken, upcoming, self._adder)
        is_collective = self._batches is not None and self._batches.reader.is_collective
        if waits and (self._adder is not None or is_collective):
            try:
                window.total()  # now, while all ranks are here
            except Exception:
                self.close()
                raise
        return window

    def upcoming(self, steps: int) -> list[BatchInfo]:
        """The facts of the next `steps` batches, or of all that are left."""
        if self._progress is None or self._batches is None:
            return []
        with self._minding_the_thread():
            if self._progress.is_look:
                self._commit(self._progress, self._batches.reader)
            return self._batches.upcoming(steps)

    def _advance(self, progress: Progress, reader: Reader, info: BatchInfo, batch: object) -> None:
        self._cursor.advance(progress, info)
        # A framework's loop may stop at the last batch without asking for another.
        is_no_look = self._selection is not None or self._in_windows or (self._driver is not None and info.last)
        if progress.is_look and is_no_look:
            self._commit(progress, reader)
        if self._verifier is not None:
            try:
                if self._all_ranks_make_it:
                    self._verifier.begin(progress)
                self._verifier.step(info, batch)
            except ReloaderError:
                self.close()
                raise
        if self._driver is not None:
            self._driver.took(self, progress, info)

    def _note_failure(self, progress: Progress, failed: BatchInfo | None, error: Exception) -> None:
        if failed is not None and failed is not progress.info:
            self._cursor.advance(progress, failed)
            if self._verifier is not None:
                self._verifier.step(failed, None)
        elif progress.info is None and isinstance(error, ReloaderError):
            self._give_up(error)

    def _commit(self, progress: Progress, reader: Reader) -> None:
        """The pass is more than a look."""
        self._cursor.commit(progress)
        reader.commit()
        if self._verifier is not None:
            try:
                self._verifier.begin(progress)
            except ReloaderError:
                self.close()
                raise

    def _end(self, progress: Progress, reader: Reader) -> Any:
        rolls_on = self._has_only_ended_an_epoch(progress)
        if progress.is_look:
            self._commit(progress, reader)
        if self._driver is not None and progress.info is None:
            self._driver.took(self, progress, None)
        self._close(is_whole=True)
        if self._adder is not None:
            self._adder.finish()
        if self._verifier is not None:
            self._verifier.finish()
        if not rolls_on:
            raise StopIteration
        # Named outright, so that a subclass neither starts over nor handles the batch twice.
        EpochIterator.__init__(self, self._sharder, in_windows=self._in_windows, begins_windows=self._begins_windows)
        return EpochIterator.__next__(self)

    def _has_only_ended_an_epoch(self, progress: Progress) -> bool:
        """Whether the state is from a stream that `zip` had dropped after what turned out to be its last batch."""
        spec = progress.spec
        is_empty_on_all_ranks = progress.info is None and (spec.pad or spec.world == 1)
        was_left = spec.resumed is not None and spec.resumed.left and not self._cursor.is_named
        return is_empty_on_all_ranks and was_left and self._driver is None and self._selection is None

    def close(self) -> None:
        """Stop the workers. A pass that is still a look leaves the loader as it was."""
        if self._progress is None and not self.is_closed:
            self._use_up_spent_state()
        self._close(is_whole=False)

    def _close(self, is_whole: bool) -> None:
        if self.is_closed:
            return
        self.is_closed = True
        if self._progress is not None and self._batches is not None:
            self._batches.close()
            self._batches = None
            if self._verifier is not None:
                self._verifier.close()
            self._cursor.end(self._progress, is_whole)

    def _use_up_spent_state(self) -> None:
        """`zip` does not ask its second loader when the first has nothing left. If this has nothing either, it ends."""
        cursor = self._cursor
        restored = cursor.restored
        if restored is None or self._sharder.driver is not None:
            return
        if restored.spent and restored.epoch == cursor.next_epoch and self._loads == cursor.loads:
            cursor.use_up(restored.epoch)

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_exiting():
            self.close()


class _PickledIterator(Iterator[Any]):
    def __next__(self) -> Any:
        raise ReloaderRuntimeError("A copied or pickled iterator cannot continue its epoch. Copy its loader instead.")


def _upcoming(reference: "weakref.ref[EpochIterator]", steps: int) -> list[BatchInfo]:
    """A window must not keep its pass's workers alive."""
    iterator = reference()
    if iterator is None:
        return []
    return iterator.upcoming(steps)
