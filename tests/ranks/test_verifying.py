"""Ranks compare their orders and their data. Faults are refused on all ranks, and healthy jobs are not."""

import itertools
import os
import pathlib
import random
import time
import uuid

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import ConcatDataset, DataLoader, Dataset, IterableDataset, Sampler, get_worker_info, random_split

from reloader import ReloaderError, all_reduce, distribute, gather, predict
from tests.ranks.harness import (
    TIMEOUT,
    announce,
    assert_each_once,
    assert_names_verify_last,
    error_of,
    refusals,
    train,
    wait_for,
    with_and_without_ddp,
)
from tests.support import Counting, Noisy, batches, flat, import_library, on_ranks, seed_all

SIZE = 40


def on_two_ranks(function):
    return on_ranks(2, function, timeout=TIMEOUT)


def assert_refused_with_a_way_out(function, world=2):
    messages = refusals(world, function)
    for message in messages:
        assert_names_verify_last(message)
    return messages


def shuffled(data=range(SIZE), workers=0, **options):
    return distribute(DataLoader(data, batch_size=4, shuffle=True, num_workers=workers), "train", **options)


def state_after(steps, loader):
    iterator = iter(loader)
    for _ in range(steps):
        next(iterator)
    return loader.state_dict()


class Samples(Dataset):
    """Sample `index` is `load(index)`."""

    def __init__(self, load):
        self.load = load

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return self.load(index)


class Stream(IterableDataset):
    def __init__(self, values):
        self.values = values

    def __iter__(self):
        return iter(self.values)


def image(number):
    """An 8 x 8 picture that belongs to `number`."""
    return torch.rand(8, 8, generator=torch.Generator().manual_seed(number))


class Diverging(Sampler):
    """In order, except that from `from_epoch` on, the indices from `from_index` on come in the order of `seed`."""

    def __init__(self, size, seed, from_index=0, from_epoch=0):
        self.size = size
        self.seed = seed
        self.from_index = from_index
        self.from_epoch = from_epoch
        self.epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return self.size

    def __iter__(self):
        tail = list(range(self.from_index, self.size))
        if self.epoch >= self.from_epoch:
            random.Random(self.seed).shuffle(tail)
        return itertools.chain(range(self.from_index), tail)


# Each of these makes a loader that depends on `variant`. The fault is to pass the rank, and the fix is to pass 0.


def seed_differs(variant, **options):
    return shuffled(seed=variant, **options)


def epoch_differs(variant, **options):
    loader = shuffled(**options)
    loader.set_epoch(5 * variant)
    return loader


def order_differs(variant, **options):
    sampler = Diverging(SIZE, seed=variant)
    return distribute(DataLoader(range(SIZE), batch_size=4, sampler=sampler), "train", **options)


def order_parts_after_3000_indices(variant, **options):
    sampler = Diverging(4000, seed=variant, from_index=3000)
    return distribute(DataLoader(range(4000), batch_size=100, sampler=sampler), "train", **options)


def order_parts_in_the_last_round(variant, **options):
    sampler = Diverging(SIZE, seed=variant, from_index=SIZE - 8)
    return distribute(DataLoader(range(SIZE), batch_size=4, sampler=sampler), "train", **options)


def order_parts_in_a_later_epoch(variant, **options):
    sampler = Diverging(SIZE, seed=variant, from_epoch=1)
    return distribute(DataLoader(range(SIZE), batch_size=4, sampler=sampler), "train", **options)


def batch_sampler_differs(variant, **options):
    groups = [list(range(start, start + 4)) for start in range(0, SIZE, 4)]
    random.Random(variant).shuffle(groups)
    return distribute(DataLoader(range(SIZE), batch_sampler=groups), "train", **options)


def listing(variant):
    numbers = list(range(SIZE))
    random.Random(variant).shuffle(numbers)
    return numbers


def files(variant):
    """The same files, in the order in which this host's file system lists them."""
    folder = pathlib.Path(f"host {os.getpid()}")
    folder.mkdir(exist_ok=True)
    paths = [folder / f"{number}.npy" for number in listing(variant)]
    for path in paths:
        np.save(path, image(int(path.stem)).numpy())
    return Samples(lambda index: np.load(paths[index]))


