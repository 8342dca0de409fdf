"""What works with a plain loader in a Trainer works with ours, or is refused on every rank."""

import os
import pathlib

import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
import torchmetrics
from pytorch_lightning.callbacks import BasePredictionWriter, ModelCheckpoint, OnExceptionCheckpoint
from pytorch_lightning.strategies import DeepSpeedStrategy, ModelParallelStrategy
from torch.utils.data import DataLoader

from reloader import ReloaderError, distribute, gather
from reloader._lightning import internals
from reloader.lightning import OrderedPredictionWriter
from tests.lightning.models import eleven, module, trainer
from tests.ranks.harness import TIMEOUT
from tests.support import Counting, Noisy, flat, import_library, noise, on_ranks, outcomes, raises_on_all, seed_all
from tests.training.loaders import make

# Lightning turns inference mode off under the first, and leaves it on under the second as under NCCL.
both_modes = pytest.mark.parametrize("backend", ["gloo", "cpu:gloo"], ids=["no_grad", "inference mode"])


def detection(number):
    generator = torch.Generator().manual_seed(number)
    corners = 20 * torch.rand(1 + number % 3, 2, generator=generator)
    boxes = torch.cat([corners, corners + 10], 1)
    labels = torch.arange(len(boxes)) % 2
    found = boxes + 3 * torch.rand(boxes.shape, generator=generator)
    scores = torch.rand(len(boxes), generator=generator)
    return {"boxes": found, "scores": scores, "labels": labels}, {"boxes": boxes, "labels": labels}


@both_modes
@pytest.mark.parametrize(("size", "world", "pad"), [(7, 2, None), (2, 3, True)])
def test_mean_average_precision_equals_that_of_one_process(backend, size, world, pad):
    library = import_library("torchmetrics.detection.mean_ap")

    class Detector(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.metric = library.MeanAveragePrecision(backend="faster_coco_eval")

        def validation_step(self, batch):
            self.metric.update(*map(list, zip(*map(detection, batch.tolist()))))

        def on_validation_epoch_end(self):
            self.log("map", self.metric.compute()["map"])

    def main(rank):
        loader = distribute(DataLoader(range(size), 2), "validate", pad=pad)
        return trainer(world=world).validate(Detector(), loader, verbose=False)[0]["map"]

    (expected,) = trainer().validate(Detector(), DataLoader(range(size), 2), verbose=False)
    assert 0 < expected["map"] < 1
    assert on_ranks(world, main, backend=backend, timeout=TIMEOUT) == [pytest.approx(expected["map"])] * world


def test_a_list_state_is_left_as_it_was_and_computes_after_the_trainer():
    class Seen(torchmetrics.Metric):
        def __init__(self):
            super().__init__()
            self.add_state("seen", [], dist_reduce_fx=None)

        def update(self, batch):
            self.seen += list(batch)

        def compute(self):
            return sorted(torch.stack(self.seen).tolist())

    def main(rank):
        metric = Seen()
        model = module(validation_step=lambda self, batch: metric.update(batch))
        trainer(world=2).validate(model, distribute(DataLoader(range(7), 2), "validate"), verbose=False)
        return metric.compute(), len(metric.seen)

    assert on_ranks(2, main, timeout=TIMEOUT) == [(list(range(7)), 4), (list(range(7)), 3)]


class Gathering(pl.LightningModule):
    def __init__(self, where):
        super().__init__()
        self.where, self.rows, self.found = where, [], []

    def gathered(self, rows, mask):
        return self.all_gather(rows)[self.all_gather(mask.int()).bool()].tolist()

    def validation_step(self, batch):
        mask = self.trainer.val_dataloaders.sample_mask
        self.log("mean", batch.float().mean(), sync_dist=True)
        if self.where == "step":
            self.found += self.gathered(batch, mask)
        self.rows.append((batch, mask))

    def on_validation_epoch_end(self):
        rows, mask = map(torch.cat, zip(*self.rows))
        if self.where == "end":
            self.found = self.gathered(rows, mask)
        elif self.where == "advised":
            self.found = gather(rows).tolist()
        assert self.all_gather(torch.tensor(len(rows))).sum() >= 7


def validate_gathering(where, batch_size, **options):
    loader = distribute(DataLoader(range(7), batch_size), "validate", **options)
    trainer(world=2).validate(model := Gathering(where), loader, verbose=False)
    return sorted(model.found)


@both_modes
@pytest.mark.parametrize("where", ["step", "end"])
@pytest.mark.parametrize("batch_size", [1, 2], ids=["unequal steps", "unequal sizes"])
def test_all_gather_of_uneven_shares_is_refused_and_works_as_advised(backend, where, batch_size):
    options = {"backend": backend, "timeout": TIMEOUT}
    raises_on_all(2, lambda _: validate_gathering(where, batch_size), "reloader.gather", "pad='samples'", **options)

    def advised(rank):
        return validate_gathering(where, batch_size, pad="samples"), validate_gathering("advised", batch_size)

    assert on_ranks(2, advised, **options) == [(list(range(7)),) * 2] * 2


def test_a_sharded_model_validates_and_predicts_with_unequal_steps():
    class Sharded(pl.LightningModule):
        def configure_model(self):
            if not hasattr(self, "layer"):
                self.layer = torch.nn.Linear(2, 2, bias=False)
                torch.nn.init.eye_(self.layer.weight)
                dist.fsdp.fully_shard(self.layer, mesh=self.device_mesh["data_parallel"], reshard_after_forward=True)

        def validation_step(self, batch):
            self.log("mean", self.layer(batch).mean(), sync_dist=True)

        def predict_step(self, batch):
            return self.layer(batch)[:, 0]

    def main(rank):
        loader, model = DataLoader(torch.arange(7.0)[:, None].repeat(1, 2)), Sharded()
        running = trainer(world=2, strategy=ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1))
        (result,) = running.validate(model, distribute(loader, "validate"), verbose=False)
        return result["mean"], torch.cat(running.predict(model, distribute(loader, "predict"))).tolist()

    import_library("torch.distributed.fsdp")
    assert on_ranks(2, main, timeout=TIMEOUT) == [(3, [0, 2, 4, 6]), (3, [1, 3, 5])]


