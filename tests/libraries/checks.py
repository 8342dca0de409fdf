"""What must hold for any loader.

`make()` builds a new loader, and `ids(batch)` lists the numbers of the samples in one of its batches.
"""

import contextlib
import json

import torch

from reloader import ReloaderError, distribute, predict, update_dataloader
from tests.support import flat, on_ranks, plain

SEED = 0  # the default of torch's DistributedSampler, whose seed must not be contradicted


def numbers(batch):
    return flat(plain(batch))


def read(loader, ids=numbers):
    return [ids(batch) for batch in loader]


def right_or_refused():
    """A block whose assertions must hold, unless the package refuses first."""
    return contextlib.suppress(ReloaderError)


def saved(loader):
    """The loader's state as it comes back from a file."""
    return json.loads(json.dumps(loader.state_dict()))


def real_batches(share, ids=numbers):
    """One pass, without the batches that only pad."""
    return [ids(batch) for batch in share if not share.is_padding]


def check_rebuilds(loader, ids=numbers, samples=range(100), batch_size=4):
    """A new sampler takes effect, and the original keeps its own. `samples[i]` is the number of the i-th sample."""
    before = sorted(flat(read(loader, ids)))
    order = [5, 0, 3, 6, 1, 4]
    index_batches = [order[start : start + batch_size] for start in range(0, len(order), batch_size)]
    expected = [[samples[index] for index in indices] for indices in index_batches]

    for mode in ("train", "predict"):
        rebuilt = update_dataloader(loader, order, mode)
        assert type(rebuilt) is type(loader)
        assert len(rebuilt) == len(expected)
        assert read(rebuilt, ids) == expected
        assert read(rebuilt, ids) == expected, "the second pass differs"
    assert rebuilt.batch_sampler.seen_batch_indices == index_batches
    assert sorted(flat(read(loader, ids))) == before


def check_shards(make, expected, ids=numbers, **options):
    """In each of two epochs, the shares of one, two or three ranks hold the `expected` samples between them."""
    for world_size in (1, 2, 3):
        shares = [
            distribute(make(), "validate", seed=SEED, rank=rank, world_size=world_size, **options)
            for rank in range(world_size)
        ]
        for epoch in range(2):
            seen = [real_batches(share, ids) for share in shares]
            assert sorted(flat(seen)) == sorted(expected), f"epoch {epoch} on {world_size} ranks"
            steps = [len(batches) for batches in seen]
            assert max(steps) - min(steps) <= 1


def train_on_two_ranks(make, ids=numbers, **options):
    """The sorted samples of each of two epochs, from real ranks that must take equal steps."""

    def train(rank):
        share = distribute(make(), "train", seed=SEED, **options)
        return [[[] if share.is_padding else ids(batch) for batch in share] for _ in range(2)]

    epochs = []
    for first, second in zip(*on_ranks(2, train)):
        assert len(first) == len(second)
        epochs.append(sorted(flat(first + second)))
    return epochs


def check_shards_on_ranks(make, expected, ids=numbers, **options):
    assert train_on_two_ranks(make, ids, **options) == [sorted(expected)] * 2


def check_ranks_share_one_draw(make, ids=numbers):
    """For a sampler that draws with replacement: two real ranks see what one process would."""
    alone = distribute(make(), "train", seed=SEED)
    expected = [sorted(flat(read(alone, ids))) for _ in range(2)]
    assert expected[0] != expected[1]
    assert train_on_two_ranks(make, ids) == expected


def check_resumes(make, ids=numbers, **options):
    """A state from any step of epochs 0 and 1 gives the rest of that epoch, and all of the next."""

    def start():
        return distribute(make(), "train", seed=SEED, **options)

    uninterrupted = start()
    epochs = [read(uninterrupted, ids) for _ in range(3)]
    assert all(epochs), "an epoch is empty"

    loader = start()
    checkpoints = []
    for epoch in range(2):
        checkpoints.append((epoch, 0, saved(loader)))
        seen = []
        for batch in loader:
            seen.append(ids(batch))
            checkpoints.append((epoch, len(seen), saved(loader)))
        assert seen == epochs[epoch], "taking a state changed the epoch"

    for epoch, step, state in checkpoints:
        restored = start()
        restored.load_state_dict(state)
        assert read(restored, ids) == epochs[epoch][step:], f"the rest of epoch {epoch} after step {step}"
        assert read(restored, ids) == epochs[epoch + 1], f"the epoch that follows step {step} of epoch {epoch}"


def predicted(loader, ids=numbers, **options):
    """The predictions of a model that returns each sample's number."""
    return predict(lambda batch: torch.tensor(ids(batch), dtype=torch.int64), loader, **options)


def check_predicts(loader, expected, ids=numbers):
    """There is one row for each sample, under its index. `expected[i]` is the number of the i-th sample."""
    result = predicted(loader, ids)
    assert result.outputs.tolist() == list(expected)
    assert result.indices.tolist() == list(range(len(expected)))
