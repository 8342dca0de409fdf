"""`count`, `windows` and `.loss_weight`."""

import contextlib
import json
import math

import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, default_collate

from reloader import ReloaderError, distribute, gather
from tests import simgpu
from tests.lightning.models import trainer
from tests.ranks.harness import TIMEOUT
from tests.ranks.test_devices import on_gpus
from tests.support import Noisy, flat, on_ranks, outcomes, raises_on_all
from tests.training.loaders import KINDS, make

N = 23
every_kind = pytest.mark.parametrize("kind", KINDS)


def tokens(batch):
    """Sample n stands for n % 5 tokens."""
    return (batch % 5).sum()


def step_of(loader, batch):
    return [] if loader.is_padding else batch.tolist(), loader.loss_weight


def windows_of(loader, steps):
    found = []
    for window in loader.windows(steps):
        size = len(window)
        found.append([step_of(loader, batch) for batch in window])
        assert len(found[-1]) == size
    return found


def assert_weighted(shares, count):
    """`shares[rank][window]` is a list of (samples, weight)."""
    assert sorted(flat([[[batch for batch, _ in window] for window in share] for share in shares])) == list(range(N))
    for number in range(max(map(len, shares))):
        steps = [step for share in shares for window in share[number : number + 1] for step in window]
        counts = [count(batch) for batch, _ in steps]
        expected = [len(shares) * each / sum(counts) if each else 0 for each in counts]
        assert [weight for _, weight in steps] == pytest.approx(expected)


COUNTS = {"indices": (None, len), "tokens": (tokens, lambda batch: sum(n % 5 for n in batch))}


@every_kind
@pytest.mark.parametrize("world", [1, 3])
@pytest.mark.parametrize("counted", COUNTS)
def test_a_weight_is_the_batchs_share_of_its_round_or_window(kind, world, counted):
    count, expected = COUNTS[counted]

    def main(rank):
        loader = make(kind, range(N), 2, count=count, workers=2 * (kind == "indexed" and world == 1))
        return [[step_of(loader, batch)] for batch in loader], windows_of(loader, 3), windows_of(loader, 100)

    rounds, threes, whole = zip(*on_ranks(world, main))
    for shares in (rounds, threes, whole):
        assert_weighted(shares, expected)
    assert all(len(window) == 3 for window in threes[0][:-1]) and len(whole[0]) == 1


@pytest.mark.parametrize("kind", ["batch sampler", "presharded", "stream", "shards"])
@pytest.mark.parametrize("counted", COUNTS)
def test_weights_hold_where_ranks_take_unequal_steps(kind, counted):
    count, expected = COUNTS[counted]

    def main(rank):
        loader = make(kind, range(N), 6, count=count, pad=False)
        rounds = [[step_of(loader, batch)] for batch in loader] if count else None
        return rounds, windows_of(loader, 2)

    rounds, windows = zip(*on_ranks(3, main, timeout=TIMEOUT))
    assert_weighted(windows, expected)
    if count:
        assert_weighted(rounds, expected)


def test_count_sees_what_collate_has_kept():
    def collate(samples):
        return torch.tensor([n for n in samples if n % 3], dtype=torch.float64)

    def main(rank):
        loader = distribute(DataLoader(range(8), 4, collate_fn=collate), "train", count=len)
        return [batch.mean().item() * loader.loss_weight / 2 for batch in loader]

    assert sum(flat(on_ranks(2, main))) == pytest.approx((1 + 2 + 4 + 5 + 7) / 5)


def test_a_window_that_counts_nothing_has_weight_0():
    def main(rank):
        loader = distribute(DataLoader(range(8), 1), "train", count=lambda batch: batch.item() >= 4)
        return [[weight for _, weight in window] for window in windows_of(loader, 2)]

    assert on_ranks(2, main) == [[[0, 0], [0.5, 0.5]]] * 2


BAD_COUNTS = {
    "raises": lambda: 1 // 0,
    "negative": lambda: -1,
    "nan": lambda: math.nan,
    "several": lambda: torch.ones(2),
}


@pytest.mark.parametrize("bad", BAD_COUNTS)
@pytest.mark.parametrize(("at", "steps"), [(1, None), (4, None), (1, 2), (7, 2)])
def test_a_bad_count_on_one_rank_raises_on_all(bad, at, steps):
    def main(rank):
        loader = distribute(
            DataLoader(range(8), 1), "train", count=lambda batch: BAD_COUNTS[bad]() if batch == at else 1
        )
        for window in loader.windows(steps) if steps else ([batch] for batch in loader):
            for _ in window:
                dist.all_reduce(torch.tensor(loader.loss_weight))

    raises_on_all(2, main, "by zero" if bad == "raises" else "count must", kind=Exception, timeout=TIMEOUT)


def test_rank_0_may_look_alone_at_a_loader_with_count():
    def main(rank):
        loader = make("indexed", range(N), 2, count=tokens)
        if not rank:
            next(iter(loader))
        dist.barrier()
        return windows_of(loader, 2)

    assert_weighted(on_ranks(2, main, timeout=TIMEOUT), COUNTS["tokens"][1])


def test_a_rank_in_another_call_is_named():
    def main(rank):
        for step, _ in enumerate(distribute(DataLoader(range(20), 1), "train", count=len)):
            if step == 3 and rank:
                gather(torch.ones(1))

    raises_on_all(2, main, "count", "gather", timeout=TIMEOUT)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: distribute([1], "train", count=3), "function of the batch"),
        (lambda: distribute([1], "train", count=len, rank=0, world_size=2, presharded=True), "Leave out rank="),
        (lambda: distribute([1], "train").windows(0), "steps must be"),
        (lambda: distribute([1], "train", pad="rows"), "'samples'"),
        (lambda: list(distribute(DataLoader(range(4)), "train").windows(2)), "would be lost"),
    ],
)
def test_misuse_is_named(call, words):
    with pytest.raises(ReloaderError, match=words):
        call()


