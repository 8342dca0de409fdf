"""Access to the dataset of a running epoch, in the process that loads its batches and between two batches.

A second reader would share the offsets of the dataset's open files, and so corrupt the first reader's samples. So
nothing here starts a worker, copies the dataset, or reads it concurrently with the loader.
"""

import contextlib
import functools
import itertools
import multiprocessing
import multiprocessing.connection
import queue
import sys
import threading
import weakref
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import Any, NoReturn

from torch.utils.data import get_worker_info

from reloader._errors import ReloaderRuntimeError
from reloader._loaders.keys import Key, indices_of
from reloader._loaders.workers import Message, WorkerError

# Gets the dataset before a batch is loaded, and returns a function of that batch's samples.
type Observer = Callable[[Any], Callable[[Any], object]]

# A function that is sent to a worker takes at most as long as this many batches.
_MAX_BATCHES_PER_FUNCTION = 16
_observer_ids = itertools.count()
# The objects that workers' observations are delivered to.
_observers: "weakref.WeakValueDictionary[int, DatasetAccess]" = weakref.WeakValueDictionary()


class DatasetAccess:
    """Runs functions on one epoch's dataset, and observes the samples of one of its batches.

    Args:
        dataset: The dataset in this process, which is used unless the loader has workers.
        is_read_by_caller: Whether the loader's own code is known to index the dataset in the thread that iterates it.
    """

    def __init__(self, dataset: Any, is_read_by_caller: bool) -> None:
        # By batch number, the results of the observers of the batches that have been loaded.
        self.observations: dict[int, Any] = {}
        self._id = next(_observer_ids)
        self._dataset = dataset
        self._can_run = is_read_by_caller
        self._lock = threading.Lock()
        self._fetcher: Any = None
        # torch's iterator, if it has worker processes.
        self._iterator: Any = None
        self._owns_shutdown = False
        self._prepare_worker: Callable[[], None] | None = None

    def attach_fetcher(self, fetcher: Any) -> None:
        """Use the fetcher that loads the epoch's batches in this process."""
        self._fetcher = fetcher
        self._can_run = True

    def attach_calling_iterator(self, prepare_worker: Callable[[], None]) -> None:
        """Use the iterator of torch that is requesting a key. Call this from the sampler.

        The iterator is taken from the call stack, because subclasses and wrappers hide it in generators and threads.

        Args:
            prepare_worker: Runs in a worker before each function, to give a persistent worker the current epoch.
        """
        iterator = _find_local_variable("_next_index", "self")
        if iterator is None:  # the loader's own code indexes the dataset
            return
        if not iterator._num_workers:
            self.attach_fetcher(iterator._dataset_fetcher)
            self._fetcher.fetch = functools.partial(_call_with_lock, self._lock, self._fetcher.fetch)
            return
        # Workers that are threads unpickle nothing, so they cannot be sent a function.
        self._can_run = isinstance(iterator._workers[0], BaseProcess)
        if self._can_run:
            self._iterator = iterator
            self._prepare_worker = prepare_worker
            # A wrapper that prefetches can exhaust the iterator, which would stop the workers before `close`.
            self._owns_shutdown = not iterator._persistent_workers
            iterator._persistent_workers = True

    def run[Result](self, function: Callable[[Any], Result], worker_index: int = 0) -> Result | None:
        """Return `function(dataset)`, or None if the dataset may have a reader that cannot be paused.

        Args:
            function: Must be picklable if the loader has workers.
            worker_index: The worker to run it in, modulo their number.
        """
        if not self._can_run:
            return None
        if self._iterator is None:
            with self._lock:
                return function(self._dataset)
        worker_index %= len(self._iterator._workers)
        worker = self._iterator._workers[worker_index]
        # The loader's `timeout` is for one batch, and the function waits behind those that are prefetched.
        timeout = self._iterator._timeout * (self._iterator._prefetch_factor + _MAX_BATCHES_PER_FUNCTION) or None
        receiver, sender = multiprocessing.Pipe(duplex=False)
        with receiver, sender:
            task = _CallOnUnpickle(_run_in_worker, self._prepare_worker, function, sender)
            self._iterator._index_queues[worker_index].put(task)
            ready = multiprocessing.connection.wait([receiver, worker.sentinel], timeout)
            if receiver not in ready:
                cause = "exited unexpectedly" if ready else f"timed out after {timeout} seconds"
                raise ReloaderRuntimeError(f"DataLoader worker {worker_index} (pid {worker.pid}) {cause}.")
            result = receiver.recv()
        if isinstance(result, WorkerError):
            result.reraise()
        return result

    def observe_batch(self, key: Key, batch_number: int, observer: Observer) -> Key:
        """Set `observations[batch_number]` when the loader loads `key`, before it collates the samples.

        Returns the key to give to the loader. Nothing is observed if torch's fetcher is not reachable.
        """
        _observers[self._id] = self
        if self._iterator is not None:
            return Message(key, indices_of(key, batched=False), _observe_in_worker, self._id, batch_number, observer)
        if self._fetcher is not None:
            _observe_next_fetch(self._fetcher, observer, functools.partial(_deliver, self._id, batch_number))
        return key

    def close(self) -> None:
        """Release the loader's iterator, and stop its workers unless they are persistent."""
        iterator = self._iterator
        self._can_run = False
        self._iterator = self._fetcher = None
        if iterator is not None and self._owns_shutdown:
            iterator._shutdown_workers()


