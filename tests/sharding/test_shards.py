"""`Shards` in a plain loader, and in training and evaluation on real ranks."""

import io
import itertools
import json
import pathlib
import random
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from pytorch_lightning import LightningModule
from pytorch_lightning.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from reloader import ReloaderError, Shards, distribute
from tests import stream_checks as checks
from tests.lightning.models import trainer
from tests.ranks.harness import TIMEOUT, describe
from tests.stream_checks import after, before, ids, note, on_every_layout, one_pass, restored, saved, take_notes, train
from tests.support import Counting, batches, noise, on_ranks, outcomes, raises_on_all

UNEVEN = [5, 0, 1, 9, 3, 0, 4]
SIZES = {"uneven": UNEVEN, "one shard": [17], "one sample": [0, 1, 0], "all empty": [0, 0]}


def samples(sizes):
    """A sample's id is 100 times its shard's number, plus its place there."""
    return [100 * number + place for number, size in enumerate(sizes) for place in range(size)]


def read_in_order(shard):
    number, size = shard
    note("opened", number)
    for place in range(size):
        yield 100 * number + place, sum(noise())


def read_shuffled(shard):
    rows = list(read_in_order(shard))
    random.shuffle(rows)
    for number, value in rows:
        yield number, value + sum(noise())


def loader_of(sizes=UNEVEN, workers=0, read=read_shuffled, mode="train", batch_size=2, **options):
    data = Shards(list(enumerate(sizes)), read, shuffle=True)
    return distribute(DataLoader(data, batch_size, num_workers=workers), mode, **options)


def rows(shares):
    """Each real sample's random number, by its id."""
    return {n: value for share in shares for step in share if not step.padding for n, value in zip(*step.batch)}


def test_by_default_the_shards_are_iterated_in_order():
    data = Shards([[0, 1], [], range(2, 5)])
    assert isinstance(data, IterableDataset)
    assert list(data) == list(data) == [0, 1, 2, 3, 4]


def test_the_source_may_be_an_object_that_makes_its_shards():
    class Source:
        num_shards = 3

        def shard(self, num_shards, index):
            return range(index, 10, num_shards)

    assert list(Shards(Source())) == [0, 3, 6, 9, 1, 4, 7, 2, 5, 8]
    assert list(Shards(Source(), lambda shard: [sum(shard)])) == [18, 12, 15]
    (shares,), _ = train(2, lambda: distribute(DataLoader(Shards(Source()), 2), "train"))
    checks.assert_each_once(shares, range(10))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("shuffle", [False, True])
def test_the_workers_of_a_plain_loader_share_the_shards(workers, shuffle):
    loader = DataLoader(Shards(list(enumerate(UNEVEN)), read_shuffled, shuffle=shuffle), 2, num_workers=workers)
    assert sorted(ids(batches(loader))) == samples(UNEVEN)
    assert sorted(take_notes("opened")) == list(range(len(UNEVEN)))


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}], ids=str)
def test_a_plain_loader_reorders_the_shards_each_epoch(options):
    loader = DataLoader(Shards([[n] for n in range(20)], shuffle=True), 5, **options)
    first, second = ids(batches(loader)), ids(batches(loader))
    assert sorted(first) == sorted(second) == list(range(20)) and first != second


@pytest.mark.parametrize("distributed", [False, True])
@pytest.mark.fork_workers
def test_read_sees_itself_as_the_only_worker(distributed):
    def read(shard):
        assert get_worker_info() is None
        yield from shard  # would drop half of its samples if it saw two workers
        assert get_worker_info() is None

    loader = DataLoader(Shards([Counting(0, 5), Counting(5, 9), Counting(9, 12)], read), 2, num_workers=2)
    assert sorted(ids(batches(distribute(loader, "train") if distributed else loader))) == list(range(12))