@every_kind
def test_a_state_inside_a_window_starts_it_again_and_one_after_it_goes_on(kind):
    def main(rank):
        loader, windows, states = make(kind, range(N), 2, count=tokens), [], []
        for window in loader.windows(3):
            windows.append(steps := [])
            for batch in window:
                steps.append(step_of(loader, batch))
                states.append((len(windows) - 1, loader.state_dict()))
            states.append((len(windows), loader.state_dict()))
        dist.broadcast_object_list(box := [states])
        for done, state in box[0]:
            restored = make(kind, range(N), 2, count=tokens)
            restored.load_state_dict(json.loads(json.dumps(state)))
            assert windows_of(restored, 3) == windows[done:]

    on_ranks(2, main)


def test_a_window_that_is_left_in_its_last_batch_starts_again():
    loader = distribute(DataLoader(range(4)), "train")
    windows = loader.windows(2)
    list(next(windows))
    window = next(windows)
    next(window), next(window)
    del windows, window
    restored = distribute(DataLoader(range(4)), "train")
    restored.load_state_dict(loader.state_dict())
    assert flat([batch.tolist() for batch in restored]) == [2, 3]


def test_without_count_a_window_loads_nothing_ahead():
    loader = distribute(DataLoader(data := Noisy(12), 2), "train")
    window = next(loader.windows(4))
    next(window)
    assert (len(window), loader.loss_weight, data.reads) == (4, 0.25, [0, 1])


@pytest.mark.parametrize("count", [None, len])
@pytest.mark.parametrize("bad", [2, 3])
def test_a_datasets_error_can_be_caught_inside_a_window(count, bad):
    def collate(samples):
        return default_collate([1 // (n != bad) * n for n in samples])

    seen = []
    for window in distribute(DataLoader(range(6), collate_fn=collate), "train", count=count).windows(2):
        for _ in range(len(window)):
            with contextlib.suppress(ZeroDivisionError):
                seen += next(window).tolist()
    assert seen == [n for n in range(6) if n != bad]


def test_counts_on_a_gpu_are_added_there_without_a_wait():
    def main(rank, device):
        def count(batch):
            return tokens(batch).to(device, non_blocking=True)

        loader = make("indexed", range(N), 2, count=count)
        windows = windows_of(loader, 3)
        waits, reductions = simgpu.usage.blocking_copies, simgpu.usage.collectives["all_reduce"]
        assert (waits, reductions) == (0, len(windows))
        return [[(batch, weight.item()) for batch, weight in window] for window in windows]

    assert_weighted(on_gpus(main), COUNTS["tokens"][1])


def test_a_bad_count_on_a_gpu_weighs_nothing_and_then_raises_on_all():
    def main(rank, device):
        loader = distribute(DataLoader(range(8)), "train", count=lambda batch: (batch - 1).to(device))
        weights = []
        with pytest.raises(ReloaderError, match="negative"):
            for window in loader.windows(2):
                weights += [loader.loss_weight.item() for _ in window]
        return weights

    assert on_gpus(main) == [[0, 0]] * 2


class Mean(pl.LightningModule):
    """Each step of the optimizer records the gradient, which is the weighted mean of its samples."""

    def __init__(self, counts_tokens):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros((), dtype=torch.float64))
        self.counts_tokens, self.windows, self.gradients = counts_tokens, [[]], []

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def training_step(self, batch):
        loader = self.trainer.train_dataloader
        self.windows[-1] += [] if loader.is_padding else batch.tolist()
        counts = batch % 5 if self.counts_tokens else torch.ones_like(batch)
        return self.weight * (batch * counts).sum() / counts.sum().clamp(min=1) * loader.loss_weight

    def on_before_optimizer_step(self, optimizer):
        self.gradients.append(self.weight.grad.item())
        self.windows.append([])


@pytest.mark.parametrize("kind", ["indexed", "presharded", "stream", "shards"])
@pytest.mark.parametrize(("counted", "limit"), [("indices", 1.0), ("tokens", 1.0), ("tokens", 5)])
def test_a_trainer_that_accumulates_gets_the_gradient_of_the_window(kind, counted, limit):
    def main(rank):
        model = Mean(counted == "tokens")
        scheduler = pl.callbacks.GradientAccumulationScheduler({0: 4, 1: 3})
        loader = make(kind, range(N), 2, count=COUNTS[counted][0])
        trainer(world=2, max_epochs=2, callbacks=scheduler, limit_train_batches=limit).fit(model, loader)
        return model.windows[:-1], model.gradients

    (first, gradients), (second, _) = on_ranks(2, main)
    counts = [[COUNTS[counted][1]([n]) for n in one + other] for one, other in zip(first, second)]
    sums = [sum(map(math.prod, zip(each, one + other))) for each, one, other in zip(counts, first, second)]
    assert gradients == pytest.approx([total / max(sum(each), 1) for total, each in zip(sums, counts)])
    assert limit == 5 or sorted(flat(first + second)) == sorted([*range(N)] * 2)


def test_a_trainer_validates_with_count_on_unequal_steps():
    class Validating(pl.LightningModule):
        steps = []

        def validation_step(self, batch):
            self.steps.append([step_of(self.trainer.val_dataloaders, batch)])

    def main(rank):
        trainer(world=3).validate(
            Validating(), make("batch sampler", range(N), 6, "validate", count=tokens), verbose=False
        )
        return Validating.steps

    assert_weighted(outcomes(3, main, timeout=TIMEOUT), COUNTS["tokens"][1])
