"""Exceptions in a form that every rank can raise."""

import dataclasses

from reloader import _errors
from reloader._errors import ReloaderError, ReloaderRuntimeError, ReloaderValueError

_SHARED = "_on_every_rank"


@dataclasses.dataclass(frozen=True)
class Failure:
    # The name of one of this package's errors.
    kind: str
    text: str
    # A rank that has made fewer exchanges finishes them first, so that it loses no result.
    after_exchanges: int = 0

    @classmethod
    def of(cls, rank: int, error: BaseException, after_exchanges: int = 0) -> "Failure":
        if isinstance(error, ReloaderError):
            kind = next(base.__name__ for base in type(error).__mro__ if base.__name__ in vars(_errors))
            return cls(kind, f"Rank {rank} failed: {error}", after_exchanges)
        text = f"Rank {rank} failed: {type(error).__name__}: {error}"
        return cls(ReloaderRuntimeError.__name__, text, after_exchanges)

    def error(self) -> Exception:
        return shared(getattr(_errors, self.kind)(self.text))


def shared[Error: BaseException](error: Error) -> Error:
    """Mark `error` as one that every rank raises, so that it need not be announced."""
    vars(error)[_SHARED] = True
    return error


def is_shared(error: BaseException) -> bool:
    return _SHARED in vars(error)


def require_same(values: list[object], what: str, fix: str) -> None:
    """Raise, alike on all ranks, unless every rank's entry in `values` is the same."""
    for rank, value in enumerate(values):
        if value != values[0]:
            text = f"The ranks disagree on {what}: {values[0]!r} on rank 0, {value!r} on rank {rank}. {fix}"
            raise shared(ReloaderValueError(text))


def different_calls(rank: int, call: str, other_rank: int, other_call: str) -> ReloaderRuntimeError:
    return ReloaderRuntimeError(
        f"The ranks are in different calls: rank {rank} in {call}, rank {other_rank} in {other_call}. Every rank must "
        "make the same calls in the same order."
    )


def lost_contact(cause: BaseException) -> ReloaderRuntimeError:
    reason = str(cause).partition("\n")[0]
    return ReloaderRuntimeError(f"Lost contact with another rank, which has died or ended. Look at its log. ({reason})")
