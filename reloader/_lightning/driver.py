"""Following a `DistributedLoader` through a Trainer's loops, which prefetch, cache its length and name its epochs."""

import dataclasses
import math
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from reloader._errors import ReloaderValueError
from reloader._lightning import internals
from reloader._lightning.internals import Loop
from reloader._loaders import length
from reloader._ranks import shared
from reloader._sharding import BatchInfo, DistributedLoader, EpochIterator, LoaderState, Mark, Progress, sharder_of

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

_CALL = "a Trainer's loop"


class Taken(NamedTuple):
    """A batch that a loop has taken from the loader."""

    progress: Progress
    info: BatchInfo
    # The batch before it in the same pass.
    previous: BatchInfo | None
    iterator: EpochIterator
    # The loop's step that it is for, counted from when the loop started its loaders.
    step: int


@dataclasses.dataclass
class LoopUse:
    """One loop's use of a loader."""

    loop: Loop
    # The length that the loop has cached.
    length: int | None
    # Whether every rank is known to take as many steps.
    is_even: bool
    # The least epoch that has not been trained on.
    floor: int = 0
    # How many batches it has taken in its latest pass, and the last two of them.
    count: int = 0
    recent: deque[Taken] = dataclasses.field(default_factory=lambda: deque(maxlen=2))
    # Where a resume must start, while there are batches that the optimizer has not stepped on.
    resume_at: Mark | None = None


