import contextlib
import functools
import importlib
import os

import pytest
import torch
import torch.distributed as dist
import torchmetrics
from torch.utils.data import DataLoader

from reloader import distribute, replace_dataloader_init_method
from tests import support, zoo
from tests.lightning.models import eleven, module, trainer
from tests.sharding.samplers import Stateful, Varying
from tests.support import ROOT, Noisy, flat, import_library, run

importlib.import_module("lightning.pytorch")  # once, before the ranks fork
on_ranks = functools.partial(support.on_ranks, group=False)
raises_on_all = functools.partial(support.raises_on_all, group=False)
PACKAGES = ["pytorch_lightning", "lightning.pytorch"]
SIZED = pytest.mark.parametrize("sized", [True, False])


def indices(seen, epoch):
    return [row[0] for records in seen for at, rows in records if at == epoch for row in rows]


@SIZED
@pytest.mark.parametrize("world", [1, 2, 3])
@pytest.mark.parametrize("given", ["directly", "by hooks", "by a data module"])
def test_each_sample_once_and_exact_means(world, given, sized):
    # Inference mode is on under "cpu:gloo", as under NCCL.
    backend = "gloo" if given == "directly" else "cpu:gloo"
    package = PACKAGES[world % 2]

    def main(rank):
        hooks = {
            "train_dataloader": lambda _: eleven("train", sized, batch=2),
            "val_dataloader": lambda _: [eleven("validate", sized), eleven("validate", batch=1)],
            "test_dataloader": lambda _: eleven("test", sized),
        }
        model, running = module(package, **hooks if given == "by hooks" else {}), trainer(package, world, max_epochs=2)
        fit = validate = test = {}
        if given == "directly":
            train, validate, test = ({"dataloaders": hook(None)} for hook in hooks.values())
            fit = {"train_dataloaders": train["dataloaders"], "val_dataloaders": validate["dataloaders"]}
        elif given == "by a data module":
            data = type("Data", (importlib.import_module(package).LightningDataModule,), hooks)()
            fit = validate = test = {"datamodule": data}
        running.fit(model, **fit)
        means = [value.item() for value in running.callback_metrics.values()]
        for results in (running.validate(model, **validate, verbose=False), running.test(model, **test, verbose=False)):
            means += [value for result in results for value in result.values()]
        return model.seen, means

    seen, means = zip(*on_ranks(world, main, backend=backend))
    assert sorted(indices(seen, 0)) == sorted(indices(seen, 1)) == list(range(11))
    assert not sized or indices(seen, 0) != indices(seen, 1)
    assert flat(list(means)) == pytest.approx([5.0] * 11 * world, abs=0 if world < 3 else 1e-6)


def resumable(kind):
    if kind == "two":
        return [eleven("train", batch=2), distribute(DataLoader(Noisy(5), 2, True), "train")]
    if kind == "own state":
        return distribute(DataLoader(Noisy(11), 2, sampler=Stateful(11, 0)), "train")
    return eleven("train", sized=kind != "unsized", batch=2)


def fit(package, world, kind, checkpoint=None, **options):
    callbacks = importlib.import_module(package).callbacks
    saving = [
        callbacks.ModelCheckpoint("saved", "step{step}", save_top_k=-1, every_n_train_steps=1),
        callbacks.ModelCheckpoint("saved", "end{step}", save_top_k=-1, save_on_train_epoch_end=kind != "validated"),
    ]
    # Asking for the number of steps makes the Trainer start its loaders before it restores them.
    scheduled = {"setup": lambda self, stage: self.trainer.estimated_stepping_batches} if kind == "scheduled" else {}
    model = module(package, **scheduled)
    options |= {} if checkpoint else {"callbacks": saving, "enable_checkpointing": True}
    trainer(package, world, max_epochs=3, **options).fit(
        model, resumable(kind), eleven("validate") if kind == "validated" else None, ckpt_path=checkpoint
    )
    return model.seen, model.weight.tolist()


