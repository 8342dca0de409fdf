"""Sending a worker's small tensors inside the batch's message.

Torch gives each tensor a shared-memory file of its own, which costs more than a small copy and holds a file descriptor.
Only the bytes travel otherwise here. Types, dtypes, strides and views are still pickled by torch.
"""

import contextlib
import threading
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.multiprocessing.reductions import reduce_storage
from torch.utils.data._utils.collate import collate_tensor_fn, default_collate_fn_map
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from reloader._devices import is_plain_tensor

_MOST_BYTES = 256 << 10
_PIPE_BYTES = 512 << 10


def send_small_tensors_inline() -> None:
    """Call this in a worker. It holds for the whole process, so a worker that is only a thread does without."""
    if threading.current_thread() is not threading.main_thread():
        return
    ForkingPickler.register(torch.UntypedStorage, _reduce_storage)
    if default_collate_fn_map.get(torch.Tensor) is collate_tensor_fn:
        default_collate_fn_map[torch.Tensor] = _stacked


def widen_pipe(iterator: object) -> None:
    """Let the workers of one of torch's iterators write a batch at once. By default Linux's pipes hold 64 KiB."""
    if not isinstance(iterator, _MultiProcessingDataLoaderIter):
        return
    with contextlib.suppress(ImportError, AttributeError, OSError):  # another system, or the user's quota is spent
        import fcntl

        queue: Any = iterator._worker_result_queue
        fcntl.fcntl(queue._reader.fileno(), fcntl.F_SETPIPE_SZ, _PIPE_BYTES)


def _reduce_storage(storage: torch.UntypedStorage) -> Any:
    if storage.device.type != "cpu" or not 0 < storage.nbytes() <= _MOST_BYTES or storage.is_shared():
        return reduce_storage(storage)
    content = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy().tobytes()
    return _storage_of, (content,)


def _storage_of(content: bytes) -> torch.UntypedStorage:
    storage: torch.UntypedStorage = torch.UntypedStorage.from_buffer(content, dtype=torch.uint8)
    return storage


def _stacked(samples: Any, *, collate_fn_map: Any = None) -> Any:
    """As torch's own, which in a worker stacks into shared memory."""
    first = samples[0]
    if not is_plain_tensor(first) or first.nbytes * len(samples) > _MOST_BYTES:
        return collate_tensor_fn(samples, collate_fn_map=collate_fn_map)
    return torch.stack(samples, out=first.new_empty(len(samples), *first.shape))
