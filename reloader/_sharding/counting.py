"""Adding up, over all ranks, how many things the loss is a mean over."""

import dataclasses
import math
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from reloader._devices import Fence, start_copy_to_host
from reloader._errors import ReloaderTypeError, ReloaderValueError
from reloader._ranks import ALONE, Failure, shared
from reloader._sharding.first_round import FirstRound
from reloader._sharding.padding import without_repeats
from reloader._sharding.source import BatchInfo, Count, EpochSpec, Peers

_CALL = "a pass with count"
_MUST_BE = "count must give one number, 0 or more"


def count_batch(count: Callable[[Any], Any], info: BatchInfo, batch: object) -> Count | Exception:
    """An error is kept, for all ranks to raise together."""
    try:
        value = _as_count(count(without_repeats(info, batch)))
    except Exception as error:
        return error
    if info.is_padding:
        return value * 0  # a tensor stays one, so that all ranks add on the same kind of device
    return value


def _as_count(value: Any) -> Count:
    is_one_value = isinstance(value, (torch.Tensor, np.ndarray)) and math.prod(value.shape) == 1
    if not (is_one_value or isinstance(value, (numbers.Real, np.bool_))):
        shape = f" of shape {tuple(value.shape)}" if hasattr(value, "shape") else ""
        raise ReloaderTypeError(f"{_MUST_BE}, but gave a {type(value).__name__}{shape}. Return a sum.")
    if isinstance(value, torch.Tensor) and not value.is_cpu:
        return value.detach().reshape(()).float()
    if is_one_value:
        value = value.item()
    number = float(value)
    if not 0 <= number < math.inf:
        raise ReloaderValueError(f"{_MUST_BE}, but gave {number}.")
    return number


def weight_of(count: Count, total: Count, world: int) -> Count:
    if isinstance(total, torch.Tensor):
        return torch.where(total > 0, world * count / total, torch.zeros_like(total))
    if not total:
        return 0.0
    return world * count / total


class CountAdder:
    """One pass's sums, each of which takes one small reduction.

    Counts on an accelerator are added there, through the user's own group, and are checked one sum later.
    """

    def __init__(self, peers: Peers | None, spec: EpochSpec) -> None:
        self._peers = peers
        self._spec = spec
        self._channel = ALONE if peers is None else peers.channel
        self.world = self._channel.size
        # Without padding, a rank that has ended still takes part until all have.
        self._others_go_on = not spec.pad and peers is not None
        self._first: _FirstSum | None = None
        self._has_added = False
        self._unchecked: tuple[torch.Tensor, Fence] | None = None

    def add_first(self, count: Count | Exception, goes_on: bool) -> Callable[[], Count]:
        """The sum for a first batch, which may be a look on rank 0 alone. It waits only when it is asked for."""
        if self._peers is None or self._peers.all_make_it:
            total = self.add([count], goes_on)
            return lambda: total
        self._has_added = True
        self._first = _FirstSum(self._peers, self._spec, count, goes_on)
        return self._first.total

    def add(self, counts: list[Count | Exception], goes_on: bool) -> Count:
        """Every rank must call this at the same step."""
        self._has_added = True
        channel = self._channel
        with channel.call(_CALL, lane=self._peers and self._peers.lane):
            self._finish_first()
            self.check_latest()
            on_device = [each for each in counts if isinstance(each, torch.Tensor)]
            stays_there = bool(on_device) and channel.has_backend_for(on_device[0].device)

            def own_numbers() -> list[float]:
                _raise_errors(counts)
                if stays_there:
                    return [0, goes_on, 1]
                return [_sum_on_cpu(counts), goes_on, 0]

            total, going_on, ranks_on_device = channel.add_up(own_numbers)
            self._others_go_on &= going_on > 0
            if ranks_on_device == channel.size:
                return self._add_on_device(counts, on_device[0].device)
            if ranks_on_device:  # only some, so theirs come through the CPU after all
                total += channel.add_up(lambda: [_sum_on_cpu(counts) if stays_there else 0])[0]
        return total

    def _finish_first(self) -> None:
        first = self._first
        self._first = None
        if first is not None:
            first.total()
            self._others_go_on &= first.some_go_on

    def _add_on_device(self, counts: list[Any], device: torch.device) -> torch.Tensor:
        values = torch.stack([torch.zeros((), device=device) + each for each in counts])
        wrong = ~((values >= 0) & (values < math.inf))
        sums = self._channel.reduce(torch.stack([values.sum(), wrong.sum().float()]), "sum")
        self._unchecked = start_copy_to_host(sums[1]), Fence(device)
        return torch.where(sums[1] > 0, torch.zeros_like(sums[0]), sums[0])

    def check_latest(self) -> None:
        unchecked = self._unchecked
        self._unchecked = None
        if unchecked is not None:
            wrong, fence = unchecked
            fence.wait()
            if wrong > 0:
                raise shared(ReloaderValueError(f"{_MUST_BE}, but gave one that is negative or NaN, on some rank."))

    def finish(self) -> None:
        """This rank has no further batch."""
        if self._others_go_on and not self._has_added and not self._spec.is_spent:
            self.add_first(0.0, goes_on=False)
        self._finish_first()
        self.check_latest()
        while self._others_go_on and self._has_added:
            self.add([], goes_on=False)


def _raise_errors(counts: list[Count | Exception]) -> None:
    for each in counts:
        if isinstance(each, Exception):
            raise each


def _sum_on_cpu(counts: list[Any]) -> float:
    _raise_errors(counts)
    return sum(float(_as_count(float(each))) for each in counts)


class _FirstSum:
    def __init__(self, peers: Peers, spec: EpochSpec, count: Count | Exception, goes_on: bool) -> None:
        self._round = FirstRound(peers._replace(name=f"{peers.name} count"), spec, _CALL)
        self.some_go_on = True
        try:
            self._round.post({"count": _sum_on_cpu([count]), "goes on": goes_on}, [])
        except Exception as error:
            self._round.post({"failure": dataclasses.asdict(Failure.of(peers.channel.rank, error))}, [])
            raise

    def total(self) -> float:
        notes = self._round.notes() or []
        for note in notes:
            if "failure" in note:
                raise Failure(**note["failure"]).error()
        self.some_go_on = any(note["goes on"] for note in notes)
        return sum(note["count"] for note in notes)
