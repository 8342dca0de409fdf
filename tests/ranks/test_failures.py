"""Ranks that are in different calls, die, are interrupted or lag. Nothing hangs, and no finished result is lost."""

import datetime
import itertools
import os
import pathlib
import re
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset

from reloader import (
    ReloaderError,
    all_reduce,
    distribute,
    gather,
    has_len_all_ranks,
    load_predictions,
    predict,
    tensor_metric,
)
from tests.ranks.harness import (
    DIED,
    TIMEOUT,
    announce,
    assert_refused,
    describe,
    die,
    error_of,
    meet,
    outcomes_with_deaths,
    refusals,
    train,
    wait_for,
)
from tests.support import on_ranks, outcomes

ROWS = 24


def numbers():
    return DataLoader(range(ROWS), batch_size=2)


def double(batch):
    return batch * 2


def assert_doubled(result):
    assert result.outputs.tolist() == list(range(0, 2 * ROWS, 2))


# Each of these makes one call that all ranks must make, and checks its result.


def call_gather(rank):
    assert gather(torch.tensor([rank])).tolist() == list(range(dist.get_world_size()))


def call_all_reduce(rank):
    assert all_reduce(torch.ones(1)).item() == dist.get_world_size()


def call_predict(rank):
    assert_doubled(predict(double, numbers()))


def call_has_len_all_ranks(rank):
    assert has_len_all_ranks(numbers())


@tensor_metric()
def total_metric(values):
    return values.sum()


def call_metric(rank):
    assert total_metric(torch.ones(1)).item() == dist.get_world_size()


def presharded_pass(rank):
    share = DataLoader(range(rank * 100, rank * 100 + 8), batch_size=2)
    assert train(distribute(share, "train", presharded=True)) == [list(range(8))] * 3


