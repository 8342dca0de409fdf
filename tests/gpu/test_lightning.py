"""Lightning's Trainer with DDP and FSDP."""

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.strategies import FSDPStrategy
from torch.utils.data import DataLoader, default_collate

from reloader import distribute
from reloader.lightning import OrderedPredictionWriter
from tests.gpu import resuming
from tests.gpu.fixtures import SAMPLE_COUNT, AugmentedSamples, make_model, make_samples


class Regressor(pl.LightningModule):
    def __init__(self, seed=0):
        super().__init__()
        self.layers = make_model(seed, dropout=0.3)
        self.indices_by_step = {}

    def training_step(self, batch):
        loader = self.trainer.train_dataloader
        self.indices_by_step.setdefault(self.global_step, []).extend(batch["index"].tolist())
        return (self.layers(batch["features"]) - 1).square().mean() * loader.loss_weight

    def validation_step(self, batch):
        self.layers(batch["features"])  # With FSDP this is a collective.
        self.log("mean_index", batch["index"].float().mean(), sync_dist=True, batch_size=len(batch["index"]))

    def predict_step(self, batch):
        return self.layers(batch["features"])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)

    def on_train_end(self):
        self.trained_parameters = resuming.get_local_parameters(self)


def make_trainer(strategy, **options):
    if strategy != "ddp":
        strategy = FSDPStrategy(auto_wrap_policy={torch.nn.Linear}, state_dict_type=strategy.removeprefix("fsdp-"))
    options |= {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return pl.Trainer(accelerator="cuda", devices=1, num_nodes=2, strategy=strategy, **options)


def make_evaluation_loader(mode):
    """Its 5 batches do not divide among the ranks."""
    return distribute(DataLoader(make_samples(), 4, pin_memory=True), mode)


def train(strategy, checkpoint_step=0):
    save_count = 0 if checkpoint_step else -1
    checkpoint = pl.callbacks.ModelCheckpoint("checkpoints", "{step}", every_n_train_steps=1, save_top_k=save_count)
    trainer = make_trainer(
        strategy,
        max_epochs=resuming.EPOCH_COUNT,
        accumulate_grad_batches=resuming.ACCUMULATION_STEPS,
        callbacks=[checkpoint],
    )
    module = Regressor(seed=checkpoint_step)
    torch.cuda.manual_seed(100 * checkpoint_step + trainer.global_rank)
    loader = DataLoader(AugmentedSamples(), resuming.BATCH_SIZE, shuffle=True, num_workers=2, pin_memory=True)
    path = f"checkpoints/step={checkpoint_step}.ckpt" if checkpoint_step else None
    trainer.fit(module, distribute(loader, "train"), make_evaluation_loader("validate"), ckpt_path=path)
    assert trainer.callback_metrics["mean_index"].item() == pytest.approx((SAMPLE_COUNT - 1) / 2)
    return resuming.TrainingResult(module.indices_by_step, module.trained_parameters)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp-full", "fsdp-sharded"])
def test_resume_equals_uninterrupted_run(run_ranks, strategy):
    resuming.assert_resume_is_exact(run_ranks, train, strategy)


def predict_with_writer(strategy):
    outputs = []
    for output_directory in (None, "predictions"):
        writer = OrderedPredictionWriter(output_directory)
        trainer = make_trainer(strategy, callbacks=[writer])
        trainer.predict(Regressor(), make_evaluation_loader("predict"), return_predictions=False)
        outputs.append(writer.gather_all_predictions()[:].outputs)
    return outputs


@pytest.mark.parametrize("strategy", ["ddp", "fsdp-full"])
def test_writer_returns_ordered_rows_in_memory_and_on_disk(run_ranks, strategy):
    expected = make_model()(default_collate(make_samples())["features"])
    for in_memory, on_disk in run_ranks(predict_with_writer, strategy):
        torch.testing.assert_close(in_memory, expected)
        torch.testing.assert_close(on_disk, expected)
