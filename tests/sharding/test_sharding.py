import copy
import math
import pickle
import random
import warnings

import pytest
import torch
import torch.distributed as dist
from lightning_fabric.utilities.data import _replace_dunder_methods
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
    random_split,
)

from reloader import (
    ReloaderError,
    ReloaderWarning,
    all_reduce,
    distribute,
    predict,
    replace_dataloader_init_method,
    update_dataloader,
)
from tests import zoo
from tests.sharding.samplers import ByEpoch, Private, Shuffling, Uneven, Varying
from tests.support import Counting, batches, flat, on_ranks, plain, raises_on_all

WORLDS = pytest.mark.parametrize("world", [2, 3])


def steps(loader):
    return [(plain(batch), loader.is_padding, loader.loss_weight) for batch in loader]


def dealt(shares):
    """The ranks' batches in turn."""
    return [share[step] for step in range(max(map(len, shares))) for share in shares if step < len(share)]


@pytest.mark.parametrize("case", range(400))
def test_each_sample_once_with_equal_steps_and_a_true_length(case):
    pick = random.Random(case)
    size, batch, world = pick.randrange(45), pick.choice([1, 2, 3, 4, 7]), pick.randint(1, 5)
    mode, pad = pick.choice(["train", "validate", "test", "predict"]), pick.choice([None, None, True, False])
    drop_last, sampler = pick.random() < 0.4, pick.choice([None, Shuffling(size), size and RandomSampler(range(size))])

    def make(mode, drop_last, **options):
        return distribute(DataLoader(range(size), batch, sampler=sampler or None, drop_last=drop_last), mode, **options)

    loaders = [make(mode, drop_last, rank=rank, world_size=world, pad=pad) for rank in range(world)]
    lengths = [len(loader) for loader in loaders]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        shares = [steps(loader) for loader in loaders]
    assert lengths == [len(share) for share in shares]

    reference = flat(batches(make("test", False, seed=0)))
    assert sorted(reference) == list(range(size))
    whole = 1 if not drop_last or mode == "predict" else batch * world if mode == "train" else batch
    kept = size - size % whole
    assert flat([samples for samples, padding, _ in dealt(shares) if not padding]) == reference[:kept]
    pads = mode == "train" if pad is None else pad
    if pads or (batch > 1 and kept >= world):
        assert set(lengths) == {math.ceil(kept / (batch * world))}
    for step in range(max(lengths)):
        in_round = [share[step] for share in shares if step < len(share)]
        total = sum(len(samples) for samples, padding, _ in in_round if not padding)
        for samples, padding, weight in in_round:
            assert 0 < len(samples) <= batch and weight == (0 if padding else world * len(samples) / total)
            assert not padding or (pads and (batch == 1 or kept < world))


@pytest.fixture(params=["in a script", "in a Trainer's hook"])
def anywhere(request):
    """Lightning patches the constructors too, while it asks for loaders."""
    if request.param == "in a script":
        yield
    else:
        with _replace_dunder_methods(DataLoader, "dataset"), _replace_dunder_methods(BatchSampler):
            yield


@pytest.mark.parametrize("name", [*zoo.REBUILT, *zoo.WHOLE_BATCHES])
def test_every_kind_of_loader_shards_with_true_indices(name, anywhere):
    with replace_dataloader_init_method():
        original = {**zoo.REBUILT, **zoo.WHOLE_BATCHES}[name]()
    loaders = [distribute(original, "validate", rank=rank, world_size=2) for rank in range(2)]
    for _ in range(2):
        seen = []
        for loader in loaders:
            for batch in loader:
                assert zoo.found(name, batch) == loader.batch_indices
                seen += loader.batch_indices
            assert type(loader.loader) is type(original)
        assert sorted(seen) == zoo.DATA


@pytest.mark.parametrize("name", sorted(zoo.NEED_THE_BLOCK - {"precomputed"}))
def test_a_loader_that_needs_the_block_is_refused_or_read_as_a_stream(name):
    with pytest.raises(ReloaderError, match="replace_dataloader_init_method"):
        distribute(zoo.REBUILT[name](), "test")
    shares = [batches(distribute(zoo.REBUILT[name](), "test", rank=r, world_size=2, presharded=False)) for r in (0, 1)]
    assert zoo.found(name, dealt(shares)) == zoo.DATA