def files_listed_otherwise(variant, **options):
    return shuffled(files(variant), **options)


def files_listed_otherwise_and_read_by_workers(variant, **options):
    return shuffled(files(variant), workers=1, **options)


def texts_listed_otherwise(variant, **options):
    return shuffled([f"text number {number}" for number in listing(variant)], **options)


def augmented_samples_listed_otherwise(variant, **options):
    numbers = listing(variant)

    def load(index):
        noise = np.random.default_rng().normal(size=(8, 8))
        return {"image": image(numbers[index]).numpy() + noise, "label": numbers[index], "time": time.time()}

    return shuffled(Samples(load), **options)


def split(variant):
    return random_split(range(SIZE + 10), [SIZE, 10], generator=torch.Generator().manual_seed(variant))[0]


def split_differs(variant, **options):
    return shuffled(split(variant), **options)


def split_inside_a_concat_dataset_differs(variant, **options):
    return shuffled(ConcatDataset([range(100, 500), split(variant)]), **options)


FAULTS = [
    seed_differs,
    epoch_differs,
    order_differs,
    order_parts_after_3000_indices,
    order_parts_in_the_last_round,
    order_parts_in_a_later_epoch,
    batch_sampler_differs,
    files_listed_otherwise,
    files_listed_otherwise_and_read_by_workers,
    texts_listed_otherwise,
    augmented_samples_listed_otherwise,
    split_differs,
    split_inside_a_concat_dataset_differs,
]


@pytest.mark.parametrize("make", FAULTS)
class TestRanksThatDiffer:
    @with_and_without_ddp
    def test_they_are_refused_and_the_repaired_job_runs(self, make, synchronized):
        def main(rank):
            assert_names_verify_last(error_of(lambda: train(make(variant=rank), synchronized=synchronized)))
            repaired = make(variant=0)
            return len(repaired.dataset), train(repaired, synchronized=synchronized)

        (size, first), (_, second) = on_two_ranks(main)
        assert_each_once([first, second], range(size))

    def test_they_go_on_without_verifying(self, make):
        for epochs in on_two_ranks(lambda rank: train(make(variant=rank, verify=False), synchronized=True)):
            assert all(epochs)


