"""Accelerate with DDP and FSDP."""

import pytest
import torch
from torch.utils.data import DataLoader

from tests.gpu import resuming
from tests.gpu.fixtures import SAMPLE_COUNT, AugmentedSamples, make_model, make_samples
from tests.support import import_library

accelerate = import_library("accelerate")
reloader_accelerate = import_library("reloader.accelerate")

FSDP_OPTIONS = {"fsdp1": {"fsdp_version": 1, "use_orig_params": True}, "fsdp2": {"fsdp_version": 2}}


def train(strategy, checkpoint_step=0):
    plugin = None if strategy == "ddp" else accelerate.FullyShardedDataParallelPlugin(**FSDP_OPTIONS[strategy])
    accelerator = accelerate.Accelerator(gradient_accumulation_steps=resuming.ACCUMULATION_STEPS, fsdp_plugin=plugin)
    assert accelerator.distributed_type == ("MULTI_GPU" if strategy == "ddp" else "FSDP")
    model = make_model(seed=checkpoint_step, dropout=0.3)
    torch.cuda.manual_seed(100 * checkpoint_step + accelerator.process_index)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=0.01))
    loader = DataLoader(AugmentedSamples(), resuming.BATCH_SIZE, shuffle=True, num_workers=2, pin_memory=True)
    loader = reloader_accelerate.prepare(accelerator, loader, "train")
    if checkpoint_step:
        accelerator.load_state(f"checkpoint-{checkpoint_step}")

    step = checkpoint_step
    indices_by_step = {}
    while step < resuming.EPOCH_COUNT * resuming.STEPS_PER_EPOCH:
        for batch in loader:
            indices_by_step.setdefault(step, []).extend(batch["index"].tolist())
            with accelerator.accumulate(model):
                accelerator.backward((model(batch["features"]) - 1).square().mean())
                optimizer.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients:
                step += 1
                if not checkpoint_step:
                    accelerator.save_state(f"checkpoint-{step}")
    result = resuming.TrainingResult(indices_by_step, resuming.get_local_parameters(model))

    gathered_indices = []
    for batch in reloader_accelerate.prepare(accelerator, DataLoader(make_samples(), 4), "validate"):
        with torch.no_grad():
            model(batch["features"])  # With FSDP this is a collective.
        gathered_indices.append(accelerator.gather_for_metrics(batch["index"]))
    assert torch.equal(torch.cat(gathered_indices), torch.arange(SAMPLE_COUNT, device=accelerator.device))
    return result


@pytest.mark.parametrize("strategy", ["ddp", "fsdp1", "fsdp2"])
def test_resume_equals_uninterrupted_run(run_ranks, strategy):
    resuming.assert_resume_is_exact(run_ranks, train, strategy)
