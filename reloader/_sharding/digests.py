"""Short hashes that show whether two ranks, or two runs, see the same data. Stored states depend on them."""

import contextlib
import hashlib
import re
import struct
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from reloader._loaders import Key, attributes, indices_of, is_batch
from reloader._ranks import wire

_DEPTH = 8
_SCALARS = (str, bytes, int, float)
_ADDRESS = re.compile(" at 0x[0-9a-f]+")
_END_OF_BATCH = b"]"


class Checksum(NamedTuple):
    """Of an order's first units. It comes out the same however they are cut into pieces."""

    units: int = 0
    value: int = 0

    def extended(self, keys: list[Key]) -> "Checksum":
        return Checksum(self.units + len(keys), zlib.crc32(_keys_bytes(keys), self.value))


def _keys_bytes(keys: list[Key]) -> bytes:
    if keys and isinstance(keys[0], (int, np.integer)):
        with contextlib.suppress(struct.error, TypeError):
            return struct.pack(f"<{len(keys)}q", *keys)
    return b"".join(map(_key_bytes, keys))


def _key_bytes(key: Key) -> bytes:
    if type(key) is list:
        return _keys_bytes(key) + _END_OF_BATCH
    if is_batch(key):
        indices = indices_of(key, batched=True)
        if not (indices and indices[0] is key):
            return _key_bytes(indices)
    try:
        return struct.pack("<q", key)
    except (struct.error, TypeError):
        return _identity(key).encode()


def _identity(key: Key) -> str:
    """What tells a key from others. An object's `repr` may hold its address, and its other attributes the rank."""
    own = attributes(key)
    if "id" in own:
        return repr(own["id"])
    if repr(key) == object.__repr__(key):
        return hash_contents(key)
    return _ADDRESS.sub("", repr(key))


def hash_keys(keys: list[Key]) -> str:
    """A hash of a sampler's items."""
    text = repr([key if type(key) is int else _listed(key) for key in keys])
    return hashlib.blake2b(_ADDRESS.sub("", text).encode(), digest_size=8).hexdigest()


def _listed(key: Key) -> list[Any]:
    if isinstance(key, (list, range, slice, torch.Tensor, np.ndarray, np.generic)):
        return indices_of(key, batched=False)
    return [key]


def hash_contents(data: object) -> str:
    """A hash of the tensors, arrays, strings and numbers in `data`, and in the attributes of its other objects."""
    digest = hashlib.sha256()
    for _, leaf in leaves(data):
        digest.update(_leaf_bytes(leaf))
    return digest.hexdigest()[:16]


def _leaf_bytes(leaf: object) -> bytes | memoryview:
    if isinstance(leaf, torch.Tensor):
        if leaf.is_quantized:
            leaf = leaf.int_repr()
        return wire.tensor_bytes(leaf).data
    if isinstance(leaf, (np.ndarray, np.generic)):
        return leaf.tobytes()
    return repr(leaf).encode()


def leaves(data: object) -> Iterator[tuple[str, Any]]:
    """The path and value of each dense tensor, array, string and number in a sample or a batch."""
    return _leaves(data, "", _DEPTH, set())


def _leaves(value: object, path: str, depth: int, seen: set[int]) -> Iterator[tuple[str, Any]]:
    if isinstance(value, torch.Tensor):
        if value.layout is torch.strided and not (value.is_nested or value.is_meta or is_lazy(value)):
            yield path, value
    elif isinstance(value, _SCALARS) or (isinstance(value, (np.ndarray, np.generic)) and not value.dtype.hasobject):
        yield path, value
    elif depth and id(value) not in seen:
        seen.add(id(value))
        for name, part in _named_parts(value):
            yield from _leaves(part, f"{path}[{name!r}]", depth - 1, seen)


def _named_parts(value: object) -> Iterable[tuple[object, object]]:
    if isinstance(value, (list, tuple)):
        return enumerate(value)
    if isinstance(value, dict):
        return value.items()
    return attributes(value).items()
