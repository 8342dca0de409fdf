"""`Channel`: exchanges between ranks, in which an error on one is raised on all.

They go through the CPU on a gloo group of their own, so they never touch an accelerator, cannot be crossed with the
user's collectives, and outlast the time-out of the user's group.
"""

import contextlib
import contextvars
import functools
import hashlib
import os
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np
import torch
import torch.distributed as dist

from reloader._errors import ReloaderRuntimeError, ReloaderTypeError, ReloaderValueError
from reloader._ranks import wire
from reloader._ranks.board import Board
from reloader._ranks.callers import users_lines
from reloader._ranks.failures import Failure, different_calls, is_shared, lost_contact, shared
from reloader._ranks.launcher import has_group, own_device
from reloader._ranks.link import Link
from reloader._ranks.session import Session, Wait, in_main_thread

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

type Group = dist.ProcessGroup | DeviceMesh

# A message up to this size travels with its length. In large jobs the limit is lower, since every rank gets a copy.
_INLINE_BYTES = 4096
_INLINE_BYTES_IN_ALL = 1 << 16
_MOST_RANKS_DIRECTLY = 8
# Each exchange begins with a sum of this many numbers of the caller's, and of two hashes and their squares.
_MOST_NUMBERS = 6
# So few that the squares of 65,536 ranks add up exactly.
_HASH_BITS = 18
_HASH_MASK = (1 << _HASH_BITS) - 1
_CPU = torch.device("cpu")
_UNEVEN_LOOP = (
    "In evaluation the ranks take different numbers of steps: make the call after the loop, or pass pad=True."
)


class _Call(NamedTuple):
    name: str
    # The gloo group that it uses.
    lane: str = "calls"


class _Envelope(NamedTuple):
    call: str
    content: Any
    uneven_passes: int


_UNNAMED = _Call("a call of reloader's")
_current_call = contextvars.ContextVar("call", default=_UNNAMED)
_channels: "weakref.WeakKeyDictionary[dist.ProcessGroup, Channel]" = weakref.WeakKeyDictionary()


def process_group(group: "Group | None") -> "dist.ProcessGroup | None":
    """`group` itself, or that of a one-dimensional `DeviceMesh`."""
    if not hasattr(group, "mesh_dim_names"):
        return cast("dist.ProcessGroup | None", group)
    mesh: Any = group
    if mesh.ndim != 1:
        raise ReloaderTypeError(
            f"This DeviceMesh has {mesh.ndim} dimensions. Pass its data-parallel one, as in group=mesh['dp']."
        )
    return mesh.get_group()


