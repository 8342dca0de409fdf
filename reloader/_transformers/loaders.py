"""Getting a Trainer's loaders before Accelerate shards them, and counting what its losses are means over."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from reloader._accelerate import data_parallel_group
from reloader._adapting import replaced
from reloader._loaders import innermost
from reloader._sharding import DistributedLoader, distribute

_IGNORED_LABEL = -100


def distributed(
    trainer: transformers.Trainer, mode: str, make: Callable[..., Any], *args: Any, **kwargs: Any
) -> DistributedLoader:
    """The loader that `make(*args, **kwargs)` gives, sharded by us."""
    vars(trainer).pop("_eval_dataloaders", None)  # it would give the first dataset's loader for any other
    with replaced(trainer.accelerator, "prepare_data_loader", lambda loader, *_, **__: loader):
        loader = make(*args, **kwargs)
    if isinstance(loader, DistributedLoader):
        return loader
    inner = innermost(loader)
    # It seeds by rank, so a stream that shuffles in its workers would differ between ranks.
    if getattr(getattr(inner, "worker_init_fn", None), "func", None) is transformers.trainer_utils.seed_worker:
        inner.worker_init_fn = None
    count = None
    if mode == "train" and _has_stock_loss(trainer) and (takes_own_means(trainer) or not normalizes_by_itself(trainer)):
        count = functools.partial(count_labels, shifts=shifts_labels(trainer))
    seed = trainer.args.data_seed
    if seed is None:
        seed = trainer.args.seed
    return distribute(
        loader,
        mode,
        seed=seed,
        group=data_parallel_group(trainer.accelerator),
        presharded=_splits_itself(inner),
        count=count,
    )


def _splits_itself(loader: object) -> bool | None:
    """As in the stock Trainer, a stream is the whole data, unless it shows that it is not."""
    dataset = getattr(loader, "dataset", None)
    is_rebalanced = type(getattr(loader, "batch_sampler", None)).__name__ == "BatchRebalanceSampler"
    if is_rebalanced or getattr(dataset, "_distributed", None) is not None:
        return True
    if dataset is None or isinstance(dataset, torch.utils.data.IterableDataset):
        return False
    return None


def _has_stock_loss(trainer: transformers.Trainer) -> bool:
    return type(trainer).compute_loss is transformers.Trainer.compute_loss


def takes_own_means(trainer: transformers.Trainer) -> bool:
    """Most models but causal ones ignore `num_items_in_batch`, so their losses are weighted from outside."""
    return _has_stock_loss(trainer) and trainer.compute_loss_func is None and not shifts_labels(trainer)


def normalizes_by_itself(trainer: transformers.Trainer) -> bool:
    """Whether the loss is divided by the labels of the whole window, if there are any."""
    return bool(trainer.model_accepts_loss_kwargs or trainer.compute_loss_func is not None)


def shifts_labels(trainer: transformers.Trainer) -> bool:
    """Whether each row's first label is no target. The Trainer itself overlooks this in some models, such as GPT-2."""
    model = trainer.accelerator.unwrap_model(trainer.model)
    if hasattr(model, "get_base_model"):  # PEFT's wrapper
        model = model.get_base_model()
    is_causal = any(cls.__name__ in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values() for cls in type(model).__mro__)
    return trainer._loss_shifts_labels or (
        is_causal and getattr(model.loss_function, "__name__", "") == "ForCausalLMLoss"
    )


def count_labels(batch: Any, shifts: bool) -> int | torch.Tensor:
    """The labels that a loss is a mean over, or else the rows."""
    labels = None
    if isinstance(batch, Mapping):
        labels = batch.get("shift_labels", batch.get("labels"))
    if not isinstance(labels, torch.Tensor) or labels.is_floating_point():
        return transformers.trainer_pt_utils.find_batch_size(batch) or 1
    if shifts and "shift_labels" not in batch:
        labels = labels[..., 1:]
    return labels.ne(_IGNORED_LABEL).sum()


def without_labels(batch: Mapping[str, Any]) -> dict[str, Any]:
    """A padding batch, as the Trainer should count it."""
    names = [name for name in ("labels", "shift_labels") if isinstance(batch.get(name), torch.Tensor)]
    return {**batch, **{name: torch.full_like(batch[name], _IGNORED_LABEL) for name in names}}
