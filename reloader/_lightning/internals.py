"""Reading and adjusting a Trainer's loops, for which Lightning has no public interface."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import BatchSampler, DataLoader

from reloader._adapting import require_names
from reloader._errors import ReloaderRuntimeError
from reloader._loaders import with_subclasses
from reloader._ranks import ALONE, Channel, has_group, is_fully_sharded

if TYPE_CHECKING:
    from pytorch_lightning import Callback, Trainer

    from reloader._sharding import DistributedLoader

# One of the Trainer's loops, whose classes are private.
type Loop = Any
_NEEDED = (
    "_active_loop",
    "_logger_connector.on_batch_end",
    "fit_loop.epoch_loop._results",
    "fit_loop._combined_loader",
    "fit_loop._combined_loader_states_to_load",
    "fit_loop._data_fetcher",
    "fit_loop._data_source",
    "fit_loop.update_restart_stage",
    "fit_loop.reset_restart_stage",
    "fit_loop.epoch_loop.automatic_optimization.run",
    "fit_loop.epoch_loop.manual_optimization.run",
    "fit_loop.epoch_loop._should_accumulate",
    "fit_loop.epoch_loop.restarted_on_train_batch_end",
    "predict_loop._predictions",
    "predict_loop._warning_cache",
)
# Why the latest Trainer cannot be followed. It may still run plain loaders.
_unsupported: list[ReloaderRuntimeError] = []


def is_supported(trainer: "Trainer") -> bool:
    _unsupported.clear()
    try:
        require_names(trainer, _NEEDED, "Lightning 2.6.6")
    except ReloaderRuntimeError as error:
        _unsupported.append(error.with_traceback(None))
    return not _unsupported


def refuse_a_trainer_without_callback(caller: str) -> None:
    """The Trainer starts each loader once in this module, to see that it iterates."""
    if not caller.endswith("trainer.connectors.data_connector"):
        return
    if _unsupported:
        raise _unsupported[0]
    raise ReloaderRuntimeError(
        "This Trainer has lost reloader's callback DistributedLoaderSupport, without which means and resumes would be "
        "wrong. Pass your callbacks to Trainer(callbacks=...), or append to trainer.callbacks and do not replace it."
    )


def loops_of(trainer: "Trainer") -> list[Loop]:
    fit = trainer.fit_loop
    return [fit, fit.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop, trainer.predict_loop]


def active_loop(trainer: "Trainer") -> Loop:
    return trainer._active_loop


def loaders_of(loop: Loop) -> list[Any]:
    if loop is None or loop._combined_loader is None:
        return []
    return loop._combined_loader.flattened


def callbacks_of(trainer: "Trainer") -> list["Callback"]:
    return trainer.callbacks  # type: ignore[attr-defined]  # the Trainer's connector sets it


def channel_of(trainer: "Trainer") -> Channel:
    if trainer.world_size == 1:
        return ALONE
    if not has_group():
        raise ReloaderRuntimeError(
            f"This Trainer runs on {trainer.world_size} devices with no process group, as under XLA, so each would see "
            "only its own share. Use a strategy that starts one, such as ddp, or one device."
        )
    return Channel.of()


def trainer_epoch(trainer: "Trainer") -> int:
    """The number that the Trainer passes to `set_epoch`."""
    fit: Loop = trainer.fit_loop
    return fit.epoch_progress.current.processed


@dataclasses.dataclass
class _Listened:
    """Stands in for a data source's `dataloader` method."""

    source: Any
    listeners: dict[object, Callable[[list[Any]], None]]

    def __call__(self) -> Any:
        try:
            loaders = type(self.source).dataloader(self.source)
            found = _flattened(loaders)
            for listener in self.listeners.values():
                listener(found)
        except BaseException:
            _undo_lightnings_patches()
            raise
        return loaders


def _undo_lightnings_patches() -> None:
    """The Trainer patches these classes while it asks for loaders. After an error it does not undo that."""
    for cls in with_subclasses(DataLoader, BatchSampler):
        for method in ("__init__", "__setattr__", "__delattr__"):
            saved = vars(cls).get(f"__old{method}")
            if saved is not None:
                setattr(cls, method, saved)
                delattr(cls, f"__old{method}")


def listen(loop: Loop, owner: object, listener: Callable[[list[Any]], None]) -> None:
    """Call `listener` with the loop's loaders when it gets them, before it measures or starts them. No hook does."""
    source = loop._data_source
    vars(source).setdefault("dataloader", _Listened(source, {})).listeners[owner] = listener


def stop_listening(trainer: "Trainer") -> None:
    for loop in loops_of(trainer):
        vars(loop._data_source).pop("dataloader", None)


def _flattened(loaders: Any) -> list[Any]:
    if hasattr(type(loaders), "flattened"):
        return list(loaders.flattened)
    if isinstance(loaders, dict):
        parts = list(loaders.values())
    elif isinstance(loaders, (list, tuple)):
        parts = list(loaders)
    else:
        return [loaders]
    if parts and isinstance(parts[0], (torch.Tensor, str, int, float)):  # data, which serve as one loader
        return [loaders]
    return [loader for part in parts for loader in _flattened(part)]


