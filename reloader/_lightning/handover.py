"""Getting a callback's results from a spawned process back to the same callback in the parent.

Only `trainer.state` returns, through a pipe that nobody reads until the child has ended. So it carries a file's name.
"""

import dataclasses
import os
import tempfile
import uuid
import weakref
from typing import TYPE_CHECKING, Any

import numpy as np

from reloader._ranks import wire

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

_receivers: "weakref.WeakValueDictionary[str, Any]" = weakref.WeakValueDictionary()


def address(receiver: object) -> str:
    """A name by which a child process reaches `receiver._receive` in this one."""
    name = uuid.uuid4().hex
    _receivers[name] = receiver
    return name


def send(trainer: "Trainer", to: str, content: object) -> None:
    with tempfile.NamedTemporaryFile(prefix="reloader-", delete=False) as file:
        file.write(wire.encode(content).numpy().data)
    vars(trainer.state).setdefault("_reloader_parcels", []).append(_Parcel(to, file.name))


@dataclasses.dataclass
class _Parcel:
    to: str
    path: str

    def __deepcopy__(self, memo: object) -> "_Parcel":
        return self  # Lightning copies the state before it sends it

    def __reduce__(self) -> tuple[Any, ...]:
        return _deliver, (self.to, self.path)


def _deliver(to: str, path: str) -> None:
    buffer = np.fromfile(path, np.uint8)
    os.unlink(path)
    if to in _receivers:  # one from `configure_callbacks` exists only in the child
        _receivers[to]._receive(wire.decode(buffer))
