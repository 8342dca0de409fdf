"""WebDataset streams from local tar files."""

import os
import random

import pytest
from torch.utils.data import DataLoader

from reloader import Shards, distribute
from tests import stream_checks as checks
from tests.ranks.harness import TIMEOUT
from tests.stream_checks import ids, on_every_layout
from tests.support import batches, import_library, raises_on_all

webdataset = import_library("webdataset")

SHARDS = [range(0, 5), range(5, 6), range(6, 12), range(12, 12), range(12, 15), range(15, 18)]
N = 18


@pytest.fixture
def paths(tmp_path):
    paths = [str(tmp_path / f"part-{number}.tar") for number in range(len(SHARDS))]
    for path, shard in zip(paths, SHARDS):
        with webdataset.TarWriter(path) as file:
            for n in shard:
                file.write({"__key__": str(n), "cls": n})
    return paths


def read(path):
    """One tar file. Its default `workersplitter` stays: `read` is the only worker that it sees."""
    return webdataset.WebDataset([path], shardshuffle=False, nodesplitter=None, empty_check=False)


def read_shuffled(path):
    return read(path).shuffle(4, seed=random.getrandbits(32)).decode().to_tuple("cls")


def sharded(paths, workers, batch_size=3):
    return distribute(DataLoader(Shards(paths, read_shuffled, shuffle=True), batch_size, num_workers=workers), "train")


def pipeline(paths, split=False):
    """Both `detshuffle` stages count their own epochs."""
    return webdataset.DataPipeline(
        webdataset.SimpleShardList(paths),
        webdataset.detshuffle(seed=1),
        *[webdataset.split_by_node] * split,
        webdataset.split_by_worker,
        webdataset.tarfile_to_samples(),
        webdataset.detshuffle(4, 4, seed=2),
        webdataset.decode(),
        webdataset.to_tuple("cls"),
    )


@on_every_layout
def test_tar_files_as_shards_give_each_sample_once_and_resume(paths, world, workers):
    checks.check_resumes(world, lambda: sharded(paths, workers, 4), range(N))


def test_shards_resume_twice_and_on_other_layouts(paths):
    checks.check_resumes_twice(2, lambda: sharded(paths, 0, 1))
    checks.check_resumes_on_other_layouts(
        lambda workers: sharded(paths, workers, 1), [(2, 2), (3, 0), (1, 2)], range(N)
    )


def test_a_tar_file_that_is_cut_off_is_named(paths):
    os.truncate(paths[2], 1300)
    raises_on_all(2, lambda _: list(sharded(paths, 0)), "part-2.tar", kind=Exception, timeout=TIMEOUT)


@pytest.mark.parametrize(("world", "workers"), [(1, 0), (2, 0), (1, 2), (3, 2)])
def test_detshuffle_gives_a_plain_loaders_orders_and_resumes(paths, world, workers):
    def make_plain():
        return DataLoader(pipeline(paths), 4, num_workers=workers, persistent_workers=workers > 0)

    loader = make_plain()
    expected = [batches(loader) for _ in range(3)]
    del loader
    assert expected[0] != expected[1] != expected[2]

    passes = checks.check_resumes(world, lambda: distribute(make_plain(), "train", presharded=False), range(N))
    assert [[s.batch for steps in zip(*shares) for s in steps if not s.padding] for shares in passes] == expected


@pytest.mark.parametrize(("world", "workers"), [(3, 0), (2, 2)])
def test_a_web_loader_that_splits_by_node_resumes(paths, world, workers):
    def make():
        options = {"batch_size": 4, "num_workers": workers, "persistent_workers": workers > 0}
        return distribute(webdataset.WebLoader(pipeline(paths, split=True), **options), "train", presharded=True)

    passes = checks.check_resumes(world, make, range(N))
    assert ids(passes[0]) != ids(passes[1]) != ids(passes[2])


def test_detshuffle_resumes_twice_in_a_row(paths):
    def make():
        loader = DataLoader(pipeline(paths), 2, num_workers=2, persistent_workers=True)
        return distribute(loader, "train", presharded=False)

    checks.check_resumes_twice(2, make)
