import io
import itertools
import json
import random

import pytest
import torch
from torch.distributed import checkpoint
from torch.utils.data import DataLoader, DistributedSampler, WeightedRandomSampler

from reloader import ReloaderError, distribute
from tests import zoo
from tests.sharding.samplers import ByEpoch, Private, Shuffling, Stateful, Uneven
from tests.sharding.test_streams import Shuffled
from tests.support import ROOT, Counting, Noisy, batches, flat, import_library, noise, on_ranks, plain, seed_all


def torchdata(**workers):
    return import_library("torchdata.stateful_dataloader").StatefulDataLoader(Noisy(9), 2, True, **workers)


KINDS = {
    "shuffled": lambda **workers: DataLoader(Noisy(9), 2, True, **workers),
    "drop_last": lambda **workers: DataLoader(Noisy(9), 2, True, drop_last=True, **workers),
    "weighted": lambda **workers: DataLoader(Noisy(9), 2, sampler=WeightedRandomSampler(range(9), 7), **workers),
    "custom": lambda **workers: DataLoader(Noisy(9), 2, sampler=Shuffling(9), **workers),
    "own state": lambda **workers: DataLoader(Noisy(9), 2, sampler=Stateful(9), **workers),
    "batch sampler": lambda **workers: DataLoader(Noisy(12), batch_sampler=Uneven(ByEpoch(12)), **workers),
    "unbatched": lambda **workers: DataLoader(Noisy(5), None, True, **workers),
    "endless": lambda **workers: zoo.Endless(Noisy(9), 2, True, **workers),
    "wrapper": lambda **workers: zoo.Prefetcher(DataLoader(Noisy(9), 2, True, **workers)),
    "torchdata": torchdata,
    "stream": lambda **workers: DataLoader(Counting(0, 9, noisy=True), 2, **workers),
}
WORKERS = {"none": {}, "fresh": {"num_workers": 1}, "persistent": {"num_workers": 2, "persistent_workers": True}}


def stored(state):
    """`state`, after a trip through JSON and through a safe `torch.load`."""
    file = io.BytesIO()
    torch.save(json.loads(json.dumps(state)), file)
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=True) == state
    return json.loads(json.dumps(state))


def record(loader, batch):
    return plain(batch), loader.batch_indices, loader.is_padding, loader.loss_weight


def check_resume(make, share=lambda state: state):
    """Stop before, at and after every step of three epochs, and compare all that follows."""
    loader, epochs, stops = make(), [], []
    for epoch in range(3):
        epochs.append([])
        stops.append((epoch, 0, stored(loader.state_dict())))
        for batch in loader:
            epochs[-1].append(record(loader, batch))
            stops.append((epoch, len(epochs[-1]), stored(loader.state_dict())))
    for epoch, done, state in stops:
        noise()
        loader = make()
        loader.load_state_dict(share(state))
        assert loader.state_dict() == share(state)
        expected = [epochs[epoch][done:], *epochs[epoch + 1 : epoch + 2]]
        assert [[record(loader, batch) for batch in loader] for _ in expected] == expected, (epoch, done)


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("kind", KINDS)
def test_resuming_at_every_step_gives_the_same_bits(kind, workers):
    def make():
        loader = KINDS[kind](**WORKERS[workers])
        return distribute(loader, "train", rank=1, world_size=2, seed=random.getrandbits(64), presharded=False)

    check_resume(make)


@pytest.mark.parametrize("kind", ["stream", "indexed", "DistributedSampler", "torchdata's sampler"])
def test_rank_zeros_state_restores_every_rank(kind):
    def main(rank):
        def make():
            if kind == "DistributedSampler":
                return distribute(DataLoader(Noisy(9), 2, sampler=DistributedSampler(range(9))), "train")
            if kind == "torchdata's sampler":
                return distribute(DataLoader(Noisy(9), 2, sampler=module.StatefulDistributedSampler(range(9))), "train")
            data = Counting(0, 3 + 4 * rank, noisy=True) if kind == "stream" else Noisy(3 + 4 * rank)
            return distribute(DataLoader(data, 2, shuffle=kind == "indexed"), "train", presharded=True)

        def of_rank_zero(state):
            torch.distributed.broadcast_object_list(states := [state])
            return states[0]

        check_resume(make, of_rank_zero)

    module = import_library("torchdata.stateful_dataloader.sampler") if "torchdata" in kind else None
    on_ranks(2, main)


def shuffled(size=10, batch=1, workers=0, **options):
    return distribute(DataLoader(Noisy(size), batch, True, num_workers=workers), "train", **options)


