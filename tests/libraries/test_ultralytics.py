"""Ultralytics' loader repeats its batch sampler for ever, keeps one iterator, and ends its workers in `__del__`."""

import gc

import pytest
import torch

from reloader import replace_dataloader_init_method, update_dataloader
from tests.libraries import checks
from tests.support import import_library

N = 11


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("YOLO_OFFLINE", "true")
        patch.setenv("YOLO_AUTOINSTALL", "false")
        patch.setenv("YOLO_CONFIG_DIR", str(tmp_path_factory.mktemp("ultralytics")))
        yield import_library("ultralytics.data.build")


@pytest.fixture(params=["ordered", "shuffled", "with a worker"])
def make(request, build):
    def make_loader():
        with replace_dataloader_init_method():
            if request.param == "ordered":
                return build.InfiniteDataLoader(torch.arange(N), batch_size=4)
            workers = int(request.param == "with a worker")
            return build.build_dataloader(torch.arange(N), batch=4, workers=workers, device="cpu")

    return make_loader


def test_rebuilds(make):
    checks.check_rebuilds(make())


def test_dropping_a_rebuilt_loader_leaves_the_original_running(make):
    loader = make()
    checks.read(loader)
    checks.read(update_dataloader(loader, [5, 0, 3]))
    gc.collect()
    assert sorted(checks.numbers(list(loader))) == list(range(N))


def test_shards(make):
    checks.check_shards(make, range(N))


def test_shards_on_real_ranks(make):
    checks.check_shards_on_ranks(make, range(N))


def test_a_loader_built_for_its_rank_gives_each_sample_once(build):
    def make():
        torch.manual_seed(0)  # its sampler's seed comes from here
        with replace_dataloader_init_method():
            rank = torch.distributed.get_rank()
            return build.build_dataloader(torch.arange(N), batch=4, workers=0, rank=rank, device="cpu")

    checks.check_shards_on_ranks(make, range(N))


def test_resumes(make):
    checks.check_resumes(make)


def test_predicts(make):
    checks.check_predicts(make(), range(N))
