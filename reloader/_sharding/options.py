"""The arguments of `distribute`, and the rank and world size that they lead to."""

import dataclasses
import numbers
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from torch.utils.data import DistributedSampler

from reloader._errors import ReloaderRuntimeError, ReloaderTypeError, ReloaderValueError
from reloader._ranks import ALONE, Channel, has_group, launch

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class Placement(NamedTuple):
    """Which share this process takes, and whom it can talk to."""

    rank: int
    world: int
    channel: Channel


@dataclasses.dataclass(frozen=True)
class GroupHandle:
    """A process group, which copies share and pickles lose."""

    handle: "ProcessGroup | None"

    def __deepcopy__(self, memo: object) -> "GroupHandle":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return GroupHandle, (None,)


@dataclasses.dataclass(frozen=True)
class Options:
    mode: str
    seed: int | None = None
    rank: int | None = None
    world_size: int | None = None
    group: GroupHandle | None = None
    presharded: bool | None = None
    pad: bool | str | None = None
    count: Callable[[Any], Any] | None = None
    verify: bool = True
    # Called with a `collate_fn` of the user's, and with whether torch's code alone gets its batches. Gives another.
    watch_collate: Callable[[Any, bool], Any] | None = None
    # The rank and world size of the loader's own `DistributedSampler`.
    split: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        for name, least in (("seed", None), ("rank", 0), ("world_size", 1)):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, whole_number(getattr(self, name), name, least))
        for name in ("presharded", "verify"):
            if getattr(self, name) not in (None, True, False):
                raise ReloaderValueError(f"{name} must be True, False or None, but is {getattr(self, name)!r}.")
        if self.pad not in (None, True, False, "samples"):
            raise ReloaderValueError(f"pad must be True, False, None or 'samples', but is {self.pad!r}.")
        if self.count is not None and not callable(self.count):
            raise ReloaderTypeError(f"count must be a function of the batch, but is {self.count!r}.")

    @property
    def pads(self) -> bool:
        if self.pad is None:
            return self.mode == "train"
        return bool(self.pad)

    @property
    def process_group(self) -> "ProcessGroup | None":
        return None if self.group is None else self.group.handle

    def with_sampler(self, sampler: "DistributedSampler[Any]") -> "Options":
        """These options and those of a `DistributedSampler`."""
        seed = getattr(sampler, "seed", self.seed)
        theirs = {"rank": sampler.rank, "world_size": sampler.num_replicas, "seed": seed, "presharded": True}
        for name, value in theirs.items():
            if getattr(self, name) not in (None, value):
                raise ReloaderValueError(
                    f"{name}={getattr(self, name)} conflicts with the loader's DistributedSampler, which means "
                    f"{name}={value}. Leave out the argument, or the sampler."
                )
        return dataclasses.replace(self, split=(sampler.rank, sampler.num_replicas), seed=seed)

    @property
    def draws_its_seed(self) -> bool:
        return self.seed is None and self.rank is None and self.group is None

    @property
    def works_alone(self) -> bool:
        return self.rank is not None or self.world_size == 1

    def _group(self) -> Channel:
        if self.group is not None and self.group.handle is None:
            raise ReloaderRuntimeError(
                "This loader's process group did not survive pickling. Call distribute(loader, mode, group=...) again."
            )
        return Channel.of(self.process_group)

    def placement(self, reading: bool = False) -> Placement:
        """Where this process stands now. Before its group starts it counts as alone, but may not be `reading`."""
        group = self._group()
        rank, world = self._share(group, reading)
        if rank >= world:
            raise ReloaderValueError(f"rank={rank} is outside a world of {world}. Pass 0 <= rank < world_size.")
        if self.group is not None and (rank, world) != (group.rank, group.size):
            raise ReloaderValueError(
                f"Rank {rank} of {world} conflicts with the given group, where this is rank {group.rank} of "
                f"{group.size}. Leave out one of them."
            )
        if self.works_alone or group.size != world:
            return Placement(rank, world, ALONE)
        return Placement(rank, world, group)

    def _share(self, group: Channel, reading: bool) -> tuple[int, int]:
        if self.split is not None:
            return self.split
        if self.works_alone and has_group():
            return self.rank or 0, self.world_size or group.size
        if self.works_alone:
            return self.rank or 0, self.world_size or launch().world_size
        if has_group() and self.world_size not in (None, group.size):
            raise ReloaderValueError(
                f"world_size={self.world_size}, but the process group has {group.size} ranks. Pass rank= too, or the "
                "data-parallel group=."
            )
        if reading and not has_group() and (announced := self.world_size or launch().world_size) > 1:
            raise ReloaderRuntimeError(
                f"This job has {announced} ranks but no process group, so every rank would read all the data. Call "
                "torch.distributed.init_process_group() first, or pass rank= and world_size= to distribute."
            )
        return group.rank, group.size


def whole_number(value: object, name: str, least: int | None = 0) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or (least is not None and int(value) < least):
        limit = "" if least is None else f", {least} or more"
        raise ReloaderValueError(f"{name} must be a whole number{limit}, but is {value!r}.")
    return int(value)