class Channel:
    """This process's place among the ranks. Unless `connected`, every exchange involves this rank alone."""

    def __init__(self, group: "dist.ProcessGroup | None" = None) -> None:
        self.rank = 0 if group is None else dist.get_rank(group)
        self.size = 1 if group is None else dist.get_world_size(group)
        self.connected = self.size > 1
        self._group = None if group is None else weakref.ref(group)
        self._session: Session | None = None
        self._sessions = 0
        self._next_poll = 0.0
        # The passes that this rank is inside, and that may end at another step on other ranks.
        self.uneven_passes: set[object] = set()

    @classmethod
    def of(cls, group: "Group | None" = None) -> "Channel":
        """The channel of `group`, or of the default group, or of this rank alone if there is none."""
        if not has_group():
            return ALONE
        chosen = process_group(group) or dist.group.WORLD
        if not isinstance(chosen, dist.ProcessGroup) or dist.get_rank(chosen) < 0:
            raise ReloaderValueError(
                f"Rank {dist.get_rank()} is not in the given group. Pass a process group, on its members only."
            )
        if chosen not in _channels:
            _channels[chosen] = cls(chosen)
        return _channels[chosen]

    @property
    def group(self) -> "dist.ProcessGroup | None":
        return None if self._group is None else self._group()

    @property
    def session(self) -> Session:
        if self._session is None or self._session.is_over:
            self._sessions += 1
            board = Board(self._board.store, str(self._sessions))
            self._session = Session(board, self.rank, self.size, functools.partial(_users_gloo, self._group))
        return self._session

    @functools.cached_property
    def _board(self) -> Board:
        """A store can outlive its group, through a restart or a second `init_process_group`, so each gets a prefix."""
        store = dist.distributed_c10d._get_process_group_store(self.group)  # type: ignore[arg-type]
        attempt = Board(store, f"reloader/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}")
        try:
            return Board(attempt.store, str(attempt.count(f"visits {self.rank}", 1)))
        except RuntimeError as error:
            raise shared(lost_contact(error)) from error

    def check_member(self, rank: object, name: str) -> None:
        if rank is not None and rank not in range(self.size):
            raise ReloaderValueError(f"{name}={rank!r} is not a rank: there are {self.size}, counted from 0.")

    @contextlib.contextmanager
    def call(self, name: str, lane: str | None = None) -> Iterator[None]:
        """Name the exchanges in this block. An exception in it is raised on all ranks, at their next wait or `poll`.

        In a background thread they go through the gloo group called `lane`, since they may run beside other calls.
        """
        in_background = lane is not None and not in_main_thread()
        token = _current_call.set(_Call(name, f"lane {lane}") if in_background else _Call(name))
        try:
            yield
        except BaseException as error:
            self.announce(error)
            raise
        finally:
            _current_call.reset(token)

    def announce(self, error: BaseException) -> None:
        """Make the other ranks raise too, since this one is about to raise `error`."""
        if self.connected and not is_shared(error):
            shared(error)
            session = self.session
            session.report(Failure.of(self.rank, error, session.exchanges))
            session.end()

    def poll(self) -> None:
        """Raise if another rank has failed or died. Cheap enough to call for every batch."""
        if self.connected and time.monotonic() > self._next_poll:
            session = self.session
            session.raise_if_failed()
            session.require_alive()
            self._next_poll = time.monotonic() + session.poll_seconds

    def share[Result](self, compute: Callable[[], Result]) -> list[Result]:
        """Every rank's `compute()`. If it raises on any rank, this raises on all.

        Where all ranks have the same, that takes one reduction of 80 bytes, whatever their number.
        """
        return self.share_and_add(lambda: (compute(), ()))[0]

    def add_up(self, compute: Callable[[], Sequence[float]]) -> list[float]:
        """The sums over all ranks of the few numbers that `compute()` gives, in one reduction."""
        return self.share_and_add(lambda: (None, compute()))[1]

    def share_and_add[Result](
        self, compute: Callable[[], tuple[Result, Sequence[float]]]
    ) -> tuple[list[Result], list[float]]:
        """Both at once."""
        if not self.connected:
            result, numbers = compute()
            return [result], list(numbers)
        own_error = None
        numbers = ()
        try:
            result, numbers = compute()
            own = self._envelope(result)
            buffer = wire.encode(own)
        except Exception as error:
            if is_shared(error):
                raise
            own_error = error
            own = self._envelope(Failure.of(self.rank, error))
            buffer = wire.encode(own)
        are_equal, sums = self._compare_and_add(buffer, numbers)
        envelopes = [own] * self.size
        if not are_equal:
            envelopes = self._exchange(own, buffer)
        self._require_same_call(envelopes)
        if own_error is not None:
            raise shared(own_error)
        for envelope in envelopes:
            if type(envelope.content) is Failure:
                raise envelope.content.error()
        return [envelope.content for envelope in envelopes], sums

    def together[Result](self, compute: Callable[[], Result]) -> Result:
        """This rank's `compute()`. If it raises on any rank, this raises on all."""
        results: list[Result] = []
        self.share(lambda: results.append(compute()))
        return results[0]

    def on_first[Result](self, compute: Callable[[], Result]) -> Result:
        """What `compute()` gives on rank 0, which alone runs it. If it raises, this raises on all ranks."""
        return self.send_from(0, compute)

    def exchange[Result](self, data: Result) -> list[Result]:
        """Every rank's `data`."""
        return self.share(lambda: data)

    def send_from[Result](self, source: int, compute: Callable[[], Result]) -> Result:
        """What `compute()` gives on rank `source`, which alone runs it. If it raises, this raises on all ranks."""
        if not self.connected:
            return compute()
        own: list[Result] = []

        def pack() -> torch.Tensor | None:
            if self.rank != source:
                return None
            own.append(compute())
            return wire.encode(own[0])

        packed = self.together(pack)
        size = torch.tensor([0 if packed is None else len(packed)], device=_CPU)
        self._run(lambda link: [link.broadcast(size, source)])
        buffer = wire.empty((int(size),), torch.uint8, _CPU) if packed is None else packed
        self._run(lambda link: [link.broadcast(buffer, source)])
        return own[0] if own else wire.decode(buffer.numpy())

    def send_to[Result](self, dst: int | None, data: Result) -> list[Result] | None:
        """Every rank's `data` on rank `dst` and None elsewhere, or on all ranks if `dst` is None."""
        if dst is None or not self.connected:
            return self.exchange(data)
        received = self.send_each(lambda: {dst: data})
        return [received[rank] for rank in range(self.size)] if self.rank == dst else None

    def send_each[Result](self, compute: Callable[[], dict[int, Result]]) -> dict[int, Result]:
        """Send each of `compute()`'s values to the rank that is its key. Gives what this rank gets, by sender."""
        kept: dict[int, Result] = {}
        buffers: dict[int, torch.Tensor] = {}

        def pack() -> dict[int, int]:
            for dst, data in sorted(compute().items()):
                if dst == self.rank:
                    kept[dst] = data
                else:
                    buffers[dst] = wire.encode(data)
            return {dst: len(buffer) for dst, buffer in buffers.items()}

        sizes = self.share(pack)
        if not any(sizes):
            return kept
        sizes_in = [each.get(self.rank, 0) for each in sizes]
        sizes_out = [sizes[self.rank].get(dst, 0) for dst in range(self.size)]
        received = self._all_to_all(_taken_together(buffers), sizes_in, sizes_out)
        return kept | {rank: wire.decode(part) for rank, part in received.items()}

    def move_bytes(
        self, own: wire.Bytes, sizes: list[int], dst: int | None, rooms: dict[int, wire.Bytes] | None = None
    ) -> dict[int, wire.Bytes]:
        """By sender, the bytes that reach this rank. All ranks must know all `sizes`, and it must follow a `share`.

        Where it can, it receives a rank's bytes straight into that rank's one of `rooms`, and gives that.
        """
        senders = [rank for rank, size in enumerate(sizes) if size and rank != self.rank]
        pieces = {self.rank: own} if len(own) else {}
        if dst is None and self.connected:
            rooms = rooms or {}
            pieces |= {rank: rooms[rank] if rank in rooms else np.empty(sizes[rank], np.uint8) for rank in senders}
            self._run(lambda link: [link.broadcast(torch.from_numpy(pieces[rank]), rank) for rank in sorted(pieces)])
        elif self.connected:
            sizes_in = [size if self.rank == dst != rank else 0 for rank, size in enumerate(sizes)]
            sizes_out = [len(own) if rank == dst != self.rank else 0 for rank in range(self.size)]
            received = self._all_to_all(torch.from_numpy(own)[: sum(sizes_out)], sizes_in, sizes_out)
            if self.rank != dst:
                return {}
            pieces |= received
        return pieces

    def _all_to_all(self, outgoing: torch.Tensor, sizes_in: list[int], sizes_out: list[int]) -> dict[int, wire.Bytes]:
        received = wire.empty((sum(sizes_in),), torch.uint8, _CPU)
        self._run(lambda link: [link.all_to_all(received, outgoing, sizes_in, sizes_out)])
        return {rank: part.numpy() for rank, part in enumerate(received.split(sizes_in)) if len(part)}

    def reduce(self, buffer: torch.Tensor, op: str) -> torch.Tensor:
        """The elementwise "sum", "min" or "max" of every rank's `buffer`, in place. It must follow a `share`.

        A buffer on an accelerator goes through the user's own group, which must have a backend for it.
        """
        if self.connected and buffer.is_cpu:
            real = torch.view_as_real(buffer) if buffer.is_complex() else buffer
            self._run(lambda link: [link.reduce(real, op)])
        elif self.connected:
            dist.all_reduce(buffer, getattr(dist.ReduceOp, op.upper()), self.group)
        return buffer

    def reduce_number(self, number: int, op: str) -> int:
        return int(self.reduce(torch.tensor([number], device=_CPU), op))

    def has_backend_for(self, device: torch.device) -> bool:
        """Whether the user's group can reduce tensors on `device`."""
        if not self.connected:
            return True
        bound = getattr(self.group, "bound_device_id", None)
        return f"{device.type}:" in dist.get_backend_config(self.group) and bound in (None, device)

    def own_device(self, kind: str) -> torch.device:
        """Where a tensor that lay on another rank's device of this `kind` belongs, if nothing else tells."""
        if kind == "cpu":
            return _CPU
        bound = getattr(self.group, "bound_device_id", None)
        return bound if bound is not None and bound.type == kind else own_device(kind)

    def _envelope(self, content: object) -> _Envelope:
        return _Envelope(_current_call.get().name, content, len(self.uneven_passes))

    def _require_same_call(self, envelopes: list[_Envelope]) -> None:
        first = envelopes[0]
        for rank, envelope in enumerate(envelopes):
            if envelope.call != first.call:
                error = different_calls(0, first.call, rank, envelope.call)
                self._fail_alike(Failure(type(error).__name__, str(error)))
        if any(envelope.uneven_passes != first.uneven_passes for envelope in envelopes):
            self._require_same_lines()

    def _require_same_lines(self) -> None:
        """Some ranks have left a loop that others are still in. A call inside it must not meet one after it."""
        own = self._envelope(users_lines())
        first, *others = self._exchange(own, wire.encode(own))
        for rank, other in enumerate(others, 1):
            if other.content != first.content and other.uneven_passes != first.uneven_passes:
                calls = [f"{each.call} at {' in '.join(each.content[:2])}" for each in (first, other)]
                error = different_calls(0, calls[0], rank, calls[1])
                self._fail_alike(Failure(type(error).__name__, f"{error} {_UNEVEN_LOOP}"))

    def _fail_alike(self, failure: Failure) -> None:
        """Raise what all ranks have found together, and begin a new session."""
        session = self.session
        session.failure = failure
        session.raise_failure()

    def _run(self, start: "Callable[[Link], list[dist.Work]]") -> None:
        """Start collectives on the link, and wait for them."""
        session = self.session
        call = _current_call.get()
        if session.failure is not None:
            session.raise_failure()

        wait = Wait(call.name)

        def while_waiting() -> None:
            session.raise_if_failed()
            wait.warn_if_long()
            with contextlib.suppress(RuntimeError):  # a rank that has finished may have taken the store with it
                session.say_blocked(call.name)

        try:
            link = session.link(call.lane, call.name)
            link.finish(start(link), while_waiting)
        except BaseException as error:
            if isinstance(error, ReloaderRuntimeError) and not is_shared(error):
                session.raise_if_failed()  # a rank closes its links when it has failed, and has said why
            self.announce(error)
            raise
        if call.lane == "calls":
            session.exchanges += 1

    def _compare_and_add(self, buffer: torch.Tensor, numbers: Sequence[float]) -> tuple[bool, list[float]]:
        """Also says whether all ranks' buffers are equal: only then do their hashes have no variance."""
        code = self.rank
        if len(buffer) <= _INLINE_BYTES_IN_ALL:
            code = int.from_bytes(hashlib.blake2b(buffer.numpy().data, digest_size=8).digest(), "little")
        low = code & _HASH_MASK
        high = code >> _HASH_BITS & _HASH_MASK
        values = np.zeros(4 + _MOST_NUMBERS)
        values[: 4 + len(numbers)] = low, low * low, high, high * high, *numbers
        sums = self._sum_of_a_few(values)
        are_equal = all(int(sums[place]) ** 2 == self.size * int(sums[place + 1]) for place in (0, 2))
        return are_equal, sums[4 : 4 + len(numbers)]

    def _sum_of_a_few(self, values: "np.ndarray[Any, Any]") -> list[float]:
        """Gloo's ring sends each value in messages of its own, so a few ranks do better to send all to each other."""
        if self.size > _MOST_RANKS_DIRECTLY:
            return self.reduce(torch.from_numpy(values), "sum").tolist()
        outgoing = torch.from_numpy(np.tile(values, (self.size, 1)))
        incoming = torch.empty_like(outgoing, device=_CPU)
        self._run(lambda link: [link.all_to_all(incoming, outgoing, [], [])])
        sums: list[float] = incoming.numpy().sum(0).tolist()
        return sums

    def _exchange(self, own: _Envelope, buffer: torch.Tensor) -> list[_Envelope]:
        inline = min(_INLINE_BYTES, max(_INLINE_BYTES_IN_ALL // self.size, 256)) // 16 * 16
        outgoing, incoming = np.zeros((2, self.size, 16 + inline), np.uint8)
        outgoing[:, :8].view("<i8")[:] = len(buffer)
        if len(buffer) <= inline:
            outgoing[:, 16 : 16 + len(buffer)] = buffer.numpy()
        self._run(lambda link: [link.all_to_all(torch.from_numpy(incoming), torch.from_numpy(outgoing), [], [])])
        sizes = incoming[:, :8].view("<i8")[:, 0].tolist()
        left = [size if size > inline else 0 for size in sizes]
        large = self.move_bytes(buffer.numpy()[: left[self.rank]], left, None) if any(left) else {}
        bodies = [large.get(rank, incoming[rank, 16:]) for rank in range(self.size)]
        return [own if rank == self.rank else wire.decode(body) for rank, body in enumerate(bodies)]


def _taken_together(buffers: dict[int, torch.Tensor]) -> torch.Tensor:
    """The buffers as one. They are taken out, so that their memory is freed as soon as they are sent."""
    parts = [buffers.pop(dst) for dst in list(buffers)]
    if len(parts) == 1:
        return parts[0]
    return torch.cat([wire.empty((0,), torch.uint8, _CPU), *parts])


def _users_gloo(reference: "weakref.ref[dist.ProcessGroup] | None") -> object:
    group = None if reference is None else reference()
    if group is None or not has_group() or "cpu:gloo" not in dist.get_backend_config(group):
        return None
    backend = group._get_backend(_CPU)
    return backend if hasattr(backend, "recv") else None


ALONE = Channel()
