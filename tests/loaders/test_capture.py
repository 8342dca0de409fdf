import gc
import threading
import weakref

import pytest
from torch.utils.data import BatchSampler, DataLoader

from reloader import ReloaderError, replace_dataloader_init_method, update_dataloader
from tests.zoo import DATA, CachedLength, Precomputed, Renamed

CLASSES = (DataLoader, BatchSampler, CachedLength, Precomputed, Renamed)


def was_captured(loader):
    try:
        return len(update_dataloader(loader, [0])) == 1
    except ReloaderError:
        return False


def test_classes_are_left_as_they_were_after_nesting_and_an_exception():
    before = [dict(vars(cls)) for cls in CLASSES]
    with pytest.raises(KeyError), replace_dataloader_init_method():
        with replace_dataloader_init_method():

            class Inside(CachedLength):
                def __init__(self):
                    super().__init__(DATA)

        assert was_captured(Inside())
        raise KeyError
    assert [dict(vars(cls)) for cls in CLASSES] == before
    assert not hasattr(Inside.__init__, "__wrapped__")
    assert not was_captured(Inside())


def test_it_works_as_a_decorator_more_than_once():
    make = replace_dataloader_init_method()(lambda: CachedLength(DATA))
    assert was_captured(make()) and was_captured(make())


def test_each_thread_records_only_its_own_loaders():
    before, barrier, made = dict(vars(CachedLength)), threading.Barrier(3, timeout=20), {}

    def build(name):
        barrier.wait()
        made[name] = CachedLength(DATA)
        barrier.wait()

    threads = [threading.Thread(target=replace_dataloader_init_method()(build), args=[name]) for name in "ab"]
    for thread in threads:
        thread.start()
    build("outside")
    for thread in threads:
        thread.join()
    assert {name: was_captured(loader) for name, loader in made.items()} == {"a": True, "b": True, "outside": False}
    assert dict(vars(CachedLength)) == before


def test_a_loader_and_its_dataset_die_without_the_cycle_collector():
    class Data(list):
        pass

    gc.disable()
    try:
        with replace_dataloader_init_method():
            loader = Renamed(Data(DATA), 4)
            references = weakref.ref(loader), weakref.ref(loader.dataset)
            del loader
            assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize("ours_outside", [True, False])
def test_it_coexists_with_lightnings_patching(ours_outside):
    from lightning_fabric.utilities.data import _replace_dunder_methods

    before = [vars(cls)["__init__"] for cls in CLASSES]
    outer, inner = (replace_dataloader_init_method(), _replace_dunder_methods(DataLoader, "dataset"))[
        :: 1 if ours_outside else -1
    ]
    with outer, inner:
        loader = CachedLength(DATA)
        assert was_captured(loader)
    assert was_captured(loader)
    assert [vars(cls)["__init__"] for cls in CLASSES] == before
