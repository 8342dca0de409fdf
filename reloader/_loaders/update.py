"""`update_dataloader`."""

import dataclasses
import functools
import threading
from collections.abc import Iterable
from typing import Any

from reloader._errors import ReloaderTypeError
from reloader._loaders.objects import length
from reloader._loaders.parts import LoaderParts, describe
from reloader._loaders.rebuild import Change, Rebuilt, rebuild
from reloader._loaders.tracking import check_long_passes
from reloader._loaders.trial import Verdict, try_longer, try_out
from reloader._modes import Mode, parse_mode
from reloader._random import may_seed_globals

# Indices are tracked only for a loader that keeps to its sampler in a trial. It is tried over so many batches at
# once, and over more when a real pass has come that far, since that costs more than all else in a rebuild.
_FIRST_TRIAL = 64
_LONG_TRIAL = 10_000


def update_dataloader[Loader](
    dataloader: Loader, sampler: Iterable[Any] | None = None, mode: Mode | None = None
) -> Loader:
    """Return a loader of the same class that differs only in its sampler. The original is left unchanged.

    >>> loader = DataLoader(range(10), batch_size=2, drop_last=True)
    >>> loader = update_dataloader(loader, [9, 7, 5], mode="predict")
    >>> list(loader), loader.batch_sampler.seen_batch_indices
    ([tensor([9, 7]), tensor([5])], [[9, 7], [5]])

    Args:
        dataloader: A `DataLoader`, or a wrapper around one, which comes back as the same kind of wrapper.
        sampler: The new order. None keeps the old one. A sampler that cannot take effect is refused.
        mode: "predict" turns `drop_last` off and `in_order` on, and records each batch's indices. The other modes
            change nothing.
    """
    predicting = mode is not None and parse_mode(mode) == "predict"
    parts = describe(dataloader, thorough=sampler is not None)
    if parts is None:
        raise ReloaderTypeError(
            f"Cannot rebuild a {type(dataloader).__name__}: it is neither a DataLoader nor a wrapper around exactly "
            "one. Pass each DataLoader by itself; to shard any other iterable, use reloader.distribute(loader, mode)."
        )
    if sampler is parts.loader.sampler:
        sampler = None
    if sampler is not None and (isinstance(sampler, (str, type)) or not isinstance(sampler, Iterable)):
        raise ReloaderTypeError(
            f"The sampler must be an iterable of indices, but is {sampler!r}. The order of the arguments is "
            "update_dataloader(loader, sampler, mode)."
        )
    if parts.is_stream and sampler is not None:
        raise ReloaderTypeError(
            f"Cannot give {parts.name} a sampler: {type(parts.dataset).__name__} is an IterableDataset, which has no "
            "indices. To shard it, use reloader.distribute(loader, mode, presharded=...)."
        )
    change = Change(sampler=sampler)
    if predicting:
        change = Change(sampler=sampler, keep_all=True, track=not parts.is_stream, settings={"in_order": True})
    verdict = try_out(parts, change)
    rebuilt = rebuild(parts, verdict.change)
    if verdict.habits.takes_stand_ins:
        _try_at_length(parts, verdict, rebuilt)
    return rebuilt.outermost


def _try_at_length(parts: LoaderParts, verdict: Verdict, rebuilt: Rebuilt) -> None:
    """A loader may begin to drop or reorder batches only late in its pass."""
    tracked = getattr(rebuilt.loader, parts.source_attribute)
    batches = length(tracked)
    if batches is None or batches > _LONG_TRIAL:
        batches = _LONG_TRIAL
    if batches <= _FIRST_TRIAL or rebuilt.ran_a_constructor:
        try_longer(parts, verdict, batches)
        return
    try_longer(parts, verdict, _FIRST_TRIAL)
    # The user's two loaders may be in use by then.
    unused = rebuild(parts, verdict.change).outermost
    same_order = dataclasses.replace(verdict, change=dataclasses.replace(verdict.change, sampler=None))
    check_long_passes(tracked, _FIRST_TRIAL, functools.partial(_try_unused_copy, unused, same_order, batches))


def _try_unused_copy(loader: object, verdict: Verdict, batches: int) -> None:
    parts = describe(loader)
    assert parts is not None
    with may_seed_globals(threading.current_thread() is threading.main_thread()):
        try_longer(parts, verdict, batches)