def _joint_iterator(loop: Loop) -> Any:
    """What takes a batch from each of the loop's loaders, or from one after the other. None before the first pass."""
    return getattr(loop._combined_loader, "_iterator", None)


def fetches_from(loop: Loop, iterator: object) -> bool:
    """Whether `iterator` is one of the loop's own, and not one that a hook has started."""
    iterators = getattr(_joint_iterator(loop), "iterators", ())
    return any(iterator is each for each in iterators)


def steps_fetched(loop: Loop) -> int:
    """For how many steps the loop has taken batches since it started its loaders."""
    return getattr(_joint_iterator(loop), "_idx", 0)


def _prefetched(loop: Loop) -> Sequence[tuple[Any, int, int]]:
    """A loop prefetches if a length is missing. Each entry is a batch, its number and that of its loader."""
    return getattr(loop._data_fetcher, "batches", ())


def steps_begun(loop: Loop) -> int:
    """Those of `steps_fetched` whose batches no longer wait."""
    return steps_fetched(loop) - len(_prefetched(loop))


def reads_in_turn(loop: Loop) -> bool:
    """Whether the loop reads one loader after the other, and not all side by side."""
    return loop._combined_loader is None or loop._combined_loader._mode == "sequential"


def holds_prefetched(loop: Loop, loader: object) -> bool:
    """Whether a loop that `reads_in_turn` has taken a batch from `loader` that it has not yet used."""
    return any(loaders_of(loop)[number] is loader for _, _, number in _prefetched(loop))


def ended_loaders(trainer: "Trainer") -> list[bool]:
    """For each training loader, whether it has run out in this epoch. The epoch ends when all have."""
    return list(getattr(_joint_iterator(trainer.fit_loop), "_consumed", ()))


def restore_ended_loaders(trainer: "Trainer", ended: list[bool]) -> None:
    """The Trainer's checkpoint lacks this, so it would wait for each shorter loader to run out once more."""
    since_resuming = ended_loaders(trainer)
    if ended and len(ended) == len(since_resuming):
        _joint_iterator(trainer.fit_loop)._consumed = [before or since for before, since in zip(ended, since_resuming)]


def fetch_again(loop: Loop) -> None:
    """Drop what the loop has prefetched, and start its loaders again."""
    if loop._data_fetcher.length is None:
        iter(loop._data_fetcher)


def saved_loaders(checkpoint: dict[str, Any]) -> list[Any]:
    """The states of a checkpoint's training loaders."""
    return checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {}).get("combined_loader", [])


def forget_saved_loaders(trainer: "Trainer") -> None:
    trainer.fit_loop._combined_loader_states_to_load = []


def resume_inside_epoch(trainer: "Trainer", loaders_mid_epoch: bool) -> bool:
    """Make a restored Trainer's counters say where training really stopped. Says if that is inside an epoch.

    The Trainer ends an epoch that `max_steps` or a callback cuts short, and keeps a finished epoch's batch count.
    """
    fit: Loop = trainer.fit_loop
    epochs = fit.epoch_progress
    batches = fit.epoch_loop.batch_progress
    if epochs.current.started > epochs.current.processed:
        return True
    if fit.epoch_loop.restarted_on_train_batch_end:  # the Trainer moves on from an epoch's last batch by itself
        if trainer.num_training_batches == math.inf:
            set_batches_done(trainer, 0)
        # It would neither count the next epoch as started nor call `on_train_epoch_start`.
        fit.reset_restart_stage()
        return False
    inside = loaders_mid_epoch and not batches.is_last_batch and batches.current.ready < trainer.num_training_batches
    for progress in (epochs.current, epochs.total):
        progress.ready = progress.started
        progress.processed = progress.started - int(inside)
        progress.completed = progress.processed
    if not inside:
        batches.reset_on_run()
    fit.restarting = inside
    fit.update_restart_stage()
    return inside


def batches_done(trainer: "Trainer") -> int:
    progress: Any = trainer.fit_loop.epoch_loop.batch_progress.current
    return progress.ready


def end_epoch_after_this_batch(trainer: "Trainer") -> Callable[[], None]:
    """The Trainer would go by its cached length, and skip the step and the validation. Returns what undoes this."""
    trainer.fit_loop.epoch_loop.batch_progress.is_last_batch = True
    interval = trainer.val_check_batch
    if validates_at_epochs_end(trainer):
        trainer.val_check_batch = batches_done(trainer)
    return functools.partial(setattr, trainer, "val_check_batch", interval)


def validates_at_epochs_end(trainer: "Trainer") -> bool:
    interval = trainer.val_check_batch
    counts_by_epoch = trainer.enable_validation and trainer.check_val_every_n_epoch is not None
    return counts_by_epoch and isinstance(interval, int) and not trainer.num_training_batches % interval


def is_last_batch(trainer: "Trainer") -> bool:
    return trainer.fit_loop.epoch_loop.batch_progress.is_last_batch