def state_after(loader, steps):
    taken = list(itertools.islice(iterator := iter(loader), steps))
    return loader.state_dict(), [batch.tolist() for batch in taken], iterator


def test_saving_again_after_a_restore_with_other_workers_and_another_seed():
    expected, seen, state = batches(shuffled()), [], None
    seed_all(0)
    for workers in (2, 0, 1):
        loader = shuffled(workers=workers)
        if state:
            loader.load_state_dict(state)
        state, taken, _ = state_after(loader, 2)
        seen += taken
        seed_all(workers + 1)
    assert seen == expected[:6]


@pytest.mark.parametrize("case", range(60))
def test_another_world_or_batch_size_gives_each_remaining_sample_once(case):
    pick = random.Random(case)
    sizes = [(4, 3), (3, 3)] if not case else [(pick.randint(1, 4), pick.randint(1, 5)) for _ in range(2)]
    (world, batch), (new_world, new_batch), steps = *sizes, pick.randint(1, 2) if case else 1
    stops = [state_after(shuffled(40, batch, rank=rank, world_size=world), steps) for rank in range(world)]
    seen = [row[0] for _, taken, _ in stops for batch in taken for row in batch]
    for rank in range(new_world):
        loader = shuffled(40, new_batch, rank=rank, world_size=new_world)
        loader.load_state_dict(stops[0][0])
        seen += flat([loader.batch_indices for _ in loader if not loader.is_padding])
    assert sorted(seen) == list(range(40))


def test_resume_loads_no_skipped_sample_but_those_of_the_fingerprint():
    state, skipped, _ = state_after(shuffled(2004, 2), 1000)
    loader = shuffled(2004, 2)
    loader.load_state_dict(state)
    rest = flat([loader.batch_indices for _ in loader])
    assert len(rest) == 4
    assert loader.dataset.reads == [row[0] for row in skipped[0]] + rest


@pytest.mark.parametrize("sampler", [lambda: Private(10, 1), lambda: Stateful(10, 1), lambda: Shuffling(10)])
def test_state_length_and_validation_change_nothing(sampler):
    def run(disturb):
        data = Noisy(10)
        loader, seen = distribute(DataLoader(data, 2, sampler=sampler()), "train", seed=0), []
        for _ in range(3):
            if disturb:
                loader.state_dict(), len(loader), list(distribute(DataLoader(data, 3), "validate"))
            seen += [(batch.tolist(), disturb and loader.state_dict())[0] for batch in loader]
        return seen

    assert run(disturb=True) == run(disturb=False)


def state_after_a_nested_pass(loader):
    """Also gives the outer pass."""
    outer = iter(loader)
    next(outer), next(outer)
    batches(loader)
    next(outer)
    return stored(loader.state_dict()), outer


@pytest.mark.parametrize("kind", ["shuffled", "custom", "batch sampler", "wrapper", "stream"])
def test_the_epoch_of_a_nested_pass_stays_used_up_after_two_resumes(kind):
    def restored(state):
        loader = distribute(KINDS[kind](), "train")
        loader.load_state_dict(state)
        return loader

    loader = distribute(KINDS[kind](), "train")
    state, outer = state_after_a_nested_pass(loader)
    rest, following = batches(outer), batches(loader)
    once = restored(state)
    assert [batches(once), batches(once)] == [rest, following]
    twice = restored(state_after(restored(state), 1)[0])
    assert [batches(twice), batches(twice)] == [rest[1:], following]


class StaysShuffled:
    def __init__(self):
        self.indices = list(range(9))

    def __iter__(self):
        random.shuffle(self.indices)
        return iter(self.indices)


def test_a_sampler_that_remembers_its_passes_resumes_twice_after_a_nested_pass():
    original, once, twice = [distribute(DataLoader(range(9), 2, sampler=StaysShuffled()), "train") for _ in range(3)]
    state, outer = state_after_a_nested_pass(original)
    once.load_state_dict(state)
    assert batches(once) == batches(outer)
    twice.load_state_dict(once.state_dict())
    assert batches(twice) == batches(once)


def test_a_state_of_format_4_resumes():
    fixture = json.loads((ROOT / "tests/fixtures/loader-v4.json").read_text())["shuffled"]
    assert fixture["state"]["version"] == 4
    loader = distribute(KINDS["shuffled"](), "train")
    loader.load_state_dict(fixture["state"])
    assert [batches(loader), batches(loader)] == fixture["next two passes"]