class TestRefusals:
    @with_and_without_ddp
    @pytest.mark.parametrize("odd_rank", [0, 2])
    @pytest.mark.parametrize("make", [order_parts_in_the_last_round, texts_listed_otherwise])
    def test_one_odd_rank_of_three_stops_all(self, make, odd_rank, synchronized):
        def main(rank):
            train(make(variant=int(rank == odd_rank)), synchronized=synchronized)

        assert_refused_with_a_way_out(main, world=3)

    @pytest.mark.parametrize("make", [seed_differs, order_parts_in_the_last_round, files_listed_otherwise])
    def test_they_come_before_the_second_batch_of_the_next_pass(self, make):
        def main(rank):
            loader = make(variant=rank)
            list(loader)
            iterator = iter(loader)
            next(iterator)
            next(iterator)

        assert_refused_with_a_way_out(main)

    @pytest.mark.parametrize("make", [order_parts_in_the_last_round, files_listed_otherwise])
    def test_they_come_for_a_loader_that_is_made_anew_each_epoch(self, make):
        def main(rank):
            for _ in range(3):
                train(make(variant=rank), epochs=1, synchronized=True)

        assert_refused_with_a_way_out(main)

    def test_an_unseeded_split_is_told_to_seed_the_split(self):
        def main(rank):
            training, _ = random_split(range(SIZE + 10), [SIZE, 10])
            train(shuffled(training))

        for message in assert_refused_with_a_way_out(main):
            assert "seed" in message.lower()
            assert "split" in message
            assert "presharded=True" not in message

    @with_and_without_ddp
    def test_datasets_of_different_lengths(self, synchronized):
        refusals(2, lambda rank: train(shuffled(range(SIZE + 16 * rank)), synchronized=synchronized))

    @with_and_without_ddp
    @pytest.mark.parametrize("loading_rank", [0, 1])
    def test_a_state_loaded_on_one_rank_alone(self, loading_rank, synchronized):
        state = state_after(6, shuffled(seed=1))

        def main(rank):
            loader = shuffled(seed=1)
            if rank == loading_rank:
                loader.load_state_dict(state)
            train(loader, synchronized=synchronized)

        for message in assert_refused_with_a_way_out(main):
            assert "state" in message

    def test_a_state_loaded_on_every_rank_resumes(self):
        state = state_after(6, shuffled(seed=1))
        remaining = flat(batches(shuffled(seed=1))[6:])

        def main(rank):
            loader = shuffled()
            loader.load_state_dict(state)
            return train(loader, synchronized=True)

        first, second = on_two_ranks(main)
        assert sorted(first[0] + second[0]) == sorted(remaining)
        assert_each_once([first[1:], second[1:]], range(SIZE))

    @with_and_without_ddp
    @pytest.mark.parametrize("reading_rank", [0, 1])
    def test_one_rank_reads_two_batches_alone(self, reading_rank, synchronized):
        def main(rank):
            loader = shuffled()
            if rank == reading_rank:
                list(itertools.islice(loader, 2))
            train(loader, synchronized=synchronized)

        assert_refused_with_a_way_out(main)

    def test_predict_refuses_other_data_unless_told_not_to_verify(self):
        def main(rank):
            loader = DataLoader(listing(variant=rank), batch_size=4)
            assert_names_verify_last(error_of(predict, lambda batch: batch, loader))
            assert len(predict(lambda batch: batch, loader, verify=False)) == SIZE
            repaired = DataLoader(sorted(loader.dataset), batch_size=4)
            assert predict(lambda batch: batch, repaired).outputs.tolist() == list(range(SIZE))

        on_two_ranks(main)


class TestArrowDatasets:
    @pytest.fixture
    def table(self):
        datasets = import_library("datasets")
        return datasets.Dataset.from_dict({"number": list(range(SIZE))})

    @staticmethod
    def numbers(loader):
        return [[number for batch in loader for number in batch["number"].tolist()] for _ in range(3)]

    def test_one_that_each_rank_shuffles_is_refused_until_the_seeds_are_equal(self, table):
        assert_refused_with_a_way_out(lambda rank: train(shuffled(table.shuffle(seed=rank))))
        assert_each_once(on_two_ranks(lambda rank: self.numbers(shuffled(table.shuffle(seed=0)))), range(SIZE))

    def test_one_that_is_split_by_rank_is_refused_until_it_is_declared_presharded(self, table):
        for message in assert_refused_with_a_way_out(lambda rank: train(shuffled(table.shard(2, rank)))):
            assert "presharded=True" in message
        results = on_two_ranks(lambda rank: self.numbers(shuffled(table.shard(2, rank), presharded=True)))
        assert_each_once(results, range(SIZE))


