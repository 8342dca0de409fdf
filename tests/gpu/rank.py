"""The main module of a rank that the `run_ranks` fixture starts."""

import faulthandler
import multiprocessing
import pickle
import sys
from pathlib import Path

import torch.distributed as dist

# A rank that hangs prints its stacks this long before it is killed.
STACK_DUMP_MARGIN_SECONDS = 10


def main(directory, rank, timeout_seconds):
    faulthandler.dump_traceback_later(timeout_seconds - STACK_DUMP_MARGIN_SECONDS)
    function, args = pickle.loads((directory / "call.pickle").read_bytes())
    multiprocessing.set_start_method("forkserver")
    # Without this, each worker would import torch and the framework again.
    multiprocessing.set_forkserver_preload([name for name in sys.modules if name.startswith("tests.gpu.")])
    (directory / f"{rank}.pickle").write_bytes(pickle.dumps(function(*args)))
    if dist.is_initialized():
        dist.barrier()  # Rank 0 hosts the store, so it must not exit first.
        dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
