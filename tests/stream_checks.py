"""Training on a stream on real ranks, and what must hold when it resumes.

`make()` builds a new distributed loader inside a rank. The whole numbers in a batch are its samples' ids, and the
floats are random numbers that a resume must repeat.
"""

import collections
import json
import pathlib

import pytest

from tests.support import on_ranks, plain

Step = collections.namedtuple("Step", "batch padding weight indices")
Checkpoint = collections.namedtuple("Checkpoint", "epoch step state")  # `step` is None after the pass

LAYOUTS = [(world, workers) for world in (1, 2, 3) for workers in (0, 2)]
on_every_layout = pytest.mark.parametrize(("world", "workers"), LAYOUTS)


def note(name, value):
    """Record a number in the test's folder, from any rank or worker."""
    with open(f"{name}.notes", "a") as file:
        file.write(f"{value}\n")


def take_notes(name):
    """The numbers recorded since the last call."""
    path = pathlib.Path(f"{name}.notes")
    values = [int(line) for line in path.read_text().split()] if path.exists() else []
    path.unlink(missing_ok=True)
    return values


def ids(value):
    """The ids in any nesting of batches and steps, without padding."""
    if isinstance(value, Step):
        return [] if value.padding else ids(value.batch)
    if isinstance(value, (dict, list, tuple)):
        return [n for item in (value.values() if isinstance(value, dict) else value) for n in ids(item)]
    return [value] if isinstance(value, int) else []


def step_of(loader, batch):
    return Step(plain(batch), loader.is_padding, loader.loss_weight, plain(loader.batch_indices))


def one_pass(loader):
    return [step_of(loader, batch) for batch in loader]


def saved(loader):
    """The loader's state as it comes back from a file."""
    return json.loads(json.dumps(loader.state_dict()))


def restored(make, state):
    loader = make()
    loader.load_state_dict(state)
    return loader


def train(world, make, epochs=1, state=None):
    """The steps as `passes[epoch][rank]`, and the checkpoints that rank 0 alone took at every step and epoch's end."""

    def main(rank):
        loader = make() if state is None else restored(make, state)
        passes, checkpoints = [], []
        for epoch in range(epochs):
            passes.append(steps := [])
            for batch in loader:
                steps.append(step_of(loader, batch))
                if rank == 0:
                    checkpoints.append(Checkpoint(epoch, len(steps), saved(loader)))
            if rank == 0:
                checkpoints.append(Checkpoint(epoch, None, saved(loader)))
        return passes, checkpoints

    passes, checkpoints = zip(*on_ranks(world, main))
    return [list(shares) for shares in zip(*passes)], checkpoints[0]


def before(shares, step):
    return [share[:step] for share in shares]


def after(shares, step):
    return [share[step:] for share in shares]


def assert_each_once(shares, expected):
    assert len({len(share) for share in shares}) == 1, "the ranks took different numbers of steps"
    assert sorted(ids(shares)) == sorted(expected)


def assert_pads_only_the_last_round(shares):
    assert not any(step.padding for share in shares for step in share[:-1])
    assert not all(share[-1].padding for share in shares if share) or not any(shares)


def check_resumes(world, make, expected, every=1):
    """Each epoch has each sample once, and a state from any step of epochs 0 and 1 goes on bit for bit.

    Returns the steps of three epochs. With `every`, only that part of the steps is tried, and each epoch's end.
    """
    passes, checkpoints = train(world, make, epochs=3)
    for shares in passes:
        assert_each_once(shares, expected)

    def main(rank):
        for epoch, step, state in checkpoints:
            steps = passes[epoch][rank]
            at_the_end = step in (None, len(steps))
            if epoch == 2 or not (at_the_end or (step + epoch) % every == 0):
                continue
            loader = restored(make, state)
            if step is not None:
                assert one_pass(loader) == steps[step:], f"the rest of epoch {epoch} after step {step}"
            if at_the_end or step + epoch == every:
                assert one_pass(loader) == passes[epoch + 1][rank], f"the epoch after step {step} of epoch {epoch}"

    on_ranks(world, main)
    return passes


def check_resumes_twice(world, make, first=1, second=2):
    """In epoch 1, stop after `first` steps, resume, stop after `second` more, and resume again."""
    passes, checkpoints = train(world, make, epochs=3)
    state = next(state for epoch, step, state in checkpoints if (epoch, step) == (1, first))
    (rest,), checkpoints = train(world, make, state=state)
    assert rest == after(passes[1], first)
    last, _ = train(world, make, epochs=2, state=checkpoints[second - 1].state)
    assert last == [after(passes[1], first + second), passes[2]]


def check_resumes_on_other_layouts(make, layouts, expected, steps=2):
    """One epoch, moved to the next (ranks, workers) after every `steps` steps. `make` takes the number of workers."""
    seen, state = [], None
    for world, workers in layouts:
        (shares,), checkpoints = train(world, lambda workers=workers: make(workers), state=state)
        assert_each_once(shares, collections.Counter(expected) - collections.Counter(seen))
        seen += ids(before(shares, steps))
        state = checkpoints[min(steps, len(checkpoints)) - 1].state
