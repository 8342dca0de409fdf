"""The checks load samples of their own, which must not confuse a dataset that keeps notes on a file or a buffer."""

import io
import itertools
import random

import numpy as np
import pytest
from torch.utils.data import DataLoader

from reloader import distribute, predict
from tests.ranks.harness import TIMEOUT
from tests.support import flat, on_ranks

N = 64
CHUNK = 16


class Chunked:
    chunk = None

    def __len__(self):
        return N

    def __getitem__(self, index):
        if self.chunk != index // CHUNK:
            self.chunk = index // CHUNK
            self.open(range(self.chunk * CHUNK, (self.chunk + 1) * CHUNK))
        return self.read(index % CHUNK)


class ReusesABuffer(Chunked):
    def __init__(self):
        self.buffer = np.zeros((CHUNK, 128), int)

    def open(self, values):
        self.buffer[:, 0] = values

    def read(self, row):
        return int(self.buffer[row, 0])


class KeepsOneFileOpen(Chunked):
    """It seeks only when it must, as a video reader does."""

    def __init__(self):
        self.file = io.BytesIO()

    def open(self, values):
        self.file.close()
        self.file = io.BytesIO(bytes(values))
        self.next = 0

    def read(self, row):
        if row != self.next:
            self.file.seek(row)
        self.next = row + 1
        return self.file.read(1)[0]


class CountsItsReads(ReusesABuffer):
    def __init__(self):
        super().__init__()
        self.reads = itertools.count()

    def read(self, row):
        next(self.reads)
        return super().read(row)


class ReadsEachSample:
    """As a sampler does that packs by length."""

    def __init__(self, dataset, seed):
        self.dataset = dataset
        self.order = random.Random(seed).sample(range(N), N)

    def __iter__(self):
        return (self.dataset[index] for index in self.order)


every_kind = pytest.mark.parametrize("kind", [ReusesABuffer, KeepsOneFileOpen, CountsItsReads])


@every_kind
def test_a_state_and_a_resume_leave_the_samples_right(kind):
    loader, restored = (distribute(DataLoader(kind(), 4), "train") for _ in range(2))
    seen, states = zip(*[(batch.tolist(), loader.state_dict()) for batch in loader])
    assert flat(list(seen)) == list(range(N))
    restored.load_state_dict(states[12])
    assert flat([batch.tolist() for batch in restored]) == list(range(52, N))


@every_kind
def test_comparing_the_ranks_leaves_the_samples_right(kind):
    def main(rank):
        return flat([batch.tolist() for batch in distribute(DataLoader(kind(), 2), "train")])

    assert sorted(flat(on_ranks(2, main, timeout=TIMEOUT))) == list(range(N))


@every_kind
@pytest.mark.parametrize("seed", range(5))
def test_drawing_ahead_leaves_the_samples_right(kind, seed):
    dataset = kind()
    loader = DataLoader(dataset, 4, sampler=ReadsEachSample(dataset, seed))
    assert predict(lambda batch: batch, loader, out="rows").outputs.tolist() == list(range(N))
