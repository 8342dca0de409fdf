"""One call of `Trainer.train`: its windows, its loss weights, and its place in the data."""

import contextlib
import dataclasses
import json
import math
import pathlib
from collections.abc import Callable, Iterator
from typing import Any

import transformers
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from reloader._adapting import replaced, wrapped
from reloader._errors import ReloaderValueError
from reloader._loaders import length
from reloader._sharding import DistributedLoader, EpochIterator, Window, Windows, sharder_of
from reloader._transformers.loaders import distributed, normalizes_by_itself, takes_own_means, without_labels

STATE_FILE = "reloader_state.json"


@dataclasses.dataclass
class _Start:
    """Where a run begins."""

    global_step: int = 0
    epoch: int = 0
    # What `TrainerState.epoch` was beyond the whole number.
    fraction: float = 0.0
    loader: dict[str, Any] | None = None


def _read_start(checkpoint: str | None, ignores_data: bool) -> _Start:
    if checkpoint is None:
        return _Start()
    folder = pathlib.Path(checkpoint)
    trainers = json.loads((folder / "trainer_state.json").read_text())
    step = trainers["global_step"]
    epoch, fraction = divmod(trainers["epoch"] or 0, 1)
    if not (folder / STATE_FILE).exists():
        if fraction and not ignores_data:
            raise ReloaderValueError(
                f"{folder} is from the middle of an epoch of the stock Trainer, whose order was another, so samples "
                "would be repeated and lost. Resume from the end of an epoch, or set ignore_data_skip=True to start "
                "this one again."
            )
        return _Start(step, int(epoch))
    own = json.loads((folder / STATE_FILE).read_text())
    if ignores_data:
        return _Start(step, own["epoch"] + int(own["epoch_is_over"]))
    if own["epoch_is_over"]:
        return _Start(step, own["epoch"] + 1, loader=own["loader"])
    return _Start(step, own["epoch"], fraction, own["loader"])


def _forget_evaluation_mode(trainer: transformers.Trainer) -> None:
    """After an `evaluate`, the Trainer takes the model for prepared, and would train it without DDP."""
    is_bare = trainer.model_wrapped is trainer.model and not (trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled)
    if is_bare and trainer.args.world_size > 1:
        vars(trainer.model).pop("_is_accelerate_prepared", None)