class TestPresharded:
    whole_data = pytest.mark.parametrize("data", [Counting(0, SIZE), range(SIZE)], ids=["stream", "indexed"])

    @whole_data
    @with_and_without_ddp
    def test_identical_shares_are_refused(self, data, synchronized):
        def main(rank):
            train(distribute(DataLoader(data, batch_size=4), "train", presharded=True), synchronized=synchronized)

        for message in assert_refused_with_a_way_out(main):
            assert "presharded" in message

    @whole_data
    @pytest.mark.parametrize("mode", ["validate", "predict"])
    def test_identical_shares_are_refused_outside_training_too(self, data, mode):
        def main(rank):
            loader = distribute(DataLoader(data, batch_size=4), mode, presharded=True)
            if mode == "predict":
                predict(lambda batch: batch, loader)
            else:
                train(loader)

        assert_refused_with_a_way_out(main)

    @whole_data
    def test_the_same_data_is_dealt_out_once_it_is_not_called_presharded(self, data):
        def main(rank):
            return train(distribute(DataLoader(data, batch_size=4), "train", presharded=False))

        assert_each_once(on_two_ranks(main), range(SIZE))

    @whole_data
    def test_identical_shares_go_on_without_verifying(self, data):
        def main(rank):
            loader = distribute(DataLoader(data, batch_size=4), "train", presharded=True, verify=False)
            return [flat(batches(loader)) for _ in range(3)]

        assert on_two_ranks(main) == [[list(range(SIZE))] * 3] * 2

    @pytest.mark.parametrize("wrap", [Stream, list], ids=["stream", "indexed"])
    @pytest.mark.parametrize(
        "share",
        [
            pytest.param(lambda rank: [1] * 20, id="constant data"),
            pytest.param(lambda rank: [0, 1, 2, 3, *range(10 + rank, 42, 2)], id="an equal first batch"),
            pytest.param(lambda rank: list(range(rank, SIZE, 2)), id="interleaved"),
        ],
    )
    def test_healthy_shares_are_not_refused(self, share, wrap):
        def main(rank):
            loader = distribute(DataLoader(wrap(share(rank)), batch_size=4), "train", presharded=True)
            for _ in range(3):
                assert flat(batches(loader)) == share(rank)

        on_two_ranks(main)


# Each of these makes a dataset whose samples are the same on all ranks, although their bytes are not.


def global_augmentation(rank):
    return Noisy(SIZE)


def unseeded_private_generator(rank):
    generator = np.random.default_rng()
    return Samples(lambda index: image(index).numpy() + generator.normal(size=(8, 8)))


def private_generator_seeded_by_rank(rank):
    generator = torch.Generator().manual_seed(rank)
    return Samples(lambda index: image(index) + torch.randn(8, 8, generator=generator))


def new_generator_in_each_call(rank):
    return Samples(lambda index: (image(index).numpy() + np.random.default_rng().normal(size=(8, 8)), index))


def random_flips(rank):
    def load(index):
        if random.SystemRandom().random() < 0.5:
            return image(index).flip(1)
        return image(index)

    return Samples(load)


def random_crops(rank):
    def load(index):
        start = random.SystemRandom().randrange(4)
        return torch.arange(index * 10, index * 10 + 8)[start : start + 4]

    return Samples(load)


def timestamps(rank):
    return Samples(lambda index: {"image": image(index), "seconds": time.time(), "nanoseconds": time.time_ns()})


def unique_request_ids(rank):
    return Samples(lambda index: {"image": image(index), "request": uuid.uuid4().hex})


def process_ids(rank):
    return Samples(lambda index: {"image": image(index), "process": os.getpid()})


def floats_that_differ_by_rounding(rank):
    def load(index):
        if rank == 0:
            return image(index)
        return torch.nextafter(image(index), torch.tensor(2.0))

    return Samples(load)


def missing_values(rank):
    return Samples(lambda index: torch.tensor([index, float("nan"), float("inf")]))


HEALTHY = [
    global_augmentation,
    unseeded_private_generator,
    private_generator_seeded_by_rank,
    new_generator_in_each_call,
    random_flips,
    random_crops,
    timestamps,
    unique_request_ids,
    process_ids,
    floats_that_differ_by_rounding,
    missing_values,
]


class LazilyOpened(Dataset):
    """Opens its file at the first read. Workers that inherited the open file would move each other's position."""

    def __init__(self, path):
        self.path = path
        self.descriptor = None

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        assert get_worker_info() is not None, "a sample was loaded outside the workers"
        if self.descriptor is None:
            self.descriptor = os.open(self.path, os.O_RDONLY)
        os.lseek(self.descriptor, index, os.SEEK_SET)
        return os.read(self.descriptor, 1)[0]


