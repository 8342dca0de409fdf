"""Every source gives the batches that release 0.2.0 gave, and resumes from the states that it wrote."""

import json

import pytest

from tests.compatibility.golden import JOBS, WORLD_SIZES, run_epoch
from tests.support import ROOT, on_ranks

LINES = (ROOT / "tests/fixtures/golden-0.2.0.jsonl").read_text().splitlines()
RECORDS = {(record["job"], record["world_size"]): record for record in map(json.loads, LINES)}
# The samples that the last step drops depend on the world size, and a presharded loader cannot change it in mid-epoch.
RESIZABLE_JOBS = [
    name for name, job in JOBS.items() if not job.options.get("presharded") and name != "shuffled, drop_last"
]


def restore_loader(name, state):
    loader = JOBS[name].make_loader()
    loader.load_state_dict(state)
    return loader


def list_sample_ids(steps):
    return [sample_id for batch, _, sample_count, _ in steps for sample_id, _ in batch[:sample_count]]


@pytest.mark.parametrize("world_size", WORLD_SIZES)
@pytest.mark.parametrize("name", JOBS)
def test_batches_are_unchanged_from_the_start_and_from_each_state(name, world_size):
    record = RECORDS[name, world_size]
    assert len(record["states"]) == len(JOBS[name].checkpoints)

    def main(rank):
        epochs = record["steps"][rank]
        loader = JOBS[name].make_loader()
        assert [run_epoch(loader) for _ in epochs] == epochs
        for epoch, step_count, state in record["states"]:
            loader = restore_loader(name, state)
            expected = [epochs[epoch][step_count:], *epochs[epoch + 1 :]]
            assert [run_epoch(loader) for _ in expected] == expected, f"after step {step_count} of epoch {epoch}"

    on_ranks(world_size, main)


@pytest.mark.parametrize("name", RESIZABLE_JOBS)
def test_state_from_three_ranks_gives_each_remaining_sample_once_on_two(name):
    record = RECORDS[name, 3]
    epoch, step_count, state = record["states"][0]
    expected = [sample_id for epochs in record["steps"] for sample_id in list_sample_ids(epochs[epoch][step_count:])]
    first, second = on_ranks(2, lambda _: list_sample_ids(run_epoch(restore_loader(name, state))))
    assert expected and sorted(first + second) == sorted(expected)
