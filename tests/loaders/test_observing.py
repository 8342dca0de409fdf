"""Whatever a loader works out from its sampler follows a new sampler, however its code is written."""

import collections
import math

import pytest
import torch
from torch.utils.data import DataLoader, SequentialSampler

from reloader import ReloaderError, distribute, replace_dataloader_init_method, update_dataloader
from tests.libraries import checks
from tests.support import import_library

N = 12
DATA = list(range(N))
ORDER = [7, 2, 2, 9, 4]


def steps(batch_size, sampler):
    return math.ceil(len(sampler) / batch_size)


class AsSecondArgument(DataLoader):
    def __init__(self, data, sampler=None):
        super().__init__(data, batch_size=2, sampler=sampler)
        self.derived = steps(2, self.sampler)


class AsKeyword(DataLoader):
    def __init__(self, data, sampler=None):
        super().__init__(data, batch_size=2, sampler=sampler)
        self.derived = steps(batch_size=2, sampler=self.sampler)


class ByCounter(DataLoader):
    def __init__(self, data, sampler=None):
        super().__init__(data, batch_size=2, sampler=sampler)
        self.derived = collections.Counter(self.sampler)


class BySetattr(DataLoader):
    def __init__(self, data, sampler=None):
        super().__init__(data, batch_size=2, sampler=sampler)
        for name, value in {"derived": len(self.sampler)}.items():
            setattr(self, name, value)


class ByAppending(DataLoader):
    def __init__(self, data, sampler=None):
        super().__init__(data, batch_size=2, sampler=sampler)
        self.derived = []
        for indices in self.batch_sampler:
            self.derived.append(max(indices))


class FromTheArgument(DataLoader):
    def __init__(self, data, sampler):
        self.derived = steps(2, sampler)
        super().__init__(data, batch_size=2, sampler=sampler)


@pytest.mark.parametrize("cls", [AsSecondArgument, AsKeyword, ByCounter, BySetattr, ByAppending, FromTheArgument])
def test_in_the_block_a_derived_value_follows_the_sampler(cls):
    with replace_dataloader_init_method():
        loader = cls(DATA, SequentialSampler(DATA))
    rebuilt = update_dataloader(loader, ORDER)
    assert rebuilt.derived == cls(DATA, ORDER).derived
    assert checks.read(rebuilt) == [[7, 2], [2, 9], [4]]
    assert loader.derived == cls(DATA, SequentialSampler(DATA)).derived


def test_outside_the_block_a_stored_length_is_refused_and_the_block_mends_it():
    with pytest.raises(ReloaderError, match="replace_dataloader_init_method"):
        update_dataloader(AsSecondArgument(DATA), ORDER)
    with replace_dataloader_init_method():
        loader = AsSecondArgument(DATA)
    assert update_dataloader(loader, ORDER).derived == 3


class Shows(DataLoader):
    def __init__(self, data, show):
        super().__init__(data, batch_size=2)
        self.derived = show(len(self))


class InADict(DataLoader):
    def __init__(self, data):
        super().__init__(data, batch_size=2)
        self.derived = {"done": 0, "steps": len(self)}


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: Shows(DATA, "0 of {}".format), "0 of 3"),
        (lambda: Shows(DATA, "[0/{}]".format), "[0/3]"),
        (lambda: Shows(DATA, "It has {}.".format), "It has 3."),
        (lambda: Shows(DATA, float), 3.0),
        (lambda: InADict(DATA), {"done": 0, "steps": 3}),
    ],
)
def test_outside_the_block_a_length_in_another_form_is_refused_and_the_block_mends_it(make, expected):
    with pytest.raises(ReloaderError, match=r"`derived` holds its old length.*replace_dataloader_init_method"):
        update_dataloader(make(), ORDER)
    with replace_dataloader_init_method():
        loader = make()
    assert update_dataloader(loader, ORDER).derived == expected


@pytest.mark.parametrize("value", ["cuda:6", "/runs/2/6", "6.csv", "v1.6", "fold-6", "16 steps", [6], {"cat": 6}])
def test_outside_the_block_a_number_that_only_looks_like_the_length_is_not_refused(value):
    assert update_dataloader(Shows(DATA, lambda _: value), ORDER).derived == value


def test_a_constructor_that_never_reads_its_sampler_does_not_run_again():
    class Named(DataLoader):
        constructions = 0

        def __init__(self, data):
            Named.constructions += 1
            super().__init__(data, batch_size=2)
            self.dataset_size = len(data)  # as long as the sampler, but not derived from it

    with replace_dataloader_init_method():
        loader = Named(DATA)
    assert update_dataloader(loader, ORDER).dataset_size == N
    assert Named.constructions == 1


class Pairs:
    """A batch sampler with no parent class."""

    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        order = list(self.sampler)
        return (order[start : start + 2] for start in range(0, len(order), 2))

    def __len__(self):
        return steps(2, self.sampler)


class PairsWithACount(Pairs):
    def __init__(self, sampler):
        super().__init__(sampler)
        self.count = steps(2, sampler)

    def __len__(self):
        return self.count


class PairsMadeInAdvance(Pairs):
    def __init__(self, sampler):
        super().__init__(sampler)
        self.batches = list(super().__iter__())

    def __iter__(self):
        return iter(self.batches)

    def __len__(self):
        return len(self.batches)


class TorchPairsWithACount(PairsWithACount, torch.utils.data.Sampler):
    pass


