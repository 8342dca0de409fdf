import copy
import gc
import itertools
import pickle

import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, SubsetRandomSampler, random_split

from reloader import (
    IndexBatchSamplerWrapper,
    ReloaderError,
    distribute,
    replace_dataloader_init_method,
    update_dataloader,
)
from reloader._loaders import layers
from tests import zoo
from tests.support import Counting, batches, flat, import_library, noise, seed_all
from tests.zoo import DATA, REBUILT, found

ORDER = [9, 7, 5, 3, 1, 0]


def captured(make):
    with replace_dataloader_init_method():
        return make()


def tracked(loader):
    inner = layers(loader)[-1]
    return (inner.sampler if inner.batch_sampler is None else inner.batch_sampler).seen_batch_indices


@pytest.mark.parametrize("mode", [None, "predict"])
@pytest.mark.parametrize("block", [True, False])
@pytest.mark.parametrize("name", REBUILT)
def test_the_new_loader_follows_the_new_sampler_and_the_old_one_does_not(name, block, mode):
    old = captured(REBUILT[name]) if block else REBUILT[name]()
    if not block and name in zoo.NEED_THE_BLOCK:
        with pytest.raises(ReloaderError, match="replace_dataloader_init_method"):
            update_dataloader(old, ORDER, mode)
    else:
        new = update_dataloader(old, ORDER, mode)
        assert type(new) is type(old)
        assert len(new) == 2
        for _ in range(2):
            assert [found(name, batch) for batch in new] == [ORDER[:4], ORDER[4:]]
            assert not mode or tracked(new) == [ORDER[:4], ORDER[4:]]
        again = update_dataloader(new, ORDER[:2], mode)
        del new
        gc.collect(0)
        assert [found(name, batch) for batch in again] == [ORDER[:2]]
    assert sorted(flat([found(name, batch) for batch in old])) == DATA
    assert len(old) == 3


@pytest.mark.parametrize("name", [*REBUILT, *zoo.WHOLE_BATCHES])
def test_predict_mode_tracks_the_loaders_own_order(name):
    new = update_dataloader(captured({**REBUILT, **zoo.WHOLE_BATCHES}[name]), mode="predict")
    seen = [found(name, batch) for batch in new]
    assert tracked(new) == seen
    assert sorted(flat(seen)) == DATA


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_give_the_same_batches_and_indices_in_each_epoch(start):
    old = captured(lambda: zoo.Deeper(1))
    old.num_workers, old.prefetch_factor, old.multiprocessing_context = 1, 2, start
    new = update_dataloader(old, ORDER, "predict")
    for _ in range(2):
        assert batches(new) == [[109, 107, 105, 103], [101, 100]]
        assert tracked(new) == [ORDER[:4], ORDER[4:]]


@pytest.mark.parametrize("name", ["slots", "closure", "partial", "weak"])
def test_a_collate_function_refers_to_the_new_loader(name):
    old = REBUILT[name]()
    new = update_dataloader(old, [1])
    new.offset = 200
    assert batches(new) == [[201]]
    assert batches(old)[0] == [100, 101, 102, 103]


@pytest.mark.parametrize("name", ["stock", "renamed", "cached length"])
def test_later_attributes_survive_and_are_not_shared(name):
    old = captured(REBUILT[name])
    old.notes = {"seen": [1]}
    new = update_dataloader(old, ORDER)
    new.notes["seen"].append(2)
    assert (old.notes, new.notes) == ({"seen": [1]}, {"seen": [1, 2]})


def test_a_random_split_in_the_constructor_stays():
    with replace_dataloader_init_method():

        class Splits(DataLoader):
            def __init__(self, data):
                super().__init__(random_split(data, [50, 50])[0], 10)
                self.steps = 3 * len(self)

        old = Splits(range(100))
    new = update_dataloader(old, range(20))
    assert batches(new) == batches(old)[:2]
    assert (old.steps, new.steps) == (15, 6)


@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader(DATA, 4, drop_last=True),
        lambda: DataLoader(DATA, batch_sampler=BatchSampler(DATA, 4, True)),
        lambda: DataLoader(DATA, batch_sampler=zoo.Chunks(4, zoo.sequential(), drop_last=True)),
        lambda: DataLoader(Counting(0, 11), 4, drop_last=True),
    ],
)
def test_only_predict_mode_keeps_the_last_batch(make):
    old = make()
    assert flat(batches(update_dataloader(old, mode="predict"))) == DATA
    assert flat(batches(update_dataloader(old, mode="test"))) == flat(batches(old)) == DATA[:8]
    assert update_dataloader(old, mode="predict").batch_size == old.batch_size


def test_rebuilding_uses_no_random_numbers():
    def first_epoch(name, rebuild):
        seed_all(1)
        sampler = RandomSampler(DATA, generator=torch.Generator().manual_seed(5))
        loader = rebuild(sampler)
        return noise(), flat([found(name, batch) for batch in loader])

    expected = first_epoch("stock", lambda sampler: DataLoader(DATA, 4, sampler=sampler))
    for name in ("own iter", "cached length", "no parent"):
        seen = first_epoch(name, lambda s, name=name: update_dataloader(captured(REBUILT[name]), s, "train"))
        assert seen == expected


@pytest.mark.parametrize("name", ["stock", "deep", "spent generator and array", "precomputed"])
def test_captured_and_rebuilt_loaders_pickle_and_copy(name):
    old = captured(REBUILT[name])
    for loader in (old, update_dataloader(old, ORDER, "predict")):
        assert batches(pickle.loads(pickle.dumps(loader))) == batches(copy.deepcopy(loader)) == batches(loader)


