"""One evaluation loop of a Trainer: each sample once, in the dataset's order, with the loss of one large batch."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers

from reloader._accelerate import prepare
from reloader._adapting import replaced, wrapped
from reloader._outputs import tree
from reloader._sharding import DistributedLoader, sharder_of
from reloader._transformers.loaders import count_labels, shifts_labels


class Evaluation:
    def __init__(self, trainer: transformers.Trainer, loader: DistributedLoader) -> None:
        self._trainer = trainer
        # Whole batches as padding, since repeated rows would be part of a batch's loss.
        self._loader = prepare(trainer.accelerator, loader, "validate", pad=True)
        self._sharder = sharder_of(self._loader)
        # For each step, the keys that this rank's real rows are sorted by.
        self._keys: list[list[Any]] = []
        self._losses: list[tuple[torch.Tensor, int | torch.Tensor]] = []
        self._all_keys: list[Any] | None = None

    def run(self, loop: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """`loop` is `evaluation_loop`, and gets the arguments after the loader."""
        trainer = self._trainer
        with contextlib.ExitStack() as stack:
            stack.enter_context(wrapped(trainer, "prediction_step", self._step))
            stack.enter_context(replaced(trainer, "gather_function", trainer.accelerator.gather_for_metrics))
            # Each batch's loss is then its own mean.
            stack.enter_context(replaced(trainer.args, "average_tokens_across_devices", value=False))
            stack.enter_context(replaced(trainer, "_loss_shifts_labels", shifts_labels(trainer)))
            if trainer.compute_metrics is not None and not trainer.args.batch_eval_metrics:
                stack.enter_context(wrapped(trainer, "compute_metrics", self._compute_metrics))
            output = loop(self._loader, *args, **kwargs)
        prefix = kwargs.get("metric_key_prefix", args[3] if len(args) > 3 else "eval")
        loss = self._mean_loss()
        if loss is not None:
            output.metrics[f"{prefix}_loss"] = loss
        return output._replace(
            predictions=self._in_order(output.predictions),
            label_ids=self._in_order(output.label_ids),
            num_samples=len(self._keys_as_gathered()),
        )

    def _step(self, original: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        is_padding = self._loader.is_padding
        self._keys.append([] if is_padding else self._loader.batch_indices)
        count = count_labels(inputs, self._trainer._loss_shifts_labels)
        outputs = original(model, inputs, *args, **kwargs)
        if outputs[0] is not None and not is_padding:
            self._losses.append((outputs[0], count))
        return outputs

    def _mean_loss(self) -> float | None:
        pairs = [(float(loss), float(count)) for loss, count in self._losses if count]
        own = [sum(loss * count for loss, count in pairs), sum(count for _, count in pairs)]
        total, count = self._sharder.placement().channel.add_up(lambda: own)
        if not count:
            return None
        return total / count

    def _keys_as_gathered(self) -> list[Any]:
        if self._all_keys is None:
            shares = self._sharder.placement().channel.exchange(self._keys)
            self._all_keys = [key for steps in zip(*shares) for keys in steps for key in keys]
        return self._all_keys

    def _in_order(self, value: Any) -> Any:
        keys = self._keys_as_gathered()
        are_sortable = keys and type(keys[0]) in (int, tuple) and not self._sharder.source.presharded
        if not (are_sortable and self._trainer.args.eval_do_concat_batches):
            return value
        order = sorted(range(len(keys)), key=keys.__getitem__)
        if order == list(range(len(keys))):
            return value

        def sort(leaf: Any) -> Any:
            if isinstance(leaf, np.ndarray) and leaf.shape[:1] == (len(keys),):
                return leaf[order]
            return leaf

        return tree.map_leaves(value, sort)

    def _compute_metrics(self, original: Callable[..., Any], prediction: Any) -> Any:
        parts = {name: getattr(prediction, name) for name in ("predictions", "label_ids", "inputs", "losses")}
        return original(type(prediction)(**{name: self._in_order(part) for name, part in parts.items()}))
