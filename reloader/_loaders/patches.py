"""Patching classes for as long as any thread is inside a block."""

import threading
from collections.abc import Callable

_MISSING = object()


class Patches:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.blocks = 0
        self._made: list[tuple[type, str, object, object]] = []

    def enter(self, patch_all: Callable[[], None]) -> None:
        with self.lock:
            self.blocks += 1
            if self.blocks == 1:
                patch_all()

    def exit(self) -> None:
        with self.lock:
            self.blocks -= 1
            while self._made and not self.blocks:
                self._undo(*self._made.pop())

    def add(self, cls: type, name: str, patch: object) -> None:
        original = vars(cls).get(name, _MISSING)
        setattr(cls, name, patch)
        self._made.append((cls, name, original, patch))

    def has(self, cls: type, name: str) -> bool:
        return any(patched is cls and member == name for patched, member, _, _ in self._made)

    @staticmethod
    def _undo(cls: type, name: str, original: object, patch: object) -> None:
        if vars(cls).get(name) is not patch:
            return  # someone has patched over it; ours does nothing outside a block
        if original is _MISSING:
            delattr(cls, name)
        else:
            setattr(cls, name, original)


patches = Patches()
