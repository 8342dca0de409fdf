"""The check that the three frameworks' resume tests share."""

from typing import NamedTuple

import torch

from tests.gpu.fixtures import SAMPLE_COUNT

# With two ranks, an epoch has 5 batches per rank and 3 optimizer steps, the last of a single batch.
BATCH_SIZE = 2
ACCUMULATION_STEPS = 2
EPOCH_COUNT = 2
STEPS_PER_EPOCH = 3
# In the first epoch, at its end, and in the second epoch.
CHECKPOINT_STEPS = [1, 3, 5]


class TrainingResult(NamedTuple):
    # For each optimizer step, the indices of the samples that this rank trained on.
    indices_by_step: dict[int, list[int]]
    # This rank's parameters, or its shards of them.
    parameters: list[float]


def get_local_parameters(model):
    shards = [each.to_local() if hasattr(each, "to_local") else each for each in model.parameters()]
    return torch.cat([shard.detach().flatten() for shard in shards]).tolist()


def resume_from_each_checkpoint(train, *args):
    return [train(*args, step) for step in CHECKPOINT_STEPS]


def assert_resume_is_exact(run_ranks, train, *args):
    """`train(*args, checkpoint_step=0)` saves a checkpoint after each step, or resumes from `checkpoint_step`."""
    uninterrupted = run_ranks(train, *args)
    for epoch in range(EPOCH_COUNT):
        steps = range(epoch * STEPS_PER_EPOCH, (epoch + 1) * STEPS_PER_EPOCH)
        indices = [index for result in uninterrupted for step in steps for index in result.indices_by_step[step]]
        assert sorted(indices) == list(range(SAMPLE_COUNT))
    for expected, resumed in zip(uninterrupted, run_ranks(resume_from_each_checkpoint, train, *args), strict=True):
        for checkpoint_step, actual in zip(CHECKPOINT_STEPS, resumed, strict=True):
            remaining = {step: each for step, each in expected.indices_by_step.items() if step >= checkpoint_step}
            assert actual.indices_by_step == remaining, f"resumed from step {checkpoint_step}"
            assert actual.parameters == expected.parameters, f"resumed from step {checkpoint_step}"