@WORLDS
def test_ranks_seeded_differently_share_one_draw_that_changes_each_epoch(world):
    def main(rank):
        samplers = {
            "down": range(11, -1, -1),
            "weighted": WeightedRandomSampler(range(1, 13), 12, replacement=False),
            "custom": Shuffling(12),
            "private": Private(12, seed=5),
            "subset": SubsetRandomSampler(list(range(12))),
            "generator": RandomSampler(range(12), generator=torch.Generator().manual_seed(rank)),
            "four": RandomSampler(range(12), num_samples=4),
        }
        loaders = {name: DataLoader(range(12), 2, sampler=sampler) for name, sampler in samplers.items()}
        loaders["inner generator"] = DataLoader(range(12), batch_sampler=zoo.Chunks(2, samplers["generator"]))
        loaders["four of eleven"] = DataLoader(range(11), batch_sampler=[[1], [3], [5], [7]])
        sharded = {name: distribute(loader, "train", pad=False) for name, loader in loaders.items()}
        return {name: [(torch.rand(rank), batches(loader))[1] for _ in range(2)] for name, loader in sharded.items()}

    results = on_ranks(world, main)
    for name in results[0]:
        first, second = (flat(dealt([result[name][epoch] for result in results])) for epoch in range(2))
        if name == "down":
            assert first == second == list(range(11, -1, -1))
        elif name.startswith("four"):
            assert len(first) == len(set(first)) == 4
        else:
            assert sorted(first) == sorted(second) == list(range(12)) and first != second, name


def test_whole_batches_are_padded_in_training():
    shares = on_ranks(2, lambda _: steps(distribute(DataLoader(range(12), batch_sampler=Uneven(range(12))), "train")))
    assert shares[0] == [([0], False, 0.4), ([5, 6], False, 0.8), ([10, 11], False, 2)]
    assert shares[1] == [([1, 2, 3, 4], False, 1.6), ([7, 8, 9], False, 1.2), ([10, 11], True, 0)]


@WORLDS
def test_the_length_follows_a_batch_sampler_from_epoch_to_epoch(world):
    def main(rank):
        loader = distribute(DataLoader(range(10), batch_sampler=Varying()), "test")
        return [(len(loader), [(batch.tolist(), len(loader)) for batch in loader]) for _ in range(3)]

    for count, epoch in zip([3, 5, 2], zip(*on_ranks(world, main))):
        assert flat([batch for batch, _ in dealt([share for _, share in epoch])]) == list(range(2 * count))
        assert all({length, *(during for _, during in share)} == {len(share)} for length, share in epoch)


def test_nested_samplers_get_the_epoch_before_they_are_read():
    def main(rank):
        outer = Uneven(ByEpoch(12))
        loader = distribute(DataLoader(range(12), batch_sampler=outer), "test")
        loader.set_epoch(4)
        return [(batches(loader), outer.epoch, outer.sampler.epoch) for _ in range(2)]

    for epoch, shares in enumerate(zip(*on_ranks(2, main)), 4):
        reference = ByEpoch(12)
        reference.set_epoch(epoch)
        assert flat(dealt([share[0] for share in shares])) == list(reference)
        assert {share[1:] for share in shares} == {(epoch, epoch)}


class Subclassed(DistributedSampler):
    def __iter__(self):
        return reversed(list(super().__iter__()))


@pytest.mark.parametrize("size", [16, 11])
def test_nothing_is_sharded_twice(size):
    def main(rank):
        data = range(size)
        loaders = [
            DataLoader(data, 2, sampler=DistributedSampler(data)),
            DataLoader(data, 2, sampler=Subclassed(data, seed=3)),
            DataLoader(data, batch_sampler=zoo.Chunks(2, DistributedSampler(data))),
            update_dataloader(DataLoader(data, 2), DistributedSampler(data), "predict"),
            distribute(DataLoader(data, 2, True, drop_last=True), "train"),
            distribute(DataLoader(data[rank::2], 2), "test", presharded=True),
        ]
        return [flat(batches(distribute(loader, "predict"))) for loader in loaders]

    for first, second in zip(*on_ranks(2, main)):
        assert sorted(first + second) == list(range(size))
        assert size == 11 or len(first) == 8


def test_accuracy_over_seven_samples_on_three_ranks():
    def main(rank):
        right = torch.cat(list(distribute(DataLoader([0.0] + [1.0] * 6, 2), "validate")))
        return all_reduce(right.mean(), "mean", weight=len(right)).item()

    assert on_ranks(3, main) == [6 / 7] * 3


