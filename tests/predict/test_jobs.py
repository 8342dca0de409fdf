"""`predict` with models that sample, collators that drop or sort, and jobs that are killed."""

import dataclasses
import errno
import functools
import os
import pathlib
import random
import re
import signal
import types

import filelock
import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, default_collate

from reloader import ReloaderError, distribute, load_predictions, predict
from reloader._outputs import collector
from reloader._outputs.storage import parts
from reloader._predict import transfers
from tests import simgpu
from tests.ranks.harness import TIMEOUT
from tests.ranks.test_devices import on_gpus
from tests.support import import_library, noise, on_ranks, outcomes, plain, raises_on_all
from tests.training.loaders import make

OUT = pathlib.Path("out")
KINDS = ["indexed", "batch sampler", "stream", "shards"]


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(collector, "_PART_BYTES", 200)


def sampling(batch):
    return {"id": batch, "draw": torch.rand(len(batch)) + sum(noise())}


class Interrupt(BaseException):
    pass


def stopping(model, after):
    def call(batch):
        calls.append(None)
        if len(calls) > after:
            raise Interrupt
        return model(batch)

    calls = []
    return call


@pytest.mark.parametrize("kind", KINDS)
def test_sampling_is_the_same_on_any_ranks_and_after_a_resume(kind):
    def job(model=sampling, **options):
        return plain(predict(model, make(kind, range(23), 3, "predict"), seed=5, **options).outputs)

    state = torch.get_rng_state(), random.getstate()
    expected = plain(predict(sampling, make(kind, range(23), 3, "predict", seed=1), seed=5).outputs)
    assert torch.equal(state[0], torch.get_rng_state()) and state[1] == random.getstate()
    assert len(set(expected["draw"])) == 23
    assert on_ranks(3, lambda _: job()) == [expected] * 3
    assert all(isinstance(each, BaseException) for each in outcomes(2, lambda _: job(stopping(sampling, 2), out=OUT)))
    assert on_ranks(3, lambda _: job(out=OUT, resume=True)) == [expected] * 3


def test_by_default_each_call_and_each_copy_of_a_prompt_draws_anew():
    def main(rank):
        torch.manual_seed(0)
        return [predict(sampling, DataLoader([0] * 8))["draw"].tolist() for _ in range(2)]

    first, second = on_ranks(4, main)[0]
    assert len(set(first + second)) == 16 and on_ranks(1, main) == [[first, second]]


def interrupted(model, data=range(40)):
    with pytest.raises(Interrupt):
        predict(stopping(model, 6), DataLoader(data, 4), out=OUT)


@pytest.mark.parametrize(
    ("model", "data", "words"),
    [(lambda x: x * 1.1, range(40), "output has other values"), (lambda x: x * 1.0, range(1, 41), "input is another")],
    ids=["other weights", "other data"],
)
@pytest.mark.parametrize("is_complete", [False, True])
def test_a_resume_of_another_job_is_refused_and_leaves_the_rows(model, data, words, is_complete):
    interrupted(lambda x: x * 1.0)
    if is_complete:
        predict(lambda x: x * 1.0, DataLoader(range(40), 4), out=OUT, resume=True)
    before = sorted(OUT.glob("part-*"))
    raises_on_all(2, lambda _: predict(model, DataLoader(data, 4), out=OUT, resume=True), words, timeout=TIMEOUT)
    assert sorted(OUT.glob("part-*")) == before
    assert len(predict(model, DataLoader(data, 4), out=OUT, resume=True, verify=False)) == 40


@pytest.mark.parametrize(
    ("first", "second"),
    [(lambda x: x / 7, lambda x: x / 7 * 1.0002), (lambda x: x + random.SystemRandom().random(),) * 2],
    ids=["rounding", "a generator of its own"],
)
def test_a_resume_is_not_refused_for(first, second):
    interrupted(first)
    assert len(predict(second, DataLoader(range(40), 4), out=OUT, resume=True)) == 40


def test_a_resume_opens_each_stored_part_once_in_all(monkeypatch):
    def load(path, **options):
        with open("opened", "a") as file:
            file.write(f"{path.name}\n")
        return original(path, **options)

    interrupted(lambda x: x)
    stored, original = [path.name for path in OUT.glob("part-*")], torch.load
    monkeypatch.setattr(parts.torch, "load", load)
    on_ranks(3, lambda _: len(predict(lambda x: x, DataLoader(range(40), 4), out=OUT, resume=True)))
    opened = pathlib.Path("opened").read_text().split()
    assert len(stored) > 3 and sum(map(opened.count, stored)) <= len(stored) + 2  # and the one that is checked


