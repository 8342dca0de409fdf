"""Joining the chunks of a column, with each row in its place."""

import itertools
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from reloader._outputs.dense import Bytes, Form, bytes_of
from reloader._outputs.tree import Path
from reloader._ranks import Channel, wire

Integers = npt.NDArray[np.int64]
Columns = dict[Path, list[Any]]
# A large column travels in steps. All ranks together send this much in each, unless they are many.
_STEP_BYTES = 8 << 20
_LEAST_PIECE_BYTES = 512 << 10
# Rows are reordered in place by strips of this part of their width.
_STRIPS = 8
_LEAST_STRIP_BYTES = 16


def join_columns(parts: list[Columns], places: Integers | None = None) -> dict[Path, Any]:
    """Each column of `parts` as one value, with row i at `places[i]`. It empties `parts`, to free their memory."""
    paths = dict.fromkeys(path for part in parts for path in part)
    return {path: _join([chunk for part in parts for chunk in part.pop(path, ())], places) for path in paths}


def inverse(permutation: Integers) -> Integers:
    result = np.empty_like(permutation)
    result[permutation] = np.arange(len(permutation))
    return result


def placed(values: Any, places: Integers | None) -> Any:
    """A list or array with item i moved to `places[i]`."""
    return values if places is None else _join([values], places)


def _join(chunks: list[Any], places: Integers | None) -> Any:
    if any(type(chunk) is list for chunk in chunks) or len({chunk.shape[1:] for chunk in chunks}) > 1:
        rows = separate_rows(chunks)
        return rows if places is None else list(map(rows.__getitem__, inverse(places).tolist()))
    if places is None:
        return _concatenate(chunks)
    first = chunks[0]
    shape = (len(places), *first.shape[1:])
    joined: Any
    if isinstance(first, np.ndarray):
        joined = target = np.empty(shape, np.result_type(*{chunk.dtype for chunk in chunks}))
    else:
        joined = wire.empty(shape, first.dtype, first.device)
        # Indexing lacks some dtypes, so the values move as integers of the same width.
        word = wire.WORDS.get(first.element_size(), first.dtype)
        target = joined.view(word)
        chunks = [chunk.resolve_conj().resolve_neg().view(word) for chunk in chunks]
        if first.is_cpu and not first.is_complex():  # NumPy copies whole rows, where torch goes value by value
            target = target.numpy()
            chunks = [chunk.numpy() for chunk in chunks]
    start = 0
    for chunk in chunks:
        rows_to = places[start : start + len(chunk)]
        target[rows_to if isinstance(target, np.ndarray) else torch.from_numpy(rows_to)] = chunk
        start += len(chunk)
    return joined


def separate_rows(chunks: list[Any]) -> list[Any]:
    """A row that was a view would take its whole chunk along when it is saved. It empties `chunks` as it goes."""
    rows: list[Any] = []
    chunks.reverse()
    while chunks:
        chunk = chunks.pop()
        if isinstance(chunk, torch.Tensor):
            chunk = torch.unbind_copy(chunk)  # type: ignore[func-returns-value]
        elif isinstance(chunk, np.ndarray) and chunk.ndim > 1:
            chunk = map(np.copy, chunk)
        rows.extend(chunk)
    return rows


def _concatenate(chunks: list[Any]) -> Any:
    first = chunks[0]
    if isinstance(first, np.ndarray):
        return np.concatenate(chunks)
    if any(chunk.requires_grad for chunk in chunks):
        return torch.cat(chunks)
    shape = sum(chunk.size(0) for chunk in chunks), *first.shape[1:]
    return torch.cat(chunks, out=wire.empty(shape, first.dtype, first.device))


