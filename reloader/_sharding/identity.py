"""How a rank names a loader, and what all ranks then know it by.

Rank 0 may make loaders alone, so counting them would not do. A loader is named after the lines of the user's code that
led to `distribute`.
"""

import collections
from typing import NamedTuple

import torch

from reloader._random import derive_seed
from reloader._ranks import users_lines

_made: "collections.Counter[str]" = collections.Counter()


class LoaderName(NamedTuple):
    # Its mode and kind of source.
    kind: str
    # A hash of its length and the lines that made it, and how many such loaders they have made.
    site: str
    number: int

    @classmethod
    def new(cls, kind: str, size: int | None) -> "LoaderName":
        site = f"{derive_seed(kind, str(size), *users_lines()):016x}"
        _made[site] += 1
        return cls(kind, site, _made[site])

    def has_been_made_here(self, loader_id: str) -> bool:
        """Whether this rank has made as many loaders from these lines as it takes to get the name `loader_id`."""
        return int(loader_id.partition("-")[2]) <= _made[self.site]

    def __str__(self) -> str:
        return f"{self.site}-{self.number}"


class Identity(NamedTuple):
    """A loader as all ranks know it."""

    # Rank 0's name for it.
    id: str
    kind: str
    seed: int
    # Rank 0's `torch.initial_seed()`.
    initial_seed: int

    @classmethod
    def own(cls, name: LoaderName, seed: int) -> "Identity":
        return cls(str(name), name.kind, seed, torch.initial_seed())