def expect_more_batches(trainer: "Trainer") -> None:
    """The Trainer would end the epoch if its last batch had been fetched, although that was never trained on."""
    trainer.fit_loop.epoch_loop.batch_progress.is_last_batch = False


def shards_its_model(trainer: "Trainer") -> bool:
    """Whether each forward pass takes all ranks."""
    if getattr(trainer.strategy, "zero_stage_3", False):
        return True
    return trainer.model is not None and any(map(is_fully_sharded, trainer.model.modules()))


def batch_in_flight(trainer: "Trainer") -> bool:
    progress: Any = trainer.fit_loop.epoch_loop.batch_progress.current
    return progress.ready > progress.processed


def fetches_for_training(trainer: "Trainer") -> bool:
    """False in evaluation, and where `training_step` takes the batches from an iterator by itself."""
    fit: Loop = trainer.fit_loop
    return active_loop(trainer) is fit and type(fit._data_fetcher).__name__ != "_DataLoaderIterDataFetcher"


def has_stepped(trainer: "Trainer") -> bool:
    """Whether the training batch that is ending was the last of a step of the optimizer."""
    fit: Loop = trainer.fit_loop
    return not fit.epoch_loop._should_accumulate()


def batch_limit(loop: Loop) -> int | float:
    trainer = loop.trainer
    if loop is trainer.fit_loop:
        return trainer.limit_train_batches
    if loop is trainer.predict_loop:
        return trainer.limit_predict_batches
    return getattr(trainer, f"limit_{loop._stage.dataloader_prefix}_batches")


def set_batches_done(trainer: "Trainer", done: int) -> None:
    progress: Any = trainer.fit_loop.epoch_loop.batch_progress.current
    shift = done - progress.processed
    for name in ("ready", "started", "processed", "completed"):
        setattr(progress, name, getattr(progress, name) + shift)


def epoch_totals(trainer: "Trainer") -> list[Any]:
    """The running totals behind `self.log(on_epoch=True)`, each with `value` and perhaps `cumulated_batch_size`."""
    return [total for total in (trainer._results or {}).values() if total.is_tensor and total.meta.on_epoch]


def results_of(trainer: "Trainer") -> list[Any]:
    fit: Loop = trainer.fit_loop
    return [
        loop._results for loop in (fit.epoch_loop, fit.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop)
    ]


def logger_connector(trainer: "Trainer") -> object:
    """Its `on_batch_end` comes after all hooks of a training or evaluation batch."""
    return trainer._logger_connector


def current_results(trainer: "Trainer") -> Any:
    return trainer._results


def names_to_sync(results: Any, on_step: bool) -> list[str]:
    """What has been logged to be reduced over all ranks at this step, or still is to be for the epoch."""

    def is_synced(total: Any) -> bool:
        sync = total.meta.sync
        if not total.is_tensor:
            return not on_step and getattr(total.value, "sync_on_compute", False) and total.value.process_group is None
        return sync.should and not sync.rank_zero_only and sync.group is None

    def is_due(total: Any) -> bool:
        if on_step:
            return total.meta.on_step
        return total.meta.on_epoch and total._computed is None

    return [name for name, total in results.valid_items() if is_synced(total) and is_due(total)]


def syncs_each_step(trainer: "Trainer") -> bool:
    return bool(trainer._results) and bool(names_to_sync(trainer._results, on_step=True))


def publish_indices(loop: Loop, loader: "DistributedLoader", number: int) -> None:
    """Give prediction writers the indices that Lightning cannot find by itself."""
    loop.current_batch_indices = loader.batch_indices
    if loader.is_padding:
        loop._predictions[number] = _Predictions(loop._predictions[number])
    elif any(getattr(getattr(callback, "interval", None), "on_epoch", False) for callback in loop.trainer.callbacks):
        loop.epoch_batch_indices[number].append(loop.current_batch_indices)


def expect_no_indices(loop: Loop, loader: object) -> None:
    """Keep Lightning from warning that it cannot find them."""
    text = f"Couldn't infer the batch indices fetched from your dataloader: `{type(loader).__name__}`"
    loop._warning_cache.add(text)


class _Predictions(list[Any]):
    """A loader's outputs, without the next one that is appended."""

    has_skipped = False

    def append(self, output: Any) -> None:
        if self.has_skipped:
            super().append(output)
        self.has_skipped = True


def tidy_predictions(loop: Loop) -> None:
    loop._predictions[:] = map(list, loop._predictions)


def tracked_batches(loader: object) -> Any:
    """The batch sampler of a plain loader whose indices Lightning tracks, or None."""
    return getattr(getattr(loader, "batch_sampler", None), "_batch_sampler", None)


def unsharded_indices(sampler: object) -> list[Any] | None:
    """What the sampler inside one of Lightning's distributed wrappers has drawn, or None for any other sampler."""
    return getattr(getattr(sampler, "dataset", None), "_sampler_list", None)


def runs_in_child(trainer: "Trainer") -> bool:
    """Whether this process is the one whose `trainer.state` returns to the parent, as under `ddp_spawn`."""
    return hasattr(trainer.strategy.launcher, "_start_method") and trainer.local_rank == 0
