"""Ordinary mistakes by which some rank leaves a call or a pass out, and the healthy jobs that look like them."""

import time
import warnings

import torch.distributed as dist
from torch.utils.data import DataLoader

from reloader import ReloaderWarning, all_reduce, distribute
from reloader._ranks import session
from reloader._sharding import ledger
from tests.ranks.harness import TIMEOUT, refusals
from tests.support import on_ranks


def five(**options):
    return distribute(DataLoader(range(5)), "validate", **options)


def count_in_each_step_and_after(loader):
    own = 0
    for _ in loader:
        own += not loader.is_padding
        all_reduce(0.25)
    return all_reduce(own)


def test_a_call_inside_an_uneven_loop_does_not_meet_one_after_it():
    for message in refusals(2, lambda rank: count_in_each_step_and_after(five())):
        assert message.count("all_reduce at count_in_each_step_and_after:") == 2 and "pad=True" in message
    assert on_ranks(2, lambda rank: count_in_each_step_and_after(five(pad=True)), timeout=TIMEOUT) == [5, 5]


def test_ranks_may_go_on_with_one_line_after_their_batches_have_run_out():
    def main(rank):
        batches = iter(five())
        counts = []
        while count := all_reduce(int(next(batches, None) is not None)):
            counts.append(count)
        if rank:
            return counts, all_reduce(1)
        return counts, all_reduce(2)

    assert on_ranks(2, main, timeout=TIMEOUT) == [([2, 2, 1], 3)] * 2


def warnings_of(function):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ReloaderWarning)
        function()
    return [str(each.message) for each in caught if each.category is ReloaderWarning]


def test_a_pass_on_one_rank_alone_warns_unless_it_follows_the_advice(monkeypatch):
    monkeypatch.setattr(ledger, "_WAIT_FOR_BEGINNINGS", 0.2)

    def main(rank, /, **options):
        loader = five(**options)
        found = [] if rank else warnings_of(lambda: list(loader))
        dist.barrier()
        return found

    (message,), _ = on_ranks(2, main, timeout=TIMEOUT)
    assert "only its own share" in message and "rank=0, world_size=1" in message
    assert on_ranks(2, lambda rank: main(rank, rank=0, world_size=1), timeout=TIMEOUT) == [[], []]


def test_a_long_wait_warns_once_and_goes_on(monkeypatch):
    monkeypatch.setattr(session, "_LONG_WAIT_SECONDS", 0.3)

    def main(rank):
        def late():
            time.sleep(1.5 * rank)
            assert all_reduce(1) == 2

        return [warnings_of(late) for _ in ("while they connect", "later")]

    for (message,) in on_ranks(2, main, timeout=TIMEOUT)[0]:
        assert "still waiting for another in all_reduce" in message
