"""Counts what forked gloo ranks send and leave in their `TCPStore`, on loopback. Linux only.

    python -m benchmarks.traffic bytes 8

Bytes are the kernel's `TCP_INFO` counters, `tcpi_bytes_sent` less `tcpi_bytes_retrans`, over all of a rank's sockets.
So they include gloo's and the store's headers, but not TCP's. Each figure is that of the rank that has sent most.
"""

import contextlib
import json
import multiprocessing
import os
import socket
import struct
import subprocess
import sys
import time

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import reloader
from benchmarks.measure import drain

LOOPBACK = "127.0.0.1"
BATCH_SIZE = 32
STEPS = 200
# A step at 100 µs a sample. The ranks sleep for it, so that many fit on few cores.
STEP_SECONDS = BATCH_SIZE * 100e-6
TIMEOUT_SECONDS = 300
# Linux's `struct tcp_info`, up to `tcpi_bytes_sent` and `tcpi_bytes_retrans`.
TCP_INFO = struct.Struct("200xQQ")


def bytes_sent_so_far():
    total = 0
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        # Most descriptors are not TCP sockets.
        with contextlib.suppress(OSError), socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as duplicate:
            sent, sent_again = TCP_INFO.unpack(duplicate.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, TCP_INFO.size))
            total += sent - sent_again
    return total


def bytes_for_each_step(epoch):
    """The first epoch connects the ranks and compares their data, so the second is counted, from start to end."""
    epoch()
    dist.barrier()
    before = bytes_sent_so_far()
    epoch()
    sent = bytes_sent_so_far() - before
    dist.barrier()
    return sent / STEPS


def shared_loader(steps):
    samples = range(steps * BATCH_SIZE * dist.get_world_size())
    return reloader.distribute(DataLoader(samples, BATCH_SIZE, shuffle=True), "train")


def presharded_loader(steps):
    samples = range(steps * BATCH_SIZE * dist.get_world_size())
    share = samples[dist.get_rank() :: dist.get_world_size()]
    return reloader.distribute(DataLoader(share, BATCH_SIZE, shuffle=True), "train", presharded=True)


def train(loader):
    for _ in loader:
        time.sleep(STEP_SECONDS)


def reduce_a_scalar_repeatedly():
    for _ in range(STEPS):
        reloader.all_reduce(torch.ones(()))


def count_bytes(store):
    shared = shared_loader(STEPS)
    presharded = presharded_loader(STEPS)
    return {
        "a training step": bytes_for_each_step(lambda: train(shared)),
        "a presharded training step": bytes_for_each_step(lambda: train(presharded)),
        "a repeated scalar `all_reduce`": bytes_for_each_step(reduce_a_scalar_repeatedly),
    }


def count_keys(store):
    shared = shared_loader(steps=8)
    presharded = presharded_loader(steps=8)
    keys = {}
    for epoch in range(1, 101):
        drain(shared)
        drain(presharded)
        reloader.all_reduce(torch.ones(()))
        reloader.gather(torch.ones(2))
        reloader.predict(lambda batch: batch, DataLoader(range(16), batch_size=2))
        if epoch in (10, 100):
            dist.barrier()
            keys[epoch] = store.num_keys()
            dist.barrier()
    return keys


COUNTERS = {"bytes": count_bytes, "keys": count_keys}


def run_rank(counter, rank, world, port, results):
    store = dist.TCPStore(LOOPBACK, port)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world)
    counts = counter(store)
    dist.barrier()
    results.put(counts)


def measure(counter, world):
    """This process hosts the store, so that the store's answers do not count as a rank's."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    listener = socket.create_server((LOOPBACK, 0))
    port = listener.getsockname()[1]
    fork = multiprocessing.get_context("fork")
    results = fork.Queue()
    # The ranks are forked first, because the store starts a thread.
    for rank in range(world):
        fork.Process(target=run_rank, args=(counter, rank, world, port, results), daemon=True).start()
    store = dist.TCPStore(LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    by_rank = [results.get(timeout=TIMEOUT_SECONDS) for _ in range(world)]
    for process in fork.active_children():
        process.join()
    del store
    return {name: max(counts[name] for counts in by_rank) for name in by_rank[0]}


def measure_apart(counter_name, world):
    """`measure` in a new process, for a caller that has a process group and so cannot fork safely."""
    launchers = ("RANK", "LOCAL_", "WORLD_SIZE", "GROUP_", "ROLE_", "MASTER_", "TORCHELASTIC_")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(launchers)}
    command = [sys.executable, "-m", "benchmarks.traffic", counter_name, str(world)]
    return json.loads(subprocess.run(command, check=True, env=environment, stdout=subprocess.PIPE).stdout)


if __name__ == "__main__":
    print(json.dumps(measure(COUNTERS[sys.argv[1]], int(sys.argv[2]))))
