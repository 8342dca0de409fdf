"""What a `DistributedLoader` needs from the loader that it shards, whether that has indices or is a stream."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch.utils.data import DistributedSampler

from reloader._loaders import Key, indices_of
from reloader._ranks import Channel
from reloader._sharding.first_batch import FirstBatchCheck
from reloader._sharding.orders import Order
from reloader._sharding.samples import SampleProbe
from reloader._sharding.shards.places import Places
from reloader._sharding.sketches import Sketch, Tally
from reloader._sharding.state import LoaderState, OrderRecord

# How many things a loss is a mean over. A tensor only if it lies on an accelerator.
Count = float | torch.Tensor
_LANES_FOR_A_LINE = 8


class BatchInfo(NamedTuple):
    """One batch on one rank."""

    # The sampler's item, or a range of positions in a stream.
    key: Key
    # False if the key may name a single sample.
    batched: bool
    # The batch's first unit.
    start: int
    # Where the epoch stands after this round.
    position: int
    # How many of its rows are no repeats. They come first.
    samples: int = 0
    # The same on all of `world` ranks. A function where it is not known until another rank has answered.
    in_round: int | Callable[[], int] = 0
    world: int = 1
    is_padding: bool = False
    # This rank takes no further step.
    last: bool = False
    # Nor does any other.
    spent: bool = False
    # Up to `position`: a drawn order's `Checksum`, or a stream's `Sketch`.
    checksum: Any = None
    # Whatever else the source needs for a state after this batch.
    trail: Any = None
    # What the user's `count` has given or raised, and a function for the sum over all ranks.
    counted: Count | Exception | None = None
    counted_in_round: Callable[[], Count] | None = None

    @property
    def indices(self) -> list[Any]:
        return indices_of(self.key, self.batched)

    @property
    def rows(self) -> int:
        if type(self.key) in (list, range, Places):
            return len(self.key)
        return len(self.indices)

    @property
    def samples_in_round(self) -> int:
        if callable(self.in_round):
            return self.in_round()
        return self.in_round


class Selection(Protocol):
    """Narrows a pass to some of its units, and may reorder them."""

    # Whether a plain shuffle may be skipped.
    any_order: bool
    # How many of a stream's batches to read.
    limit: int | None

    def arrange(self, order: Order) -> Order: ...

    def origin(self, position: int) -> int:
        """Where the unit at `position` stood before."""

    def wants(self, unit: int) -> bool:
        """Whether a stream's batch is to be kept."""

    def heads(self) -> dict[int, list[float]]:
        """The checksums of the first samples of the shards that these places are in."""

    def places_done(self) -> "np.ndarray[Any, Any]":
        """The places of the samples in `Shards` that are not to be kept, in ascending order."""


@dataclasses.dataclass(frozen=True)
class EpochSpec:
    """Everything that decides one pass's batches on one rank."""

    seed: int
    epoch: int
    rank: int
    world: int
    mode: str
    pad: bool
    # What a presharded rank adds to its seeds, to draw random numbers of its own.
    rank_salt: tuple[int, ...]
    # A state that was loaded before this pass, of whatever epoch.
    restored: LoaderState | None = None
    selection: Selection | None = None
    # Whether the batches of a round are made equal in size.
    pads_samples: bool = False
    verify: bool = True

    @property
    def resumed(self) -> LoaderState | None:
        """The restored state, if it is of this epoch."""
        if self.restored is not None and self.restored.epoch == self.epoch:
            return self.restored
        return None

    @property
    def position(self) -> int:
        return self.resumed.position if self.resumed else 0

    @property
    def trains_by_todays_rules(self) -> bool:
        """False also in an epoch that an earlier release has begun, which has to end as it would have then."""
        return self.mode == "train" and not (self.resumed is not None and self.resumed.has_earlier_rules)

    @property
    def is_spent(self) -> bool:
        return self.resumed is not None and self.resumed.spent


class Peers(NamedTuple):
    """The other ranks of a pass."""

    channel: Channel
    # The names that all ranks have for the loader, and for this pass over it.
    loader: str
    name: str
    # False if the pass may be a look on this rank alone.
    all_make_it: bool

    @property
    def lane(self) -> str:
        """A name for what belongs to the loader, which loaders that are made anew each epoch take in turn."""
        site, _, number = self.loader.partition("-")
        return f"{site} {int(number) % _LANES_FOR_A_LINE}"


