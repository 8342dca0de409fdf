"""Function signatures, for functions whose annotations cannot be evaluated."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

_OPTIONS: dict[str, Any] = {}
if sys.version_info >= (3, 14):  # the CUDA tests run on 3.12, where `inspect` evaluates no annotation
    import annotationlib

    _OPTIONS["annotation_format"] = annotationlib.Format.FORWARDREF


def get_signature(function: Callable[..., Any]) -> inspect.Signature:
    """Return `inspect.signature(function)`, also if an annotation names something imported under `TYPE_CHECKING`."""
    return inspect.signature(function, **_OPTIONS)
