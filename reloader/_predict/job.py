"""Running the model over one loader."""

import contextlib
import dataclasses
import functools
import os
import pathlib
import signal
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from tqdm import tqdm

from reloader._errors import ReloaderValueError
from reloader._loaders import copy_if_possible
from reloader._outputs import Directory, Predictions, another_job, open_directory, tree
from reloader._predict.checking import check_stored_batch
from reloader._predict.collating import Incomplete
from reloader._predict.recorder import Recorder
from reloader._predict.replicas import claimed_by_one_group
from reloader._predict.running import Runner
from reloader._predict.selection import PendingRows, SortBy
from reloader._predict.transfers import Downloader
from reloader._random import derive_seed
from reloader._ranks import Channel, in_main_thread
from reloader._sharding import BatchInfo, EpochIterator, SampleProbe, Sharder

_MOST_RELOADED = 4


@dataclasses.dataclass
class Job:
    """What the loaders of one call of `predict` have in common."""

    runner: Runner
    channel: Channel
    dst: int | None
    limit: int | None
    shows_progress: bool
    resume: bool
    verify: bool
    seed: int | None
    weights: str | None

    def run(
        self, number: int, sharder: Sharder, sort_by: SortBy | None, path: pathlib.Path | None
    ) -> Predictions | None:
        placement = sharder.placement(reading=True)
        if placement.world != self.channel.size:
            raise ReloaderValueError(
                f"The loader is split over {placement.world} ranks, but {self.channel.size} call predict together. "
                "Leave the sharding to predict, or pass the group= that the loader is split over."
            )
        sharder.agree_now(placement)
        if path is None:
            return _Pass(self, number, sharder, sort_by, None).run()
        # What must be the same for rows from two runs to belong together.
        job = {f"the loader's {name}": value for name, value in sharder.source.signature().items()}
        if sharder.source.presharded:
            job["the number of ranks"] = placement.world
        job |= {"the weights' hash": self.weights, "limit_batches": self.limit}
        is_in_a_group = sharder.options.group is not None
        with claimed_by_one_group(path, self.channel, job, sharder.seed, self.resume, is_in_a_group) as directory:
            if self.seed not in (None, directory.seed):
                raise another_job(path, f"the seed was {directory.seed} and is now {self.seed}")
            sharder.agreement.fix_seed(directory.seed)
            one_pass = _Pass(self, number, sharder, sort_by, directory)
            result = one_pass.run()
        if directory.is_followed:
            one_pass.require_the_writers_rows()
            return open_directory(path) if self.dst in (None, self.channel.rank) else None
        return result


class _Step(NamedTuple):
    info: BatchInfo
    batch: Any
    # The places in the batch of samples that were None.
    missing: list[int]
    # On this rank, and of its first unit among all ranks'.
    number: int
    place: int


def _copied(batch: Any) -> Any:
    """Tensors are cloned, since a deep copy of a view takes all that it is a view of."""
    return copy_if_possible(batch, {id(tensor): tensor.detach().clone() for tensor in tree.tensors(batch)})


