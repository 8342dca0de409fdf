"""litdata's loader splits by rank, counts its own epochs, and has a state of its own."""

import pytest

from reloader import distribute
from tests import stream_checks as checks
from tests.stream_checks import after, ids, note, on_every_layout, take_notes, train
from tests.support import batches, import_library, on_ranks

litdata = import_library("litdata")


def write(size, chunk_size):
    cache = litdata.streaming.Cache("data", chunk_size=chunk_size)
    for n in range(size):
        cache[n] = n
    cache.done()
    cache.merge()


class Counted(litdata.StreamingDataset):
    def __getitem__(self, index):
        note("read", sample := super().__getitem__(index))
        return sample


def plain_loader(workers, batch_size=3):
    data = Counted("data", shuffle=True, drop_last=False)
    return litdata.StreamingDataLoader(data, batch_size=batch_size, num_workers=workers)


def training(workers, batch_size=3):
    return distribute(plain_loader(workers, batch_size), "train", presharded=True)


@on_every_layout
def test_epochs_are_the_plain_loaders_and_resume(world, workers):
    def plain_epochs(rank):
        loader = plain_loader(workers)
        return [batches(loader) for _ in range(3)]

    write(25, chunk_size=4)
    expected = [list(shares) for shares in zip(*on_ranks(world, plain_epochs))]
    assert expected[0] != expected[1] != expected[2]
    # litdata runs a full garbage collection whenever it starts workers, which is slow in this large process.
    passes = checks.check_resumes(world, lambda: training(workers), range(25), every=3 if workers else 1)
    assert [[[step.batch for step in share if not step.padding] for share in shares] for shares in passes] == expected


@pytest.mark.parametrize(("world", "workers"), [(1, 0), (2, 2), (3, 0)])
@pytest.mark.parametrize(("first", "second"), [(1, 2), (41, 35)])
def test_resuming_twice_in_a_row(world, workers, first, second):
    write(200 * world, chunk_size=16)
    checks.check_resumes_twice(world, lambda: training(workers, 2), first, second)


@pytest.mark.parametrize(("world", "workers"), [(1, 0), (1, 2), (2, 0), (2, 2)])
def test_a_late_resume_reads_at_most_100_batches_a_rank_again(world, workers):
    write(600 * world, chunk_size=50)
    passes, checkpoints = train(world, lambda: training(workers, 2), epochs=3)
    for epoch in range(2):
        state = next(point.state for point in checkpoints if point[:2] == (epoch, 270))
        take_notes("read")
        assert train(world, lambda: training(workers, 2), state=state)[0] == [after(passes[epoch], 270)]
        assert len(take_notes("read")) <= len(ids(after(passes[epoch], 270))) + 100 * 2 * world
        assert train(world, lambda: training(workers, 2), epochs=2, state=state)[0][1] == passes[epoch + 1]
