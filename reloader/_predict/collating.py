"""Watching a `collate_fn`, which may drop samples or change their order."""

import copy
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from reloader._errors import ReloaderValueError
from reloader._loaders import length, private_copy
from reloader._outputs import tree
from reloader._random import RandomState
from reloader._sharding import hash_contents

# So many batches are searched for one whose samples differ in size, as a `collate_fn` would sort them by.
_MOST_SEARCHED = 64
# A longer list holds samples or tokens.
_MOST_FIELDS = 16
_GO_ON = "To go on regardless, pass verify=False."


@dataclasses.dataclass(frozen=True)
class Missing:
    """The places in a batch of the samples that were None. It is no tuple, so that pinning leaves it alone."""

    places: list[int]


class Incomplete(NamedTuple):
    # None if no sample was left.
    batch: Any
    missing: Missing


class WatchedCollate:
    def __init__(self, collate: Callable[[Any], Any], tells_of_missing: bool, verify: bool) -> None:
        self._collate = collate
        self._tells_of_missing = tells_of_missing
        self._verify = verify
        self._searches_left = _MOST_SEARCHED if verify else 0

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._collate, name)

    def __call__(self, samples: Any) -> Any:
        if type(samples) is not list:
            return self._collate(samples)
        missing = [place for place, sample in enumerate(samples) if sample is None]
        if self._searches_left and len(samples) > 1 and not missing:
            self._search(samples)
        if self._verify and 0 < len(missing) < len(samples) and self._refills(samples, missing):
            raise ReloaderValueError(
                "The loader's collate_fn puts other samples in place of those that are None, so rows would stand under "
                f"wrong indices. Let it only drop them. {_GO_ON}"
            )
        if not (missing and self._tells_of_missing):
            return self._collate(samples)
        return Incomplete(self._collate(samples) if len(missing) < len(samples) else None, Missing(missing))

    def _search(self, samples: list[Any]) -> None:
        is_first = self._searches_left == _MOST_SEARCHED
        vary = len({_sizes(sample) for sample in samples}) > 1
        self._searches_left = 0 if vary else self._searches_left - 1
        if (is_first or vary) and self._reorders(samples):
            raise ReloaderValueError(
                "The loader's collate_fn changes the order of its samples, so rows would stand under wrong indices. "
                "Leave the sorting out, with enforce_sorted=False for packed sequences. To batch by length, pass "
                f"sort_by= to predict. {_GO_ON}"
            )

    def _reorders(self, samples: list[Any]) -> bool:
        """Reversed samples should give reversed rows."""
        forwards = self._columns_of(samples)
        backwards = self._columns_of(samples[::-1])
        pairs = {path: (rows, backwards.get(path, [])[::-1]) for path, rows in forwards.items() if len(set(rows)) > 1}
        if any(rows == other for path, (rows, other) in pairs.items() if path[-1] != "items"):
            return False
        moved = [path for path, (rows, other) in pairs.items() if rows != other and sorted(rows) == sorted(other)]
        if not moved:
            return False
        # Offsets, noise and row numbers follow the place and not the sample, and so vary among equal samples too.
        alike = self._columns_of(samples[:1] * len(samples))
        return any(len(set(alike.get(path, []))) == 1 for path in moved)

    def _refills(self, samples: list[Any], missing: list[int]) -> bool:
        """Whether the batch is full, by repeats or by rows that have moved up. A placeholder in its place is right."""
        full = self._columns_of(samples)
        kept = [place for place in range(len(samples)) if place not in missing]
        alone = self._columns_of([samples[place] for place in kept]) if full else {}
        pairs = [(rows, alone[path]) for path, rows in full.items() if path in alone and len(set(rows)) > 1]
        if any([rows[place] for place in kept] != own == rows[: len(kept)] for rows, own in pairs):
            return True
        return bool(pairs) and all(rows[place] in own for rows, own in pairs for place in missing)

    def _columns_of(self, samples: list[Any]) -> dict[tree.Path, list[str]]:
        """A hash of each row, for those parts of the batch that may have one a sample."""
        try:
            with RandomState():
                batch = private_copy(self._collate, share_data=True)(copy.deepcopy(samples))
            return {path: list(map(hash_contents, rows)) for path, rows in _columns(batch, len(samples), ())}
        except Exception:  # they cannot be copied, or the batch itself will show the error
            return {}


def _columns(value: Any, size: int, path: tree.Path) -> Iterator[tuple[tree.Path, Any]]:
    if isinstance(value, (torch.Tensor, np.ndarray)):
        for axis in (0, 1):
            if value.shape[axis : axis + 1] == (size,):
                yield (*path, axis), value.swapaxes(0, axis)
        return
    if type(value) in (list, tuple) and len(value) == size:
        yield (*path, "items"), value
    node = tree.container_node(type(value))
    if node is not None and not (isinstance(value, (list, tuple)) and len(value) > _MOST_FIELDS):
        for key, part in tree.children(value, node[0]):
            yield from _columns(part, size, (*path, key))


def _sizes(sample: object) -> tuple[Any, ...]:
    parts: Any = [sample]
    if isinstance(sample, dict):
        parts = sample.values()
    elif isinstance(sample, (list, tuple)) and len(sample) <= _MOST_FIELDS:
        parts = sample
    return tuple(getattr(part, "shape", None) or length(part) for part in parts)
