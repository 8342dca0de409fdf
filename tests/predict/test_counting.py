"""`predict` gives a row for each sample or refuses, and a batch's size is its number of samples."""

import contextlib
import dataclasses

import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, SequentialSampler

from reloader import ReloaderError, extract_batch_size, predict, register_batch_type, replace_dataloader_init_method
from tests.libraries import checks
from tests.support import import_library, on_ranks

N = 10
DATA = list(range(N))


class Request:
    """The key of a whole batch. Nothing on the outside says how many samples it holds."""

    def __init__(self, numbers):
        self.numbers = numbers


class SizedRequest(Request):
    def __len__(self):
        return len(self.numbers)

    def __iter__(self):
        return iter(self.numbers)


@dataclasses.dataclass
class RequestAsDataclass:
    numbers: list


class Answers:
    def __getitem__(self, request):
        return torch.tensor(request.numbers)


@pytest.mark.parametrize("cls", [Request, SizedRequest, RequestAsDataclass])
@pytest.mark.parametrize("groups", [[[0, 1, 2], [3, 4, 5]], [[0], [1, 2, 3], [4, 5]]], ids=["equal", "unequal"])
def test_a_key_that_holds_several_samples_gives_a_row_for_each_or_is_refused(cls, groups):
    loader = DataLoader(Answers(), batch_size=None, sampler=[cls(group) for group in groups])
    with checks.right_or_refused():
        result = checks.predicted(loader)
        assert len(result) == 6
        assert result.outputs.tolist() == [0, 1, 2, 3, 4, 5]


def test_a_slice_as_key_gives_a_row_for_each_sample_or_is_refused():
    loader = DataLoader(torch.arange(N), batch_size=None, sampler=[slice(0, 5), slice(5, N)])
    with checks.right_or_refused():
        assert checks.predicted(loader).outputs.tolist() == DATA


def test_a_list_of_indices_as_key_gives_a_row_for_each_sample():
    batches = BatchSampler(SequentialSampler(DATA), 4, drop_last=False)
    checks.check_predicts(DataLoader(torch.arange(N), batch_size=None, sampler=batches), DATA)


@pytest.mark.parametrize("keys", [[0, 1], ["cat", "dog"]], ids=["numbers", "names"])
def test_a_key_of_one_sample_gives_one_row(keys):
    samples = dict(zip(keys, torch.arange(6).view(2, 3)))
    result = predict(lambda sample: sample, DataLoader(samples, batch_size=None, sampler=keys))
    assert result.outputs.tolist() == [[0, 1, 2], [3, 4, 5]]


class Chunks:
    def __init__(self, sampler, whole_batches_only):
        self.sampler = sampler
        self.whole_batches_only = whole_batches_only

    def __iter__(self):
        return iter(BatchSampler(self.sampler, 4, self.whole_batches_only))

    def __len__(self):
        return len(BatchSampler(self.sampler, 4, self.whole_batches_only))


class CountsInItsConstructor(BatchSampler):
    def __init__(self, sampler, drop_last):
        super().__init__(sampler, 4, drop_last)
        self.steps = super().__len__()

    def __iter__(self):
        order = list(self.sampler)
        return (order[4 * step : 4 * step + 4] for step in range(self.steps))

    def __len__(self):
        return self.steps


class BatchesInItsConstructor:
    def __init__(self, size, drop_last):
        self.drop_last = drop_last
        self.batches = list(BatchSampler(range(size), 4, drop_last))

    def __iter__(self):
        return iter(self.batches)

    def __len__(self):
        return len(self.batches)


class SkipsShortBatches(DataLoader):
    def __init__(self, data, skip):
        super().__init__(data, batch_size=4)
        self.skip = skip

    def __iter__(self):
        for batch in super().__iter__():
            if len(batch) == self.batch_size or not self.skip:
                yield batch


class Foreign:
    """A loader that owes nothing to torch's."""

    def __init__(self, dataset, drop_last):
        self.dataset = dataset
        self.batch_size = 4
        self.drop_last = drop_last

    def __len__(self):
        return len(BatchSampler(self.dataset, self.batch_size, self.drop_last))

    def __iter__(self):
        return map(torch.tensor, BatchSampler(self.dataset, self.batch_size, self.drop_last))


def with_another_name(data, drop):
    return DataLoader(data, batch_sampler=Chunks(SequentialSampler(data), drop))


def counted_in_a_constructor(data, drop):
    return DataLoader(data, batch_sampler=CountsInItsConstructor(SequentialSampler(data), drop))


def batched_in_a_constructor(data, drop):
    return DataLoader(data, batch_sampler=BatchesInItsConstructor(len(data), drop))


every_dropping_loader = pytest.mark.parametrize(
    "make", [with_another_name, counted_in_a_constructor, batched_in_a_constructor, SkipsShortBatches, Foreign]
)


