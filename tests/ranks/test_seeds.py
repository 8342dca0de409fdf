"""The default seed, and what rank 0 may do alone."""

import re

import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

from reloader import all_reduce, distribute, predict
from tests.ranks.harness import TIMEOUT, announce, assert_each_once, train, wait_for, with_and_without_ddp
from tests.support import ROOT, Counting, Noisy, batches, flat, on_ranks

on_one_and_two_ranks = pytest.mark.parametrize("world", [1, 2])


def on_job(world, function):
    """One rank runs as under plain `python`, with no group."""
    return on_ranks(world, function, group=world > 1, timeout=TIMEOUT)


def shuffled(generator=None, **options):
    return distribute(DataLoader(range(40), batch_size=4, shuffle=True, generator=generator), "train", **options)


def order(loader):
    return flat(batches(loader))


def all_differ(orders):
    return len(set(map(tuple, orders))) == len(orders)


class TestTheDefaultSeed:
    @on_one_and_two_ranks
    def test_a_loader_made_anew_each_epoch_has_a_new_order(self, world):
        results = on_job(world, lambda rank: [order(shuffled()) for _ in range(3)])
        assert_each_once(results, range(40))
        assert all_differ(results[0])

    @on_one_and_two_ranks
    def test_zipped_loaders_shuffle_independently(self, world):
        def main(rank):
            left = []
            right = []
            for first, second in zip(shuffled(), shuffled()):
                left.extend(first.tolist())
                right.extend(second.tolist())
            return [left, right]

        results = on_job(world, main)
        assert_each_once(results, range(40))
        assert all_differ(results[0])

    @on_one_and_two_ranks
    def test_repeated_predictions_are_augmented_differently(self, world):
        def main(rank):
            loader = DataLoader(Noisy(8), batch_size=2)
            return [predict(lambda batch: batch[:, 1:], loader).outputs.tolist() for _ in range(3)]

        results = on_job(world, main)
        assert results[0] == results[-1]
        assert len(set(flat(results[0]))) == 3 * 8 * 3

    @on_one_and_two_ranks
    def test_manual_seed_on_rank_0_makes_everything_repeat(self, world):
        def main(rank):
            def run(seed_of_rank_0, seed_of_the_others):
                torch.manual_seed(seed_of_rank_0 if rank == 0 else seed_of_the_others)
                orders = [order(shuffled()), order(shuffled())]
                rows = predict(lambda batch: batch, DataLoader(Noisy(8), batch_size=2)).outputs.tolist()
                return orders, rows

            orders, rows = run(1, 10)
            assert run(1, 20) == (orders, rows)
            other_orders, other_rows = run(2, 10)
            assert other_orders != orders
            assert other_rows != rows

        on_job(world, main)

    @on_one_and_two_ranks
    def test_it_comes_from_the_loaders_generator_if_there_is_one(self, world):
        def main(rank):
            def two_orders(global_seed):
                torch.manual_seed(global_seed)
                generator = torch.Generator().manual_seed(7 + rank)
                return [order(shuffled(generator)), order(shuffled(generator))]

            orders = two_orders(global_seed=1)
            assert two_orders(global_seed=2) == orders
            return orders

        results = on_job(world, main)
        assert_each_once(results, range(40))
        assert all_differ(results[0])

    def test_ranks_that_were_seeded_alike_stay_alike(self):
        def main(rank):
            torch.manual_seed(0)
            train(shuffled())
            predict(lambda batch: batch, DataLoader(range(8), batch_size=2))
            return torch.rand(3).tolist()

        first, second = on_job(2, main)
        assert first == second

    def test_a_loader_made_before_the_group_gets_rank_0s_seed(self):
        def main(rank):
            loader = shuffled()
            torch.distributed.init_process_group("gloo")
            return train(loader)

        assert_each_once(on_ranks(2, main, group=False, timeout=TIMEOUT), range(40))

    def test_ranks_may_make_their_loaders_in_different_orders(self):
        def main(rank):
            names = ["first", "second"] if rank == 0 else ["second", "first"]
            loaders = {name: shuffled() for name in names}
            return train(loaders["first"], epochs=2) + train(loaders["second"], epochs=2)

        assert_each_once(on_job(2, main), range(40))

    def test_every_rank_saves_the_same_seed(self):
        def main(rank):
            loader = shuffled()
            train(loader, epochs=1)
            return loader.state_dict()["seed"]

        first, second = on_job(2, main)
        assert first == second


