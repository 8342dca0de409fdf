"""Hugging Face's Trainer with DDP and FSDP."""

import pytest
import torch

from tests.gpu import resuming
from tests.gpu.fixtures import SAMPLE_COUNT

transformers = pytest.importorskip("transformers", minversion="5.27.1")
reloader_transformers = pytest.importorskip("reloader.transformers")

# A row's first token is its index.
ROWS = [{"input_ids": [index, *range(index % 7, index % 7 + 2 + index % 5)]} for index in range(SAMPLE_COUNT)]


def collate_rows(rows):
    tokens = [torch.tensor(row["input_ids"]) for row in rows]
    labels = torch.nn.utils.rnn.pad_sequence(tokens, batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": (labels >= 0).long(), "labels": labels}


def make_language_model(seed=0, dropout=0.0):
    torch.manual_seed(seed)
    dropouts = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
    config = transformers.GPT2Config(
        vocab_size=32, n_embd=16, n_layer=2, n_head=2, n_positions=8, use_cache=False, **dropouts
    )
    return transformers.GPT2LMHeadModel(config)


class RecordingTrainer(reloader_transformers.Trainer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.indices_by_step = {}

    def training_step(self, model, inputs, *args, **kwargs):
        self.indices_by_step.setdefault(self.state.global_step, []).extend(inputs["input_ids"][:, 0].tolist())
        return super().training_step(model, inputs, *args, **kwargs)


def make_trainer(strategy, model, **options):
    arguments = transformers.TrainingArguments(
        "checkpoints",
        fsdp=strategy == "fsdp",
        num_train_epochs=resuming.EPOCH_COUNT,
        per_device_train_batch_size=resuming.BATCH_SIZE,
        per_device_eval_batch_size=4,
        gradient_accumulation_steps=resuming.ACCUMULATION_STEPS,
        dataloader_num_workers=2,
        learning_rate=0.01,
        report_to=[],
        disable_tqdm=True,
        **options,
    )
    trainer = RecordingTrainer(model, arguments, data_collator=collate_rows, train_dataset=ROWS)
    assert trainer.accelerator.distributed_type == {"ddp": "MULTI_GPU", "fsdp": "FSDP"}[strategy]
    return trainer


def train(strategy, checkpoint_step=0):
    model = make_language_model(seed=checkpoint_step, dropout=0.2)
    trainer = make_trainer(strategy, model, save_strategy="no" if checkpoint_step else "steps", save_steps=1)
    trainer.train(resume_from_checkpoint=f"checkpoints/checkpoint-{checkpoint_step}" if checkpoint_step else None)
    return resuming.TrainingResult(trainer.indices_by_step, resuming.get_local_parameters(trainer.model))


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_resume_equals_uninterrupted_run(run_ranks, strategy):
    resuming.assert_resume_is_exact(run_ranks, train, strategy)


def train_and_predict(strategy):
    options = {"optim": "sgd", "lr_scheduler_type": "constant", "max_grad_norm": 0, "save_strategy": "no"}
    trainer = make_trainer(strategy, make_language_model(), **options)
    trainer.train()
    return trainer.indices_by_step, trainer.predict(ROWS)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_training_and_prediction_equal_one_process(run_ranks, strategy):
    indices_by_rank, predictions = zip(*run_ranks(train_and_predict, strategy), strict=True)
    model = make_language_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(resuming.EPOCH_COUNT * resuming.STEPS_PER_EPOCH):
        batch = collate_rows([ROWS[index] for indices in indices_by_rank for index in indices[step]])
        # The Trainer divides GPT-2's loss by the number of labels, including each row's first.
        model(**batch, num_items_in_batch=batch["attention_mask"].sum()).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    expected = model(**collate_rows(ROWS))
    for prediction in predictions:
        assert prediction.metrics["test_loss"] == pytest.approx(expected.loss.item(), abs=1e-5)
        # The shortest row has 3 tokens.
        torch.testing.assert_close(torch.from_numpy(prediction.predictions[:, :3]), expected.logits[:, :3])
