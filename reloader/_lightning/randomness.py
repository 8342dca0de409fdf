"""The random numbers that training draws: keeping other code from them, and collecting them for a checkpoint."""

import contextlib
import random
from typing import Any

import numpy as np
import torch

from reloader._random import RandomState, derive_seed, random_states, seed_globals
from reloader._ranks import Channel, wait_until

# What `random_states` gives.
PlainState = dict[str, Any]
# A checkpoint may be saved for an exception on one rank alone, so the others are waited for only this long.
_PATIENCE = 30.0
_PATIENCE_AFTER_AN_ERROR = 1.0
_DRAW_BELOW = 2**31 - 1


class Detour:
    """From now until `close`, the global generators give other numbers than those that training goes on with.

    It is for code that a resumed run skips, repeats or calls at another time.
    """

    def __init__(self, moment: str, keeps_seeding: bool) -> None:
        """With `keeps_seeding`, code that seeds torch on the way decides what training draws next."""
        self._before = RandomState()
        self._keeps_seeding = keeps_seeding
        _branch_off(moment)
        self._own_seed = torch.initial_seed()

    def state_of_training(self) -> RandomState | None:
        """What training will go on from. None stands for the generators as they are."""
        if self._keeps_seeding and torch.initial_seed() != self._own_seed:
            return None
        return self._before

    def close(self) -> None:
        state = self.state_of_training()
        if state is not None:
            state.restore()


def _branch_off(moment: str) -> None:
    """Seed each generator from its own next number, so that those stay alike that are alike on all ranks."""
    from_torch = int(torch.randint(_DRAW_BELOW, (), device="cpu"))
    from_numpy = int(np.random.randint(_DRAW_BELOW))
    from_python = random.randrange(_DRAW_BELOW)
    seed_globals(derive_seed(from_torch, moment, "torch"))
    np.random.seed(derive_seed(from_numpy, moment, "numpy") >> 32)
    random.seed(derive_seed(from_python, moment, "python"))


def states_of_all_ranks(
    channel: Channel, state: RandomState | None, moment: object, waits: bool
) -> list[PlainState | None]:
    """As plain data, of `state` or of now. Ranks other than 0 know only their own, and give None for the rest."""
    with RandomState():
        if state is not None:
            state.restore()
        own = random_states()
    found: list[PlainState | None] = [None] * channel.size
    found[channel.rank] = own
    if not channel.connected:
        return found
    board = channel.session.board
    names = [f"random state {rank}" for rank in range(channel.size)]

    def have_all() -> bool:
        for rank in [rank for rank, state in enumerate(found) if state is None]:
            note = board.read(names[rank])
            if note is None or note[0] != moment:
                return False
            found[rank] = note[1]
        return True

    with contextlib.suppress(RuntimeError):  # the store may be gone
        board.post(names[channel.rank], [moment, own])
        if channel.rank == 0:
            wait_until(have_all, _PATIENCE if waits else _PATIENCE_AFTER_AN_ERROR)
    return found