def test_cycle_follows_a_state_loaded_while_it_runs():
    loader = shuffled(4)
    cycle = loader.cycle()
    taken = [(next(cycle).tolist(), loader.state_dict()) for _ in range(12)]
    for step in range(6):
        loader.load_state_dict(taken[step][1])
        assert [next(cycle).tolist() for _ in range(6)] == [batch for batch, _ in taken[step + 1 : step + 7]]
    state, _, iterator = state_after(loader, 2)
    loader.load_state_dict(state)
    with pytest.raises(ReloaderError, match="new pass"):
        next(iterator)


class Unrepeatable(Shuffling):
    def __iter__(self):
        return iter(random.SystemRandom().sample(range(self.size), self.size))


@pytest.mark.parametrize(
    ("make", "steps"),
    [
        (lambda: DataLoader(range(12), sampler=Unrepeatable(12)), 3),
        (lambda: DataLoader(Shuffled(generator=random.Random()), 6), 1),
    ],
)
def test_an_order_that_cannot_be_drawn_again_is_refused(make, steps):
    loader, restored = distribute(make(), "train"), distribute(make(), "train")
    list(loader), list(loader)
    restored.load_state_dict(state_after(loader, steps)[0])
    with pytest.raises(ReloaderError, match="another order"):
        list(restored)


def test_state_of_another_loader_or_format_is_refused():
    state = state_after(shuffled(), 2)[0]
    stream = state_after(distribute(DataLoader(Counting(0, 9), 2), "train", presharded=True), 2)[0]
    for loader, bad, words in [
        (shuffled(11), state, "length=10"),
        (shuffled(), {**state, "version": 6}, "Upgrade"),
        (shuffled(), {**state, "position": -1}, "damaged"),
        (shuffled(), {"epoch": 1}, "not a DistributedLoader's state"),
        (shuffled(), stream, "unit='stream'"),
        (distribute(DataLoader(Counting(0, 9), 3), "train", presharded=True), stream, "batch_size=2"),
        (distribute(DataLoader(Counting(0, 9), 2), "test", presharded=True, rank=0, world_size=2), stream, "1 ranks"),
    ]:
        with pytest.raises(ReloaderError, match=words):
            loader.load_state_dict(bad)
            list(loader)


@pytest.mark.parametrize("version", [1, 2, 3, 5])
@pytest.mark.parametrize("kind", ["shuffled", "weighted", "custom", "own state", "batch sampler", "stream"])
def test_states_of_every_format_resume(kind, version):
    fixture = json.loads((ROOT / f"tests/fixtures/loader-v{version}.json").read_text())[kind]
    assert fixture["state"]["version"] == version
    loader = distribute(KINDS[kind](), "train")
    loader.load_state_dict(fixture["state"])
    assert [batches(loader), batches(loader)] == fixture["next two passes"]


class Shifted(Noisy):
    def __getitem__(self, index):
        return super().__getitem__(index + 1)


@pytest.mark.parametrize("version", [2, 3, 4, 5])
def test_state_of_every_format_with_a_fingerprint_raises_on_different_data(version):
    state = json.loads((ROOT / f"tests/fixtures/loader-v{version}.json").read_text())["shuffled"]["state"]
    loader = distribute(DataLoader(Shifted(9), 2, True), "train")
    loader.load_state_dict(state)
    with pytest.raises(ReloaderError, match="saved on other data"):
        list(loader)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("kind", ["shuffled", "weighted", "custom", "own state", "batch sampler", "stream"])
def test_a_state_passes_through_a_distributed_checkpoint(kind):
    loader = distribute(KINDS[kind](), "train")
    batches(loader)
    running = iter(loader)
    next(running)
    next(running)
    checkpoint.save({"loader": loader}, checkpoint_id="saved")
    rest = batches(running)
    resumed = distribute(KINDS[kind](), "train")
    checkpoint.load({"loader": resumed}, checkpoint_id="saved")
    assert batches(resumed) == rest


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("kind", ["shuffled", "weighted", "custom", "own state", "batch sampler", "stream"])
def test_a_distributed_checkpoint_of_format_1_resumes(kind):
    fixture = json.loads((ROOT / "tests/fixtures/loader-v1.json").read_text())[kind]
    checkpoint.save({"loader": fixture["state"]}, checkpoint_id="saved")
    checkpoint.load({"loader": (loader := distribute(KINDS[kind](), "train"))}, checkpoint_id="saved")
    assert [batches(loader), batches(loader)] == fixture["next two passes"]