def test_running_stage_is_a_mode():
    from pytorch_lightning.trainer.states import RunningStage

    loader = update_dataloader(DataLoader(DATA, 4), mode=RunningStage.PREDICTING)
    assert isinstance(loader.batch_sampler, IndexBatchSamplerWrapper)


@pytest.mark.parametrize(
    ("loader", "sampler", "mode", "kind", "words"),
    [
        (DATA, None, None, TypeError, "neither a DataLoader"),
        (DataLoader(DATA), None, "eval", ValueError, "Unknown mode 'eval'"),
        (DataLoader(DATA), "predict", None, TypeError, "order of the arguments"),
        (DataLoader(Counting(0, 3)), ORDER, None, TypeError, "IterableDataset.*distribute"),
        (DataLoader(DATA, batch_sampler=[[0], [1]]), ORDER, None, TypeError, "no single sampler.*distribute"),
        (zoo.IgnoresSampler(DATA), SubsetRandomSampler(ORDER), None, TypeError, "without reading the sampler"),
    ],
)
def test_bad_input_is_refused_and_the_loader_is_untouched(loader, sampler, mode, kind, words):
    before = dict(getattr(loader, "__dict__", {}))
    with pytest.raises(kind, match=words) as error:
        update_dataloader(loader, sampler, mode)
    assert isinstance(error.value, ReloaderError)
    assert getattr(loader, "__dict__", {}) == before


def test_a_loader_that_repeats_batches_takes_a_sampler_but_is_not_tracked():
    loader = import_library("monai.data").ThreadDataLoader(DATA, batch_size=4, repeats=2)
    assert batches(update_dataloader(loader, [3, 1])) == [[3, 1], [3, 1]]
    with pytest.raises(ReloaderError, match="indices are unknown"):
        update_dataloader(loader, mode="predict")


def test_a_warm_third_party_cache_is_refused():
    loader = zoo.used(import_library("torch_geometric.loader").CachedLoader(DataLoader(DATA, 4)))
    with pytest.raises(ReloaderError, match="without reading the sampler"):
        update_dataloader(loader, ORDER)


class Made(BatchSampler):
    def __init__(self, sampler, size, drop_last):
        super().__init__(sampler, size, drop_last)
        self.made = list(super().__iter__())

    def __iter__(self):
        return iter(self.made)


class TwoSources:
    def __init__(self):
        self.parts = [BatchSampler(range(6), 4, True), BatchSampler(range(6, 11), 4, True)]

    def __iter__(self):
        return (batch for part in self.parts for batch in part)


@pytest.mark.parametrize("make", [lambda: Made(range(11), 4, True), TwoSources])
def test_predict_mode_reaches_drop_last_inside_batch_samplers(make):
    old = captured(lambda: DataLoader(DATA, batch_sampler=make()))
    assert flat(batches(update_dataloader(old, mode="predict"))) == DATA
    assert len(flat(batches(old))) == 8


def test_a_value_read_from_kwargs_follows_the_sampler():
    class Counts(DataLoader):
        def __init__(self, **options):
            super().__init__(DATA, **options)
            self.count = len(options["sampler"])

    assert update_dataloader(captured(lambda: Counts(sampler=range(9))), ORDER).count == 6


def test_a_loader_that_changes_and_reorders_its_batches_is_not_tracked():
    class Swaps(DataLoader):
        def __iter__(self):
            made = [batch * 2 for batch in super().__iter__()]
            return iter(made[1::2] + made[::2])

    with pytest.raises(ReloaderError, match="reorders"):
        update_dataloader(Swaps(DATA), mode="predict")


class Stops(DataLoader):
    def __iter__(self):
        return itertools.islice(super().__iter__(), 200)


def test_a_loader_that_drops_batches_only_late_is_refused_before_it_does_and_works_as_advised():
    loader = update_dataloader(Stops(range(201)), mode="predict")
    for _ in range(2):
        with pytest.raises(ReloaderError, match=r"turns 201 batches.*into 200.*presharded=False"):
            list(itertools.islice(loader, 65))
    assert flat(batches(distribute(Stops(range(201)), "predict", presharded=False))) == list(range(200))


@pytest.mark.parametrize("name", ["own iter", "by hand", "endless", "wrapper", "cached length"])
def test_a_long_pass_of_a_healthy_loader_is_tracked_and_uses_no_random_numbers(name):
    order = DATA * 30
    loader = update_dataloader(captured(REBUILT[name]), order, "predict")
    remaining = iter(loader)
    seen = [next(remaining)]
    seed_all(1)
    seen += remaining
    after = noise()
    seed_all(1)
    assert after == noise()
    assert flat([found(name, batch) for batch in seen]) == flat(tracked(loader)) == order


def test_a_loader_that_is_still_to_be_tried_at_length_pickles():
    loader = pickle.loads(pickle.dumps(update_dataloader(Stops(range(200)), mode="predict")))
    assert flat(batches(loader)) == list(range(200))


def test_the_loaders_own_sampler_keeps_its_order_and_predicting_keeps_batches_in_order():
    old = DataLoader(DATA, batch_sampler=BatchSampler(ORDER, 4, False))
    old.in_order = False
    new = update_dataloader(old, old.sampler, "predict")
    assert flat(batches(new)) == ORDER and not old.in_order
    assert new.in_order == hasattr(DataLoader(DATA), "in_order")


def test_batches_of_one_without_batching_are_tracked_on_the_sampler():
    new = update_dataloader(DataLoader(DATA, None), ORDER, "predict")
    assert list(new) == flat(new.sampler.seen_batch_indices) == ORDER
