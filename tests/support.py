"""Real ranks on loopback, and datasets that show what was done to them."""

import contextlib
import faulthandler
import gc
import importlib
import importlib.util
import multiprocessing.connection
import os
import pathlib
import pickle
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import Dataset, IterableDataset, get_worker_info

import reloader
from tests.forkserver import use_inherited_fork_server

ROOT = pathlib.Path(__file__).parent.parent
# `tox -e libraries` installs these. They do not import on the latest torch, are heavy, or need a compiler.
OPTIONAL_LIBRARIES = {
    "albumentations",
    "ignite",
    "lhotse",
    "litdata",
    "mmengine",
    "monai",
    "opacus",
    "pytorch_metric_learning",
    "recbole",
    "speechbrain",
    "torch_geometric",
    "ultralytics",
}


def import_library(module):
    """Import a third-party module. Only a missing optional library skips the test, and not in `tox -e libraries`."""
    library = module.partition(".")[0]
    may_be_missing = library in OPTIONAL_LIBRARIES and not os.environ.get("RELOADER_REQUIRE_ALL_LIBRARIES")
    if may_be_missing and not importlib.util.find_spec(library):
        pytest.skip(f"{library} is tested by `tox -e libraries`", allow_module_level=True)
    return importlib.import_module(module)


def seed_all(seed):
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def noise():
    return torch.rand(()).item(), np.random.randn(), random.random()


def free_port():
    """One below the range that the system hands out, where a client could take it before the server has started."""
    while True:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", random.SystemRandom().randrange(20_000, 29_000)))
            return probe.getsockname()[1]


def outcomes(world, function, group=True, timeout=60, backend="gloo"):
    """What `function(rank)` returns or raises in each of `world` processes, which are seeded differently."""
    port = free_port()

    def main(rank, folder):
        gc.freeze()  # finalizing the parent's garbage here would take locks that belong to its loaders' workers
        use_inherited_fork_server()
        faulthandler.dump_traceback_later(timeout - 1, file=sys.__stderr__)
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), TORCHELASTIC_RUN_ID="test", GROUP_RANK="0")
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world), LOCAL_WORLD_SIZE=str(world))
        seed_all(100 + rank)
        try:
            if group:
                dist.init_process_group(backend, init_method=f"file://{folder}/store", rank=rank, world_size=world)
            result = function(rank)
        except BaseException as error:
            result = error
            error.trace = traceback.format_exc()
        pathlib.Path(folder, f"{rank}.draft").write_bytes(pickle.dumps(result))
        os.rename(f"{folder}/{rank}.draft", f"{folder}/{rank}")
        time.sleep(timeout)  # a rank that has ended must not free another that hangs

    with tempfile.TemporaryDirectory() as folder:
        fork = multiprocessing.get_context("fork")
        processes = [fork.Process(target=main, args=(rank, folder)) for rank in range(world)]
        paths = [pathlib.Path(folder, str(rank)) for rank in range(world)]
        deadline = time.monotonic() + timeout
        for process in processes:
            process.start()
            os.setpgid(process.pid, process.pid)
        try:
            while not all(map(os.path.exists, paths)) and time.monotonic() < deadline:
                if multiprocessing.connection.wait([process.sentinel for process in processes], 0.005):
                    break
            died = time.monotonic() < deadline
        finally:
            for process in processes:
                os.killpg(process.pid, signal.SIGKILL)  # its loader workers too
                process.join()
        missing = ChildProcessError("killed") if died else TimeoutError("this rank hangs")
        return [pickle.loads(path.read_bytes()) if path.exists() else missing for path in paths]


def on_ranks(world, function, **options):
    results = outcomes(world, function, **options)
    errors = [
        f"rank {rank}: {getattr(r, 'trace', r)}" for rank, r in enumerate(results) if isinstance(r, BaseException)
    ]
    assert not errors, "\n".join(errors)
    return results


def raises_on_all(world, function, *words, kind=reloader.ReloaderError, **options):
    for rank, error in enumerate(outcomes(world, function, **options)):
        assert isinstance(error, kind), f"rank {rank}: {getattr(error, 'trace', error)}"
        assert all(word in str(error) for word in words), f"rank {rank}: {error}"


def run(*arguments, processes=None, timeout=200, check=True, **options):
    """Run Python, under torchrun if `processes` is given."""
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={processes}", f"--master-port={free_port()}"]
    command = [sys.executable, *(launcher if processes else []), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def plain(value):
    """Nested lists and numbers, for comparing."""
    if isinstance(value, (torch.Tensor, np.ndarray, np.generic)):
        return value.tolist()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, (list, tuple)) else value


def batches(loader):
    return [plain(batch) for batch in loader]


def flat(nested):
    return [x for item in nested for x in flat(item)] if isinstance(nested, list) else [nested]


class Noisy(Dataset):
    """Each sample is its index, and a number from each global generator."""

    def __init__(self, size):
        self.size, self.reads = size, []

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.reads.append(index)
        return torch.tensor([index, *noise()], dtype=torch.float64)


class Counting(IterableDataset):
    """A stream that splits itself over workers."""

    def __init__(self, start, stop, noisy=False):
        self.values, self.noisy = range(start, stop), noisy

    def __iter__(self):
        worker = get_worker_info()
        for value in self.values[worker.id :: worker.num_workers] if worker else self.values:
            yield torch.tensor([value, *noise()], dtype=torch.float64) if self.noisy else value
