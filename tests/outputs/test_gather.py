import collections
import dataclasses

import numpy as np
import pytest
import torch
import torch.distributed as dist

from reloader import ReloaderError, concat_outputs, gather
from tests.support import on_ranks, plain, raises_on_all

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Found:
    score: torch.Tensor
    note: None = None


def output(numbers):
    column = torch.tensor(numbers)
    return {
        "x": column[:, None].repeat(1, 3),
        "name": [f"n{n}" for n in numbers],
        "pair": Pair(np.array(numbers, np.int16), (Found(column.bfloat16()), column > 1)),
        "boxes": [{"at": torch.ones(n, 2)} for n in numbers],
    }


def assert_rows(result, numbers):
    expected = output(numbers)
    assert plain([result[key] for key in ("x", "name", "boxes")]) == plain(
        [expected[k] for k in ("x", "name", "boxes")]
    )
    array, (found, flags) = result["pair"]
    assert (type(result["pair"]), type(found), found.note) == (Pair, Found, None)
    assert (array.dtype, found.score.dtype, flags.dtype) == (np.int16, torch.bfloat16, torch.bool)
    assert array.tolist() == found.score.tolist() == numbers


def test_concat_keeps_structure_and_dtypes():
    assert_rows(concat_outputs([output([3, 1]), output([2])]), [3, 1, 2])
    assert concat_outputs([]) is None


def test_tensors_of_varying_width_become_a_list_of_samples():
    assert plain(concat_outputs([torch.ones(2, 1), torch.zeros(1, 2)])) == [[1], [1], [0, 0]]


def test_a_square_list_is_refused_unless_another_batch_settles_it():
    square = [torch.ones(2), torch.ones(2)]
    with pytest.raises(ReloaderError, match="samples or fields"):
        concat_outputs([square, square])
    assert len(concat_outputs([square, [torch.ones(2)]])) == 3


@pytest.mark.parametrize(
    ("outputs", "words"),
    [
        ([{"loss": torch.tensor(1.0)}], r"output\['loss'\] is a 0-d tensor"),
        ([{"a": "text"}], r"output\['a'\] is of type str"),
        ([{"a": torch.ones(2), "b": torch.ones(3)}], r"output\['b'\] has length 3"),
        ([{"a": torch.ones(2)}, {"a": torch.ones(2).long()}], r"output\['a'\] is tensor torch.int64"),
        ([{"a": torch.ones(2)}, {"b": torch.ones(2)}], r"output\['a'\] is missing"),
    ],
)
def test_outputs_that_do_not_fit_are_named(outputs, words):
    with pytest.raises(ReloaderError, match=words):
        concat_outputs(outputs)


@pytest.mark.parametrize("world", [1, 2, 3])
def test_uneven_and_idle_ranks_gather_in_rank_or_index_order(world):
    shares = {1: [[4, 0, 2]], 2: [[4, 0], [2]], 3: [[4], [], [0, 2]]}[world]

    def main(rank):
        data = output(shares[rank]) if shares[rank] else None
        large = gather(torch.full((3000 * rank + 1,), rank), dst=world - 1)
        return gather(data), gather(data, indices=shares[rank]), gather(data, dst=0), large

    for rank, (by_rank, by_index, on_first, large) in enumerate(on_ranks(world, main)):
        assert_rows(by_rank, [4, 0, 2])
        assert_rows(by_index, [0, 2, 4])
        assert on_first is None if rank else on_first["name"] == by_rank["name"]
        assert large is None if rank < world - 1 else large.bincount().tolist() == [1, 3001, 6001][:world]


def test_a_subgroup_gathers_by_itself():
    def main(rank):
        group = dist.new_group([1, 2])
        return rank and gather(torch.full((2000,), rank), group=group).unique().tolist()

    assert on_ranks(3, main) == [0, [1, 2], [1, 2]]


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda rank: gather({"y": torch.ones(2, dtype=[torch.int32, torch.int64][rank])}), "output['y']"),
        (lambda rank: gather({"y": [torch.ones(2), torch.ones(())][rank]}), "0-d"),
        (lambda rank: gather([1], indices=[None, [0]][rank]), "Only some ranks"),
        (lambda rank: gather([1], dst=rank), "dst"),
        (lambda rank: gather([1], dst=2), "not a rank"),
    ],
)
def test_bad_input_on_one_rank_raises_on_all(call, words):
    raises_on_all(2, call, words)


def test_tensors_in_lists_come_back_detached_and_a_negated_view_is_sorted():
    weight = torch.ones(3, requires_grad=True)
    rows = gather([{"y": 2 * weight}, {"y": weight[:1]}])
    assert [(row["y"].tolist(), row["y"].requires_grad) for row in rows] == [([2, 2, 2], False), ([1], False)]
    assert gather(torch.tensor([1j, 2j]).conj().imag, indices=[1, 0]).tolist() == [-2, -1]


def test_indices_that_are_still_in_batches_are_refused():
    with pytest.raises(ReloaderError, match=r"\+=, not append"):
        gather(torch.zeros(3), indices=[[0, 1], [2]])