@on_every_layout
@pytest.mark.parametrize("case", SIZES)
def test_training_has_each_sample_and_shard_once_in_equal_weighted_steps(world, workers, case):
    sizes = SIZES[case]
    (shares,) = zip(*on_ranks(world, lambda _: [one_pass(loader_of(sizes, workers))]))
    checks.assert_each_once(shares, samples(sizes))
    checks.assert_pads_only_the_last_round(shares)
    assert sorted(take_notes("opened")) == list(range(len(sizes)))
    for steps in zip(*shares):
        counts = [len(ids(step)) for step in steps]
        assert [step.weight for step in steps] == pytest.approx([world * count / sum(counts) for count in counts])


@pytest.mark.parametrize(("world", "workers"), [(2, 2), (3, 0)])
@pytest.mark.parametrize("sizes", [UNEVEN, [7]], ids=["uneven", "one shard"])
def test_evaluation_has_each_sample_and_shard_once_without_padding(world, workers, sizes):
    shares = on_ranks(world, lambda _: one_pass(loader_of(sizes, workers, mode="validate")))
    assert sorted(ids(shares)) == samples(sizes)
    assert not any(step.padding for share in shares for step in share)
    assert sorted(take_notes("opened")) == list(range(len(sizes)))


def test_lending_batches_does_not_disturb_a_collective_in_each_step():
    def main(rank):
        loader, total = loader_of([1, 30]), 0
        for numbers, _ in loader:
            dist.all_reduce(count := torch.tensor(0 if loader.is_padding else len(numbers)))
            total += count.item()
        return total

    assert on_ranks(3, main, timeout=TIMEOUT) == [31] * 3


@pytest.mark.parametrize(("world", "workers"), [(1, 0), (3, 2)])
def test_batch_indices_are_shards_and_positions(world, workers):
    (shares,), _ = train(world, lambda: loader_of(workers=workers, read=read_in_order))
    for step in itertools.chain(*shares):
        assert step.padding or step.indices == [list(divmod(n, 100)) for n in ids(step)]


def test_read_is_seeded_by_seed_epoch_and_shard_alone():
    (first, second), _ = train(1, lambda: loader_of(seed=1), epochs=2)
    elsewhere, _ = train(3, lambda: loader_of(workers=2, seed=1), epochs=2)
    (other_seed,), _ = train(1, lambda: loader_of(seed=2))
    assert [rows(shares) for shares in elsewhere] == [rows(first), rows(second)]
    values = [value for shares in (first, second, other_seed) for value in rows(shares).values()]
    assert len(set(values)) == len(values)


def test_reading_leaves_the_callers_random_state_alone():
    loader = loader_of(seed=1)
    states = random.getstate(), torch.get_rng_state().tolist()
    list(loader)
    assert (random.getstate(), torch.get_rng_state().tolist()) == states


@pytest.mark.parametrize("shuffle", [False, True])
def test_shuffle_reorders_the_shards_each_epoch(shuffle):
    loader = distribute(DataLoader(Shards([[n] for n in range(20)], shuffle=shuffle), 3), "train")
    first, second, in_order = ids(one_pass(loader)), ids(one_pass(loader)), list(range(20))
    assert in_order != first != second if shuffle else in_order == first == second
    loader.set_epoch(0)
    assert ids(one_pass(loader)) == first


def test_persistent_workers_give_the_same_epochs():
    def epochs(persistent):
        data = Shards(list(enumerate(UNEVEN)), read_shuffled, shuffle=True)
        loader = distribute(DataLoader(data, 2, num_workers=2, persistent_workers=persistent), "train", seed=1)
        return [one_pass(loader) for _ in range(2)]

    assert epochs(True) == epochs(False)


def test_ranks_without_a_group_take_equal_steps_and_resume():
    makers = [lambda rank=rank: loader_of(rank=rank, world_size=3) for rank in range(3)]
    shares = [one_pass(make()) for make in makers]
    checks.assert_each_once(shares, samples(UNEVEN))
    checks.assert_pads_only_the_last_round(shares)
    steps = iter(loader := makers[0]())
    next(steps), next(steps)
    assert [one_pass(restored(make, saved(loader))) for make in makers] == after(shares, 2)


