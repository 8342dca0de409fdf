"""The pinned-memory check, which also runs on the simulated GPU."""

import itertools
from typing import NamedTuple

from tests.gpu.fixtures import SAMPLE_COUNT, make_loader


class BatchRecord(NamedTuple):
    real_indices: list[int]
    row_count: int
    is_padding: bool
    pinned_fields: set[str]


def record_batch(loader, batch):
    real_indices = [] if loader.is_padding else batch["index"][loader.sample_mask].tolist()
    pinned_fields = {name for name, tensor in batch.items() if tensor.is_pinned()}
    return BatchRecord(real_indices, len(batch["index"]), loader.is_padding, pinned_fields)


def record_epochs(source, num_workers, pin_memory):
    """For each mode and value of `pad`: the records of two peeked batches, and of the epoch that follows them."""
    records = {}
    for mode, pad in itertools.product(["train", "validate"], [True, "samples"]):
        loader = make_loader(source, mode, num_workers=num_workers, pin_memory=pin_memory, pad=pad)
        peeked = [record_batch(loader, next(iter(loader))) for _ in range(2)]
        records[mode, pad] = peeked, [record_batch(loader, batch) for batch in loader]
    return records


def assert_pinned_fields(source, records_by_rank, expected_fields):
    all_records = []
    for case in records_by_rank[0]:
        indices = []
        for rank, records in enumerate(records_by_rank):
            peeked, epoch = records[case]
            assert all(each.pinned_fields == expected_fields for each in peeked + epoch), (case, rank, peeked, epoch)
            indices += [index for each in epoch for index in each.real_indices]
            all_records += epoch
        assert sorted(indices) == list(range(SAMPLE_COUNT)), case
    if source != "indexed":  # There the ranks split the last samples instead.
        assert any(each.is_padding for each in all_records), "no padding batch was checked"
    assert any(0 < len(each.real_indices) < each.row_count for each in all_records), "no repeated row was checked"
