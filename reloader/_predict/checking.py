"""Computing a stored batch again, to see that a resumed job is the one that was begun."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from reloader._outputs import another_job, plain, tree
from reloader._predict.selection import StoredBatch
from reloader._ranks import Channel, shared
from reloader._sharding import batches_differ, summarize

# As a part of the values' size. It allows for TF32, and for another order of additions.
_ROUNDING = 3e-3
_ROUNDING_OF_HALVES = 5e-2
# Rounding may tip a few labels over.
_OTHER_LABELS = 0.01
_GO_ON = "(verify=False goes on regardless)"

Columns = dict[tree.Path, Any]


def check_stored_batch(
    channel: Channel,
    stored: StoredBatch | None,
    batch: Any,
    columns: Columns,
    again: Callable[[bool], Columns],
    is_nondeterministic: Callable[[], bool],
) -> None:
    """Called by all ranks at their first step, with `stored` where that is a stored batch.

    `again(with_other_seed)` runs the model once more. All ranks do so together, since the model may communicate.
    `is_nondeterministic()` says whether the batch's samples differ between two loads.
    """
    problem = None if stored is None else _difference(stored, batch, columns)
    if problem is not None and is_nondeterministic():
        problem = None
    if not any(channel.exchange(problem is not None)):
        return
    repeated = again(False)
    reseeded = again(True)
    if stored is not None and problem is not None and problem.startswith("output"):
        unsteady = _differing(columns, repeated)
        if not stored.has_the_same_seed:
            unsteady += _differing(columns, reseeded)
        problem = _difference(stored, batch, {path: each for path, each in columns.items() if path not in unsteady})
    own = None
    if stored is not None and problem is not None:
        own = stored.part.parent, problem
    for directory, found in filter(None, channel.exchange(own)):
        raise shared(another_job(directory, f"computed again, a stored batch's {found} {_GO_ON}"))


def _difference(stored: StoredBatch, batch: Any, columns: Columns) -> str | None:
    if stored.input is not None and batches_differ(stored.input, summarize(batch)):
        return "input is another"
    old = stored.columns()
    if not stored.is_batched_alike:  # an output may be padded to the longest in its batch
        old = {path: column for path, column in old.items() if _shapes(column) == _shapes(columns.get(path))}
    paths = _differing(old, columns)
    return f"{tree.show(paths[0])} has other values" if paths else None


def _differing(one: Columns, other: Columns) -> list[tree.Path]:
    return [path for path in one if path in other and not _are_close(_leaves(one[path]), _leaves(other[path]))]


def _leaves(column: Any) -> list[Any]:
    """As they come back from disk."""
    if type(column) is list:
        column = plain.decode(plain.encode(column, "the output"))
    return list(tree.leaves(column))


def _shapes(column: Any) -> list[Any]:
    return [getattr(leaf, "shape", None) for leaf in _leaves(column)]


def _are_close(one: list[Any], other: list[Any]) -> bool:
    return len(one) == len(other) and all(map(_is_close, one, other))


def _tolerance_for(values: Any) -> float:
    """Floats that half precision holds exactly were probably computed in it, unless they are whole numbers."""
    if not (isinstance(values, torch.Tensor) and values.is_floating_point()):
        return _ROUNDING
    fits_half = values.element_size() < 4 or torch.equal(values, values.bfloat16().to(values.dtype))
    if fits_half and not torch.equal(values.double(), values.double().round()):
        return _ROUNDING_OF_HALVES
    return _ROUNDING


def _as_array(values: Any) -> "np.ndarray[Any, Any]":
    if isinstance(values, torch.Tensor) and values.is_floating_point():
        values = values.double()
    return np.asarray(values)


def _is_close(one: Any, other: Any) -> bool:
    tolerance = _tolerance_for(one)
    one = _as_array(one)
    other = _as_array(other)
    if one.shape != other.shape:
        return False
    if one.dtype.kind not in "fc" or other.dtype.kind not in "fc":
        return not one.size or np.mean(one != other) <= _OTHER_LABELS
    finite = np.isfinite(one)
    if not np.array_equal(finite, np.isfinite(other)):
        return False
    return bool(np.linalg.norm(one[finite] - other[finite]) <= tolerance * np.linalg.norm(one[finite]) + 1e-6)
