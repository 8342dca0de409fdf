"""What a sampler of the user's own carries from one pass to the next, so that a state can bring it back."""

import copy
import dataclasses
import functools
import json
import zlib
from typing import Any

import torch

from reloader._errors import ReloaderRuntimeError
from reloader._loaders import (
    generator_state,
    has_method,
    held_iterators,
    holds_running_generator,
    marks,
    own_generators,
    set_generator_state,
    with_method,
)
from reloader._outputs import plain
from reloader._sharding.digests import hash_contents


@dataclasses.dataclass(frozen=True)
class Memory:
    """A sampler just before a pass is drawn from it."""

    # What each part's `state_dict` gave, or None where that raised.
    own_states: list[Any]
    generators: list[Any]
    # The passes drawn before, if those have left more behind than these states hold. Otherwise 0.
    passes: int
    # How many units the latest of them drew, if it did not reach its end.
    broken_off_at: int | None
    # A hash of what the sampler looked like after that pass, if that can be seen.
    marks: int | None

    @functools.cached_property
    def stored_states(self) -> list[Any] | None:
        if all(state is None for state in self.own_states):
            return None
        return plain.encode(self.own_states, "the sampler's state")

    @functools.cached_property
    def stored(self) -> str | None:
        if not (self.generators or self.passes):
            return None
        generators = plain.encode(self.generators, "the sampler's generator")
        stored = {
            "generators": generators,
            "passes": self.passes,
            "broken_off_at": self.broken_off_at,
            "marks": self.marks,
        }
        return json.dumps(stored)


class SamplerInspector:
    """Reads a sampler's states, generators and marks, and loads the first two. It never enters the dataset."""

    def __init__(self, sampler: object, dataset: object) -> None:
        self._sampler = sampler
        self._skip = [dataset]
        self.is_opaque = holds_running_generator(sampler, self._skip)

    def generators(self) -> list[Any]:
        return own_generators([self._sampler], self._skip)

    def iterators(self) -> list[object]:
        return held_iterators(self._sampler, self._skip)

    def generator_states(self) -> list[Any]:
        return list(map(generator_state, self.generators()))

    def load_generators(self, states: list[Any]) -> None:
        generators = self.generators()
        if len(generators) == len(states):  # otherwise it is another sampler, which the order will show
            for generator, state in zip(generators, states):
                set_generator_state(generator, state)

    def marks(self, with_generators: bool) -> int:
        found = marks(self._sampler, self._skip)
        if with_generators:
            found.append(hash_contents(self.generator_states()))
        return zlib.crc32(repr(found).encode())

    def _stateful(self) -> list[Any]:
        found = with_method("state_dict", [self._sampler], self._skip)
        return [obj for obj in found if has_method(obj, "load_state_dict") and not isinstance(obj, torch.nn.Module)]

    def _outermost_stateful(self) -> list[Any]:
        """Each answers for what is inside it, which may come and go as it is iterated."""
        found = self._stateful()
        inner = {id(part) for obj in found for part in with_method("state_dict", [obj], self._skip) if part is not obj}
        return [obj for obj in found if id(obj) not in inner] or found[-1:]

    def own_states(self) -> list[Any]:
        """A part that cannot give its state is brought back by drawing again, like one that has none."""
        states = []
        for part in self._outermost_stateful():
            try:
                states.append(copy.deepcopy(part.state_dict()))
            except Exception:
                states.append(None)
        return states

    def load_own_states(self, stored: list[Any]) -> None:
        parts = self._outermost_stateful()
        if len(stored) > len(parts):  # format 1 holds the inner ones' states too
            parts = self._stateful()
        for part, state in zip(parts, stored):
            if state is not None:
                try:
                    part.load_state_dict(plain.decode(state))
                except Exception as error:
                    raise ReloaderRuntimeError(
                        f"Cannot resume: {type(part).__name__}.load_state_dict raised {error!r}. Build the sampler as "
                        "it was when the state was saved."
                    ) from error
