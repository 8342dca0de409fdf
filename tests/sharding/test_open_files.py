"""The checks of the data start no worker, and disturb no dataset that reads from a file which it keeps open."""

import concurrent.futures
import contextlib
import itertools
import os
import pathlib
import queue
import threading
import time

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, get_worker_info

from reloader import ReloaderError, distribute, predict
from tests import zoo
from tests.ranks.harness import TIMEOUT, refusals
from tests.stream_checks import note, take_notes
from tests.support import batches, flat, import_library, on_ranks

pytestmark = pytest.mark.fork_workers

RECORD_COUNT = 96
RECORD_BYTES = 4096


@pytest.fixture(autouse=True)
def write_records():
    records = np.repeat(np.arange(2 * RECORD_COUNT, dtype=np.uint8), RECORD_BYTES)
    pathlib.Path("records.bin").write_bytes(records.tobytes())


class SeekingDataset:
    """Seeks, then reads. The pause between the two lets any concurrent reader move the offset."""

    def __init__(self):
        self.file = open("records.bin", "rb", buffering=0)  # noqa: SIM115

    def __len__(self):
        return RECORD_COUNT

    def __getitem__(self, index):
        self.file.seek(index * RECORD_BYTES)
        time.sleep(0.002)
        return self.file.read(RECORD_BYTES)[0]


class CursorDataset:
    """Holds only integers, and seeks only if it is not at the record already."""

    def __init__(self):
        self.descriptor = os.open("records.bin", os.O_RDONLY)
        self.next_index = 0

    def __len__(self):
        return RECORD_COUNT

    def __getitem__(self, index):
        if index != self.next_index:
            os.lseek(self.descriptor, index * RECORD_BYTES, os.SEEK_SET)
        self.next_index = index + 1
        return os.read(self.descriptor, RECORD_BYTES)[0]


class SequentialFileDataset(SeekingDataset):
    """Ignores the index, and returns the next record."""

    def __init__(self, first_record=0):
        self.file = open("records.bin", "rb")  # noqa: SIM115
        self.file.seek(first_record * RECORD_BYTES)

    def __getitem__(self, index):
        return self.file.read(RECORD_BYTES)[0]


class SequentialDescriptorDataset(CursorDataset):
    def __init__(self, first_record=0):
        super().__init__()
        os.lseek(self.descriptor, first_record * RECORD_BYTES, os.SEEK_SET)

    def __getitem__(self, index):
        return os.read(self.descriptor, RECORD_BYTES)[0]


class SequentialCounterDataset:
    def __init__(self, first_record=0):
        self.position = first_record

    def __len__(self):
        return RECORD_COUNT

    def __getitem__(self, index):
        self.position += 1
        return self.position - 1


class ForwardOnlyDataset:
    """Opens its file at the first load and decodes forward to the index, as a video reader does."""

    def __init__(self, first_record=0):
        self.first_record = first_record
        self.file = None
        self.index = -1

    def __len__(self):
        return RECORD_COUNT

    def __getitem__(self, index):
        if self.file is None:
            self.file = open("records.bin", "rb")  # noqa: SIM115
            self.file.seek(self.first_record * RECORD_BYTES)
        while self.index < index:
            self.record = self.file.read(RECORD_BYTES)[0]
            self.index += 1
        return self.record


class LazySequentialDataset(ForwardOnlyDataset):
    def __getitem__(self, index):
        return super().__getitem__(self.index + 1)


class ExecutorLoader(DataLoader):
    """Takes its keys in the caller's thread, and loads them in another."""

    def __iter__(self):
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            yield from pool.map(lambda key: self.collate_fn([self.dataset[index] for index in key]), self.batch_sampler)


class NestedLoader(DataLoader):
    def __iter__(self):
        yield from DataLoader(self.dataset, batch_sampler=list(self.batch_sampler), num_workers=1, prefetch_factor=8)


class ThreadedLoader(DataLoader):
    """Loads in a background thread, as far ahead as it can."""

    def __iter__(self):
        loaded = queue.SimpleQueue()

        def load():
            try:
                for batch in iterator:
                    loaded.put([batch])
            finally:
                loaded.put([])

        iterator = super().__iter__()
        threading.Thread(target=load, daemon=True).start()
        while item := loaded.get():
            yield item[0]


def make_stateful_loader(*args, **options):
    return import_library("torchdata.stateful_dataloader").StatefulDataLoader(*args, **options)