@pytest.mark.parametrize("world", [1, 2, 3])
@pytest.mark.parametrize("kind", ["sized", "unsized", "two", "own state", "validated", "scheduled"])
def test_resuming_from_every_checkpoint_gives_the_same_bits(world, kind, tmp_path):
    package = PACKAGES[world % 2]

    def main(rank):
        seen, weight = fit(package, world, kind)
        paths = sorted((tmp_path / "saved").iterdir())
        assert len(paths) == 3 * (6 // world + 1)
        for number, path in enumerate(paths):
            torch.manual_seed(number)
            step = int(path.stem.split("=")[1]) * (2 if kind == "two" else 1)
            rest, resumed_weight = fit(package, world, kind, path)
            assert rest == seen[step:], path.name
            assert resumed_weight == (weight if world < 3 else pytest.approx(weight, abs=1e-14)), path.name

    on_ranks(world, main)


@pytest.mark.parametrize(("before", "after"), [(1, 3), (3, 1), (2, 3)])
def test_resuming_on_another_number_of_ranks_sees_each_remaining_sample_once(before, after):
    first = [seen[:1] for seen, _ in on_ranks(before, lambda _: fit(PACKAGES[0], before, "sized"))]
    rest = [seen for seen, _ in on_ranks(after, lambda _: fit(PACKAGES[0], after, "sized", "saved/stepstep=1.ckpt"))]
    assert [sorted(indices(first + rest, epoch)) for epoch in range(3)] == [list(range(11))] * 3


@SIZED
def test_reloaded_loaders_and_looks_in_hooks_keep_the_order(sized):
    def main(rank):
        def look(self):
            if not rank:
                next(iter(self.trainer.train_dataloader))

        hook = {"train_dataloader": lambda _: eleven("train", sized, seed=1)}
        models = [module(**hook), module(**hook), module(**hook, on_train_epoch_end=look)]
        for model, reload in zip(models, (0, 1, 0)):
            trainer(world=2, max_epochs=3, reload_dataloaders_every_n_epochs=reload).fit(model)
        assert models[0].seen == models[1].seen == models[2].seen

    on_ranks(2, main)


def test_a_captured_subclass_from_a_hook_is_rebuilt_under_lightnings_patching():
    @replace_dataloader_init_method()
    def hook(self):
        loader = zoo.CachedLength(Noisy(11))
        return distribute(loader, "train")

    def main(rank):
        trainer(world=2, max_epochs=1).fit(model := module(train_dataloader=hook))
        return model.seen

    assert sorted(indices(on_ranks(2, main), 0)) == list(range(11))


class Understated(Varying):
    def __len__(self):
        return 1

    def __iter__(self):
        return iter([[0], [1], [2], [3], [4]])


def own_group():
    return [dist.new_group([0]), dist.new_group([1])][dist.get_rank()]


@pytest.mark.parametrize(
    ("hook", "make", "words"),
    [
        ("val", lambda: distribute(DataLoader(Noisy(1)), "validate"), "Ranks [1] have no batch"),
        ("val", lambda: eleven("validate", sized=False, batch=20), "Ranks [1] have no batch"),
        ("train", lambda: eleven("train", group=own_group()), "data-parallel group"),
        ("train", lambda: eleven("train", batch=1, pad=False), "would hang"),
        ("train", lambda: distribute(DataLoader(Noisy(10), batch_sampler=Varying()), "train"), "more batches"),
        ("train", lambda: distribute(DataLoader(Noisy(10), batch_sampler=Understated()), "train"), "more batches"),
    ],
)
def test_what_cannot_work_raises_on_every_rank(hook, make, words):
    hooks = {"train_dataloader": lambda _: eleven("train"), f"{hook}_dataloader": lambda _: make()}
    raises_on_all(2, lambda _: trainer(world=2, max_epochs=2).fit(module(**hooks)), words)


def test_a_trainer_with_plain_loaders_behaves_as_without_the_callback():
    def main(rank):
        results = []
        for keep in (True, False):
            running = trainer(world=2, use_distributed_sampler=False)
            ours = [callback for callback in running.callbacks if type(callback).__module__.startswith("reloader")]
            assert len(ours) == 1
            running.callbacks = [callback for callback in running.callbacks if keep or callback not in ours]
            results += running.validate(module(), DataLoader(torch.arange(11.0)[rank::2, None], 4), verbose=False)
        return results

    with_ours, without = on_ranks(2, main)[0]
    assert with_ours == without and without["logged"] != 5


def test_fabric_iterates_the_loader_directly():
    def main(rank):
        loader = eleven("train")
        importlib.import_module("lightning_fabric").Fabric(accelerator="cpu", devices=2).launch()
        return [loader.batch_indices for _ in loader]

    assert sorted(flat(on_ranks(2, main))) == list(range(11))


@pytest.mark.parametrize(("package", "strategy", "world"), [(PACKAGES[0], "ddp_spawn", 2), (PACKAGES[1], "ddp", 3)])
def test_lightnings_own_launchers(package, strategy, world):
    done = run(ROOT / "tests/scripts/launched.py", package, strategy, world)
    assert "all right" in done.stdout


@SIZED
@pytest.mark.parametrize("validated", [False, True])
@pytest.mark.parametrize("stop", [1, 3, 6, 8, "exception at 0", "exception at 2", "exception at 6"])
def test_a_run_that_was_stopped_early_goes_on_exactly(stop, validated, sized):
    callbacks = importlib.import_module(PACKAGES[0]).callbacks

    def run(checkpoint=None, fail_at=None, **options):
        def fail(self, batch, batch_idx):
            numbers.append(batch_idx)
            if self.global_step == fail_at:
                raise ZeroDivisionError

        torch.manual_seed(0)
        numbers, model = [], module(on_train_batch_start=fail)
        running = trainer(enable_checkpointing=True, **options)
        with contextlib.suppress(ZeroDivisionError):
            loaders = eleven("train", sized, 2), eleven("validate") if validated else None
            running.fit(model, *loaders, ckpt_path=checkpoint)
            running.save_checkpoint("after.ckpt")
        return list(zip(numbers, model.seen))

    expected = run(max_steps=18)
    if isinstance(stop, int):
        run(max_steps=stop, callbacks=callbacks.ModelCheckpoint(".", "stopped"))
        os.rename("after.ckpt", "later.ckpt")
    else:
        stop = int(stop[-1])
        run(fail_at=stop, max_steps=18, callbacks=callbacks.OnExceptionCheckpoint(".", "stopped"))
    for path in filter(os.path.exists, ["stopped.ckpt", "later.ckpt"]):
        assert run(path, max_steps=18) == run(path, max_epochs=3) == expected[stop:], path
    assert os.path.exists("stopped.ckpt")


def test_padding_stays_out_of_torchmetrics():
    def step(self, batch):
        self.means[0].update(batch[:, 0])
        return self.weight.sum()

    def main(rank):
        trainer(world=2, max_epochs=1).fit(model := module(training_step=step), eleven("train", batch=1))
        return model.means[0].compute().item()

    assert on_ranks(2, main) == [5, 5]


def test_padding_stays_out_of_a_callbacks_torchmetrics():
    class Averaging(importlib.import_module(PACKAGES[0]).Callback):
        def __init__(self):
            self.mean = torchmetrics.MeanMetric()

        def on_train_batch_end(self, running, model, outputs, batch, batch_idx):
            self.mean.update(batch[:, 0].square())

    def main(rank):
        averaging = Averaging()
        trainer(world=2, max_epochs=1, callbacks=[averaging]).fit(module(), eleven("train", batch=1))
        return averaging.mean.compute().item()

    assert on_ranks(2, main) == [35, 35]


def test_padding_stays_out_of_what_the_module_adds_up_at_a_batchs_end():
    def batch_end(self, outputs, batch, batch_idx):
        self.means[0].update(batch[:, 0].square())
        self.log("square", batch[:, 0].square().mean(), on_step=False, on_epoch=True, sync_dist=True)

    def main(rank):
        running, model = trainer(world=2, max_epochs=1), module(on_train_batch_end=batch_end)
        running.fit(model, eleven("train", batch=1))
        return model.means[0].compute().item(), running.callback_metrics["square"].item()

    assert on_ranks(2, main) == [(35, 35)] * 2


def test_uneven_evaluation_that_would_hang_raises_on_every_rank():
    def step(self, batch):
        self.log("each", batch.mean(), on_step=True, sync_dist=True)

    def validate(model, **options):
        return lambda _: trainer(world=2, **options).validate(model, eleven("validate", batch=1))

    raises_on_all(2, validate(module(validation_step=step)), "on_step=False")
    raises_on_all(2, validate(module(), limit_val_batches=0.17), "Ranks [1] have no batch")


def test_accelerate_iterates_the_loader_directly():
    accelerate = import_library("accelerate")

    def main(rank):
        loader = eleven("train")
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)  # an earlier test's
        accelerate.Accelerator(cpu=True)
        return [loader.batch_indices for _ in loader]

    assert sorted(flat(on_ranks(2, main))) == list(range(11))
