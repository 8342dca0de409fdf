"""Hugging Face streams from local Parquet and JSON lines files."""

import json

import pytest
from torch.distributed import get_rank
from torch.utils.data import DataLoader

from reloader import ReloaderError, Shards, distribute, predict
from tests import stream_checks as checks
from tests.ranks.harness import TIMEOUT, describe
from tests.stream_checks import after, ids, note, on_every_layout, one_pass, take_notes, train
from tests.support import import_library, on_ranks, outcomes, plain, raises_on_all

datasets = import_library("datasets")
parquet = import_library("pyarrow.parquet")
pyarrow = import_library("pyarrow")
split_dataset_by_node = import_library("datasets.distributed").split_dataset_by_node

SHARDS = [range(0, 7), range(7, 8), range(8, 17), range(17, 20), range(20, 24)]
KEPT = [n for n in range(24) if n % 7]  # nothing is left of the second shard


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


@pytest.fixture
def impatient(monkeypatch):
    """A shuffled Parquet stream sleeps at its end. `Shards` must not, so its tests do without this."""
    monkeypatch.setattr(datasets.config, "SLEEP_TIME_ON_THREADS_SHUTDOWN", 0, raising=False)


def stream_of(kind="json", shards=SHARDS, name="part"):
    paths = [f"{name}-{number:03}.{kind}" for number in range(len(shards))]
    for path, shard in zip(paths, shards):
        rows = [{"id": n} for n in shard]
        if kind == "parquet":
            parquet.write_table(pyarrow.Table.from_pylist(rows), path, row_group_size=4)
        else:
            with open(path, "w") as file:
                file.writelines(json.dumps(row) + "\n" for row in rows)
    return datasets.load_dataset(kind, data_files=paths, split="train", streaming=True)


def prepared(kind):
    """Filtered, mapped and shuffled."""
    stream = stream_of(kind).filter(lambda row: row["id"] % 7 != 0).map(lambda row: {"half": row["id"] / 2})
    return stream.shuffle(seed=1, buffer_size=4)


def tokens_of(number):
    return [10 * number + place for place in range(1 + number % 3)]


def pack(documents):
    """Rows of four tokens. The shard's last row is filled up with -1."""
    tokens = [token for document in documents for token in tokens_of(document["id"])]
    for start in range(0, len(tokens), 4):
        yield (tokens[start : start + 4] + [-1] * 3)[:4]


def without_filling(rows):
    return [[token for token in row if token >= 0] for row in rows]


def training(data, workers=0, batch_size=3, collate_fn=None, **options):
    return distribute(DataLoader(data, batch_size, num_workers=workers, collate_fn=collate_fn), "train", **options)