LOADERS = {
    "no worker": lambda data, **options: DataLoader(data, 8, **options),
    "worker": lambda data, **options: DataLoader(data, 8, num_workers=1, prefetch_factor=8, **options),
    "persistent worker": lambda data, **options: DataLoader(data, 8, num_workers=1, persistent_workers=True, **options),
    "wrapper": lambda data, **options: zoo.Prefetcher(DataLoader(data, 8, num_workers=1, **options)),
    "thread": lambda data, **options: ThreadedLoader(data, 8, **options),
    "torchdata": lambda data, **options: make_stateful_loader(data, 8, num_workers=1, **options),
}
for_each_loader = pytest.mark.parametrize("loader_name", LOADERS)
for_each_random_access_dataset = pytest.mark.parametrize("dataset_class", [SeekingDataset, CursorDataset])
SEQUENTIAL_DATASETS = [
    SequentialFileDataset,
    SequentialDescriptorDataset,
    SequentialCounterDataset,
    LazySequentialDataset,
]


@for_each_loader
@for_each_random_access_dataset
def test_predictions_are_right_on_two_ranks(dataset_class, loader_name):
    def main(rank):
        return predict(lambda batch: batch, LOADERS[loader_name](dataset_class())).outputs.tolist()

    assert on_ranks(2, main, timeout=TIMEOUT) == [list(range(RECORD_COUNT))] * 2


@pytest.mark.parametrize("loader_class", [ExecutorLoader, NestedLoader])
def test_predictions_are_right_if_the_loader_has_its_own_reader(loader_class):
    def main(rank):
        return predict(lambda batch: batch, loader_class(SeekingDataset(), 8)).outputs.tolist()

    assert on_ranks(2, main, timeout=TIMEOUT) == [list(range(RECORD_COUNT))] * 2


@pytest.mark.parametrize("loader_name", ["no worker", "worker", "wrapper", "torchdata"])
def test_predictions_of_a_forward_only_reader_are_right_on_two_ranks(loader_name):
    def main(rank):
        return predict(lambda batch: batch, LOADERS[loader_name](ForwardOnlyDataset())).outputs.tolist()

    assert on_ranks(2, main, timeout=TIMEOUT) == [list(range(RECORD_COUNT))] * 2


class ShiftedSeekingDataset(SeekingDataset):
    def __init__(self, first_record):
        super().__init__()
        self.first_record = first_record

    def __getitem__(self, index):
        return super().__getitem__(self.first_record + index)


@pytest.mark.parametrize("loader_name", ["no worker", "worker"])
def test_ranks_that_read_different_records_in_order_raise(loader_name):
    def main(rank):
        predict(lambda batch: batch, LOADERS[loader_name](ShiftedSeekingDataset(rank)))

    assert all("An index means different samples" in message for message in refusals(2, main))


def test_ranks_with_different_data_raise_if_the_loader_indexes_it_itself():
    def main(rank):
        predict(lambda batch: batch, zoo.ByHand(range(RECORD_COUNT)[:: 1 - 2 * rank], 8))

    assert all("An index means different samples" in message for message in refusals(2, main))


class SlowDataset:
    def __len__(self):
        return 32

    def __getitem__(self, index):
        time.sleep(0.3)
        return index


def test_check_that_waits_behind_prefetched_batches_does_not_time_out():
    def main(rank):
        loader = DataLoader(SlowDataset(), 1, sampler=range(14), num_workers=1, prefetch_factor=6, timeout=2)
        return batches(distribute(loader, "train"))

    assert sorted(flat(on_ranks(2, main, timeout=TIMEOUT))) == list(range(14))


@for_each_loader
@for_each_random_access_dataset
def test_saving_and_resuming_on_two_ranks_give_the_right_records(dataset_class, loader_name):
    def main(rank):
        def make_loader():
            return distribute(LOADERS[loader_name](dataset_class(), shuffle=True), "train")

        loader = make_loader()
        steps = [(batch.tolist(), loader.batch_indices, loader.state_dict()) for batch in loader]
        assert all(records == indices for records, indices, _ in steps)
        resumed = make_loader()
        resumed.load_state_dict(steps[1][2])
        assert batches(resumed) == [records for records, _, _ in steps[2:]]

    on_ranks(2, main, timeout=TIMEOUT)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("loader_name", ["no worker", "worker", "wrapper", "torchdata"])
@pytest.mark.parametrize("dataset_class", SEQUENTIAL_DATASETS)
def test_state_dict_skips_no_record_of_a_sequential_reader(dataset_class, loader_name, shuffle):
    loader = distribute(LOADERS[loader_name](dataset_class(), shuffle=shuffle), "train")
    records = [(batch.tolist(), loader.state_dict())[0] for batch in loader]
    assert flat(records) == list(range(RECORD_COUNT))


