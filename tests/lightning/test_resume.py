"""A resumed Trainer goes on as the run that saved would have, wherever that stopped."""

import pathlib

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from torch.utils.data import DataLoader

from reloader import distribute
from tests.lightning.models import eleven, module, trainer
from tests.ranks.harness import TIMEOUT
from tests.support import Counting, Noisy, noise, on_ranks, seed_all


class Saving(pl.Callback):
    """Saves after each batch, before the module hears of its end."""

    def on_train_batch_end(self, running, *_):
        running.save_checkpoint(f"saved/batch-{running.current_epoch}-{running.fit_loop.batch_idx}.ckpt")


def fit(make_loaders, hooks, checkpoint=None, callbacks=(), **options):
    seed_all(77 if checkpoint else 0)
    model = module(**hooks)
    running = trainer(max_epochs=2, callbacks=list(callbacks), enable_checkpointing=bool(callbacks), **options)
    running.fit(model, make_loaders(), ckpt_path=checkpoint)
    return model


def check_every_checkpoint(expected, resume):
    paths = sorted(pathlib.Path("saved").iterdir())
    assert paths
    for path in paths:
        resumed = resume(path)
        assert resumed.seen == expected.seen[len(expected.seen) - len(resumed.seen) :], path.name
        assert resumed.weight.tolist() == expected.weight.tolist(), path.name


def sized(size):
    return distribute(DataLoader(Noisy(size), 2, shuffle=True), "train")


def stream(size):
    return distribute(DataLoader(Counting(0, size, noisy=True), 2), "train", presharded=False)


SEVERAL = {
    "short first": lambda: [sized(7), stream(9)],
    "short last": lambda: [stream(9), sized(5)],
    "short stream": lambda: [stream(3), sized(9), stream(5)],
    "all sized": lambda: [sized(3), sized(9)],
}


@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize("kind", SEVERAL)
def test_several_loaders_resume_to_the_same_end_of_the_epoch(kind, accumulate):
    make = SEVERAL[kind]
    expected = fit(make, {}, callbacks=[Saving()], accumulate_grad_batches=accumulate)
    assert len(expected.seen) == 2 * 5 * len(make())
    check_every_checkpoint(expected, lambda path: fit(make, {}, path, accumulate_grad_batches=accumulate))


def test_several_loaders_resume_on_two_ranks():
    def main(rank):
        expected = fit(lambda: [sized(7), stream(11)], {}, callbacks=[Saving()], world=2)
        check_every_checkpoint(expected, lambda path: fit(lambda: [sized(7), stream(11)], {}, path, world=2))

    on_ranks(2, main, timeout=TIMEOUT)


def failing(hook, call):
    calls = iter(range(100))

    def fail(self, batch=None, *_):
        if next(calls) == call:
            raise ZeroDivisionError
        return batch

    return {hook: fail}


def noisy_step(self, batch):
    rows = torch.cat(batch) if isinstance(batch, list) else batch
    self.seen.append((rows.tolist(), noise()))
    return (self.weight - rows[:, 1:] - sum(noise())).square().mean()


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("make", [lambda: sized(5), lambda: stream(5), lambda: [sized(3), stream(5)]])
def test_a_batch_that_fails_on_its_way_to_the_device_is_not_lost(make, accumulate):
    hooks = {"training_step": noisy_step, "val_dataloader": lambda _: eleven("validate", batch=11)}
    options = {"accumulate_grad_batches": accumulate, "num_sanity_val_steps": 0}
    expected = fit(make, hooks, **options)
    for call in (0, 1, 2, 4):
        saving = OnExceptionCheckpoint("saved", f"failed-{call}")
        with pytest.raises(ZeroDivisionError):
            fit(make, hooks | failing("on_after_batch_transfer", call), callbacks=[saving], **options)
    check_every_checkpoint(expected, lambda path: fit(make, hooks, path, **options))


def test_the_batch_before_one_that_a_stream_fails_to_prefetch_is_not_lost():
    class Failing(Counting):
        fails = False

        def __iter__(self):
            for sample in super().__iter__():
                if Failing.fails and sample[0] == 4:
                    raise ZeroDivisionError
                yield sample

    def make():
        return distribute(DataLoader(Failing(0, 9, noisy=True), 2), "train", presharded=False)

    expected = fit(make, {})
    Failing.fails = True
    with pytest.raises(ZeroDivisionError):
        fit(make, {}, callbacks=[OnExceptionCheckpoint("saved")])
    Failing.fails = False
    check_every_checkpoint(expected, lambda path: fit(make, {}, path))


def draw(self, *_):
    self.seen.append(noise())


@pytest.mark.parametrize("reload", [0, 1])
def test_draws_in_hooks_that_a_resume_skips_or_repeats_do_not_reach_training(reload):
    def train_dataloader(self):
        noise()
        return sized(5)

    def only_draw(self, *_):
        noise()

    def start_epoch(self):
        noise()
        if self.current_epoch and self.trainer.ckpt_path is None:
            self.trainer.save_checkpoint("saved/start.ckpt")

    hooks = {"training_step": noisy_step, "train_dataloader": train_dataloader, "on_train_epoch_start": start_epoch}
    hooks |= {"on_train_batch_end": only_draw, "on_train_epoch_end": only_draw}
    options = {"reload_dataloaders_every_n_epochs": reload}
    ends = ModelCheckpoint("saved", "end-{epoch}", save_top_k=-1)
    expected = fit(lambda: None, hooks, callbacks=[Saving(), ends], **options)
    check_every_checkpoint(expected, lambda path: fit(lambda: None, hooks, path, **options))


def test_hooks_draw_new_numbers_each_time_and_the_same_on_ranks_that_are_seeded_alike():
    def main(rank):
        hooks = {"training_step": lambda self, batch: self.weight.sum()}
        return fit(lambda: sized(8), hooks | {"on_train_batch_end": draw, "on_train_epoch_end": draw}, world=2).seen

    first, second = on_ranks(2, main, timeout=TIMEOUT)
    assert first == second
    assert len({number for numbers in first for number in numbers}) == 3 * 6


def test_a_hook_that_seeds_torch_decides_what_training_draws():
    def step(self, batch):
        self.seen.append(torch.rand(()).item())
        return self.weight.sum()

    model = fit(lambda: sized(2), {"training_step": step, "on_train_epoch_end": lambda _: torch.manual_seed(5)})
    assert model.seen[1] == torch.rand((), generator=torch.Generator().manual_seed(5)).item()


@pytest.mark.parametrize("make", [lambda: sized(5), lambda: stream(5)])
def test_a_run_that_resumed_from_an_epochs_last_batch_starts_the_next_and_can_be_resumed_again(make):
    expected = fit(make, {}, callbacks=[Saving()])
    started = []
    hooks = {"on_train_epoch_start": lambda self: started.append(self.current_epoch)}
    fit(make, hooks, "saved/batch-0-2.ckpt", callbacks=[Saving()])
    check_every_checkpoint(expected, lambda path: fit(make, {}, path))
    assert started == [1]