def test_nothing_to_do_gives_no_batches():
    def main(rank):
        with pytest.warns(ReloaderWarning, match="No batch is left"):
            dropped = list(distribute(DataLoader([1, 2], 4, drop_last=True), "train"))
        return dropped, list(distribute(DataLoader([], 4), "train"))

    assert on_ranks(2, main) == [([], [])] * 2


@WORLDS
@pytest.mark.parametrize("kind", ["spread", "padded", "whole batches"])
def test_ddp_with_loss_weight_ends_with_the_weights_of_one_process(world, kind):
    x = torch.randn(13, 3, dtype=torch.float64)
    start = torch.nn.Linear(3, 1).double()

    def train(model, weighted_batches):
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
        for rows, weight in weighted_batches:
            optimizer.zero_grad()
            ((model(rows) - rows[:, :1]).square().mean() * weight).backward()
            optimizer.step()
        return torch.cat([parameter.detach().ravel() for parameter in model.parameters()])

    def main(rank):
        options = {"batch_size": 1 if kind == "padded" else 2, "shuffle": True}
        options = {"batch_sampler": Uneven(Shuffling(13))} if kind == "whole batches" else options
        loader, used = distribute(DataLoader(x, **options), "train"), []

        def two_epochs():
            for rows in (rows for _ in range(2) for rows in loader):
                used.append([] if loader.is_padding else loader.batch_indices)
                yield rows, loader.loss_weight

        return train(torch.nn.parallel.DistributedDataParallel(start), two_epochs()), used

    weights, used = zip(*on_ranks(world, main))
    expected = train(start, [(x[flat(list(shares))], 1) for shares in zip(*used)])
    assert sorted(flat(list(used))) == sorted([*range(13)] * 2)
    torch.testing.assert_close(weights, [expected] * world, rtol=0, atol=1e-12)


def test_rank_and_world_size_are_read_at_each_pass():
    def main(rank):
        loader = distribute(DataLoader(range(8), 2, True), "train")
        assert len(loader) == 4 and "train" in repr(loader)
        with pytest.raises(ReloaderError, match="no process group"):
            next(iter(loader))
        alone = flat(batches(distribute(loader, "train", rank=0, world_size=1)))
        dist.init_process_group("gloo")
        return len(loader), sorted(alone), flat(batches(pickle.loads(pickle.dumps(loader))))

    first, second = on_ranks(2, main, group=False)
    assert first[:2] == second[:2] == (2, list(range(8)))
    assert sorted(first[2] + second[2]) == list(range(8))


def test_model_parallel_ranks_get_the_same_share():
    def main(rank):
        groups = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])]
        loader = distribute(DataLoader(range(8), 2, True), "train", group=groups[rank % 2])
        with pytest.raises(ReloaderError, match="pickling"):
            list(pickle.loads(pickle.dumps(loader)))
        with pytest.raises(ReloaderError, match="pickling"):
            predict(lambda batch: batch, pickle.loads(pickle.dumps(loader)))
        regrouped = distribute(pickle.loads(pickle.dumps(loader)), "train", group=groups[rank % 2])
        share = flat(batches(copy.deepcopy(loader)))
        assert flat(batches(regrouped)) == share
        return share

    a, b, c, d = on_ranks(4, main)
    assert (a, c) == (b, d) and sorted(a + c) == list(range(8))


def own_share(rank, size):
    return DataLoader(range(100 * rank, 100 * rank + size), 2)


def steps_in_step(loader):
    """Each takes a collective, as under DDP."""
    return len([dist.all_reduce(batch.sum()) for batch in loader])


def test_presharded_training_with_a_given_rank_is_refused_before_it_can_hang():
    def main(rank):
        steps_in_step(distribute(own_share(rank, 4 + 2 * rank), "train", presharded=True, rank=rank, world_size=2))

    raises_on_all(2, main, "Leave out rank=", "pad=False", timeout=10)


def test_presharded_ranks_follow_that_advice_and_may_evaluate_or_work_alone_with_a_given_rank():
    def main(rank):
        uneven = own_share(rank, 4 + 2 * rank)
        given = {"presharded": True, "rank": rank, "world_size": 2}
        return (
            steps_in_step(distribute(uneven, "train", presharded=True, group=dist.group.WORLD)),
            steps_in_step(distribute(own_share(rank, 4), "train", pad=False, **given)),
            len(list(distribute(uneven, "validate", **given))),
            len(list(distribute(uneven, "train", presharded=True, rank=0, world_size=1))),
        )

    assert on_ranks(2, main, timeout=20) == [(3, 2, 2, 2), (3, 2, 3, 3)]


