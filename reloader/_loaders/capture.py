"""Recording how loaders and batch samplers are built."""

import contextlib
import dataclasses
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, Sampler

from reloader._caching import cached
from reloader._loaders.objects import assign, with_subclasses
from reloader._loaders.observing import RECORD, Observation, is_observed, note_base_init
from reloader._loaders.patches import patches
from reloader._signatures import get_signature

Init = Callable[..., None]


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.blocks = 0
        self.after_init: Callable[[object], None] | None = None


_thread = _ThreadState()


@contextlib.contextmanager
def replace_dataloader_init_method() -> Iterator[None]:
    """Record how loaders are built, so that `update_dataloader` can run their constructors again.

    >>> with replace_dataloader_init_method():
    ...     loader = DataLoader(range(4), batch_size=2)

    It covers `DataLoader`, `Sampler` and their subclasses, also those defined inside the block. It nests, records
    only what its own thread builds, and works as a decorator.
    """
    patches.enter(_patch_all)
    _thread.blocks += 1
    try:
        yield
    finally:
        _thread.blocks -= 1
        patches.exit()


@contextlib.contextmanager
def after_each_init(hook: Callable[[object], None]) -> Iterator[None]:
    """Capture, and call `hook(instance)` whenever an `__init__` returns, those of base classes included."""
    previous = _thread.after_init
    _thread.after_init = hook
    try:
        with replace_dataloader_init_method():
            yield
    finally:
        _thread.after_init = previous


def can_be_recorded(cls: type) -> bool:
    return issubclass(cls, (DataLoader, Sampler))


def _patch_all() -> None:
    for cls in with_subclasses(DataLoader, Sampler):
        _patch_init(cls)
    for root, hook in _SUBCLASS_HOOKS.items():
        patches.add(root, "__init_subclass__", hook)


def _patch_init(cls: type) -> None:
    init = vars(cls).get("__init__")
    if init is None and not can_be_recorded(next(base for base in cls.__mro__ if "__init__" in vars(base))):
        init = cls.__init__  # type: ignore[misc]  # a mixin's, which no other patch would cover
    if inspect.isfunction(init) and init.__code__ is not _RECORDER and _may_need_a_record(cls, init):
        patches.add(cls, "__init__", _recorder(init))


@cached
def _may_need_a_record(cls: type, init: Init) -> bool:
    """False for torch's own samplers of indices, which are replaced whole and never built again."""
    return cls in (DataLoader, BatchSampler) or not init.__module__.startswith("torch.utils.data")


def _subclass_hook(root: Any) -> object:
    def __init_subclass__(cls: type, /, **kwargs: Any) -> None:
        super(root, cls).__init_subclass__(**kwargs)
        with patches.lock:
            if patches.blocks:
                _patch_init(cls)

    return classmethod(__init_subclass__)


@cached
def _recorder(init: Init) -> Init:
    @functools.wraps(init)
    def __init__(self: object, /, *args: Any, **kwargs: Any) -> None:
        if not _thread.blocks:
            return init(self, *args, **kwargs)
        # Stock classes are copied, never built again, so they need no record.
        if type(self) not in (DataLoader, BatchSampler) and not is_observed(self):
            return _observe(self, init, args, kwargs)
        init(self, *args, **kwargs)
        _after_init(self)

    return __init__


def _after_init(obj: object) -> None:
    if _thread.after_init is not None:
        _thread.after_init(obj)
    note_base_init(obj)


def _observe(obj: object, init: Init, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    entry = type(obj).__init__
    if entry is not _recorder(init) and inspect.unwrap(entry) is not inspect.unwrap(init):
        init(obj, *args, **kwargs)
        _after_init(obj)
        _record_dataclass(obj)
        return
    observation = Observation(obj, args, kwargs)
    with observation:
        init(obj, *args, **kwargs)
    if _thread.after_init is not None:
        _thread.after_init(obj)
    construction = observation.result()
    # Other samplers are often pickled or compared by their attributes, so only one that needs a record gets one.
    if construction.derived or isinstance(obj, (DataLoader, BatchSampler)):
        assign(obj, {RECORD: construction})


def _record_dataclass(obj: object) -> None:
    """`@dataclass` writes its `__init__` after the class is made, too late to be patched inside the block."""
    entry = type(obj).__init__
    frame = inspect.currentframe() if dataclasses.is_dataclass(obj) else None
    while frame is not None and frame.f_code is not entry.__code__:
        frame = frame.f_back
    if frame is not None:
        names = list(get_signature(entry).parameters)[1:]
        unseen = Observation(obj, (), {name: frame.f_locals[name] for name in names}).result()
        assign(obj, {RECORD: dataclasses.replace(unseen, was_watched=False, random=None)})


_RECORDER = _recorder(lambda: None).__code__
_SUBCLASS_HOOKS = {root: _subclass_hook(root) for root in (DataLoader, Sampler)}
