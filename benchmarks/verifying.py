"""What it costs that ranks verify each other: in time, in bytes sent and in the store's keys."""

import torch.distributed as dist
from torch.utils.data import DataLoader

import reloader
from benchmarks import traffic
from benchmarks.measure import FLOOR, OURS, Busy, Row, drain, race

RANKS = 2
SAMPLES = 16_384
ROUNDS = 7


def rows():
    yield from _epoch_times()
    if dist.get_rank() == 0:
        yield from _bytes_sent()
        yield from _keys_in_the_store()
    dist.barrier()


def _epoch_times():
    ways = {
        "verified": {},
        "`verify=False`": {"verify": False},
        "no communication": {"rank": dist.get_rank(), "world_size": RANKS},
    }

    def new_loader(way):
        return reloader.distribute(DataLoader(Busy(SAMPLES), batch_size=32, shuffle=True), "train", **ways[way])

    used = {way: new_loader(way) for way in ways}
    for loader in used.values():
        drain(loader)

    epochs = {
        "`distribute` and a first verified epoch": {way: lambda way=way: drain(new_loader(way)) for way in ways},
        "A later verified epoch": {way: lambda way=way: drain(used[way]) for way in ways},
    }
    for what, contestants in epochs.items():
        times = race(contestants, ROUNDS)
        verified = times.pop("verified")
        for way, seconds in times.items():
            yield Row(f"{what}, beside {way}", {OURS: verified, FLOOR: seconds}, over_floor=0.02)


def _bytes_sent():
    on_two_ranks = traffic.measure_apart("bytes", 2)
    on_more_ranks = {world: traffic.measure_apart("bytes", world) for world in (8, 32)}
    for what, floor in on_two_ranks.items():
        yield Row(f"Sent for {what}, W = 2", {OURS: floor}, "bytes", interface="forked")
        for world, sent in on_more_ranks.items():
            yield Row(f"Sent for {what}, W = {world}", {OURS: sent[what], FLOOR: floor}, "bytes", interface="forked")


def _keys_in_the_store():
    keys = traffic.measure_apart("keys", RANKS)
    yield Row("The store after 10 epochs with calls", {OURS: keys["10"]}, "keys", interface="forked")
    after_many = {OURS: keys["100"], FLOOR: keys["10"]}
    yield Row("The store after 100 epochs with calls", after_many, "keys", over_floor=0, interface="forked")
