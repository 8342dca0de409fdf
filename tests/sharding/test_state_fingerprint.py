"""A state records samples of its epoch's first batch. A resume raises on different data, and on nothing else."""

import itertools
import json
import multiprocessing
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset, TensorDataset, get_worker_info

from reloader import ReloaderError, distribute
from tests.support import Noisy, flat

SIZE = 64


class Images:
    """Each sample is only an augmented image, so no label shows which one it is."""

    side = 4

    def __init__(self, first_id=0):
        self.first_id = first_id

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return self.augment(torch.full((self.side, self.side), float(self.first_id + index)), index)

    def augment(self, image, index):
        return image + torch.rand(image.shape) + np.random.rand() + random.random()


class LargeImages(Images):
    side = 300


class PadsInGetitems(Images):
    def __getitems__(self, indices):
        return [torch.full((max(indices),), self.first_id + index) for index in indices]


class DrawsAtFirstLoad(Images):
    is_initialized = False

    def augment(self, image, index):
        if not self.is_initialized:
            self.is_initialized = True
            torch.rand(())
        return super().augment(image, index)


class OwnRng(Images):
    def __init__(self):
        super().__init__()
        self.rng = np.random.default_rng(0)

    def augment(self, image, index):
        return image + self.rng.random()


class SeededByWorker(Images):
    def augment(self, image, index):
        worker = get_worker_info()
        return image + random.Random(index + (worker.seed if worker else 0)).random()


def make_loader(dataset, worker_count=0, batch_size=8, **options):
    source = DataLoader(dataset, batch_size, shuffle=True, num_workers=worker_count, collate_fn=list)
    return distribute(source, "train", **options)


def save_after(step_count, loader):
    """Return the state after `step_count` batches, and the indices in those."""
    indices = [loader.batch_indices for _ in itertools.islice(loader, step_count)]
    return json.loads(json.dumps(loader.state_dict())), flat(indices)


def resume(loader, state):
    loader.load_state_dict(state)
    return flat([loader.batch_indices for _ in loader])


DATASETS = {
    "augmented": Images,
    "large": LargeImages,
    "__getitems__": PadsInGetitems,
    "subset": lambda first_id: Subset(Images(first_id), range(SIZE)),
    "tensors": lambda first_id: TensorDataset(first_id + torch.arange(SIZE)),
}


@pytest.mark.parametrize(("saving_workers", "resuming_workers"), [(0, 0), (0, 2), (2, 0)])
@pytest.mark.parametrize("name", DATASETS)
def test_resume_accepts_equal_data_and_raises_on_different_data(name, saving_workers, resuming_workers):
    state, delivered = save_after(3, make_loader(DATASETS[name](0), saving_workers))
    remaining = resume(make_loader(DATASETS[name](0), resuming_workers, batch_size=5), state)
    assert sorted(delivered + remaining) == list(range(SIZE))
    with pytest.raises(ReloaderError, match="saved on other data"):
        resume(make_loader(DATASETS[name](1), resuming_workers), state)


@pytest.mark.parametrize("batch_size", [None, 1, 8])
def test_resume_raises_on_different_tensors(batch_size):
    def make_tensor_loader(first_id):
        return distribute(DataLoader(TensorDataset(first_id + torch.arange(SIZE)), batch_size), "train")

    state, delivered = save_after(3, make_tensor_loader(0))
    assert delivered + resume(make_tensor_loader(0), state) == list(range(SIZE))
    with pytest.raises(ReloaderError, match="saved on other data"):
        resume(make_tensor_loader(1), state)


@pytest.mark.parametrize("worker_count", [0, 1])
@pytest.mark.parametrize("epoch_count", [0, 1])
@pytest.mark.parametrize("dataset_class", [DrawsAtFirstLoad, OwnRng, SeededByWorker])
def test_resume_accepts_augmentation_that_a_reload_cannot_repeat(dataset_class, epoch_count, worker_count):
    loader = make_loader(dataset_class(), worker_count)
    for _ in range(epoch_count):
        list(loader)
    state, delivered = save_after(3, loader)
    assert sorted(delivered + resume(make_loader(dataset_class(), worker_count), state)) == list(range(SIZE))


class CachedImages(Images):
    def __init__(self):
        super().__init__()
        self.cache = {}

    def __getitem__(self, index):
        return self.cache.setdefault(index, index) + self.first_id


class SharedOffset(Images):
    def __init__(self):
        self.offset = multiprocessing.Value("i", 0)

    def __getitem__(self, index):
        return index + self.offset.value


class PseudoLabeled(Images):
    def __init__(self):
        super().__init__()
        self.labels = np.zeros(SIZE)

    def __getitem__(self, index):
        return super().__getitem__(index), self.labels[index]


def relabel(dataset, indices):
    later_indices = [index for index in indices if index >= 8]  # as in a large dataset, whose first rows stay the same
    dataset.labels[later_indices] = later_indices


CHANGES = {
    "attribute": (Images, lambda dataset, _: setattr(dataset, "side", 6)),
    "attribute beside a cache": (CachedImages, lambda dataset, _: setattr(dataset, "first_id", 100)),
    "shared value": (SharedOffset, lambda dataset, _: setattr(dataset.offset, "value", 100)),
    "pseudo-labels": (PseudoLabeled, relabel),
}


@pytest.mark.parametrize("change", CHANGES)
def test_resume_accepts_a_dataset_that_the_user_changed_in_mid_epoch(change):
    dataset_class, change_dataset = CHANGES[change]
    loader = make_loader(dataset := dataset_class())
    iterator = iter(loader)
    next(iterator)
    loader.state_dict()
    change_dataset(dataset, loader.batch_indices)
    next(iterator)
    assert len(resume(make_loader(dataset), loader.state_dict())) == SIZE - 16


class LabeledImages(Images):
    def __getitem__(self, index):
        return super().__getitem__(index), index % 10, torch.ones(100)


def test_resume_raises_on_different_images_with_equal_labels_and_masks():
    state, _ = save_after(3, make_loader(LabeledImages(0)))
    with pytest.raises(ReloaderError, match="saved on other data"):
        resume(make_loader(LabeledImages(1)), state)


class AugmentsItsFirstLoad(Images):
    def __init__(self, is_augmenting):
        super().__init__()
        self.pending = {"is_augmenting": is_augmenting}

    def augment(self, image, index):
        return image + 0.5 * self.pending.pop("is_augmenting", False)


def test_resume_accepts_one_sample_that_met_a_rare_augmentation():
    state, _ = save_after(3, make_loader(AugmentsItsFirstLoad(True), batch_size=1))
    assert len(resume(make_loader(AugmentsItsFirstLoad(False), batch_size=1), state)) == SIZE - 3


def test_state_dict_loads_no_sample():
    dataset = Noisy(SIZE)
    loader = make_loader(dataset)
    indices = [(loader.batch_indices, loader.state_dict())[0] for _ in loader]
    assert dataset.reads == flat(indices)
