import collections
import dataclasses
import warnings

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

from reloader import ReloaderError, ReloaderWarning, extract_batch_size, register_batch_type
from tests.support import import_library

Pair = collections.namedtuple("Pair", "x y")
Record = dataclasses.make_dataclass("Record", ["x", "y"])
rows = torch.zeros


def detection(boxes):
    return [rows(3, 5 + n, 6) for n in range(4)], [{"boxes": rows(n, 4), "labels": rows(n)} for n in boxes]


FOUR = {
    "tensor": lambda: rows(4, 2),
    "array": lambda: np.zeros((4, 2)),
    "nested": lambda: {"a": [rows(4), (np.zeros(4), Pair(rows(4, 1), Record(rows(4), None)))]},
    "strings": lambda: ["a", "bb", "c", "d"],
    "numbers": lambda: [1, 2.0, 3, 4],
    "strings and tensor": lambda: {"text": list("abcd"), "x": rows(4)},
    "scalars beside": lambda: {"step": rows(()), "n": 3, "name": "train", "none": None, "x": rows(4)},
    "encoding of tensors": lambda: import_library("transformers").BatchEncoding(
        {"ids": rows(4, 7), "mask": rows(4, 7)}
    ),
    "encoding of lists": lambda: import_library("transformers").BatchEncoding({"ids": [[1, 2], [3], [4, 5], [6]]}),
    "tensordict": lambda: import_library("tensordict").TensorDict({"x": rows(4, 2)}, [4]),
    "nested tensor": lambda: torch.nested.nested_tensor([rows(n) for n in (1, 2, 3, 5)], layout=torch.jagged),
    "packed": lambda: pack_sequence([rows(n) for n in (5, 3, 2, 2)]),
    "detection": lambda: detection([1, 2, 5, 0]),
    "detection with three boxes each": lambda: detection([3, 3, 3, 3]),
    "fields": lambda: [rows(4, 3), rows(4)],
}


@pytest.mark.parametrize("name", FOUR)
def test_batches_of_four(name):
    assert extract_batch_size(FOUR[name]()) == 4


def test_a_scalar_is_one_sample_and_a_batch_of_graphs_counts_graphs():
    assert extract_batch_size(rows(())) == 1
    data = import_library("torch_geometric.data")
    assert extract_batch_size(data.Batch.from_data_list([data.Data(x=rows(5, 1))] * 2)) == 2


@pytest.mark.parametrize(
    ("batch", "words", "first"),
    [
        ([rows(5), rows(8), rows(2)], r"batch\[0\] has 5, batch\[1\] has 8, batch\[2\] has 2", 5),
        ({"x": rows(4), "y": rows(7)}, r"batch\['x'\] has 4, batch\['y'\] has 7", 4),
    ],
)
def test_a_conflict_names_the_paths_or_warns_once(batch, words, first):
    with pytest.raises(ValueError, match=words):
        extract_batch_size(batch)
    with pytest.warns(ReloaderWarning, match=words):
        assert extract_batch_size(batch, strict=False) == first
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert extract_batch_size(batch, strict=False) == first


def test_batches_of_no_size_are_refused_and_not_consumed():
    generator, circular = (n for n in range(3)), []
    circular.append(circular)
    for batch in ("text", [], {}, generator, circular, object()):
        with pytest.raises(ReloaderError):
            extract_batch_size(batch)
    assert list(generator) == [0, 1, 2]


def test_a_registered_class_and_its_subclasses_are_understood():
    class Clips(dict):
        pass

    class LongClips(Clips):
        pass

    assert extract_batch_size(LongClips(frames=rows(30))) == 30
    register_batch_type(Clips, lambda clips: len(clips["frames"]) // 10)
    assert extract_batch_size([LongClips(frames=rows(30)), rows(3)]) == 3
