"""Streams, equal shapes and the frameworks' evaluation on two processes, each on a small and on a large input."""

import itertools
import tempfile

import accelerate
import torch
import torch.distributed as dist
import transformers
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import reloader
import reloader.accelerate
import reloader.transformers
from benchmarks import frameworks, peers
from benchmarks.measure import FLOOR, OURS, Row, drain, race
from benchmarks.streams import from_rank_0

RANKS = 2
BATCH = 32
ROWS_A_SHARD = 500


def read(shard):
    """About as cheap as reading gets: rows of a tensor."""
    return torch.full((ROWS_A_SHARD, 64), shard).unbind()


class SplitByHand(IterableDataset):
    """Gives each rank every other shard. With unequal shards, training on this would hang."""

    def __init__(self, shards):
        self.shards = range(dist.get_rank(), shards, RANKS)
        self.done = 0

    def __iter__(self):
        finished, rows = divmod(self.done, ROWS_A_SHARD)
        for row in itertools.islice(itertools.chain.from_iterable(map(read, self.shards[finished:])), rows, None):
            self.done += 1
            yield row
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


def in_step(loader):
    """Stops all ranks when one has run out, which is the least that keeps training from hanging."""
    batches = iter(loader)
    while True:
        batch = next(batches, None)
        ended = torch.tensor([float(batch is None)])
        dist.all_reduce(ended)
        if ended:
            return
        yield batch


def row_sums(batch):
    return {"sum": batch.sum(1)}


def gathered_by_hand(loader):
    own = peers.joined(list(map(row_sums, loader)))["sum"]
    dist.all_gather([torch.empty_like(own) for _ in range(RANKS)], own)


def streams(shards):
    def sharded():
        return DataLoader(reloader.Shards(range(shards), read), BATCH)

    def split(cls=DataLoader):
        return cls(SplitByHand(shards), BATCH)

    def presharded():
        return reloader.distribute(split(), "train", presharded=True)

    size = f"{shards * ROWS_A_SHARD:,} cheap samples"
    ways = {
        "`Shards`": lambda: drain(reloader.distribute(sharded(), "train")),
        "a presharded stream": lambda: drain(presharded()),
    }
    for name, epoch in ways.items():
        contestants = {OURS: epoch, "in step by hand": lambda: drain(in_step(split())), FLOOR: lambda: drain(split())}
        yield Row(f"An epoch of {name}, {size}", race(contestants), times=1)
    contestants = {OURS: lambda: reloader.predict(row_sums, sharded()), "by hand": lambda: gathered_by_hand(split())}
    yield Row(f"`predict` over `Shards`, {size}", race(contestants), times=1)
    makers = {OURS: presharded, "torchdata": lambda: split(StatefulDataLoader)}
    done = int(0.9 * shards * ROWS_A_SHARD / RANKS / BATCH)
    contestants = {name: resumer(make, done) for name, make in makers.items()}
    yield Row(f"Resuming a stream from its own state at 90%, {size}", race(contestants), times=1)


def resumer(make, done):
    loader = make()
    batches = iter(loader)
    drain(itertools.islice(batches, done))
    state = loader.state_dict()
    drain(batches)

    def resume():
        restored = make()
        restored.load_state_dict(state)
        drain(itertools.islice(restored, 2))

    return resume


def equal_shapes(size):
    data = list(torch.zeros(size, 64))
    contestants = {
        OURS: lambda: drain(reloader.distribute(DataLoader(data, BATCH, shuffle=True), "train", pad="samples")),
        "DistributedSampler": lambda: drain(DataLoader(data, BATCH, sampler=DistributedSampler(data))),
    }
    yield Row(f'An epoch with `pad="samples"`, {size:,} cheap samples', race(contestants), times=1)


def evaluating(size, folder):
    data = [{"input_ids": row, "labels": row} for row in torch.randint(0, 256, (size, frameworks.LENGTH))]
    settings = frameworks.arguments(folder, per_device_eval_batch_size=BATCH)
    classes = {OURS: reloader.transformers.Trainer, "its own": transformers.Trainer}
    trainers = {name: frameworks.trainer_of(cls, settings) for name, cls in classes.items()}
    times = race({name: lambda trainer=trainer: trainer.evaluate(data) for name, trainer in trainers.items()})
    yield Row(f"`Trainer.evaluate` of a tiny GPT-2, {size:,} samples", times, times=1, interface="Trainer")

    model = frameworks.new_model().eval()

    @torch.no_grad()
    def evaluate(prepare):
        accelerator = accelerate.Accelerator(cpu=True)
        for batch in prepare(accelerator, DataLoader(data, BATCH)):
            accelerator.gather_for_metrics(model(**batch).logits.argmax(-1))

    contestants = {
        OURS: lambda: evaluate(lambda *given: reloader.accelerate.prepare(*given, "validate")),
        "its own": lambda: evaluate(accelerate.Accelerator.prepare),
    }
    yield Row(
        f"The same with `gather_for_metrics`, {size:,} samples", race(contestants), times=1, interface="Accelerate"
    )


def rows():
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    for shards in (4, 400):
        yield from streams(shards)
    for size in (1001, 200_001):
        yield from equal_shapes(size)
    with tempfile.TemporaryDirectory() as folder:
        for size in (101, 5001):
            yield from evaluating(size, from_rank_0(folder))
        dist.barrier()
