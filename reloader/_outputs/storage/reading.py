"""Opening a finished prediction directory, and reading only the rows that are asked for."""

import os
import pathlib
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from reloader._errors import ReloaderValueError
from reloader._outputs import plain
from reloader._outputs.joining import Integers, join_columns, separate_rows
from reloader._outputs.result import Predictions
from reloader._outputs.storage import files
from reloader._outputs.storage.parts import Part, decode_layout, verify
from reloader._outputs.table import RowNumbers, Table, as_array
from reloader._outputs.tree import Path

_CHUNK_BYTES = 16 << 20
_CHUNK_ROWS = 1 << 16
_RECORD_BYTES = 16
_BYTES_AN_OPENING = 2 << 20
# Each is one memory map, of which Linux allows 65,530.
_MOST_OPEN = 20_000


def load_predictions(directory: str | os.PathLike[str]) -> Any:
    """Open what `predict(..., out=directory)` wrote, as lazy `Predictions`, or a list or dict of them.

    >>> _ = predict(lambda batch: 2 * batch, DataLoader(range(5), batch_size=2), out="doubles")
    >>> load_predictions("doubles")[1:3].outputs
    tensor([2, 4])

    It runs no code from the files, so dataclasses load as dicts. An incomplete or damaged directory is refused.

    Args:
        directory: What `predict` was given as `out`, or the writer as `output_dir`.
    """
    path = files.as_path(directory)
    if (path / files.LOADERS).exists():
        stored = files.read_json(path / files.LOADERS, "count", "names")
        results = [load_predictions(path / str(number)) for number in range(stored["count"])]
        return results if stored["names"] is None else dict(zip(plain.decode(stored["names"]), results))
    if not (path / files.JOB).exists():
        raise ReloaderValueError(f"{path} holds no predictions. Pass the directory that predict was given as out=.")
    files.read_json(path / files.JOB)
    if not (path / files.MANIFEST).exists():
        raise ReloaderValueError(
            f"The predictions in {path} are incomplete. Wait for the job that writes them, or if that has died, run it "
            "again with resume=True."
        )
    return open_directory(path)


def open_directory(path: pathlib.Path) -> Predictions:
    return Predictions(DiskTable(path))


class DiskTable(Table):
    def __init__(self, directory: pathlib.Path) -> None:
        manifest = files.read_json(directory / files.MANIFEST, "keys", "layout", "lists", "parts", "order_crc32")
        self._paths = [directory / pathlib.Path(entry["name"]).name for entry in manifest["parts"]]
        self._order = directory / files.ORDER
        self._checksum = manifest["order_crc32"]
        self._keys = manifest["keys"]
        self._lists = set(plain.decode(manifest["lists"]))
        self.layout = decode_layout(manifest["layout"])
        self.size = sum(entry["rows"] for entry in manifest["parts"])
        sizes = [entry["bytes"] for entry in manifest["parts"]]
        for path, size in zip([*self._paths, self._order], [*sizes, self.size * _RECORD_BYTES]):
            found = path.stat().st_size if path.exists() else 0
            if found != size:
                raise files.damaged(path, f"it has {found} bytes and should have {size}")
        self.chunk_rows = min(_CHUNK_ROWS, _CHUNK_BYTES * self.size // (sum(sizes) + 1) + 1)
        self._verified: set[pathlib.Path] = set()
        self._row_bytes = sum(sizes) // (self.size + 1) + 1
        self._open: dict[pathlib.Path, tuple[Part, int]] = {}
        self._held: dict[pathlib.Path, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_held": {}, "_open": {}}

    def hold(self) -> None:
        """Keep the files mapped, so that this table can still be read once they are deleted."""
        if self.size:
            self._held = {self._order: self._map_order(), **{path: Part(path) for path in self._paths}}

    def _map_order(self) -> Any:
        return np.memmap(self._order, "<i8", "r").reshape(-1, 2)

    def _records(self, rows: RowNumbers) -> Integers:
        """Each row's key, and its address: the part's number above 32 bits of the row's number in it."""
        if not len(rows):
            return np.empty((0, 2), np.int64)
        if not self._order.exists():
            if not self._held:
                raise files.damaged(self._order, "it has been deleted")
            return self._held[self._order][as_array(rows)]
        self.verify_order()
        return np.asarray(self._map_order()[as_array(rows)])

    def verify_order(self) -> None:
        if self._order not in self._verified:
            checksum = 0
            with self._order.open("rb") as stream:
                while block := stream.read(1 << 20):
                    checksum = zlib.crc32(block, checksum)
            if checksum != self._checksum:
                raise files.damaged(self._order, "its checksum is wrong")
            self._verified.add(self._order)

    def _part(self, path: pathlib.Path, rows: int) -> Part:
        """It stays open until enough has been read to pay for opening it again, which lets its pages go."""
        part, bytes_read = self._open.pop(path) if path in self._open else (self._opened(path), 0)
        bytes_read += rows * self._row_bytes
        if bytes_read < _BYTES_AN_OPENING and len(self._open) < _MOST_OPEN:
            self._open[path] = part, bytes_read
        return part

    def _opened(self, path: pathlib.Path) -> Part:
        if self._held and not path.exists():
            return self._held[path]
        if path not in self._verified:
            verify(path)
            self._verified.add(path)
        return Part(path)

    def _read(self, rows: RowNumbers, read: Callable[[Part, Integers], dict[Path, Any]]) -> dict[Path, Any]:
        addresses = self._records(rows)[:, 1]
        by_part = np.argsort(addresses >> 32, kind="stable")
        addresses = addresses[by_part]
        pieces = []
        for run in np.split(addresses, np.flatnonzero(np.diff(addresses >> 32)) + 1):
            columns = read(self._part(self._paths[run[0] >> 32], len(run)), run & 0xFFFFFFFF)
            for path in self._lists & columns.keys():
                columns[path] = separate_rows([columns[path]])
            pieces.append({path: [column] for path, column in columns.items()})
        if len(pieces) == 1:
            return {path: chunks[0] for path, chunks in pieces[0].items()}
        return join_columns(pieces, by_part)

    def columns(self, rows: RowNumbers) -> dict[Path, Any]:
        if len(rows):
            return self._read(rows, Part.columns)
        return {path: column[:0] for path, column in self.columns(range(1)).items()} if self.size else {}

    def indices(self, rows: RowNumbers) -> Any:
        if self._keys == "labels":
            return self._read(rows, lambda part, numbers: {(): part.labels(numbers)})[()] if len(rows) else []
        if self._keys == "positions":
            return torch.from_numpy(as_array(rows).copy())
        keys = np.empty(len(rows), np.int64)
        for start in range(0, len(rows), _CHUNK_ROWS):
            keys[start : start + _CHUNK_ROWS] = self._records(rows[start : start + _CHUNK_ROWS])[:, 0]
        return torch.from_numpy(keys)
