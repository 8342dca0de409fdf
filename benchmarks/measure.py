"""Timing contestants side by side, and judging a row against its target."""

import ctypes
import dataclasses
import gc
import pathlib
import statistics
import time

import numpy as np
import torch.distributed as dist

OURS, FLOOR = "reloader", "floor"


@dataclasses.dataclass
class Row:
    what: str
    values: dict  # by contestant; lower is better
    unit: str = "s"
    times: float = 2  # how many times better than the best peer it should be
    at_most: float | None = None  # an absolute limit, for a row with no peer
    interface: str = "direct"
    over_floor: float = 0.05  # the fraction by which it may exceed the floor
    batches: int | None = None  # if given, it may take 20 µs more than the peer for each of them

    @property
    def peer(self):
        return min((name for name in self.values if name not in (OURS, FLOOR)), key=self.values.get, default=None)

    @property
    def ratio(self):
        return self.peer and self.values[self.peer] / self.values[OURS]

    @property
    def has_target(self):
        """Not if it is a fixed cost under a millisecond, or only gives the figure that the next rows are held to."""
        if self.peer is not None and self.unit == "s" and self.values[OURS] < 1e-3:
            return False
        return self.at_most is not None or len(self.values) > 1

    @property
    def met(self):
        ours = self.values[OURS]
        if self.at_most is not None:
            return ours <= self.at_most
        if self.batches is not None:
            return ours <= self.values[self.peer] + 20e-6 * self.batches
        near_floor = self.times == 2 and ours <= (1 + self.over_floor) * self.values.get(FLOOR, 0)
        return near_floor or (self.peer is not None and self.ratio >= self.times)


def race(contestants, rounds=5, calls=1, before=lambda: None, pick=statistics.median):
    """Each contestant's median seconds a call, taking turns. With ranks, a call lasts until all have ended it."""
    times = {name: [] for name in contestants}
    for _ in range(rounds):
        for name, function in contestants.items():
            before()
            gc.collect(1)
            _barrier()
            start = time.perf_counter()
            for _ in range(calls):
                function()
            _barrier()
            times[name].append((time.perf_counter() - start) / calls)
    return {name: pick(each) for name, each in times.items()}


def touch_free_memory():
    """A virtual machine may hand free pages back to its host. Whoever uses them next then takes ten times as long."""
    np.ones(512 << 20, np.uint8)


def _barrier():
    if dist.is_initialized():
        dist.barrier()


def extra_memory(function):
    """How far `function` raises this process's resident memory at its peak, in MiB, with mapped files. Linux only."""

    def status(name):
        return int(pathlib.Path("/proc/self/status").read_text().split(f"{name}:")[1].split()[0]) / 1024

    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    pathlib.Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    function()
    return max(status("VmHWM") - before, 0)


class Busy:
    """A dataset that takes 100 µs of processor time for each sample."""

    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        end = time.perf_counter() + 100e-6
        while time.perf_counter() < end:
            pass
        return index


def drain(iterable):
    for _ in iterable:
        pass
