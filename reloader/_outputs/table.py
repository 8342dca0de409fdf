"""Rows of outputs with their indices, wherever they are kept."""

import abc
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from reloader._outputs.joining import Integers
from reloader._outputs.tree import Layout, Path

RowNumbers = range | Integers


class Table(abc.ABC):
    size: int
    layout: Layout
    # How many rows may be read at once.
    chunk_rows = 4096

    @abc.abstractmethod
    def columns(self, rows: RowNumbers) -> dict[Path, Any]: ...

    @abc.abstractmethod
    def indices(self, rows: RowNumbers) -> Any: ...

    def hold(self) -> None:  # noqa: B027
        """Stay readable even if what holds the rows is deleted."""

    def chunks(self, rows: RowNumbers) -> Iterator[RowNumbers]:
        return (rows[start : start + self.chunk_rows] for start in range(0, len(rows), self.chunk_rows))


class MemoryTable(Table):
    def __init__(self, layout: Layout | None, columns: dict[Path, Any], indices: Any) -> None:
        self.layout = layout or {}
        self._columns = columns
        self._indices = indices
        self.size = len(indices)

    def columns(self, rows: RowNumbers) -> dict[Path, Any]:
        return {path: _picked(column, rows) for path, column in self._columns.items()}

    def indices(self, rows: RowNumbers) -> Any:
        return _picked(self._indices, rows)


def as_array(rows: RowNumbers) -> Integers:
    return np.arange(rows.start, rows.stop, rows.step) if isinstance(rows, range) else rows


def _picked(column: Any, rows: RowNumbers) -> Any:
    if isinstance(rows, range) and rows.step == 1:
        return column if len(rows) == len(column) else column[rows.start : rows.stop]
    if isinstance(column, list):
        return [column[row] for row in rows]
    if isinstance(column, torch.Tensor):
        return column[torch.from_numpy(as_array(rows).copy())]
    return column[as_array(rows)]