def test_sigterm_writes_the_finished_rows_and_then_ends_the_process(monkeypatch):
    def model(batch):
        if batch[0] == 900:
            os.kill(os.getpid(), signal.SIGTERM)
        return batch

    monkeypatch.setattr(collector, "_PART_BYTES", 1 << 30)
    (result,) = outcomes(1, lambda _: predict(model, DataLoader(range(1000), 10), out=OUT))
    assert isinstance(result, ChildProcessError)
    assert sum(len(torch.load(part)["keys"]) for part in OUT.glob("part-*")) == 900


def test_a_sigterm_handler_of_the_users_still_decides():
    def main(rank):
        signal.signal(signal.SIGTERM, handler := lambda *_: calls.append(None))
        calls = []
        result = predict(
            lambda x: (x[0] == 8 and signal.raise_signal(signal.SIGTERM), x)[1], DataLoader(range(20), 4), out=OUT
        )
        return len(calls), result.outputs.tolist(), signal.getsignal(signal.SIGTERM) is handler

    assert on_ranks(1, main) == [(1, list(range(20)), True)]


def test_a_file_system_without_locks_works_and_a_stale_lock_is_named(monkeypatch):
    def refuse(self):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(filelock.FileLock, "acquire", refuse)
    interrupted(lambda x: x)
    (OUT / ".reloader-0-soft.lock").write_text("1\nanother-host\n")
    with pytest.raises(ReloaderError, match="delete") as error:
        predict(lambda x: x, DataLoader(range(40), 4), out=OUT, resume=True)
    os.unlink(re.search(r"delete (.*)\.$", str(error.value))[1])
    assert len(predict(lambda x: x, DataLoader(range(40), 4), out=OUT, resume=True)) == 40


def without_none(samples):
    return default_collate([sample for sample in samples if sample is not None])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.fork_workers
def test_a_sample_that_is_none_has_no_row(kind, workers):
    data = [None if n in (1, 6, 7, 8, 19) else n for n in range(23)]
    kept = [n for n in data if n is not None]

    def job(model=sampling, **options):
        result = predict(model, make(kind, data, 3, "predict", workers, without_none), seed=1, **options)
        return plain(result.outputs), result.indices.tolist()

    outputs, indices = expected = job()
    assert outputs["id"] == kept and indices == (kept if kind in KINDS[:2] else list(range(len(kept))))
    assert on_ranks(2, lambda _: job(), timeout=TIMEOUT) == [expected] * 2
    with pytest.raises(Interrupt):
        job(stopping(sampling, 4), out=OUT)
    assert job(out=OUT, resume=True) == job(out=OUT, resume=True) == expected


def test_a_collate_fn_that_keeps_none_keeps_its_row():
    result = predict(lambda batch: batch, DataLoader([1, None, 3], 2, collate_fn=list))
    assert (result.outputs, result.indices.tolist()) == ([1, None, 3], [0, 1, 2])


@pytest.mark.parametrize("sorts", [False, True])
def test_a_collate_fn_that_sorts_is_refused_and_sort_by_works_instead(sorts):
    def collate(rows):
        rows = sorted(rows, key=len, reverse=True) if sorts else rows
        return nn.utils.rnn.pad_sequence(rows, batch_first=True), torch.arange(len(rows))

    loader = DataLoader([torch.full((1 + n % 3 * (n > 7),), n) for n in range(16)], 4, collate_fn=collate)
    if sorts:
        with pytest.raises(ReloaderError, match="sort_by"):
            predict(lambda batch: batch[0][:, 0], loader)
    else:
        assert predict(lambda batch: batch[0][:, 0], loader, sort_by=len).outputs.tolist() == list(range(16))


def longest_first(samples, key=len):
    return sorted(samples, key=key, reverse=True)


def refilled(samples):
    kept = [sample for sample in samples if sample is not None]
    return default_collate((kept * len(samples))[: len(samples)])


