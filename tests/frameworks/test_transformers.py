"""Hugging Face's `Trainer` and `Seq2SeqTrainer` with the mixin."""

import pathlib

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from reloader import DistributedLoader, ReloaderError, Shards, distribute
from tests.support import flat, import_library, on_ranks, raises_on_all

transformers = import_library("transformers")
datasets = import_library("datasets")
accelerate = import_library("accelerate")
ours = import_library("reloader.transformers")
GPT2, T5, BERT = transformers.GPT2LMHeadModel, transformers.T5ForConditionalGeneration, transformers.BertForMaskedLM

N = 23
# A row's first token is its number.
ROWS = [{"input_ids": [n, *((n * 7 + step) % 30 for step in range(2 + n % 5))]} for n in range(N)]


class Seq2SeqTrainer(ours.TrainerMixin, transformers.Seq2SeqTrainer):
    pass


def collate(rows):
    tokens = [torch.tensor(row["input_ids"]) for row in rows]
    labels = torch.nn.utils.rnn.pad_sequence(tokens, batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": (labels >= 0).long(), "labels": labels}


def new_model(kind, dropout):
    torch.manual_seed(0)
    if kind is GPT2:
        dropouts = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
        config = transformers.GPT2Config(vocab_size=32, n_embd=8, n_layer=1, n_head=2, n_positions=8, **dropouts)
    elif kind is T5:
        sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
        config = transformers.T5Config(vocab_size=32, dropout_rate=dropout, decoder_start_token_id=0, **sizes)
    else:
        sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
        dropouts = dict.fromkeys(["hidden_dropout_prob", "attention_probs_dropout_prob"], dropout)
        config = transformers.BertConfig(vocab_size=32, **sizes, **dropouts)
    return kind(config)


def data_of(kind):
    if kind == "shards":
        return Shards([ROWS[:14], ROWS[14:17], [], ROWS[17:]], shuffle=True)
    arrow = datasets.Dataset.from_list(ROWS)
    return arrow.to_iterable_dataset(num_shards=2) if kind == "stream" else arrow


def new_trainer(data="arrow", model=GPT2, dropout=0.0, cls=None, metrics=None, **settings):
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    defaults = {
        "output_dir": "run",
        "use_cpu": True,
        "report_to": [],
        "disable_tqdm": True,
        "logging_strategy": "no",
        "save_strategy": "no",
        "per_device_train_batch_size": 1 if data == "single" else 2,
        "per_device_eval_batch_size": 1 if data == "single" else 3,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 2,
        "max_steps": 100 if data in ("shards", "stream") else -1,
        "optim": "sgd",
        "learning_rate": 0.1,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0,
        "train_sampling_strategy": "group_by_length" if data == "grouped" else "random",
    }
    arguments = transformers.Seq2SeqTrainingArguments(**defaults | settings)
    cls = cls or (Seq2SeqTrainer if model is T5 else ours.Trainer)
    options = {"data_collator": collate, "train_dataset": data_of(data), "compute_metrics": metrics}
    return cls(new_model(model, dropout), arguments, **options)


class Recording(transformers.TrainerCallback):
    """The numbers of each step's rows, as often as they have counted for the gradient."""

    def __init__(self, trainer, epochs):
        self.steps, self.epochs, self.rows = [[]], epochs, []
        trainer.add_callback(self)
        trainer.model.register_forward_hook(self.note, with_kwargs=True)

    def note(self, model, args, inputs, output):
        numbers = inputs["input_ids"][:, 0].tolist()
        if model.training:
            output.loss.register_hook(lambda gradient: self.steps[-1].extend(numbers if gradient else []))

    def on_step_end(self, *_, **__):
        self.steps.append([])

    def on_epoch_end(self, args, state, control, **_):
        self.epochs -= 1
        control.should_training_stop |= args.max_steps > 0 and state.epoch > 1 and not self.epochs


def train(checkpoint=None, epochs=2, **options):
    trainer = new_trainer(**options)
    recording = Recording(trainer, epochs)
    trainer.train(resume_from_checkpoint=checkpoint)
    return torch.cat([each.detach().flatten() for each in trainer.model.parameters()]).tolist(), recording.steps[:-1]


def steps_of(results):
    return [flat(list(parts)) for parts in zip(*(steps for _, steps in results))]


@pytest.mark.parametrize(
    ("world", "data", "model"),
    [
        (1, "grouped", GPT2),
        (2, "arrow", T5),
        (2, "stream", GPT2),
        (3, "single", GPT2),
        (3, "grouped", T5),
        (3, "shards", GPT2),
        (2, "shards", BERT),
    ],
)
def test_training_sees_each_sample_once_and_equals_one_process(world, data, model):
    results = on_ranks(world, lambda _: train(data=data, model=model))
    steps = steps_of(results)
    assert sorted(flat(steps)[:N]) == sorted(flat(steps)[N:]) == list(range(N))
    alone = new_model(model, 0.0)
    optimizer = torch.optim.SGD(alone.parameters(), 0.1)
    for numbers in steps:
        batch = collate([ROWS[number] for number in numbers])
        # The Trainer divides GPT-2's loss by all labels, also the first.
        alone(**batch, **{"num_items_in_batch": batch["attention_mask"].sum()} if model is GPT2 else {}).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert results[0][0] == pytest.approx(torch.cat([each.flatten() for each in alone.parameters()]).tolist(), abs=2e-4)


def checkpoints():
    return sorted(pathlib.Path("run").glob("checkpoint-*"), key=lambda path: int(path.name.split("-")[1]))


@pytest.mark.parametrize(
    ("world", "other", "data", "model"), [(2, 3, "arrow", T5), (1, 2, "grouped", GPT2), (2, 1, "shards", GPT2)]
)
def test_a_resume_is_bit_for_bit_on_the_same_ranks_and_loses_nothing_on_others(world, other, data, model):
    options = {"data": data, "model": model, "dropout": 0.2}
    results = on_ranks(world, lambda _: train(save_strategy="steps", save_steps=1, **options))
    steps = steps_of(results)

    def resume_from_each(rank):
        paths = checkpoints()[:-1]
        epochs = [2 - (len(flat(steps[:done])) >= N) for done in range(1, len(paths) + 1)]
        return [train(str(path), left, **options) for path, left in zip(paths, epochs)]

    for done, resumed in enumerate(zip(*on_ranks(world, resume_from_each, timeout=120)), 1):
        assert steps_of(resumed) == steps[done:] and resumed[0][0] == results[0][0]
    for done, resumed in enumerate(zip(*on_ranks(other, resume_from_each, timeout=120)), 1):
        seen = flat(steps[:done] + steps_of(resumed))
        assert sorted(seen[:N]) == sorted(seen[N:]) == list(range(N))


def test_resume_takes_the_optimizer_step_of_a_short_last_window():
    def main(rank):
        options = {"per_device_train_batch_size": 5, "dropout": 0.2}  # 5 batches in windows of 2
        parameters, steps = train(save_strategy="steps", save_steps=1, **options)
        assert train("run/checkpoint-1", **options) == (parameters, steps[1:])

    on_ranks(1, main)


def test_trainer_raises_for_a_transformers_version_that_would_skip_that_step(monkeypatch):
    monkeypatch.setattr("reloader._transformers.mixin.transformers.__version__", "5.27.0")
    raises_on_all(1, lambda _: new_trainer(), "transformers>=5.27.1", "5.27.0 is installed")


def test_resume_loads_no_skipped_sample_but_those_of_the_fingerprint():
    class Noting(list):
        loaded = []

        def __getitem__(self, number):
            self.loaded.append(number)
            return super().__getitem__(number)

    def main(rank):
        _, steps = train(save_strategy="steps", save_steps=4, num_train_epochs=1)
        trainer = new_trainer(num_train_epochs=1)
        trainer.train_dataset = Noting(ROWS)
        trainer.train(resume_from_checkpoint="run/checkpoint-4")
        assert set(Noting.loaded) == {*steps[0][:2], *flat(steps[4:])} and trainer.state.epoch == 1

    on_ranks(1, main)


def test_a_checkpoint_of_the_stock_trainer_resumes_between_epochs_and_is_refused_inside_one():
    on_ranks(2, lambda _: train(cls=transformers.Trainer, save_strategy="steps", save_steps=1))
    raises_on_all(2, lambda _: train("run/checkpoint-4"), "stock Trainer", "ignore_data_skip")

    def main(rank):
        return train("run/checkpoint-3"), train("run/checkpoint-4", ignore_data_skip=True)

    for results in zip(*on_ranks(2, main)):
        assert sorted(flat(steps_of(results))) == list(range(N))


def first_labels(prediction):
    return {"checksum": float(prediction.label_ids[:, 0] @ np.arange(len(prediction.label_ids)))}


@pytest.mark.parametrize(
    ("world", "data", "model"),
    [(1, "grouped", GPT2), (2, "arrow", T5), (3, "single", BERT), (3, "shards", GPT2), (2, "stream", T5)],
)
def test_evaluation_equals_one_process_with_one_batch(world, data, model):
    def main(rank):
        generates = {"predict_with_generate": True, "generation_max_length": 4} if model is T5 else {}
        trainer = new_trainer(data, model, metrics=first_labels, **generates)
        output = trainer.predict(data_of(data))
        return trainer.evaluate(data_of(data)), output.metrics["test_loss"], output.predictions, output.label_ids

    alone, everything = new_model(model, 0.0).eval(), collate(ROWS)
    output = alone(**everything)
    for metrics, test_loss, predictions, labels in on_ranks(world, main):
        assert metrics["eval_loss"] == pytest.approx(test_loss) == pytest.approx(output.loss.item(), abs=1e-5)
        assert metrics["eval_checksum"] == sum(n * n for n in range(N)) and labels[:, 0].tolist() == list(range(N))
        if model is T5:
            everything.pop("labels", None)
            assert predictions[:, :4].tolist() == alone.generate(**everything, max_length=4).tolist()
        else:
            np.testing.assert_allclose(predictions[:, :3], output.logits[:, :3].detach(), atol=1e-5)


def test_metrics_by_batch_see_each_sample_once_and_the_last_step():
    def main(rank):
        def metrics(prediction, compute_result):
            seen.extend(prediction.label_ids[:, 0].tolist())
            return {"rows": len(seen)} if compute_result else None

        seen = []
        return new_trainer(metrics=metrics, batch_eval_metrics=True).evaluate(data_of("shards"))["eval_rows"]

    assert on_ranks(2, main) == [N, N]


def test_evaluating_during_training_changes_nothing():
    def main(rank):
        class Evaluating(ours.Trainer):
            def __init__(self, *args, **kwargs):
                super().__init__(*args, **kwargs, eval_dataset=data_of("arrow"))

        assert train(cls=Evaluating, dropout=0.2, eval_strategy="steps", eval_steps=2) == train(dropout=0.2)

    on_ranks(2, main)


@pytest.mark.parametrize("prepares", [False, True])
def test_a_subclass_may_make_its_own_loader(prepares):
    class Own(ours.Trainer):
        def get_train_dataloader(self):
            loader = DataLoader(ROWS, 2, collate_fn=collate)
            return self.accelerator.prepare(loader) if prepares else distribute(loader, "train", seed=1)

    assert sorted(flat(steps_of(on_ranks(2, lambda _: train(cls=Own, num_train_epochs=1))))) == list(range(N))


def test_a_trainer_that_lacks_a_private_name_is_refused(monkeypatch):
    def main(rank):
        assert isinstance(new_trainer().get_train_dataloader(), DistributedLoader)
        monkeypatch.delattr(transformers.Trainer, "_init_training_state")
        with pytest.raises(ReloaderError, match=r"_init_training_state.*transformers 5\."):
            new_trainer()

    on_ranks(1, main)


def test_training_after_an_evaluation_still_averages_over_the_ranks():
    def main(rank):
        trainer = new_trainer(num_train_epochs=1)
        trainer.evaluate(data_of("arrow"))
        trainer.train()
        return [each.tolist() for each in trainer.model.parameters()]

    first, second = on_ranks(2, main)
    assert first == second


def test_each_of_several_datasets_is_evaluated_with_a_loss_for_each_sample():
    def main(rank):
        settings = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True, "include_for_metrics": ["loss"]}
        trainer = new_trainer(metrics=lambda prediction: {"losses": len(prediction.losses)}, **settings)
        metrics = trainer.evaluate({"a": ROWS[:8], "b": ROWS[8:]})
        return metrics["eval_a_losses"], metrics["eval_b_losses"]

    assert on_ranks(1, main) + on_ranks(2, main) == [(8, 15)] * 3


def test_an_epoch_that_a_callback_has_ended_stays_ended():
    class Short(ours.Trainer):
        def training_step(self, *args, **kwargs):
            self.control.should_epoch_stop = self.accelerator.sync_gradients and self.state.global_step % 2 == 1
            return super().training_step(*args, **kwargs)

    def main(rank):
        _, steps = train(cls=Short, save_strategy="epoch")
        assert train("run/checkpoint-2", cls=Short)[1] == steps[2:]

    on_ranks(1, main)
