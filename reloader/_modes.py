"""The stages that a loader can be prepared for."""

import enum

from reloader._errors import ReloaderValueError

# A name, or Lightning's `RunningStage`.
Mode = str | enum.Enum
_MODES = ("train", "validate", "test", "predict")


def parse_mode(mode: Mode) -> str:
    """The name of `mode`."""
    name = getattr(mode, "value", mode)
    if isinstance(name, str) and name in _MODES:
        return name
    if isinstance(name, str) and name == "sanity_check":
        return "validate"
    raise ReloaderValueError(f"Unknown mode {mode!r}. Use one of {', '.join(map(repr, _MODES))}.")
