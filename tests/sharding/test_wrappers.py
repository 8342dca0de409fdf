"""Wrappers around a loader give the right samples under the right indices, or are refused."""

import contextlib
from itertools import islice

import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

from reloader import ReloaderError, distribute, update_dataloader
from tests.libraries import checks
from tests.support import flat, import_library
from tests.zoo import Prefetcher

N = 48


def inner():
    return DataLoader(range(N), batch_size=2)


class Wrapper:
    def __init__(self, loader):
        self.loader = loader

    def __len__(self):
        return len(self.loader)

    def __iter__(self):
        yield from self.loader


class Forwards(Wrapper):
    def __getattr__(self, name):
        if name == "loader":  # asked of a copy that has no attributes yet
            raise AttributeError(name)
        return getattr(self.loader, name)


class AnswersNone(Wrapper):
    def __getattr__(self, name):
        return None


class ForwardsOrAnswersNone(Wrapper):
    def __getattr__(self, name):
        return getattr(self.__dict__.get("loader"), name, None)


class KeepsItsIterator(Wrapper):
    """An epoch is ten batches, and the next one goes on where it ended."""

    def __init__(self, loader):
        super().__init__(loader)
        self.batches = None

    def __len__(self):
        return 10

    def __iter__(self):
        for _ in range(len(self)):
            batch = next(self.batches, None) if self.batches else None
            if batch is None:
                self.batches = iter(self.loader)
                batch = next(self.batches)
            yield batch


class KeepsAnEndlessGenerator(Wrapper):
    def __init__(self, loader):
        super().__init__(loader)
        self.batches = self.for_ever()

    def for_ever(self):
        while True:
            yield from self.loader

    def __len__(self):
        return 10

    def __iter__(self):
        return islice(self.batches, len(self))


class StopsAfterTen(Wrapper):
    def __iter__(self):
        return islice(self.loader, 10)


class StopsAfterFifteenAndSaysSo(Wrapper):
    """Two ranks have twelve batches each, so neither would reach the limit."""

    def __len__(self):
        return min(15, len(self.loader))

    def __iter__(self):
        return islice(self.loader, 15)


class SkipsTheTenth(Wrapper):
    def __iter__(self):
        for step, batch in enumerate(self.loader):
            if step != 9:
                yield batch


class ReversesAfterNine(Wrapper):
    def __iter__(self):
        batches = iter(self.loader)
        yield from islice(batches, 9)
        yield from reversed(list(batches))


class SwapsTwoLateBatches(Wrapper):
    def __iter__(self):
        for step, batch in enumerate(self.loader):
            if step == 9:
                held_back = batch
                continue
            yield batch
            if step == 10:
                yield held_back


class ChangesEachBatch(Wrapper):
    def __iter__(self):
        for batch in self.loader:
            yield batch.to(torch.int32)


every_odd_wrapper = pytest.mark.parametrize(
    "cls",
    [
        AnswersNone,
        ForwardsOrAnswersNone,
        KeepsItsIterator,
        KeepsAnEndlessGenerator,
        StopsAfterTen,
        StopsAfterFifteenAndSaysSo,
        SkipsTheTenth,
        ReversesAfterNine,
        SwapsTwoLateBatches,
    ],
)


def read_with_indices(share):
    return [(batch.tolist(), list(share.batch_indices)) for batch in share]


def check_three_epochs(cls, world_size, **options):
    """The shares hold what the wrapper gives in one process."""
    plain_loader = cls(inner())
    shares = [
        distribute(cls(inner()), "validate", rank=rank, world_size=world_size, **options) for rank in range(world_size)
    ]
    for epoch in range(3):
        seen = [pair for share in shares for pair in read_with_indices(share)]
        assert sorted(flat([batch for batch, _ in seen])) == sorted(flat(checks.read(plain_loader))), f"epoch {epoch}"
        if not options:  # a stream's indices are only positions
            assert all(batch == indices for batch, indices in seen)


