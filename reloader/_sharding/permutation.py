"""Random orders that can be read at any position, without computing the positions before it.

Stored states depend on these exact orders, so they use only arithmetic and NumPy's frozen `RandomState`.
"""

from collections.abc import Callable

import numpy as np
import numpy.typing as npt

from reloader._random import derive_seed

Integers = npt.NDArray[np.int64]

# Up to here a table is quick to make, and a Feistel network would be visibly uneven.
_TABLE_SIZE = 1 << 16
_ROUNDS = 6


def permutation(size: int, seed: int) -> Callable[[Integers], Integers]:
    """A function from positions to their values in a uniform permutation of `range(size)`."""
    if size <= _TABLE_SIZE:
        table = np.random.RandomState([seed & 0xFFFFFFFF, seed >> 32]).permutation(size).astype(np.int64)
        return table.__getitem__
    bits = (size - 1).bit_length()
    keys = [np.uint32(derive_seed(seed, number) & 0xFFFFFFFF) for number in range(_ROUNDS)]

    def look_up(positions: Integers) -> Integers:
        values = _feistel(positions, bits, keys)
        # The network permutes a power of two. Applying it again to what lands outside keeps it one to one.
        outside = np.flatnonzero(values >= size)
        while len(outside):
            values[outside] = again = _feistel(values[outside], bits, keys)
            outside = outside[again >= size]
        return values

    return look_up


def _feistel(values: Integers, bits: int, keys: list[np.uint32]) -> Integers:
    low = bits // 2
    widths = [bits - low, low]
    halves = [(values >> low).astype(np.uint32), (values & ((1 << low) - 1)).astype(np.uint32)]
    for number, key in enumerate(keys):
        side = number % 2
        mixed = halves[1 - side] ^ key
        mixed *= np.uint32(0x9E3779B1)
        mixed ^= mixed >> np.uint32(15)
        mixed *= np.uint32(0x85EBCA6B)
        mixed >>= np.uint32(32 - widths[side])
        halves[side] ^= mixed
    return (halves[0].astype(np.int64) << low) | halves[1]


def uniform(positions: Integers, seed: int) -> npt.NDArray[np.float64]:
    """An independent number in [0, 1) for each position, by the SplitMix64 function."""
    mixed = positions.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(seed)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed ^= mixed >> np.uint64(shift)
        mixed *= np.uint64(factor)
    mixed ^= mixed >> np.uint64(31)
    return (mixed >> np.uint64(11)) * 2.0**-53
