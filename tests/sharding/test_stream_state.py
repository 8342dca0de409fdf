"""Resuming streams that are not `Shards`: from their own state where that is exact, else by a checked replay."""

import itertools
import json
import random
import types
import uuid
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from reloader import ReloaderError, ReloaderWarning, distribute
from tests import stream_checks as checks
from tests.ranks.harness import TIMEOUT
from tests.sharding.test_shards import loader_of as shards_loader
from tests.stream_checks import after, ids, note, one_pass, restored, saved, take_notes, train
from tests.support import ROOT, batches, noise, on_ranks, plain, raises_on_all


def for_this_worker(values):
    worker = get_worker_info()
    return values[worker.id :: worker.num_workers] if worker else values


def for_this_rank(values):
    return values[dist.get_rank() :: dist.get_world_size()]


class Listed(IterableDataset):
    """A stream with no state."""

    def __init__(self, values):
        self.values = values

    def __iter__(self):
        return iter(for_this_worker(self.values))


class Seekable(Listed):
    """Its state is its position in one worker. It records each sample that it reads."""

    position = start = 0

    def __iter__(self):
        self.position, self.start = self.start, 0
        return self.samples()

    def samples(self):
        for value in for_this_worker(self.values)[self.position :]:
            note("read", value)
            self.position += 1
            yield value, sum(noise())

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = self.start = state["position"]


class Buffered(Seekable):
    """Its state forgets what waits in its shuffle buffer, as Hugging Face's does."""

    def samples(self):
        generator, buffer = random.Random(0), []
        for value, _ in super().samples():
            buffer.append(value)
            if len(buffer) == 20:
                yield buffer.pop(generator.randrange(20))
        yield from buffer


class SeekableBatches(Seekable):
    """A loader that is no `DataLoader`, with a state of its own."""

    def samples(self):
        return (torch.tensor([value]) for value, _ in super().samples())


class BatchSource:
    def __init__(self, values):
        self.stream = SeekableBatches(values)

    def __iter__(self):
        return iter(self.stream)

    def state_dict(self):
        return self.stream.state_dict()

    def load_state_dict(self, state):
        self.stream.load_state_dict(state)


def loader_of(kind, size, workers=0, presharded=False, batch_size=2):
    values = for_this_rank(range(size)) if presharded else range(size)
    loader = kind(values) if kind is BatchSource else DataLoader(kind(values), batch_size, num_workers=workers)
    return distribute(loader, "train", presharded=presharded)


@pytest.mark.parametrize(
    ("kind", "world", "workers", "presharded"),
    [
        (Seekable, 1, 0, False),
        (Seekable, 1, 2, False),
        (Seekable, 2, 2, False),
        (Seekable, 3, 0, False),
        (Seekable, 2, 2, True),
        (Seekable, 3, 0, True),
        (BatchSource, 2, 0, False),
        (BatchSource, 2, 0, True),
    ],
)
def test_a_streams_own_state_saves_reading_the_epoch_again(kind, world, workers, presharded):
    batch_size = 1 if kind is BatchSource else 2
    size = 250 * batch_size * (world if presharded else 1) + 1

    def make():
        return loader_of(kind, size, workers, presharded)

    passes, checkpoints = train(world, make, epochs=2)
    checks.assert_each_once(passes[0], range(size))
    step = len(passes[0][0]) * 9 // 10
    for epoch in range(2):
        state = next(point.state for point in checkpoints if point[:2] == (epoch, step))
        take_notes("read")
        assert train(world, make, state=state)[0] == [after(passes[epoch], step)]
        handed_out = set(ids(checks.before(passes[epoch], step)))
        assert sum(value in handed_out for value in take_notes("read")) <= 100 * batch_size * world


@pytest.mark.parametrize("presharded", [False, True])
def test_a_stream_with_a_state_resumes_at_every_step(presharded):
    checks.check_resumes(2, lambda: loader_of(Seekable, 75, 0, presharded, batch_size=1), range(75))


