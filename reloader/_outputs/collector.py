"""Keeping one loader's outputs on this rank, in memory or in parts on disk, and joining all ranks' in order."""

import concurrent.futures
import contextlib
import copy
import time
from collections.abc import Callable
from typing import Any

from reloader._errors import ReloaderRuntimeError
from reloader._outputs.joining import join_columns
from reloader._outputs.keys import KeyLog, Keys
from reloader._outputs.pooling import Pool, common_schema
from reloader._outputs.result import Predictions
from reloader._outputs.rows import Rows, Schema
from reloader._outputs.storage import files, merging
from reloader._outputs.storage.directory import Directory
from reloader._outputs.storage.parts import Part, write_part
from reloader._outputs.storage.reading import DiskTable
from reloader._outputs.table import MemoryTable
from reloader._ranks import Channel

_PART_BYTES = 32 << 20
_PART_SECONDS = 30.0
# What a row costs beside its output: its keys, and the arrays that sort them.
_ROW_BYTES = 48


class Collector:
    def __init__(self, channel: Channel, keys: KeyLog, directory: Directory | None = None) -> None:
        self._channel = channel
        self._keys = keys
        self._directory = directory
        # How many rows this rank has added.
        self.count = 0
        self._rows = Rows(copies=True)
        self._written: list[str] = []
        self._writing: concurrent.futures.Future[None] | None = None
        # The first batch is written at once, so that an output which cannot be stored is refused at once.
        self._write_by = 0.0
        # Identifies the order that the rows come in.
        self.digest: Callable[[], str | None] = lambda: None
        # JSON data for the next part.
        self.notes: dict[str, Any] = {}
        for part in [] if directory is None else directory.parts:
            self._rows.schema.adopt(part.schema.layout, f"in {part.name}", "in another part")
            self._rows.schema.settled |= part.schema.settled

    @property
    def has_ambiguous_lists(self) -> bool:
        return bool(self._rows.schema.ambiguous_lists())

    def require_like(self, other: "Collector") -> None:
        self._rows.schema.adopt(other._rows.schema.layout, "in this run", "in the stored rows")

    def sorted_columns(self) -> dict[Any, Any]:
        return join_columns([self._rows.take()], self._keys.take().destinations())

    def add(
        self, output: Any, indices: list[Any] | None, start: int | list[int], size: int | None, single: bool = False
    ) -> None:
        """Keep a batch's output. `size` is None where only the output tells it."""
        rows = self._rows
        added = rows.add(output, size, single)
        self._keys.add(indices, start, added)
        self.count += added
        if self._directory and (
            rows.nbytes + _ROW_BYTES * rows.count > _PART_BYTES or time.monotonic() > self._write_by
        ):
            self.flush(wait=not self._written)

    def compare_ranks(self) -> None:
        """Raise on all ranks if their outputs so far do not fit together."""
        self._rows.schema = common_schema(self._channel.exchange(self._rows.schema), self._channel, final=False)

    def flush(self, wait: bool = True) -> None:
        """Write the rows that are in memory. Without `wait` that goes on beside the model, one part at a time."""
        self._wait()
        if self._directory is None or not self._rows.count:
            return
        path = self._directory.path / files.unique(files.PARTS)
        schema = copy.deepcopy(self._rows.schema)
        digest = self.digest()
        notes = self.notes
        self.notes = {}
        unsorted = self._keys.take()
        chunks = self._rows.take()
        if len({len(unsorted.places), len(unsorted.sort_keys), *(sum(map(len, each)) for each in chunks.values())}) > 1:
            raise ReloaderRuntimeError("An interrupt has left half a batch in memory. Run again with resume=True.")

        if self._directory.is_followed:
            self._write_by = time.monotonic() + _PART_SECONDS
            return

        def write() -> None:
            destinations = unsorted.destinations()
            write_part(path, schema, join_columns([chunks], destinations), unsorted.moved(destinations), digest, notes)

        writer = concurrent.futures.ThreadPoolExecutor(1)
        self._writing = writer.submit(write)
        writer.shutdown(wait=False)
        self._written.append(path.name)
        self._write_by = time.monotonic() + _PART_SECONDS
        if wait:
            self._wait()

    def save_what_there_is(self) -> None:
        """Write the finished rows on the way out of an error, which a second one must not hide."""
        with contextlib.suppress(Exception):
            self.flush()

    def _wait(self) -> None:
        writing = self._writing
        self._writing = None
        if writing is not None:
            writing.result()

    def finish(self, dst: int | None) -> Predictions | None:
        """All ranks' rows in order, on rank `dst` or on all."""
        if self._directory is None:
            return self._finish_in_memory(dst)
        return self._finish_on_disk(self._directory, dst)

    def _finish_in_memory(self, dst: int | None) -> Predictions | None:
        pool = Pool(self._channel, self._rows, dst, lambda: (None, self._keys.take().narrowed()))
        if not pool.has_result:
            pool.join(None)
            return None
        keys = Keys.joined(pool.keys)
        pool.keys.clear()  # what is alive during the join adds to the peak
        destinations = keys.destinations()
        indices = keys.public(destinations)
        del keys
        return Predictions(MemoryTable(pool.schema.layout, pool.join(destinations, saves_memory=True), indices))

    def _finish_on_disk(self, directory: Directory, dst: int | None) -> Predictions | None:
        channel = self._channel

        def last_part() -> tuple[Schema, list[str]]:
            self.flush()
            return self._rows.schema, self._written

        shares = channel.share(last_part)
        schema = common_schema([schema for schema, _ in shares], channel, final=True)
        written = [names for _, names in shares]
        if directory.is_followed:
            return None

        def merge() -> None:
            parts = [Part(directory.path / name).summary() for names in written for name in names]
            merging.finish(directory.path, directory.parts + parts, schema, self._keys.indexed)

        if not directory.complete or any(written):
            channel.on_first(merge)
        return channel.together(lambda: Predictions(DiskTable(directory.path)) if dst in (None, channel.rank) else None)
