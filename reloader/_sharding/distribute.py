"""`distribute`: choosing how to shard a loader."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import torch
from torch.utils.data import default_collate

from reloader._errors import ReloaderError, ReloaderTypeError
from reloader._loaders import Change, Kind, LoaderParts, NoEffect, attributes, describe, first_items, layers, rebuild
from reloader._modes import Mode, parse_mode
from reloader._random import RandomState, seed_globals
from reloader._ranks import Channel, Group, process_group
from reloader._sharding.cursor import Cursor
from reloader._sharding.indexed import IndexedSource
from reloader._sharding.loader import DistributedLoader, sharder_of
from reloader._sharding.options import GroupHandle, Options
from reloader._sharding.registry import Registry
from reloader._sharding.sharder import Sharder
from reloader._sharding.shards.source import ShardSource, reads_shards
from reloader._sharding.source import Source
from reloader._sharding.streams.source import StreamSource


def distribute(
    loader: Iterable[Any],
    mode: Mode,
    *,
    seed: int | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    group: "Group | None" = None,
    presharded: bool | None = None,
    pad: bool | Literal["samples"] | None = None,
    count: Callable[[Any], Any] | None = None,
    verify: bool = True,
) -> DistributedLoader:
    """Deal the batches that `loader` yields in one process out to the ranks, with no sample repeated or lost.

    >>> loader = DataLoader(range(7), batch_size=2)
    >>> [[batch.tolist() for batch in distribute(loader, "test", rank=rank, world_size=2)] for rank in (0, 1)]
    [[[0, 1], [4, 5]], [[2, 3], [6]]]

    Args:
        loader: A `DataLoader`, a wrapper around one, or any other iterable of batches.
        mode: "train", "validate", "test" or "predict".
        seed: Decides the order and the random numbers. By default it is drawn from rank 0's global generator, or the
            loader's own. With `rank` or `group` the default is 0.
        rank: This process's share. With it, nothing is communicated.
        world_size: The number of shares. Like `rank`, it is by default read from the process group at each pass.
        group: The data-parallel process group or one-dimensional `DeviceMesh`, by default the whole job.
        presharded: Whether the loader splits itself by rank. On several ranks, a stream other than `Shards` needs it.
        pad: Whether to repeat batches where steps cannot be equal otherwise. By default only "train" does. "samples"
            also makes each round's batches equal in size, by repeats that `.sample_mask` marks.
        count: Says how many things a batch's loss is a mean over, such as tokens, for `.loss_weight`. By default these
            are its indices.
        verify: False goes on even if the ranks' data, orders or positions differ.
    """
    given = {"seed": seed, "rank": rank, "world_size": world_size, "presharded": presharded, "pad": pad, "count": count}
    given = {name: value for name, value in given.items() if value is not None}
    try:
        return DistributedLoader(make_sharder(loader, parse_mode(mode), group, verify=verify, given=given))
    except Exception as error:
        if rank is None and world_size != 1:
            _tell_the_others(group, error)
        raise


def _tell_the_others(group: "Group | None", error: Exception) -> None:
    try:
        channel = Channel.of(group)
        if channel.connected:
            Registry.of(channel).report_refusal(error)
    except ReloaderError:
        return


def make_sharder(
    loader: object, mode: str, group: "Group | None", verify: bool, given: dict[str, Any], draws_anew: bool = False
) -> Sharder:
    """`given` are further `Options`. A `DistributedLoader` hands its own on, with its position unless `draws_anew`."""
    if group is not None:
        given = given | {"group": GroupHandle(process_group(group))}
    earlier = None
    if isinstance(loader, DistributedLoader):
        earlier = sharder_of(loader)
        loader = earlier.source.pristine
        options = dataclasses.replace(earlier.options, mode=mode, verify=verify and earlier.options.verify, **given)
    else:
        options = Options(mode, verify=verify, **given)
    source = _source(loader, options)
    if source.split is not None:
        options = options.with_sampler(source.split)

    if earlier is None or "seed" in given:
        sharder = Sharder(source, options, _own_seed(source, options), Cursor())
    elif draws_anew:
        seed = earlier.seed
        if options.draws_its_seed:
            seed = _own_seed(source, options)
        sharder = Sharder(source, options, seed, Cursor(earlier.cursor.next_epoch))
    else:
        sharder = Sharder(source, options, earlier.seed, Cursor(earlier.cursor.next_epoch, earlier.cursor.restored))
        sharder.agreement.seed_is_final |= earlier.agreement.seed_is_final
        sharder.agreement.rank_seeds = earlier.agreement.rank_seeds
    placement = sharder.placement()
    if placement.world > 1:
        sharder.introduce(sharder.placement(reading=True))
    return sharder


def _require_batches(loader: object) -> None:
    if isinstance(loader, (str, bytes, Mapping, type)) or not isinstance(loader, Iterable):
        raise ReloaderTypeError(
            f"Expected a DataLoader or another iterable of batches, got a {type(loader).__name__}. Put a dataset in a "
            "DataLoader first, and pass each of several loaders by itself."
        )
    if any(map(is_loader, first_items(loader))):
        raise ReloaderTypeError(f"This {type(loader).__name__} holds loaders. Call distribute on each of them.")


def _source(loader: object, options: Options) -> Source:
    _require_batches(loader)
    parts = describe(loader)
    if parts is not None and parts.batched and options.watch_collate is not None:
        loader, parts = _with_watched_collate(parts, options.watch_collate)
    _refuse_repeating_shard(loader, parts, options)
    has_own_code = parts is not None and parts.kind is Kind.CUSTOM
    is_left_to_the_user = options.presharded or (options.presharded is False and has_own_code)
    if reads_shards(loader, parts) and not is_left_to_the_user:
        return ShardSource(loader, parts, options.mode)
    has_true_length = True
    if parts is not None and not parts.is_stream:
        try:
            with RandomState():
                seed_globals(0)  # a sampler that draws when it is measured must do so alike on all ranks
                return IndexedSource(parts, options.mode, options.presharded)
        except ReloaderTypeError as error:
            if options.presharded is None:  # with it, the user allows the loader to be read as a stream
                raise _with_the_way_out(error) from error
            # Such a loader mostly states its sampler's length, whatever it yields.
            has_true_length = not isinstance(error, NoEffect)
    return StreamSource(loader, parts, options.mode, bool(options.presharded), has_true_length)


def _with_the_way_out(error: ReloaderTypeError) -> ReloaderTypeError:
    if isinstance(error, NoEffect):
        return ReloaderTypeError(str(error))
    return ReloaderTypeError(f"{error} Or pass presharded=False to read it as a stream.")


def _with_watched_collate(parts: LoaderParts, watch: Callable[[Any, bool], Any]) -> tuple[Any, LoaderParts | None]:
    collate = parts.loader.collate_fn
    if collate is not default_collate:
        with contextlib.suppress(ReloaderTypeError):  # it cannot be copied
            change = Change(settings={"collate_fn": watch(collate, parts.kind is Kind.STOCK)})
            watched = rebuild(parts, change).outermost
            return watched, describe(watched)
    return parts.outermost, parts


def _refuse_repeating_shard(loader: object, parts: LoaderParts | None, options: Options) -> None:
    """Accelerate fills a stream's last round up with repeats, which nothing tells from its samples."""
    names = {type(each).__name__ for each in (loader, parts and parts.dataset)}
    if options.mode == "predict" and names & {"DataLoaderDispatcher", "IterableDatasetShard"}:
        raise ReloaderTypeError(
            "Accelerate has prepared this stream, and repeats some of its samples. Pass the loader as it was before."
        )


def is_loader(obj: object) -> bool:
    return isinstance(obj, DistributedLoader) or bool(layers(obj))


def _own_seed(source: Source, options: Options) -> int:
    if options.seed is not None:
        return options.seed
    if not options.draws_its_seed:
        return 0
    generator = _loaders_generator(source.pristine) or torch.default_generator
    return int(torch.empty((), dtype=torch.int64, device=generator.device).random_(generator=generator))


def _loaders_generator(pristine: object) -> torch.Generator | None:
    found = layers(pristine)
    if not found:
        return None
    loader = found[-1]
    for holder in (loader, getattr(loader.batch_sampler, "sampler", None), loader.sampler):
        generator = attributes(holder).get("generator")
        if isinstance(generator, torch.Generator):
            return generator
    return None