class LargeColumn:
    """A dense column of all ranks. It is allocated once and filled piece by piece, while its chunks are freed."""

    def __init__(self, channel: Channel, dst: int | None, form: Form, counts: list[int], chunks: list[Any]) -> None:
        """`counts` are each rank's rows, and `chunks` this rank's own."""
        self._channel = channel
        self._dst = dst
        self._form = form
        self._counts = counts
        self._firsts = [0, *itertools.accumulate(counts)]
        self._chunks = deque(chunks)
        self._rows_a_step = max(max(_STEP_BYTES // channel.size, _LEAST_PIECE_BYTES) // form.row_bytes, 1)

    def send(self) -> None:
        """What a rank does that gets no result."""
        for _, sizes, own in self._steps():
            self._channel.move_bytes(own, sizes, self._dst)

    def receive(self, places: Integers | None, saves_memory: bool) -> Any:
        """All rows, with row i in rank order at `places[i]`.

        Scattered rows would touch all of the result while this rank's chunks are still there. If it `saves_memory`,
        they are received as they come and then reordered in place.
        """
        memory = np.empty(self._firsts[-1] * self._form.row_bytes, np.uint8)
        rows = memory.reshape(self._firsts[-1], -1)
        if saves_memory and places is not None and rows.nbytes > _STEP_BYTES and self._scatters_much(places):
            self._fill(rows, None)
            _reorder(rows, places)
        else:
            self._fill(rows, places)
        return self._form.typed(memory)

    def _scatters_much(self, places: Integers) -> bool:
        rank = self._channel.rank
        own = places[self._firsts[rank] : self._firsts[rank + 1]]
        return 5 * len(own) > len(places) and bool((own[1:] < own[:-1]).any())

    def _fill(self, rows: Bytes, places: Integers | None) -> None:
        for done, sizes, own in self._steps():
            starts = [first + done for first in self._firsts]
            spots = [_spot(places, start, size // self._form.row_bytes) for start, size in zip(starts, sizes)]
            rooms = {rank: rows[spot].reshape(-1) for rank, spot in enumerate(spots) if isinstance(spot, slice)}
            for rank, piece in self._channel.move_bytes(own, sizes, self._dst, rooms).items():
                if piece is not rooms.get(rank):
                    _whole_rows(rows)[spots[rank]] = _whole_rows(piece.reshape(-1, rows.shape[1]))

    def _steps(self) -> Iterator[tuple[int, list[int], Bytes]]:
        """How many rows each rank has sent before, how many bytes each sends now, and this rank's."""
        row_bytes = self._form.row_bytes
        for done in range(0, max(self._counts), self._rows_a_step):
            sizes = [min(max(count - done, 0), self._rows_a_step) * row_bytes for count in self._counts]
            yield done, sizes, self._take(sizes[self._channel.rank] // row_bytes)

    def _take(self, count: int) -> Bytes:
        pieces = []
        while count:
            chunk = self._chunks.popleft()
            if len(chunk) > count:
                self._chunks.appendleft(chunk[count:])
            pieces.append(bytes_of(chunk[:count]))
            count -= min(len(chunk), count)
        if len(pieces) == 1 and pieces[0].flags.writeable:  # torch warns of any other
            return pieces[0]
        return np.concatenate([np.empty(0, np.uint8), *pieces])


def _spot(places: Integers | None, start: int, count: int) -> slice | Integers:
    """Where `count` rows go: a slice if they lie side by side."""
    if places is None or not count:
        return slice(start, start + count)
    spot = places[start : start + count]
    if spot[-1] - spot[0] == count - 1 and (spot[1:] > spot[:-1]).all():
        return slice(spot[0], spot[0] + count)
    return spot


def _whole_rows(rows: Bytes) -> "np.ndarray[Any, Any]":
    """With each row as one item, which NumPy copies at once."""
    return rows.view(f"V{rows.shape[1]}")[:, 0]


def _reorder(rows: Bytes, places: Integers) -> None:
    width = max(-(-rows.shape[1] // _STRIPS), _LEAST_STRIP_BYTES)
    for start in range(0, rows.shape[1], width):
        strip = _whole_rows(rows[:, start : start + width])
        strip[places] = strip.copy()
