"""A training step in each framework with our loader and with its own, and resuming Hugging Face's Trainer."""

import tempfile

import accelerate
import pytorch_lightning as pl
import torch
import torch.distributed as dist
import transformers
from torch.utils.data import DataLoader

import reloader
import reloader.accelerate
import reloader.transformers
from benchmarks import streams
from benchmarks.measure import FLOOR, OURS, Row, race

STEPS, BATCH, LENGTH = 60, 8, 32
torch.manual_seed(0)
ROWS = [{"input_ids": row, "labels": row} for row in torch.randint(0, 256, (2 * STEPS * BATCH, LENGTH))]


def new_model():
    torch.manual_seed(0)
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=256, n_embd=32, n_layer=1, n_head=2))


def arguments(folder, **settings):
    quiet = {"report_to": [], "disable_tqdm": True, "logging_strategy": "no", "save_strategy": "no"}
    return transformers.TrainingArguments(folder, use_cpu=True, **quiet | settings)


def trainer_of(cls, settings, **parts):
    trainer = cls(new_model(), settings, **parts)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def hugging_face(cls, folder):
    settings = arguments(folder, num_train_epochs=1, per_device_train_batch_size=BATCH, gradient_accumulation_steps=2)
    trainer_of(cls, settings, train_dataset=ROWS).train()


def accelerated(is_ours):
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
    model = new_model()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    loader = DataLoader(ROWS, BATCH, shuffle=True)
    for batch in reloader.accelerate.prepare(accelerator, loader, "train") if is_ours else accelerator.prepare(loader):
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch).loss)
            optimizer.step()
            optimizer.zero_grad()


class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = new_model()

    def training_step(self, batch):
        return self.model(**batch).loss * getattr(self.trainer.train_dataloader, "loss_weight", 1)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def lightning(is_ours):
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"], False)
    trainer = pl.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, accumulate_grad_batches=2, **quiet)
    loader = DataLoader(ROWS, BATCH, shuffle=True)
    trainer.fit(Module(), reloader.distribute(loader, "train") if is_ours else loader)


def as_tokens(rows):
    tokens = torch.tensor([[row["id"] % 256, 0] for row in rows])
    return {"input_ids": tokens, "labels": tokens}


class Stop(transformers.TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **_):
        control.should_training_stop = state.global_step >= self.step


def resuming(folder, stream):
    """Large batches keep the run short that makes the checkpoint."""
    batch = 500
    done = int(0.9 * streams.N / 2 / batch)

    def run(name, stop, checkpoint=None):
        cls, data = (
            (reloader.transformers.Trainer, reloader.Shards(stream)) if name == OURS else (transformers.Trainer, stream)
        )
        saving = {} if checkpoint else {"save_strategy": "steps", "save_steps": done}
        settings = arguments(
            f"{folder}/{name}",
            max_steps=2 * done,
            per_device_train_batch_size=batch,
            remove_unused_columns=False,
            **saving,
        )
        trainer = trainer_of(cls, settings, train_dataset=data, data_collator=as_tokens, callbacks=[Stop(stop)])
        trainer.train(checkpoint)

    names = [OURS, "its own resume"]
    for name in names:
        run(name, done)
    return race(
        {name: lambda name=name: run(name, done + 1, f"{folder}/{name}/checkpoint-{done}") for name in names}, 3
    )


def rows():
    transformers.logging.set_verbosity_error()
    with tempfile.TemporaryDirectory() as own_folder:
        folder = streams.from_rank_0(own_folder)
        epochs = {
            "Hugging Face's `Trainer`": lambda is_ours: hugging_face(
                reloader.transformers.Trainer if is_ours else transformers.Trainer, folder
            ),
            "Accelerate": accelerated,
            "Lightning": lightning,
        }
        for name, epoch in epochs.items():
            times = race({OURS: lambda epoch=epoch: epoch(True), FLOOR: lambda epoch=epoch: epoch(False)}, 7)
            yield Row(f"{STEPS} batches of a tiny GPT-2 in {name}", times, interface=name.split()[-1].strip("`"))
        with streams.local_stream() as files:
            times = resuming(folder, streams.shuffled(files))
        yield Row("Resuming that `Trainer` at 90% of the stream of 1,000 shards", times, times=20, interface="Trainer")
        dist.barrier()
