"""Which epoch the next pass takes, and which pass the batch's facts and the state belong to."""

import dataclasses
import warnings
from typing import NamedTuple

from reloader._errors import ReloaderWarning
from reloader._sharding.source import BatchInfo, EpochSpec, Evidence
from reloader._sharding.state import LoaderState
from reloader._sharding.weights import WindowWeights

# An open pass that this many later ones have overtaken was abandoned, and does not enclose them.
_ABANDONED_AFTER = 2


@dataclasses.dataclass(eq=False)
class Progress:
    """How far one pass has come. It outlives the pass's `EpochIterator`, and holds no workers."""

    spec: EpochSpec
    evidence: Evidence
    steps_in_whole_epoch: int | None
    # The batch last handed out, or failed.
    info: BatchInfo | None = None
    is_open: bool = True
    # A pass is only a look until it has gone past its first batch.
    is_look: bool = True
    overtaken: int = 0
    # The latest window, in a pass that has them.
    window: WindowWeights | None = None

    @property
    def has_handed_out_all(self) -> bool:
        return self.info is not None and self.info.last


class Mark(NamedTuple):
    """The place after the batch `info` of a pass, or before its first batch."""

    progress: Progress
    info: BatchInfo | None

    def outside_its_window(self) -> "Mark":
        """Gradients are in no checkpoint, so a window that has been begun is made again."""
        window = self.progress.window
        if window is None or window.is_done:
            return self
        return Mark(self.progress, window.before)


class Cursor:
    def __init__(self, next_epoch: int = 0, restored: LoaderState | None = None) -> None:
        self.next_epoch = next_epoch
        # Waits for the next pass.
        self.restored = restored
        # Whether `set_epoch` has named the next pass's epoch.
        self.is_named = False
        self.loads = 0
        # The open passes, the one that has last advanced at the end.
        self._open: list[Progress] = []
        # Where a pass was broken off.
        self._left_at: Mark | None = None
        self._latest: Progress | None = None
        self._looks = 0

    @property
    def info(self) -> BatchInfo | None:
        """The batch in use. When a nested pass has ended, that is the outer pass's again."""
        progress = self._in_use()
        return None if progress is None else progress.info

    @property
    def window(self) -> WindowWeights | None:
        progress = self._in_use()
        return None if progress is None else progress.window

    def _in_use(self) -> Progress | None:
        for progress in reversed(self._open):
            if progress.info is not None:
                return progress
        return self._latest

    @property
    def running(self) -> Progress | None:
        return next((each for each in reversed(self._open) if each.overtaken < _ABANDONED_AFTER), None)

    def mark(self) -> Mark | None:
        """The place that a state describes. None between epochs."""
        for progress in reversed(self._open):
            if progress.info is not None and progress.overtaken < _ABANDONED_AFTER:
                return Mark(progress, progress.info)
        return self._left_at

    def leave_at(self, mark: Mark) -> None:
        """Let `mark` be the place that a state describes, until the next pass."""
        self._abandon_all()
        self._left_at = mark

    def name(self, epoch: int) -> None:
        for progress in self._open:
            if progress.spec.epoch != epoch:
                progress.overtaken = _ABANDONED_AFTER
        self.next_epoch = epoch
        self.is_named = True
        self._left_at = None
        self._looks = 0

    def restore(self, state: LoaderState) -> None:
        self._abandon_all()
        self.next_epoch = state.epoch
        self.restored = state
        self.is_named = False
        self.loads += 1
        self._left_at = None
        self._looks = 0

    def _abandon_all(self) -> None:
        for progress in self._open:
            progress.overtaken = _ABANDONED_AFTER

    def begin(self, spec: EpochSpec, evidence: Evidence, steps: int | None) -> Progress:
        progress = Progress(spec, evidence, steps)
        self._open.append(progress)
        return progress

    def advance(self, progress: Progress, info: BatchInfo) -> None:
        progress.info = info
        self._latest = progress
        if progress.window is not None:
            progress.window.note(info)
        progress.overtaken = 0
        if self._open[-1] is not progress:
            self._open.remove(progress)
            self._open.append(progress)

    def commit(self, progress: Progress) -> None:
        """`progress` is more than a look, and uses up its epoch."""
        progress.is_look = False
        self.use_up(progress.spec.epoch)
        for other in self._open:
            if other.is_look:
                other.overtaken += _ABANDONED_AFTER
            elif other is not progress:
                other.overtaken += 1

    def use_up(self, epoch: int) -> None:
        if self.next_epoch == epoch:
            self.next_epoch = self._restored_successor(epoch) or epoch + 1
            self.is_named = False
        self.restored = None
        self._left_at = None
        self._looks = 0

    def _restored_successor(self, epoch: int) -> int | None:
        if self.restored is None or self.restored.epoch != epoch:
            return None
        return self.restored.next_epoch

    def epoch_after_nested_passes(self, epoch: int) -> int | None:
        """The epoch that will follow a pass over `epoch`, unless that is simply the next number."""
        if self.next_epoch > epoch + 1:
            return self.next_epoch
        return self._restored_successor(epoch)

    def end(self, progress: Progress, is_whole: bool) -> None:
        progress.is_open = False
        self._open.remove(progress)
        if progress.is_look:
            self._note_look(progress)
        elif progress.overtaken < _ABANDONED_AFTER:
            # `zip` drops its second loader after the last batch, without asking it for another.
            is_inside_window = progress.window is not None and not progress.window.is_done
            has_ended = is_whole or (progress.has_handed_out_all and not is_inside_window)
            self._left_at = None
            if not has_ended:
                self._left_at = Mark(progress, progress.info)

    def _note_look(self, progress: Progress) -> None:
        if progress.info is None or progress.overtaken:
            return
        self._looks += 1
        if self._looks == 2:
            warnings.warn(
                "The loader was started twice in a row for its first batch alone, and gave the same batch: such a look "
                "does not advance it. To take batches one at a time, keep `batches = loader.cycle()` and call "
                "next(batches).",
                ReloaderWarning,
                stacklevel=6,
            )
