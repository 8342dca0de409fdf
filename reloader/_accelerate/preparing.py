"""`prepare`, and the methods of an `Accelerator` that must know of its loaders."""

import functools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch
from accelerate import Accelerator

from reloader._accelerate.gathering import gather_real_rows, gather_unequal_rows
from reloader._accelerate.passes import PreparedLoader, active_pass, open_passes
from reloader._adapting import replaced, require_names
from reloader._errors import ReloaderValueError
from reloader._modes import Mode, parse_mode
from reloader._sharding import DistributedLoader, distribute, sharder_of

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

_TESTED = "Accelerate 1.16"
_NEEDED = ("step", "gradient_state._add_dataloader", "gradient_state._remove_dataloader", "gradient_state.num_steps")


def prepare(accelerator: Accelerator, loader: Iterable[Any], mode: Mode, **options: Any) -> DistributedLoader:
    """`distribute`, for a script that uses `accumulate`, `backward`, `gather_for_metrics` and `save_state`.

    >>> from accelerate import Accelerator
    >>> accelerator = Accelerator()
    >>> loader = prepare(accelerator, DataLoader(range(5), batch_size=2), "validate")
    >>> [accelerator.gather_for_metrics(batch).tolist() for batch in loader]
    [[0, 1], [2, 3], [4]]

    Args:
        accelerator: Its device gets the batches, and its checkpoints get a training loader's state.
        loader: One that Accelerate has not prepared.
        mode: "train", "validate", "test" or "predict".
        options: Those of `distribute`. `pad` is True by default, in every mode.
    """
    require_names(accelerator, _NEEDED, _TESTED)
    if getattr(loader, "_is_accelerate_prepared", False):
        raise ReloaderValueError("Accelerate has sharded this loader already. Leave it out of accelerator.prepare.")
    if accelerator.split_batches:
        raise ReloaderValueError("split_batches is not supported. Divide the batch size by the number of processes.")
    trains = parse_mode(mode) == "train"
    if not trains and options.get("pad") is None:
        options["pad"] = True  # whole batches, since repeated rows would be part of a batch's mean
    if options.get("group") is None and not isinstance(loader, DistributedLoader):
        options["group"] = data_parallel_group(accelerator)
    prepared = PreparedLoader(sharder_of(distribute(loader, mode, **options)), accelerator)
    if trains:
        accelerator.register_for_checkpointing(prepared)
    _teach(accelerator)
    return prepared


def data_parallel_group(accelerator: Accelerator) -> "DeviceMesh | None":
    """None if that is the whole job."""
    config = accelerator.parallelism_config
    if config is None or config.non_data_parallel_size == 1:
        return None
    mesh = accelerator.torch_device_mesh
    if mesh is None or len(config.dp_dim_names) != 1 or config.non_data_parallel_size != config.tp_size:
        raise ReloaderValueError(
            "With this parallelism, reloader cannot tell which ranks share their batches. Give the data-parallel "
            "group= to reloader.distribute or prepare."
        )
    return mesh[config.dp_dim_names[0]]


def _teach(accelerator: Accelerator) -> None:
    """Each method behaves as before while none of our loaders is being read."""
    for method in (_backward, _gather, _gather_for_metrics, _skip_first_batches):
        name = method.__name__.removeprefix("_")
        current = getattr(accelerator, name)
        if getattr(current, "func", None) is not method:
            setattr(accelerator, name, functools.partial(method, current, accelerator))


def _backward(original: Callable[..., None], accelerator: Accelerator, loss: torch.Tensor, **settings: Any) -> None:
    weighing = [each for each in open_passes(accelerator) if each.weighs_losses]
    if weighing:
        loss = loss * weighing[-1].weight_for_backward()
    original(loss, **settings)


def _gather(original: Callable[[Any], Any], accelerator: Accelerator, tensor: Any) -> Any:
    active = active_pass(accelerator)
    if active is None or not active.sharder.placement().channel.connected:
        return original(tensor)
    return gather_unequal_rows(tensor, original)


def _gather_for_metrics(
    original: Callable[..., Any], accelerator: Accelerator, input_data: Any, use_gather_object: bool = False
) -> Any:
    active = active_pass(accelerator)
    if active is None or active.info is None:
        return original(input_data, use_gather_object=use_gather_object)

    def gather_all(data: Any) -> Any:
        # The sizes are known to be equal by now, which saves `_gather` its exchange.
        with replaced(accelerator, "gather", functools.partial(type(accelerator).gather, accelerator)):
            return original(data, use_gather_object=use_gather_object)

    return gather_real_rows(input_data, active.info, active.sharder, gather_all, are_objects=use_gather_object)


def _skip_first_batches(
    original: Callable[..., Iterable[Any]], accelerator: Accelerator, dataloader: Iterable[Any], num_batches: int = 0
) -> Iterable[Any]:
    if not isinstance(dataloader, DistributedLoader):
        return original(dataloader, num_batches)
    restored = sharder_of(dataloader).cursor.restored
    if restored is not None and restored.position and not num_batches:  # the script has gone on to the next epoch
        dataloader.set_epoch(restored.epoch + 1)
    if num_batches and restored is None:
        raise ReloaderValueError(
            "This loader skips batches only by its state. Call accelerator.load_state after you have prepared it."
        )
    return dataloader
