"""The files of a prediction directory: their names, and writing each whole or not at all."""

import contextlib
import json
import os
import pathlib
import shutil
import uuid
from collections.abc import Iterator
from typing import Any

from reloader._errors import ReloaderError, ReloaderOSError, ReloaderTypeError, ReloaderValueError

JOB = "job.json"
MANIFEST = "manifest.json"
ORDER = "order.bin"
LOADERS = "loaders.json"
PARTS = "part-*.pt"
LOCKS = ".reloader-*.lock"
DRAFTS = ".reloader-*.tmp"
_FORMAT = "reloader.predictions"
_VERSION = 2


def as_path(directory: Any) -> pathlib.Path:
    if not isinstance(directory, (str, os.PathLike)) or "://" in str(directory):
        raise ReloaderTypeError(f"Expected a path on a local or mounted file system, got {directory!r}.")
    return pathlib.Path(directory).expanduser().absolute()


def unique(pattern: str) -> str:
    return pattern.replace("*", uuid.uuid4().hex[:16])


@contextlib.contextmanager
def written_atomically(path: pathlib.Path) -> Iterator[pathlib.Path]:
    """Gives a name to write to, which becomes `path` once the block has ended well."""
    draft = path.with_name(unique(DRAFTS))
    try:
        yield draft
        _sync(draft)
        os.replace(draft, path)
        with contextlib.suppress(OSError):  # some systems cannot sync a directory
            _sync(path.parent)
    except (OSError, RuntimeError) as error:  # torch.save reports a failed write as RuntimeError
        if isinstance(error, ReloaderError):
            raise
        fix = "Create its directory first."
        if path.parent.is_dir():
            fix = f"Its disk has {shutil.disk_usage(path.parent).free >> 20} MiB free. Make room, or write elsewhere."
        if (path.parent / JOB).exists():
            fix += " What was written before is kept, and predict goes on from it with resume=True."
        raise ReloaderOSError(f"Cannot write {path}: {error}. {fix}") from error
    finally:
        draft.unlink(missing_ok=True)


def _sync(path: pathlib.Path) -> None:
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_json(path: pathlib.Path, content: dict[str, Any]) -> None:
    with written_atomically(path) as draft:
        draft.write_text(json.dumps({"format": _FORMAT, "version": _VERSION, **content}, indent=1))


def read_json(path: pathlib.Path, *required: str) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text())
    except (FileNotFoundError, ValueError) as error:
        raise damaged(path, str(error)) from error
    except OSError as error:
        raise make_read_error(path, error) from error
    if not isinstance(content, dict) or content.get("format") != _FORMAT:
        raise ReloaderValueError(f"{path} was not written by reloader. Choose another directory.")
    if content.get("version") not in range(1, _VERSION + 1):
        raise ReloaderValueError(
            f"{path} has format version {content.get('version')!r}, and this reloader reads up to {_VERSION}. "
            "Upgrade reloader."
        )
    if not content.keys() >= set(required):
        raise damaged(path, f"it lacks {sorted(set(required) - content.keys())}")
    return content


def remove_all(directory: pathlib.Path) -> None:
    """Remove the files that this package has written in `directory`, the manifest first."""
    for pattern in (MANIFEST, ORDER, PARTS, DRAFTS, LOCKS, JOB, LOADERS):
        with contextlib.suppress(FileNotFoundError):  # another rank may be doing the same
            for path in list(directory.glob(pattern)):
                path.unlink(missing_ok=True)


def make_read_error(path: pathlib.Path, cause: BaseException) -> ReloaderOSError:
    """For a failure that proves nothing about the file's content. Unlike `damaged`, it never leads to a deletion."""
    fix = "Check the memory limit, the open file limit and the file system, and try again."
    if path.match(PARTS):
        fix += " If the error persists, remove it, and predict with resume=True computes its rows again."
    return ReloaderOSError(f"Cannot read {path}: {cause!r}. Nothing was deleted. {fix}")


def damaged(path: pathlib.Path, why: str) -> ReloaderValueError:
    fix = "To compute what is lost, run predict again with resume=True."
    if path.name in (JOB, LOADERS):
        fix = "Restore that file, or predict into a new directory."
    return ReloaderValueError(f"{path} is missing or damaged: {why}. {fix}")
