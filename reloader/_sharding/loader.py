"""`DistributedLoader`, the public face of a `Sharder`."""

import functools
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch

from reloader._errors import ReloaderValueError
from reloader._sharding.iterator import EpochIterator
from reloader._sharding.options import whole_number
from reloader._sharding.sharder import Sharder
from reloader._sharding.source import BatchInfo
from reloader._sharding.windows import Window, Windows

_BEFORE_ANY_BATCH = BatchInfo(key=[], batched=True, start=0, position=0)
# Each gets the name of the module that starts a pass with no `Driver`. A framework that needs one raises.
CALLER_CHECKS: list[Callable[[str], None]] = []


class DistributedLoader:
    """This rank's share of a loader's batches. `distribute` makes one.

    >>> loader = distribute(DataLoader(range(5), batch_size=2), "train", rank=1, world_size=2)
    >>> [(batch.tolist(), loader.batch_indices, loader.loss_weight) for batch in loader]
    [([1], [1], 1.0), ([4], [4], 0.6666666666666666)]

    Each pass takes the next epoch. It is not a `DataLoader`, so that no framework shards it again.
    """

    def __init__(self, sharder: Sharder, new_pass: Callable[..., EpochIterator] = EpochIterator) -> None:
        self._sharder = sharder
        self._new_pass = functools.partial(new_pass, sharder)

    @property
    def loader(self) -> Any:
        """The rebuilt loader, for its other attributes. Iterating it directly is not sharded."""
        return self._sharder.source.loader

    @property
    def dataset(self) -> Any:
        return self._sharder.source.dataset

    @property
    def batch_size(self) -> int | None:
        return self._sharder.source.batch_size

    @property
    def sampler(self) -> types.SimpleNamespace:
        """Has only `set_epoch`, for frameworks and loops that call `loader.sampler.set_epoch(epoch)`."""
        return types.SimpleNamespace(set_epoch=(self._sharder.driver or self).set_epoch)

    @property
    def batch_sampler(self) -> types.SimpleNamespace:
        """Has `batch_size`, which DeepSpeed reads here."""
        return types.SimpleNamespace(batch_size=self.batch_size)

    @property
    def batch_indices(self) -> list[Any]:
        """The dataset indices of the batch last handed out. For a stream, its samples' positions."""
        return self._info.indices

    @property
    def is_padding(self) -> bool:
        """Whether the batch last handed out is a repeat that only keeps this rank in step."""
        return self._info.is_padding

    @property
    def sample_mask(self) -> torch.Tensor:
        """For each row of the batch last handed out, whether it is real and no repeat. It lies on the CPU."""
        return torch.arange(self._info.rows, device="cpu") < self._info.samples

    @property
    def loss_weight(self) -> Any:
        """What to multiply the last batch's mean loss by, so that DDP gives the gradient of the whole round or window.

        It is a float, or a tensor where `count` gives one on an accelerator.
        """
        return self._sharder.loss_weight()

    @property
    def _info(self) -> BatchInfo:
        return self._sharder.batch_in_use() or _BEFORE_ANY_BATCH

    if not TYPE_CHECKING:  # or every misspelt name would pass a type check

        def __getattr__(self, name: str) -> Any:
            if hasattr(type(self), name):  # a property has raised, and does so again with its own message
                return object.__getattribute__(self, name)
            hint = ""
            if not name.startswith("_") and hasattr(self.loader, name):
                hint = f" Its rebuilt loader has: use .loader.{name}."
            raise AttributeError(f"A DistributedLoader has no attribute {name!r}.{hint}")

    def __len__(self) -> int:
        return self._sharder.length()

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        sharder = self._sharder
        return (
            f"DistributedLoader({type(self.loader).__name__}, {sharder.options.mode!r}, "
            f"batch_size={self.batch_size}, next_epoch={sharder.cursor.next_epoch})"
        )

    def set_epoch(self, epoch: int) -> None:
        """Name the next pass's `epoch`, which reaches every sampler and dataset that has `set_epoch`."""
        if hasattr(epoch, "item"):  # a tensor, as from a checkpoint
            epoch = epoch.item()
        self._sharder.set_epoch(whole_number(epoch, "The epoch"))

    def __iter__(self) -> Iterator[Any]:
        if self._sharder.driver is None:
            for check in CALLER_CHECKS:
                check(sys._getframe(1).f_globals.get("__name__", ""))
        return self._new_pass()

    def windows(self, steps: int) -> Iterator[Window]:
        """One pass in windows of batches, for accumulating their gradients. `.loss_weight` is then for the window.

        >>> loader = distribute(DataLoader(range(6), batch_size=2), "train")
        >>> [[loader.loss_weight for batch in window] for window in loader.windows(2)]
        [[0.5, 0.5], [1.0]]

        Args:
            steps: The batches in a window. The last may have fewer.
        """
        return Windows(self._new_pass(in_windows=True), whole_number(steps, "steps", least=1))

    def cycle(self) -> Iterator[Any]:
        """An endless iterator over epoch after epoch, which `state_dict` and `load_state_dict` follow."""
        return _Cycle(self._sharder, self._new_pass)

    def state_dict(self) -> dict[str, Any]:
        """Where the loader stands, in plain values. It counts batches handed out, and changes nothing."""
        return self._sharder.state_at(self._sharder.mark()).to_dict()

    def load_state_dict(self, state: Mapping[str, Any], *, verify: bool = True) -> None:
        """Make the next pass go on from `state`.

        Args:
            state: What `state_dict` gave, on rank 0 of any number of ranks. Every rank must load the same.
            verify: False goes on even if the data or their order are not those that the state was saved with.
        """
        self._sharder.load_state(state, verify=verify)


def sharder_of(loader: DistributedLoader) -> Sharder:
    return loader._sharder


class _Cycle(Iterator[Any]):
    def __init__(self, sharder: Sharder, new_pass: Callable[[], EpochIterator]) -> None:
        self._sharder = sharder
        self._new_pass = new_pass
        self._batches = new_pass()

    def __next__(self) -> Any:
        while True:
            if self._batches.was_interrupted:
                self._start_again()
            is_whole_epoch = self._batches.info is None and self._sharder.cursor.restored is None
            try:
                return next(self._batches)
            except StopIteration:
                self._start_again()
            if is_whole_epoch:
                raise ReloaderValueError("Cannot cycle: this rank has no batch in the epoch. Check drop_last and pad.")

    def _start_again(self) -> None:
        self._batches.close()
        self._batches = self._new_pass()

    def close(self) -> None:
        self._batches.close()
