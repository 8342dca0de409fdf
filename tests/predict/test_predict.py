import dataclasses
import pickle
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from reloader import ReloaderError, distribute, predict, replace_dataloader_init_method
from tests import zoo
from tests.sharding.samplers import Shuffling, Uneven
from tests.support import Counting, Noisy, flat, import_library, on_ranks, outcomes, plain, raises_on_all

WORLDS = pytest.mark.parametrize("world", [1, 2, 3])
ELEVEN = list(range(11))


def same(batch):
    return batch


class Slow:
    def __len__(self):
        return 11

    def __getitem__(self, index):
        time.sleep(0.03 * (index < 3))
        return index


def out_of_order():
    loader = DataLoader(Slow(), 1, num_workers=2)
    loader.in_order = False
    return loader


@WORLDS
def test_each_output_once_in_dataset_order(world):
    def main(rank):
        loaders = {
            "shuffled": DataLoader(ELEVEN, 4, True, drop_last=True),
            "custom": DataLoader(ELEVEN, 2, sampler=Shuffling(11)),
            "batch sampler": DataLoader(ELEVEN, batch_sampler=Uneven(Shuffling(11))),
            "dropping batch sampler": DataLoader(ELEVEN, batch_sampler=zoo.Chunks(4, Shuffling(11), True)),
            "unbatched": DataLoader(torch.arange(11), None, True),
            "out of order": out_of_order(),
            "sampler": DataLoader(ELEVEN, 2, sampler=DistributedSampler(ELEVEN)),
            "sharded": distribute(DataLoader(ELEVEN, 4, True, drop_last=True), "train"),
            "stream": distribute(DataLoader(Counting(0, 11), 2, drop_last=True), "test", presharded=False),
            "batches": distribute(torch.arange(11).split(3), "predict", presharded=False),
            "presharded": distribute(DataLoader(ELEVEN, 2, sampler=ELEVEN[rank::world]), "test", presharded=True),
        }
        return {name: plain([result.outputs, result.indices]) for name, result in predict(same, loaders).items()}

    for results in on_ranks(world, main):
        assert results == {name: [ELEVEN, ELEVEN] for name in results}


@pytest.mark.parametrize("name", [*zoo.REBUILT, *zoo.WHOLE_BATCHES])
def test_every_kind_of_loader_predicts(name):
    with replace_dataloader_init_method():
        loader = {**zoo.REBUILT, **zoo.WHOLE_BATCHES}[name]()
    assert flat(predict(lambda batch: zoo.found(name, batch), loader).outputs) == ELEVEN


@WORLDS
def test_few_repeated_and_named_samples(world):
    def main(rank):
        named = DataLoader({"b": 1, "a": 2, "c": 3}, 2, sampler=["b", "c", "a"])
        uneven = distribute(DataLoader(Counting(*[(0, 0), (0, 3), (3, 4)][rank]), 2), "test", presharded=True)
        loaders = [DataLoader([7], 4), DataLoader(ELEVEN, 2, sampler=[5, 1, 5]), named, DataLoader([]), uneven]
        return [plain([result.outputs, result.indices]) for result in predict(same, loaders)]

    stream = [[None, []], [[0, 1, 2]] * 2, [[0, 1, 3, 2], [0, 1, 2, 3]]][world - 1]
    expected = [[[7], [0]], [[1, 5, 5]] * 2, [[1, 3, 2], ["b", "c", "a"]], [None, []], stream]
    assert on_ranks(world, main) == [expected] * world


@dataclasses.dataclass
class Detected:
    boxes: list
    name: list
    padded: torch.Tensor
    extra: None = None


def detect(numbers):
    boxes = [{"at": torch.full((n, 4), n), "count": n} for n in numbers.tolist()]
    return Detected(boxes, [f"image {n}" for n in numbers], numbers[:, None].repeat(1, 1 + max(numbers)))


@WORLDS
def test_records_strings_and_ragged_tensors_stay_intact_on_dst(world):
    *others, result = on_ranks(world, lambda _: predict(detect, DataLoader(range(5), 2), dst=world - 1))
    assert others == [None] * (world - 1) and len(result) == 5
    for n, row in enumerate(result):
        assert plain(row.boxes) == {"at": [[n] * 4] * n, "count": n} == plain(result[n].boxes)
        assert (row.name, row.extra, set(row.padded.tolist())) == (f"image {n}", None, {n})


