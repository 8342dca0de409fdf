import collections
import json
import os
import pathlib
import resource
import shutil
import signal

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from reloader import ReloaderError, distribute, load_predictions, predict
from reloader._outputs import collector
from reloader._outputs.keys import KeyLog
from reloader._outputs.storage import merging, reading
from tests.predict.test_predict import detect, same
from tests.sharding.samplers import Shuffling, Uneven
from tests.support import ROOT, Counting, Noisy, import_library, on_ranks, outcomes, plain, raises_on_all

Pair = collections.namedtuple("Pair", "left right")
OUT = pathlib.Path("out")


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(collector, "_PART_BYTES", 400)
    monkeypatch.setattr(merging, "_SAMPLE_EVERY", 2)
    monkeypatch.setattr(merging, "_SAMPLES_A_BLOCK", 3)
    monkeypatch.setattr(reading, "_CHUNK_ROWS", 7)


def everything(x):
    numbers = x.tolist()
    return {
        "dense": x[:, None, None].repeat(1, 2, 3) / 4,
        "narrow": x.bfloat16(),
        "empty": torch.zeros(len(x), 0),
        "ragged": [torch.full((n % 3, 2), n) for n in numbers],
        "text": ["é\n\x00\U0001f600" * n for n in numbers],
        "pair": Pair(np.array(numbers, np.uint16), np.array([str(n * 7) for n in numbers])),
        "records": [{"boxes": torch.ones(n // 20, 2), "label": None if n < 15 else "cat"} for n in numbers],
        "nothing": None,
    }


def contents(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file() and path.suffix != ".lock"}


@pytest.mark.parametrize("world", [1, 3])
def test_the_directory_reads_as_the_result_in_memory(world):
    loader = DataLoader(range(40), 3, sampler=[*Shuffling(40), 5, 5])
    expected = predict(everything, loader)
    assert on_ranks(world, lambda _: plain(predict(everything, loader, out=OUT)[7])) == [plain(expected[7])] * world
    lazy = load_predictions(OUT)
    assert len(lazy) == 42 and len(list(OUT.glob("part-*"))) > 5
    assert plain(list(lazy)) == plain(list(expected)) and "'dense': float32[42, 2, 3]" in repr(lazy)
    for rows in (slice(None), slice(3, 9), slice(None, None, -4), slice(5, 5), [41, 0]):
        assert plain([lazy[rows].outputs, lazy[rows].indices]) == plain(
            [expected[rows].outputs, expected[rows].indices]
        )
    assert (lazy["narrow"].dtype, lazy["pair"].left.dtype) == (torch.bfloat16, np.uint16)


def test_several_loaders_keys_and_dataclasses():
    loaders = {"../a": DataLoader(range(5), 2), 2: DataLoader({"x": 1, "b": 0}, sampler=["x", "b"]), "": DataLoader([])}
    predict(detect, loaders, out=OUT)
    first, named, empty = (load_predictions(OUT)[name] for name in loaders)
    assert (
        type(first[3]) is dict and plain(first[:2]["padded"]) == [[0, 0], [1, 1]] and type(first[:2]["padded"]) is list
    )
    assert (named.indices, named["name"], len(empty), list(empty)) == (["x", "b"], ["image 1", "image 0"], 0, [])


LOADERS = {
    "plain": (lambda: DataLoader(Noisy(36), 1, True), None),
    "sorted": (lambda: DataLoader(range(36), 3), lambda n: n % 5),
    "custom": (lambda: DataLoader(range(36), 3, sampler=Shuffling(36)), None),
    "batch sampler": (lambda: DataLoader(range(36), batch_sampler=Uneven(Shuffling(36))), None),
    "stream": (lambda: DataLoader(Counting(0, 36, noisy=True), 3), None),
}


@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.parametrize(("kill", "at"), [("step", 1), ("step", 5), ("write", 0), ("write", 1), ("merge", 0)])
def test_a_killed_job_resumes_on_other_ranks_to_the_same_result(kind, kill, at):
    make, sort_by = LOADERS[kind]

    def job(seed, computed, **options):
        def model(batch):
            computed.append(len(batch))
            return batch

        torch.manual_seed(seed)
        return predict(model, distribute(make(), "predict", presharded=False), sort_by=sort_by, **options)

    def killed(rank):
        module, name = {
            "step": (collector.Collector, "add"),
            "write": (torch, "save"),
            "merge": (merging, "placed"),
        }[kill]
        original, calls = getattr(module, name), []

        def dying(*args, **kwargs):
            original(*args, **kwargs)
            calls.append(None)
            if len(calls) > at and not rank:
                if kill == "write":
                    os.truncate(args[1], 100)
                os.kill(os.getpid(), signal.SIGKILL)

        setattr(module, name, dying)
        job(1, [], out=OUT)

    def resumed(rank):
        computed = []
        return plain(job(2, computed, out=OUT, resume=True).outputs), sum(computed)

    assert isinstance(outcomes(2, killed)[0], ChildProcessError)
    with pytest.raises(ReloaderError, match="incomplete"):
        load_predictions(OUT)
    written = sum(len(torch.load(part)["keys"]) for part in OUT.glob("part-*"))
    assert written or (kill, at) == ("write", 0)
    world = 1 + 2 * (at % 2)
    outputs, computed = zip(*on_ranks(world, resumed))
    assert list(outputs) == [plain(job(1, []).outputs)] * world
    assert 36 - written <= sum(computed) <= 36 - written + 4 * (world + 1)
    assert {path.suffix for path in OUT.iterdir()} == {".pt", ".json", ".bin"}


def interrupted(model=None, loader=None, **options):
    def step(model, batch):
        if batch[0] == 20:
            raise KeyboardInterrupt
        return batch

    with pytest.raises(KeyboardInterrupt):
        predict(model, DataLoader(range(40), 2) if loader is None else loader, step=step, out=OUT, **options)


def test_an_interrupt_keeps_what_was_computed_and_another_batch_size_goes_on():
    interrupted()
    loader = DataLoader(Noisy(40), 7, collate_fn=lambda rows: torch.stack(rows)[:, 0].long())
    assert predict(same, loader, out=OUT, resume=True).outputs.tolist() == list(range(40))
    assert loader.dataset.reads[7:] == list(range(20, 40))  # after one stored batch


def test_an_interrupt_in_the_middle_of_a_batch_writes_no_half_rows(monkeypatch):
    original = KeyLog.add

    def add(self, indices, *rest):
        if indices == [4, 5]:
            raise KeyboardInterrupt
        original(self, indices, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(KeyLog, "add", add)
        interrupted()
    assert predict(same, DataLoader(range(40), 2), out=OUT, resume=True).outputs.tolist() == list(range(40))


def test_slow_jobs_write_by_the_clock(monkeypatch):
    monkeypatch.setattr(collector, "_PART_SECONDS", 0)
    predict(same, DataLoader(range(3)), out=OUT)
    assert len(list(OUT.glob("part-*"))) == 3


def test_another_job_is_refused_and_nothing_is_lost():
    model = torch.nn.Linear(1, 1)
    interrupted(model)
    before, loader = contents(OUT), DataLoader(range(40), 2)
    for other_model, other_loader, options, words in [
        (model, loader, {}, "incomplete predictions already"),
        (torch.nn.Linear(1, 1), loader, {"resume": True}, "weights"),
        (model, DataLoader(range(41), 2), {"resume": True}, "length was 40"),
        (model, DataLoader(range(40), 2, sampler=range(39, -1, -1)), {"resume": True}, "another order"),
        (model, loader, {"resume": True, "step": lambda _, x: x.float()}, "output is tensor torch.float32"),
    ]:
        with pytest.raises(ReloaderError, match=words):
            predict(other_model, other_loader, out=OUT, **{"step": lambda _, x: x, **options})
        assert contents(OUT) == before


def test_other_indices_that_the_digest_misses_are_refused():
    order = list(range(400))
    interrupted(loader=DataLoader(range(400), 2, sampler=order))
    order[1], order[398] = order[398], order[1]
    with pytest.raises(ReloaderError, match="other indices"):
        predict(same, DataLoader(range(400), 2, sampler=order), out=OUT, resume=True)


def test_another_stream_is_refused():
    interrupted(loader=DataLoader(Counting(0, 40), 2))
    with pytest.raises(ReloaderError, match="other samples"):
        predict(same, DataLoader(Counting(1, 41), 2), out=OUT, resume=True)


def test_a_foreign_busy_or_unshared_directory_is_refused():
    OUT.mkdir()
    (OUT / "notes.txt").write_text("mine")
    raises_on_all(2, lambda _: predict(same, DataLoader([1]), out=OUT, resume=True), "notes.txt")
    assert os.listdir(OUT) == ["notes.txt"]
    with pytest.raises(ReloaderError, match="no predictions"):
        load_predictions(OUT)
    with pytest.raises(ReloaderError, match="Another job"):
        predict(lambda _: predict(same, DataLoader([1]), out="busy", resume=True), DataLoader([1]), out="busy")
    raises_on_all(2, lambda rank: predict(same, DataLoader([1]), out=f"host{rank}"), "does not see")


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[data.index((777).to_bytes(8, "little")) if path.suffix == ".pt" else 0] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("damage", [pathlib.Path.unlink, lambda path: os.truncate(path, 200), flip_a_byte])
@pytest.mark.parametrize("pattern", ["part-*", "order.bin"])
def test_damage_is_named_and_the_advice_repairs_it(damage, pattern):
    def job():
        return predict(lambda x: (x, torch.full_like(x, 777)), DataLoader(range(40), 2), out=OUT, resume=True).outputs

    expected, victim = job(), next(OUT.glob(pattern))
    damage(victim)
    with pytest.raises(ReloaderError, match=f"{victim.name} is missing or damaged.*resume=True"):
        plain(load_predictions(OUT).outputs)
    assert plain(job()) == plain(expected)


def test_a_newer_format_and_code_in_a_part_are_refused():
    class Code:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    interrupted()
    torch.save({"keys": Code()}, OUT / "part-0.pt")
    with pytest.raises(ReloaderError, match=r"Cannot read .*part-0.pt.*remove it"):
        predict(same, DataLoader(range(40), 2), out=OUT, resume=True)
    assert not os.path.exists("ran")
    (OUT / "part-0.pt").unlink()
    assert len(predict(same, DataLoader(range(40), 2), out=OUT, resume=True)) == 40
    (OUT / "job.json").write_text(json.dumps({**json.loads((OUT / "job.json").read_text()), "version": 3}))
    with pytest.raises(ReloaderError, match=r"version 3.*Upgrade"):
        load_predictions(OUT)


def test_a_disk_that_refuses_a_write_raises_on_all_ranks_and_loses_nothing():
    def job():
        return predict(
            lambda x: [torch.zeros(10**5 * (n == 30)) for n in x], DataLoader(range(40), 2), out=OUT, resume=True
        )

    def main(rank):
        resource.setrlimit(resource.RLIMIT_FSIZE, (10**5, 10**5))
        job()

    raises_on_all(2, main, "Cannot write", "resume=True", kind=OSError)
    before = contents(OUT)
    assert len(before) > 3 and len(job()) == 40
    assert before.items() <= contents(OUT).items()


def test_an_output_that_cannot_be_stored_is_refused_at_the_first_batch():
    loader = DataLoader(Noisy(40))
    with pytest.raises(ReloaderError, match=r"Cannot store output\['y'\]"):
        predict(lambda x: {"y": [object()]}, loader, out=OUT)
    assert loader.dataset.reads == [0]


@pytest.mark.parametrize("out", [None, OUT])
def test_parquet_opens_in_pandas_and_datasets(out):
    pandas, datasets = import_library("pandas"), import_library("datasets")
    result = predict(everything, DataLoader(range(40), 3, sampler=range(1, 40)), out=out)
    result.to_parquet("rows.parquet")
    expected = []
    for index, row in zip(range(1, 40), map(plain, result)):
        left, right = row.pop("pair")
        del row["nothing"]
        expected.append({"index": index, "pair.left": left, "pair.right": right, **row})
    assert datasets.Dataset.from_parquet("rows.parquet", cache_dir="cache").to_list() == expected
    assert plain(plain(pandas.read_parquet("rows.parquet").to_dict("records"))) == expected


@pytest.mark.parametrize("version", [1, 2])
def test_directories_of_every_format_still_open_and_resume(version):
    expected = plain(predict(everything, DataLoader(range(6), 2)).outputs)
    shutil.copytree(ROOT / f"tests/fixtures/predictions-v{version}", OUT)
    assert plain(load_predictions(OUT).outputs) == expected
    for path in (OUT / "manifest.json", min(OUT.glob("part-*"))):
        path.unlink()
    assert plain(predict(everything, DataLoader(range(6), 2), out=OUT, resume=True).outputs) == expected