def _find_local_variable(function_name: str, variable_name: str) -> Any:
    """Return a local variable of the innermost running function called `function_name`, or None."""
    frame: Any = sys._getframe(1)
    while frame is not None and frame.f_code.co_name != function_name:
        frame = frame.f_back
    return None if frame is None else frame.f_locals.get(variable_name)


def _call_with_lock(lock: threading.Lock, fetch: Callable[[Key], Any], key: Key) -> Any:
    with lock:
        return fetch(key)


class _CallOnUnpickle:
    """Unpickles to the result of `function(*args)`, which runs in the receiving process."""

    def __init__(self, function: Callable[..., object], *args: object) -> None:
        self._call = function, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def _run_in_worker(
    prepare_worker: Callable[[], None], function: Callable[[Any], object], sender: multiprocessing.connection.Connection
) -> NoReturn:
    worker: Any = get_worker_info()
    try:
        prepare_worker()
        result = function(worker.dataset)
    except Exception:
        result = WorkerError(where=f"in DataLoader worker process {worker.id}")
    with sender, contextlib.suppress(BrokenPipeError):  # the caller has been interrupted
        sender.send(result)
    # This runs inside `index_queue.get`. On `Empty`, the worker's loop waits for its next key.
    raise queue.Empty


def _observe_next_fetch(fetcher: Any, observer: Observer, deliver: Callable[[object, Any], Any]) -> None:
    """Make the fetcher's next batch `deliver(observation, batch)`. The loader's own `collate_fn` is unchanged."""
    collate = fetcher.collate_fn
    fetch = fetcher.fetch

    def fetch_once(key: Key) -> Any:
        observe = observer(fetcher.dataset)
        fetcher.collate_fn = lambda samples: deliver(observe(samples), collate(samples))
        try:
            return fetch(key)
        finally:
            fetcher.collate_fn = collate
            fetcher.fetch = fetch

    fetcher.fetch = fetch_once


def _observe_in_worker(observer_id: int, batch_number: int, observer: Observer) -> None:
    fetcher = _find_local_variable("_worker_loop", "fetcher")
    if fetcher is not None:
        _observe_next_fetch(fetcher, observer, functools.partial(_CallOnUnpickle, _deliver, observer_id, batch_number))


def _deliver(observer_id: int, batch_number: int, observation: object, batch: Any) -> Any:
    access = _observers.get(observer_id)
    if access is not None:
        access.observations[batch_number] = observation
    return batch
