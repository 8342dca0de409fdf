"""Letting torchmetrics sync lists whose lengths differ by rank."""

import functools
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from reloader._adapting import wrapped
from reloader._outputs import tree
from reloader._ranks import Channel

if TYPE_CHECKING:
    from torchmetrics import Metric


def allow_uneven_metric_lists() -> None:
    """torchmetrics gathers a list that it does not join item by item, and hangs if the ranks' lengths differ.

    This stays for the life of the process, since metrics are also computed after the Trainer has returned.
    """
    metric: Any = getattr(sys.modules.get("torchmetrics"), "Metric", None)
    if metric is not None and not isinstance(vars(metric)["sync"], functools.partialmethod):
        metric.sync = functools.partialmethod(_sync_uneven_lists, metric.sync)


def _sync_uneven_lists(metric: "Metric", original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    unreduced = {name: getattr(metric, name) for name, reduce in metric._reductions.items() if reduce is None}
    lists = {name: items for name, items in unreduced.items() if isinstance(items, list)}
    if not lists:
        return original(metric, *args, **kwargs)
    with wrapped(metric, "_sync_dist", functools.partial(_sync_padded, metric, lists)):
        original(metric, *args, **kwargs)


def _sync_padded(
    metric: "Metric",
    lists: dict[str, list[Any]],
    original: Callable[..., None],
    *args: Any,
    process_group: Any = None,
    **kwargs: Any,
) -> None:
    """Fill the shorter ranks' lists up with repeats, and take those out again after the sync."""
    channel = Channel.of(process_group or metric.process_group)
    examples: list[dict[str, list[Any]]] = []
    with channel.call("a metric's compute"):
        lengths = channel.exchange({name: len(items) for name, items in lists.items()})
        uneven = [name for name in lists if len({each[name] for each in lengths}) > 1]
        if uneven:
            examples = channel.exchange({name: lists[name][:1] for name in uneven})
    for name in uneven:
        example = lists[name][:1]
        if not example:
            example = tree.to_device(next(each[name] for each in examples if each[name]), metric.device)
        missing = max(each[name] for each in lengths) - len(lists[name])
        setattr(metric, name, lists[name] + example * missing)
    original(*args, process_group=process_group, **kwargs)
    for name in uneven:
        setattr(metric, name, _without_repeats(getattr(metric, name), [each[name] for each in lengths]))


def _without_repeats(items: list[Any], lengths: list[int]) -> list[Any]:
    """`items` has the first of each rank, then the second of each, and so on."""
    kept = []
    for place, item in enumerate(items):
        number, rank = divmod(place, len(lengths))
        if number < lengths[rank]:
            kept.append(item)
    return kept
