"""Large columns travel piece by piece, straight into their places. Here "large" is made a few bytes."""

import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from reloader import ReloaderError, gather, predict
from reloader._outputs import dense, joining, pooling
from tests.support import on_ranks, outcomes


@pytest.fixture
def tiny_pieces(monkeypatch):
    monkeypatch.setattr(pooling, "_LARGE_BYTES", 48)
    monkeypatch.setattr(joining, "_STEP_BYTES", 200)
    monkeypatch.setattr(joining, "_LEAST_PIECE_BYTES", 1)
    monkeypatch.setattr(dense, "_BLOCK_BYTES", 300)
    monkeypatch.setattr(dense, "_MAPPED_BYTES", 100)


def output(numbers):
    column = torch.as_tensor(numbers, dtype=torch.int64)
    wide = column[:, None] * 100 + torch.arange(37)
    frozen = column.numpy().astype(">i4")
    frozen.flags.writeable = False
    return {
        "wide": wide,
        "strided": wide.float().T.contiguous().T[:, ::3],
        "half": wide[:, :3].bfloat16(),
        "flag": wide[:, :5] % 3 == 0,
        "complex": (column * 1j).conj(),
        "nothing": wide[:, :0],
        "array": frozen,
        "dates": column.numpy().astype("datetime64[D]"),
        "words": np.array(["w" * (n // 8 + 1) for n in column.tolist()], str),
        "name": [f"n{n}" for n in column.tolist()],
        "ragged": [torch.full((n % 3, 2), n, dtype=torch.bfloat16) for n in column.tolist()],
    }


def assert_is_output_of(result, numbers):
    expected = output(numbers)
    assert list(result) == list(expected)
    assert result.pop("name") == expected.pop("name")
    for name in ("array", "dates", "words"):
        assert result.pop(name).tolist() == expected.pop(name).tolist()
    torch.testing.assert_close(result, expected, rtol=0, atol=0)
    assert result["wide"].is_contiguous() and not result["wide"].is_inference()


@pytest.mark.parametrize("world", [1, 2, 3])
def test_gather_equals_one_process_however_the_rows_are_split(world, tiny_pieces):
    def job(rank):
        chance = random.Random(world)
        for _ in range(12):
            numbers = chance.sample(range(60), chance.randrange(1, 60))
            cuts = [0, *sorted(chance.choices([0, len(numbers), *range(len(numbers))], k=world - 1)), len(numbers)]
            own = numbers[cuts[rank] : cuts[rank + 1]]
            dst = chance.choice([None, *range(world)])
            is_sorted = chance.random() < 0.5
            result = gather(output(own) if own else None, indices=own if is_sorted else None, dst=dst)
            if dst in (None, rank):
                assert_is_output_of(result, sorted(numbers) if is_sorted else numbers)
            else:
                assert result is None

    on_ranks(world, job)


@pytest.mark.parametrize("world", [1, 2, 3])
def test_predict_equals_one_process_in_any_order(world, tiny_pieces):
    def job(rank):
        chance = random.Random(world)
        for _ in range(10):
            size = chance.randrange(1, 70)
            sampler = chance.choice([list(range(size)), chance.choices(range(size), k=size)])
            costs = chance.choice([None, [chance.random() for _ in range(size)]])
            dst = chance.choice([None, *range(world)])
            loader = DataLoader(range(size), chance.randrange(1, 9), sampler=sampler, collate_fn=list)
            result = predict(lambda batch: output(batch) | {"ragged": None}, loader, sort_by=costs, dst=dst)
            if dst in (None, rank):
                assert result.indices.tolist() == sorted(sampler)
                assert_is_output_of(result.outputs | {"ragged": output(sorted(sampler))["ragged"]}, sorted(sampler))

    on_ranks(world, job)


def test_equal_rows_on_all_ranks_come_once_for_each_at_real_sizes():
    def job(rank):
        rows = torch.arange(3_000_000.0).reshape(-1, 3)
        assert torch.equal(gather(rows), torch.cat([rows, rows]))

    on_ranks(2, job)


def test_large_rows_of_another_width_on_each_rank_become_a_list(tiny_pieces):
    results = on_ranks(2, lambda rank: [row.tolist() for row in gather(torch.full((9, 2 + rank), rank))])
    assert results == [[[0, 0]] * 9 + [[1, 1, 1]] * 9] * 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bool, torch.uint16, torch.float8_e5m2, torch.complex64])
def test_a_list_of_small_tensors_arrives_as_tensors_of_their_own(dtype):
    def job(rank):
        items = gather([torch.ones(size, 2).to(dtype) for size in (0, 1, 4)])
        assert [(item.dtype, item.shape) for item in items] == [(dtype, (size, 2)) for size in (0, 1, 4)] * 2
        assert all(item.untyped_storage().nbytes() == item.nbytes for item in items)
        assert items[2].tolist() == items[5].tolist() == torch.ones(4, 2).to(dtype).tolist()

    on_ranks(2, job)


@pytest.mark.parametrize("dst", [None, 0])
def test_a_rank_without_room_for_the_result_raises_on_all(dst, tiny_pieces):
    def no_room(*arguments):
        raise MemoryError("no room")

    def job(rank):
        if not rank:
            joining.LargeColumn.receive = no_room
        gather(torch.zeros(100), dst=dst)

    first, second = outcomes(2, job, timeout=30)
    assert isinstance(first, MemoryError)
    assert isinstance(second, ReloaderError) and "no room" in str(second)


@pytest.mark.parametrize("out", [None, "rows"])
def test_a_ragged_row_is_saved_without_the_rest_of_its_batches(out):
    def model(batch):
        return batch[:, None].repeat(1, 32 if batch[0] else 31)

    rows = predict(model, DataLoader(range(2000), 100), out=out).outputs
    assert [row.tolist() for row in rows] == [[index] * (31 if index < 100 else 32) for index in range(2000)]
    assert all(row.untyped_storage().nbytes() == row.nbytes for row in rows)


def test_indices_of_any_size_come_back_as_int64():
    class Echo:
        def __getitem__(self, index):
            return index

    def main(rank):
        results = [
            predict(lambda batch: batch, DataLoader(Echo(), sampler=keys)) for keys in ([3, 1], [1 << 40, 1, -2])
        ]
        return [(each.indices.dtype, each.indices.tolist(), each.outputs.tolist()) for each in results]

    expected = [(torch.int64, keys, keys) for keys in ([1, 3], [-2, 1, 1 << 40])]
    assert on_ranks(2, main, timeout=30) == [expected] * 2
