"""Pinned memory, and CUDA in workers."""

import itertools

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from reloader import distribute
from tests.gpu.fixtures import SOURCES, make_sample, start_nccl
from tests.gpu.pinning import assert_pinned_fields, record_epochs


def record_pinned_epochs(source):
    start_nccl()
    return [record_epochs(source, num_workers, pin_memory=True) for num_workers in (0, 2)]


@pytest.mark.parametrize("source", SOURCES)
def test_every_batch_is_pinned_with_and_without_workers(run_ranks, source):
    for records_by_rank in zip(*run_ranks(record_pinned_epochs, source), strict=True):
        assert_pinned_fields(source, records_by_rank, expected_fields=set(make_sample(0)))


def record_unpinned_epochs():
    dist.init_process_group("gloo")
    records = [record_epochs(source, num_workers=0, pin_memory=False) for source in SOURCES]
    return records, torch.cuda.is_initialized()


def test_loading_without_pin_memory_does_not_pin_or_initialize_cuda(run_ranks):
    records, is_initialized = zip(*run_ranks(record_unpinned_epochs), strict=True)
    for source, *records_by_rank in zip(SOURCES, *records, strict=True):
        assert_pinned_fields(source, records_by_rank, expected_fields=set())
    assert is_initialized == (False, False)


class CudaSquares(IterableDataset):
    """A stateful stream that computes on the GPU, long enough for its workers' states to be saved."""

    sample_count = 240

    def __init__(self):
        self.offset = 0

    def __iter__(self):
        worker = get_worker_info()
        for value in range(self.sample_count)[worker.id :: worker.num_workers][self.offset :]:
            self.offset += 1
            yield torch.tensor(value, device="cuda").square().item()
        self.offset = 0

    def state_dict(self):
        return {"offset": self.offset}

    def load_state_dict(self, state):
        self.offset = state["offset"]


def read_and_resume_cuda_stream(checkpoint_step):
    def make_cuda_loader():
        return distribute(DataLoader(CudaSquares(), num_workers=2), "train", seed=0, presharded=False)

    loader = make_cuda_loader()
    iterator = iter(loader)
    values = [batch.item() for batch in itertools.islice(iterator, checkpoint_step)]
    state = loader.state_dict()
    values += [batch.item() for batch in iterator]
    resumed = make_cuda_loader()
    resumed.load_state_dict(state)
    return values, [batch.item() for batch in resumed]


def test_stream_whose_worker_initializes_cuda_loads_and_resumes(run_ranks):
    checkpoint_step = 200
    [(values, resumed_values)] = run_ranks(read_and_resume_cuda_stream, checkpoint_step, world_size=1)
    assert values == [value**2 for value in range(CudaSquares.sample_count)]
    assert resumed_values == values[checkpoint_step:]
