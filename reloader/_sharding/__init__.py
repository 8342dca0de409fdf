"""Sharding a loader over ranks, epoch by epoch, and resuming it. Only this package knows the state's format.

`predict` and the frameworks' adapters use one interface. `sharder_of(loader)` gives the `Sharder`,
`EpochIterator(sharder)` opens an epoch and gives batches with their `BatchInfo`, and `sharder.state_at(mark)` is the
state after a given batch. A loop that takes batches before it uses them says which one it is at, as a `Driver`.
"""

from reloader._sharding.cursor import Mark, Progress
from reloader._sharding.digests import hash_contents
from reloader._sharding.distribute import distribute, is_loader, make_sharder
from reloader._sharding.iterator import EpochIterator
from reloader._sharding.loader import CALLER_CHECKS, DistributedLoader, sharder_of
from reloader._sharding.options import Placement, whole_number
from reloader._sharding.orders import Order
from reloader._sharding.padding import without_repeats
from reloader._sharding.samples import SampleProbe
from reloader._sharding.sharder import Driver, Sharder
from reloader._sharding.shards.dataset import Shards
from reloader._sharding.shards.places import ENDS_SHARD
from reloader._sharding.source import BatchInfo, Source
from reloader._sharding.state import FORMAT, LoaderState
from reloader._sharding.summaries import batches_differ, summarize
from reloader._sharding.weights import WindowWeights
from reloader._sharding.windows import Window, Windows
from reloader._sharding.workers import auto_add_worker_init_fn

__all__ = [
    "CALLER_CHECKS",
    "ENDS_SHARD",
    "FORMAT",
    "BatchInfo",
    "DistributedLoader",
    "Driver",
    "EpochIterator",
    "LoaderState",
    "Mark",
    "Order",
    "Placement",
    "Progress",
    "SampleProbe",
    "Sharder",
    "Shards",
    "Source",
    "Window",
    "WindowWeights",
    "Windows",
    "auto_add_worker_init_fn",
    "batches_differ",
    "distribute",
    "hash_contents",
    "is_loader",
    "make_sharder",
    "sharder_of",
    "summarize",
    "whole_number",
    "without_repeats",
]
