"""Ranks that may die, ways for ranks to wait for each other without a group, and a small training loop."""

import multiprocessing
import os
import pathlib
import pickle
import re
import signal
import time
import traceback

import pytest
import torch
import torch.distributed as dist

from reloader import ReloaderError
from tests.support import outcomes

# Long enough for a busy machine, and far below any time-out of a process group.
TIMEOUT = 30
DIED = "this rank died"


def outcomes_with_deaths(world, function, timeout=TIMEOUT):
    """Like `outcomes` with no group, but the others run on when a rank's process ends. Its outcome is `DIED`."""

    def work(rank, sender):
        try:
            result = function(rank)
        except BaseException as error:
            result = error
            error.trace = traceback.format_exc()
        sender.send_bytes(pickle.dumps(result))
        time.sleep(timeout)  # a rank that has ended must not free another that hangs

    def supervise(rank):
        receiver, sender = multiprocessing.Pipe(duplex=False)
        process = multiprocessing.get_context("fork").Process(target=work, args=(rank, sender))
        process.start()
        sender.close()
        try:
            return pickle.loads(receiver.recv_bytes())
        except EOFError:
            process.join()
            return DIED

    return outcomes(world, supervise, group=False, timeout=timeout)


def die():
    """End this process as the out-of-memory killer does."""
    os.kill(os.getpid(), signal.SIGKILL)


def announce(event):
    """Tell the other ranks through a file in the test's folder."""
    pathlib.Path(f"{event}.event").touch()


def wait_for(event):
    while not pathlib.Path(f"{event}.event").exists():
        time.sleep(0.005)


def meet(name, rank, world):
    """A barrier that needs no process group."""
    announce(f"{name} {rank}")
    for other in range(world):
        wait_for(f"{name} {other}")


def describe(outcome):
    return getattr(outcome, "trace", repr(outcome))


def assert_refused(results):
    """Every rank raised a `ReloaderError`. Returns the messages."""
    for rank, result in enumerate(results):
        assert isinstance(result, ReloaderError), f"rank {rank}: {describe(result)}"
    return [str(error) for error in results]


def error_of(function, *args, kind=ReloaderError):
    """The message of what `function(*args)` must raise. For use in ranks: `pytest.raises` fails unpicklably."""
    try:
        function(*args)
    except kind as error:
        return str(error)
    raise AssertionError(f"no {kind.__name__} was raised")


def refusals(world, function, **options):
    """The message of the `ReloaderError` that `function` must raise on each rank."""
    return assert_refused(outcomes(world, function, timeout=TIMEOUT, **options))


def assert_names_verify_last(message):
    *earlier, last = re.split(r"(?<=[.?!])\s+", message.strip())
    assert "verify=False" in last, message
    assert earlier and "verify=False" not in " ".join(earlier), message


def train(loader, epochs=3, synchronized=False):
    """The indices that this rank trained on in each epoch. `synchronized` adds a collective to each step, like DDP."""
    seen = []
    for _epoch in range(epochs):
        indices = []
        for _batch in loader:
            if synchronized:
                dist.all_reduce(torch.ones(1))
            if not loader.is_padding:
                indices.extend(loader.batch_indices)
        seen.append(indices)
    return seen


def assert_each_once(results, expected):
    """`results[rank][epoch]` lists what a rank saw. In each epoch, all ranks together saw each of `expected` once."""
    assert results[0], "there was no epoch"
    for epoch, shares in enumerate(zip(*results, strict=True)):
        assert sorted(item for share in shares for item in share) == list(expected), f"epoch {epoch}"


with_and_without_ddp = pytest.mark.parametrize("synchronized", [False, True], ids=["free", "with DDP"])