def test_deepspeed_finds_the_batch_size():
    running, model = trainer(), module(train_dataloader=lambda _: eleven("train", batch=3))
    running._data_connector.attach_data(model)
    assert DeepSpeedStrategy._auto_select_batch_size(type("Strategy", (), {"lightning_module": model})) == 3


def fit_sixteen(ours, checkpoint=None, **options):
    loader, seen = DataLoader(range(16)), []
    model = module(training_step=lambda self, batch: (seen.append(batch.item()), self.weight.sum())[1])
    saving = ModelCheckpoint("saved", "{step}", every_n_train_steps=1, save_top_k=-1)
    options |= {} if checkpoint else {"callbacks": saving, "enable_checkpointing": True}
    running = trainer(max_epochs=2 if checkpoint else 1, **options)
    running.fit(model, distribute(loader, "train") if ours else loader, ckpt_path=checkpoint)
    if not checkpoint:
        running.save_checkpoint("end.ckpt")
    return seen


def test_a_checkpoint_from_before_distribute_starts_its_epoch_again():
    fit_sixteen(ours=False)
    assert fit_sixteen(True, "saved/step=5.ckpt") == [*range(16)] * 2
    assert fit_sixteen(True, "end.ckpt") == [*range(16)]


def test_our_checkpoint_with_a_plain_loader_is_refused_unless_its_epoch_has_ended():
    fit_sixteen(ours=True)
    with pytest.raises(ReloaderError, match="end of an epoch"):
        fit_sixteen(False, "saved/step=5.ckpt")
    assert fit_sixteen(False, "end.ckpt") == [*range(16)]


def logging(names_by_rank, **options):
    def step(self, batch):
        for name in names_by_rank[self.global_rank]:
            self.log(name, float(ord(name)), sync_dist=True, **options)
        return self.weight.sum()

    return module(validation_step=step, training_step=step)


@both_modes
def test_values_that_ranks_log_in_another_order_are_matched_by_name(backend):

    def main(rank):
        return trainer(world=2).validate(logging(["ab", "ba"]), eleven("validate"), verbose=False)

    assert on_ranks(2, main, backend=backend, timeout=TIMEOUT) == [[{"a": 97, "b": 98}]] * 2


@pytest.mark.parametrize(
    ("names", "stage", "on_step"),
    [
        (["a", "b"], "validate", False),
        (["", "b"], "validate", False),
        (["ab", "a"], "fit", False),
        (["a", "b"], "fit", True),
    ],
)
def test_names_that_differ_by_rank_are_refused(names, stage, on_step):
    def main(rank):
        model = logging(names, on_step=on_step, on_epoch=not on_step)
        getattr(trainer(world=2, max_epochs=1), stage)(model, eleven("train"))

    raises_on_all(2, main, "Log the same names", timeout=TIMEOUT)


class Dropping(pl.LightningModule):
    """It draws from every generator, also before the step."""

    def __init__(self, kind, fail_at=None):
        super().__init__()
        self.kind, self.fail_at, self.steps = kind, fail_at, 0
        self.weight = torch.nn.Parameter(torch.zeros(8, dtype=torch.float64))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.5)

    def train_dataloader(self):
        return make(self.kind, range(19), 2)

    def val_dataloader(self):
        return eleven("validate")

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch + sum(noise()) * self.trainer.training

    def training_step(self, batch):
        self.steps += 1
        if self.steps == self.fail_at:
            raise ZeroDivisionError
        loss = (torch.dropout(self.weight + 1, 0.5, True) - batch.mean()).square().mean()
        return loss * self.trainer.train_dataloader.loss_weight

    def validation_step(self, batch):
        pass


class Always(pl.Callback):
    def on_train_batch_end(self, running, *_):
        running.save_checkpoint(f"saved/batch-{running.current_epoch}-{running.fit_loop.batch_idx}.ckpt")


