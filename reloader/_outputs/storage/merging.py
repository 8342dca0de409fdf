"""Finishing a prediction directory: the order of all parts' rows, found in bounded memory, and the manifest."""

import pathlib
import zlib

import numpy as np

from reloader._errors import ReloaderTypeError
from reloader._outputs import plain
from reloader._outputs.joining import placed
from reloader._outputs.keys import Keys
from reloader._outputs.rows import Schema
from reloader._outputs.storage import files
from reloader._outputs.storage.parts import PartSummary, encode_layout

_SAMPLE_EVERY = 1024
_SAMPLES_A_BLOCK = 512


def finish(directory: pathlib.Path, parts: list[PartSummary], schema: Schema, indexed: bool) -> None:
    manifest = {
        "keys": _kind_of_keys(parts, indexed),
        "layout": encode_layout(schema.layout or {}),
        "lists": plain.encode(_list_columns(parts), "a key of the output"),
        "parts": [{"name": part.name, "rows": len(part.keys), "bytes": part.size} for part in parts],
        "order_crc32": _write_order(directory, parts),
    }
    files.write_json(directory / files.MANIFEST, manifest)


def _kind_of_keys(parts: list[PartSummary], indexed: bool) -> str:
    labelled = {part.has_labels for part in parts}
    if len(labelled) > 1:
        raise ReloaderTypeError("The sampler's keys are integers in some parts and not in others. Use one kind.")
    if True in labelled:
        return "labels"
    return "indices" if indexed else "positions"


def _list_columns(parts: list[PartSummary]) -> list[object]:
    """Those that are lists in some part, or whose rows have other shapes from part to part."""
    shapes: dict[object, set[object]] = {}
    for part in parts:
        for path, shape in part.shapes.items():
            shapes.setdefault(path, set()).add(shape if shape is None else tuple(shape))
    return [path for path, found in shapes.items() if len(found) > 1 or None in found]


def _write_order(directory: pathlib.Path, parts: list[PartSummary]) -> int:
    """Gives the file's checksum."""
    samples = [np.empty(0, np.int64), *(part.keys[::_SAMPLE_EVERY] for part in parts)]
    # Rows are sorted a block at a time. Each block ends before one of these keys.
    cuts = np.unique(np.sort(np.concatenate(samples))[_SAMPLES_A_BLOCK::_SAMPLES_A_BLOCK])
    bounds = [[0, *np.searchsorted(part.keys, cuts).tolist(), len(part.keys)] for part in parts]
    checksum = 0
    with files.written_atomically(directory / files.ORDER) as draft, draft.open("wb") as stream:
        for block in range(len(cuts) + 1):
            pieces = [np.empty((3, 0), np.int64)]
            for number, (part, bound) in enumerate(zip(parts, bounds)):
                start, stop = bound[block : block + 2]
                if start < stop:
                    addresses = (number << 32) + np.arange(start, stop)
                    pieces.append(np.stack([part.keys[start:stop], part.places[start:stop], addresses]))
            keys, places, addresses = np.concatenate(pieces, axis=1)
            records = placed(np.stack([keys, addresses], axis=1), Keys(keys, places).destinations())
            memory = records.astype("<i8", copy=False).reshape(-1).data
            stream.write(memory)
            checksum = zlib.crc32(memory, checksum)
    return checksum
