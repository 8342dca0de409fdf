"""What puts rows in order: their dataset indices, and their places in the loader's own order."""

import array
import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from reloader._outputs.joining import Integers, inverse, placed


@dataclasses.dataclass
class Keys:
    # Integers, a list of other keys, or None for a stream.
    indices: Any
    places: Integers

    @property
    def sort_keys(self) -> Integers:
        return self.indices if isinstance(self.indices, np.ndarray) else self.places

    @classmethod
    def joined(cls, parts: list["Keys"]) -> "Keys":
        parts = [part for part in parts if len(part.places)] or parts
        indices: Any = [part.indices for part in parts]
        if any(isinstance(each, list) for each in indices):
            indices = [key for each in indices for key in (each if isinstance(each, list) else each.tolist())]
        else:
            indices = None if indices[0] is None else np.concatenate(indices)
        return cls(indices, np.concatenate([part.places for part in parts]))

    def narrowed(self) -> "Keys":
        """In 32 bits where they fit. Beside narrow rows, the keys' copies are much of the peak memory."""
        return Keys(_narrowed(self.indices), _narrowed(self.places))

    def destinations(self) -> Integers | None:
        """Where each row goes, by key, then by place, then as they stand. None if they are in that order."""
        keys = self.sort_keys
        if (keys[1:] > keys[:-1]).all():
            return None
        lowest = keys.min()
        if keys.max() - lowest == len(keys) - 1:  # usually each index is there once, and needs no sorting
            destinations = keys - lowest if lowest else keys
            taken = np.zeros(len(keys), bool)
            taken[destinations] = True
            if taken.all():
                return destinations
        return inverse(np.lexsort((self.places, keys)))

    def moved(self, destinations: Integers | None) -> "Keys":
        places = placed(self.places, destinations)
        if self.indices is None:
            return Keys(None, places)
        return Keys(placed(self.indices, destinations), places)

    def public(self, destinations: Integers | None) -> Any:
        """`Predictions.indices`."""
        if self.indices is None:
            return torch.arange(len(self.places), device="cpu")
        indices = placed(self.indices, destinations)
        if isinstance(indices, list):
            return indices
        return torch.from_numpy(indices.astype(np.int64, copy=False))


def _narrowed(keys: Any) -> Any:
    if isinstance(keys, np.ndarray) and keys.min(initial=0) >= 0 and keys.max(initial=0) < 1 << 31:
        return keys.astype(np.int32)
    return keys


class KeyLog:
    """Collects keys batch by batch.

    A batch's `start` is its first sample's position if `per_sample`, and else its own. Ranks that each count their own
    positions give `world` and `rank`, and take turns in the common order.
    """

    def __init__(self, indexed: bool, per_sample: bool, world: int, rank: int) -> None:
        self.indexed = indexed
        self._per_sample = per_sample
        self._world = world
        self._rank = rank
        # From positions in this pass to those in the loader's own order.
        self.origins: Callable[[Integers], Integers] = lambda positions: positions
        self._clear()

    def _clear(self) -> None:
        self._indices: Any = array.array("q")
        self._starts = array.array("q")
        self._sizes = array.array("q")

    def add(self, indices: list[Any] | None, start: int | list[int], size: int) -> None:
        """`start` may be a list with each row's own position."""
        if isinstance(start, list):
            self._starts.fromlist(start)
            self._sizes.fromlist([1] * size)
        else:
            self._starts.append(start)
            self._sizes.append(size)
        if indices is None:
            return
        try:
            self._indices.fromlist(indices)
        except (TypeError, OverflowError):
            self._indices = [*self._indices, *indices]
        except AttributeError:  # it is a list already
            self._indices += indices

    def take(self) -> Keys:
        starts = np.array(self._starts, np.int64)
        sizes = np.array(self._sizes, np.int64)
        if self._per_sample:
            positions = np.repeat(starts - (np.cumsum(sizes) - sizes), sizes)
            positions += np.arange(len(positions))
        else:
            positions = np.repeat(starts, sizes)
        indices = self._indices if isinstance(self._indices, list) else np.asarray(self._indices, np.int64)
        self._clear()
        places = self.origins(positions)
        if self._world > 1:
            places = places * self._world + self._rank
        return Keys(indices if self.indexed else None, places)
