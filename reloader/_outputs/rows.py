"""The one way to join outputs: checking each batch's structure, and keeping its rows."""

import dataclasses
import itertools
import sys
from collections import defaultdict
from typing import Any

import numpy as np
import torch

from reloader._errors import ReloaderError, ReloaderTypeError, ReloaderValueError
from reloader._outputs import tree
from reloader._outputs.dense import KeptColumn, bytes_of, form_of
from reloader._outputs.tree import Layout, Node, Path, show
from reloader._ranks import wire

_PLAIN = frozenset({str, bytes, int, float, bool, type(None)})
_ARRAYS = (torch.Tensor, np.ndarray)
_RULE = "A tensor or array needs one row per sample, and a list one item per sample"


class UnfitOutput(ReloaderError):
    """An output has no row for each sample."""


class OutputTypeError(UnfitOutput, ReloaderTypeError):
    pass


class OutputShapeError(UnfitOutput, ReloaderValueError):
    pass


@dataclasses.dataclass
class Schema:
    """The structure and dtypes of some rows, and the lists among them that are known to hold samples."""

    layout: Layout | None = None
    settled: set[Path] = dataclasses.field(default_factory=set)

    def adopt(self, layout: Layout | None, here: str, earlier: str) -> None:
        """Take `layout` if it is the first, and raise if it differs."""
        if self.layout is None:
            self.layout = layout
        elif layout is not None and layout != self.layout:
            path = next(path for path in {**self.layout, **layout} if self.layout.get(path) != layout.get(path))
            raise ReloaderValueError(
                f"{show(path)} is {tree.show_node(layout.get(path))} {here}, but "
                f"{tree.show_node(self.layout.get(path))} {earlier}. Return the same structure and dtypes every time."
            )

    @classmethod
    def common(cls, schemas: list["Schema"], preferred: int = 0) -> "Schema":
        """The schema of all ranks' rows, with the key order and classes of rank `preferred`."""
        common = cls()
        for rank, schema in enumerate(schemas):
            common.adopt(schema.layout, f"on rank {rank}", "on an earlier rank")
            common.settled |= schema.settled
        common.layout = schemas[preferred].layout or common.layout
        return common

    def ambiguous_lists(self) -> list[Path]:
        return [path for path, (kind, _) in (self.layout or {}).items() if kind == "list" and path not in self.settled]

    def require_settled(self) -> None:
        for path in self.ambiguous_lists():
            raise _ambiguous(path, "list", "a tuple")


