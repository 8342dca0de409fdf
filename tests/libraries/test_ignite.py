"""Ignite's batch sampler holds its sampler twice, and its proxy sampler reseeds torch and pads with repeats."""

import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, SubsetRandomSampler

from reloader import distribute
from tests.libraries import checks
from tests.support import import_library, on_ranks

auto = import_library("ignite.distributed.auto")
deterministic = import_library("ignite.engine.deterministic")
engine = import_library("ignite.engine")

N = 11
DATA = torch.arange(N)


def reproducible():
    batches = BatchSampler(RandomSampler(DATA), 4, drop_last=False)
    return DataLoader(DATA, batch_sampler=deterministic.ReproducibleBatchSampler(batches))


def automatic():
    return auto.auto_dataloader(DATA, batch_size=4, shuffle=True)


def proxied():
    return DataLoader(DATA, batch_size=4, sampler=auto.DistributedProxySampler(SubsetRandomSampler(range(N))))


every_loader = pytest.mark.parametrize("make", [reproducible, automatic])


@every_loader
def test_rebuilds(make):
    checks.check_rebuilds(make())


@every_loader
def test_shards(make):
    checks.check_shards(make, range(N))


@pytest.mark.parametrize("make", [reproducible, automatic, proxied])
def test_shards_on_real_ranks(make):
    checks.check_shards_on_ranks(make, range(N))


@every_loader
def test_resumes(make):
    checks.check_resumes(make)


def test_the_proxy_sampler_resumes_on_real_ranks():
    on_ranks(2, lambda rank: checks.check_resumes(proxied))


@every_loader
def test_predicts(make):
    checks.check_predicts(make(), range(N))


def test_an_engine_which_never_exhausts_an_iterator_gets_a_new_epoch_each_time():
    seen = []
    trainer = engine.Engine(lambda _, batch: seen.append(batch.tolist()))
    trainer.run(distribute(automatic(), "train", seed=0), max_epochs=2)
    by_hand = distribute(automatic(), "train", seed=0)
    assert seen == checks.read(by_hand) + checks.read(by_hand)
