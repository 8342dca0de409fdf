"""Run each rank in a new process that can use the GPU, which tests/conftest.py hides from pytest's own process."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from pathlib import Path

import pytest

from tests.support import ROOT, free_port

TIMEOUT_SECONDS = 100


@pytest.fixture(scope="session")
def gpu_environment(original_environment, tmp_path_factory):
    """The environment variables of a rank. Skips the test if there is no GPU."""
    probe = "import torch; print(torch.cuda.is_available() and torch.distributed.is_nccl_available())"
    output = subprocess.check_output([sys.executable, "-c", probe], env=original_environment, timeout=TIMEOUT_SECONDS)
    if output.split()[-1] != b"True":
        pytest.skip("needs a CUDA device and NCCL")
    metadata_directory = tmp_path_factory.mktemp("metadata")
    write_entry_points(metadata_directory)
    python_path = [ROOT, metadata_directory, original_environment.get("PYTHONPATH")]
    return original_environment | {
        "PYTHONPATH": os.pathsep.join(str(path) for path in python_path if path),
        "OMP_NUM_THREADS": "1",
    }


def write_entry_points(directory):
    """Write the package metadata through which Lightning finds the callback, so that no installation is needed."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    dist_info = directory / f"{project['name'].replace('-', '_')}-0.dist-info"
    dist_info.mkdir()
    (dist_info / "METADATA").write_text(f"Name: {project['name']}\nVersion: 0\n")
    with (dist_info / "entry_points.txt").open("w") as file:
        for group, entries in project["entry-points"].items():
            print(f"[{group}]", *(f"{name} = {target}" for name, target in entries.items()), sep="\n", file=file)


def make_launcher_environment(rank, world_size, port):
    """The variables of torchrun with one rank per node. NCCL lets ranks share a GPU if their host IDs differ."""
    if world_size == 1:
        return {}
    return {
        "TORCHELASTIC_RUN_ID": "test",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "RANK": str(rank),
        "GROUP_RANK": str(rank),
        "WORLD_SIZE": str(world_size),
        "LOCAL_RANK": "0",
        "LOCAL_WORLD_SIZE": "1",
        "NCCL_HOSTID": f"host-{rank}",
        "NCCL_IB_DISABLE": "1",
        "NCCL_SOCKET_IFNAME": "lo",
        "GLOO_SOCKET_IFNAME": "lo",
    }


def wait_for_ranks(processes):
    """Wait until all `processes` succeed, one fails or `TIMEOUT_SECONDS` pass. Returns their exit codes."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while True:
        exit_codes = [process.poll() for process in processes]
        if any(exit_codes) or None not in exit_codes or time.monotonic() > deadline:
            return exit_codes
        time.sleep(0.05)


def kill_process_group(process):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


@pytest.fixture
def run_ranks(gpu_environment, tmp_path):
    """Returns a function that calls a module-level `function(*args)` on each rank, and lists the results by rank."""

    def run_function(function, *args, world_size=2):
        directory = Path(tempfile.mkdtemp(prefix="ranks-", dir=tmp_path))
        (directory / "call.pickle").write_bytes(pickle.dumps((function, args)))
        port = free_port()
        processes = []
        with contextlib.ExitStack() as stack:
            for rank in range(world_size):
                process = subprocess.Popen(
                    [sys.executable, "-m", "tests.gpu.rank", directory, str(rank), str(TIMEOUT_SECONDS)],
                    env=gpu_environment | make_launcher_environment(rank, world_size, port),
                    stdout=stack.enter_context((directory / f"{rank}.log").open("w")),
                    stderr=subprocess.STDOUT,
                    start_new_session=True,
                )
                stack.callback(kill_process_group, process)
                processes.append(process)
            exit_codes = wait_for_ranks(processes)
        if exit_codes != [0] * world_size:
            logs = [f"--- rank {rank} ---\n{(directory / f'{rank}.log').read_text()}" for rank in range(world_size)]
            pytest.fail("\n".join([f"Exit codes (None if still running): {exit_codes}", *logs]), pytrace=False)
        return [pickle.loads((directory / f"{rank}.pickle").read_bytes()) for rank in range(world_size)]

    return run_function