class Communicating(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Dropout())

    def forward(self, batch):
        assert torch.is_inference_mode_enabled()
        if dist.is_initialized():
            dist.all_reduce(torch.ones(1))
            dist.all_gather([torch.ones(1) for _ in range(dist.get_world_size())], torch.ones(1))
        return self.layers(batch[0])


@WORLDS
@pytest.mark.parametrize(("size", "batch"), [(7, 1), (1, 4), (11, 4)])
def test_a_ddp_model_that_communicates_stays_in_step(world, size, batch):
    loader = DataLoader(TensorDataset(torch.randn(size, 2)), batch)
    expected = Communicating().eval().layers(loader.dataset.tensors[0]).detach()
    results = on_ranks(world, lambda _: predict(nn.parallel.DistributedDataParallel(Communicating()), loader).outputs)
    torch.testing.assert_close(results, [expected] * world)


def test_a_fully_sharded_model_predicts_resumes_on_other_ranks_and_still_trains():
    fsdp = import_library("torch.distributed.fsdp")
    model, x = nn.Sequential(nn.Linear(2, 4), nn.Linear(4, 3)), torch.randn(7, 2)

    def main(rank):
        mesh = dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
        for part in (model[0], model):
            fsdp.fully_shard(part, mesh=mesh)
        outputs = predict(model, DataLoader(x), out="out", resume=True).outputs
        model(x).sum().backward()
        return outputs

    torch.testing.assert_close(on_ranks(2, main) + on_ranks(3, main), [model(x).detach()] * 5)


def test_modes_come_back_and_the_result_is_the_callers_own():
    model, buffer = Communicating(), torch.zeros(2, 3)
    model.layers[1].eval()
    loader = DataLoader(TensorDataset(torch.randn(4, 2)), 2)
    result = predict(model, loader, step=lambda model, batch: buffer.copy_(model(batch)))
    assert torch.equal(result.outputs, predict(model, loader).outputs)
    assert not result.outputs.is_inference()
    with pytest.raises(ZeroDivisionError):
        predict(model, loader, step=lambda model, batch: 1 / 0)
    assert [layer.training for layer in (model, *model.layers)] == [True, True, False, True]


def test_batches_move_to_the_modules_device():
    def devices(model, batch):
        return [batch["x"][0].device.type] * 2

    loader = DataLoader([{"x": (1, "a")}] * 2, 2)
    assert predict(nn.Linear(1, 1, device="meta"), loader, step=devices).outputs == ["meta"] * 2
    assert predict(None, loader, step=devices, device="meta").outputs == ["meta"] * 2


def test_a_lightning_modules_step_and_hooks_are_called():
    import pytorch_lightning as pl

    calls = []

    class Module(pl.LightningModule):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch + 10

        def predict_step(self, batch, batch_idx, dataloader_idx=0):
            return batch + 100 * batch_idx + 1000 * dataloader_idx

    for name in ("start", "epoch_start", "batch_start", "batch_end", "epoch_end", "end"):
        setattr(Module, f"on_predict_{name}", lambda *_, name=name: calls.append(name))
    results = predict(Module(), [DataLoader(range(2)), DataLoader([5])])
    assert [result.outputs.tolist() for result in results] == [[10, 111], [1015]]
    assert calls == ["start", "epoch_start", *["batch_start", "batch_end"] * 3, "epoch_end", "end"]


@WORLDS
@pytest.mark.parametrize("as_function", [True, False])
def test_sort_by_batches_like_costs_and_keeps_the_order(world, as_function):
    texts = ["x" * length for length in np.random.permutation(24)]

    def main(rank):
        sort_by = len if as_function else torch.tensor([len(text) for text in texts])
        step = lambda batch: (list(batch), [max(map(len, batch)) - len(text) for text in batch])  # noqa: E731
        return predict(step, DataLoader(texts, 2, sampler=Shuffling(24)), sort_by=sort_by).outputs

    for returned, padding in on_ranks(world, main):
        assert returned == texts and max(padding) == 1


@WORLDS
def test_limit_batches_and_random_numbers_do_not_depend_on_the_ranks(world):
    def main(rank):
        stream = distribute(DataLoader(Counting(0, 99), 2), "predict", presharded=False)
        limited = predict(same, [DataLoader(range(99), 2), stream], limit_batches=3)
        return [
            plain(r.outputs) for r in (*limited, predict(same, distribute(DataLoader(Noisy(12), 2), "test", seed=1)))
        ]

    assert on_ranks(world, main) == [[[*range(6)], [*range(6)], main(0)[2]]] * world