class TestOtherSeeds:
    @on_one_and_two_ranks
    def test_equal_explicit_seeds_give_equal_orders(self, world):
        def main(rank):
            first = order(shuffled(seed=3))
            torch.manual_seed(rank + 50)
            assert order(shuffled(seed=3)) == first
            assert order(shuffled(seed=4)) != first

        on_job(world, main)

    def test_with_an_explicit_rank_the_seed_is_0(self):
        assert order(shuffled(rank=1, world_size=2)) == order(shuffled(rank=1, world_size=2, seed=0))

    def test_with_a_group_the_seed_is_0(self):
        def main(rank):
            group = torch.distributed.new_group([0, 1])
            assert order(shuffled(group=group)) == order(shuffled(seed=0))

        on_job(2, main)


def indexed(rank):
    return shuffled()


def presharded(rank):
    share = range(rank * 20, rank * 20 + 20)
    return distribute(DataLoader(share, batch_size=4, shuffle=True), "train", presharded=True)


def presharded_stream(rank):
    return distribute(DataLoader(Counting(rank * 20, rank * 20 + 20), batch_size=4), "train", presharded=True)


def dealt_stream(rank):
    return distribute(DataLoader(Counting(0, 40), batch_size=4), "train", presharded=False)


every_kind_of_loader = pytest.mark.parametrize("make", [indexed, presharded, presharded_stream, dealt_stream])


class TestRank0Alone:
    @every_kind_of_loader
    def test_it_looks_at_a_loader_that_the_others_never_make(self, make):
        def main(rank):
            if rank == 0:
                assert len(next(iter(make(rank)))) == 4
                announce("looked")
            wait_for("looked")
            assert all_reduce(1) == 2
            loader = make(rank)
            return [order(loader) for _ in range(3)]

        assert_each_once(on_job(2, main), range(40))

    @pytest.mark.parametrize("make", [indexed, presharded])
    def test_it_takes_the_length_while_the_others_are_elsewhere(self, make):
        def main(rank):
            if rank == 0:
                assert len(make(rank)) == 5
                announce("measured")
            wait_for("measured")
            return [order(make(rank)) for _ in range(2)]

        assert_each_once(on_job(2, main), range(40))

    @every_kind_of_loader
    def test_a_look_before_each_epoch_shows_that_epochs_first_batch(self, make):
        def main(rank):
            loader = make(rank)
            epochs = []
            for epoch in range(3):
                if rank == 0:
                    glimpse = next(iter(loader)).tolist()
                    announce(f"looked {epoch}")
                wait_for(f"looked {epoch}")
                epochs.append(order(loader))
                if rank == 0:
                    assert epochs[-1][:4] == glimpse
            return epochs

        assert_each_once(on_job(2, main), range(40))

    @every_kind_of_loader
    def test_all_ranks_may_look_too(self, make):
        def main(rank):
            loader = make(rank)
            assert len(next(iter(loader))) == 4
            return [order(loader) for _ in range(3)]

        assert_each_once(on_job(2, main), range(40))

    @with_and_without_ddp
    def test_it_runs_whole_passes_with_world_size_1(self, synchronized):
        def main(rank):
            loader = shuffled()
            epochs = []
            for _ in range(3):
                epochs += train(loader, epochs=1, synchronized=synchronized)
                if rank == 0:
                    assert sorted(order(shuffled(rank=0, world_size=1))) == list(range(40))
            return epochs

        assert_each_once(on_job(2, main), range(40))

    def test_it_calls_a_dataloader_hook_to_log_a_batch(self):
        class Module(pl.LightningModule):
            def __init__(self):
                super().__init__()
                self.weight = torch.nn.Parameter(torch.zeros(()))
                self.epochs = []

            def train_dataloader(self):
                return shuffled()

            def on_train_epoch_start(self):
                self.epochs.append([])
                if self.global_rank == 0:
                    assert len(next(iter(self.train_dataloader()))) == 4

            def training_step(self, batch):
                self.epochs[-1].extend(batch.tolist())
                return self.weight * batch.sum()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.1)

        def main(rank):
            module = Module()
            trainer = pl.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=3, barebones=True)
            trainer.fit(module)
            return module.epochs

        assert_each_once(on_ranks(2, main, group=False, timeout=TIMEOUT), range(40))


def test_the_readmes_training_example_has_one_dataset_and_one_model_on_all_ranks():
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    example = next(code for code in examples if "distribute(" in code and "predict(" in code)

    def main(rank):
        names = {}
        exec(example, names)
        return names["data"].tolist(), names["model"].module.weight.tolist()

    first, second = on_ranks(2, main, group=False, timeout=TIMEOUT)
    assert first == second
