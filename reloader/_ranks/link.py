"""A gloo group of the package's own. Its waits have no time-out, but stay open to Ctrl-C and to news from outside."""

import atexit
import contextlib
import datetime
import threading
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from reloader._errors import ReloaderRuntimeError
from reloader._ranks.board import Board
from reloader._ranks.failures import lost_contact

_CONNECTING = datetime.timedelta(seconds=120)
# Gloo needs some time-out, and counts its milliseconds in 31 bits.
_PRACTICALLY_NEVER = datetime.timedelta(days=24)
_SLICE = datetime.timedelta(seconds=0.1)
_AT_ONCE = datetime.timedelta(milliseconds=1)
_EXIT_SECONDS = 0.2
# No message is ever sent with this tag.
_UNUSED_TAG = 0x7E10AD
_has_connected = threading.Event()


class Link:
    """Every rank must make it at the same time. `while_waiting` is called ten times a second in a long wait."""

    def __init__(self, board: Board, name: str, rank: int, size: int) -> None:
        # Not through `new_group`, which names a group by how many each rank has made before.
        try:
            store = dist.distributed_c10d.PrefixStore(name, board.store)
            self.backend: Any = dist.ProcessGroupGloo(store, rank, size, _CONNECTING)
        except RuntimeError as error:
            raise ReloaderRuntimeError(
                f"The ranks cannot reach each other over gloo ({error}). Set GLOO_SOCKET_IFNAME to the network "
                "interface that joins the hosts, as you would NCCL_SOCKET_IFNAME."
            ) from error
        self.backend._set_default_timeout(_PRACTICALLY_NEVER)
        _has_connected.set()

    def reduce(self, buffer: torch.Tensor, op: str) -> "dist.Work":
        options = dist.AllreduceOptions()
        options.reduceOp = getattr(dist.ReduceOp, op.upper())
        return self.backend.allreduce([buffer], options)

    def all_to_all(
        self, incoming: torch.Tensor, outgoing: torch.Tensor, sizes_in: list[int], sizes_out: list[int]
    ) -> "dist.Work":
        return self.backend.alltoall_base(incoming, outgoing, sizes_in, sizes_out, dist.AllToAllOptions())

    def broadcast(self, buffer: torch.Tensor, source: int) -> "dist.Work":
        options = dist.BroadcastOptions()
        options.rootRank = source
        return self.backend.broadcast([buffer], options)

    def break_off(self) -> None:
        """End the other ranks' waits for this one. Gloo closes all its connections when a receive times out."""
        for rank in set(range(self.backend.size())) - {self.backend.rank()}:
            with contextlib.suppress(RuntimeError):
                self.backend.recv([torch.zeros(1, device="cpu")], rank, _UNUSED_TAG).wait(_AT_ONCE)

    def finish(self, works: "list[dist.Work]", while_waiting: Callable[[], None]) -> None:
        try:
            for work in works:
                while not _has_ended(work):
                    while_waiting()
        except BaseException:
            threading.Thread(target=_outlive, args=(self.backend, works), daemon=True).start()
            raise


def _has_ended(work: "dist.Work") -> bool:
    with contextlib.suppress(RuntimeError):
        return work.wait(_SLICE)
    if not work.is_completed():
        return False
    try:
        return work.wait()
    except RuntimeError as error:
        raise lost_contact(error) from error


def _outlive(backend: object, works: "list[dist.Work]") -> None:
    """Keep a group alive while it has unfinished work. Its destructor would wait for that, even at exit."""
    while not all(work.is_completed() for work in works):
        time.sleep(1)


def require_alive(backend: Any, rank: int) -> None:
    """Raise if the connection to `rank` in a gloo `backend` has closed. Asking for a message shows that at once."""
    try:
        backend.recv([torch.zeros(1, device="cpu")], rank, _UNUSED_TAG)
    except RuntimeError as error:
        raise lost_contact(error) from error


@atexit.register
def _let_gloo_finish() -> None:
    # Gloo's threads need the GIL to free a collective's tensors, and abort the process if Python has begun to exit.
    if _has_connected.is_set():
        time.sleep(_EXIT_SECONDS)