@on_every_layout
def test_shards_of_a_prepared_stream_give_each_sample_once_and_resume(world, workers):
    stream = prepared(["json", "parquet"][(world + workers // 2) % 2])
    passes = checks.check_resumes(world, lambda: training(Shards(stream, shuffle=True), workers, 4), KEPT)
    assert ids(passes[0]) != ids(passes[1])


@pytest.mark.parametrize(("kind", "world", "workers"), [("json", 1, 0), ("parquet", 2, 0), ("json", 3, 2)])
def test_packed_shards_give_each_token_once_and_resume(kind, world, workers):
    stream = prepared(kind)
    checks.check_resumes(
        world,
        lambda: training(Shards(stream, pack, shuffle=True), workers, 2, without_filling),
        [token for number in KEPT for token in tokens_of(number)],
    )


def test_packing_by_a_batched_map():
    def pack_batch(batch):
        return {"tokens": without_filling(pack({"id": number} for number in batch["id"]))}

    stream = stream_of("parquet").map(pack_batch, batched=True, batch_size=5, remove_columns=["id"])
    expected = [token for number in range(24) for token in tokens_of(number)]
    checks.check_resumes(2, lambda: training(Shards(stream), collate_fn=list), expected)


@pytest.mark.parametrize("kind", ["json", "parquet"])
def test_shards_resume_twice_and_on_other_layouts(kind):
    def make(workers=0):
        return training(Shards(stream, shuffle=True), workers, 1)

    stream = prepared(kind)
    checks.check_resumes_twice(2, make)
    checks.check_resumes_on_other_layouts(make, [(2, 2), (3, 0), (1, 2)], KEPT)


def test_the_streams_own_shuffle_differs_by_epoch():
    stream = stream_of(shards=[range(30)]).shuffle(seed=1, buffer_size=10)
    loader = training(Shards(stream))
    first, second = ids(one_pass(loader)), ids(one_pass(loader))
    assert sorted(first) == sorted(second) == list(range(30)) and first != second


@pytest.mark.parametrize("shuffled", [False, True])
def test_an_epoch_reads_the_rows_once_and_a_late_resume_few_of_them(shuffled):
    def counted(row):
        note("read", row["id"])
        return row

    stream = stream_of(shards=[range(n, n + 10) for n in range(0, 600, 10)]).map(counted)
    stream = stream.shuffle(seed=1, buffer_size=20) if shuffled else stream

    def make():
        return training(Shards(stream, shuffle=True), batch_size=5)

    (shares,), checkpoints = train(2, make)
    checks.assert_each_once(shares, range(600))
    assert len(take_notes("read")) <= 660
    assert train(2, make, state=checkpoints[53].state)[0] == [after(shares, 54)]
    assert len(take_notes("read")) <= 120


def numbers_from(shards, offset):
    yield from ({"id": n + offset} for shard in shards for n in shard)


SHARDABLE = {
    "prepared": lambda: prepared("json"),
    "concatenated": lambda: datasets.concatenate_datasets([prepared("json"), other(), stream_of(shards=[range(3)])]),
    "repeated": lambda: stream_of().repeat(2).select_columns("id"),
    "formatted": lambda: stream_of("parquet").with_format("torch"),
    "generated": lambda: datasets.IterableDataset.from_generator(
        numbers_from, gen_kwargs={"shards": SHARDS, "offset": 5}
    ),
    "from memory": lambda: datasets.Dataset.from_dict({"id": range(20)}).to_iterable_dataset(num_shards=3),
}


@pytest.mark.parametrize("case", SHARDABLE)
def test_each_shard_is_the_streams_own(case):
    stream = SHARDABLE[case]()
    expected = [list(stream.shard(stream.num_shards, number)) for number in range(stream.num_shards)]
    assert list(Shards(stream, lambda shard: [list(shard)])) == expected
    assert list(Shards(stream)) == [row for rows in expected for row in rows]


def test_a_refused_stream_works_as_one_shard():
    stream = stream_of().take(10)
    with pytest.raises(ReloaderError, match=r"Shards\(\[stream\]\)"):
        Shards(stream)
    checks.assert_each_once(on_ranks(2, lambda _: one_pass(training(Shards([stream])))), range(10))


def test_a_shuffle_without_a_seed_is_refused():
    stream = stream_of(shards=[[n] for n in range(20)])
    raises_on_all(2, lambda _: list(training(Shards(stream.shuffle()))), "seed every shuffle")


def test_predict_keeps_the_order_of_the_files():
    stream = stream_of("parquet")
    results = on_ranks(3, lambda _: plain(predict(lambda batch: batch["id"], DataLoader(Shards(stream), 3)).outputs))
    assert results == [list(range(24))] * 3


def other():
    return stream_of(shards=[range(100, 102), range(102, 109), range(109, 111)], name="other")


CHANGED_BY_SHARDING = {
    "take": lambda: stream_of().take(10),
    "skip": lambda: stream_of().skip(10),
    "take, then map and shuffle": lambda: stream_of().take(10).map(dict).shuffle(seed=1, buffer_size=4),
    "skip, then take": lambda: stream_of().skip(3).take(10),
    "repeat": lambda: stream_of().repeat(2),
    "concatenated": lambda: datasets.concatenate_datasets([stream_of(), other()]),
    "concatenated with a take": lambda: datasets.concatenate_datasets([stream_of(), other().take(5)]),
    "side by side": lambda: datasets.concatenate_datasets([stream_of(), other().rename_column("id", "b")], axis=1),
    "interleaved": lambda: datasets.interleave_datasets([stream_of(), other()]),
    "interleaved by chance": lambda: datasets.interleave_datasets([stream_of(), other()], [0.7, 0.3], seed=1),
    **{
        f"interleaved, {how}": lambda how=how: datasets.interleave_datasets(
            [stream_of(), other()], stopping_strategy=how
        )
        for how in ("all_exhausted", "all_exhausted_without_replacement")
    },
}


def assert_right_or_refused(results, expected):
    if not all(isinstance(result, ReloaderError) for result in results):
        assert not any(isinstance(result, BaseException) for result in results), list(map(describe, results))
        checks.assert_each_once(results, expected)


@pytest.mark.parametrize("case", CHANGED_BY_SHARDING)
def test_a_stream_that_sharding_would_change_is_right_or_refused(case):
    stream = CHANGED_BY_SHARDING[case]()
    results = outcomes(2, lambda _: one_pass(training(Shards(stream), collate_fn=list)), timeout=TIMEOUT)
    assert_right_or_refused(results, ids(list(stream)))


@pytest.mark.parametrize("shards", [SHARDS, SHARDS[:4]], ids=["split by row", "split by file"])
def test_a_stream_that_is_split_by_node_already_is_right_or_refused(shards):
    def main(rank):
        return one_pass(training(Shards(split_dataset_by_node(stream, rank, 2))))

    stream = stream_of(shards=shards)
    assert_right_or_refused(outcomes(2, main, timeout=TIMEOUT), range(shards[-1].stop))


@pytest.mark.parametrize("presharded", [False, True])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_shuffled_stream_without_shards_resumes_exactly(presharded, workers, impatient):
    def make():  # forked ranks must not share one stream, whose epoch lies in shared memory
        data = split_dataset_by_node(stream, get_rank(), 2) if presharded else stream.with_format(None)
        return training(data, workers, 2, presharded=presharded)

    stream = stream_of("parquet", [range(n, n + 40) for n in range(0, 160, 40)]).shuffle(seed=1, buffer_size=10)
    checks.check_resumes(2, make, range(160), every=37 if workers else 13)


@pytest.mark.parametrize(("kind", "workers"), [("json", 0), ("parquet", 2)])
def test_a_stream_in_order_resumes_from_its_own_state(kind, workers):
    def counted(row):
        note("read", row["id"])
        return row

    def make():
        return training(split_dataset_by_node(stream, get_rank(), 2), workers, 2, presharded=True)

    stream = stream_of(kind, [range(n, n + 50) for n in range(0, 1200, 50)]).map(counted)
    (shares,), checkpoints = train(2, make)
    take_notes("read")
    assert train(2, make, state=checkpoints[269].state)[0] == [after(shares, 270)]
    assert len(take_notes("read")) <= 2 * 2 * (30 + 100)