class Rows:
    """Outputs, batch after batch. Each column is a list of chunks: tensors, arrays or lists."""

    def __init__(self, copies: bool = False) -> None:
        """If it `copies`, it does so to the CPU: a model may reuse its buffers, or return a view of a larger tensor."""
        self.schema = Schema()
        self._copies = copies
        self._columns: defaultdict[Path, KeptColumn] = defaultdict(KeptColumn)
        self.count = self.nbytes = self._batches = 0
        # An output with no rows, which gives the result its structure if no other comes.
        self.empty: tuple[Layout, dict[Path, Any]] | None = None

    @property
    def columns(self) -> dict[Path, list[Any]]:
        return {path: column.chunks() for path, column in self._columns.items()}

    def add(self, output: Any, size: int | None = None, single: bool = False) -> int:
        """Add a batch of `size` samples, or with `single` one sample that has no batch dimension. Returns its size."""
        if single:
            layout, leaves = tree.flatten(output, _describe_single, lists_are_leaves=True)
        else:
            layout, leaves = tree.flatten(output, _describe, lists_are_leaves=True, texts_are_leaves=True)
        if self.schema.layout is None and not single:
            _refuse_split_batch(output, (), size)
        chunks, size = _chunks_and_size(layout, leaves, size, single)
        if not size:
            if chunks and self.empty is None:
                self.empty = layout, chunks
            return 0
        if layout != self.schema.layout:
            self.schema.adopt(layout, f"in batch {self._batches}", "in an earlier batch")
        for path, chunk in chunks.items():
            if type(chunk) is list and path not in self.schema.settled and (single or not _could_be_fields(chunk)):
                self.schema.settled.add(path)
            self._store(self._columns[path], chunk)
        self.count += size
        self._batches += 1
        return size

    def _store(self, column: KeptColumn, chunk: Any) -> None:
        if not self._copies:
            return column.append(chunk)
        if type(chunk) is torch.Tensor and not chunk.is_cpu:
            chunk = chunk.detach().cpu()
        form = form_of(chunk)
        if form is None:
            return column.append(self._kept(chunk))
        memory = bytes_of(chunk)
        column.append_copy(memory, form)
        self.nbytes += len(memory)

    def _kept(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            value = wire.materialized(value)
            value = value.detach() if value.requires_grad else value
            value = value.clone() if value.is_cpu else value.cpu()
            self.nbytes += value.nbytes if value.layout is torch.strided else 0
        elif isinstance(value, np.ndarray):
            value = value.copy()
            self.nbytes += value.nbytes
        elif type(value) is list:
            return self._kept_list(value)
        elif tree.container_node(type(value)):
            return tree.map_leaves(value, self._kept)
        else:
            self.nbytes += sys.getsizeof(value)
            tensors = tree.tensors(value)
            if not all(tensor.is_cpu for tensor in tensors):
                return tree.replace_tensors(value, [tree.moved(tensor, torch.device("cpu")) for tensor in tensors])
        return value

    def _kept_list(self, items: list[Any]) -> list[Any]:
        types = set(map(type, items))
        if types == {str}:  # much quicker than `getsizeof`
            self.nbytes += sum(map(str.__sizeof__, items))
        elif types <= _PLAIN:
            self.nbytes += sum(map(sys.getsizeof, items))
        else:
            return [self._kept(item) for item in items]
        return items.copy()

    def take(self) -> dict[Path, list[Any]]:
        """Hand over the columns and start again, with the same schema."""
        columns = self.columns
        self._columns.clear()
        self.count = self.nbytes = 0
        return columns


def _chunks_and_size(
    layout: Layout, leaves: dict[Path, Any], size: int | None, single: bool
) -> tuple[dict[Path, Any], int | None]:
    """Each leaf as rows, and the number of rows that all must have."""
    chunks = {}
    for path, leaf in leaves.items():
        if leaf is None:
            continue
        chunk = chunks[path] = _as_one_row(leaf) if single else _checked(leaf, layout[path], path)
        rows = chunk.size(0) if type(chunk) is torch.Tensor else len(chunk)
        if size is None:
            size = rows
        elif rows != size:
            hint = " Return fields as a tuple or dict." if type(chunk) is list else ""
            raise OutputShapeError(f"{show(path)} has length {rows} in a batch of {size} samples. {_RULE}.{hint}")
    return chunks, size


def _describe(leaf: Any) -> Node:
    if isinstance(leaf, torch.Tensor):
        return ("list", "") if leaf.is_nested else ("tensor", leaf.dtype)
    if isinstance(leaf, np.ndarray):
        # The width of a string array is only that of its longest string.
        return "array", leaf.dtype.kind if leaf.dtype.kind in "US" else str(leaf.dtype)
    if leaf is None:
        return "none", ""
    return ("list", "") if isinstance(leaf, (list, tuple)) else ("other", "")


def _describe_single(leaf: Any) -> Node:
    node = _describe(np.asarray(leaf) if isinstance(leaf, np.generic) else leaf)
    return ("list", "") if node[0] == "other" else node


def _as_one_row(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return wire.materialized(leaf).as_subclass(torch.Tensor)[None]
    return np.asarray(leaf)[None] if isinstance(leaf, (np.ndarray, np.generic)) else [leaf]


def _checked(leaf: Any, node: Node, path: Path) -> Any:
    """`leaf` as a plain tensor, array or list."""
    if node[0] == "list":
        if isinstance(leaf, torch.Tensor):
            leaf = leaf.unbind()
        return leaf if type(leaf) is list else list(leaf)
    if node[0] == "other" or not leaf.ndim:
        what = f"of type {type(leaf).__name__}" if node[0] == "other" else f"a 0-d {node[0]}"
        raise OutputTypeError(
            f"{show(path)} is {what}, which has no rows. {_RULE}. For a value per batch or rank, use "
            "reloader.all_reduce or give it a first dimension."
        )
    if node[0] == "array":
        if isinstance(leaf, np.ma.MaskedArray):
            raise OutputTypeError(f"{show(path)} is a masked array. Return its data and its mask as two arrays.")
        return leaf
    if leaf.layout is not torch.strided:
        raise OutputTypeError(f"{show(path)} is a sparse tensor. Return it dense, or as a list of samples.")
    return leaf if type(leaf) is torch.Tensor else wire.materialized(leaf).as_subclass(torch.Tensor)


def _ambiguous(path: Path, kind: str, for_fields: str) -> UnfitOutput:
    return OutputShapeError(
        f"{show(path)} is a {kind} of as many tensors as each has rows, so it could hold samples or fields. "
        f"Return fields as {for_fields}, and samples as one stacked tensor or as a list of dicts."
    )


def _refuse_split_batch(value: Any, path: Path, size: int | None) -> None:
    cls: Any = type(value)
    node = tree.container_node(cls)
    if cls is tuple and len(value) == size and is_a_split(value) and _could_be_fields(list(value)):
        raise _ambiguous(path, "tuple", "a dict")
    if node is not None and node[0] != "sequence":
        for key, part in tree.children(value, node[0]):
            _refuse_split_batch(part, (*path, key), size)


def is_a_split(items: Any) -> bool:
    """Whether `items` are one tensor's rows, piece after piece, as `split` and `unbind` give them."""
    if len(items) < 2 or not all(type(item) is torch.Tensor and item.layout is torch.strided for item in items):
        return False
    return all(
        item.is_contiguous()
        and item.untyped_storage().data_ptr() == following.untyped_storage().data_ptr()
        and item.storage_offset() + item.numel() == following.storage_offset()
        for item, following in itertools.pairwise(items)
    )


def _could_be_fields(items: list[Any]) -> bool:
    def is_field(item: Any) -> bool:
        sized = item.ndim > 0 if isinstance(item, _ARRAYS) else isinstance(item, (list, tuple))
        return item is None or (sized and len(item) == len(items))

    return all(map(is_field, items)) and any(isinstance(item, _ARRAYS) for item in items)
