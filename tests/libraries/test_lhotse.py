"""Lhotse's samplers are their own iterators, have no length, and yield a `CutSet` as the key of a whole batch."""

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from reloader import distribute, update_dataloader
from tests.libraries import checks
from tests.support import flat, import_library, on_ranks, raises_on_all

lhotse = import_library("lhotse")
sampling = import_library("lhotse.dataset.sampling")

N = 12
ONE_PROCESS = {"rank": 0, "world_size": 1}  # else a sampler splits by the launcher's ranks


class CutNumbers:
    def __getitem__(self, cuts):
        return torch.tensor([int(cut.id) for cut in cuts])


def cuts():
    return lhotse.CutSet([lhotse.MonoCut(str(i), start=0, duration=1 + i % 2, channel=0) for i in range(N)])


def lazy_cuts():
    return lhotse.CutSet.from_jsonl_lazy("cuts.jsonl")


@pytest.fixture(autouse=True)
def manifest(tmp_path):
    cuts().to_file(tmp_path / "cuts.jsonl")


def loader_of(sampler, **options):
    return DataLoader(CutNumbers(), sampler=sampler, batch_size=None, **options)


def simple():
    return loader_of(sampling.SimpleCutSampler(cuts(), max_cuts=3, shuffle=True, **ONE_PROCESS))


def dynamic():
    return loader_of(sampling.DynamicCutSampler(cuts(), max_duration=5, shuffle=True, **ONE_PROCESS))


def dynamic_from_a_file():
    return loader_of(sampling.DynamicCutSampler(lazy_cuts(), max_duration=5, shuffle=True, **ONE_PROCESS))


def dynamic_from_an_indexed_file():
    """The only one of these whose sampler can give a state. The others' `state_dict` raises."""
    indexed = lhotse.CutSet.from_file("cuts.jsonl", indexed=True)
    return loader_of(sampling.DynamicCutSampler(indexed, max_duration=5, shuffle=True, **ONE_PROCESS))


def bucketing():
    sampler = sampling.DynamicBucketingSampler(cuts(), max_duration=5, num_buckets=2, shuffle=True, **ONE_PROCESS)
    return loader_of(sampler)


def split_by_lhotse():
    return loader_of(sampling.SimpleCutSampler(cuts(), max_cuts=2, shuffle=True))


every_loader = pytest.mark.parametrize(
    "make", [simple, dynamic, dynamic_from_a_file, dynamic_from_an_indexed_file, bucketing]
)


@every_loader
def test_another_cut_sampler_takes_effect(make):
    loader = make()
    rebuilt = update_dataloader(loader, sampling.SimpleCutSampler(cuts(), max_cuts=6))
    assert checks.read(rebuilt) == [[0, 1, 2, 3, 4, 5], [6, 7, 8, 9, 10, 11]]
    assert checks.read(loader) == checks.read(make())


@every_loader
def test_epochs_are_those_of_the_plain_loader(make):
    plain_loader = make()
    share = distribute(make(), "train")
    for epoch in range(3):
        plain_loader.sampler.set_epoch(epoch)
        assert checks.read(share) == checks.read(plain_loader)


@every_loader
def test_shards(make):
    checks.check_shards(make, range(N))


@pytest.mark.parametrize("make", [simple, bucketing])
def test_shards_on_real_ranks(make):
    checks.check_shards_on_ranks(make, range(N))


@every_loader
def test_resumes(make):
    checks.check_resumes(make)


@every_loader
def test_predicts_a_row_for_each_cut_or_refuses(make):
    with checks.right_or_refused():
        result = checks.predicted(make())
        assert len(result) == N
        assert result.outputs.tolist() == flat(checks.read(make()))


def test_a_sampler_that_splits_by_rank_must_be_called_presharded():
    def two_epochs(rank):
        share = distribute(split_by_lhotse(), "train")
        return [checks.read(share) for _ in range(2)]

    raises_on_all(2, two_epochs, "presharded=True")


def test_a_sampler_that_splits_by_rank_shards_when_called_presharded():
    checks.check_shards_on_ranks(split_by_lhotse, range(N), presharded=True)


def test_the_state_of_rank_0_restores_every_rank_of_a_sampler_that_splits_by_rank():
    def resume(rank):
        share = distribute(split_by_lhotse(), "train", presharded=True)
        checks.read(share)
        batches = iter(share)
        next(batches)
        next(batches)
        states = [checks.saved(share)]
        rest = checks.read(batches)
        dist.broadcast_object_list(states, src=0)

        restored = distribute(split_by_lhotse(), "train", presharded=True)
        restored.load_state_dict(states[0])
        assert checks.read(restored) == rest

    on_ranks(2, resume)
