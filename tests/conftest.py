import multiprocessing
import os

ORIGINAL_ENVIRONMENT = dict(os.environ)
# The tests fork their ranks, which is safe only without a GPU context or a thread pool.
os.environ.update(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")
os.environ.update(NO_ALBUMENTATIONS_UPDATE="1")

import pytest
import torch

from tests.forkserver import start_fork_server
from tests.support import seed_all

torch.set_num_threads(1)
# Autograd starts a thread for each device at its first use, after which no forked rank can use it. Fake tensors, as in
# `torch.compile`, make up CUDA devices, so the first use has to come before any test.
torch.ones((), requires_grad=True).backward()


@pytest.fixture(autouse=True)
def select_start_method(request):
    """Workers start as Python's default has it, by `forkserver`, unless the test is marked `fork_workers`."""
    start_fork_server()
    method = "fork" if request.node.get_closest_marker("fork_workers") else "forkserver"
    multiprocessing.set_start_method(method, force=True)
    yield
    # Left to the cycle collector, each persistent worker would delay a later test by five seconds.
    for worker in multiprocessing.active_children():
        if worker._popen.method == "forkserver":
            worker.kill()


@pytest.fixture(scope="session")
def original_environment():
    """The environment variables that pytest was started with, for subprocesses that use the GPUs."""
    return ORIGINAL_ENVIRONMENT


@pytest.fixture(autouse=True)
def seeded_in_a_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    seed_all(0)


@pytest.fixture(autouse=True)
def no_patch_is_left_on_the_dataloader():
    init = torch.utils.data.DataLoader.__init__
    yield
    assert torch.utils.data.DataLoader.__init__ is init
