"""A resume deletes a part only if its bytes were read and are corrupt. Any other failure leaves the directory whole."""

import errno
import io
import os
import pathlib
import random
import resource
import zipfile

import pytest
import torch
from torch.utils.data import DataLoader

from reloader import ReloaderError, ReloaderOSError, predict
from reloader._outputs import collector
from tests.support import on_ranks

OUTPUT_DIRECTORY = pathlib.Path("predictions")
ROW_COUNT = 4


def run_prediction(row_bytes=64):
    def model(batch):
        return batch.byte()[:, None].expand(-1, row_bytes)

    return predict(model, DataLoader(range(ROW_COUNT)), out=OUTPUT_DIRECTORY, resume=True)


def list_files():
    """The size and inode of each file but the locks, so that a deleted and rewritten file differs."""
    paths = [path for path in OUTPUT_DIRECTORY.iterdir() if path.suffix != ".lock"]
    return {path.name: (path.stat().st_size, path.stat().st_ino) for path in paths}


@pytest.fixture(autouse=True)
def write_one_part_per_row(monkeypatch):
    monkeypatch.setattr(collector, "_PART_SECONDS", 0)


def test_failed_mmap_deletes_nothing_and_a_higher_limit_resumes():
    row_bytes = 32 << 20

    def main(rank):
        run_prediction(row_bytes)
        before = list_files()
        used_bytes = int(pathlib.Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        limits = resource.getrlimit(resource.RLIMIT_AS)
        resource.setrlimit(resource.RLIMIT_AS, (used_bytes + (24 << 20), limits[1]))
        with pytest.raises(ReloaderOSError, match=r"Cannot read .*part-.*Nothing was deleted.*memory limit"):
            run_prediction(row_bytes)
        resource.setrlimit(resource.RLIMIT_AS, limits)
        assert list_files() == before
        assert run_prediction(row_bytes).outputs[:, -1].tolist() == list(range(ROW_COUNT))

    on_ranks(1, main, group=False)


class FailingFile(io.FileIO):
    def readinto(self, buffer):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    def readall(self):
        raise OSError(errno.EIO, os.strerror(errno.EIO))


def make_raiser(error):
    def raise_error(*args, **kwargs):
        raise error

    return raise_error


def read_text_except_manifest(path, read_text=pathlib.Path.read_text):
    if path.name == "manifest.json":
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
    return read_text(path)


FAILURES = {
    "I/O error": (io, "FileIO", FailingFile),
    "too many open files": (io, "FileIO", make_raiser(OSError(errno.EMFILE, os.strerror(errno.EMFILE)))),
    "no memory for the checksum": (zipfile.ZipExtFile, "read", make_raiser(MemoryError())),
    "no memory for the part": (torch, "load", make_raiser(MemoryError())),
    "no mmap on this file system": (torch, "load", make_raiser(OSError(errno.EINVAL, os.strerror(errno.EINVAL)))),
    "unreadable manifest": (pathlib.Path, "read_text", read_text_except_manifest),
}


@pytest.mark.parametrize("failure", FAILURES)
def test_read_failure_deletes_nothing(failure, monkeypatch):
    run_prediction()
    before = list_files()
    with monkeypatch.context() as patch:
        patch.setattr(*FAILURES[failure])
        with pytest.raises(ReloaderOSError, match="Nothing was deleted"):
            run_prediction()
    assert list_files() == before
    assert run_prediction().outputs[:, 0].tolist() == list(range(ROW_COUNT))


@pytest.mark.parametrize("seed", range(20))
def test_corrupt_byte_never_gives_a_wrong_row_and_the_advice_repairs_it(seed):
    run_prediction()
    path = min(OUTPUT_DIRECTORY.glob("part-*"))
    content = bytearray(path.read_bytes())
    content[random.Random(seed).randrange(len(content))] ^= 0xFF
    path.write_bytes(content)
    try:
        result = run_prediction()
    except ReloaderError as error:  # the byte is in a header that no checksum covers
        assert path.name in str(error) and "remove it" in str(error)
        path.unlink()
        result = run_prediction()
    assert result.outputs.tolist() == [[row] * 64 for row in range(ROW_COUNT)]
