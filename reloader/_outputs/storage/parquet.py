"""Writing predictions as a Parquet file."""

import math
import os
from typing import Any

import numpy as np
import torch

from reloader._errors import ReloaderImportError, ReloaderTypeError
from reloader._outputs import tree
from reloader._outputs.storage.files import as_path, written_atomically
from reloader._outputs.table import RowNumbers, Table

try:
    import pyarrow as pa
    import pyarrow.parquet as pq
except ImportError as error:
    raise ReloaderImportError("to_parquet needs pyarrow. Install it, or this package's extra `parquet`.") from error

_ARRAYS = (torch.Tensor, np.ndarray)


def write_parquet(table: Table, rows: RowNumbers, path: str | os.PathLike[str]) -> None:
    chunks = list(table.chunks(rows)) or [rows]
    try:
        schema = _arrow_table(table, chunks[0]).schema
        # The type of a list's items may show only in a later row, as after many empty ones.
        if any(isinstance(column, list) for column in table.columns(rows[:1]).values()):
            schemas = [schema, *(_arrow_table(table, chunk).schema for chunk in chunks[1:])]
            schema = pa.unify_schemas(schemas, promote_options="permissive")
        with written_atomically(as_path(path)) as draft, pq.ParquetWriter(draft, schema) as writer:
            for chunk in chunks:
                writer.write_table(_arrow_table(table, chunk).cast(schema))
    except (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError) as error:
        raise ReloaderTypeError(
            f"Parquet cannot hold these outputs ({error}). Return real numbers, strings and bytes, of one type a list."
        ) from error


def _arrow_table(table: Table, rows: RowNumbers) -> Any:
    named: dict[str, Any] = {}
    for path, column in (*table.columns(rows).items(), (("index",), table.indices(rows))):
        name = ".".join(map(str, path)) or "output"
        while name in named:
            name = f"_{name}"
        named[name] = _arrow_column(column)
    return pa.table({name: named.pop(name), **named})


def _arrow_column(column: Any) -> Any:
    if not isinstance(column, list):
        values = _numpy(column)
        return _nested(values.reshape(-1), np.broadcast_to(values.shape[1:], (len(values), values.ndim - 1)))
    if all(isinstance(item, _ARRAYS) for item in column) and len({(item.dtype, item.ndim) for item in column}) == 1:
        shapes = np.array([tuple(item.shape) for item in column]).reshape(len(column), column[0].ndim)
        return _nested(np.concatenate([_numpy(item).reshape(-1) for item in column]), shapes)
    return pa.array([_python(item) for item in column])


def _nested(values: Any, shapes: Any) -> Any:
    """Lists of lists from flat `values`, where row i has the shape `shapes[i]`."""
    if values.dtype.kind in "OUS":
        values = values.tolist()
    array = pa.array(values)
    shapes = shapes.astype(np.int64)
    for axis in reversed(range(shapes.shape[1])):
        sizes = np.repeat(shapes[:, axis], math.prod(shapes.T[:axis]))
        array = pa.ListArray.from_arrays(pa.array(np.concatenate([[0], np.cumsum(sizes)]), pa.int32()), array)
    return array


def _numpy(values: Any) -> Any:
    """As an array. Narrow floats are widened, which keeps their values, since few readers take them."""
    if isinstance(values, torch.Tensor):
        return (values.float() if values.is_floating_point() and values.element_size() < 4 else values).numpy()
    return values.astype(np.float32) if values.dtype == np.float16 else values


def _python(item: Any) -> Any:
    if isinstance(item, _ARRAYS):
        return _numpy(item).tolist()
    cls: Any = type(item)
    node = tree.container_node(cls)
    if node is None:
        return item
    parts = {str(key): _python(part) for key, part in tree.children(item, node[0])}
    return list(parts.values()) if node[0] == "sequence" else parts