class TrainerDriver:
    """The `Driver` of one loader, for all loops that read it."""

    def __init__(self, trainer: "Trainer", loader: DistributedLoader) -> None:
        self._trainer = trainer
        self.loader = loader
        self.sharder = sharder_of(loader)
        self.uses: dict[Loop, LoopUse] = {}
        self._own_options = self.sharder.options
        self._undo_early_end: Callable[[], None] = _do_nothing
        self._has_failed_to_begin = False
        self.sharder.driver = self

    def release(self) -> None:
        self.uses.clear()
        self.sharder.driver = None
        self.sharder.options = self._own_options

    def leave(self, loop: Loop) -> None:
        self.uses.pop(loop, None)
        if not self.uses:
            self.release()

    def _share[Result](self, compute: Callable[[], Result]) -> list[Result]:
        channel = internals.channel_of(self._trainer)
        with channel.call(_CALL):
            return channel.share(compute)

    def _all_lengths(self) -> list[int | None]:
        placement = self.sharder.placement(reading=True)
        with placement.channel.call(_CALL):
            self.sharder.agree_now(placement)
        self.loader.set_epoch(internals.trainer_epoch(self._trainer))
        return self._share(lambda: length(self.loader))

    def join(self, loop: Loop, may_pad: bool) -> None:
        """Check, on all ranks, that `loop` can read the loader."""
        trainer = self._trainer
        sharder = self.sharder
        self._share(self._check_placement)
        lengths = self._all_lengths()
        # Padding stays out of the results, and a sharded model needs every rank in every step.
        must_pad = internals.shards_its_model(trainer) and loop is not trainer.fit_loop
        may_have_idle_rank = None in lengths or 0 in lengths
        if not sharder.options.pads and (must_pad or (may_pad and may_have_idle_rank)):
            sharder.options = dataclasses.replace(sharder.options, pad=True)
            lengths = self._all_lengths()
        known = [each for each in lengths if each is not None]
        all_are_known = len(known) == len(lengths)
        if all_are_known:
            limit = internals.batch_limit(loop)
            _require_no_idle_rank([each * limit >= 1 for each in known])
        steps_match = all_are_known or sharder.placement().world == 1 or sharder.options.pads
        is_even = len(set(lengths)) == 1 and steps_match
        if not is_even and loop is trainer.fit_loop:
            raise ReloaderValueError(
                f"Training would hang: the ranks' numbers of batches may differ ({lengths}). Use "
                "distribute(loader, 'train') without pad=False."
            )
        self.uses[loop] = LoopUse(loop, lengths[internals.channel_of(trainer).rank], is_even)

    def _check_placement(self) -> None:
        rank, world, _ = self.sharder.placement()
        expected = self._trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
        if (rank, world) != (expected["rank"], expected["num_replicas"]) and self._own_options.world_size != 1:
            raise ReloaderValueError(
                f"The loader takes share {rank} of {world}, but the Trainer's strategy gives this process "
                f"share {expected['rank']} of {expected['num_replicas']}. Pass the strategy's data-parallel group= to "
                "distribute, or rank=0 and world_size=1 for a Trainer on one device."
            )

    def _use(self) -> LoopUse | None:
        return self.uses.get(internals.active_loop(self._trainer))

    def _working_on(self, use: LoopUse) -> Taken | None:
        """The batch that the loop is working on, or did last."""
        if not internals.reads_in_turn(use.loop):
            # A later one is prefetched, or was dropped because another loader had ended the epoch.
            begun = internals.steps_begun(use.loop)
            for taken in reversed(use.recent):
                if taken.step < begun:
                    return taken
            return None
        waiting = int(internals.holds_prefetched(use.loop, self.loader))
        if len(use.recent) <= waiting:
            return None
        return use.recent[-1 - waiting]

    def set_epoch(self, epoch: int) -> None:
        use = self._use()
        if use is not None and use.loop is self._trainer.fit_loop:
            use.resume_at = None
            used = self._working_on(use)
            if used is not None:
                # Beside a longer loader, this one runs through several of its own epochs in one of the Trainer's.
                use.floor = used.progress.spec.epoch + 1
                use.recent.clear()
            elif use.recent:
                return  # the Trainer has prefetched from this epoch already
            epoch = max(epoch, use.floor)
        self.loader.set_epoch(epoch)
        if use is not None and (cached := use.length) is not None:
            self._share(lambda: _require_fit((length(self.loader) or 0) <= cached))

    def check_epoch(self) -> None:
        """Raise if the loop has stopped at its cached length with batches left."""
        use = self._use()
        if use is None:
            return
        if use.length is not None:
            cut_short = use.count >= use.length and bool(use.recent) and not use.recent[-1].info.last
            self._share(lambda: _require_fit(not cut_short))
        if use.loop is self._trainer.fit_loop:
            self._undo_early_end()
            self._undo_early_end = _do_nothing
            self._require_validation(use)

    def _require_validation(self, use: LoopUse) -> None:
        trainer = self._trainer
        if not use.recent or len(internals.loaders_of(use.loop)) > 1:
            return
        has_run_out = not use.recent[-1].progress.is_open
        is_short = internals.batches_done(trainer) < trainer.num_training_batches < math.inf
        was_unforeseen = has_run_out and is_short and not internals.is_last_batch(trainer)
        if was_unforeseen and internals.validates_at_epochs_end(trainer):
            raise ReloaderValueError(
                "This epoch has ended before the loader's length, so the Trainer has skipped its validation. Make the "
                "stream's __len__ true, or remove it."
            )

    def owns(self, iterator: object) -> bool:
        use = self._use()
        return use is not None and internals.fetches_from(use.loop, iterator)

    def took(self, iterator: EpochIterator, progress: Progress, info: BatchInfo | None) -> None:
        use = self._use()
        if use is None:
            return
        previous = None
        if use.recent and use.recent[-1].progress is progress:
            previous = use.recent[-1].info
        else:
            use.count = 0
            if use.length is None or not self.sharder.source.indexed:
                channel = self.sharder.placement().channel
                with channel.call(_CALL):
                    _require_no_idle_rank(channel.exchange(info is not None))
        if info is not None:
            use.count += 1
            use.recent.append(Taken(progress, info, previous, iterator, internals.steps_fetched(use.loop)))

    def makes_windows(self) -> bool:
        return self._trainer.fit_loop in self.uses and internals.fetches_for_training(self._trainer)

    def begin_batch(self, batch_idx: int) -> None:
        """Begin a window if this training batch is the first of an optimizer step, or of a pass."""
        use = self.uses[self._trainer.fit_loop]
        used = self._working_on(use)
        if used is None or not self.makes_windows():
            return
        if use.resume_at is None:
            use.resume_at = Mark(used.progress, used.previous)
        is_only_loader = len(internals.loaders_of(use.loop)) == 1
        if used.info.last and is_only_loader and batch_idx + 1 < self._trainer.num_training_batches < math.inf:
            self._undo_early_end = internals.end_epoch_after_this_batch(self._trainer)
        accumulated = self._trainer.accumulate_grad_batches
        if batch_idx % accumulated and used.progress.window is not None:
            return
        size = min(accumulated - batch_idx % accumulated, self._trainer.num_training_batches - batch_idx)
        taken = [each.info for each in use.recent if each is used or each.previous is used.info]
        window = used.iterator.begin_window(max(int(size), 1), used.previous, taken)
        window.scale = accumulated

    def end_batch(self) -> None:
        use = self.uses[self._trainer.fit_loop]
        if not internals.has_stepped(self._trainer):
            return
        use.resume_at = None
        used = self._working_on(use)
        if used is not None and used.progress.window is not None:
            used.progress.window.is_done = True

    def fail_to_begin(self, step: int) -> None:
        """An error has come before the Trainer counted the batch for `step`, which it may have taken already."""
        use = self.uses[self._trainer.fit_loop]
        self._has_failed_to_begin = True
        unused = [taken for taken in use.recent if taken.step >= step]
        if unused and use.resume_at is None:
            use.resume_at = Mark(unused[0].progress, unused[0].previous)

    def in_use(self, latest: BatchInfo) -> BatchInfo:
        use = self._use()
        if use is None or not use.recent or use.recent[-1].info is not latest:
            return latest
        used = self._working_on(use)
        if used is None:
            return latest
        return used.info

    def trained_on(self, latest: Mark | None) -> Mark | None:
        use = self.uses.get(self._trainer.fit_loop)
        if use is None:
            return latest
        is_in_flight = internals.batch_in_flight(self._trainer)
        if not (is_in_flight or self._has_failed_to_begin):
            self.end_batch()  # another callback may save a checkpoint before ours hears of the batch's end
        if use.resume_at is not None:
            return use.resume_at
        used = self._working_on(use)
        if used is None:
            return None
        if is_in_flight:
            return Mark(used.progress, used.previous)
        return Mark(used.progress, used.info)

    def keep_position(self) -> None:
        """Leave the loader's state at what was trained on, for a checkpoint that is saved after the loop is gone."""
        mark = self.trained_on(None)
        if mark is not None:
            self.sharder.cursor.leave_at(mark)

    def check_step_sync(self) -> None:
        use = self._use()
        if use is not None and not use.is_even and internals.syncs_each_step(self._trainer):
            raise ReloaderValueError(
                "self.log(on_step=True, sync_dist=True) would hang, since the ranks' numbers of batches may differ. "
                "Log with on_step=False, or pass pad=True to distribute."
            )

    def restore(self, state: dict[str, Any], same_epoch: bool) -> bool:
        """Go on from a checkpoint, which the Trainer hands to a loader only in some cases. Says if that changes any."""
        use = self.uses[self._trainer.fit_loop]
        if same_epoch and self.sharder.state_at(self.sharder.mark()) == LoaderState.from_dict(state):
            use.floor = state["epoch"]
            return False
        use.recent.clear()
        use.resume_at = None
        self.loader.load_state_dict(state)
        use.floor = state["epoch"]
        if not same_epoch and state["position"] > 0:
            use.floor += 1
        self.loader.set_epoch(max(use.floor, internals.trainer_epoch(self._trainer)))
        return True

    def steps_done_before_restore(self) -> int | None:
        """By this rank's count, which another number of ranks or batch size changes. None unless inside an epoch."""
        restored = self.sharder.cursor.restored
        cached = self.uses[self._trainer.fit_loop].length
        if restored is None or not restored.mid_epoch or cached is None or cached != self._trainer.num_training_batches:
            return None
        return cached - self.sharder.steps_left()


def _do_nothing() -> None:
    pass


def _require_no_idle_rank(busy: list[bool]) -> None:
    if any(busy) and not all(busy):
        idle = [rank for rank, has_batch in enumerate(busy) if not has_batch]
        raise shared(
            ReloaderValueError(
                f"Ranks {idle} have no batch, since there are fewer batches in use than ranks, and the Trainer "
                "would hang. Use fewer devices, or pass pad=True to distribute and skip batches with .is_padding."
            )
        )


def _require_fit(fits: bool) -> None:
    if not fits:
        raise ReloaderValueError(
            "This epoch has more batches than the length that the Trainer read at the start, and the Trainer would "
            "drop the rest. Use Trainer(reload_dataloaders_every_n_epochs=1), and a sampler whose len is true."
        )