@every_dropping_loader
@pytest.mark.parametrize("block", [contextlib.nullcontext, replace_dataloader_init_method], ids=["outside", "inside"])
@pytest.mark.parametrize("size", [N, 50], ids=["short", "long"])
def test_a_hidden_drop_last_loses_no_row_or_is_refused(make, block, size):
    with block():
        loader = make(list(range(size)), True)
    with checks.right_or_refused():
        checks.check_predicts(loader, range(size))


@every_dropping_loader
def test_the_same_loader_predicts_once_its_flag_is_off(make):
    checks.check_predicts(make(DATA, False), DATA)


@pytest.mark.parametrize("make", [with_another_name, Foreign])
def test_a_hidden_drop_last_that_drops_nothing_is_not_refused(make):
    checks.check_predicts(make(list(range(12)), True), range(12))


def test_a_sampler_that_picks_some_samples_is_not_taken_for_a_loss():
    result = checks.predicted(DataLoader(DATA, batch_size=2, sampler=[7, 1, 4], drop_last=True))
    assert result.outputs.tolist() == [1, 4, 7]


def test_a_hidden_drop_last_has_the_same_outcome_on_every_rank():
    def outcome(rank):
        try:
            return checks.predicted(with_another_name(DATA, True)).outputs.tolist()
        except ReloaderError:
            return "refused"

    assert on_ranks(2, outcome) in ([DATA, DATA], ["refused", "refused"])


class MovesInPlace:
    def __init__(self, samples):
        self.values = torch.tensor(samples)
        self.device = None

    def to(self, device, **options):
        self.device = torch.device(device)


class MovesACopy(MovesInPlace):
    def to(self, device, **options):
        moved = MovesACopy(self.values.tolist())
        moved.device = torch.device(device)
        return moved


PLACES = {
    "the batch itself": (lambda item: item, lambda batch: batch),
    "in a dict": (lambda item: {"item": item}, lambda batch: batch["item"]),
    "in a tuple": (lambda item: (item, "label"), lambda batch: batch[0]),
}


@pytest.mark.parametrize("cls", [MovesInPlace, MovesACopy])
@pytest.mark.parametrize(("pack", "unpack"), PLACES.values(), ids=PLACES)
def test_the_model_gets_the_moved_item_whatever_its_to_returns(cls, pack, unpack):
    def model(batch):
        item = unpack(batch)
        assert item.device == torch.device("cpu")
        return item.values

    loader = DataLoader(DATA, batch_size=4, collate_fn=lambda samples: pack(cls(samples)))
    assert predict(model, loader, device="cpu").outputs.tolist() == DATA


def four_rows():
    return {"ids": torch.zeros(4, 7), "mask": torch.zeros(4, 7)}


VIEWS = {
    "list of two": lambda: [four_rows(), four_rows()],
    "tuple of two": lambda: (four_rows(), four_rows()),
    "list of three": lambda: [four_rows(), four_rows(), four_rows()],
    "in a dict": lambda: {"views": [four_rows(), four_rows()]},
}


@pytest.mark.parametrize("make", VIEWS.values(), ids=VIEWS)
def test_several_dicts_of_four_rows_are_four_samples_or_refused(make):
    with checks.right_or_refused():
        assert extract_batch_size(make()) == 4


def test_a_label_beside_the_dicts_settles_their_size():
    assert extract_batch_size([four_rows(), four_rows(), torch.zeros(4)]) == 4


def test_dicts_of_different_sizes_are_one_sample_each():
    assert extract_batch_size([{"boxes": torch.zeros(count, 4)} for count in (3, 5)]) == 2


def graph(**attributes):
    ring = torch.stack([torch.arange(9), torch.arange(9).roll(1)])
    return import_library("torch_geometric.data").Data(x=torch.zeros(9, 2), edge_index=ring, **attributes)


def link_batch():
    """What `LinkNeighborLoader` gives for four links. The loader itself needs a compiled extension."""
    return graph(input_id=torch.arange(4), edge_label_index=torch.zeros(2, 4).long(), edge_label=torch.ones(4))


def triplet_batch():
    ends = torch.arange(4)
    return graph(input_id=torch.arange(4), src_index=ends, dst_pos_index=ends, dst_neg_index=ends)


def node_batch():
    return graph(input_id=torch.arange(4), batch_size=4)


@pytest.mark.parametrize("make", [link_batch, triplet_batch, node_batch])
def test_a_subgraph_sampled_for_four_inputs_is_four_samples_or_refused(make):
    batch = make()
    try:
        assert extract_batch_size(batch) == 4
    except ReloaderError:

        class Sampled(type(batch)):  # a class of its own, because a registration lasts for the whole process
            pass

        register_batch_type(Sampled, lambda sampled: len(sampled.input_id))
        assert extract_batch_size(Sampled(**batch.to_dict())) == 4


def test_a_batch_of_graphs_with_labelled_links_counts_graphs():
    graphs = [graph(edge_label=torch.ones(9)) for _ in range(3)]
    assert extract_batch_size(import_library("torch_geometric.data").Batch.from_data_list(graphs)) == 3
