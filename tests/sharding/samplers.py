import random

import numpy as np
import torch
from torch.utils.data import Sampler


class Shuffling(Sampler):
    """Draws from all three global generators, lazily."""

    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __iter__(self):
        left = np.random.permutation(torch.randperm(self.size).numpy()).tolist()
        while left:
            yield left.pop(random.randrange(len(left)))


class ByEpoch(Shuffling):
    epoch = None

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(np.random.RandomState(self.epoch).permutation(self.size).tolist())


class Private(Shuffling):
    """Has a generator of its own, which runs on from epoch to epoch."""

    def __init__(self, size, seed=None):
        self.size, self.random = size, random.Random(seed)

    def __iter__(self):
        return iter(self.random.sample(range(self.size), self.size))


class Stateful(Private):
    def state_dict(self):
        return {"random": self.random.getstate()}

    def load_state_dict(self, state):
        self.random.setstate(state["random"])


class Uneven:
    """Batches of 1, 4, 2, 3 and 2 samples, and so on."""

    def __init__(self, sampler):
        self.sampler = sampler

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        order, sizes = list(self.sampler), [1, 4, 2, 3, 2] * len(self.sampler)
        while order:
            size = sizes.pop(0)
            yield order[:size]
            del order[:size]


class Varying:
    """3, 5 and 2 batches in successive epochs."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return [3, 5, 2][self.epoch % 3]

    def __iter__(self):
        return ([2 * n, 2 * n + 1] for n in range(len(self)))