@pytest.mark.parametrize(
    ("world", "kind", "reload"),
    [(1, "indexed", 0), (2, "indexed", 1), (2, "shards", 0), (1, "stream", 1), (2, "presharded", 0)],
)
def test_dropout_and_accumulation_resume_bit_for_bit_from_every_kind_of_checkpoint(world, kind, reload):
    def fit(checkpoint=None, fail_at=None, callbacks=()):
        options = {"accumulate_grad_batches": 3, "reload_dataloaders_every_n_epochs": reload, "max_epochs": 2}
        running = trainer(world=world, callbacks=list(callbacks), enable_checkpointing=bool(callbacks), **options)
        running.fit(model := Dropping(kind, fail_at), ckpt_path=checkpoint)
        return model.weight.tolist()

    def main(rank):
        ends = ModelCheckpoint("saved", "end-{epoch}", save_top_k=-1, save_on_train_epoch_end=True)
        validated = ModelCheckpoint("saved", "val-{epoch}", save_top_k=-1, save_on_train_epoch_end=False, mode="max")
        seed_all(rank)
        expected = fit(callbacks=[Always(), ends, validated])
        for fail_at in (2, 5, 7):
            seed_all(rank)
            with pytest.raises(ZeroDivisionError):
                fit(fail_at=fail_at, callbacks=[OnExceptionCheckpoint("saved", f"failed-{fail_at}")])
        for path in sorted(pathlib.Path("saved").iterdir()):
            seed_all(77)
            assert fit(path) == expected, path.name

    on_ranks(world, main, timeout=120)


class Shrinking(Noisy):
    def set_epoch(self, epoch):
        self.size = 6 - 2 * epoch


@pytest.mark.parametrize("accumulate", [1, 4])
def test_an_epoch_that_is_shorter_than_the_cached_length_steps_and_validates(accumulate):
    validated = []
    model = module(on_validation_end=lambda self: validated.append(self.global_step))
    running = trainer(max_epochs=3, num_sanity_val_steps=0, accumulate_grad_batches=accumulate)
    running.fit(model, distribute(DataLoader(Shrinking(6)), "train"), eleven("validate"))
    assert validated == {1: [6, 10, 12], 4: [2, 3, 4]}[accumulate]


def test_a_stream_that_ends_before_its_length_is_refused_if_validation_would_be_lost():
    def loader():
        return distribute(DataLoader(type("Long", (Counting,), {"__len__": lambda _: 9})(0, 5, noisy=True)), "train")

    trainer(max_epochs=1).fit(module(), loader())
    with pytest.raises(ReloaderError, match="skipped its validation"):
        trainer(max_epochs=1).fit(module(), loader(), eleven("validate"))


def test_a_trainer_that_has_lost_the_callback_is_refused_and_works_as_advised():
    (running := trainer()).callbacks = []
    with pytest.raises(ReloaderError, match="append"):
        running.validate(module(), eleven("validate"))
    (running := trainer()).callbacks.append(pl.Callback())
    assert running.validate(module(), eleven("validate"), verbose=False)[0]["logged"] == 5


def test_a_trainer_that_lacks_a_private_name_runs_plain_loaders_and_refuses_ours(monkeypatch):
    monkeypatch.setattr(internals, "_NEEDED", (*internals._NEEDED, "fit_loop.gone"))
    assert trainer().validate(module(), DataLoader(Noisy(3)), verbose=False)[0]["logged"] == 1
    with pytest.raises(ReloaderError, match=r"fit_loop\.gone.*Lightning 2\.6"):
        trainer().validate(module(), eleven("validate"))


@both_modes
def test_a_writer_of_the_users_gets_outputs_and_indices_that_match(backend):
    class Writer(BasePredictionWriter):
        def write_on_epoch_end(self, running, model, predictions, batch_indices):
            self.found = [each["index"].tolist() for each in predictions], batch_indices[0]

    def main(rank):
        writer, ours = Writer("epoch"), OrderedPredictionWriter()
        loader = distribute(DataLoader(Noisy(5)), "predict", pad=True)
        outputs = trainer(world=2, callbacks=[writer, ours]).predict(module(), loader)
        assert type(outputs) is list and len(outputs) == len(writer.found[0])
        assert writer.found[0] == writer.found[1] and len(ours.gather_all_predictions()) == 5
        return writer.found[0]

    assert sorted(flat(on_ranks(2, main, backend=backend))) == list(range(5))


def test_an_exception_on_rank_0_alone_still_writes_its_checkpoint():
    def main(rank):
        class Saving(OnExceptionCheckpoint):
            def on_exception(self, running, *_):
                torch.save(running._checkpoint_connector.dump_checkpoint(), "alone.ckpt")
                os._exit(0)

        running = trainer(world=2, max_epochs=1, callbacks=[Saving(".")], enable_checkpointing=True)
        running.fit(Dropping("indexed", fail_at=None if rank else 2))

    outcomes(2, main, timeout=15)
    assert torch.load("alone.ckpt", weights_only=False)["reloader"]["random"][0] is not None
