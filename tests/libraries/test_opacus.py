"""Opacus draws each batch by Poisson sampling, so sizes vary, samples repeat, and a batch can be empty."""

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from reloader import ReloaderError, distribute, update_dataloader
from tests.libraries import checks
from tests.support import import_library

data_loader = import_library("opacus.data_loader")

N = 16


def poisson():
    return data_loader.DPDataLoader.from_data_loader(DataLoader(TensorDataset(torch.arange(N)), batch_size=4))


def often_empty():
    return data_loader.DPDataLoader(TensorDataset(torch.arange(N)), sample_rate=1 / N)


def with_its_own_generator():
    generator = torch.Generator().manual_seed(1)
    return data_loader.DPDataLoader(TensorDataset(torch.arange(N)), sample_rate=0.25, generator=generator)


every_loader = pytest.mark.parametrize("make", [poisson, often_empty, with_its_own_generator])


@every_loader
def test_takes_no_new_sampler_but_shards_on_real_ranks(make):
    with pytest.raises(ReloaderError, match="distribute"):
        update_dataloader(make(), [5, 0, 3])
    checks.check_ranks_share_one_draw(make)


def test_empty_batches_are_kept_because_the_privacy_accountant_counts_steps():
    batches = checks.read(distribute(often_empty(), "train", seed=checks.SEED))
    assert len(batches) == N
    assert [] in batches


@every_loader
def test_resumes(make):
    checks.check_resumes(make)


@every_loader
def test_a_draw_that_leaves_samples_out_predicts_once_it_is_written_out(make):
    loader = make()
    with checks.right_or_refused():
        assert len(checks.predicted(loader)) >= len(loader.dataset)
    drawn = list(loader.batch_sampler)
    result = checks.predicted(DataLoader(loader.dataset, batch_sampler=drawn, collate_fn=loader.collate_fn))
    assert result.outputs.tolist() == result.indices.tolist() == sorted(index for batch in drawn for index in batch)
