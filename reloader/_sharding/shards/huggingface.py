"""What `Shards` must know about Hugging Face's streams, which show it only in their private parts."""

import sys
from collections.abc import Iterable, Iterator
from typing import Any

from reloader._errors import ReloaderValueError

# Steps that give the same samples, taken shard by shard, as over the whole stream.
_SHARDABLE = {
    "ArrowExamplesIterable",
    "BufferShuffledExamplesIterable",
    "ExamplesIterable",
    "FilteredExamplesIterable",
    "FormattedExamplesIterable",
    "InterleavedShardsExamplesIterable",
    "MappedExamplesIterable",
    "RebatchedArrowExamplesIterable",
    "RepeatExamplesIterable",
    "SelectColumnsIterable",
    "VerticallyConcatenatedMultiSourcesExamplesIterable",
}
_ROWS_AT_ONCE = 64
_USERS_WORDS = {
    "TakeExamplesIterable": "take",
    "SkipExamplesIterable": "skip",
    "CyclingMultiSourcesExamplesIterable": "interleave_datasets",
    "RandomlyCyclingMultiSourcesExamplesIterable": "interleave_datasets",
    "HorizontallyConcatenatedMultiSourcesExamplesIterable": "a join of columns",
}


def _is_stream(obj: object) -> bool:
    return isinstance(obj, getattr(sys.modules.get("datasets"), "IterableDataset", ()))


def _steps(step: Any) -> Iterator[Any]:
    """`step` and all that it reads from, in order."""
    yield step
    own = vars(step)
    for inner in own.get("ex_iterables") or [own.get("ex_iterable")]:
        if inner is not None:
            yield from _steps(inner)


def require_shardable(source: Any) -> None:
    """Refuse a stream whose shards together have other samples than it has."""
    if not _is_stream(source):
        return
    if source._distributed is not None:
        raise ReloaderValueError(
            "This stream is split by node already, so Shards would lose the other nodes' samples. Leave out "
            "split_dataset_by_node."
        )
    if source.num_shards <= 1:
        return
    for step in _steps(source._ex_iterable):
        change = _change_by_sharding(step)
        if change is not None:
            raise ReloaderValueError(
                f"This stream uses {change}, which gives other samples when its shards are read one by one. Choose "
                "files with data_files, join streams with concatenate_datasets, or do this inside read. Or keep the "
                "stream whole, as Shards([stream]), which one rank reads for all."
            )


def _change_by_sharding(step: Any) -> str | None:
    name = type(step).__name__
    if name not in _SHARDABLE:
        return _USERS_WORDS.get(name, name)
    if getattr(step, "with_indices", False):
        return "with_indices"
    if getattr(step, "drop_last_batch", False):
        return "drop_last_batch"
    if getattr(step, "num_times", 1) is None:
        return "an endless repeat"
    return None


def one_shard(source: Any, number: int) -> Any:
    """What `source.shard` gives.

    A stream's own method takes time for each of its other shards. And after `shuffle`, its shard would interleave its
    one file in a thread, and wait five seconds for that if the file is Parquet.
    """
    count = source.num_shards
    if not _is_stream(source) or count == 1:
        return source.shard(count, number)
    # The epoch is in shared memory, which is for the source's own workers.
    return _copy_with(
        source, _ex_iterable=_one_shard_of(source._ex_iterable, number), _epoch=0, _starting_state_dict=None
    )


def _one_shard_of(step: Any, number: int) -> Any:
    own = vars(step)
    if "kwargs" in own:
        if step.num_shards <= 1:
            return _copy_with(step)
        sliced = {name: value[number : number + 1] for name, value in step.kwargs.items() if isinstance(value, list)}
        return _copy_with(step, kwargs=step.kwargs | sliced)
    for part in own.get("ex_iterables", ()):
        if number < part.num_shards:
            return _copy_with(step, ex_iterables=[_one_shard_of(part, number)])
        number -= part.num_shards
    inner = _one_shard_of(step.ex_iterable, number)
    if type(step).__name__ == "InterleavedShardsExamplesIterable":
        return inner
    return _copy_with(step, ex_iterable=inner)


def _copy_with(obj: object, **changes: Any) -> Any:
    new = object.__new__(type(obj))
    vars(new).update(vars(obj), **changes)
    return new


def samples_of(shard: Any) -> Iterable[Any]:
    """`shard` itself, or a stream's rows. It would take them out of their table one by one, which is slow."""
    if not _is_stream(shard) or shard._formatting is not None or not shard._ex_iterable.iter_arrow:
        return shard
    tables = shard._prepare_ex_iterable_for_iteration(batch_size=_ROWS_AT_ONCE)
    return (row for _, row in tables)


def shard_names(stream: Any) -> list[Any]:
    """The files, or whatever else stands for each shard. Empty for any other object."""
    if not _is_stream(stream):
        return []
    names = []
    for step in _steps(stream._ex_iterable):
        lists = [value for value in vars(step).get("kwargs", {}).values() if isinstance(value, list)]
        names += [[_files(item) for item in items] for items in zip(*lists)]
    return names


def _files(item: Any) -> Any:
    """What a lazy list of files was made of."""
    if hasattr(item, "generator"):
        return vars(item).get("args", item)
    return item
