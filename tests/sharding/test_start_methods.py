"""Loaders whose workers get the loader itself by pickle, as under `forkserver`, Python's default start method."""

import pickle

import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

from reloader import ReloaderError, Shards, distribute, predict, replace_dataloader_init_method, update_dataloader
from tests.sharding.samplers import Shuffling
from tests.support import Counting, batches, flat, import_library, on_ranks

SIZE = 12


class WithBoundMethods(DataLoader):
    def __init__(self, dataset, bound_names, **options):
        methods = {"collate_fn": self.collate, "worker_init_fn": self.initialize_worker}
        options |= {name: methods[name] for name in bound_names}
        super().__init__(dataset, 2, num_workers=2, multiprocessing_context="forkserver", **options)

    def collate(self, samples):
        return torch.tensor(samples)

    def initialize_worker(self, worker_id):
        assert self.batch_size == 2


class WithOwnIteration(WithBoundMethods):
    def __iter__(self):
        yield from super().__iter__()


class CollatesItsLength(WithBoundMethods):
    def collate(self, samples):
        return len(self)


SOURCES = {
    "shuffled": lambda: (range(SIZE), {"shuffle": True}),
    "custom sampler": lambda: (range(SIZE), {"sampler": Shuffling(SIZE)}),
    "persistent": lambda: (range(SIZE), {"persistent_workers": True}),
    "stream": lambda: (Counting(0, SIZE), {}),
    "persistent stream": lambda: (Counting(0, SIZE), {"persistent_workers": True}),
    "shards": lambda: (Shards([range(6), range(6, SIZE)]), {}),
}


@pytest.mark.parametrize("bound_name", ["collate_fn", "worker_init_fn"])
@pytest.mark.parametrize("loader_class", [WithBoundMethods, WithOwnIteration])
@pytest.mark.parametrize("source", SOURCES)
def test_loader_with_a_bound_method_trains_resumes_and_predicts(source, loader_class, bound_name):
    def make_loader():
        dataset, options = SOURCES[source]()
        with replace_dataloader_init_method():
            return loader_class(dataset, [bound_name], **options)

    loader = distribute(make_loader(), "train")
    assert sorted(flat(batches(loader))) == list(range(SIZE))
    steps = [(batch.tolist(), loader.state_dict()) for batch in loader]
    resumed = distribute(make_loader(), "train")
    resumed.load_state_dict(steps[1][1])
    assert batches(resumed) == [batch for batch, _ in steps[2:]]
    assert sorted(predict(lambda batch: batch, make_loader()).outputs.tolist()) == list(range(SIZE))


@pytest.mark.parametrize("loader_class", [WithBoundMethods, WithOwnIteration])
def test_rebuilt_loader_with_bound_methods_tracks_its_indices(loader_class):
    loader = loader_class(range(200), ["collate_fn", "worker_init_fn"])
    rebuilt = update_dataloader(loader, range(199, -1, -1), mode="predict")
    assert batches(rebuilt) == rebuilt.batch_sampler.seen_batch_indices
    assert flat(batches(rebuilt)) == list(range(199, -1, -1))


def test_loader_has_the_length_of_its_partition_in_a_worker():
    loader = distribute(CollatesItsLength(range(SIZE), ["collate_fn"]), "train", rank=0, world_size=2)
    assert list(loader) == [3, 3, 3]


class DataModule(pl.LightningDataModule):
    """Workers get it with its `collate` method, and with it the loader and any Trainer that it holds."""

    def __init__(self, source):
        super().__init__()
        dataset, options = SOURCES[source]()
        loader = DataLoader(dataset, 2, num_workers=1, collate_fn=self.collate, **options)
        self.loader = distribute(loader, "train")

    def collate(self, samples):
        return torch.tensor(samples)

    def train_dataloader(self):
        return self.loader

    def val_dataloader(self):
        return distribute(DataLoader(range(4), 2, num_workers=1, collate_fn=self.collate), "validate")


class RecordingModule(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.sample_ids = []

    def training_step(self, batch):
        self.sample_ids += batch.tolist()
        return self.weight * batch.sum()

    def validation_step(self, batch):
        self.log("total", batch.sum().float())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


@pytest.mark.parametrize("source", SOURCES)
def test_loader_whose_owner_collates_gives_whole_epochs(source):
    loader = DataModule(source).loader
    assert [sorted(flat(batches(loader))) for _ in range(2)] == [list(range(SIZE))] * 2


@pytest.mark.parametrize("source", ["shuffled", "persistent", "stream", "shards"])
def test_trainer_fits_a_data_module_that_collates(source):
    module = RecordingModule()
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    pl.Trainer(max_epochs=2, val_check_interval=3, **options).fit(module, datamodule=DataModule(source))
    assert sorted(module.sample_ids) == sorted([*range(SIZE)] * 2)


def test_pickled_iterator_raises_and_the_original_continues():
    iterator = iter(distribute(DataLoader(range(4)), "train"))
    next(iterator)
    with pytest.raises(ReloaderError, match="cannot continue its epoch"):
        next(pickle.loads(pickle.dumps(iterator)))
    assert flat(batches(iterator)) == [1, 2, 3]


def test_pyg_node_loader_predicts_on_two_ranks():
    geometric = import_library("torch_geometric")

    def main(rank):
        graph = geometric.data.Data(id=torch.arange(SIZE), edge_index=torch.zeros(2, 0).long(), num_nodes=SIZE)
        loader = geometric.loader.RandomNodeLoader(graph, 4, num_workers=1, multiprocessing_context="forkserver")
        return predict(lambda batch: batch.id, loader).outputs.tolist()

    assert on_ranks(2, main) == [list(range(SIZE))] * 2
