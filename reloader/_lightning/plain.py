"""Checking a loader that the Trainer shards by itself, for a prediction writer."""

import array
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import DistributedSampler

from reloader._errors import ReloaderValueError
from reloader._lightning import internals
from reloader._loaders import describe, indices_of, is_dataloader, length
from reloader._random import derive_seed
from reloader._ranks import shared

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

Numbers = NDArray[np.int64]
_FIX = "Pass reloader.distribute(loader, 'predict') to the Trainer."


def require_shardable(trainer: "Trainer", loaders: list[Any]) -> None:
    """Refuse, before the Trainer starts them, the loaders with which some rank would wait for ever."""
    for loader in loaders:
        if is_dataloader(loader) and not isinstance(loader.sampler, DistributedSampler):
            size = length(loader.sampler)
            if size and size < trainer.world_size:
                raise ReloaderValueError(f"The Trainer cannot share {size} samples among {trainer.world_size}. {_FIX}")


class PlainLoader:
    def __init__(self, trainer: "Trainer", loader: Any, number: int) -> None:
        self._loader = loader
        self._channel = internals.channel_of(trainer)
        self._limited = trainer.num_predict_batches[number] < (length(loader) or 0)
        self._seen = array.array("q")
        self.indexed = internals.tracked_batches(loader) is not None
        parts = describe(loader)
        if not self.indexed and (self._channel.connected or (parts and not parts.is_stream)):
            raise ReloaderValueError(
                f"The Trainer does not know which samples this {type(loader).__name__} gives. {_FIX}"
            )
        if self.indexed and loader.num_workers and not loader.in_order:
            raise ReloaderValueError(f"With in_order=False the Trainer's indices belong to other batches. {_FIX}")
        if not self.indexed:
            internals.expect_no_indices(trainer.predict_loop, loader)

    def note(self, batch_indices: Any) -> list[Any] | None:
        if not self.indexed:
            return None
        indices = indices_of(batch_indices, batched=True)
        if self._channel.connected:
            self._seen.extend(_numbers(indices))
        return indices

    def require_each_sample_once(self) -> None:
        if not self._channel.connected:
            return
        seen, expected = self._seen_and_expected()
        _, kinds = np.unique(np.concatenate([seen, expected]), return_inverse=True)
        # For each sample, how much more often it was seen than expected.
        surplus = np.bincount(kinds, np.repeat([1, -1], [len(seen), len(expected)]))
        repeated = int(surplus.clip(min=0).sum())
        lost = 0 if self._limited else int(-surplus.clip(max=0).sum())
        if repeated or lost:
            raise shared(
                ReloaderValueError(f"The Trainer's sharding repeated {repeated} samples and lost {lost}. {_FIX}")
            )

    def _seen_and_expected(self) -> tuple[Numbers, Numbers]:
        """The samples of all ranks together."""
        own = np.array(self._seen, np.int64)
        drawn = self._drawn_before_sharding()
        if drawn is None:
            # Under a sampler of the user's own, all that shows is whether two ranks have the same sample.
            own = np.unique(own)
        found = self._channel.exchange((own, drawn))
        seen = np.concatenate([share for share, _ in found])
        _, drawn_on_rank_0 = found[0]
        if drawn_on_rank_0 is None:
            return seen, np.unique(seen)
        return seen, drawn_on_rank_0

    def _drawn_before_sharding(self) -> Numbers | None:
        sampler = getattr(internals.tracked_batches(self._loader), "sampler", None)
        drawn = internals.unsharded_indices(sampler)
        if drawn is not None:
            return np.array(_numbers(indices_of(drawn, batched=True)), np.int64)
        if isinstance(sampler, DistributedSampler):
            return np.arange(len(sampler.dataset), dtype=np.int64)  # type: ignore[arg-type]
        return None


def _numbers(keys: list[Any]) -> list[int]:
    """Integer keys as they are, and a hash for any other."""
    return [key if type(key) is int else derive_seed(repr(key)) >> 1 for key in keys]
