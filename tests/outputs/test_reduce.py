import math

import numpy as np
import pytest
import torch
import torch.distributed as dist

from reloader import ReloaderError, all_reduce, numpy_metric, sync_ddp, tensor_collection_metric, tensor_metric
from tests.support import on_ranks, outcomes, plain, raises_on_all


@pytest.mark.parametrize("world", [1, 2, 3])
def test_each_op_over_nested_data(world):
    def main(rank):
        data = {"t": torch.tensor([rank, 2.0]), "rest": [np.array([rank], np.int32), rank, torch.tensor(rank).half()]}
        results = [all_reduce(data, op) for op in ("sum", "mean", "avg", "min", dist.ReduceOp.MAX)]
        assert plain(data) == {"t": [rank, 2], "rest": [[rank], rank, rank]}
        assert isinstance(results[0]["rest"][0], np.ndarray) and results[0]["rest"][2].dtype == torch.half
        return plain(results)

    mean = (world - 1) / 2
    values = [(mean * world, 2 * world), (mean, 2), (mean, 2), (0, 2), (world - 1, 2)]
    assert on_ranks(world, main) == [[{"t": [a, b], "rest": [[a], a, a]} for a, b in values]] * world


def test_weights_make_the_mean_exact_and_an_empty_rank_is_ignored():
    def main(rank):
        loss, count = [(0.0, 4), (1.0, 1), (math.nan, 0)][rank]
        return plain(all_reduce([loss, torch.tensor(loss, dtype=torch.float64)], "mean", weight=count))

    assert on_ranks(3, main) == [[0.2, 0.2]] * 3


def test_keys_are_matched_by_name_and_integers_stay_exact():
    def main(rank):
        big = torch.tensor(2**60 + 1)
        data = [{"a": torch.tensor(1.0), "big": big, "only": 8}, {"big": big, "a": torch.tensor(3.0)}][rank]
        return plain(all_reduce(data)), all_reduce(data, "mean")["only"]

    assert on_ranks(2, main) == [({"a": 4, "big": 2**61 + 2, "only": 8}, 8)] * 2


def test_nan_on_any_rank_reaches_the_maximum():
    results = on_ranks(2, lambda rank: all_reduce(torch.tensor([[1, math.nan], [math.nan, 1]][rank]), "max"))
    assert all(result.isnan().all() for result in results)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda rank: all_reduce({"x": torch.ones(rank + 1)}), "data['x']"),
        (lambda rank: all_reduce({"x": [1, "a"][rank]}), "data['x']"),
        (lambda rank: all_reduce(1, ["sum", "max"][rank]), "the reduction"),
        (lambda rank: all_reduce(1, ["sum", "median"][rank]), "median"),
        (lambda rank: all_reduce(1, "mean", weight=rank - 1), "weight must"),
    ],
)
def test_bad_input_on_one_rank_raises_on_all(call, words):
    raises_on_all(2, call, words)


def test_metric_decorators_convert_and_reduce():
    @tensor_metric()
    def total(values):
        return torch.sum(values["x"]).item()

    @numpy_metric(reduce_op="max")
    def largest(values):
        assert type(values) is np.ndarray
        return values.max()

    @tensor_collection_metric(reduce_op="mean")
    def both(number):
        return {"same": number, "constant": 2.0}

    def main(rank):
        results = total({"x": np.array([rank, 1])}), largest(torch.tensor([rank])), *both(rank).values()
        assert all(isinstance(result, torch.Tensor) for result in results)
        return plain(results), sync_ddp()(lambda: [rank])()

    assert on_ranks(2, main) == [([3, 1, 0.5, 2], [1])] * 2


def test_a_metric_that_fails_on_one_rank_raises_on_all():
    first, second = outcomes(2, sync_ddp()(lambda rank: 1 / rank))
    assert isinstance(first, ZeroDivisionError)
    assert isinstance(second, ReloaderError) and "Rank 0 failed: ZeroDivisionError" in str(second)


def test_a_sum_that_is_still_zero_on_one_rank_stays_exact():
    assert on_ranks(2, lambda rank: all_reduce([0, torch.tensor(2**53 + 1)][rank]).item()) == [2**53 + 1] * 2


def test_a_metric_gets_lists_as_tensors_and_flags_as_they_are():
    matches = tensor_metric()(lambda guess, truth, keep: (guess == truth).sum(0, keepdim=keep))
    assert matches([1, 2], [1, 3], keep=True).tolist() == [1]
