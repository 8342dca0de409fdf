import os

import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler

from reloader import ReloaderError, distribute, load_predictions, update_dataloader
from reloader.lightning import OrderedPredictionWriter
from tests import zoo
from tests.lightning.models import eleven, module, trainer
from tests.lightning.test_trainer import PACKAGES, on_ranks, raises_on_all
from tests.support import Counting, Noisy, plain


class Chunks(zoo.Chunks):
    batch_size, sampler = 2, None


def written(loaders, world=1, package=PACKAGES[0], output_dir=None, model=None, **options):
    writer = OrderedPredictionWriter(output_dir)
    trainer(package, world, callbacks=[writer], **options).predict(model or module(package), loaders)
    return writer


@pytest.mark.parametrize("output_dir", [None, "rows"])
@pytest.mark.parametrize("package", PACKAGES)
@pytest.mark.parametrize("world", [1, 2, 3])
def test_predictions_come_once_and_in_order(world, package, output_dir):
    def main(rank):
        loaders = [
            eleven("predict", batch=1),
            eleven("predict", sized=False),
            DataLoader(Noisy(11), 4, drop_last=True, sampler=range(10, -1, -1)),
            update_dataloader(DataLoader(Noisy(11), 4), mode="predict"),
            distribute(DataLoader(Noisy(1), 4), "predict"),
        ]
        results = written(loaders, world, package, output_dir).gather_all_predictions()
        assert not results[0]["index"].is_inference()
        return [plain([result.outputs, result.indices]) for result in results]

    expected = [[{"index": [*range(n)], "name": [*map(str, range(n))]}, [*range(n)]] for n in (11, 11, 11, 11, 1)]
    assert on_ranks(world, main) == [expected] * world


def test_one_device_takes_streams_limits_and_empty_loaders():
    stream = DataLoader(Counting(0, 5, noisy=True), 2)
    assert written(stream).gather_all_predictions()["index"].tolist() == [0, 1, 2, 3, 4]
    assert len(written(DataLoader(Noisy(9), 2), limit_predict_batches=2).gather_all_predictions()) == 4
    assert len(written(DataLoader(Noisy(0))).gather_all_predictions()) == 0
    with pytest.raises(ReloaderError, match="no predictions"):
        OrderedPredictionWriter().gather_all_predictions()


def test_cleanup_removes_only_what_the_writer_made(tmp_path):
    (tmp_path / "mine").mkdir()
    for directory in ("mine", "mine/new/deeper"):
        writer = written(eleven("predict"), output_dir=directory)
        result = writer.gather_all_predictions()
        with pytest.raises(ReloaderError, match="already"):
            (
                (second := OrderedPredictionWriter(directory)),
                trainer(callbacks=[second]).predict(module(), eleven("test")),
            )
        second.cleanup()
        assert len(load_predictions(directory)) == 11
        (tmp_path / "mine/notes").touch()
        writer.cleanup()
        assert os.listdir("mine") == ["notes"] and result["index"].tolist() == list(range(11))


@pytest.mark.parametrize(
    ("make", "options", "words"),
    [
        (lambda: DataLoader(Noisy(11), batch_size=2), {"use_distributed_sampler": False}, "repeated 11 samples"),
        (
            lambda: DataLoader(Noisy(11), batch_size=2, sampler=DistributedSampler(range(11))),
            {},
            "repeated 1 samples and lost 0",
        ),
        (
            lambda: DataLoader(Noisy(11), batch_size=2, sampler=DistributedSampler(range(11), drop_last=True)),
            {},
            "lost 1",
        ),
        (lambda: DataLoader(Noisy(11), batch_size=2, sampler=RandomSampler(range(11))), {}, "repeated"),
        (lambda: DataLoader(Counting(0, 4, noisy=True), 2), {}, "does not know which samples"),
        (lambda: DataLoader(Noisy(1)), {}, "cannot share 1 samples"),
        (
            lambda: update_dataloader(DataLoader(Noisy(4), batch_sampler=Chunks(2, range(4))), mode="predict"),
            {},
            "lose",
        ),
    ],
)
def test_the_trainers_own_sharding_is_checked(make, options, words):
    def main(rank):
        written(None, 2, model=module(predict_dataloader=lambda _: make()), **options)

    raises_on_all(2, main, words, "distribute")


def test_a_bad_output_on_one_rank_raises_on_all():
    def step(self, batch, batch_idx):
        return {"y": batch.sum() if self.global_rank and batch_idx else batch}

    raises_on_all(2, lambda _: written(eleven("predict"), 2, model=module(predict_step=step)), "output['y'] is a 0-d")


def test_padding_is_left_out_of_what_the_trainer_returns():
    def main(rank):
        loader = distribute(DataLoader(Noisy(1)), "predict")
        return len(trainer(world=2, callbacks=[OrderedPredictionWriter()]).predict(module(), loader))

    assert on_ranks(2, main) == [1, 0]


@pytest.mark.parametrize("sized", [True, False])
def test_a_users_own_writer_finds_the_indices(sized):
    loader, seen = eleven("predict", sized), []

    class Own(pl.callbacks.BasePredictionWriter):
        def write_on_batch_end(self, trainer, pl_module, prediction, batch_indices, *rest):
            assert prediction["index"].tolist() == loader.batch_indices == batch_indices
            seen.append(prediction["index"])

    trainer(callbacks=[Own()]).predict(module(), loader)
    assert sorted(torch.cat(seen).tolist()) == list(range(11))