@every_odd_wrapper
@pytest.mark.parametrize("world_size", [1, 2])
def test_an_odd_wrapper_shards_or_is_refused_with_advice_that_works(cls, world_size):
    try:
        check_three_epochs(cls, world_size)
    except ReloaderError as error:
        assert "presharded=False" in str(error)
        check_three_epochs(cls, world_size, presharded=False)


@every_odd_wrapper
def test_an_odd_wrapper_predicts_under_the_right_indices_or_is_refused(cls):
    given = flat(checks.read(cls(inner())))
    try:
        result = checks.predicted(cls(inner()))
    except ReloaderError as error:
        if "presharded=False" in str(error):
            assert checks.predicted(distribute(cls(inner()), "predict", presharded=False)).outputs.tolist() == given
    else:
        assert result.outputs.tolist() == result.indices.tolist()
        assert result.outputs.tolist() in (sorted(given), list(range(N)))


@pytest.mark.parametrize("cls", [AnswersNone, ForwardsOrAnswersNone])
def test_a_wrapper_that_answers_none_takes_a_new_sampler_or_is_refused(cls):
    with checks.right_or_refused():
        assert checks.read(update_dataloader(cls(inner()), [5, 0, 3])) == [[5, 0], [3]]


@pytest.mark.parametrize("cls", [AnswersNone, ForwardsOrAnswersNone])
def test_a_shuffled_loader_in_a_wrapper_that_answers_none_predicts_or_is_refused(cls):
    with checks.right_or_refused():
        checks.check_predicts(cls(DataLoader(range(N), batch_size=2, shuffle=True)), range(N))


@pytest.mark.parametrize("cls", [KeepsItsIterator, KeepsAnEndlessGenerator])
def test_a_wrapper_that_keeps_its_iterator_resumes_or_is_refused(cls):
    with checks.right_or_refused():
        checks.check_resumes(lambda: cls(inner()), presharded=False)


@pytest.mark.parametrize("cls", [Wrapper, Forwards, ChangesEachBatch, Prefetcher])
def test_a_wrapper_that_hands_on_every_batch_in_order_is_not_refused(cls):
    check_three_epochs(cls, world_size=2)
    checks.check_predicts(cls(DataLoader(range(N), batch_size=2, shuffle=True)), range(N))
    checks.check_resumes(lambda: cls(DataLoader(range(9), batch_size=2, shuffle=True)))


class Recorder(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.seen = []

    def training_step(self, batch):
        self.seen.extend(batch.tolist())
        return self.weight * batch.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)


class Echoes(DataLoader):
    """Gives each batch several times, which its length does not count."""

    def __init__(self, data, batch_size, repeats):
        super().__init__(data, batch_size)
        self.repeats = repeats

    def __iter__(self):
        for batch in super().__iter__():
            for _ in range(self.repeats):
                yield batch


def monai_echoes(data, batch_size, repeats):
    return import_library("monai.data").ThreadDataLoader(data, batch_size=batch_size, repeats=repeats)


@pytest.mark.parametrize("repeats", [1, 2, 3])
@pytest.mark.parametrize("make", [Echoes, monai_echoes])
def test_a_trainer_gets_all_of_a_stream_that_is_longer_than_its_length_or_refuses(make, repeats):
    loader = make(list(range(8)), batch_size=2, repeats=repeats)
    model = Recorder()
    trainer = pl.Trainer(
        max_epochs=1, logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False
    )
    with checks.right_or_refused() if repeats > 1 else contextlib.nullcontext():
        trainer.fit(model, distribute(loader, "train", presharded=False))
        assert sorted(model.seen) == sorted(repeats * list(range(8)))


@pytest.mark.parametrize("make", [Echoes, monai_echoes])
def test_a_loop_gets_all_of_a_stream_that_is_longer_than_its_length(make):
    checks.check_shards(lambda: make(list(range(8)), batch_size=2, repeats=2), 2 * list(range(8)), presharded=False)
