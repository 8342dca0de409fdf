"""MMEngine's samplers split by rank themselves, and the endless one yields from a generator that it stores."""

from itertools import islice

import pytest
from torch.utils.data import DataLoader

from reloader import distribute, update_dataloader
from tests.libraries import checks
from tests.support import flat, import_library, on_ranks, raises_on_all

mmengine_dataset = import_library("mmengine.dataset")

N = 12
DATA = [{"inputs": number, "name": f"image {number}"} for number in range(N)]


def ids(batch):
    return batch["inputs"]


def loader_of(sampler):
    return DataLoader(DATA, batch_size=4, sampler=sampler, collate_fn=mmengine_dataset.pseudo_collate)


def default():
    return loader_of(mmengine_dataset.DefaultSampler(DATA, seed=1))


def endless():
    return loader_of(mmengine_dataset.InfiniteSampler(DATA, seed=1))


def first(count, loader):
    return checks.read(islice(loader, count), ids)


def test_rebuilds():
    checks.check_rebuilds(default(), ids)


def test_shards():
    checks.check_shards(default, range(N), ids)


def test_resumes():
    checks.check_resumes(default, ids)


def test_predicts():
    checks.check_predicts(default(), range(N), ids)


def test_a_sampler_that_splits_by_rank_must_be_called_presharded():
    def two_epochs(rank):
        share = distribute(default(), "train")
        return [checks.read(share, ids) for _ in range(2)]

    raises_on_all(2, two_epochs, "presharded=True")
    checks.check_shards_on_ranks(default, range(N), ids, presharded=True)


def test_an_endless_loader_rebuilds_and_the_original_goes_on():
    loader = endless()
    assert checks.read(update_dataloader(loader, [5, 0, 3], "predict"), ids) == [[5, 0, 3]]
    assert first(7, loader) == first(7, endless())


def test_an_endless_loader_is_dealt_out_in_its_own_order():
    expected = first(8, endless())
    for rank in range(2):
        assert first(4, distribute(endless(), "train", rank=rank, world_size=2)) == expected[rank::2]


def test_an_endless_loader_still_works_after_distribute_and_len():
    loader = endless()
    assert len(distribute(loader, "train")) == len(loader)
    assert len(first(7, loader)) == 7


def test_an_endless_loader_is_dealt_out_on_real_ranks():
    loader = endless()  # made before the ranks exist, so it does not split
    shares = on_ranks(2, lambda rank: first(4, distribute(loader, "train")))
    expected = first(8, endless())
    assert shares == [expected[0::2], expected[1::2]]


def test_an_endless_loader_that_splits_by_rank_shards_on_real_ranks():
    shares = on_ranks(2, lambda rank: first(3, distribute(endless(), "train", presharded=True)))
    assert sorted(flat(shares)) == sorted(2 * list(range(N)))


@pytest.mark.parametrize("step", range(1, 8))
def test_an_endless_loader_resumes(step):
    loader = distribute(endless(), "train", seed=0)
    batches = iter(loader)
    for _ in range(step):
        next(batches)
    restored = distribute(endless(), "train", seed=0)
    restored.load_state_dict(checks.saved(loader))
    assert first(4, restored) == first(step + 4, endless())[step:]


def test_an_endless_loader_predicts_a_limited_number_of_batches():
    assert checks.predicted(endless(), ids, limit_batches=3).outputs.tolist() == list(range(N))
