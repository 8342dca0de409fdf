"""Finding what drops a loader's last batch, so that predict mode can turn it off."""

import inspect
from typing import Any

from torch.utils.data import BatchSampler, DistributedSampler

from reloader._loaders.keys import is_batch
from reloader._loaders.objects import attributes, first_items, held, is_a
from reloader._loaders.parts import LoaderParts

# With the last, Accelerate repeats samples instead.
_DROP_FLAGS = ("drop_last", "_drop_last", "even_batches")


def droppers(parts: LoaderParts) -> list[Any]:
    """The objects that would drop a last batch."""
    candidates = [parts.loader, *(parts.batch_samplers or [parts.source])]
    if parts.batch_samplers and type(parts.batch_samplers[-1]) is not BatchSampler:
        candidates += held(parts.batch_samplers[-1])  # it may draw from several batch samplers
    return [obj for obj in candidates if drop_flags(obj) and not is_a(obj, DistributedSampler)]


def drop_flags(obj: object) -> list[str]:
    own = attributes(obj)
    return [name for name in _DROP_FLAGS if own.get(name) is True]


def turn_drop_last_off(call: inspect.BoundArguments) -> None:
    for name, value in call.arguments.items():
        if name == "drop_last":
            call.arguments[name] = False
        elif call.signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD and "drop_last" in value:
            value["drop_last"] = False


def holds_batches(obj: object) -> bool:
    """Whether `obj` has made its batches in advance, so that turning a flag off comes too late."""
    lists = [value for value in attributes(obj).values() if isinstance(value, (list, tuple))]
    return any(is_batch(first) for value in lists for first in first_items(value, 1))
