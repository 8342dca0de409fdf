"""A worker's batches arrive as from a plain loader, though small tensors travel otherwise."""

import os

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from reloader import Shards, distribute

DTYPES = [torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.float64, torch.complex64]


class Marked(torch.Tensor):
    pass


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(4))


def odd_tensors(samples):
    grid = torch.arange(24.0).reshape(4, 6) + samples[0]
    return [
        grid,
        grid[1:, ::2],
        grid.T,
        grid[0, 0].clone().expand(3, 2),
        grid.clone().requires_grad_(),
        torch.nn.Parameter(grid.clone()),
        grid.clone().as_subclass(Marked),
        grid.reshape(1, 2, 3, 4).contiguous(memory_format=torch.channels_last),
        torch.empty(0, 3),
        torch.ones(300, 300),
        *(grid.to(dtype) for dtype in DTYPES),
    ]


def facts(tensor):
    return type(tensor), tensor.dtype, tensor.stride(), tensor.storage_offset(), tensor.requires_grad, tensor.tolist()


@pytest.mark.parametrize(
    ("data", "context"),
    [(range(4), "fork"), (range(4), "spawn"), (Stream(), "fork"), (Stream(), "spawn"), (Shards([range(4)]), "fork")],
    ids=["indexed", "spawned", "stream", "spawned stream", "shards"],
)
def test_tensors_arrive_as_from_a_plain_loader(data, context):
    def loader(context):
        return DataLoader(data, 2, collate_fn=odd_tensors, num_workers=1, multiprocessing_context=context, timeout=60)

    for ours, plain in zip(distribute(loader(context), "test"), loader("fork"), strict=True):
        assert list(map(facts, ours)) == list(map(facts, plain))
        assert not ours[0].is_shared() and ours[9].is_shared()
        ours[0].zero_()
        assert not ours[1].any()


@pytest.mark.parametrize(
    "samples",
    [
        [torch.tensor(1.5), torch.tensor(2)],
        [torch.arange(6).reshape(2, 3).T] * 2,
        [np.ones((2, 3), np.float16)] * 2,
        [torch.ones(2).as_subclass(Marked)] * 2,
        [torch.empty(0, 2)] * 2,
    ],
    ids=["mixed dtypes", "transposed", "NumPy", "a subclass", "empty"],
)
def test_default_collate_gives_what_it_does_in_a_plain_worker(samples):
    loader = DataLoader(samples, 2, num_workers=1, timeout=60)
    assert list(map(facts, distribute(loader, "test"))) == list(map(facts, loader))


class OwnIter(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


@pytest.mark.parametrize("data", [range(4), Stream()], ids=["indexed", "stream"])
def test_a_subclass_gets_its_small_tensors_inline_too(data):
    batches = list(distribute(OwnIter(data, 2, num_workers=1, timeout=60), "test", presharded=False))
    assert torch.cat(batches).tolist() == [0, 1, 2, 3]
    assert not any(batch.is_shared() for batch in batches)


@pytest.fixture
def is_pinned(monkeypatch):
    """Without an accelerator, torch's pinning thread still runs, and gives tensors of a class that marks them."""
    if torch.cuda.is_available():
        return torch.Tensor.is_pinned
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    monkeypatch.setattr(torch.accelerator, "set_device_index", lambda index: None)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor, *device: tensor.as_subclass(Marked))
    return lambda tensor: type(tensor) is Marked


@pytest.mark.parametrize("pins", [False, True])
@pytest.mark.parametrize("data", [range(4), Stream(), Shards([range(4)])], ids=["indexed", "stream", "shards"])
def test_batches_are_pinned_as_by_a_plain_loader(data, pins, is_pinned):
    loader = DataLoader(data, 2, num_workers=1, pin_memory=pins, timeout=60)
    for batches in (loader, distribute(loader, "test")):
        assert [(batch.tolist(), is_pinned(batch)) for batch in batches] == [([0, 1], pins), ([2, 3], pins)]


@pytest.mark.fork_workers
def test_a_tensor_that_the_user_has_shared_stays_shared():
    shared = torch.zeros(2).share_memory_()
    (batch,) = distribute(DataLoader([0], collate_fn=lambda _: shared, num_workers=1, timeout=60), "test")
    batch += 1
    assert shared.tolist() == [1, 1]


def test_kept_batches_hold_no_file_descriptors():
    before = len(os.listdir("/dev/fd"))
    kept = list(distribute(DataLoader(torch.arange(10_000), num_workers=1, timeout=60), "test"))
    assert torch.equal(torch.cat(kept), torch.arange(10_000))
    assert len(os.listdir("/dev/fd")) < before + 50