class TestHealthyData:
    @pytest.mark.parametrize("make", HEALTHY)
    def test_it_is_trained_on_validated_and_predicted(self, make):
        def main(rank):
            epochs = train(shuffled(make(rank)), synchronized=True)
            epochs += train(distribute(DataLoader(make(rank), batch_size=4), "validate"), epochs=2)
            assert len(predict(lambda batch: torch.zeros(4), DataLoader(make(rank), batch_size=4))) == SIZE
            return epochs

        assert_each_once(on_two_ranks(main), range(SIZE))

    @pytest.mark.parametrize("make", [unseeded_private_generator, process_ids])
    def test_it_is_read_by_workers(self, make):
        assert_each_once(on_two_ranks(lambda rank: train(shuffled(make(rank), workers=1), epochs=2)), range(SIZE))

    @pytest.mark.parametrize("make", [random_flips, random_crops])
    def test_augmentation_with_few_outcomes_is_not_refused_by_chance(self, make):
        def main(rank):
            for _ in range(20):
                train(distribute(DataLoader(make(rank), batch_size=1, sampler=range(6)), "train"), epochs=2)

        on_two_ranks(main)

    @pytest.mark.parametrize("persistent", [False, True], ids=["fresh workers", "persistent workers"])
    def test_a_lazily_opened_file_is_opened_in_the_workers_only(self, persistent):
        path = pathlib.Path("samples.bin")
        path.write_bytes(bytes(range(SIZE)))

        def main(rank):
            source = DataLoader(LazilyOpened(path), 4, shuffle=True, num_workers=2, persistent_workers=persistent)
            loader = distribute(source, "train")
            return [flat(batches(loader)) for _ in range(2)]

        assert_each_once(on_two_ranks(main), range(SIZE))

    @pytest.mark.parametrize("alike", [True, False], ids=["seeded alike", "seeded differently"])
    def test_ranks_may_be_seeded_in_any_way(self, alike):
        def main(rank):
            seed_all(0 if alike else rank)
            return train(shuffled(Noisy(SIZE)), synchronized=True)

        assert_each_once(on_two_ranks(main), range(SIZE))

    def test_a_dataset_may_change_with_the_epoch(self):
        class Curriculum(Samples):
            def set_epoch(self, epoch):
                self.load = lambda index: index + 1000 * epoch

        assert_each_once(on_two_ranks(lambda rank: train(shuffled(Curriculum(int)))), range(SIZE))


class TestHealthyLoops:
    def test_ranks_break_off_at_slightly_different_steps(self):
        def main(rank):
            loader = shuffled(range(120))
            for _ in range(3):
                list(itertools.islice(loader, 5 + rank))
            return train(loader, epochs=2)

        assert_each_once(on_two_ranks(main), range(120))

    @with_and_without_ddp
    def test_zipped_loaders_of_different_lengths(self, synchronized):
        def main(rank):
            short = shuffled()
            long = shuffled(range(100))
            epochs = []
            for _ in range(3):
                epochs.append([])
                for batch, _other in zip(short, long):
                    if synchronized:
                        dist.all_reduce(torch.ones(1))
                    epochs[-1].extend(batch.tolist())
            return epochs

        assert_each_once(on_two_ranks(main), range(SIZE))

    @with_and_without_ddp
    def test_uneven_validation_inside_a_training_pass(self, synchronized):
        def main(rank):
            training = shuffled()
            validation = distribute(DataLoader(range(5), batch_size=1), "validate")
            epochs = []
            for _ in range(3):
                epochs.append([])
                for step, batch in enumerate(training):
                    if synchronized:
                        dist.all_reduce(torch.ones(1))
                    epochs[-1].extend(batch.tolist())
                    if step % 2 == 0:
                        assert all_reduce(sum(flat(batches(validation)))) == 10
            return epochs

        assert_each_once(on_two_ranks(main), range(SIZE))

    @pytest.mark.parametrize("size", [1, 2, 4, 7])
    def test_validation_in_which_some_ranks_have_one_batch_or_none(self, size):
        def main(rank):
            loader = distribute(DataLoader(range(size), batch_size=1, shuffle=True), "validate")
            for _ in range(3):
                assert sorted(gather(flat(batches(loader)) or None)) == list(range(size))

        on_ranks(3, main, timeout=TIMEOUT)

    def test_the_packages_own_collectives_in_each_step(self):
        def main(rank):
            loader = shuffled()
            for _ in range(3):
                seen = []
                for batch in loader:
                    assert all_reduce(len(batch)) == 8
                    seen.extend(gather(batch).tolist())
                assert sorted(seen) == list(range(SIZE))

        on_two_ranks(main)

    def test_an_epoch_that_is_named_twice(self):
        def main(rank):
            loader = shuffled()
            epochs = []
            for epoch in [3, 3, 0]:
                loader.set_epoch(epoch)
                epochs += train(loader, epochs=1, synchronized=True)
            return epochs

        assert_each_once(on_two_ranks(main), range(SIZE))

    def test_rank_0_alone_takes_states(self):
        def main(rank):
            loader = shuffled()
            for _ in range(3):
                for _batch in loader:
                    if rank == 0:
                        loader.state_dict()
                    dist.all_reduce(torch.ones(1))

        on_two_ranks(main)


