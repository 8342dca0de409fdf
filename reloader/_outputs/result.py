"""`Predictions`."""

import functools
import operator
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from reloader._errors import ReloaderIndexError, ReloaderTypeError
from reloader._outputs import tree
from reloader._outputs.table import RowNumbers, Table, as_array

# Iterating a tensor makes all its rows, and many of those keep the garbage collector busy.
_ROWS_AT_ONCE = 256


class Predictions:
    """Each sample's output once, by ascending dataset index.

    >>> result = predict(lambda batch: {"double": 2 * batch}, DataLoader(range(5), batch_size=2, shuffle=True))
    >>> result
    Predictions(5 rows, {'double': int64[5]})
    >>> result.outputs["double"], result[3], result[1:3].indices
    (tensor([0, 2, 4, 6, 8]), {'double': tensor(6)}, tensor([1, 2]))

    A number gives one row, a slice or a list of numbers gives `Predictions`, and a string gives `outputs[string]`.
    For predictions on disk, only the rows asked for are read.
    """

    def __init__(self, table: Table, rows: RowNumbers | None = None) -> None:
        self._table = table
        self._rows = range(table.size) if rows is None else rows

    @functools.cached_property
    def outputs(self) -> Any:
        """All rows in memory, in the structure of one batch's output. None if the loader had no batch."""
        return tree.unflatten(self._table.layout, self._table.columns(self._rows))

    @functools.cached_property
    def indices(self) -> Any:
        """Each row's dataset index, or position in a stream, as an int64 tensor. Other keys come as a list."""
        return self._table.indices(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, which: Any) -> Any:
        if isinstance(which, str):
            if (which,) not in self._table.layout:
                raise ReloaderIndexError(f"There is no output called {which!r} in {self}.")
            return self.outputs[which] if isinstance(self.outputs, dict) else getattr(self.outputs, which)
        if isinstance(which, slice):
            return Predictions(self._table, self._rows[which])
        if isinstance(which, torch.Tensor):
            which = which.numpy(force=True)
        try:
            if isinstance(which, (list, np.ndarray)) and np.ndim(which):
                return Predictions(self._table, _picked(self._rows, np.asarray(which)))
            row = int(self._rows[operator.index(which)])
        except IndexError as error:
            raise ReloaderIndexError(f"There is no row {which!r}: these predictions have {len(self)}.") from error
        except TypeError as error:
            raise ReloaderTypeError(f"Expected a row number, a slice or an output's name, got {which!r}.") from error
        return next(self._each(range(row, row + 1)))

    def __iter__(self) -> Iterator[Any]:
        for rows in self._table.chunks(self._rows):
            yield from self._each(rows)

    def _each(self, rows: RowNumbers) -> Iterator[Any]:
        layout = self._table.layout
        columns = self._table.columns(rows)
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            some = [column[start : start + _ROWS_AT_ONCE] for column in columns.values()]
            for values in zip(*some) if some else [()] * min(_ROWS_AT_ONCE, len(rows) - start):
                yield tree.unflatten(layout, dict(zip(columns, values)))

    def __repr__(self) -> str:
        columns = self._table.columns(self._rows[:1])
        shapes = {path: _Text(_describe(column, len(self))) for path, column in columns.items()}
        layout = {path: ("dict", "") if node[0] == "mapping" else node for path, node in self._table.layout.items()}
        return f"Predictions({len(self)} rows, {tree.unflatten(layout, shapes)!r})"

    def to_parquet(self, path: str | os.PathLike[str]) -> None:
        """Write a row per sample to `path`: its `index`, and a column for each tensor or list. Needs `pyarrow`."""
        from reloader._outputs.storage.parquet import write_parquet

        write_parquet(self._table, self._rows, path)


def _picked(rows: RowNumbers, which: "np.ndarray[Any, Any]") -> RowNumbers:
    """`rows[which]`, without writing a range out."""
    if not isinstance(rows, range) or which.dtype.kind not in "iu":
        return as_array(rows)[which if len(which) else []]
    if len(which) and not -len(rows) <= which.min() <= which.max() < len(rows):
        raise IndexError
    return rows.start + rows.step * (which.astype(np.int64) % max(len(rows), 1))


def keep_readable(result: Predictions) -> None:
    """Let `result` outlive the files that it is read from."""
    result._table.hold()


class _Text(str):
    __repr__ = str.__str__


def _describe(column: Any, rows: int) -> str:
    if isinstance(column, list):
        return f"list[{rows}]" + "".join(f" of {type(item).__name__}" for item in column)
    dtype = str(column.dtype).removeprefix("torch.") if isinstance(column, torch.Tensor) else f"numpy.{column.dtype}"
    return f"{dtype}{[rows, *column.shape[1:]]}"