@on_every_layout
def test_resuming_at_every_step_gives_the_same_bits(world, workers):
    checks.check_resumes(world, lambda: loader_of(workers=workers, batch_size=3), samples(UNEVEN))


@pytest.mark.parametrize(("world", "workers"), [(2, 2), (3, 0)])
def test_resuming_while_one_rank_feeds_the_others(world, workers):
    checks.check_resumes(world, lambda: loader_of([0, 13], workers), samples([0, 13]))


def test_a_state_from_before_the_first_step_resumes():
    state = on_ranks(2, lambda _: saved(loader_of(seed=5)))[0]
    assert train(2, loader_of, state=state)[0] == train(2, lambda: loader_of(seed=5))[0]


def test_evaluation_resumes():
    def main(rank):
        loader = loader_of(mode="validate")
        steps = [(checks.step_of(loader, batch), saved(loader)) for batch in loader]
        return [step for step, _ in steps], steps[1][1]

    shares, states = zip(*on_ranks(2, main))
    rest = on_ranks(2, lambda _: one_pass(restored(lambda: loader_of(mode="validate"), states[0])))
    assert rest == after(shares, 2)


@pytest.mark.parametrize(("world", "workers"), [(1, 2), (2, 0), (3, 2)])
def test_resuming_twice_in_a_row(world, workers):
    checks.check_resumes_twice(world, lambda: loader_of(workers=workers))


@pytest.mark.parametrize("sizes", [[9, 0, 1, 14, 3, 0, 8, 2], [37], [2, 35]], ids=["uneven", "one shard", "two shards"])
@pytest.mark.parametrize(
    "layouts", [[(1, 0), (3, 2), (2, 0)], [(3, 2), (1, 0), (1, 2)], [(2, 2), (2, 0), (3, 0)]], ids=str
)
def test_other_ranks_and_workers_get_each_remaining_sample_once(sizes, layouts):
    checks.check_resumes_on_other_layouts(lambda workers: loader_of(sizes, workers), layouts, samples(sizes))


@pytest.mark.parametrize(("world", "new_world"), [(3, 2), (2, 3), (3, 1)])
def test_other_ranks_resume_from_every_step(world, new_world):
    passes, checkpoints = train(world, loader_of, epochs=2)

    def main(rank):
        loaders = [restored(loader_of, state) for _, step, state in checkpoints if step]
        return [(one_pass(loader), one_pass(loader)) for loader in loaders]

    places = [(epoch, step) for epoch, step, _ in checkpoints if step]
    for (epoch, step), results in zip(places, zip(*on_ranks(new_world, main))):
        rest, following = zip(*results)
        assert rows(rest) == rows(after(passes[epoch], step))
        checks.assert_each_once(rest, ids(after(passes[epoch], step)))
        checks.assert_pads_only_the_last_round(rest)
        checks.assert_each_once(following, samples(UNEVEN))


def test_a_resume_on_other_ranks_itself_resumes_bit_for_bit():
    sizes = [7] * 8
    _, checkpoints = train(3, lambda: loader_of(sizes, 2))
    (rest,), checkpoints = train(2, lambda: loader_of(sizes), state=checkpoints[2].state)
    assert train(2, lambda: loader_of(sizes), state=checkpoints[3].state)[0] == [after(rest, 4)]