class TestTheCost:
    def test_a_pass_loads_one_extra_batch_at_most(self):
        def main(rank):
            data = Noisy(SIZE)
            loader = shuffled(data)
            for _ in range(3):
                data.reads.clear()
                list(loader)
                assert len(data.reads) <= SIZE // 2 + 4

        on_two_ranks(main)

    def test_nothing_extra_is_loaded_without_verifying(self):
        def main(rank):
            data = Noisy(SIZE)
            train(shuffled(data, verify=False))
            return len(data.reads)

        assert on_two_ranks(main) == [3 * SIZE // 2] * 2

    @pytest.mark.parametrize("slow_rank", [0, 1])
    def test_a_step_does_not_wait_for_the_other_ranks(self, slow_rank):
        def main(rank):
            loader = shuffled(range(800))
            for epoch in range(2):
                for step, _batch in enumerate(loader):
                    if rank == slow_rank and step == 4:
                        wait_for(f"far ahead in epoch {epoch}")
                    if rank != slow_rank and step == 95:
                        announce(f"far ahead in epoch {epoch}")

        on_two_ranks(main)


class TestAStateAndItsData:
    @pytest.mark.parametrize("make", [files_listed_otherwise, texts_listed_otherwise, split_differs])
    def test_it_is_refused_on_data_in_another_order(self, make):
        state = state_after(3, make(variant=0))
        loader = make(variant=1)
        with pytest.raises(ReloaderError) as refusal:
            loader.load_state_dict(state)
            list(loader)
        assert_names_verify_last(str(refusal.value))

    @with_and_without_ddp
    @pytest.mark.parametrize("saved_on", [1, 2], ids=["saved on one rank", "saved on two"])
    def test_it_is_refused_on_every_rank(self, saved_on, synchronized):
        state = on_ranks(saved_on, lambda rank: state_after(2, shuffled(listing(0))), timeout=TIMEOUT)[0]

        def main(rank):
            loader = shuffled(listing(1))
            loader.load_state_dict(state)
            train(loader, epochs=2, synchronized=synchronized)

        assert_refused_with_a_way_out(main)

    def test_it_is_taken_without_verifying(self):
        state = state_after(3, shuffled(listing(0)))
        loader = shuffled(listing(1))
        loader.load_state_dict(state, verify=False)
        assert [len(epoch) for epoch in train(loader)] == [SIZE - 12, SIZE, SIZE]

    def test_it_is_taken_between_epochs_whatever_the_order_of_the_data(self):
        original = shuffled(listing(0))
        list(original)
        loader = shuffled(listing(1))
        loader.load_state_dict(original.state_dict())
        assert sorted(flat(batches(loader))) == list(range(SIZE))

    @pytest.mark.parametrize("make", HEALTHY)
    def test_it_resumes_on_healthy_data_in_another_job(self, make):
        original = shuffled(make(0))
        iterator = iter(original)
        seen = []
        for _ in range(4):
            next(iterator)
            seen.extend(original.batch_indices)
        state = original.state_dict()

        def main(rank):
            loader = shuffled(make(rank))
            loader.load_state_dict(state)
            return train(loader, epochs=2)[0]

        assert sorted(seen + flat(on_two_ranks(main))) == list(range(SIZE))
