"""Saving and restoring what a Trainer's checkpoint lacks for an exact resume."""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from reloader._adapting import wrapped
from reloader._errors import ReloaderValueError
from reloader._lightning import internals
from reloader._lightning.driver import TrainerDriver
from reloader._lightning.randomness import Detour, PlainState, states_of_all_ranks
from reloader._random import RandomState, set_random_states
from reloader._sharding import FORMAT, LoaderState

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

_KEY = "reloader"
# Their own `on_train_batch_end` hooks draw nothing, so a step that has no others is spared a detour.
_QUIET_PACKAGES = ("pytorch_lightning.", "lightning.pytorch.", "reloader.")


class _ResumePoint(NamedTuple):
    """What a resumed run starts from, beside the loaders' states."""

    # The first batch of an optimizer step that was begun and must be made again. None between steps.
    window_start: int | None
    # None stands for the generators as they are.
    random: RandomState | None
    ended_loaders: list[bool]


class Checkpoints:
    """For one call of the Trainer."""

    def __init__(self, trainer: "Trainer") -> None:
        self._trainer = trainer
        self._drivers: list[TrainerDriver] = []
        # From the checkpoint that is being resumed.
        self._is_resuming = False
        self._states: list[dict[str, Any]] = []
        self._own: dict[str, Any] = {}
        self._random_to_load: PlainState | None = None
        # Before the latest optimizer step, and before an epoch's start while that is under way.
        self._before_window: _ResumePoint | None = None
        self._before_epoch: _ResumePoint | None = None
        self._has_failed_to_begin = False
        self._has_hooks_after_batch = False
        self._detours: list[Detour] = []
        self._saves = 0

    def follow(self, stack: contextlib.ExitStack) -> None:
        """Wrap the loops' own methods, since no hook comes before all others, which may draw random numbers too."""
        fit = self._trainer.fit_loop
        epoch = fit.epoch_loop
        with_own_draws = functools.partial(self._on_a_detour, keeps_seeding=True)
        wrappers: list[tuple[object, str, Callable[..., object]]] = [
            (fit, "on_advance_start", self._begin_epoch),
            (fit, "setup_data", with_own_draws),
            (epoch, "advance", self._run_batch),
            (epoch.automatic_optimization, "run", self._optimize),
            (epoch.manual_optimization, "run", self._optimize),
            (epoch.val_loop, "run", functools.partial(self._on_a_detour, keeps_seeding=False)),
            (fit, "on_advance_end", with_own_draws),
        ]
        for loop, name, wrapper in wrappers:
            stack.enter_context(wrapped(loop, name, wrapper))

    def _begin_detour(self, name: str, keeps_seeding: bool) -> None:
        trainer = self._trainer
        moment = f"{name} in epoch {internals.trainer_epoch(trainer)} at step {trainer.global_step}"
        self._detours.append(Detour(moment, keeps_seeding))

    def _on_a_detour[Result](self, original: Callable[[], Result], keeps_seeding: bool) -> Result:
        self._begin_detour(original.__name__, keeps_seeding)
        try:
            return original()
        finally:
            self._detours.pop().close()

    def _begin_epoch(self, original: Callable[[], None]) -> None:
        if self._random_to_load is not None:
            set_random_states(self._random_to_load)
            self._random_to_load = None
        self._before_epoch = _ResumePoint(None, RandomState(), internals.ended_loaders(self._trainer))
        original()
        self._before_epoch = None
        self._has_hooks_after_batch = _has_hooks_after_batch(self._trainer)

    def _run_batch(self, original: Callable[..., None], *args: Any) -> None:
        trainer = self._trainer
        done = internals.batches_done(trainer)
        step = internals.steps_begun(trainer.fit_loop)
        if self._before_window is None or done % trainer.accumulate_grad_batches == 0:
            self._before_window = _ResumePoint(done, RandomState(), internals.ended_loaders(trainer))
        try:
            original(*args)
        except BaseException as error:
            if not isinstance(error, StopIteration) and internals.batches_done(trainer) == done:
                self._has_failed_to_begin = True
                for driver in self._drivers:
                    driver.fail_to_begin(step)
            raise
        finally:
            if self._detours:  # `_optimize` has begun it
                self._detours.pop().close()

    def _optimize[Result](self, original: Callable[..., Result], *args: Any) -> Result:
        """A checkpoint may be saved between two of the hooks that follow, and a resumed run then skips the rest."""
        output = original(*args)
        if self._has_hooks_after_batch:
            self._begin_detour(f"batch {internals.batches_done(self._trainer)}", keeps_seeding=True)
        return output

    def _resume_point(self) -> _ResumePoint:
        trainer = self._trainer
        if self._before_epoch is not None:
            return self._before_epoch
        is_inside_window = (
            self._has_failed_to_begin or internals.batch_in_flight(trainer) or not internals.has_stepped(trainer)
        )
        if is_inside_window and self._before_window is not None:
            return self._before_window
        random = self._detours[0].state_of_training() if self._detours else None
        return _ResumePoint(None, random, internals.ended_loaders(trainer))

    def save(self, checkpoint: dict[str, Any]) -> None:
        trainer = self._trainer
        point = self._resume_point()
        self._saves += 1
        moment = [trainer.global_step, trainer.current_epoch, self._saves]
        is_orderly = sys.exc_info()[0] is None
        checkpoint[_KEY] = {
            "version": 1,
            "window_start": point.window_start,
            "random": states_of_all_ranks(internals.channel_of(trainer), point.random, moment, waits=is_orderly),
            "ended_loaders": point.ended_loaders,
        }

    def load(self, checkpoint: dict[str, Any]) -> None:
        saved = internals.saved_loaders(checkpoint)
        self._is_resuming = True
        self._states = [state for state in saved if isinstance(state, dict) and state.get("format") == FORMAT]
        self._own = checkpoint.get(_KEY, {})

    def take_loaders(self, drivers: list[TrainerDriver]) -> None:
        """Note the training loaders."""
        self._drivers = drivers
        self._check_loaders()

    def _is_mid_epoch(self) -> bool:
        return any(LoaderState.from_dict(state).mid_epoch for state in self._states)

    def _check_loaders(self) -> None:
        """The Trainer would hand the states to other loaders, or to none."""
        if not self._states or len(self._states) == len(self._drivers):
            return
        if self._is_mid_epoch():
            raise ReloaderValueError(
                f"This checkpoint is from the middle of an epoch of {len(self._states)} DistributedLoaders, and this "
                f"run trains on {len(self._drivers)}, so samples would be repeated and lost. Wrap the same loaders in "
                "reloader.distribute, or resume from the end of an epoch."
            )
        self._states = []
        internals.forget_saved_loaders(self._trainer)

    def resume(self) -> None:
        """Put the loaders and the Trainer's counters where training really stopped."""
        self._check_loaders()
        if self._is_resuming and self._drivers:
            if self._states:
                self._go_on()
            elif internals.resume_inside_epoch(self._trainer, loaders_mid_epoch=False):
                # Nobody knows which samples the epoch has had, so it starts again.
                internals.set_batches_done(self._trainer, 0)
        self._states = []
        self._is_resuming = False

    def _go_on(self) -> None:
        trainer = self._trainer
        window_start = self._own.get("window_start")
        same_epoch = internals.resume_inside_epoch(trainer, window_start is not None or self._is_mid_epoch())
        have_moved = [driver.restore(state, same_epoch) for driver, state in zip(self._drivers, self._states)]
        if any(have_moved):
            internals.fetch_again(trainer.fit_loop)
        if same_epoch:
            self._restore_place_in_epoch(window_start)
        random = self._own.get("random", [])
        if len(random) == trainer.world_size:
            self._random_to_load = random[trainer.global_rank]

    def _restore_place_in_epoch(self, window_start: int | None) -> None:
        trainer = self._trainer
        counts = [*(driver.steps_done_before_restore() for driver in self._drivers), window_start]
        done = next((count for count in counts if count is not None), None)
        if done is not None:
            internals.set_batches_done(trainer, done)
        if window_start is not None:
            internals.expect_more_batches(trainer)
        internals.restore_ended_loaders(trainer, self._own.get("ended_loaders", []))


def _has_hooks_after_batch(trainer: "Trainer") -> bool:
    hooks: list[object] = [callback.on_train_batch_end for callback in internals.callbacks_of(trainer)]
    hooks.append(trainer.lightning_module.on_train_batch_end)
    modules = [getattr(hook, "__module__", None) or "" for hook in hooks]
    return not all(module.startswith(_QUIET_PACKAGES) for module in modules)