@pytest.mark.parametrize("loader_name", ["no worker", "worker"])
@pytest.mark.parametrize(
    ("dataset_class", "shuffle"), [*((each, False) for each in SEQUENTIAL_DATASETS), (LazySequentialDataset, True)]
)
def test_presharded_ranks_skip_no_record_of_a_sequential_reader(dataset_class, shuffle, loader_name):
    def main(rank):
        source = LOADERS[loader_name](dataset_class(rank * RECORD_COUNT), shuffle=shuffle)
        loader = distribute(source, "train", presharded=True)
        return [(batch.tolist(), loader.state_dict())[0] for batch in loader]

    assert flat(on_ranks(2, main, timeout=TIMEOUT)) == list(range(2 * RECORD_COUNT))


@pytest.mark.parametrize("loader_name", ["no worker", "worker"])
@pytest.mark.parametrize("dataset_class", [SequentialFileDataset, SequentialCounterDataset, LazySequentialDataset])
def test_resume_skips_no_record_of_a_sequential_reader_that_the_user_has_positioned(dataset_class, loader_name):
    loader = distribute(LOADERS[loader_name](dataset_class()), "train")
    next(iterator := iter(loader))
    next(iterator)
    resumed = distribute(LOADERS[loader_name](dataset_class(first_record=16)), "train")
    resumed.load_state_dict(loader.state_dict())
    assert flat(batches(resumed)) == list(range(16, RECORD_COUNT))


class NoisySeekingDataset(SeekingDataset):
    def __getitem__(self, index):
        note("process", os.getpid())
        return torch.tensor([super().__getitem__(index), np.random.default_rng().random()])


def test_resumed_prediction_reloads_augmented_samples_in_its_worker():
    def interrupt_at_record_40(batch):
        if batch[0, 0] == 40:
            raise KeyboardInterrupt
        return batch

    with pytest.raises(KeyboardInterrupt):
        predict(interrupt_at_record_40, LOADERS["worker"](NoisySeekingDataset()), out="rows")
    result = predict(lambda batch: batch, LOADERS["worker"](NoisySeekingDataset()), out="rows", resume=True)
    assert result.outputs[:, 0].tolist() == list(range(RECORD_COUNT))
    assert os.getpid() not in take_notes("process")


def note_worker_start(worker_id):
    note("worker", worker_id)


@pytest.mark.parametrize("presharded", [False, True])
def test_checks_start_no_worker(presharded):
    def main(rank):
        def make_loader():
            data = range(rank * presharded, RECORD_COUNT + rank * presharded)
            source = DataLoader(data, 8, shuffle=True, num_workers=2, worker_init_fn=note_worker_start)
            return distribute(source, "train", presharded=presharded)

        loader = make_loader()
        states = [loader.state_dict() for _ in loader]
        resumed = make_loader()
        resumed.load_state_dict(states[1])
        list(resumed)

    on_ranks(2, main, timeout=TIMEOUT)
    assert sorted(take_notes("worker")) == [0] * 4 + [1] * 4  # 2 ranks, 2 epochs


@for_each_loader
@pytest.mark.parametrize("size", [10, RECORD_COUNT], ids=["one step", "several steps"])
def test_ranks_with_different_data_raise(loader_name, size):
    def main(rank):
        predict(lambda batch: batch, LOADERS[loader_name](range(size)[:: 1 - 2 * rank]))

    assert all("An index means different samples" in message for message in refusals(2, main))


@for_each_loader
def test_state_from_an_interrupted_epoch_raises_on_different_data(loader_name):
    loader = distribute(LOADERS[loader_name](range(RECORD_COUNT)), "train")
    with contextlib.closing(iter(loader)) as iterator:
        list(itertools.islice(iterator, RECORD_COUNT // 8 - 1))
    resumed = distribute(LOADERS[loader_name](range(RECORD_COUNT)[::-1]), "train")
    resumed.load_state_dict(loader.state_dict())
    iterator = iter(resumed)
    for _ in range(2):  # a caught error does not let the epoch continue
        with pytest.raises(ReloaderError, match=r"saved on other data: dataset\[0\]"):
            next(iterator)


class ExitsOnReload:
    def __init__(self):
        self.loaded = set()

    def __len__(self):
        return RECORD_COUNT

    def __getitem__(self, index):
        if get_worker_info() is not None and index in self.loaded:
            os._exit(0)
        self.loaded.add(index)
        return index


def test_worker_that_exits_during_a_check_raises():
    def main(rank):
        with pytest.raises(RuntimeError, match=r"exited unexpectedly"):
            list(distribute(LOADERS["worker"](ExitsOnReload()), "train"))

    on_ranks(2, main, timeout=TIMEOUT)