class Evidence(abc.ABC):
    """What shows one pass's order. It holds no workers, so it can outlive the pass."""

    # Only an indexed source has these. The first loads single samples while the pass is open.
    probe: SampleProbe | None = None
    first_batch: FirstBatchCheck | None = None

    @abc.abstractmethod
    def record(self, info: BatchInfo | None) -> OrderRecord:
        """What a state holds that is taken after the batch `info`, or before the first."""

    @abc.abstractmethod
    def opening(self) -> object:
        """Plain data that is equal on all ranks if their orders begin alike."""

    def whole(self) -> int | Sketch | None:
        """A checksum of the whole order, where `opening` and the batches' checksums could miss a difference."""
        return None

    def data_is_steady(self) -> bool:
        """False if the dataset has changed while the order was drawn, as by a sampler that sets image sizes."""
        return True


class Reader(abc.ABC):
    """One pass's batches on this rank. After an exception it can go on with the next batch."""

    evidence: Evidence
    # Also where the pass begins in the middle.
    steps_in_whole_epoch: int | None
    # Whether all ranks must ask for each batch together.
    is_collective = False
    # The latest batch that has failed to load.
    failed: BatchInfo | None = None

    @abc.abstractmethod
    def __next__(self) -> tuple[BatchInfo, Any]: ...

    @abc.abstractmethod
    def steps(self) -> int | None:
        """How many batches it gives in all, if that is known."""

    def plan_ahead(self, steps: int) -> list[BatchInfo] | None:
        """The facts of the next `steps` batches, or None if it takes loading them to know."""
        return None

    def tally(self, at_start: bool = False) -> Tally:
        """Of the batches before this pass's first, or of all so far. Presharded ranks add theirs up."""
        return Tally()

    def commit(self) -> None:  # noqa: B027
        """The pass is more than a look."""

    def close(self) -> None:  # noqa: B027
        """Stop the workers."""


class Source(abc.ABC):
    # A copy of the user's loader, to be sharded in another way.
    pristine: Any
    presharded: bool
    # The dataset that the user's loader shows.
    dataset: Any
    batch_size: int | None
    # Whether batches follow from indices. If not, this is a stream.
    indexed: bool
    # Whether keys are the `Places` of samples in `Shards`.
    has_places = False
    # The user's `DistributedSampler`.
    split: "DistributedSampler[Any] | None" = None
    # The units in a batch, or None where a unit is a whole batch.
    units_per_batch: int | None = None
    # False if an item may be a single sample, as with `batch_size=None`.
    batched = True
    # Whether the number of samples in a batch is known, and not guessed from its shape.
    counted = True
    drop_last = False
    order_may_be_random = True
    # Whether `length` runs a sampler's own code, which needs the epoch and the seed.
    length_depends_on_epoch = False

    @property
    @abc.abstractmethod
    def loader(self) -> Any:
        """The rebuilt loader."""

    @abc.abstractmethod
    def signature(self) -> dict[str, Any]:
        """What a position depends on. A restored state must have the same."""

    @abc.abstractmethod
    def length(self, spec: EpochSpec, start: int = 0) -> int | None:
        """This rank's steps in the epoch, from unit `start` on."""

    @abc.abstractmethod
    def set_epoch(self, seed: int, epoch: int) -> None: ...

    @abc.abstractmethod
    def open(self, spec: EpochSpec, peers: Peers | None) -> Reader: ...

    @abc.abstractmethod
    def keep_epoch(self, spec: EpochSpec) -> None:
        """Give a running pass's epoch back to a dataset that another pass has sent its own."""

    def check_state(self, state: LoaderState) -> None:  # noqa: B027
        """Raise if the part of a state that only this source knows is damaged."""

    def record_before(self, spec: EpochSpec) -> OrderRecord:
        """What a state holds that is taken between passes."""
        return OrderRecord()

    def epoch_named(self) -> int | None:
        """An epoch that the user has given their own `DistributedSampler` since it was last given one."""
        return None

    @property
    def has_equal_shares(self) -> bool:
        """Whether the ranks' numbers of batches differ by one at most."""
        return not self.presharded

    @property
    def needs_consecutive_epochs(self) -> bool:
        """Whether a resume draws the earlier passes again, and finds their epochs by counting back."""
        return False

    @property
    def full_batch(self) -> int | None:
        """The size that no batch exceeds, if there is one."""
        if self.indexed or not self.counted:
            return self.units_per_batch
        return self.batch_size

    def share_to_take(self, spec: EpochSpec) -> tuple[int, int]:
        """The rank and world size by which the loader's batches are dealt. A presharded one keeps all of its own."""
        if self.presharded:
            return 0, 1
        return spec.rank, spec.world

    def for_state(self, state: LoaderState, mode: str) -> "Source":
        """This source, or the same loader sharded as it was when an earlier release wrote `state`."""
        return self

    def shuffles_whole_dataset(self) -> bool:
        """Whether each epoch is known to be a random permutation of the dataset."""
        return False
