"""Remembering what has been found out about a class."""

import functools
from collections.abc import Callable
from typing import Any, cast


def cached[Function: Callable[..., Any]](function: Function) -> Function:
    """`functools.lru_cache` with the function's own signature, which takes classes as arguments under mypy."""
    return cast(Function, functools.lru_cache(maxsize=1024)(function))