def eight(**options):
    return DataLoader(range(8), **options)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda rank: distribute(eight(), "train", rank=2, world_size=2), "outside a world of 2"),
        (lambda rank: distribute(eight(), "train", world_size=3), "has 2 ranks"),
        (lambda rank: distribute(DataLoader(range(8 + rank)), "train"), "length: 8 on rank 0, 9 on rank 1"),
        (lambda rank: distribute(DataLoader(random_split(range(99), [50, 49])[0]), "train"), "Subset indices"),
        (lambda rank: distribute(eight(batch_size=1 + rank), "train"), "batch size"),
        (lambda rank: distribute(eight(drop_last=bool(rank)), "train"), "drop_last"),
        (lambda rank: distribute(eight(shuffle=bool(rank)), "train"), "order"),
        (lambda rank: distribute(eight(), "train", seed=rank), "seed"),
        (lambda rank: distribute(eight(), ["train", "eval"][rank]), "Unknown mode"),
        (lambda rank: distribute([eight(), 5][rank], "train"), "got a int"),
        (lambda rank: distribute(DataLoader(Counting(0, 8)), "train"), "presharded=True"),
        (lambda rank: distribute(eight(sampler=Private(8)), "train"), "generator of its own"),
        (lambda rank: distribute(eight(sampler=DistributedSampler(range(8))), "train", seed=1), "conflicts"),
        (lambda rank: distribute(eight(sampler=DistributedSampler(range(8), 2, 0)), "train"), "both have rank=0"),
        (lambda rank: distribute([eight(), eight()], "train"), "each of them"),
    ],
)
def test_bad_input_raises_on_every_rank(call, words):
    raises_on_all(2, lambda rank: list(call(rank)), words)


def test_a_loader_that_loses_a_batch_at_run_time_is_caught():
    class Skips(DataLoader):
        def __iter__(self):
            return (batch for batch in super().__iter__() if batch != 20)

    with pytest.raises(ReloaderError, match="fewer batches"):
        list(distribute(Skips(range(30)), "train"))


def test_the_default_seed():
    def main(rank):
        generator = torch.Generator().manual_seed(7 + rank)
        loaders = [(eight(), {}), (eight(generator=generator), {}), (eight(), {"group": dist.group.WORLD})]
        loaders += [(eight(), {"rank": rank}), (eight(sampler=DistributedSampler(range(8), seed=3)), {})]
        return [distribute(loader, "train", **options).state_dict()["seed"] for loader, options in loaders]

    def drawn(seed):
        return int(torch.empty((), dtype=torch.int64).random_(generator=torch.Generator().manual_seed(seed)))

    assert on_ranks(2, main) == [[drawn(100), drawn(7), 0, 0, 3]] * 2


def test_once_the_ranks_have_agreed_one_can_go_on_without_the_other():
    def main(rank):
        loader = distribute(eight(shuffle=True), "train")
        if not rank:
            told = distribute(eight(), "train", rank=0)
            return len(loader), "train" in repr(loader), len(list(loader)), len(list(told))

    assert on_ranks(2, main, timeout=10)[0] == (4, True, 4, 4)


@pytest.mark.parametrize("epochs", [[3, 3, 3], [0, 0, 1, 1, 5], [300, 300]])
def test_an_epoch_that_is_named_again_on_the_users_sampler_comes_again(epochs):
    sampler = DistributedSampler(range(8), num_replicas=2, rank=0)
    loader = distribute(DataLoader(range(8), 2, sampler=sampler), "train")
    orders = []
    for epoch in epochs:
        sampler.set_epoch(epoch)
        orders.append(tuple(flat(batches(loader))))
        assert loader.state_dict()["epoch"] == epoch + 1
    assert len(set(orders)) == len(set(epochs))
    assert type(pickle.loads(pickle.dumps(sampler)).epoch) is int
    batches(loader)
    assert loader.state_dict()["epoch"] == epochs[-1] + 2


def test_an_attribute_of_the_rebuilt_loader_is_pointed_to():
    loader = distribute(DataLoader(range(4), num_workers=1), "train")
    with pytest.raises(AttributeError, match=r"use \.loader\.num_workers"):
        _ = loader.num_workers
    assert loader.loader.num_workers == 1 and not hasattr(loader, "anything_else")
