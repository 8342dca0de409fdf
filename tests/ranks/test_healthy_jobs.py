"""Jobs with several loaders, looks and threads, which the ranks must neither refuse nor confuse."""

import concurrent.futures
import itertools
import queue
import threading
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, TensorDataset

from reloader import all_reduce, distribute
from tests.ranks.harness import TIMEOUT, assert_each_once, refusals, train, with_and_without_ddp
from tests.support import batches, on_ranks


def on_two(function):
    return on_ranks(2, function, timeout=TIMEOUT)


def shuffled(count=16, mode="train", batch_size=2):
    return distribute(DataLoader(range(count), batch_size, shuffle=True), mode)


def presharded(rank, count=12, batch_size=2):
    return distribute(DataLoader(range(100 * rank, 100 * rank + count), batch_size), "train", presharded=True)


class TestLoadersFromOneLine:
    @with_and_without_ddp
    def test_ranks_may_make_them_in_different_orders(self, synchronized):
        def main(rank):
            loaders = {name: shuffled() for name in ("abc", "cab")[rank]}
            return [epoch for name in "abc" for epoch in train(loaders[name], 2, synchronized)]

        assert_each_once(on_two(main), range(16))

    @pytest.mark.parametrize("held", [False, True])
    def test_a_look_at_one_does_not_lend_its_order_to_another(self, held):
        def main(rank):
            first, second = [shuffled() for _ in range(2)]
            if rank == 0:
                look = iter(second)
                next(look)
                if not held:
                    del look
            dist.barrier()
            return train(first, 1, synchronized=True) + train(second, 1, synchronized=True)

        results = on_two(main)
        assert_each_once(results, range(16))
        assert results[0][0] != results[0][1]


class TestLooks:
    def test_one_at_another_loader_leaves_the_order_alone(self):
        def main(rank):
            orders = []
            for looks in (False, True):
                torch.manual_seed(0)
                training = shuffled()
                validation = shuffled(mode="validate")
                if looks and rank == 0:
                    next(iter(validation))
                orders += train(training, 1)
            assert orders[0] == orders[1]
            return orders

        assert_each_once(on_two(main), range(16))

    def test_loaders_that_are_only_looked_at_have_their_own_seeds(self):
        results = on_two(lambda rank: [tuple(next(iter(shuffled(64, batch_size=8))).tolist()) for _ in range(3)])
        assert len(set(results[0])) == 3
        assert all(not set(first) & set(second) for first, second in zip(*results))

    def test_a_state_from_before_the_first_pass_has_rank_0s_seed(self):
        def main(rank):
            if rank == 0:
                next(iter(shuffled()))
            original = shuffled()
            restored = shuffled()
            restored.load_state_dict(original.state_dict())
            orders = train(restored, 1) + train(original, 1)
            assert orders[0] == orders[1]
            return orders

        assert_each_once(on_two(main), range(16))

    def test_one_at_another_presharded_loader_leaves_the_weights_alone(self):
        def main(rank):
            training = presharded(rank, batch_size=4)
            other = presharded(rank, batch_size=2)
            if rank == 0:
                next(iter(other))
            dist.barrier()
            return [training.loss_weight for _batch in training]

        assert on_two(main) == [[1.0] * 3] * 2

    def test_a_loader_that_rank_0_made_alone_does_not_lend_its_length(self):
        def main(rank):
            if rank == 0:
                presharded(rank, 40)
            loader = presharded(rank, 12)
            return len(loader), len(batches(loader))

        assert on_two(main) == [(6, 6)] * 2


def test_validation_may_cycle_over_uneven_shares():
    def main(rank):
        training = shuffled(400).cycle()
        validation = shuffled(7, "validate", batch_size=1).cycle()
        for step in range(60):
            next(training)
            dist.barrier()
            if step % 5 == 4:
                assert all_reduce(len(next(validation))) == 2

    on_two(main)


def in_background(source):
    ready = queue.Queue(4)

    def fill():
        for batch in itertools.chain(source, [None]):
            ready.put(batch)

    threading.Thread(target=fill, daemon=True).start()
    while (batch := ready.get()) is not None:
        yield batch


class Slow(Dataset):
    def __init__(self, seconds, values):
        self.seconds = seconds
        self.values = values

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        time.sleep(self.seconds)
        return self.values[index]


@pytest.mark.parametrize("is_presharded", [False, True])
def test_two_loaders_may_be_prefetched_at_different_speeds(is_presharded):
    def main(rank):
        def make(delay):
            share = range(rank, 24, 2) if is_presharded else range(24)
            return distribute(DataLoader(Slow(delay, share), 2, shuffle=True), "train", presharded=is_presharded)

        first, second = map(make, (0.01 * rank, 0.01 * (1 - rank)))
        seen = [[], []]
        for left, right in zip(in_background(first), in_background(second), strict=True):
            dist.barrier()
            seen[0] += left.tolist()
            seen[1] += right.tolist()
        return seen

    assert_each_once(on_two(main), range(24))


class RarelyErased(Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        is_erased = np.random.default_rng().random() < 0.2
        return torch.full((4,), 0.0 if is_erased else index + 1.0)


def test_occasional_augmentation_from_a_hidden_generator_is_no_difference():
    def main(rank):
        return [train(distribute(DataLoader(RarelyErased(), 3), "train"), 1)[0] for _ in range(20)]

    assert_each_once(on_two(main), range(12))


def test_shuffled_rows_with_equal_statistics_are_a_difference():
    def main(rank):
        torch.manual_seed(rank)
        train(distribute(DataLoader(TensorDataset(torch.eye(40)[torch.randperm(40)]), 4), "train"))

    assert all("different samples" in message for message in refusals(2, main))


def train_in_a_thread(loader, synchronized):
    """The loader is read in a thread, and the steps are taken in this one."""
    seen = []
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        steps = iter(loader)
        while (batch := pool.submit(next, steps, None).result()) is not None:
            if synchronized:
                dist.barrier()
            seen += batch.tolist()
    return [seen]


def test_a_thread_that_has_taken_another_loaders_seed_is_refused_and_a_seed_helps():
    def main(rank, seed=None):
        loaders = [distribute(DataLoader(range(40), 2, shuffle=True), "train", seed=seed) for _ in range(2 - rank)]
        return train_in_a_thread(loaders[-1], synchronized=True)

    assert all("Pass a seed=" in message for message in refusals(2, main))
    assert_each_once(on_two(lambda rank: main(rank, seed=1)), range(40))


def test_threads_may_begin_like_loaders_in_different_orders():
    def main(rank):
        loaders = [shuffled(40), shuffled(40)]
        with concurrent.futures.ThreadPoolExecutor(2) as pool:
            passes = {}
            for number in (rank, 1 - rank):
                passes[number] = pool.submit(train, loaders[number], 1)
                time.sleep(0.3)
        return passes[0].result() + passes[1].result()

    assert_each_once(on_two(main), range(40))


def test_threads_that_cannot_tell_like_loaders_apart_are_refused():
    def main(rank):
        loaders = [shuffled(40), shuffled(40)]
        return train_in_a_thread(loaders[rank], synchronized=False)

    assert all("Pass a seed=" in message for message in refusals(2, main))