def ordinary_pass(rank):
    epochs = train(distribute(DataLoader(range(ROWS), batch_size=2, shuffle=True), "train"))
    assert [len(epoch) for epoch in epochs] == [ROWS // dist.get_world_size()] * 3


# How an error names each call.
NAMES = {
    call_gather: r"\bgather\b",
    call_all_reduce: r"\ball_reduce\b",
    call_predict: r"\bpredict\b",
    call_has_len_all_ranks: r"\bhas_len_all_ranks\b",
    call_metric: r"metric",
    presharded_pass: r"\bpresharded\b",
    ordinary_pass: r"\bpass\b|\bdistribute\b|\bDistributedLoader\b",
}
CALLS = list(NAMES)


def assert_names(message, *calls):
    for call in calls:
        assert re.search(NAMES[call], message), f"{call.__name__} is not named in: {message}"


class TestDifferentCalls:
    @pytest.mark.parametrize(("first", "second"), list(itertools.combinations(CALLS, 2)))
    def test_both_are_named_and_later_calls_work(self, first, second):
        def main(rank):
            own_call = [first, second][rank]
            assert_names(error_of(own_call, rank), first, second)
            first(rank)
            second(rank)

        on_ranks(2, main, timeout=TIMEOUT)

    @pytest.mark.parametrize("call", [call_gather, call_predict, presharded_pass, ordinary_pass])
    def test_rank_0_strays_from_a_call_that_the_others_repeat(self, call):
        def main(rank):
            for _ in range(3):
                call_all_reduce(rank)
            if rank == 0:
                call(rank)
            else:
                call_all_reduce(rank)

        for message in refusals(3, main):
            assert_names(message, call, call_all_reduce)

    def test_large_messages_are_not_crossed_either(self):
        def main(rank):
            [gather, all_reduce][rank](torch.ones(2**20))

        for message in refusals(2, main):
            assert_names(message, call_gather, call_all_reduce)

    def test_an_extra_call_in_a_presharded_step(self):
        def main(rank):
            share = DataLoader(range(rank * 100, rank * 100 + 12), batch_size=2)
            for step, batch in enumerate(distribute(share, "train", presharded=True)):
                if rank == 0 and step == 3:
                    gather(batch)

        for message in refusals(2, main):
            assert_names(message, call_gather, presharded_pass)

    def test_calls_are_not_crossed_with_the_users_own_collectives(self):
        def main(rank):
            total = torch.ones(1)
            if rank == 0:
                pending = dist.all_reduce(total, async_op=True)
                call_gather(rank)
                pending.wait()
            else:
                call_gather(rank)
                dist.all_reduce(total)
            assert total.item() == 2

        on_ranks(2, main, timeout=TIMEOUT)


class Triggering(Dataset):
    """Calls `action` when it loads its seventh sample."""

    def __init__(self, rank, action):
        self.rank = rank
        self.action = action

    def __len__(self):
        return 12

    def __getitem__(self, index):
        if index == 6:
            self.action()
        return self.rank * 100 + index


def model_that_calls(action, after_steps=3):
    steps = itertools.count()

    def model(batch):
        if next(steps) == after_steps:
            action()
        return double(batch)

    return model


def do_nothing():
    pass


def rows_computed_on_resume(directory):
    """Finish the job in `directory` in this process."""
    computed = []

    def model(batch):
        computed.extend(batch.tolist())
        return double(batch)

    assert_doubled(predict(model, numbers(), out=directory, resume=True))
    return set(computed)


class TestAKilledRank:
    """The groups keep their time-out of 30 minutes, so only noticing the death ends these tests in time."""

    @staticmethod
    def assert_the_others_raise(function, victim, world=2, init_method="env://"):
        def main(rank):
            dist.init_process_group("gloo", init_method=init_method, rank=rank, world_size=world)
            meet("started", rank, world)
            function(rank)

        results = outcomes_with_deaths(world, main)
        assert results.pop(victim) == DIED
        assert_refused(results)

    @pytest.mark.parametrize("victim", [0, 2], ids=["the store's host", "another rank"])
    def test_in_predict(self, victim):
        def main(rank):
            predict(model_that_calls(die if rank == victim else do_nothing), numbers())

        self.assert_the_others_raise(main, victim, world=3)

    def test_in_predict_with_a_file_as_the_store(self, tmp_path):
        def main(rank):
            predict(model_that_calls(die if rank == 1 else do_nothing), numbers())

        self.assert_the_others_raise(main, victim=1, init_method=f"file://{tmp_path}/store")

    def test_in_a_presharded_pass(self):
        def main(rank):
            data = Triggering(rank, die if rank == 1 else do_nothing)
            train(distribute(DataLoader(data, batch_size=2), "train", presharded=True))

        self.assert_the_others_raise(main, victim=1)

    @pytest.mark.parametrize("call", [call_gather, call_all_reduce, ordinary_pass])
    def test_between_two_calls(self, call):
        def main(rank):
            call(rank)
            meet("called", rank, 2)
            if rank == 1:
                die()
            call(rank)

        self.assert_the_others_raise(main, victim=1)

    @pytest.mark.parametrize(
        ("call", "victim"), [(call_gather, 0), (call_gather, 1), (call_predict, 1), (ordinary_pass, 0)]
    )
    def test_before_its_first_call(self, call, victim):
        def main(rank):
            if rank == victim:
                die()
            call(rank)

        self.assert_the_others_raise(main, victim)

    def test_the_survivors_rows_stay_on_disk(self):
        def main(rank):
            def die_once_rank_0_has_rows():
                if rank == 0:
                    announce("five batches done")
                else:
                    wait_for("five batches done")
                    die()

            predict(model_that_calls(die_once_rank_0_has_rows, after_steps=5), numbers(), out="rows")

        self.assert_the_others_raise(main, victim=1)
        finished_by_rank_0 = {0, 1, 4, 5, 8, 9, 12, 13, 16, 17}
        # A resume computes one stored batch again, as a check.
        assert len(rows_computed_on_resume("rows") & finished_by_rank_0) <= 2


def press_ctrl_c():
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(TIMEOUT)


class TestCtrlCOnOneRank:
    """The interrupted process stays alive, as one that saves a checkpoint does."""

    @staticmethod
    def outcome_of_the_other_rank(function, interrupted):
        def main(rank):
            signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
            return function(rank)

        results = outcomes(2, main, timeout=TIMEOUT)
        own = results.pop(interrupted)
        assert isinstance(own, KeyboardInterrupt), describe(own)
        return results[0]

    @pytest.mark.parametrize("interrupted", [0, 1])
    def test_while_it_predicts(self, interrupted):
        def main(rank):
            predict(model_that_calls(press_ctrl_c if rank == interrupted else do_nothing), numbers())

        other = self.outcome_of_the_other_rank(main, interrupted)
        assert "KeyboardInterrupt" in assert_refused([other])[0]

    def test_while_it_loads_a_presharded_batch(self):
        def main(rank):
            data = Triggering(rank, press_ctrl_c if rank == 1 else do_nothing)
            train(distribute(DataLoader(data, batch_size=2), "train", presharded=True))

        assert_refused([self.outcome_of_the_other_rank(main, interrupted=1)])

    @pytest.mark.parametrize(
        ("call", "is_first_call"),
        [(call_gather, True), (call_gather, False), (call_all_reduce, False), (call_predict, False)],
    )
    def test_while_it_waits(self, call, is_first_call):
        def main(rank):
            if not is_first_call:
                call(rank)
            if rank == 1:
                wait_for("interrupted")
                return call(rank)
            threading.Timer(0.3, press_ctrl_c).start()
            try:
                return call(rank)
            finally:
                announce("interrupted")

        late = self.outcome_of_the_other_rank(main, interrupted=0)
        # The late rank may get the right result, if the other's part had been sent.
        assert late is None or isinstance(late, ReloaderError), describe(late)

    def test_finished_rows_stay_on_disk(self):
        def main(rank):
            def interrupt_once_both_have_rows():
                meet("four batches done", rank, 2)
                if rank == 1:
                    press_ctrl_c()

            predict(model_that_calls(interrupt_once_both_have_rows, after_steps=4), numbers(), out="rows")

        assert_refused([self.outcome_of_the_other_rank(main, interrupted=1)])
        # A resume computes one stored batch again, as a check.
        assert len(rows_computed_on_resume("rows") & set(range(16))) <= 2


class TestARankThatLagsBeyondTheGroupsTimeOut:
    GROUP_TIMEOUT = datetime.timedelta(seconds=1)

    def lag(self):
        time.sleep(1.5 * self.GROUP_TIMEOUT.total_seconds())

    def run(self, function):
        def main(rank):
            meet("ready", rank, 2)
            store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]), 2, is_master=rank == 0)
            store.set_timeout(self.GROUP_TIMEOUT)
            dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=self.GROUP_TIMEOUT)
            function(rank)
            dist.barrier()  # the user's group is still sound

        on_ranks(2, main, group=False, timeout=TIMEOUT)

    @pytest.mark.parametrize(("call", "slow_rank"), [(call_gather, 1), (ordinary_pass, 0)])
    def test_before_its_first_call(self, call, slow_rank):
        def main(rank):
            if rank == slow_rank:
                self.lag()
            call(rank)

        self.run(main)

    def test_before_a_repeated_reduction(self):
        def main(rank):
            for step in range(4):
                if rank == 1 and step == 2:
                    self.lag()
                call_all_reduce(rank)

        self.run(main)

    def test_in_a_presharded_pass(self):
        def main(rank):
            data = Triggering(rank, self.lag if rank == 1 else do_nothing)
            loader = distribute(DataLoader(data, batch_size=2), "train", presharded=True)
            assert train(loader, epochs=1) == [list(range(12))]

        self.run(main)

    @pytest.mark.parametrize("out", [None, "rows"], ids=["in memory", "on disk"])
    def test_in_predict(self, out):
        def main(rank):
            assert_doubled(predict(model_that_calls(self.lag if rank == 1 else do_nothing), numbers(), out=out))

        self.run(main)
        if out is not None:
            assert_doubled(load_predictions(out))