class _Pass:
    def __init__(self, job: Job, number: int, sharder: Sharder, sort_by: SortBy | None, out: Directory | None) -> None:
        self._job = job
        self._number = number
        self._sharder = sharder
        self._out = out
        placement = sharder.placement()
        self._pending = PendingRows(sharder.source, placement, job.limit, sort_by, out, checks=job.verify)
        self._recorder = Recorder(job.channel, sharder.source, placement, out, self._pending)
        self._downloader = Downloader()
        rank = placement.rank if sharder.source.presharded else 0
        self._salt = derive_seed(sharder.seed, sharder.cursor.next_epoch, "step", number, rank)
        # Runs the model again on the latest batch, for one that is empty where the model communicates.
        self._latest_step: Callable[[], Any] | None = None
        self._probe: SampleProbe | None = None
        self._is_recording = False
        self._on_recorded: Callable[[], None] | None = None

    def run(self) -> Predictions | None:
        with contextlib.closing(EpochIterator(self._sharder, self._pending)) as epoch, self._saving_on_sigterm():
            try:
                self._compute(epoch)
                self._record(self._downloader.finish)
            except BaseException:
                self._save()
                raise
        return self._recorder.finish(self._job.dst)

    def require_the_writers_rows(self) -> None:
        self._recorder.require_stored_input()

    def _compute(self, epoch: EpochIterator) -> None:
        progress, reader = epoch.open()
        self._probe = progress.evidence.probe
        batches: Iterable[Any] = epoch
        if self._job.shows_progress:
            batches = tqdm(epoch, total=reader.steps(), desc="Predicting", unit="batch")
        is_stream = not self._sharder.source.indexed
        count = -1
        for count, batch in enumerate(batches):
            info = progress.info
            assert info is not None
            if is_stream and not count:
                self._pending.check_digest(progress.evidence.record(None).digest)
            self._step(info, batch, count)
            self._job.channel.poll()
        if is_stream and count < 0:
            self._pending.check_digest(progress.evidence.record(None).digest)

    def _step(self, info: BatchInfo, batch: Any, count: int) -> None:
        missing: list[int] = []
        if type(batch) is Incomplete:
            missing = batch.missing.places
            batch = batch.batch
        place = self._pending.place_of(info)
        is_stored = self._pending.is_to_be_checked(place) and not info.is_padding
        is_real = not (info.is_padding or is_stored)
        is_first_on_disk = not count and self._out is not None
        # The model may change its batch.
        step = _Step(info, _copied(batch) if is_first_on_disk else batch, missing, count, place)
        output = self._call(step, batch, is_real)
        if is_first_on_disk and self._out is not None and self._out.parts and self._job.verify:
            self._check(step, output, is_stored)
        if is_real:
            self._record(functools.partial(self._downloader.add, output, functools.partial(self._add, step)))
        if not count:
            self._record(self._downloader.finish)
            self._recorder.compare_ranks()

    def _call(self, step: _Step, batch: Any, is_real: bool, with_other_seed: bool = False) -> Any:
        if step.missing and len(step.missing) == step.info.rows:
            if self._latest_step is not None:
                self._latest_step()
            return None
        seed = derive_seed(self._salt, step.place, with_other_seed)
        call = functools.partial(self._job.runner, batch, (step.number, self._number), seed)
        if self._job.channel.connected:
            self._latest_step = functools.partial(call, False)
        return call(is_real)

    def _check(self, step: _Step, output: Any, is_stored: bool) -> None:
        def columns_of(result: Any) -> Any:
            return self._recorder.columns_of(step.info, step.batch, result, step.missing) if is_stored else {}

        def again(with_other_seed: bool) -> Any:
            return columns_of(self._call(step, _copied(step.batch), False, with_other_seed))

        def is_nondeterministic() -> bool:
            if self._probe is None:
                return False
            return self._probe.for_keys_like(step.info.key).is_nondeterministic(step.info.indices[:_MOST_RELOADED])

        stored = self._pending.stored_batch(self._job.runner.device_type) if is_stored else None
        check_stored_batch(self._job.channel, stored, step.batch, columns_of(output), again, is_nondeterministic)

    def _add(self, step: _Step, output: Any) -> None:
        runner = self._job.runner
        self._recorder.add(step.info, step.batch, output, step.missing, runner.device_type, runner.as_code)

    def _record(self, action: Callable[[], None]) -> None:
        """A signal must not write half a batch."""
        self._is_recording = True
        try:
            action()
        finally:
            self._is_recording = False
        if self._on_recorded is not None:
            deferred = self._on_recorded
            self._on_recorded = None
            deferred()

    def _save(self) -> None:
        with contextlib.suppress(Exception):
            self._downloader.finish()
        self._recorder.save_what_there_is()

    @contextlib.contextmanager
    def _saving_on_sigterm(self) -> Iterator[None]:
        """Write the finished rows, and then let the signal do what it would have."""
        previous = signal.getsignal(signal.SIGTERM)
        if self._out is None or previous in (None, signal.SIG_IGN) or not in_main_thread():
            yield
            return
        process = os.getpid()

        def handle(number: int, frame: Any) -> None:
            if self._is_recording:
                self._on_recorded = functools.partial(handle, number, None)
                return
            if os.getpid() == process:
                self._record(self._save)
            if callable(previous):
                return previous(number, frame)
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

        signal.signal(signal.SIGTERM, handle)
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, previous)
