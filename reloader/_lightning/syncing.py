"""Lightning's own collectives, which take it that all ranks have the same steps and sizes."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from reloader._errors import ReloaderValueError
from reloader._lightning import internals
from reloader._ranks import Channel, shared

_CALL = "a Trainer's logging or self.all_gather"


def _require_same_sync(channel: Channel, own: tuple[str, object]) -> list[Any]:
    with channel.call(_CALL):
        found = channel.exchange(own)
    kinds = {kind for kind, _ in found}
    if "all_gather" in kinds and any(each != own for each in found):
        raise shared(
            ReloaderValueError(
                "self.all_gather would hang or mix values up, since the ranks' batches differ in number or size. Use "
                "reloader.gather at the epoch's end, or distribute(loader, mode, pad='samples') and drop the repeats "
                "by its sample_mask."
            )
        )
    return [content for _, content in found]


def checked_all_gather(
    channel: Channel, original: Callable[..., Any], tensor: torch.Tensor, *args: Any, **kwargs: Any
) -> Any:
    group = next(iter(args), kwargs.get("group"))
    if group in (None, dist.group.WORLD):
        _require_same_sync(channel, ("all_gather", tuple(tensor.shape)))
    return original(tensor, *args, **kwargs)


def match_logged_names(channel: Channel, results: Any, on_step: bool) -> None:
    """Lightning reduces logged values one after the other, whatever their names. All ranks must call this."""
    own = internals.names_to_sync(results, on_step)
    found = _require_same_sync(channel, ("log", own))
    if all(names == own for names in found):
        return
    if on_step or any(set(names) != set(own) for names in found):
        rank = next(rank for rank, names in enumerate(found) if names != found[0])
        raise shared(
            ReloaderValueError(
                f"With sync_dist=True, rank 0 has logged {found[0]} and rank {rank} has logged {found[rank]}, so "
                "values would be mixed up or the job would hang. Log the same names on every rank, or use "
                "reloader.all_reduce."
            )
        )
    for name in found[0]:
        results[name] = results.pop(name)


def checked_metrics(channel: Channel, results: Any, original: Callable[..., Any], on_step: bool) -> Any:
    if not on_step and internals.names_to_sync(results, on_step):
        match_logged_names(channel, results, on_step)
    return original(on_step)
