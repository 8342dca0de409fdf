"""What `torchrun`, `srun` or `mpirun` says about this process, and starting the process group from that."""

import atexit
import os
from typing import NamedTuple

import torch
import torch.distributed as dist

from reloader._errors import ReloaderRuntimeError
from reloader._random import accelerator_type

# Slurm numbers the steps that `srun` starts from 0, and gives the batch script and an interactive shell such numbers.
_SPECIAL_SLURM_STEPS = 0xFFFFFFF0


class Launch(NamedTuple):
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0


def launch() -> Launch:
    """This process's place by the launcher's variables. The innermost launcher counts, as `torchrun` inside `srun`."""
    variables = [
        ("RANK", "WORLD_SIZE", "LOCAL_RANK"),
        ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
        ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
    ]
    if _in_slurm_step():
        variables[2:2] = [("SLURM_PROCID", size, "SLURM_LOCALID") for size in ("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")]
    for rank, size, local_rank in variables:
        if os.environ.get(size):
            return Launch(_number(rank), _number(size), _number(local_rank))
    return Launch(rank=_number("RANK"))


def _number(variable: str) -> int:
    return int(os.environ.get(variable) or 0)


def _in_slurm_step() -> bool:
    """A lone `python` inside `sbatch` sees SLURM_NTASKS too, but belongs to no step."""
    step = os.environ.get("SLURM_STEP_ID") or os.environ.get("SLURM_STEPID") or ""
    if step.isdigit():
        return int(step) < _SPECIAL_SLURM_STEPS
    return "SLURM_STEP_NUM_TASKS" in os.environ or _number("SLURM_PROCID") > 0


def has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def global_rank() -> int:
    """This process's rank in the whole job, also before its group has started."""
    return dist.get_rank() if has_group() else launch().rank


def own_device(kind: str) -> torch.device:
    """This rank's accelerator of a `kind`: the current one if the user has set that, and else its local rank's."""
    module = getattr(torch, kind, None)
    if module is None or not hasattr(module, "current_device"):
        return torch.device(kind)
    return torch.device(kind, module.current_device() or launch().local_rank % max(module.device_count(), 1))


def start_group_if_launched() -> bool:
    """Under a launcher, start the process group unless there is one. Says whether it did."""
    place = launch()
    if has_group() or place.world_size == 1:
        return False
    if not (os.environ.get("MASTER_ADDR") and os.environ.get("MASTER_PORT")):
        raise ReloaderRuntimeError(
            f"This job has {place.world_size} ranks but no process group, and nothing says where they meet. Set "
            "MASTER_ADDR to rank 0's host and MASTER_PORT to a free port, or call "
            "torch.distributed.init_process_group() first."
        )
    dist.init_process_group(_backends(), rank=place.rank, world_size=place.world_size)
    atexit.register(_destroy_group)
    return True


def _backends() -> str:
    """Gloo for CPU tensors, and the accelerator's own backend for its tensors. That one connects only when used."""
    kind = accelerator_type()
    if kind is None or not getattr(torch, kind).is_available():
        return "gloo"
    backend = dist.Backend.default_device_backend_map.get(kind, "gloo")
    if backend == "gloo" or not dist.is_backend_available(backend):
        return "gloo"
    return f"cpu:gloo,{kind}:{backend}"


def _destroy_group() -> None:
    if has_group():
        dist.destroy_process_group()


def is_fully_sharded(module: object) -> bool:
    """Whether either version of FSDP has split this module's parameters over the ranks."""
    names = (cls.__module__ for cls in type(module).__mro__)
    return any(name.startswith("torch.distributed") and ".fsdp" in name for name in names)
