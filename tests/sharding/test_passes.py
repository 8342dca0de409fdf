"""Passes that are zipped, interrupted by an error, or restored to a position that they do not have."""

import pytest
from torch.utils.data import DataLoader, default_collate

from reloader import ReloaderError, distribute
from tests.libraries import checks
from tests.sharding.samplers import ByEpoch
from tests.support import Counting

N = 14


def shuffled(**options):
    return distribute(DataLoader(range(N), batch_size=3, shuffle=True), "train", seed=1, **options)


def custom_sampler():
    return distribute(DataLoader(range(N), batch_size=3, sampler=ByEpoch(N)), "train", seed=1)


def stream():
    return distribute(DataLoader(Counting(0, N), batch_size=3), "train", seed=1)


def padded_share():
    return distribute(DataLoader(range(7), batch_size=1, shuffle=True), "train", seed=1, rank=1, world_size=2)


every_loader = pytest.mark.parametrize("make", [shuffled, custom_sampler, stream, padded_share])


def restored_from(loader, make):
    restored = make()
    restored.load_state_dict(checks.saved(loader))
    return restored


@every_loader
@pytest.mark.parametrize("count", [2, 3])
def test_after_zipping_loaders_of_equal_length_a_checkpoint_gives_a_whole_epoch(make, count):
    loaders = [make() for _ in range(count)]
    steps = len(list(zip(*loaders)))
    restored = [restored_from(loader, make) for loader in loaders]
    next_epoch = checks.read(zip(*restored))
    assert len(next_epoch) == steps
    assert next_epoch == checks.read(zip(*loaders))


class Unreadable:
    def __init__(self, bad):
        self.bad = bad

    def __len__(self):
        return N

    def __getitem__(self, index):
        if index in self.bad:
            raise OSError(f"sample {index} is unreadable")
        return index


def collate_all_but_four(samples):
    if 4 in samples:
        raise OSError("sample 4 is unreadable")
    return default_collate(samples)


def read_despite_errors(loader):
    batches = iter(loader)
    seen = []
    for _ in range(2 * N):
        try:
            seen.append(next(batches).tolist())
        except OSError:
            seen.append("error")
        except StopIteration:
            break
    return seen


FAILING = {
    "in the middle": lambda: DataLoader(Unreadable({4}), batch_size=2),
    "first batch": lambda: DataLoader(Unreadable({0}), batch_size=2),
    "last batch": lambda: DataLoader(Unreadable({N - 1}), batch_size=2),
    "twice running": lambda: DataLoader(Unreadable({4, 6}), batch_size=2),
    "custom sampler": lambda: DataLoader(Unreadable({4}), batch_size=2, sampler=list(range(N))[::-1]),
    "in collate_fn": lambda: DataLoader(range(N), batch_size=2, collate_fn=collate_all_but_four),
    "in a worker": lambda: DataLoader(Unreadable({4}), batch_size=2, num_workers=1),
    "never": lambda: DataLoader(Unreadable(set()), batch_size=2),
}


@pytest.mark.parametrize("make", FAILING.values(), ids=FAILING)
def test_a_pass_goes_on_after_an_error_as_in_torch(make):
    loader = distribute(make(), "train")
    for _ in range(2):
        assert read_despite_errors(loader) == read_despite_errors(make())


def test_after_an_error_the_facts_and_the_state_describe_the_next_batch():
    def make():
        return distribute(DataLoader(Unreadable({4}), batch_size=2), "train")

    loader = make()
    batches = iter(loader)
    next(batches)
    next(batches)
    with pytest.raises(OSError, match="unreadable"):
        next(batches)
    assert next(batches).tolist() == list(loader.batch_indices) == [6, 7]
    assert checks.read(restored_from(loader, make)) == [[8, 9], [10, 11], [12, 13]]


def after_two_batches(loader):
    batches = iter(loader)
    next(batches)
    next(batches)
    return batches


@every_loader
@pytest.mark.parametrize("position", [10**9, N + 1, -1])
def test_a_position_outside_the_epoch_is_refused(make, position):
    loader = make()
    batches = after_two_batches(loader)
    state = checks.saved(loader) | {"position": position}
    assert list(batches)

    restored = make()
    with pytest.raises(ReloaderError):
        restored.load_state_dict(state)
        list(restored)
