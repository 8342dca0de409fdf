import json
import random
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset, WeightedRandomSampler

from reloader import ReloaderError, distribute
from tests import zoo
from tests.sharding.test_sharding import dealt, steps
from tests.support import Counting, batches, flat, import_library, on_ranks, raises_on_all


@pytest.mark.parametrize("world", [2, 3])
@pytest.mark.parametrize("workers", [0, 2])
def test_batches_are_dealt_in_turn_with_their_positions(world, workers):
    def make():
        return DataLoader(Counting(0, 13), 2, num_workers=workers)

    def main(rank):
        loader = distribute(make(), "validate", presharded=False)
        seen = [(batch.tolist(), loader.batch_indices) for batch in loader]
        return seen, steps(distribute(make(), "train", presharded=False))

    evaluated, trained = zip(*on_ranks(world, main))
    assert [batch for batch, _ in dealt(evaluated)] == batches(make())
    assert flat([positions for _, positions in dealt(evaluated)]) == list(range(13))
    assert len(set(map(len, trained))) == 1
    assert [batch for batch, padding, _ in dealt(trained) if not padding] == batches(make())


@pytest.mark.parametrize("indexed", [False, True])
@pytest.mark.parametrize("first", [4, 0])
def test_uneven_presharded_ranks_count_all_and_end_training_together(indexed, first):
    def main(rank):
        bounds = [(0, first), (4, 11)][rank]
        loader = DataLoader(range(*bounds) if indexed else Counting(*bounds), 2)
        training = distribute(loader, "train", presharded=True)
        assert not indexed or len(training) == 4
        return flat(batches(distribute(loader, "test", presharded=True))), steps(training)

    evaluated, trained = zip(*on_ranks(2, main))
    assert evaluated[0] + evaluated[1] == [*range(first), *range(4, 11)]
    assert [padding for _, padding, _ in trained[0]] == [not first, not first, True, True]
    assert [weight for _, _, weight in trained[1]] == [1 if first else 2] * 2 + [2, 2]


class Shuffled(IterableDataset):
    def __init__(self, split=False, generator=random):
        self.split, self.generator = split, generator

    def __iter__(self):
        order = self.generator.sample(range(12), 12)
        return iter(order[dist.get_rank() :: dist.get_world_size()] if self.split else order)


@pytest.mark.parametrize("presharded", [False, True])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_stream_that_shuffles_does_so_alike_on_all_ranks(presharded, workers):
    def main(rank):
        if presharded:
            torch.manual_seed(0)
        loader = distribute(DataLoader(Shuffled(presharded), 2, num_workers=workers), "train", presharded=presharded)
        if not rank and not presharded:
            next(iter(loader))
        return [flat(batches(loader)) for _ in range(2)]

    first, second = (a + b for a, b in zip(*on_ranks(2, main)))
    assert sorted(first) == sorted(second) == list(range(12)) and first != second


@pytest.mark.parametrize("make", [lambda: Shuffled(split=True), lambda: Shuffled(generator=random.Random())])
def test_a_stream_that_differs_between_ranks_cannot_be_dealt(make):
    raises_on_all(2, lambda _: list(distribute(DataLoader(make(), 4), "test", presharded=False)), "first batch differs")


def test_a_failure_in_one_presharded_stream_raises_on_all():
    def main(rank):
        return list(distribute((torch.tensor([1 / (n + rank - 2)]) for n in range(2)), "train", presharded=True))

    raises_on_all(2, main, "division by zero", kind=Exception)


def test_an_iterator_survives_a_look_but_gives_one_pass():
    loader = distribute(([n] for n in range(3)), "train")
    assert next(iter(loader)) == [0]
    assert list(loader) == [[0], [1], [2]]
    with pytest.raises(ReloaderError, match="used up"):
        list(loader)


def test_the_length_of_a_stream_is_true_or_missing():
    class Sized(Counting):
        def __len__(self):
            return 6

    assert len(distribute(DataLoader(Sized(0, 6), 2), "test", rank=1, world_size=2, presharded=False)) == 1
    with pytest.raises(TypeError):
        len(distribute(DataLoader(Sized(0, 6), 2, num_workers=2), "test"))


@pytest.mark.parametrize("presharded", [False, True])
@pytest.mark.parametrize("library", ["datasets", "webdataset"])
def test_real_streams_from_local_files(library, presharded, tmp_path):
    module, shards = import_library(library), [range(0, 3), range(3, 8), range(8, 10), range(10, 15)]
    paths = [str(tmp_path / f"{number}.{'jsonl' if library == 'datasets' else 'tar'}") for number in range(4)]
    for path, shard in zip(paths, shards):
        with open(path, "w") if library == "datasets" else module.TarWriter(path) as file:
            for n in shard:
                file.write(json.dumps({"id": n}) + "\n" if library == "datasets" else {"__key__": str(n), "cls": n})

    def main(rank):
        if library == "datasets":
            data = module.IterableDataset.from_generator(lines, gen_kwargs={"paths": paths}).shuffle(1, buffer_size=4)
            data = import_library("datasets.distributed").split_dataset_by_node(data, rank, 2) if presharded else data
            loader = DataLoader(data, 2, num_workers=1, persistent_workers=True)
        else:
            split = module.split_by_node if presharded else None
            data = module.WebDataset(paths, shardshuffle=False, nodesplitter=split).decode().to_tuple("cls")
            loader = module.WebLoader(data, batch_size=2, num_workers=1)
        loader = distribute(loader, "train", presharded=presharded)
        return [[[] if loader.is_padding else zoo.values(batch) for batch in loader] for _ in range(2)]

    results = on_ranks(2, main)
    for shares in zip(*results):
        assert len(shares[0]) == len(shares[1]) and sorted(flat(list(shares))) == list(range(15))
    assert library != "datasets" or results[0][0] != results[0][1]


def lines(paths):
    for path in paths:
        with open(path) as file:
            yield from map(json.loads, file)


def test_a_rank_collates_only_its_own_batches_with_the_same_random_numbers():
    def read(world):
        def collate(samples):
            collated.append(samples)
            return [*samples, random.random()]

        collated = []
        loader = DataLoader(Counting(0, 12), 2, collate_fn=collate)
        return list(distribute(loader, "test", rank=0, world_size=world, presharded=False)), len(collated)

    assert read(3) == (read(1)[0][::3], 2)


@pytest.mark.parametrize("workers", [0, 1])
def test_presharded_ranks_that_were_seeded_differently_draw_differently(workers):
    def main(rank):
        weighted = WeightedRandomSampler([1] * 99, 9, generator=torch.Generator().manual_seed(rank))
        loaders = [DataLoader(Shuffled(), num_workers=workers), DataLoader(range(99), sampler=weighted)]
        return [batches(distribute(loader, "train", presharded=True)) for loader in loaders]

    assert all(first != second for first, second in zip(*on_ranks(2, main)))


def test_batches_that_are_objects_are_compared_by_their_contents():
    def main(rank):
        loader = DataLoader(Shuffled(generator=random.Random(rank)), 4, collate_fn=lambda x: SimpleNamespace(x=x))
        list(distribute(loader, "test", presharded=False))

    raises_on_all(2, main, "first batch differs")