@pytest.mark.parametrize("presharded", [False, True])
def test_a_stream_with_a_state_in_workers_resumes_early_late_and_at_the_end(presharded):
    checks.check_resumes(2, lambda: loader_of(Seekable, 151, 2, presharded, batch_size=1), range(151), every=37)


@pytest.mark.parametrize(("world", "workers", "presharded"), [(1, 2, False), (2, 0, False), (2, 2, True)])
def test_a_stream_with_a_state_resumes_twice_in_a_row(world, workers, presharded):
    checks.check_resumes_twice(world, lambda: loader_of(Seekable, 240 * world, workers, presharded), 55, 41)


def test_presharded_ranks_that_have_run_out_resume():
    def make():
        return distribute(DataLoader(Seekable([range(5), range(5, 125)][dist.get_rank()]), 2), "train", presharded=True)

    checks.check_resumes(2, make, range(125), every=11)


@pytest.mark.parametrize(("world", "workers", "presharded"), [(1, 0, False), (2, 2, False), (2, 0, True), (2, 2, True)])
def test_a_state_that_forgets_its_shuffle_buffer_falls_back_to_a_replay(world, workers, presharded):
    def make():
        return loader_of(Buffered, 200 * world, workers, presharded)

    checks.check_resumes(world, make, range(200 * world), every=47 if workers else 7)


@pytest.mark.parametrize("presharded", [False, True])
def test_a_stream_without_a_state_is_replayed(presharded):
    checks.check_resumes(3, lambda: loader_of(Listed, 19, 0, presharded), range(19))


class CountsAtTheStart(IterableDataset):
    epoch = 0

    def order(self):
        return for_this_worker(random.Random(self.epoch).sample(range(12), 12))

    def __iter__(self):
        self.epoch += 1
        return iter(self.order())


class CountsAtTheEnd(CountsAtTheStart):
    def __iter__(self):
        yield from self.order()
        self.epoch += 1


class KeepsAGenerator(IterableDataset):
    def __init__(self):
        self.generator = random.Random(0)

    def __iter__(self):
        return iter(for_this_worker(self.generator.sample(range(12), 12)))


counting_streams = pytest.mark.parametrize("kind", [CountsAtTheStart, CountsAtTheEnd, KeepsAGenerator])


@counting_streams
@pytest.mark.parametrize(("world", "workers"), [(1, 0), (2, 0), (1, 2), (2, 2)])
def test_a_stream_that_counts_its_epochs_gives_a_plain_loaders_orders_and_resumes(kind, world, workers):
    def make_plain():
        return DataLoader(kind(), 3, num_workers=workers, persistent_workers=workers > 0)

    loader = make_plain()
    expected = [batches(loader) for _ in range(3)]
    del loader
    assert expected[0] != expected[1] != expected[2]

    passes = checks.check_resumes(
        world, lambda: distribute(make_plain(), "train", presharded=False), range(12), every=3 if workers else 1
    )
    assert [[step.batch for steps in zip(*shares) for step in steps] for shares in passes] == expected


@counting_streams
def test_a_stream_that_counts_in_workers_that_end_repeats_its_order_as_in_a_plain_loader(kind):
    expected = batches(DataLoader(kind(), 3, num_workers=2))
    loader = distribute(DataLoader(kind(), 3, num_workers=2), "train")
    assert [batches(loader), batches(loader)] == [expected] * 2


@counting_streams
def test_a_stream_that_counts_its_epochs_resumes_twice_in_a_row(kind):
    checks.check_resumes_twice(2, lambda: distribute(DataLoader(kind(), 1), "train", presharded=False))


@counting_streams
def test_a_lone_look_does_not_count_as_an_epoch(kind):
    def main(rank):
        loader = distribute(DataLoader(kind(), 3), "train", presharded=False)
        if rank == 0:
            next(iter(loader))
        return [batches(loader) for _ in range(2)]

    loader = DataLoader(kind(), 3)
    expected = [batches(loader) for _ in range(2)]
    assert on_ranks(2, main, timeout=TIMEOUT) == [[epoch[rank::2] for epoch in expected] for rank in range(2)]


