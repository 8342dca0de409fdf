"""A shuffled Hugging Face stream of 1,000 local shards on two processes, beside Accelerate and torchdata."""

import contextlib
import itertools
import json
import pathlib
import tempfile

import datasets
import torch.distributed as dist
from accelerate.data_loader import prepare_data_loader, skip_first_batches
from datasets.distributed import split_dataset_by_node
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import reloader
from benchmarks.measure import OURS, Row, drain, race
from benchmarks.report import amount

RANKS = 2
SHARDS, ROWS_A_SHARD, BATCH, BUFFER = 1000, 1000, 32, 1000
N = SHARDS * ROWS_A_SHARD


def from_rank_0(value):
    dist.broadcast_object_list(box := [value])
    return box[0]


def from_all_ranks(values):
    dist.all_gather_object(shares := [None] * RANKS, values)
    return list(itertools.chain(*shares))


@contextlib.contextmanager
def local_stream():
    datasets.config.HF_HUB_OFFLINE = True
    with tempfile.TemporaryDirectory() as own_folder:
        folder = from_rank_0(own_folder)
        paths = [f"{folder}/{number:04}.jsonl" for number in range(SHARDS)]
        for number in range(dist.get_rank(), SHARDS, RANKS):
            ids = range(number * ROWS_A_SHARD, (number + 1) * ROWS_A_SHARD)
            lines = (json.dumps({"id": n, "text": f"document {n} " * 20}) + "\n" for n in ids)
            pathlib.Path(paths[number]).write_text("".join(lines))
        dist.barrier()
        yield datasets.load_dataset("json", data_files=paths, split="train", streaming=True, cache_dir=own_folder)
        dist.barrier()


def shuffled(stream):
    return stream.shuffle(seed=0, buffer_size=BUFFER)


def ours(stream):
    return reloader.distribute(DataLoader(reloader.Shards(stream, shuffle=True), BATCH), "train", seed=0)


def by_node(stream, cls=DataLoader):
    return cls(split_dataset_by_node(stream, dist.get_rank(), RANKS), BATCH)


def ids_of(batches, loader):
    return [n for batch in batches if not getattr(loader, "is_padding", False) for n in batch["id"].tolist()]


def rows():
    with local_stream() as files:
        stream = shuffled(files)
        yield from _resuming(stream)
        yield Row("Rows read in an epoch of that stream", {OURS: _rows_read(files) / N}, "times", at_most=1.1)
        contestants = {OURS: lambda: drain(ours(stream)), "split_dataset_by_node": lambda: drain(by_node(stream))}
        yield Row("An epoch of that stream", race(contestants, 3), times=0.91)  # at most 10% longer


def _rows_read(files):
    def count(batch):
        counts.append(len(batch["id"]))
        return batch

    counts = []
    drain(ours(shuffled(files.map(count, batched=True, batch_size=ROWS_A_SHARD))))
    return sum(from_all_ranks(counts))


def _resuming(stream):
    done = int(0.9 * N / RANKS / BATCH)
    makers = {OURS: lambda: ours(stream), "torchdata": lambda: by_node(stream, StatefulDataLoader)}
    states, lost = {}, {}

    def restored(name):
        loader = makers[name]()
        loader.load_state_dict(states[name])
        return loader

    for name, make in makers.items():
        batches = iter(loader := make())
        seen = ids_of(itertools.islice(batches, done), loader)
        states[name] = from_rank_0(loader.state_dict()) if name == OURS else loader.state_dict()
        drain(batches)
        seen = from_all_ranks(seen + ids_of(loader := restored(name), loader))
        assert name != OURS or len(seen) == len(set(seen))
        lost[name] = N - len(set(seen))

    def accelerate():
        loader = DataLoader(stream, BATCH)
        loader = prepare_data_loader(loader, num_processes=RANKS, process_index=dist.get_rank(), rng_types=[])
        return skip_first_batches(loader, done)

    def two_batches(loader):  # one alone would be a look, which leaves out the ranks' checks
        drain(itertools.islice(loader, 2))

    times = race({name: lambda name=name: two_batches(restored(name)) for name in makers})
    times |= race({"Accelerate": lambda: two_batches(accelerate())}, 2)
    # torchdata does not resume exactly, so it stands beside the race and not in it.
    beside = f"torchdata takes {amount(times.pop('torchdata'), 's')} and loses {lost['torchdata']:,}"
    yield Row("Resuming at 90% of a shuffled stream of 1,000 shards", times, times=50)
    yield Row(f"Samples lost in that resume ({beside})", {OURS: lost[OURS]}, "samples", at_most=0)
