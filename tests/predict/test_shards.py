"""`predict` on `Shards`."""

import itertools
import random

import pytest
import torch
from torch.utils.data import DataLoader

from reloader import ReloaderError, Shards, distribute, load_predictions, predict
from tests.ranks.harness import TIMEOUT
from tests.sharding.test_shards import UNEVEN, read_in_order, read_shuffled, samples
from tests.stream_checks import note, on_every_layout, take_notes
from tests.support import on_ranks, plain, raises_on_all


def loader_of(sizes, workers=0, read=read_in_order, shuffle=False):
    return DataLoader(Shards(list(enumerate(sizes)), read, shuffle=shuffle), 2, num_workers=workers)


def numbers(batch):
    return batch[0]


@on_every_layout
@pytest.mark.parametrize("shuffle", [False, True])
def test_rows_come_by_shard_and_position_and_each_shard_is_read_once(world, workers, shuffle):
    results = on_ranks(world, lambda _: plain(predict(numbers, loader_of(UNEVEN, workers, shuffle=shuffle)).outputs))
    assert results == [samples(UNEVEN)] * world
    assert sorted(take_notes("opened")) == list(range(len(UNEVEN)))


@pytest.mark.parametrize("sizes", [[7], [0, 1, 0]], ids=["one shard", "one sample"])
def test_fewer_shards_than_ranks(sizes):
    assert on_ranks(3, lambda _: plain(predict(numbers, loader_of(sizes)).outputs)) == [samples(sizes)] * 3


def test_a_seed_gives_the_same_rows_and_indices_on_any_layout():
    def job(workers):
        result = predict(tuple, distribute(loader_of(UNEVEN, workers, read_shuffled), "predict", seed=1))
        return plain(result.outputs), plain(result.indices)

    assert on_ranks(3, lambda _: job(2)) == [job(0)] * 3


def test_the_directory_has_the_same_order():
    on_ranks(2, lambda _: len(predict(numbers, loader_of(UNEVEN, 2, shuffle=True), out="out")))
    assert plain(load_predictions("out").outputs) == samples(UNEVEN)


def test_an_unreadable_shard_is_named_on_every_rank():
    def read(name):
        return [1 // (name != "third.txt")] * 3

    def main(rank):
        predict(lambda batch: batch, DataLoader(Shards(["first.txt", "second.txt", "third.txt"], read), 2))

    raises_on_all(2, main, "third.txt", kind=Exception, timeout=TIMEOUT)


@pytest.mark.parametrize(("layout", "new_layout"), [((1, 0), (1, 0)), ((2, 0), (3, 2)), ((2, 2), (1, 0))], ids=str)
def test_a_resume_skips_the_finished_shards(layout, new_layout):
    sizes = [3, 5, 0, 4] * 6

    def job(workers, fail_at=None):
        def model(batch):
            if fail_at in batch[0].tolist():
                raise RuntimeError("out of memory")
            for number in batch[0].tolist():
                note("computed", number)
            # Rows of 2 MiB, so that a rank writes a part after every 16.
            return {"id": batch[0], "ballast": torch.zeros(len(batch[0]), 2**21, dtype=torch.uint8)}

        result = predict(model, loader_of(sizes, workers), out="out", resume=True)
        return [plain(row["id"]) for row in result] if not fail_at else None

    raises_on_all(layout[0], lambda _: job(layout[1], fail_at=2303), "out of memory", kind=Exception)
    take_notes("opened"), take_notes("computed")
    assert on_ranks(new_layout[0], lambda _: job(new_layout[1])) == [samples(sizes)] * new_layout[0]

    unfinished = {number // 100 for number in take_notes("computed")}
    finished = {number for number, size in enumerate(sizes) if size} - unfinished
    assert len(finished) >= 4
    # A worker may have stored a shard's last row without having seen that the shard ends there.
    assert len(finished.intersection(take_notes("opened"))) <= layout[0] * max(layout[1], 1)


def test_a_resume_is_refused_if_an_unfinished_shard_comes_in_another_order():
    def job(model):
        data = Shards([range(40)], lambda shard: random.SystemRandom().sample(shard, len(shard)))
        predict(model, DataLoader(data, 4), out="out", resume=True)

    calls = itertools.count()
    with pytest.raises(ZeroDivisionError):
        job(lambda batch: batch * (1 // (next(calls) != 3)))
    with pytest.raises(ReloaderError, match="another order"):
        job(lambda batch: batch)
