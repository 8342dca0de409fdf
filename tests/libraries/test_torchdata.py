"""torchdata's `StatefulDataLoader` over streams. Its `state_dict` starts workers, and it keeps their iterator."""

import datasets
import pytest
from torchdata.stateful_dataloader import StatefulDataLoader

from reloader import distribute
from tests import stream_checks as checks
from tests.support import Counting, batches, flat

SIZE = 24


@pytest.mark.parametrize(("persistent", "world_size"), [(True, 1), (True, 2), (False, 1)])
def test_hugging_face_stream_gives_each_sample_once_and_resumes(persistent, world_size):
    def make_loader():
        stream = datasets.Dataset.from_dict({"id": range(SIZE)}).to_iterable_dataset(num_shards=4)
        source = StatefulDataLoader(stream.shuffle(0, buffer_size=4), 3, num_workers=2, persistent_workers=persistent)
        return distribute(source, "train", presharded=False)

    first, second, _ = checks.check_resumes(world_size, make_loader, range(SIZE), every=5)
    assert checks.ids(first) != checks.ids(second)


@pytest.mark.parametrize("persistent", [False, True])
def test_long_stream_resumes_late_in_its_epoch(persistent):
    def make_loader():
        stream = datasets.Dataset.from_dict({"id": range(240)}).to_iterable_dataset(num_shards=4)
        return distribute(StatefulDataLoader(stream, 2, num_workers=2, persistent_workers=persistent), "train")

    checks.check_resumes(1, make_loader, range(240), every=100)


def note_worker_start(worker_id):
    checks.note("worker", worker_id)


@pytest.mark.parametrize("persistent", [False, True])
def test_epoch_starts_each_worker_once(persistent):
    options = {"num_workers": 2, "persistent_workers": persistent, "worker_init_fn": note_worker_start}
    loader = distribute(StatefulDataLoader(Counting(0, SIZE), 3, **options), "train")
    assert sorted(flat(batches(loader))) == list(range(SIZE))
    assert sorted(checks.take_notes("worker")) == [0, 1]
