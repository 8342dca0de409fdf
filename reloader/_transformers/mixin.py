"""`TrainerMixin` and `Trainer`."""

import functools
from typing import Any

import transformers
from packaging.version import Version

from reloader._adapting import require_names, wrapped
from reloader._errors import ReloaderRuntimeError
from reloader._sharding import DistributedLoader
from reloader._transformers.evaluating import Evaluation
from reloader._transformers.loaders import distributed
from reloader._transformers.training import TrainingRun

# A resumed epoch's batch counter starts at 0, since the loader does the skipping. Earlier versions detect the last
# batch by that counter, and so skip the optimizer step of a short last accumulation window.
_MIN_VERSION = "5.27.1"
_NEEDED = (
    "_inner_training_loop",
    "_init_training_state",
    "_get_num_items_in_batch",
    "_get_output_dir",
    "_save_checkpoint",
    "_loss_shifts_labels",
    "get_batch_samples",
    "set_initial_training_values",
    "loss_is_scaled_for_ga",
    "model_accepts_loss_kwargs",
    "args.average_tokens_across_devices",
)


class TrainerMixin:
    """Makes a `transformers.Trainer` see each sample once, and resume exactly on any number of ranks.

    Put it first among the bases, as in `class MyTrainer(TrainerMixin, Seq2SeqTrainer)`. It takes the Trainer's own
    arguments. A `get_train_dataloader` or `get_eval_dataloader` of a subclass may return any loader, also a
    `DistributedLoader` with options of its own.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if Version(transformers.__version__) < Version(_MIN_VERSION):
            raise ReloaderRuntimeError(
                f"reloader.transformers needs transformers>={_MIN_VERSION}, but {transformers.__version__} is "
                "installed, with which a resumed run can skip an optimizer step. Upgrade transformers."
            )
        super().__init__(*args, **kwargs)
        require_names(self, _NEEDED, f"transformers {_MIN_VERSION}")

    def _base(self) -> Any:
        return super()

    def get_train_dataloader(self) -> DistributedLoader:
        return distributed(self, "train", self._base().get_train_dataloader)

    def get_eval_dataloader(self, *args: Any, **kwargs: Any) -> DistributedLoader:
        return distributed(self, "validate", self._base().get_eval_dataloader, *args, **kwargs)

    def get_test_dataloader(self, *args: Any, **kwargs: Any) -> DistributedLoader:
        return distributed(self, "predict", self._base().get_test_dataloader, *args, **kwargs)

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        with TrainingRun(self, kwargs.get("resume_from_checkpoint")).running():
            return self._base()._inner_training_loop(*args, **kwargs)

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        with wrapped(self, "get_eval_dataloader", functools.partial(distributed, self, "validate")):
            return self._base().evaluate(*args, **kwargs)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        with wrapped(self, "get_test_dataloader", functools.partial(distributed, self, "predict")):
            return self._base().predict(*args, **kwargs)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(dataloader, DistributedLoader):
            return self._base().evaluation_loop(dataloader, *args, **kwargs)
        return Evaluation(self, dataloader).run(self._base().evaluation_loop, *args, **kwargs)


class Trainer(TrainerMixin, transformers.Trainer):  # type: ignore[misc]
    """Hugging Face's `Trainer` with `TrainerMixin`. It takes the same arguments."""
