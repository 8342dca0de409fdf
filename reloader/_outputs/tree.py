"""Nested containers: taking them apart by path, and putting them together again."""

import collections
import copy
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from reloader._caching import cached
from reloader._devices import is_pinned
from reloader._errors import ReloaderValueError
from reloader._loaders import attributes, copy_if_possible, first_items, walk

Path = tuple[Any, ...]
# What stands at a path: a kind, and a class name or dtype.
Node = tuple[str, Any]
# Every path of a structure, parents first. Two layouts are equal whatever the order of their keys.
Layout = dict[Path, Node]

CONTAINERS = frozenset({"dict", "mapping", "tuple", "namedtuple", "dataclass", "sequence"})
_MAX_DEPTH = 64


class ClassName(str):
    """A class that compares and travels by name, since a class defined in a function does not pickle."""

    cls: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _find_class, (str(self),)


def _find_class(name: str) -> ClassName:
    module, _, qualified = name.partition(":")
    found = ClassName(name)
    found.cls = functools.reduce(
        lambda at, part: getattr(at, part, None), qualified.split("."), sys.modules.get(module)
    )
    return found


@cached
def container_node(cls: type) -> Node | None:
    """How instances of `cls` hold their parts, or None if they are leaves."""
    name = ClassName(f"{cls.__module__.replace('__mp_main__', '__main__')}:{cls.__qualname__}")
    name.cls = cls
    if issubclass(cls, Mapping):
        rebuildable = cls is collections.OrderedDict or dataclasses.is_dataclass(cls)
        return ("mapping", name) if rebuildable else ("dict", "")
    if issubclass(cls, tuple):
        return ("namedtuple", name) if hasattr(cls, "_fields") else ("tuple", "")
    if dataclasses.is_dataclass(cls):
        return "dataclass", name
    return ("sequence", "") if issubclass(cls, list) else None


def children(value: Any, kind: str) -> Iterable[tuple[Any, Any]]:
    if kind in ("dict", "mapping"):
        return value.items()
    if kind == "dataclass":
        fields = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
        return (fields | {name: part for name, part in attributes(value).items() if not name.startswith("_")}).items()
    if kind == "namedtuple":
        return zip(value._fields, value)
    return enumerate(value)


def build(node: Node, parts: dict[Any, Any]) -> Any:
    """The container of kind `node` that holds `parts`. A class that this process lacks becomes a plain one."""
    kind, name = node
    cls: Any = getattr(name, "cls", None)
    if kind == "tuple":
        return tuple(parts.values())
    if kind == "sequence":
        return list(parts.values())
    if kind == "namedtuple":
        return tuple.__new__(cls or _named_tuple(name, tuple(parts)), parts.values())
    if cls is None:
        return parts
    if kind == "mapping":
        return cls(parts) if cls is collections.OrderedDict else cls(**parts)
    built = object.__new__(cls)  # `__post_init__` has run on these values already
    for key, value in parts.items():
        object.__setattr__(built, key, value)
    return built


@cached
def _named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    return collections.namedtuple(name.replace(":", ".").rpartition(".")[2], fields, rename=True)


def flatten(
    data: Any, describe: Callable[[Any], Node], lists_are_leaves: bool, texts_are_leaves: bool = False
) -> tuple[Layout, dict[Path, Any]]:
    """The layout of `data`, with `describe(leaf)` at each leaf, and the leaves by path. Texts are tuples of strings."""
    layout: Layout = {}
    leaves: dict[Path, Any] = {}
    _flatten(data, (), layout, leaves, describe, "sequence" if lists_are_leaves else None, texts_are_leaves)
    return layout, leaves


def _flatten(
    value: Any,
    path: Path,
    layout: Layout,
    leaves: dict[Path, Any],
    describe: Callable[[Any], Node],
    leaf_kind: str | None,
    texts: bool,
) -> None:
    cls: Any = type(value)
    node = None if cls is torch.Tensor else container_node(cls)
    if node is None or node[0] == leaf_kind or (texts and cls is tuple and set(map(type, value)) == {str}):
        layout[path] = describe(value)
        leaves[path] = value
        return
    if len(path) > _MAX_DEPTH:
        raise ReloaderValueError(f"This data contains itself, or is over {_MAX_DEPTH} levels deep.")
    layout[path] = node
    for key, child in children(value, node[0]):
        _flatten(child, (*path, key), layout, leaves, describe, leaf_kind, texts)


