"""Writing values as plain JSON data, and reading them back without running any code that the data names."""

import base64
from typing import Any

import numpy as np
import torch

from reloader._errors import ReloaderTypeError, ReloaderValueError
from reloader._outputs import tree
from reloader._ranks import wire

_SCALARS = (type(None), bool, int, float, str)


def dtype_named(name: str) -> torch.dtype:
    """The torch dtype whose `str` is `name`."""
    dtype = vars(torch).get(name.removeprefix("torch."))
    if not isinstance(dtype, torch.dtype):
        raise ReloaderValueError(f"Unknown dtype {name!r}. Upgrade torch to the version that wrote it.")
    return dtype


def tensor_from_bytes(memory: "np.ndarray[Any, Any]", dtype: str, shape: list[int]) -> torch.Tensor:
    flat = torch.from_numpy(memory)
    return flat.as_strided(flat.shape, (1,)).view(dtype_named(dtype)).view(shape)  # an empty one may have any stride


def encode(value: Any, where: str) -> Any:
    """Scalars and lists stay as they are. Anything else becomes `{tag: content}`."""
    if type(value) in _SCALARS:
        return value
    if isinstance(value, torch.Tensor) and value.layout is torch.strided:
        return {"tensor": [str(value.dtype), list(value.shape), _text(wire.tensor_bytes(value).data)]}
    if isinstance(value, np.ndarray) and value.dtype == object:
        return {"objects": [list(value.shape), encode(value.ravel().tolist(), where)]}
    if isinstance(value, (np.ndarray, np.generic)) and value.dtype.names is None:
        tag = "array" if isinstance(value, np.ndarray) else "scalar"
        array = np.asarray(value)
        return {tag: [array.dtype.str, list(array.shape), _text(array.tobytes())]}
    if isinstance(value, bytes):
        return {"bytes": _text(value)}
    if isinstance(value, (set, frozenset)):
        return {"set": encode(list(value), where)}
    cls: Any = type(value)
    node = tree.container_node(cls)
    if node is None:
        raise ReloaderTypeError(
            f"Cannot store {where}: it holds a {cls.__name__}. Use tensors, arrays, numbers, strings and containers."
        )
    pairs = [[encode(key, where), encode(item, where)] for key, item in tree.children(value, node[0])]
    if node[0] in ("sequence", "tuple"):
        items = [item for _, item in pairs]
        return items if node[0] == "sequence" else {"tuple": items}
    return {"namedtuple": [str(node[1]), pairs]} if node[0] == "namedtuple" else {"dict": pairs}


def decode(data: Any) -> Any:
    """The inverse of `encode`. Dataclasses come back as dicts."""
    if isinstance(data, list):
        return [decode(item) for item in data]
    if not isinstance(data, dict):
        return data
    ((tag, content),) = data.items()
    if tag == "tensor":
        return tensor_from_bytes(np.frombuffer(base64.b64decode(content[2]), np.uint8).copy(), *content[:2])
    if tag in ("array", "scalar"):
        array = np.frombuffer(base64.b64decode(content[2]), content[0]).reshape(content[1]).copy()
        return array if tag == "array" else array[()]
    if tag == "objects":
        return np.fromiter(decode(content[1]), object, len(content[1])).reshape(content[0])
    if tag == "bytes":
        return base64.b64decode(content)
    if tag == "namedtuple":
        return tree.build((tag, content[0]), dict(decode(content[1])))
    return {"set": set, "tuple": tuple, "dict": dict}[tag](decode(content))


def _text(memory: Any) -> str:
    return base64.b64encode(memory).decode()
