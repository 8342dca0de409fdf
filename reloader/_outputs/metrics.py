"""Decorators that convert a metric function's inputs and reduce its outputs over the ranks."""

import functools
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from reloader._errors import ReloaderTypeError
from reloader._outputs import tree
from reloader._outputs.reduce import Op, reduce_op_name, reduce_result
from reloader._ranks import Group

Function = Callable[..., Any]


def sync_ddp(group: "Group | None" = None, reduce_op: Op = "sum") -> Callable[[Function], Function]:
    """Decorate a function so that its outputs are reduced over the ranks, as by `all_reduce`.

    >>> @sync_ddp(reduce_op="max")
    ... def longest(texts):
    ...     return max(map(len, texts))
    >>> longest(["a", "abc"])
    3

    If the function raises on one rank, the call raises on all.

    Args:
        group: The process group or one-dimensional `DeviceMesh`, by default the whole job.
        reduce_op: "sum", "mean" (or "avg"), "min", "max" or a `ReduceOp`.
    """
    return _decorator(group, reduce_op, lambda inputs: inputs, lambda outputs, _: outputs)


def tensor_metric(group: "Group | None" = None, reduce_op: Op = "sum") -> Callable[[Function], Function]:
    """Like `sync_ddp`, with nested arrays and numbers passed in as tensors, and the output made one tensor.

    >>> @tensor_metric()
    ... def correct(guess, truth):
    ...     return int((guess == truth).sum())
    >>> correct(np.array([1, 2]), np.array([1, 3]))
    tensor(1)

    Args:
        group: The process group or one-dimensional `DeviceMesh`, by default the whole job.
        reduce_op: "sum", "mean" (or "avg"), "min", "max" or a `ReduceOp`.
    """
    return _decorator(group, reduce_op, _tensor_inputs, _one_tensor)


def tensor_collection_metric(group: "Group | None" = None, reduce_op: Op = "sum") -> Callable[[Function], Function]:
    """Like `tensor_metric`, for a function that returns a collection: each number or array in it becomes a tensor.

    Args:
        group: The process group or one-dimensional `DeviceMesh`, by default the whole job.
        reduce_op: "sum", "mean" (or "avg"), "min", "max" or a `ReduceOp`.
    """
    return _decorator(group, reduce_op, _tensor_inputs, _to_tensors)


def numpy_metric(group: "Group | None" = None, reduce_op: Op = "sum") -> Callable[[Function], Function]:
    """Like `tensor_metric`, with the inputs passed in as NumPy arrays.

    Args:
        group: The process group or one-dimensional `DeviceMesh`, by default the whole job.
        reduce_op: "sum", "mean" (or "avg"), "min", "max" or a `ReduceOp`.
    """
    return _decorator(group, reduce_op, lambda inputs: _converted(inputs, _to_array), _to_tensors)


def _decorator(group: Any, op: Op, convert_inputs: Function, convert_output: Function) -> Any:
    if callable(group):  # used without parentheses
        return _decorator(None, op, convert_inputs, convert_output)(group)
    reduce_op_name(op)

    def decorate(function: Function) -> Function:
        call = f"the metric {getattr(function, '__name__', type(function).__name__)}"

        @functools.wraps(function)
        def reduced(*args: Any, **kwargs: Any) -> Any:
            def run() -> Any:
                new_args, new_kwargs = convert_inputs((args, kwargs))
                return convert_output(function(*new_args, **new_kwargs), (args, kwargs))

            return reduce_result(call, run, op, None, group)

        return reduced

    return decorate


def _is_numeric(leaf: Any) -> bool:
    if isinstance(leaf, (np.ndarray, np.generic)):
        return leaf.dtype.kind in "biufc"
    return isinstance(leaf, numbers.Number)


def _converted(value: Any, convert: Function) -> Any:
    """Inputs with `convert` applied to each leaf. A list of numbers is one array, and a flag stays a flag."""
    cls: Any = type(value)
    node = tree.container_node(cls)
    if cls is list and value and all(isinstance(item, numbers.Number) for item in value):
        return convert(np.array(value))
    if node is None:
        return value if cls is bool else convert(value)
    return tree.build(node, {key: _converted(part, convert) for key, part in tree.children(value, node[0])})


def _tensor_inputs(inputs: Any) -> Any:
    return _converted(inputs, functools.partial(_to_tensor, device=tree.device_of(inputs)))


def _to_tensors(outputs: Any, inputs: Any) -> Any:
    return tree.map_leaves(outputs, functools.partial(_to_tensor, device=tree.device_of(inputs)))


def _to_tensor(leaf: Any, device: torch.device | None) -> Any:
    if not _is_numeric(leaf):
        return leaf
    tensor = torch.as_tensor(leaf.copy() if isinstance(leaf, np.ndarray) else leaf, device="cpu")
    return tensor if device is None else tree.moved(tensor, device)


def _to_array(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return (leaf.float() if leaf.dtype is torch.bfloat16 else leaf).numpy(force=True)
    return np.asarray(leaf) if _is_numeric(leaf) else leaf


def _one_tensor(output: Any, inputs: Any) -> torch.Tensor:
    output = _to_tensors(output, inputs)
    if not isinstance(output, torch.Tensor):
        raise ReloaderTypeError(
            f"The metric returned a {type(output).__name__}, not one tensor, array or number. For a collection, use "
            "reloader.tensor_collection_metric."
        )
    return output
