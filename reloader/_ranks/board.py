"""Notes in the job's key-value store. Posting one waits for nobody, and works while other ranks are in a collective."""

import json
import time
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

# A `TCPStore` may refuse larger values.
_PIECE_BYTES = 4 << 20
# Compared with a missing note, it changes nothing and comes back itself.
_ABSENT = "absent"
_FIRST_PAUSE = 0.0002
_LONGEST_PAUSE = 0.02


class Board:
    """Notes under one prefix. They are JSON data, and never None."""

    def __init__(self, store: "dist.distributed_c10d.Store", prefix: str) -> None:
        self.store = dist.distributed_c10d.PrefixStore(prefix, store)

    def post(self, name: str, note: object) -> None:
        self.store.set(name, json.dumps(note))

    def first(self, name: str, note: object) -> Any:
        """Post `note` unless there is one under `name`. Returns the one that stands."""
        return json.loads(self.store.compare_set(name, "", json.dumps(note)))

    def read(self, name: str) -> Any:
        """The note under `name`, or None. It must not be removed meanwhile."""
        return json.loads(self.store.get(name)) if self.store.check([name]) else None

    def peek(self, name: str) -> Any:
        """The same for a note that another rank may remove meanwhile, where `read` would wait for it to come back."""
        note = self.store.compare_set(name, _ABSENT, _ABSENT)
        return None if note in (_ABSENT.encode(), b"") else json.loads(note)

    def has(self, *names: str) -> bool:
        return self.store.check(list(names))

    def read_all(self, names: list[str]) -> list[Any] | None:
        """The notes under all `names`, or None if one is missing."""
        if not self.store.check(names):
            return None
        return [json.loads(note) for note in self.store.multi_get(names)]

    def count(self, name: str, add: int = 0) -> int:
        return self.store.add(name, add)

    def remove(self, name: str) -> bool:
        return self.store.delete_key(name)

    def post_bytes(self, name: str, data: memoryview) -> list[str]:
        """Post `data` of any size. Returns the names that it takes."""
        starts = range(0, len(data), _PIECE_BYTES)
        names = [f"{name} {number}" for number in range(len(starts))]
        for piece, start in zip(names, starts):
            self.store.set(piece, bytes(data[start : start + _PIECE_BYTES]))  # type: ignore[arg-type]
        self.post(name, names)
        return [name, *names]

    def read_bytes(self, name: str) -> bytearray | None:
        names = self.read(name)
        return None if names is None else bytearray().join(map(self.store.get, names))


def wait_until(condition: Callable[[], object], seconds: float) -> bool:
    """Poll `condition`, often at first. Says whether it came true in time."""
    deadline = time.monotonic() + seconds
    pause = _FIRST_PAUSE
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
        pause = min(1.5 * pause, _LONGEST_PAUSE)
    return True
