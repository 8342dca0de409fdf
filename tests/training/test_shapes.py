"""`pad="samples"`, and batches of one sample."""

import json

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from reloader import ReloaderError, Shards, distribute
from reloader.lightning import OrderedPredictionWriter
from tests.lightning.models import module, trainer
from tests.ranks.harness import TIMEOUT
from tests.support import ROOT, Noisy, batches, flat, on_ranks
from tests.training.loaders import KINDS, make


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("size", "mode", "workers"), [(23, "train", 0), (17, "validate", 2), (7, "test", 0)])
def test_each_round_has_one_size_and_the_mask_marks_each_sample_once(kind, size, mode, workers):
    data = [{"id": n, "name": str(n), "pair": (n, -n)} for n in range(size)]

    def main(rank):
        loader, steps = make(kind, data, 4, mode, workers, pad="samples"), []
        for batch in loader:
            dist.all_gather([torch.empty_like(batch["id"]) for _ in range(3)], batch["id"])
            assert list(map(int, batch["name"])) == batch["id"].tolist() == batch["pair"][0].tolist()
            assert loader.sample_mask.dtype is torch.bool and len(loader.batch_indices) == len(batch["id"])
            assert loader.is_padding != loader.sample_mask.any()
            steps.append((len(batch["id"]), batch["id"][loader.sample_mask].tolist(), loader.loss_weight))
        return steps

    shares = on_ranks(3, main, timeout=TIMEOUT)
    assert len(set(map(len, shares))) == 1
    for sizes, real, weights in (zip(*steps) for steps in zip(*shares)):
        assert len(set(sizes)) == 1
        assert list(weights) == pytest.approx([3 * len(each) / len(flat(list(real))) for each in real])
    assert sorted(flat([[real for _, real, _ in share] for share in shares])) == list(range(size))


@pytest.mark.parametrize("kind", KINDS)
def test_count_does_not_see_the_repeats(kind):
    def main(rank):
        loader = make(kind, range(1, 12), 4, pad="samples", count=torch.sum)
        return [(batch[loader.sample_mask].sum().item(), loader.loss_weight) for batch in loader]

    for counts, weights in (zip(*steps) for steps in zip(*on_ranks(2, main))):
        assert list(weights) == pytest.approx([2 * count / sum(counts) for count in counts])


def test_without_repeats_the_mask_follows_padding():
    loader = distribute(DataLoader(range(3), 1), "train", rank=1, world_size=2)
    assert [loader.sample_mask.tolist() for _ in loader] == [[True], [False]]


def test_rows_that_cannot_be_told_apart_are_refused():
    loader = [{"tokens": torch.zeros(size, 5), "edges": torch.zeros(2, 7)} for size in (4, 3)]
    with pytest.raises(ReloaderError):
        list(distribute(loader, "train", presharded=False, pad="samples", rank=1, world_size=2))


def test_the_writer_leaves_the_repeats_out():
    def main(rank):
        loader = distribute(DataLoader(Noisy(11), 4), "predict", pad="samples")
        trainer(world=2, callbacks=(writer := OrderedPredictionWriter())).predict(module(), loader)
        return writer.gather_all_predictions()["name"]

    assert on_ranks(2, main) == [list(map(str, range(11)))] * 2


def sizes_of(size, batch, world, mode="train"):
    loader = DataLoader(range(size), batch)
    return [[len(each) for each in distribute(loader, mode, rank=rank, world_size=world)] for rank in range(world)]


def test_batch_norm_gets_no_batch_of_one():
    assert sizes_of(10, 4, 2) == [[3, 2], [3, 2]]
    assert sizes_of(9, 4, 1) == [[4, 3, 2]]
    assert sizes_of(10, 4, 2, "validate") == [[4, 1], [4, 1]]


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.integers(1, 80), st.integers(1, 7), st.integers(1, 5))
def test_a_batch_of_one_comes_only_where_the_steps_leave_no_choice(size, batch, world):
    shares = sizes_of(size, batch, world)
    steps = -(-size // (batch * world))
    assert {len(share) for share in shares} == {steps} and max(flat(shares)) <= batch
    in_last_two = size - max(steps - 2, 0) * batch * world
    assert (1 in flat(shares)) == (batch == 1 or in_last_two < 2 * world * min(steps, 2))


class Drawn:
    def __iter__(self):
        return iter(range(9))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("options", [{"presharded": True}, {}], ids=str)
@pytest.mark.parametrize("kind", ["stock", "drawn", "shards"])
def test_spread_rounds_resume(kind, options, workers):
    def loader():
        if kind == "shards":
            return distribute(DataLoader(Shards([range(8), [8]]), 4, num_workers=workers), "train")
        sampler = Drawn() if kind == "drawn" else None
        return distribute(DataLoader(range(9), 4, sampler=sampler, num_workers=workers), "train", **options)

    steps = [(batch.tolist(), first.state_dict()) for first in [loader()] for batch in first]
    assert [batch for batch, _ in steps] == [[0, 1, 2, 3], [4, 5, 6], [7, 8]]
    for done, (_, state) in enumerate(steps, 1):
        (restored := loader()).load_state_dict(state)
        assert batches(restored) == [batch for batch, _ in steps[done:]]


def test_an_epoch_from_format_1_ends_as_it_was_begun():
    def loader(state):
        (restored := distribute(DataLoader(range(9), 4), "train", presharded=True)).load_state_dict(state)
        return restored

    state = json.loads((ROOT / "tests/fixtures/loader-v1.json").read_text())["shuffled"]["state"]
    state |= {"position": 1, "digest": None, "source": {"unit": "round", "presharded": True, "batch_size": 4}}
    running = iter(first := loader(state))
    assert next(running).tolist() == [4, 5, 6, 7]
    assert batches(loader(first.state_dict())) == batches(running) == [[8]]
    assert [len(batch) for batch in first] == [4, 3, 2]
