"""The callback that every Trainer gets through an entry point. It acts only on `DistributedLoader`s."""

import contextlib
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from reloader._adapting import wrapped
from reloader._lightning import internals, metrics, syncing
from reloader._lightning.checkpoints import Checkpoints
from reloader._lightning.driver import TrainerDriver
from reloader._lightning.totals import BeforePadding, count_in_floats
from reloader._lightning.writer import Writer
from reloader._sharding import CALLER_CHECKS, DistributedLoader, sharder_of

if TYPE_CHECKING:
    from pytorch_lightning import LightningModule, Trainer

CALLER_CHECKS.append(internals.refuse_a_trainer_without_callback)


class Hooks:
    def __init__(self) -> None:
        self._drivers: dict[internals.Loop, list[TrainerDriver]] = {}
        self._checkpoints: Checkpoints | None = None
        # What stands in for the Trainer's own methods, once it has a `DistributedLoader`.
        self._stand_ins: contextlib.ExitStack | None = None
        self._before_padding: BeforePadding | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def setup(self, trainer: "Trainer", pl_module: "LightningModule", stage: str) -> None:
        self._before_padding = None
        if not internals.is_supported(trainer):
            return
        self._checkpoints = Checkpoints(trainer)
        for loop in internals.loops_of(trainer):
            internals.listen(loop, Hooks, functools.partial(self._take, trainer, loop))

    def teardown(self, trainer: "Trainer", *_: Any, **__: Any) -> None:
        if self._checkpoints is None:
            return
        internals.stop_listening(trainer)
        for drivers in self._drivers.values():
            for driver in drivers:
                driver.release()
        self._drivers.clear()
        if self._stand_ins is not None:
            self._stand_ins.close()
            self._stand_ins = None

    def _stand_in(self, trainer: "Trainer") -> None:
        if self._stand_ins is not None or self._checkpoints is None:
            return
        stack = self._stand_ins = contextlib.ExitStack()
        self._checkpoints.follow(stack)
        after_all_hooks = functools.partial(self._after_all_hooks, trainer)
        stack.enter_context(wrapped(internals.logger_connector(trainer), "on_batch_end", after_all_hooks))
        channel = internals.channel_of(trainer)
        if channel.connected:
            metrics.allow_uneven_metric_lists()
            stack.enter_context(
                wrapped(trainer.strategy, "all_gather", functools.partial(syncing.checked_all_gather, channel))
            )
            for results in internals.results_of(trainer):
                stack.enter_context(
                    wrapped(results, "metrics", functools.partial(syncing.checked_metrics, channel, results))
                )

    def on_train_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        for driver in self._drivers.get(trainer.fit_loop, ()):
            driver.keep_position()

    def on_exception(self, trainer: "Trainer", pl_module: "LightningModule", exception: BaseException) -> None:
        self.on_train_end(trainer, pl_module)
        self.teardown(trainer)

    def _take(self, trainer: "Trainer", loop: internals.Loop, loaders: list[Any]) -> None:
        """`loop` has asked for its loaders, for the first time or again."""
        ours = [loader for loader in loaders if isinstance(loader, DistributedLoader)]
        if loop is trainer.fit_loop:
            _hand_on_seeds(self._drivers.get(loop, []), ours)
        for earlier in self._drivers.get(loop, ()):
            earlier.leave(loop)
        # Padding lets a rank with no sample take part, where no writer would keep the repeats.
        may_pad = loop is trainer.predict_loop and _has_only_our_writers(trainer)
        drivers = self._drivers[loop] = []
        for loader in ours:
            driver = _driver_of(trainer, loader)
            drivers.append(driver)
            driver.join(loop, may_pad)
            if loop is trainer.predict_loop:
                internals.expect_no_indices(loop, loader)
        if drivers:
            self._stand_in(trainer)
        if loop is trainer.fit_loop and self._checkpoints is not None:
            self._checkpoints.take_loaders(drivers)

    def _active(self, trainer: "Trainer") -> list[TrainerDriver]:
        if not self._drivers:  # the Trainer may be one that lacks the private names
            return []
        return self._drivers.get(internals.active_loop(trainer), [])

    def on_save_checkpoint(self, trainer: "Trainer", pl_module: "LightningModule", checkpoint: dict[str, Any]) -> None:
        if self._checkpoints is None:
            return
        if any(isinstance(loader, DistributedLoader) for loader in internals.loaders_of(trainer.fit_loop)):
            self._checkpoints.save(checkpoint)

    def on_load_checkpoint(self, trainer: "Trainer", pl_module: "LightningModule", checkpoint: dict[str, Any]) -> None:
        if self._checkpoints is not None and trainer.state.fn == "fit":
            self._checkpoints.load(checkpoint)

    def on_train_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        if self._checkpoints is not None:
            self._checkpoints.resume()

    def _batch_start(
        self, trainer: "Trainer", pl_module: "LightningModule", batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if not self._active(trainer):
            return
        loaders = internals.loaders_of(internals.active_loop(trainer))
        if not trainer.training:
            loaders = [loaders[dataloader_idx]]
        self._before_padding = None
        if all(isinstance(loader, DistributedLoader) and loader.is_padding for loader in loaders):
            self._before_padding = BeforePadding(trainer)

    def _correct_totals(self, trainer: "Trainer") -> None:
        if self._before_padding is not None:
            self._before_padding.restore()
        count_in_floats(trainer)

    def _after_all_hooks(self, trainer: "Trainer", original: Callable[[], None]) -> None:
        """The module hears of a batch's end later than any callback, and may add to its totals then."""
        if self._before_padding is not None:
            self._correct_totals(trainer)
            self._before_padding = None
        original()

    def _batch_end(self, trainer: "Trainer", *_: Any, **__: Any) -> None:
        drivers = self._active(trainer)
        if not drivers:
            return
        self._correct_totals(trainer)
        for driver in drivers:
            driver.check_step_sync()
        if internals.syncs_each_step(trainer):
            syncing.match_logged_names(internals.channel_of(trainer), internals.current_results(trainer), on_step=True)

    def _epoch_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        drivers = self._active(trainer)
        if not drivers:
            return
        self._correct_totals(trainer)
        self._before_padding = None
        if not trainer.predicting:
            syncing.match_logged_names(internals.channel_of(trainer), internals.current_results(trainer), on_step=False)
        for driver in drivers:
            driver.check_epoch()

    def on_train_batch_start(
        self, trainer: "Trainer", pl_module: "LightningModule", batch: Any, batch_idx: int
    ) -> None:
        for driver in self._active(trainer):
            driver.begin_batch(batch_idx)
        self._batch_start(trainer, pl_module, batch, batch_idx)

    def on_train_batch_end(self, trainer: "Trainer", *_: Any, **__: Any) -> None:
        for driver in self._active(trainer):
            driver.end_batch()
        self._batch_end(trainer)

    on_validation_batch_start = on_test_batch_start = _batch_start
    on_validation_batch_end = on_test_batch_end = _batch_end
    on_train_epoch_end = on_validation_epoch_end = on_test_epoch_end = _epoch_end

    def on_predict_batch_start(
        self, trainer: "Trainer", pl_module: "LightningModule", batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        loop = trainer.predict_loop
        loader = internals.loaders_of(loop)[dataloader_idx]
        if isinstance(loader, DistributedLoader):
            internals.publish_indices(loop, loader, dataloader_idx)

    def on_predict_epoch_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        if self._active(trainer):
            internals.tidy_predictions(trainer.predict_loop)
        self._epoch_end(trainer, pl_module)


def _driver_of(trainer: "Trainer", loader: DistributedLoader) -> TrainerDriver:
    """Loops that read the same loader share its driver."""
    driver = sharder_of(loader).driver
    if isinstance(driver, TrainerDriver):
        return driver
    return TrainerDriver(trainer, loader)


def _has_only_our_writers(trainer: "Trainer") -> bool:
    writers = [callback for callback in internals.callbacks_of(trainer) if hasattr(callback, "write_on_batch_end")]
    return bool(writers) and all(isinstance(writer, Writer) for writer in writers)


def _hand_on_seeds(earlier: list[TrainerDriver], loaders: list[DistributedLoader]) -> None:
    """A reloaded loader keeps the seed of the one before, since a resumed run would draw another. Its epoch is new."""
    for driver, loader in zip(earlier, loaders):
        sharder = sharder_of(loader)
        if sharder.options.draws_its_seed and sharder.cursor.restored is None:
            sharder.agreement.succeed(driver.sharder.agreement)