def test_it_starts_the_process_group_and_lets_one_rank_work_alone():
    def main(rank):
        alone = rank or len(predict(same, distribute(DataLoader(ELEVEN), "predict", rank=0, world_size=1)))
        return alone, len(predict(same, DataLoader(ELEVEN))), dist.get_world_size()

    assert on_ranks(2, main, group=False) == [(11, 11, 2), (1, 11, 2)]


@pytest.mark.parametrize(
    ("step", "options", "words"),
    [
        (lambda rank, x: {"loss": x.sum() if rank else x}, {}, "output['loss'] is a 0-d tensor"),
        (lambda rank, x: {"y": x[: 1 + rank]}, {}, "output['y'] has length 1"),
        (lambda rank, x: {"y": x.float() if rank else x}, {}, "output['y'] is tensor torch.float32 on rank 1"),
        (lambda rank, x: {"y": x.float() if x[0] == 6 else x}, {}, "output['y'] is tensor torch.float32 in batch 1"),
        (lambda rank, x: x, {"sort_by": [1, 2]}, "sort_by has 2 costs"),
        (lambda rank, x: x, {"sort_by": str}, "one number a sample"),
        (lambda rank, x: x, {"dst": 2}, "not a rank"),
        (lambda rank, x: x, {"resume": True}, "needs out="),
        (lambda rank, x: x, {"limit_batches": 0.5}, "whole number"),
    ],
)
def test_bad_input_raises_on_every_rank_long_before_the_end(step, options, words):
    def main(rank):
        loader = DataLoader(range(2000), 2)
        return predict(lambda batch: (time.sleep(0.1), step(rank, batch))[1], loader, **options)

    raises_on_all(2, main, words, timeout=20)


def test_an_exception_on_one_rank_raises_on_all():
    first, second = outcomes(2, lambda rank: predict(lambda x: [1 / (int(x) - 9)], DataLoader(ELEVEN)))
    assert isinstance(second, ZeroDivisionError)
    assert isinstance(first, ReloaderError) and "Rank 1 failed: ZeroDivisionError" in str(first)


def test_a_rank_raises_at_once_while_the_other_waits_in_the_models_collective():
    def model(batch):
        return [1 / (int(batch) - 3), dist.all_reduce(torch.ones(1))][:1]

    waiting, failed = outcomes(2, lambda rank: predict(model, DataLoader(ELEVEN)), timeout=4)
    assert isinstance(failed, ZeroDivisionError) and isinstance(waiting, (TimeoutError, ReloaderError))


def test_rows_slices_repr_and_progress(capsys, monkeypatch):
    result = predict(lambda x: {"y": x[:, None] * 2, "name": [*map(str, x.tolist())]}, DataLoader(ELEVEN, 4))
    assert not capsys.readouterr().err
    assert repr(result) == "Predictions(11 rows, {'y': int64[11, 1], 'name': list[11] of str})"
    assert plain(pickle.loads(pickle.dumps(result))[-1]) == {"y": [20], "name": "10"}
    assert result[::-5]["name"] == result[[10, 5, 0]].outputs["name"] == ["10", "5", "0"]
    assert result[2:][1:3].indices.tolist() == [3, 4]
    with pytest.raises(IndexError, match="no row 11"):
        result[11]
    with pytest.raises(ReloaderError, match="no output called 'z'"):
        result["z"]
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    predict(same, DataLoader(ELEVEN, 4), progress=False)
    assert not capsys.readouterr().err
    predict(same, DataLoader(ELEVEN, 4))
    assert "3/3" in capsys.readouterr().err


def test_fields_in_a_list_and_rows_that_miss_samples_are_refused():
    with pytest.raises(ReloaderError, match="samples or fields"):
        predict(same, DataLoader([(n, str(n)) for n in range(4)], 2))
    with pytest.raises(ReloaderError, match="length 1 in a batch of 2"):
        predict(lambda batch: batch.sum()[None], iter(torch.ones(4).split(2)))


def test_a_batch_keeps_its_class_on_the_way_to_a_device():
    class Attributes(dict):
        x = property(lambda self: self["x"])

    loader = DataLoader(ELEVEN, 4, collate_fn=lambda numbers: Attributes(x=torch.tensor(numbers)))
    assert predict(lambda batch: batch.x, loader, device="cpu").outputs.tolist() == ELEVEN


@pytest.mark.parametrize("samples", [torch.ones(3, 2), ["ab", "cd"]])
def test_samples_without_a_loader_are_refused(samples):
    with pytest.raises(ReloaderError, match="Put it in a DataLoader"):
        predict(same, samples)