class TestTheStore:
    @staticmethod
    def look_alone(rank):
        if rank == 0:
            next(iter(distribute(DataLoader(range(ROWS), batch_size=2, shuffle=True), "train")))

    @staticmethod
    def break_off(rank):
        list(itertools.islice(distribute(numbers(), "train"), 3))

    @staticmethod
    def fail_together(rank):
        error_of(gather, torch.ones(1, dtype=[torch.int64, torch.float32][rank]))

    def test_nothing_piles_up(self):
        def main(rank):
            store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]), 2, is_master=rank == 0)
            dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
            lasting = distribute(DataLoader(range(ROWS), batch_size=2, shuffle=True), "train")

            def keys_after(rounds):
                for _ in range(rounds):
                    train(lasting)
                    for call in [self.look_alone, self.break_off, self.fail_together, *CALLS]:
                        call(rank)
                dist.barrier()
                keys = store.num_keys()
                dist.barrier()
                return keys

            return keys_after(3), keys_after(25)

        early, late = on_ranks(2, main, group=False, timeout=TIMEOUT)[0]
        assert late <= early + 10


def test_a_group_that_is_started_again_gets_a_working_channel():
    def main(rank):
        for attempt in range(2):
            path = pathlib.Path(f"store {attempt}").resolve()
            dist.init_process_group("gloo", init_method=f"file://{path}", rank=rank, world_size=2)
            for call in CALLS:
                call(rank)
            dist.barrier()
            dist.destroy_process_group()

    on_ranks(2, main, group=False, timeout=TIMEOUT)