@pytest.mark.parametrize(
    ("layout", "new_layout"), [((1, 0), (1, 0)), ((2, 2), (2, 2)), ((3, 0), (3, 0)), ((2, 2), (3, 0))], ids=str
)
def test_only_the_open_shards_are_read_again(layout, new_layout):
    sizes, (world, workers) = [5] * 40, layout
    (shares,), checkpoints = train(world, lambda: loader_of(sizes, workers))
    step = len(shares[0]) * 2 // 3
    take_notes("opened")
    train(new_layout[0], lambda: loader_of(sizes, new_layout[1]), state=checkpoints[step - 1].state)
    opened, begun = take_notes("opened"), {n // 100 for n in ids(before(shares, step))}
    assert len(opened) == len(set(opened))
    assert len(begun.intersection(opened)) <= world * max(workers, 1)


@pytest.mark.parametrize(("world", "workers"), [(1, 0), (2, 2), (3, 0)])
@pytest.mark.parametrize("damage", ["missing", "cut off"])
def test_an_unreadable_shard_is_named_and_the_last_state_resumes(world, workers, damage):
    def write(number):
        pathlib.Path(paths[number]).write_text("".join(f"{4 * number + n}\n" for n in range(4)))

    def read(path):
        try:
            lines = pathlib.Path(path).read_text().splitlines()
        except OSError:
            raise OSError("the disk failed") from None  # does not name the file itself
        return map(json.loads, lines)

    def make():
        return distribute(DataLoader(Shards(paths, read), 2, num_workers=workers), "train")

    def main(rank):
        loader, steps, state = make(), [], None
        try:
            for batch in loader:
                steps.append(checks.step_of(loader, batch))
                state = saved(loader)
        except Exception as error:
            return steps, state, str(error)
        raise AssertionError("no error was raised")

    paths = [f"part-{number}.jsonl" for number in range(24)]
    for number in set(range(24)) - {21}:
        write(number)
    if damage == "cut off":
        pathlib.Path(paths[21]).write_text("84\n85\n[8")
    shares, states, messages = zip(*on_ranks(world, main, timeout=TIMEOUT))
    assert all("part-21.jsonl" in message for message in messages), messages
    write(21)
    (rest,), _ = train(world, make, state=states[0])
    assert sorted(ids([before(shares, len(shares[0])), rest])) == list(range(96))


@pytest.mark.parametrize(("world", "new_world"), [(1, 2), (2, 1)])
def test_the_state_of_100_000_shards_is_small(world, new_world):
    def run(state=None):
        data = Shards(
            [f"corpus/part-{n:06}.txt" for n in range(100_000)], lambda path: [int(path[12:18])], shuffle=True
        )
        loader = distribute(DataLoader(data, 100), "train")
        if state:
            loader.load_state_dict(state)
        return next(saved(loader) for step, _ in enumerate(loader) if step == 10)

    first = on_ranks(world, lambda _: run())[0]
    second = on_ranks(new_world, lambda _: run(first))[0]
    assert len(json.dumps(first)) < 100_000 and len(json.dumps(second)) < 100_000


def test_the_state_is_plain_data():
    def main(rank):
        steps = iter(loader := loader_of(workers=2))
        next(steps), next(steps)
        torch.save(state := loader.state_dict(), file := io.BytesIO())
        assert torch.load(io.BytesIO(file.getvalue()), weights_only=True) == state == json.loads(json.dumps(state))
        copy = saved(loader)
        list(steps)
        assert state == copy, "later steps changed a state that was handed out"

    on_ranks(2, main)


@pytest.mark.parametrize("new_world", [3, 2])
def test_the_state_goes_through_torch_distributed_checkpoint(new_world):
    def save(rank):
        loader, steps = loader_of(), []
        for batch in loader:
            steps.append(checks.step_of(loader, batch))
            if len(steps) == 2:
                dcp.save({"loader": loader}, checkpoint_id="checkpoint")
        return steps

    def load(rank):
        dcp.load({"loader": (loader := loader_of())}, checkpoint_id="checkpoint")
        return one_pass(loader)

    expected, rest = after(on_ranks(3, save), 2), on_ranks(new_world, load)
    checks.assert_each_once(rest, ids(expected))
    assert new_world != 3 or rest == expected


class Recorder(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.steps = torch.nn.Parameter(torch.zeros(())), []

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def training_step(self, batch):
        self.steps.append(step := checks.step_of(self.trainer.train_dataloader, batch))
        return (self.weight - batch[1]).square().mean() * step.weight


def test_the_state_goes_through_a_lightning_checkpoint():
    def fit(world, path=None, **options):
        trainer(world=world, max_epochs=2, **options).fit(model := Recorder(), loader_of(), ckpt_path=path)
        return model.steps

    saving = ModelCheckpoint("saved", "{step}", every_n_train_steps=1, save_top_k=-1)
    shares = on_ranks(2, lambda _: fit(2, callbacks=saving, enable_checkpointing=True))
    assert sorted(ids(shares)) == sorted(samples(UNEVEN) * 2)
    steps = range(1, len(shares[0]), 2)
    resumed = on_ranks(2, lambda _: [fit(2, f"saved/step={step}.ckpt") for step in steps])
    assert resumed == [[share[step:] for step in steps] for share in shares]
    assert sorted(ids(on_ranks(3, lambda _: fit(3, "saved/step=2.ckpt")))) == sorted(ids(after(shares, 2)))


def test_rank_0_may_look_alone():
    def main(rank, look):
        loader = loader_of()
        if look and rank == 0:
            assert len(next(iter(loader))[0])
        dist.barrier()
        return one_pass(loader)

    assert on_ranks(2, lambda rank: main(rank, True), timeout=TIMEOUT) == on_ranks(2, lambda rank: main(rank, False))


def test_a_look_by_all_ranks_changes_nothing():
    def main(rank):
        next(iter(loader := loader_of([9], seed=1)))
        assert one_pass(loader) == one_pass(loader_of([9], seed=1))

    on_ranks(2, main, timeout=TIMEOUT)


@pytest.mark.parametrize("mode", ["train", "validate"])
@pytest.mark.parametrize("difference", ["order", "length"])
def test_a_file_list_that_differs_on_one_rank_is_refused(mode, difference):
    def main(rank):
        paths = [f"{n}.txt" for n in range(12)]
        if rank == 1:
            paths[-2:] = [paths[-1], paths[-2]] if difference == "order" else [paths[-2]]
        return list(distribute(DataLoader(Shards(paths, lambda path: [path] * 3), 2), mode))

    raises_on_all(2, main, timeout=TIMEOUT)


def test_a_state_is_refused_on_other_shards():
    def make(order):
        return distribute(DataLoader(Shards([f"{n}.txt" for n in order], lambda path: [path] * 3), 2), "train")

    steps = iter(loader := make([0, 1, 2, 3, 4]))
    next(steps), next(steps)
    for order in ([0, 1, 2, 3], [0, 1, 2, 4, 3]):
        with pytest.raises(ReloaderError):
            list(restored(lambda order=order: make(order), saved(loader)))


@pytest.mark.parametrize(("world", "workers"), [(1, 0), (2, 2)])
def test_a_resume_is_refused_if_read_shuffles_without_a_seed(world, workers):
    def read(shard):
        return random.SystemRandom().sample(range(100 * shard[0], 100 * shard[0] + shard[1]), shard[1])

    def make():
        return loader_of([30] * 4, workers, read)

    (shares,), checkpoints = train(world, make)
    checks.assert_each_once(shares, samples([30] * 4))
    for result in outcomes(world, lambda _: one_pass(restored(make, checkpoints[5].state)), timeout=TIMEOUT):
        assert isinstance(result, ReloaderError), describe(result)


def test_a_resume_is_refused_if_an_open_shard_has_become_too_short():
    def make(size):
        return distribute(DataLoader(Shards(["a", "b"], lambda _: range(size)), 2), "train")

    _, checkpoints = train(1, lambda: make(10))
    with pytest.raises(ReloaderError):
        list(restored(lambda: make(3), checkpoints[2].state))


class Doubling(DataLoader):
    def __iter__(self):
        return (2 * batch for batch in super().__iter__())


class Pairing(DataLoader):
    def __iter__(self):
        batches = super().__iter__()
        return (torch.cat([batch, *itertools.islice(batches, 1)]) for batch in batches)


@pytest.mark.parametrize(("world", "workers"), [(1, 0), (3, 2)])
def test_a_subclass_changes_each_batch_once_also_a_lent_one(world, workers):
    def make():
        return distribute(Doubling(Shards([range(9), range(9, 11)]), 2, num_workers=workers), "train")

    checks.check_resumes(world, make, range(0, 22, 2), every=2)


def test_a_subclass_that_regroups_batches_is_refused_and_works_as_advised():
    loader = Pairing(Shards([range(4), range(4, 8)]), 2)
    with pytest.raises(ReloaderError, match="presharded=False"):
        list(distribute(loader, "train"))
    shares = on_ranks(2, lambda _: batches(distribute(loader, "train", presharded=False)))
    assert shares == [[[0, 1, 2, 3]], [[4, 5, 6, 7]]]


def test_the_error_for_a_stream_without_presharded_names_shards_first():
    with pytest.raises(ReloaderError) as error:
        list(distribute(DataLoader(Counting(0, 8), 2), "train", rank=0, world_size=2))
    assert 0 <= str(error.value).find("Shards") < str(error.value).find("presharded=")


@pytest.mark.parametrize("batch_size", [None, 1])
def test_read_may_use_one_buffer_for_single_samples(batch_size):
    def read(shard):
        buffer = torch.zeros((), dtype=torch.int64)
        return (buffer.fill_(number) for number in shard)

    assert ids(batches(distribute(DataLoader(Shards([range(20)], read), batch_size), "train"))) == list(range(20))


@pytest.mark.parametrize("broken", [[0], [1], [0, 1]])
def test_an_unreadable_first_shard_raises_in_one_step_on_all_ranks(broken):
    def main(rank):
        steps = 0
        with pytest.raises(ReloaderError, match="Cannot read shard"):
            for _ in distribute(DataLoader(Shards([0, 1], lambda n: [1 // (n not in broken)] * 9), 2), "train"):
                dist.all_reduce(torch.ones(1))
                steps += 1
        dist.barrier()
        return steps

    assert len(set(on_ranks(2, main, timeout=TIMEOUT))) == 1


def test_a_slow_rank_may_borrow_for_a_look_after_the_others_have_gone_on():
    def main(rank):
        loader = loader_of([9], seed=1)
        time.sleep(0.5 * rank)
        next(iter(loader))
        loader.set_epoch(3)
        return one_pass(loader)

    checks.assert_each_once(on_ranks(2, main, timeout=TIMEOUT), samples([9]))


@pytest.mark.parametrize(
    ("source", "words"), [("*.txt", "glob"), (["a.txt"], "how to read"), ([{"id": 1}], "samples, not shards")]
)
def test_what_is_no_list_of_shards_is_named(source, words):
    with pytest.raises(ReloaderError, match=words):
        Shards(source)


@pytest.mark.parametrize("world", [1, 2])
def test_drop_last_drops_each_workers_short_batch(world):
    def main(rank):
        return one_pass(distribute(DataLoader(Shards([range(5), range(5, 8)]), 2, drop_last=True), "train"))

    assert sorted(ids(on_ranks(world, main))) == [list(range(8)), [0, 1, 2, 3, 5, 6]][world - 1]


def test_evaluation_without_a_group_reads_only_its_own_shards_and_needs_its_own_state():
    makers = [lambda rank=rank: loader_of(mode="validate", rank=rank, world_size=2) for rank in range(2)]
    assert sorted(ids([one_pass(make()) for make in makers])) == samples(UNEVEN)
    assert sorted(take_notes("opened")) == list(range(len(UNEVEN)))
    steps = iter(loader := makers[0]())
    next(steps), next(steps)
    state = saved(loader)
    assert batches(restored(makers[0], state)) == batches(steps)
    with pytest.raises(ReloaderError, match="its own state"):
        list(restored(makers[1], state))


def test_a_glob_that_matches_nothing_is_refused():
    with pytest.raises(ReloaderError, match="no shards"):
        Shards([], list)
