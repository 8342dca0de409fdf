"""One file of predictions: some rows from one rank, sorted."""

import contextlib
import dataclasses
import errno
import io
import json
import pathlib
import zipfile
from typing import Any, NamedTuple

import numpy as np
import torch

from reloader._outputs import plain, tree
from reloader._outputs.joining import Integers
from reloader._outputs.keys import Keys
from reloader._outputs.rows import Schema
from reloader._outputs.storage import files
from reloader._outputs.storage.columns import decode_column, encode_column, row_shape
from reloader._outputs.tree import Layout, Path


def write_part(
    path: pathlib.Path, schema: Schema, columns: dict[Path, Any], keys: Keys, digest: str | None, notes: dict[str, Any]
) -> None:
    """`columns` and `keys` must be sorted already."""
    content = {
        "layout": encode_layout(schema.layout or {}),
        "settled": plain.encode(list(schema.settled), "a key of the output"),
        "paths": plain.encode(list(columns), "a key of the output"),
        "shapes": [row_shape(column) for column in columns.values()],
        "columns": [encode_column(column, tree.show(path)) for path, column in columns.items()],
        "keys": torch.from_numpy(keys.sort_keys),
        "places": torch.from_numpy(keys.places),
        "labels": encode_column(keys.indices, "the sampler's keys") if isinstance(keys.indices, list) else None,
        "digest": digest,
        "notes": json.dumps(notes),
    }
    with files.written_atomically(path) as draft:
        torch.save(content, draft)


def encode_layout(layout: Layout) -> Any:
    return [[plain.encode(path, "a key of the output"), kind, str(detail)] for path, (kind, detail) in layout.items()]


def decode_layout(stored: Any) -> Layout:
    return {
        plain.decode(path): (kind, plain.dtype_named(detail) if kind == "tensor" else detail)
        for path, kind, detail in stored
    }


@dataclasses.dataclass
class Part:
    """A part mapped into memory. Its pages are let go when this is."""

    path: pathlib.Path

    def __post_init__(self) -> None:
        try:
            stored = self._stored = torch.load(self.path, map_location="cpu", weights_only=True, mmap=True)
            self.keys: Integers = stored["keys"].numpy()
            self.places: Integers = stored["places"].numpy()
            self.paths: list[Path] = plain.decode(stored["paths"])
            self.shapes = dict(zip(self.paths, stored["shapes"]))
            self.has_labels = stored["labels"] is not None
            self.digest: str | None = stored["digest"]
            self.notes: dict[str, Any] = json.loads(stored.get("notes", "{}"))
        except Exception as error:
            raise files.make_read_error(self.path, error) from error

    @property
    def schema(self) -> Schema:
        return Schema(decode_layout(self._stored["layout"]), set(plain.decode(self._stored["settled"])))

    def summary(self) -> "PartSummary":
        size = self.path.stat().st_size
        return PartSummary(
            self.path.name,
            size,
            self.keys,
            self.places,
            self.has_labels,
            self.digest,
            self.schema,
            self.shapes,
            self.notes,
        )

    def columns(self, rows: Integers) -> dict[Path, Any]:
        stored = zip(self.paths, self._stored["columns"])
        return {path: decode_column(column, len(self.keys), rows) for path, column in stored}

    def labels(self, rows: Integers) -> list[Any]:
        return decode_column(self._stored["labels"], len(self.keys), rows)


class PartSummary(NamedTuple):
    """All of a part but its outputs."""

    name: str
    size: int
    keys: Integers
    places: Integers
    has_labels: bool
    digest: str | None
    schema: Schema
    shapes: dict[Path, list[int] | None]
    notes: dict[str, Any]

    @property
    def all_places(self) -> Integers:
        """With those that have no row, since their samples were None."""
        left_out = self.notes.get("left out")
        return np.concatenate([self.places, left_out]) if left_out else self.places


def verify(path: pathlib.Path) -> None:
    """Compare a part with the checksums in it, which `torch.load` does not.

    Raises:
        ReloaderValueError: The file is missing, or its bytes were read and are not the archive that was written.
        ReloaderOSError: The file could not be read, which says nothing about its content.
    """
    try:
        file = _PartReader(io.FileIO(path))
    except FileNotFoundError as error:
        raise files.damaged(path, str(error)) from error
    except OSError as error:
        raise files.make_read_error(path, error) from error
    try:
        with file, zipfile.ZipFile(file) as archive:
            for member in archive.infolist():
                with archive.open(member) if member.CRC else contextlib.nullcontext() as stream:
                    while stream and stream.read(1 << 20):
                        pass
    except Exception as error:
        if file.read_error is not None or isinstance(error, MemoryError):
            raise files.make_read_error(path, file.read_error or error) from error
        raise files.damaged(path, str(error)) from error


class _PartReader(io.BufferedReader):
    """Remembers a failed read or seek, which `zipfile` would report as a corrupt archive."""

    read_error: OSError | None = None

    def read(self, size: int | None = -1, /) -> bytes:
        try:
            return super().read(size)
        except OSError as error:
            self.read_error = error
            raise

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        try:
            return super().seek(offset, whence)
        except OSError as error:
            if error.errno != errno.EINVAL:  # a truncated or corrupt file leads to a negative offset
                self.read_error = error
            raise