def unflatten(layout: Layout, leaves: dict[Path, Any]) -> Any:
    """The inverse of `flatten`. A leaf that `leaves` lacks is None."""
    parts: dict[Path, list[tuple[Any, Any]]] = collections.defaultdict(list)
    value = None
    for path, node in reversed(layout.items()):
        value = build(node, dict(reversed(parts[path]))) if node[0] in CONTAINERS else leaves.get(path)
        if path:
            parts[path[:-1]].append((path[-1], value))
    return value


def leaves(value: Any) -> Iterable[Any]:
    return flatten(value, lambda _: ("leaf", ""), lists_are_leaves=False)[1].values()


def device_of(value: Any) -> torch.device | None:
    """The device of the tensors in `value`, preferring any other to the CPU."""
    devices = [leaf.device for leaf in leaves(value) if isinstance(leaf, torch.Tensor)]
    return max(devices, key=lambda device: device.type != "cpu", default=None)


def moved(tensor: torch.Tensor, device: torch.device, non_blocking: bool = False) -> torch.Tensor:
    """`tensor` on `device`, in float32 where that has no float64, as Apple's GPUs do not."""
    try:
        return tensor.to(device, non_blocking=non_blocking)
    except TypeError:
        return tensor.float().to(device)


def to_device(value: Any, device: torch.device | str, non_blocking: bool = False) -> Any:
    """`value` with everything in it that has a `to` method, such as a tensor or a batch of graphs, on `device`."""
    cls: Any = type(value)
    if cls is torch.Tensor:
        return moved(value, torch.device(device), non_blocking)
    if hasattr(cls, "to"):
        result = value.to(device)
        return value if result is None else result  # it has moved in place
    return map_parts(value, lambda part: to_device(part, device, non_blocking))


def map_parts(value: Any, function: Callable[[Any], Any]) -> Any:
    """A container like `value`, with `function` applied to each thing directly in it. Anything else stays."""
    cls: Any = type(value)
    node = container_node(cls)
    if node is None:
        return value
    parts = {key: function(child) for key, child in children(value, node[0])}
    if not isinstance(value, (dict, collections.UserDict)) and node[0] != "dataclass":
        return build(node, parts)
    result = copy.copy(value)  # keeps the class, and whatever else the object holds
    for key, part in parts.items():
        if node[0] == "dataclass":
            object.__setattr__(result, key, part)
        else:
            result[key] = part
    return result


def tensors(value: object) -> list[torch.Tensor]:
    """The tensors in containers and in other objects' attributes, such as a batch of graphs."""
    if type(value) is torch.Tensor:
        return [value]
    return [obj for obj in walk([value], _inside) if isinstance(obj, torch.Tensor)]


def _inside(value: Any) -> list[object]:
    if isinstance(value, (torch.Tensor, torch.nn.Module)):
        return []
    return [*first_items(value, sys.maxsize), *attributes(value).values()]


def replace_tensors(value: Any, replacements: Iterable[torch.Tensor]) -> Any:
    """Return a deep copy of `value` that holds `replacements` in place of its `tensors`, in their order."""
    return copy.deepcopy(value, {id(old): new for old, new in zip(tensors(value), replacements)})


def copy_batch(batch: Any) -> Any:
    """A deep copy of `batch` in which pinned tensors are pinned too, or `batch` itself if it cannot be copied."""
    pinned_copies = {id(tensor): tensor.clone().pin_memory() for tensor in tensors(batch) if is_pinned(tensor)}
    return copy_if_possible(batch, pinned_copies)


def map_leaves(value: Any, function: Callable[[Any], Any]) -> Any:
    """`value` with `function` applied to every leaf."""
    layout, leaves = flatten(value, lambda _: ("leaf", ""), lists_are_leaves=False)
    return unflatten(layout, {path: function(leaf) for path, leaf in leaves.items()})


def show(path: Path, root: str = "output") -> str:
    return root + "".join(f"[{key!r}]" for key in path)


def show_node(node: Node | None) -> str:
    if node is None:
        return "missing"
    kind, detail = node
    return f"{'list' if kind == 'sequence' else kind} {detail}".strip()
