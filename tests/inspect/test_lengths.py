import warnings

import pytest
from torch.utils.data import DataLoader

from reloader import ReloaderWarning, distribute, get_len, has_iterable_dataset, has_len, has_len_all_ranks
from tests.support import Counting, on_ranks, raises_on_all


@pytest.mark.parametrize("error", [TypeError, NotImplementedError, ValueError])
def test_these_errors_mean_no_length(error):
    class Unsized:
        def __len__(self):
            raise error

    assert not has_len(Unsized())
    assert get_len(Unsized()) == float("inf")


def test_length_zero_is_a_length_that_has_len_refuses():
    assert get_len(DataLoader([])) == 0
    with pytest.raises(ValueError, match="length 0"):
        has_len(DataLoader([]))


def test_a_sized_stream_with_workers_warns_once():
    class Sized(Counting):
        def __len__(self):
            return 4

    loader = DataLoader(Sized(0, 4), num_workers=2)
    with pytest.warns(ReloaderWarning, match="2 workers"):
        assert has_len(loader)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert has_len(loader)
    assert has_iterable_dataset(loader) and has_iterable_dataset(distribute(loader, "test"))
    assert not has_iterable_dataset(DataLoader([1]))


def test_all_ranks_get_one_verdict():
    def verdicts(rank):
        with pytest.warns(ReloaderWarning, match=r"ranks \[1\]"):
            partly_empty = has_len_all_ranks([[1, 2], []][rank], allow_zero_length=True)
        return has_len_all_ranks([1] * (rank + 1)), has_len_all_ranks([[1], iter([])][rank]), partly_empty

    assert on_ranks(2, verdicts) == [(True, False, False)] * 2
    raises_on_all(2, lambda rank: has_len_all_ranks([[1, 2], []][rank]), "ranks [1]", kind=ValueError)
    raises_on_all(2, lambda rank: has_len_all_ranks([], allow_zero_length=True), "every rank")
