"""The errors and the warning that this package raises."""


class ReloaderError(Exception):
    """Base class of every error that this package raises."""


class ReloaderTypeError(ReloaderError, TypeError):
    """An object is of a kind that the call cannot handle."""


class ReloaderValueError(ReloaderError, ValueError):
    """A value is wrong, or differs between ranks."""


class ReloaderRuntimeError(ReloaderError, RuntimeError):
    """Another rank failed, or the job is not set up for the call."""


class ReloaderOSError(ReloaderError, OSError):
    """A file could not be read or written."""


class ReloaderIndexError(ReloaderError, IndexError):
    """There is no such row or output."""


class ReloaderImportError(ReloaderError, ImportError):
    """An optional package is not installed."""


class ReloaderWarning(UserWarning):
    """Base class of every warning that this package gives."""
