"""Training with DDP and FSDP equals one process that takes each optimizer step on a single large batch."""

import itertools

import pytest
import torch
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, default_collate

from reloader import predict
from tests.gpu.fixtures import SAMPLE_COUNT, SOURCES, make_loader, make_model, make_samples, start_nccl

LEARNING_RATE = 0.1
COUNT_FUNCTIONS = {
    "samples": None,
    "tokens on the CPU": lambda batch: batch["mask"].sum(),
    "tokens on the GPU": lambda batch: batch["mask"].cuda().sum(),
}


def wrap_model(model, strategy):
    if strategy == "ddp":
        return DistributedDataParallel(model)
    if strategy == "fsdp":
        return FullyShardedDataParallel(model, auto_wrap_policy=ModuleWrapPolicy([torch.nn.Linear]))
    fully_shard(model[0])
    return fully_shard(model)


def compute_loss(model, batch, count_name, device):
    token_losses = (model(batch["features"].to(device)) - 1).square().sum(-1)
    if count_name == "samples":
        return token_losses.mean()
    return token_losses[batch["mask"].to(device)].mean()


def train_and_predict(strategy, source, count_name, window_size):
    """Returns this rank's sample indices in each optimizer step, and the trained model's outputs."""
    model = wrap_model(make_model().cuda(), strategy)
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE)
    loader = make_loader(source, "train", pin_memory=True, count=COUNT_FUNCTIONS[count_name])
    indices_by_step = []
    for window in loader.windows(window_size) if window_size else ([batch] for batch in loader):
        indices_by_step.append([])
        for batch in window:
            (compute_loss(model, batch, count_name, "cuda") * loader.loss_weight).backward()
            indices_by_step[-1] += [] if loader.is_padding else batch["index"].tolist()
        optimizer.step()
        optimizer.zero_grad()
    # The 5 batches do not divide among the ranks, and each forward pass of FSDP needs both.
    result = predict(model, DataLoader(make_samples(), 4), step=lambda model, batch: model(batch["features"]))
    return indices_by_step, result.outputs


def train_all_cases(strategy):
    start_nccl()
    cases = itertools.product(SOURCES, COUNT_FUNCTIONS, [None, 2])
    return {case: train_and_predict(strategy, *case) for case in cases}


def train_on_one_process(indices_by_step, count_name):
    model = make_model()
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE)
    for indices in indices_by_step:
        compute_loss(model, default_collate(make_samples(indices)), count_name, "cpu").backward()
        optimizer.step()
        optimizer.zero_grad()
    return model(default_collate(make_samples())["features"])


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "fully_shard"])
def test_weighted_training_equals_one_process(run_ranks, strategy):
    results_by_rank = run_ranks(train_all_cases, strategy)
    for case in results_by_rank[0]:
        _, count_name, _ = case
        indices_by_rank, outputs_by_rank = zip(*(results[case] for results in results_by_rank), strict=True)
        indices_by_step = [first + second for first, second in zip(*indices_by_rank, strict=True)]
        assert sorted(itertools.chain(*indices_by_step)) == list(range(SAMPLE_COUNT)), case
        expected = train_on_one_process(indices_by_step, count_name)
        for outputs in outputs_by_rank:
            assert torch.allclose(outputs, expected, atol=1e-5), case