def swapped(values, first, second):
    values = list(values)
    values[first], values[second] = values[second], values[first]
    return values


CHANGED = {
    "in the first batch": swapped(range(120), 0, 110),
    "in one batch in the middle": swapped(range(120), 37, 111),
    "in the last batch handed out": swapped(range(120), 79, 111),
    "later shards reordered": [*range(40), *range(80, 120), *range(40, 80)],
    "ends early": range(60),
    "empty": [],
}


@pytest.mark.parametrize(("world", "presharded"), [(1, False), (2, False), (2, True)])
@pytest.mark.parametrize("change", CHANGED)
def test_a_replay_that_differs_or_ends_early_is_refused(change, world, presharded):
    def make(values):
        stream = Listed(for_this_rank(values) if presharded else values)
        return distribute(DataLoader(stream, 2), "train", presharded=presharded)

    _, checkpoints = train(world, lambda: make(range(120)))
    state = checkpoints[40 // world - 1].state  # 80 samples are handed out
    raises_on_all(world, lambda _: list(restored(lambda: make(CHANGED[change]), state)), timeout=TIMEOUT)


def test_a_replay_that_differs_in_one_worker_is_refused():
    def make(values):
        return distribute(DataLoader(Listed(values), 2, num_workers=2), "train")

    _, checkpoints = train(1, lambda: make(range(120)))
    with pytest.raises(ReloaderError):
        list(restored(lambda: make(CHANGED["in one batch in the middle"]), checkpoints[39].state))


def test_a_stream_with_a_state_that_is_shorter_than_the_position_is_refused():
    _, checkpoints = train(1, lambda: loader_of(Seekable, 400))
    with pytest.raises(ReloaderError):
        list(restored(lambda: loader_of(Seekable, 100), checkpoints[150].state))


@pytest.mark.parametrize("mode", ["train", "validate"])
@pytest.mark.parametrize(
    "other", [swapped(range(16), 5, 14), swapped(range(16), 13, 14), range(12)], ids=["early", "last", "shorter"]
)
def test_dealt_streams_that_part_after_their_first_batch_are_refused(mode, other):
    def main(rank):
        list(distribute(DataLoader(Listed(other if rank else range(16)), 2), mode, presharded=False))

    raises_on_all(2, main, timeout=TIMEOUT)


@pytest.mark.parametrize("kind", [Listed, Seekable])
def test_a_presharded_state_goes_through_torch_distributed_checkpoint_on_four_ranks(kind):
    def make():
        return loader_of(kind, 403, presharded=True)

    def save(rank):
        loader, steps = make(), []
        for batch in loader:
            steps.append(checks.step_of(loader, batch))
            if len(steps) == 40:
                dcp.save({"loader": loader}, checkpoint_id="checkpoint")
        return steps

    def load(rank):
        dcp.load({"loader": (loader := make())}, checkpoint_id="checkpoint")
        return one_pass(loader)

    expected = after(on_ranks(4, save), 40)
    assert on_ranks(4, load) == expected


class Pipe(IterableDataset):
    """A stream that cannot start again."""

    def __init__(self, values):
        self.values = iter(values)

    def __iter__(self):
        yield from ((value,) for value in self.values)


@pytest.mark.filterwarnings("ignore:The loader was started twice")
@pytest.mark.parametrize("looks", [1, 2])
def test_a_look_at_a_stream_that_cannot_start_again_keeps_its_batch(looks):
    loader = distribute(DataLoader(Pipe(range(7)), 2), "train")
    for _ in range(looks):
        assert next(iter(loader))[0].tolist() == [0, 1]
    assert ids(one_pass(loader)) == list(range(7))


@pytest.mark.parametrize("presharded", [False, True])
def test_rank_0_may_look_alone_at_a_stream_that_cannot_start_again(presharded):
    def main(rank):
        values = for_this_rank(range(12)) if presharded else range(12)
        loader = distribute(DataLoader(Pipe(values), 2), "train", presharded=presharded)
        if rank == 0:
            next(iter(loader))
        dist.barrier()
        return one_pass(loader)

    checks.assert_each_once(on_ranks(2, main, timeout=TIMEOUT), range(12))


def test_a_look_after_a_restore_changes_nothing():
    steps = iter(loader := loader_of(Seekable, 200))
    list(itertools.islice(steps, 70))
    again = restored(lambda: loader_of(Seekable, 200), saved(loader))
    next(iter(again))
    assert batches(again) == batches(steps)


class Remembering(IterableDataset):
    """`change` is what each pass does to it first."""

    def __init__(self, start, change):
        self.memory, self.change = start, change

    def __iter__(self):
        self.memory = self.change(self.memory)
        return iter(for_this_worker(random.Random(repr(self.seed())).sample(range(12), 12)))

    def seed(self):
        return self.memory.random() if isinstance(self.memory, random.Random) else plain(self.memory)


def shuffled_in_place(values):
    np.random.default_rng(0).shuffle(values)
    return values


MEMORIES = {
    "a late generator": lambda: (None, lambda generator: generator or random.Random(0)),
    "a late count": lambda: (None, lambda count: (count or 0) + 1),
    "a large step": lambda: (np.int64(0), lambda count: count + 1000),
    "an item": lambda: ({"epoch": 0}, lambda state: state.update(epoch=state["epoch"] + 1) or state),
    "itertools": lambda: (itertools.count(), lambda count: (next(count), count)[1]),
    "an array": lambda: (np.arange(9), shuffled_in_place),
    "a long list": lambda: (list(range(2000)), shuffled_in_place),
    "a new list": lambda: (list(range(9)), lambda values: [*values[1:], values[0]]),
}


@pytest.mark.parametrize("memory", MEMORIES)
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.fork_workers
def test_any_memory_gives_a_plain_loaders_orders_and_resumes(memory, workers):
    def make():
        return DataLoader(Remembering(*MEMORIES[memory]()), 3, num_workers=workers, persistent_workers=workers > 0)

    loader, ours = make(), distribute(make(), "train")
    expected = [batches(loader) for _ in range(3)]
    assert [batches(ours), batches(ours)] == expected[:2] and expected[1] != expected[2]
    assert batches(restored(lambda: distribute(make(), "train"), saved(ours))) == expected[2]


@pytest.mark.parametrize("memory", ["a late generator", "an item", "an array", "a long list"])
def test_a_look_and_earlier_epochs_are_undone_for_a_state(memory):
    def make():
        return distribute(DataLoader(Remembering(*MEMORIES[memory]()), 3), "train")

    steps = iter(loader := make())
    next(steps), next(steps)
    state, rest, following = saved(loader), batches(steps), batches(loader)
    next(iter(other := make()))
    for each in (other, loader):
        each.load_state_dict(state)
        assert [batches(each), batches(each)] == [rest, following]


def test_changes_to_the_dataset_show_after_a_look():
    class Growing(KeepsAGenerator):
        size = 2

        def __iter__(self):
            return iter(self.generator.sample(range(self.size), self.size))

    next(iter(loader := distribute(DataLoader(data := Growing(), 2), "train")))
    for data.size in (3, 6):
        assert sorted(ids(batches(loader))) == list(range(data.size))


class Endless(IterableDataset):
    """Each pass goes on where the last has stopped."""

    position = 0

    def __iter__(self):
        while True:
            note("read", self.position)
            self.position += 1
            yield self.position - 1


class EndlessWithState(Endless):
    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


@pytest.mark.parametrize(("kind", "workers"), [(Endless, 0), (EndlessWithState, 0), (EndlessWithState, 1)])
def test_a_stream_that_goes_on_across_broken_off_passes_resumes(kind, workers):
    def make():
        return distribute(DataLoader(kind(), 2, num_workers=workers, persistent_workers=workers > 0), "train")

    def epoch(loader, steps=120):
        return [(batch.tolist(), saved(loader)) for batch in itertools.islice(loader, steps)]

    def values(steps):
        return [batch for batch, _ in steps]

    loader, epochs = make(), []
    for _ in range(4):
        epochs.append(epoch(loader))
    assert len(set(ids(list(map(values, epochs))))) == 4 * 240
    for number, done in [(0, 100), (1, 2), (2, 100)]:
        take_notes("read")
        again = restored(make, epochs[number][done - 1][1])
        assert values(epoch(again, 120 - done)) == values(epochs[number][done:])
        assert kind is Endless or len(take_notes("read")) <= 2 * (120 - done + 110)
        assert values(epoch(again)) == values(epochs[number + 1])


def test_a_state_that_stays_in_its_stream_does_not_shorten_later_epochs():
    class Sticky(Seekable):
        def __iter__(self):
            self.position = self.start
            return self.samples()

    steps = iter(loader := loader_of(Sticky, 300))
    list(itertools.islice(steps, 100))
    again = restored(lambda: loader_of(Sticky, 300), saved(loader))
    assert [ids(batches(again)) for _ in range(2)] == [list(range(200, 300)), list(range(300))]


class Slotted:
    __slots__ = ("value",)

    def __init__(self):
        self.value = 0


class Curriculum(Seekable):
    def __init__(self, values):
        super().__init__(values)
        self.level = 0
        self.options = {"mix": [0, 0], "stage": Slotted()}
        self.array = np.zeros(2)
        self.tensor = torch.zeros(2)

    def samples(self):
        for value, _ in super().samples():
            settings = [self.level, *self.options["mix"], self.options["stage"].value, len(self.options)]
            yield value, float(sum(settings) + self.array[1] + self.tensor[1])


class Scaling:
    factor = 1

    def __call__(self, samples):
        return [self.factor * level for _, level in samples]


CHANGES = {
    "an attribute": lambda data, collate: setattr(data, "level", 1),
    "a list": lambda data, collate: data.options["mix"].append(1),
    "a dict": lambda data, collate: data.options.update(new=None),
    "a slot": lambda data, collate: setattr(data.options["stage"], "value", 1),
    "an array": lambda data, collate: data.array.fill(1),
    "a tensor": lambda data, collate: data.tensor.add_(1),
    "the collator": lambda data, collate: setattr(collate, "factor", 2),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_the_dataset_shows_at_once_in_a_resumed_epoch(change):
    def rest_of_the_epoch(state):
        data, collate = Curriculum(range(160)), Scaling()
        loader = distribute(DataLoader(data, 2, collate_fn=collate), "train", seed=0)
        if state is not None:
            loader.load_state_dict(state)
        steps = iter(loader)
        if state is None:
            list(itertools.islice(steps, 70))
        state = saved(loader)
        before = list(itertools.islice(steps, 3))
        CHANGES[change](data, collate)
        return state, before + list(steps)

    state, expected = rest_of_the_epoch(None)
    assert len(expected) == 10 and expected[2] != expected[3]
    take_notes("read")
    assert rest_of_the_epoch(state)[1] == expected
    assert min(take_notes("read")) > 0  # it was not replayed


class Steered(Seekable):
    """Its state holds `level`, and it resets `skip` itself."""

    def __init__(self, values):
        super().__init__(values)
        self.level = 0
        self.bonus = 0
        self.skip = False

    def samples(self):
        for value, _ in super().samples():
            if self.skip:
                self.skip = False
            else:
                yield value + 1000 * (self.level + self.bonus)

    def state_dict(self):
        return {**super().state_dict(), "level": self.level}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.level = state["level"]


def steered_after_a_resume(action):
    """The samples from the 150th on, where `action(data, loader)` is taken twice: of a whole and of a resumed run."""
    state = None
    for _ in range(2):
        data = Steered(range(200))
        loader = distribute(DataLoader(data, None), "train", seed=0)
        if state is None:
            data.level = 2
            steps = iter(loader)
            list(itertools.islice(steps, 150))
            state = saved(loader)
        else:
            loader.load_state_dict(state)
            steps = iter(loader)
        seen = []
        for _ in range(2):
            seen += itertools.islice(steps, 3)
            action(data, loader)
        yield seen + list(steps)


@pytest.mark.parametrize(
    "action",
    [
        lambda data, loader: setattr(data, "skip", True),
        lambda data, loader: setattr(data, "bonus", data.bonus + 1),
        lambda data, loader: setattr(data, "level", 2),
        lambda data, loader: next(iter(loader)),
    ],
    ids=["a flag that it resets", "a setting outside its state", "the restored value", "a look"],
)
@pytest.mark.filterwarnings("ignore:The loader was started twice")
def test_a_resumed_stream_can_be_steered_like_a_whole_one(action):
    whole, resumed = steered_after_a_resume(action)
    assert resumed == whole and len(whole) >= 48


def test_a_change_that_starts_from_a_stale_value_is_refused():
    with pytest.raises(ReloaderError, match=r"changed `level`.*not in the stream's state_dict"):
        list(steered_after_a_resume(lambda data, loader: setattr(data, "level", data.level + 1)))


@pytest.mark.fork_workers
def test_workers_that_repeat_each_other_give_a_warning_and_others_do_not():
    class Unsplit(Listed):
        def __iter__(self):
            return iter(self.values)

    with pytest.warns(ReloaderWarning, match="each sample comes 2 times"):
        batches(loader_of(Unsplit, 8, workers=2))
    with warnings.catch_warnings():
        warnings.simplefilter("error", ReloaderWarning)
        assert sorted(ids(batches(loader_of(Listed, 8, workers=2)))) == list(range(8))
        assert len(batches(distribute(DataLoader(Listed([7] * 8), num_workers=2), "train"))) == 8


def test_what_collate_drops_may_be_unsteady():
    class Stamped(IterableDataset):
        def __iter__(self):
            return ({"id": n, "uuid": uuid.uuid4().hex, "odd": torch.eye(2).to_sparse() if n else 0} for n in range(20))

    def make():
        loader = DataLoader(Stamped(), 2, collate_fn=lambda samples: [sample["id"] for sample in samples])
        return distribute(loader, "train", presharded=False)

    checks.check_resumes(2, make, range(20), every=3)


def test_a_look_at_a_stream_that_cannot_start_again_outlasts_set_epoch():
    next(iter(loader := distribute(DataLoader(Pipe(range(7)), 2), "train")))
    loader.set_epoch(1)
    assert ids(one_pass(loader)) == list(range(7))


class InitializesCuda(Seekable):
    """Replaces `torch.cuda` in its worker by a mock, which becomes initialized at the first sample."""

    def samples(self):
        for sample in super().samples():
            torch.accelerator.current_accelerator = lambda: torch.device("cuda")
            torch.cuda = types.SimpleNamespace(
                is_initialized=lambda: True,
                current_device=lambda: 0,
                manual_seed_all=lambda seed: None,
                get_rng_state=lambda index: torch.zeros(16, dtype=torch.uint8),
            )
            yield sample


def test_stream_whose_worker_initializes_cuda_resumes():
    loader, resumed = (loader_of(InitializesCuda, 200, workers=1) for _ in range(2))
    steps = [(plain(batch), loader.state_dict()) for batch in loader]
    take_notes("read")
    resumed.load_state_dict(steps[90][1])
    assert batches(resumed) == [batch for batch, _ in steps[91:]]
    assert min(take_notes("read")) > 0  # from the stream's own state


@pytest.mark.parametrize("kind", ["shards", "stream with a state"])
def test_states_of_format_3_resume(kind):
    fixture = json.loads((ROOT / "tests/fixtures/loader-v3.json").read_text())[kind]
    loader = restored(shards_loader if kind == "shards" else lambda: loader_of(Seekable, 130), fixture["state"])
    # Python 3.12 has changed the last bit of `sum`.
    first, second = ([[values, pytest.approx(sums)] for values, sums in each] for each in fixture["next two passes"])
    assert batches(loader) == first
    assert kind == "shards" or min(take_notes("read")) > 0
    assert batches(loader) == second
