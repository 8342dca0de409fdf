"""`Shards`."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from reloader._errors import ReloaderRuntimeError, ReloaderTypeError, ReloaderValueError
from reloader._loaders import has_method, outside_any_worker
from reloader._sharding.options import whole_number
from reloader._sharding.shards import huggingface

_END = object()
_SHOWN_LETTERS = 300


class Shardable(Protocol):
    """An object that makes its own shards, as a Hugging Face stream does."""

    @property
    def num_shards(self) -> int: ...

    def shard(self, num_shards: int, index: int) -> Any: ...


class Shards(IterableDataset[Any]):
    """A stream of which `distribute` has each shard read once, and which resumes without reading the epoch again.

    >>> def read(text):
    ...     return text.split()
    >>> loader = DataLoader(Shards(["a b c", "d", "e f"], read), batch_size=2)
    >>> list(distribute(loader, "train"))
    [['a', 'b'], ['c', 'd'], ['e', 'f']]

    Args:
        source: A sequence of shards, such as paths, or an object with `num_shards` and `shard(num_shards, index)`,
            such as a Hugging Face stream. It must be the same on every rank.
        read: Yields one whole shard's samples, which it may shuffle, filter and pack. By default the shard is iterated.
        shuffle: Whether each epoch takes the shards in another order.
    """

    def __init__(
        self,
        source: Sequence[Any] | Shardable,
        read: Callable[[Any], Iterable[Any]] | None = None,
        *,
        shuffle: bool = False,
    ) -> None:
        self.source: Any = source
        self.read = read
        self.shuffle = shuffle
        self._epoch: int | None = None
        _check_arguments(source, read)

    def set_epoch(self, epoch: int) -> None:
        """For a plain loader: the `epoch` that shards with a `set_epoch` get. `distribute` gives them its own."""
        self._epoch = epoch

    def __iter__(self) -> Iterator[Any]:
        numbers: Sequence[int] = range(count_shards(self))
        worker = get_worker_info()
        if worker is not None:  # each shuffles only its own, so that they need no common seed
            numbers = numbers[worker.id :: worker.num_workers]
        if self.shuffle:
            numbers = [numbers[place] for place in torch.randperm(len(numbers), device="cpu").tolist()]
        for number in numbers:
            samples = read_shard(self, number, self._epoch)
            if worker is not None:
                samples = _as_the_only_worker(samples)
            yield from samples


def _as_the_only_worker(samples: Iterator[Any]) -> Iterator[Any]:
    while True:
        with outside_any_worker():
            sample = next(samples, _END)
        if sample is _END:
            return
        yield sample


def makes_its_shards(source: object) -> bool:
    return has_method(source, "shard") and hasattr(source, "num_shards")


def _check_arguments(source: Any, read: object) -> None:
    if read is not None and not callable(read):
        raise ReloaderTypeError(f"read must be a function of one shard, but is a {type(read).__name__}.")
    if makes_its_shards(source):
        huggingface.require_shardable(source)
        return
    is_sequence = has_method(source, "__len__") and has_method(source, "__getitem__")
    if not is_sequence or isinstance(source, (str, bytes, Mapping)):
        raise ReloaderTypeError(
            f"Shards needs a list of shards, or an object with num_shards and shard(), but got a "
            f"{type(source).__name__}. For files, pass sorted(glob.glob(pattern))."
        )
    if not len(source):
        raise ReloaderValueError("Shards got no shards. If they come from a glob, check its pattern and the directory.")
    if read is None and isinstance(source[0], Mapping):
        raise ReloaderTypeError(
            f"This {type(source).__name__} holds samples, not shards. Give it to the DataLoader as it is."
        )
    if read is None and isinstance(source[0], (str, os.PathLike)):
        raise ReloaderTypeError(
            f"Shards cannot know how to read {os.fspath(source[0])!r}. Use Shards(paths, read), with a function that "
            "yields one file's samples."
        )


def count_shards(shards: Shards) -> int:
    if makes_its_shards(shards.source):
        return whole_number(shards.source.num_shards, "num_shards")
    return len(shards.source)


def _one_shard(source: Any, number: int) -> Any:
    if makes_its_shards(source):
        return huggingface.one_shard(source, number)
    return source[number]


def read_shard(shards: Shards, number: int, epoch: int | None) -> Iterator[Any]:
    """One shard's samples. An error names the shard."""
    shard = None
    try:
        shard = _one_shard(shards.source, number)
        if epoch is not None and has_method(shard, "set_epoch"):
            shard.set_epoch(epoch)
        if shards.read is None:
            yield from huggingface.samples_of(shard)
        else:
            yield from shards.read(shard)
    except Exception as error:
        raise ReloaderRuntimeError(
            f"Cannot read {describe_shard(shards, number, shard)}: {type(error).__name__}: {error}"
        ) from error


def describe_shard(shards: Shards, number: int, shard: object = None) -> str:
    if shard is None and not makes_its_shards(shards.source):
        shard = shards.source[number]
    names = huggingface.shard_names(shard) or [shard]
    name = ", ".join(filter(None, map(name_of, names)))
    if not name:
        return f"shard {number}"
    return f"shard {number} ({name[:_SHOWN_LETTERS]})"


def name_of(shard: object, depth: int = 2) -> str:
    """The first paths and numbers that a shard consists of. It is quick even where the shard holds its samples."""
    if isinstance(shard, (str, os.PathLike)):
        text = str(shard)
        if "://" in text:  # a link may be signed anew
            return text.partition("?")[0]
        return text
    if isinstance(shard, (int, range, np.integer)):
        return str(shard)
    if type(shard) is dict:
        shard = list(shard.values())
    if depth and isinstance(shard, (list, tuple)):
        names = [name_of(part, depth - 1) for part in shard[:4]]
        return " ".join(filter(None, names))
    return ""
