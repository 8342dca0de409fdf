"""Claiming a directory for one prediction job, on all its ranks."""

import contextlib
import dataclasses
import errno
import pathlib
import time
from collections.abc import Iterator
from typing import Any

import filelock

from reloader._errors import ReloaderOSError, ReloaderValueError
from reloader._outputs import plain
from reloader._outputs.storage import files
from reloader._outputs.storage.parts import Part, PartSummary, verify
from reloader._outputs.storage.reading import DiskTable
from reloader._ranks import Channel

# A network file system may take a moment to show a new file on another host.
_VISIBLE_SECONDS = 3.0
_SOFT = "-soft.lock"


@dataclasses.dataclass
class Directory:
    """A directory that this job alone writes to."""

    path: pathlib.Path
    seed: int
    parts: list[PartSummary]  # of earlier runs
    complete: bool
    # True for ranks that compute the same rows as those that write them.
    is_followed: bool = False


@contextlib.contextmanager
def claimed(path: pathlib.Path, channel: Channel, job: dict[str, Any], seed: int, resume: bool) -> Iterator[Directory]:
    """Lock `path`, and check that it is new or, with `resume`, from the same `job`."""
    with contextlib.ExitStack() as locks:

        def lock(name: str) -> None:
            locks.enter_context(_locked(path / name))

        def open_on_first_rank() -> tuple[int, list[str]]:
            _refuse_foreign(path, files.JOB)
            lock(files.LOCKS.replace("*", "0"))
            for other in path.glob(files.LOCKS):  # a rank of an earlier run may have outlived its rank 0
                if other.name != files.LOCKS.replace("*", "0") and not other.name.endswith(_SOFT):
                    lock(other.name)
            return _open(path, job, seed, resume)

        _require_shared(path, channel)
        stored_seed, names = channel.on_first(open_on_first_rank)
        channel.share(lambda: lock(files.unique(files.LOCKS)) if channel.rank else None)
        shares = channel.share(lambda: [_summary_if_sound(path / name) for name in names[channel.rank :: channel.size]])
        parts = sorted((part for share in shares for part in share if part is not None), key=lambda part: part.name)
        yield Directory(path, stored_seed, parts, complete=channel.on_first(lambda: _is_complete(path)))
        channel.exchange(None)
    if not channel.rank:
        for name in path.glob(files.LOCKS):
            with contextlib.suppress(OSError):
                name.unlink()


def _locked(file: pathlib.Path) -> contextlib.AbstractContextManager[Any]:
    try:
        try:
            return filelock.FileLock(file, timeout=0).acquire()
        except OSError as error:
            if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
                raise
        file = file.with_name(file.stem + _SOFT)  # the file system has no locks, so the file's existence stands for one
        return filelock.SoftFileLock(file, timeout=0).acquire()
    except filelock.Timeout:
        raise ReloaderValueError(
            f"Another job is writing to {file.parent}. Wait for it, or choose another directory. If that job has died, "
            f"delete {file}."
        ) from None


def _summary_if_sound(path: pathlib.Path) -> PartSummary | None:
    """A part that fails its checksums is deleted, so that its rows are computed again. Any other failure raises."""
    try:
        verify(path)
    except ReloaderValueError:
        path.unlink(missing_ok=True)
        return None
    part = Part(path).summary()
    return part._replace(keys=part.keys.copy(), places=part.places.copy())


def _is_complete(path: pathlib.Path) -> bool:
    if not (path / files.MANIFEST).exists():
        return False
    try:
        DiskTable(path).verify_order()
    except ReloaderValueError:
        (path / files.MANIFEST).unlink()
        return False
    return True


def claim_parent(path: pathlib.Path, channel: Channel, count: int, names: list[Any] | None) -> bool:
    """Make `path` the home of several loaders' directories, called 0, 1 and so on. Says whether it was not before."""
    content = {"count": count, "names": plain.encode(names, "a loader's name")}

    def claim() -> bool:
        _refuse_foreign(path, files.LOADERS)
        new = not (path / files.LOADERS).exists()
        if new:
            files.write_json(path / files.LOADERS, content)
        if any(files.read_json(path / files.LOADERS).get(name) != value for name, value in content.items()):
            raise ReloaderValueError(f"{path} holds the predictions of other loaders. Choose another directory.")
        return new

    _require_shared(path, channel)
    return channel.on_first(claim)


def _require_shared(path: pathlib.Path, channel: Channel) -> None:
    def make() -> str:
        try:
            path.mkdir(parents=True, exist_ok=True)
            if channel.connected:
                (path / token).touch()
        except OSError as error:
            raise ReloaderOSError(f"Cannot write predictions to {path}: {error}. Choose another directory.") from error
        return token

    def look() -> None:
        deadline = time.monotonic() + _VISIBLE_SECONDS
        while not any(path.glob(token)):  # listing refreshes a network file system's cache
            if time.monotonic() > deadline:
                raise ReloaderValueError(
                    f"Rank {channel.rank} does not see rank 0's files in {path}. Use one directory on a file system "
                    "that all hosts share, or keep the predictions in memory."
                )
            time.sleep(0.05)

    token = files.unique(files.DRAFTS)
    token = channel.on_first(make)
    try:
        channel.share(look if channel.connected else lambda: None)
    finally:
        if channel.connected and not channel.rank:
            (path / token).unlink(missing_ok=True)


def _refuse_foreign(path: pathlib.Path, marker: str) -> None:
    others = [entry.name for entry in path.iterdir() if not (entry.match(files.LOCKS) or entry.match(files.DRAFTS))]
    if others and marker not in others:
        raise ReloaderValueError(f"{path} holds other files, such as {min(others)}. Choose an empty or new directory.")


def _open(path: pathlib.Path, job: dict[str, Any], seed: int, resume: bool) -> tuple[int, list[str]]:
    """The job's seed, and the names of the parts that are there."""
    if not (path / files.JOB).exists():
        files.write_json(path / files.JOB, {"job": job, "seed": seed})
        return seed, []
    stored = files.read_json(path / files.JOB, "job", "seed")
    if not resume:
        complete = (path / files.MANIFEST).exists()
        raise ReloaderValueError(
            f"{path} holds {'complete' if complete else 'incomplete'} predictions already. Delete it or choose "
            "another. To go on with a job of reloader.predict, pass resume=True."
        )
    for name in {**job, **stored["job"]}:
        if stored["job"].get(name) != job.get(name):
            raise another_job(path, f"{name} was {stored['job'].get(name)!r} and is now {job.get(name)!r}")
    for draft in path.glob(files.DRAFTS):
        draft.unlink(missing_ok=True)
    return stored["seed"], sorted(part.name for part in path.glob(files.PARTS))


def another_job(path: pathlib.Path, difference: str) -> ReloaderValueError:
    return ReloaderValueError(
        f"{path} holds the predictions of another job: {difference}. Use the same model and loader, or another "
        "directory."
    )