@pytest.mark.parametrize(
    ("data", "collate"),
    [
        (["a", "ccc", "bb", "dddd"], longest_first),
        ([torch.full((n,), n) for n in (1, 3, 2, 5)], lambda rows: nn.utils.rnn.pad_sequence(longest_first(rows))),
        ([[torch.ones(n), 0] for n in (2, 2, 2, 2, 1, 3)], lambda rows: longest_first(rows, lambda row: len(row[0]))),
        ([0.0, None, 2.0, 3.0], refilled),
        ([0.0, 1.0, 2.0, None], refilled),
    ],
    ids=["strings", "time first", "samples that are lists", "refilled", "refilled at the end"],
)
def test_a_collate_fn_that_moves_rows_is_refused(data, collate):
    def job(**options):
        loader = DataLoader(data, 4, collate_fn=collate)
        return predict(
            lambda batch: torch.ones(batch.shape[-1] if torch.is_tensor(batch) else len(batch)), loader, **options
        )

    with pytest.raises(ReloaderError, match="wrong indices"):
        job()
    assert len(job(verify=False)) == len(data)


class Numbering:
    count = 0

    def __call__(self, samples):
        self.count += len(samples)
        return torch.arange(self.count - len(samples), self.count), None


@pytest.mark.parametrize(
    "collate",
    [
        lambda rows: (rows, torch.tensor([0, *map(len, rows[:-1])]).cumsum(0)),
        lambda rows: (rows, torch.randn(len(rows), 4)),
        Numbering(),
    ],
    ids=["offsets", "noise", "a count of its own"],
)
def test_a_collate_fn_with_columns_that_follow_the_place_is_not_refused(collate):
    loader = DataLoader([torch.full((4,), n) for n in range(8)], 4, collate_fn=collate)
    result = predict(lambda batch: [int(row.max()) for row in batch[0]], loader)
    assert result.outputs == list(range(8))


def test_a_placeholder_for_none_keeps_its_row_also_when_sorted_by_cost():
    loader = DataLoader(
        ["bb", None, "a"], 3, collate_fn=lambda texts: torch.tensor([len(text or "") for text in texts])
    )
    assert predict(lambda batch: batch, loader, sort_by=len).outputs.tolist() == [2, 0, 1]


class Noisy:
    def __len__(self):
        return 40

    def __getitem__(self, index):
        return index + random.SystemRandom().random()


def test_a_resume_is_not_refused_for_augmentation_that_no_seed_reaches():
    interrupted(lambda x: x, Noisy())
    result = predict(lambda x: x, DataLoader(Noisy(), 4), out=OUT, resume=True)
    assert result.outputs.long().tolist() == list(range(40))


def test_a_partial_of_a_module_gets_keywords_and_eval_mode():
    model = Keywords()
    model.register_forward_hook(lambda module, args, output: output + 100 * module.training)
    loader = DataLoader([{"tokens": n} for n in range(3)], 2)
    assert predict(functools.partial(model, mask=2), loader).outputs.tolist() == [0, 2, 4]


class Keywords(nn.Module):
    def forward(self, tokens, mask=None, **others):
        assert not others
        return tokens * mask


def test_a_mapping_goes_as_the_keywords_that_the_model_names():
    loader = DataLoader([{"tokens": n, "mask": 2, "id": str(n)} for n in range(3)], 2)
    assert predict(Keywords(), loader).outputs.tolist() == [0, 2, 4]
    assert predict(lambda batch: batch["id"], loader).outputs == ["0", "1", "2"]


class Masked(nn.Module):
    def forward(self, tokens, mask=1):
        return tokens * mask


