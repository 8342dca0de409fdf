"""The ranks of a job, and the package's own channel between them. Only this package knows `torch.distributed`."""

from reloader._ranks import wire
from reloader._ranks.board import Board, wait_until
from reloader._ranks.callers import users_lines
from reloader._ranks.channel import ALONE, Channel, Group, process_group
from reloader._ranks.failures import Failure, is_shared, require_same, shared
from reloader._ranks.launcher import (
    global_rank,
    has_group,
    is_fully_sharded,
    launch,
    own_device,
    start_group_if_launched,
)
from reloader._ranks.session import Session, in_main_thread

__all__ = [
    "ALONE",
    "Board",
    "Channel",
    "Failure",
    "Group",
    "Session",
    "global_rank",
    "has_group",
    "in_main_thread",
    "is_fully_sharded",
    "is_shared",
    "launch",
    "own_device",
    "process_group",
    "require_same",
    "shared",
    "start_group_if_launched",
    "users_lines",
    "wait_until",
    "wire",
]
