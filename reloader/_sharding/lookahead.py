"""A pass's next batches, which a window must know of before they are handed out."""

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from reloader._ranks import is_shared
from reloader._sharding.counting import count_batch
from reloader._sharding.source import BatchInfo, Reader


class Loaded(NamedTuple):
    # None only with an error that belongs to no batch.
    info: BatchInfo | None
    batch: Any
    error: Exception | None = None


class Lookahead:
    def __init__(self, reader: Reader, count: Callable[[Any], Any] | None) -> None:
        self.reader = reader
        self._count = count
        self._waiting: deque[Loaded] = deque()
        self._has_ended = False

    def next(self) -> Loaded | None:
        if self._waiting:
            return self._waiting.popleft()
        return self._load()

    def _load(self) -> Loaded | None:
        if self._has_ended:
            return None
        reader = self.reader
        try:
            item = next(reader, None)
        except Exception as error:
            failed = reader.failed
            reader.failed = None
            if failed is not None and self._count is not None:
                failed = failed._replace(counted=0.0)
            return Loaded(failed, None, error)
        if item is None:
            self._has_ended = True
            return None
        info, batch = item
        if self._count is not None:
            info = info._replace(counted=count_batch(self._count, info, batch))
        return Loaded(info, batch)

    def upcoming(self, steps: int) -> list[BatchInfo]:
        """The facts of the next `steps` batches, or of all that are left. They are loaded only if it takes that."""
        if self._count is None and not self._waiting:
            planned = self.reader.plan_ahead(steps)
            if planned is not None:
                return planned
        while len(self._waiting) < steps and (loaded := self._load()) is not None:
            if loaded.error is not None and is_shared(loaded.error):
                raise loaded.error
            self._waiting.append(loaded)
            if loaded.info is None:
                break
        return [each.info for each in self._waiting if each.info is not None][:steps]

    def close(self) -> None:
        self._waiting.clear()
        self.reader.close()
