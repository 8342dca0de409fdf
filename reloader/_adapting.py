"""What the frameworks' adapters share: checking for private names, and standing in for methods for a while."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import Any

from reloader._errors import ReloaderImportError, ReloaderRuntimeError

_MISSING = object()


def import_extra(library: str) -> ModuleType:
    try:
        return importlib.import_module(library)
    except ImportError as error:
        raise ReloaderImportError(
            f"reloader.{library} needs {library}. Install it, or this package's extra `{library}`."
        ) from error


def require_names(obj: object, names: Iterable[str], tested: str) -> None:
    """`names` may have dots. `tested` says which versions of the framework have them."""

    def has(name: str) -> bool:
        found = obj
        for part in name.split("."):
            found = getattr(found, part, _MISSING)
        return found is not _MISSING

    missing = [name for name in names if not has(name)]
    if missing:
        raise ReloaderRuntimeError(
            f"This {type(obj).__name__} lacks {', '.join(missing)}, which reloader needs. It was tested with {tested}. "
            "Install one of those, or upgrade reloader."
        )


@contextlib.contextmanager
def replaced(obj: object, name: str, value: object) -> Iterator[None]:
    """Give `obj` alone another attribute in this block."""
    own = vars(obj)
    before = own.get(name, _MISSING)
    own[name] = value
    try:
        yield
    finally:
        if before is _MISSING:
            own.pop(name, None)
        else:
            own[name] = before


def wrapped(obj: object, name: str, wrapper: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """In this block, `obj.name(...)` calls `wrapper(method, ...)`, whichever subclass has last defined the method."""
    return replaced(obj, name, _WrappedMethod(obj, name, wrapper))


class _WrappedMethod:
    """A copy or pickle of its owner gets the plain method. Workers get a Trainer so, through a data module's method."""

    def __init__(self, obj: object, name: str, wrapper: Callable[..., Any]) -> None:
        self._owner = obj
        self._name = name
        self._method = getattr(obj, name)
        self._is_defined_by_class = name not in vars(obj)
        self._wrapper = wrapper

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(self._method, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._is_defined_by_class:  # pickle would look it up by its `__name__`, which a decorator may have changed
            return getattr, (self._owner, self._name)
        return functools.partial, (self._method,)