class TrainingRun(TrainerCallback):  # type: ignore[misc]
    def __init__(self, trainer: transformers.Trainer, checkpoint: str | None) -> None:
        self._trainer = trainer
        self._start = _read_start(checkpoint, trainer.args.ignore_data_skip)
        self._loader: DistributedLoader
        self._epoch = self._start.epoch - 1
        self._windows: Windows | None = None
        self._window: Window | None = None
        self._is_epoch_over = False
        self._steps_in_epoch = 1
        self._steps_done = 0.0
        # For each batch of the window that is still to be trained on.
        self._weights: list[Any] = []
        self._are_padding: list[bool] = []

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        trainer = self._trainer
        with contextlib.ExitStack() as stack:
            for name, wrapper in self._wrappers().items():
                stack.enter_context(wrapped(trainer, name, wrapper))
            if takes_own_means(trainer):
                stack.enter_context(replaced(trainer, "model_accepts_loss_kwargs", value=False))
            _forget_evaluation_mode(trainer)
            # First, so that the other callbacks see the state as it is corrected here.
            trainer.callback_handler.callbacks.insert(0, self)
            stack.callback(trainer.callback_handler.callbacks.remove, self)
            stack.callback(self._close_pass)
            yield

    def _wrappers(self) -> dict[str, Callable[..., Any]]:
        return {
            "get_train_dataloader": self._get_loader,
            "set_initial_training_values": self._plan,
            "_init_training_state": self._init_state,
            "get_batch_samples": self._next_window,
            "training_step": self._training_step,
            "_save_checkpoint": self._save,
        }

    def _get_loader(self, original: Callable[[], Any]) -> DistributedLoader:
        loader = self._loader = distributed(self._trainer, "train", original)
        if not sharder_of(loader).options.pads and sharder_of(loader).placement().world > 1:
            raise ReloaderValueError("Training needs equal steps. Use distribute(loader, 'train') without pad=False.")
        if self._start.loader is not None:
            loader.load_state_dict(self._start.loader)
        loader.set_epoch(self._start.epoch)
        return loader

    def _plan(self, original: Callable[..., Any], args: TrainingArguments, *others: Any) -> tuple[Any, ...]:
        """With other ranks an epoch has other steps, so the last step is worked out from what is left."""
        epochs, per_epoch, examples, samples, batch, self._steps_in_epoch, max_steps = original(args, *others)
        start = self._start
        if start.global_step and length(self._loader):
            left = sharder_of(self._loader).steps_left()
            windows_left = math.ceil(left / args.gradient_accumulation_steps)
            start.fraction = 1 - left / self._steps_in_epoch
            epochs_begun = start.epoch + 1
            step_at_epochs_end = start.global_step + windows_left
            if args.max_steps < 0:
                max_steps += step_at_epochs_end - epochs_begun * per_epoch
            else:
                epochs = epochs_begun + math.ceil((max_steps - step_at_epochs_end) / per_epoch)
        if start.global_step >= max_steps:
            epochs = start.epoch
        return epochs, per_epoch, examples, samples, batch, self._steps_in_epoch, max_steps

    def _init_state(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[int, int]:
        """The Trainer is to skip no batch, since the loader stands in its place."""
        original(*args, **kwargs)
        return self._start.epoch, 0

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        self._close_pass()
        self._epoch += 1
        self._is_epoch_over = False
        self._steps_done = 0
        if self._epoch == self._start.epoch:
            self._steps_done = self._start.fraction * self._steps_in_epoch

    def _close_pass(self) -> None:
        if self._windows is not None:
            self._windows.close()
        self._windows = self._window = None

    def _next_window(self, original: Callable[..., Any], _batches: object, _count: int, *others: Any) -> Any:
        """The window comes from a pass of our own, in place of the Trainer's."""
        trainer = self._trainer
        loader = self._loader
        if self._windows is None:
            self._windows = Windows(
                EpochIterator(sharder_of(loader), in_windows=True), trainer.args.gradient_accumulation_steps
            )
        window = self._window = next(self._windows, None)
        if window is None:
            self._is_epoch_over = trainer.control.should_epoch_stop = True
            return [], None
        batches = []
        weights = []
        self._are_padding = []
        for _ in range(len(window)):  # not to its end, which would say that it has been trained on
            batches.append(next(window))
            weights.append(loader.loss_weight * len(window))
            self._are_padding.append(loader.is_padding)
        with wrapped(trainer, "_get_num_items_in_batch", self._count_items):
            batches, items = original(iter(batches), len(batches), *others)
        if self._is_normalized(items):
            weights = [float(not is_padding) for is_padding in self._are_padding]
        self._weights = weights
        return batches, items

    def _is_normalized(self, items: object) -> bool:
        """Whether each loss comes divided by the whole window's `items`, so that only padding needs a weight."""
        trainer = self._trainer
        if trainer.loss_is_scaled_for_ga is not None:
            return trainer.loss_is_scaled_for_ga
        return trainer.compute_loss_func is not None or (normalizes_by_itself(trainer) and items is not None)

    def _count_items(self, original: Callable[..., Any], batches: list[Any], *others: Any) -> Any:
        # Where each rank counts alone, one with nothing but padding would divide by 0.
        if self._trainer.args.average_tokens_across_devices or not all(self._are_padding):
            batches = [without_labels(each) if pads else each for each, pads in zip(batches, self._are_padding)]
        return original(batches, *others)

    def _training_step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        weight = self._weights.pop(0)
        if isinstance(weight, float) and weight == 1:
            return original(*args, **kwargs)
        accelerator = self._trainer.accelerator
        backward = accelerator.backward
        with replaced(accelerator, "backward", lambda loss, **settings: backward(loss * weight, **settings)):
            return original(*args, **kwargs) * weight

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._window is not None:
            next(self._window, None)
            self._steps_done += len(self._window)
            state.epoch = self._epoch + round(self._steps_done, 6) / self._steps_in_epoch

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if not (control.should_training_stop or control.should_epoch_stop or self._has_read_all()):
            raise ReloaderValueError(
                "This epoch has more batches than the loader's length, and the Trainer would drop the rest. Make the "
                "length true, or remove __len__ and set max_steps."
            )

    def _has_read_all(self) -> bool:
        """Every rank must ask."""
        return self._is_epoch_over or (self._windows is not None and not self._windows.has_more())

    def _save(self, original: Callable[..., None], model: Any, trial: Any, *args: Any, **kwargs: Any) -> None:
        trainer = self._trainer
        is_over = self._has_read_all() or trainer.control.should_epoch_stop
        if trainer.args.should_save:
            folder = pathlib.Path(trainer._get_output_dir(trial=trial), f"checkpoint-{trainer.state.global_step}")
            folder.mkdir(parents=True, exist_ok=True)
            own = {"epoch": self._epoch, "epoch_is_over": is_over, "loader": self._loader.state_dict()}
            (folder / STATE_FILE).write_text(json.dumps(own))
        original(model, trial, *args, **kwargs)