@pytest.mark.parametrize("cls", [Pairs, PairsWithACount, PairsMadeInAdvance, TorchPairsWithACount])
def test_in_the_block_a_batch_sampler_of_any_class_is_rebuilt(cls):
    with replace_dataloader_init_method():
        loader = DataLoader(DATA, batch_sampler=cls(SequentialSampler(DATA)))
    rebuilt = update_dataloader(loader, ORDER)
    assert checks.read(rebuilt) == [[7, 2], [2, 9], [4]]
    assert len(rebuilt) == 3
    assert len(loader) == len(checks.read(loader)) == 6


@pytest.mark.parametrize(
    "options", [{}, {"shuffle": True}, {"sampler": DATA[::-1]}], ids=["ordered", "shuffled", "list"]
)
@pytest.mark.parametrize("world_size", [1, 2])
def test_a_constructor_that_caches_the_length_does_not_run_in_later_epochs(options, world_size):
    class CachesItsLength(DataLoader):
        constructions = 0

        def __init__(self, data, **options):
            CachesItsLength.constructions += 1
            super().__init__(data, batch_size=2, **options)
            self.steps = len(self.batch_sampler)

        def __len__(self):
            return self.steps

    with replace_dataloader_init_method():
        loader = CachesItsLength(DATA, **options)
    share = distribute(loader, "train", rank=0, world_size=world_size)
    checks.read(share)
    after_one_epoch = CachesItsLength.constructions
    for _ in range(3):
        assert len(checks.read(share)) == len(share) == 6 // world_size
    assert CachesItsLength.constructions == after_one_epoch


class ShowsItsTable(DataLoader):
    """Torch iterates positions, which `collate_fn` looks up. Anyone else who asks for `.dataset` gets the table."""

    def __init__(self, table, size):
        self.table = table
        self.starting = True
        super().__init__(list(range(size)), batch_size=4, collate_fn=self.look_up)
        self.starting = False

    def look_up(self, positions):
        return torch.tensor([self.table[position] for position in positions])

    def __iter__(self):
        self.starting = True
        batches = super().__iter__()
        self.starting = False
        return batches

    def __getattribute__(self, name):
        if name == "dataset" and not self.starting:
            name = "table"
        return super().__getattribute__(name)


# The table's values are valid positions too, so that looking them up twice goes wrong without an error.
TABLES = {"as long as the positions": DATA[::-1], "longer than the positions": list(range(20))[::-1]}
every_table = pytest.mark.parametrize("table", TABLES.values(), ids=TABLES)


@every_table
def test_a_loader_that_shows_another_dataset_rebuilds_or_is_refused(table):
    with checks.right_or_refused():
        checks.check_rebuilds(ShowsItsTable(table, N), samples=table)


@every_table
def test_a_loader_that_shows_another_dataset_shards_or_is_refused(table):
    try:
        checks.check_shards(lambda: ShowsItsTable(table, N), table[:N])
    except ReloaderError as error:
        assert "presharded=False" in str(error)
        checks.check_shards(lambda: ShowsItsTable(table, N), table[:N], presharded=False)


@every_table
def test_a_loader_that_shows_another_dataset_predicts_or_is_refused(table):
    with checks.right_or_refused():
        checks.check_predicts(ShowsItsTable(table, N), table[:N])


def test_a_loader_that_looks_its_samples_up_in_collate_fn_is_not_refused():
    table = torch.arange(N) + 100

    def make():
        return DataLoader(range(N), batch_size=4, collate_fn=lambda positions: table[positions])

    checks.check_rebuilds(make(), samples=table.tolist())
    checks.check_shards(make, table.tolist())
    checks.check_predicts(make(), table.tolist())


def torchdata_loader(**options):
    return import_library("torchdata.stateful_dataloader").StatefulDataLoader(DATA, batch_size=4, **options)


def torchdata_after_a_state():
    loader = torchdata_loader()
    loader.state_dict()
    return loader


def shuffled_torchdata_after_a_state():
    loader = torchdata_loader(shuffle=True)
    loader.state_dict()
    return loader


def torchdata_after_a_state_in_mid_epoch():
    loader = torchdata_loader()
    next(iter(loader))
    loader.state_dict()
    return loader


def stateful_accelerate():
    import_library("torchdata.stateful_dataloader")
    prepare = import_library("accelerate.data_loader").prepare_data_loader
    return prepare(DataLoader(DATA, batch_size=4), num_processes=1, process_index=0, use_stateful_dataloader=True)


every_stateful_loader = pytest.mark.parametrize(
    "make",
    [
        torchdata_loader,
        torchdata_after_a_state,
        shuffled_torchdata_after_a_state,
        torchdata_after_a_state_in_mid_epoch,
        stateful_accelerate,
    ],
)


@every_stateful_loader
def test_a_loader_with_a_state_of_its_own_rebuilds(make):
    loader = make()
    assert checks.read(update_dataloader(loader, ORDER)) == [[7, 2, 2, 9], [4]]
    assert sorted(checks.numbers(list(loader))) == DATA


@every_stateful_loader
def test_a_loader_with_a_state_of_its_own_shards_and_predicts(make):
    checks.check_shards(make, DATA)
    checks.check_predicts(make(), DATA)


class WithSmallLiteral(DataLoader):
    def __init__(self, data):
        super().__init__(data, batch_size=2)
        self.sample_count = len(data)
        self.log_interval = 100


class WithLargeLiteral(DataLoader):
    def __init__(self, data):
        super().__init__(data, batch_size=2)
        self.sample_count = len(data)
        self.log_interval = 300


@pytest.mark.parametrize(("loader_class", "literal"), [(WithSmallLiteral, 100), (WithLargeLiteral, 300)])
def test_constructor_literal_that_equals_the_length_is_accepted(loader_class, literal):
    loader = loader_class(range(2 * literal))
    assert len(loader) == literal
    assert update_dataloader(loader, ORDER).log_interval == literal
