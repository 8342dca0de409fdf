"""SpeechBrain's loader keeps its iterator, `LoopedLoader` runs on across epochs, and the import patches torch."""

import sys

import pytest
import torch
from torch.utils.data import ConcatDataset
from torch.utils.data.dataloader import _BaseDataLoaderIter

from reloader import ReloaderError, distribute, update_dataloader
from tests.libraries import checks
from tests.support import flat, import_library

TORCH_METHODS = {name: getattr(_BaseDataLoaderIter, name) for name in ("__init__", "_reset")}
dataio = import_library("speechbrain").dataio
SPEECHBRAIN_METHODS = {name: getattr(_BaseDataLoaderIter, name) for name in TORCH_METHODS}
for name, method in TORCH_METHODS.items():
    setattr(_BaseDataLoaderIter, name, method)  # the other libraries' tests get torch as it is
# Its lazy modules raise when hypothesis or `inspect` scans `sys.modules`, since they need further libraries.
for name, module in list(sys.modules.items()):
    if type(module).__module__ == "speechbrain.utils.importutils":
        del sys.modules[name]

N = 12


@pytest.fixture(autouse=True)
def torch_as_speechbrain_patches_it(monkeypatch):
    for name, method in SPEECHBRAIN_METHODS.items():
        monkeypatch.setattr(_BaseDataLoaderIter, name, method)


def utterances(start=0, stop=N):
    data = {str(i): {"signal": torch.ones(1 + i % 3), "duration": 1 + i % 3} for i in range(start, stop)}
    return dataio.dataset.DynamicItemDataset(data, output_keys=["id", "signal"])


def ids(batch):
    return [int(name) for name in batch.id]


def saveable(data, **options):
    return dataio.dataloader.SaveableDataLoader(data, collate_fn=dataio.batch.PaddedBatch, **options)


def ordered():
    return saveable(utterances(), batch_size=4)


def shuffled():
    data = utterances()
    return saveable(data, batch_size=4, sampler=dataio.sampler.ReproducibleRandomSampler(data))


def with_a_worker():
    return dataio.dataloader.make_dataloader(utterances(), batch_size=4, shuffle=True, num_workers=1)


def by_duration():
    data = utterances()
    return saveable(data, batch_sampler=dataio.sampler.DynamicBatchSampler(data, max_batch_length=6, num_buckets=2))


def concatenated():
    parts = [utterances(0, 4), utterances(4, N)]
    samplers = [dataio.sampler.ReproducibleRandomSampler(part) for part in parts]
    return saveable(ConcatDataset(parts), batch_sampler=dataio.sampler.ConcatDatasetBatchSampler(samplers, [1, 2]))


def wrapped_sampler():
    data = utterances(0, 11)
    sampler = dataio.sampler.DistributedSamplerWrapper(dataio.sampler.ReproducibleRandomSampler(data))
    return saveable(data, batch_size=4, sampler=sampler)


def wrapped_batch_sampler():
    data = utterances(0, 9)
    batches = torch.utils.data.BatchSampler(dataio.sampler.ReproducibleRandomSampler(data), 3, drop_last=False)
    return saveable(data, batch_sampler=dataio.sampler.DistributedSamplerWrapper(batches))


def looped():
    return dataio.dataloader.LoopedLoader(ordered(), epoch_length=2)


every_loader = pytest.mark.parametrize("make", [ordered, shuffled, with_a_worker, by_duration, concatenated])


@pytest.mark.parametrize("make", [ordered, shuffled, with_a_worker])
def test_rebuilds(make):
    checks.check_rebuilds(make(), ids)


@pytest.mark.parametrize("make", [by_duration, concatenated])
def test_a_batch_sampler_with_no_single_sampler_takes_no_new_one_but_shards(make):
    with pytest.raises(ReloaderError, match="distribute"):
        update_dataloader(make(), [5, 0, 3])
    checks.check_shards(make, range(N), ids)


@pytest.mark.parametrize("make", [ordered, shuffled, with_a_worker])
def test_shards(make):
    checks.check_shards(make, range(N), ids)


@pytest.mark.parametrize("make", [shuffled, by_duration, concatenated])
def test_shards_on_real_ranks(make):
    checks.check_shards_on_ranks(make, range(N), ids)


@pytest.mark.parametrize(("make", "size"), [(wrapped_sampler, 11), (wrapped_batch_sampler, 9)])
def test_the_distributed_wrapper_gives_each_sample_once(make, size):
    checks.check_shards_on_ranks(make, range(size), ids)


@every_loader
def test_resumes(make):
    checks.check_resumes(make, ids)


@every_loader
def test_predicts(make):
    checks.check_predicts(make(), range(N), ids)


def test_a_looped_loader_runs_on_across_epochs_or_is_refused():
    plain_loader = looped()
    expected = [checks.read(plain_loader, ids) for _ in range(3)]

    def check(**options):
        shares = [distribute(looped(), "validate", rank=rank, world_size=2, **options) for rank in range(2)]
        for batches in expected:
            assert sorted(flat([checks.read(share, ids) for share in shares])) == sorted(flat(batches))

    try:
        check()
    except ReloaderError as error:
        assert "presharded=False" in str(error)
        check(presharded=False)


def test_a_looped_loader_resumes_or_is_refused():
    with checks.right_or_refused():
        checks.check_resumes(looped, ids, presharded=False)


def test_a_looped_loader_labels_its_predictions_rightly_or_is_refused():
    loader = looped()
    checks.read(loader, ids)
    with checks.right_or_refused():
        result = checks.predicted(loader, ids)
        assert result.outputs.tolist() == result.indices.tolist()
