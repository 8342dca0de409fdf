"""Seeing that all ranks predict with one model."""

from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parameter import is_lazy

from reloader._errors import ReloaderValueError
from reloader._predict.calling import modules_in
from reloader._ranks import Channel, is_fully_sharded, shared
from reloader._sharding import hash_contents

_VALUES_A_PARAMETER = 64
_TENSOR_PARALLEL_NAMES = ("tp", "model", "tensor", "tensor_parallel")
_PASS_GROUP = "If it is split by tensor parallelism, pass the data-parallel group, as in group=mesh['dp']."


def require_one_model(model: Any, channel: Channel) -> None:
    """It looks at a few values of each parameter, so that it is quick for any model."""
    found = channel.share(lambda: [_mark(module, channel) for module in modules_in(model)])
    rank = next((rank for rank, marks in enumerate(found) if marks != found[0]), None)
    if rank is not None:
        raise shared(
            ReloaderValueError(
                f"The model's weights differ between rank 0 and rank {rank}, so a row would depend on who computes it. "
                f"Load the same checkpoint on every rank, or seed them alike before you build it. {_PASS_GROUP} To go "
                "on regardless, pass verify=False."
            )
        )


def _mark(module: torch.nn.Module, channel: Channel) -> str | None:
    is_sharded = any(map(is_fully_sharded, module.modules()))
    by_device: dict[torch.device, list[torch.Tensor]] = {}
    for parameter in module.parameters():
        if hasattr(parameter, "device_mesh"):
            _require_other_batches(parameter, is_sharded, channel)
        elif not (is_sharded or is_lazy(parameter) or parameter.is_meta) and _is_plain(parameter):
            values = parameter.detach().reshape(-1)[:: parameter.numel() // _VALUES_A_PARAMETER | 1]
            by_device.setdefault(parameter.device, []).append(values.float())
    return hash_contents([torch.cat(values).cpu() for values in by_device.values()])


def _is_plain(parameter: torch.Tensor) -> bool:
    return type(parameter) is torch.nn.Parameter and parameter.layout is torch.strided and not parameter.is_complex()


def _require_other_batches(parameter: Any, is_sharded: bool, channel: Channel) -> None:
    """The ranks of a tensor-parallel group must all get the same batch. FSDP's may have their own."""
    mesh = parameter.device_mesh
    names = mesh.mesh_dim_names or [""] * mesh.ndim
    ours = set(dist.get_process_group_ranks(channel.group))
    for dim, placement in enumerate(parameter.placements):
        is_tensor_parallel = not is_sharded or (dim > 0 and names[dim] in _TENSOR_PARALLEL_NAMES)
        partners = ours.intersection(dist.get_process_group_ranks(mesh.get_group(dim)))
        if is_tensor_parallel and placement.is_shard() and len(partners) > 1:
            raise ReloaderValueError(
                f"Ranks {sorted(partners)} each hold part of the model, but would get other batches. {_PASS_GROUP}"
            )
