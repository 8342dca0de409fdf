"""pytorch-metric-learning's batch samplers compose each batch by class, and hold no sampler."""

import collections

import pytest
import torch
from torch.utils.data import DataLoader

from reloader import ReloaderError, distribute, update_dataloader
from tests.libraries import checks
from tests.support import import_library

samplers = import_library("pytorch_metric_learning.samplers")

N = 16
DATA = torch.arange(N)
CLASSES = DATA % 4


def two_of_each_class():
    sampler = samplers.MPerClassSampler(CLASSES, m=2, batch_size=4, num_batches=5)  # four samples come twice
    return DataLoader(DATA, batch_sampler=sampler)


def hierarchical():
    labels = torch.stack([DATA % 8, DATA % 2], dim=1)
    sampler = samplers.HierarchicalSampler(
        labels, batch_size=4, samples_per_class=2, batches_per_super_tuple=4, super_classes_per_batch=2
    )
    return DataLoader(DATA, batch_sampler=sampler)


every_loader = pytest.mark.parametrize("make", [two_of_each_class, hierarchical])


@every_loader
def test_a_batch_sampler_with_no_sampler_takes_no_new_one(make):
    with pytest.raises(ReloaderError, match="distribute"):
        update_dataloader(make(), [5, 0, 3])


@every_loader
def test_shards_on_real_ranks(make):
    checks.check_ranks_share_one_draw(make)


def test_each_rank_gets_batches_with_two_of_each_class():
    for rank in range(2):
        for batch in distribute(two_of_each_class(), "train", rank=rank, world_size=2):
            assert list(collections.Counter(CLASSES[batch].tolist()).values()) == [2, 2]


@every_loader
def test_resumes_at_every_step(make):
    checks.check_resumes(make)


@every_loader
def test_predicts_a_row_for_each_draw(make):
    result = checks.predicted(make())
    assert len(result) == 4 * len(make())
    assert result.outputs.tolist() == result.indices.tolist() == sorted(result.indices.tolist())