class PassingOn(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Masked()

    def forward(self, tokens, **others):
        return self.inner(tokens, **others)


def test_a_mask_reaches_a_module_behind_the_models_kwargs():
    loader = DataLoader([{"tokens": n, "mask": 2, "id": n} for n in range(3)], 2)
    inner = Masked()
    for model in (PassingOn(), lambda tokens, **others: inner(tokens, **others)):
        assert predict(model, loader).outputs.tolist() == [0, 2, 4]


def test_a_model_that_fails_on_a_whole_mapping_gets_advice_that_works():
    def generate(inputs=None, **others):
        return 2 * (others["tokens"] if inputs is None else inputs)

    loader = DataLoader([{"tokens": n} for n in range(3)], 2)
    with pytest.raises(TypeError) as raised:
        predict(generate, loader)
    step = eval(re.search(r"step=(.*)\.$", raised.value.__notes__[0])[1])
    assert predict(generate, loader, step=step).outputs.tolist() == [0, 2, 4]


def test_file_names_from_default_collate_are_one_a_row():
    loader = DataLoader([(n, f"{n}.png") for n in range(5)], 2)
    assert predict(lambda batch: {"name": batch[1]}, loader)["name"] == [f"{n}.png" for n in range(5)]


def graphs():
    library = import_library("torch_geometric")
    return library.loader.DataLoader([library.data.Data(x=torch.full((2 + n % 2, 1), n)) for n in range(6)], 2)


def numbers(batch=2):
    return DataLoader(torch.arange(6), batch)


REFUSED = {
    "a loss": lambda: (lambda x: {"loss": x.sum(), "logits": x, "more": {"y": x}}, numbers()),
    "a cache": lambda: (lambda x: (x, object()), numbers()),
    "several rows a sample": lambda: (lambda x: x.repeat_interleave(3), numbers()),
    "time first": lambda: (lambda x: x.repeat(5, 1), numbers()),
    "a row a node": lambda: (lambda batch: batch.x, graphs()),
    "unbatched": lambda: (lambda x: x.repeat_interleave(2).split(2), numbers()),
    "unbatched, ragged": lambda: (lambda x: x.repeat_interleave(3).split(3), numbers()),
    "decollated": lambda: (lambda x: [x[:, None]], numbers(1)),
    "an LSTM's state": lambda: (lambda x: (x, (x[None], x[None])), numbers()),
    "sparse": lambda: (lambda x: x.to_sparse(), numbers()),
}


def first_number(row):
    while isinstance(row, (dict, list)):
        row = next(iter(row.values() if isinstance(row, dict) else row))
    return row


@pytest.mark.parametrize("case", [*REFUSED, "only a loss"])
def test_each_refusal_shows_a_step_that_works(case):
    model, loader = REFUSED.get(case, lambda: (torch.sum, numbers()))()
    with pytest.raises(ReloaderError, match="step=") as error:
        predict(model, loader)
    rows = predict(model, loader, step=eval(str(error.value).rpartition("step=")[2]))
    assert [first_number(plain(row)) for row in rows] == (list(range(6)) if case in REFUSED else [1, 1, 5, 5, 9, 9])


@pytest.mark.parametrize(
    ("model", "data"),
    [
        (lambda batch: torch.tensor(1.0), [{"text": "a"}] * 5),
        (lambda batch: torch.tensor(1.0), [(1.0, 2.0)] * 5),
        (lambda batch: batch.repeat_interleave(2, 0), torch.arange(10.0).reshape(5, 2)),
    ],
    ids=["texts", "pairs", "as wide as the batch"],
)
def test_where_rows_cannot_be_told_apart_the_advice_gives_each_sample_its_batchs_output(model, data):
    loader = DataLoader(data, 2)
    with pytest.raises(ReloaderError, match="of its batch") as error:
        predict(model, loader)
    rows = predict(model, loader, step=eval(str(error.value).rpartition("step=")[2]))
    assert len(rows) == 5 and torch.equal(rows[0]["of its batch"], model(next(iter(loader))))


def test_weights_behind_a_functions_global_are_compared():
    def main(rank):
        predict(eval("lambda batch: head(batch)", {"head": nn.Linear(1, 1)}), DataLoader(torch.ones(4, 1)))

    raises_on_all(2, main, "weights differ", timeout=TIMEOUT)


def test_the_refusal_of_a_steps_output_shows_what_to_return():
    with pytest.raises(ReloaderError, match=r"return: out\['y'\]"):
        predict(None, numbers(), step=lambda _, x: {"loss": x.sum(), "y": x})


@dataclasses.dataclass
class Extended:
    value: torch.Tensor


def test_metadata_is_kept_or_refused():
    monai = import_library("monai.data")

    def model(batch):
        output = Extended(batch)
        output.images = [monai.MetaTensor(torch.ones(3, 3), meta={"number": n}) for n in batch.tolist()]
        return output

    def main(rank):
        return [image.meta["number"] for image in predict(model, numbers()).outputs.images]

    assert on_ranks(2, main) == [list(range(6))] * 2
    with pytest.raises(ReloaderError, match="as_subclass"):
        predict(model, numbers(), out=OUT)


def test_ranks_with_other_weights_are_refused():
    def main(rank, **options):
        layer = nn.Linear(2, 1)
        return len(predict(lambda x: layer(x), DataLoader(torch.ones(4, 2)), **options))

    raises_on_all(2, main, "weights differ", timeout=TIMEOUT)
    assert on_ranks(2, lambda rank: main(rank, verify=False)) == [4, 4]


@pytest.mark.parametrize("shape", [(1, 2), (2, 2)])
def test_a_tensor_parallel_model_needs_its_group_and_then_writes_one_directory(shape):
    parallel = import_library("torch.distributed.tensor.parallel")
    model, data = nn.Sequential(nn.Linear(2, 4), nn.Linear(4, 2)), torch.randn(21, 2)
    expected = model(data).detach()

    def main(rank):
        mesh = dist.device_mesh.init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp"))
        parallel.parallelize_module(
            model, mesh["tp"], {"0": parallel.ColwiseParallel(), "1": parallel.RowwiseParallel()}
        )
        with pytest.raises(ReloaderError, match="group="):
            predict(model, DataLoader(data, 2))
        for _ in range(2):
            result = predict(model, DataLoader(data, 2), group=mesh["dp"], out=OUT, resume=True)
            torch.testing.assert_close(result.outputs, expected)

    on_ranks(shape[0] * shape[1], main, timeout=TIMEOUT)


def test_groups_that_write_other_rows_to_one_directory_are_refused():
    def main(rank):
        group = [dist.new_group([0]), dist.new_group([1])][rank]
        return len(predict(lambda x: x, DataLoader(range(9 * rank, 9 * rank + 9), 2), group=group, out=OUT))

    assert sorted(type(each).__name__ for each in outcomes(2, main, timeout=TIMEOUT)) == ["ReloaderValueError", "int"]


class Stepping(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 2)

    def forward(self, batch):
        return self.layer(batch)

    def predict_step(self, batch):
        return self(batch) + 100


def test_a_compiled_lightning_module_runs_its_predict_step_compiled():
    def backend(graph, inputs):
        compiled.append(graph)
        return graph

    compiled, model, data = [], Stepping(), torch.randn(4, 2)
    torch.testing.assert_close(
        predict(torch.compile(model, backend=backend), DataLoader(data, 2)).outputs, model(data) + 100
    )
    assert compiled


def test_fsdp1_around_a_lightning_module_runs_its_predict_step():
    fsdp, model, data = import_library("torch.distributed.fsdp"), Stepping(), torch.randn(5, 2)
    expected = model(data).detach() + 100

    def main(rank):
        wrapped = fsdp.FullyShardedDataParallel(model, device_id=torch.device("cpu"))
        torch.testing.assert_close(predict(wrapped, DataLoader(data, 2)).outputs, expected)

    on_ranks(2, main, timeout=TIMEOUT)


def test_a_model_that_accelerate_has_offloaded_predicts_and_other_weights_are_noticed():
    def job(model):
        import_library("accelerate").cpu_offload(model, execution_device=torch.device("cpu"))
        return predict(model, DataLoader(data, 2), out=OUT, resume=True).outputs

    model, data = nn.Linear(2, 2), torch.randn(5, 2)
    torch.testing.assert_close(model(data).detach(), job(model))
    with pytest.raises(ReloaderError, match="other values"):
        job(nn.Linear(2, 2))


def test_rows_by_number_come_from_a_slice_of_a_directory():
    predict(lambda x: x, DataLoader(range(30), 4), out=OUT)
    backwards = load_predictions(OUT)[::-3]
    assert backwards[[0, -1, 2]].outputs.tolist() == [29, 2, 23]
    with pytest.raises(IndexError):
        backwards[[10]]


def on_the_gpu(rank, device):
    buffer = torch.zeros(2, device=device)

    def model(batch):
        boxed = [types.SimpleNamespace(value=each) for each in batch + 0]
        return {"reused": buffer.copy_(batch), "boxed": boxed}

    before = simgpu.usage.blocking_copies
    result = predict(model, DataLoader(torch.arange(80.0), 2), device=device)
    assert all(each.value.is_cpu for each in result["boxed"])
    values = result["reused"].tolist(), [each.value.item() for each in result["boxed"]]
    return values, simgpu.usage.blocking_copies - before, simgpu.usage.most_copies_under_way


def test_on_a_gpu_no_copy_blocks_and_few_are_under_way():
    for values, blocking, under_way in on_gpus(on_the_gpu):
        assert values == (list(range(80)),) * 2 and blocking == 0 and 3 < under_way <= 15


def test_the_simulated_gpu_shows_an_output_that_is_read_before_its_copy_has_ended(monkeypatch):
    monkeypatch.setattr(transfers.Fence, "wait", lambda self: None)
    assert simgpu.POISON in on_gpus(on_the_gpu)[0][0][0]


def test_a_loader_that_is_distributed_already_takes_the_seed():
    loader = distribute(DataLoader(range(4)), "predict")
    assert plain(predict(sampling, loader, seed=1).outputs) == plain(
        predict(sampling, DataLoader(range(4)), seed=1).outputs
    )
