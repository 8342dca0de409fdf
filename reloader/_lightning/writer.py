"""`OrderedPredictionWriter`, apart from its base classes."""

import contextlib
import dataclasses
import functools
import os
import pathlib
from typing import TYPE_CHECKING, Any

import torch

from reloader._errors import ReloaderRuntimeError
from reloader._lightning import handover, internals
from reloader._lightning.plain import PlainLoader, require_shardable
from reloader._outputs import (
    Collector,
    Directory,
    KeyLog,
    MemoryTable,
    Predictions,
    claim_parent,
    claimed,
    files,
    keep_readable,
)
from reloader._predict import Recorder
from reloader._ranks import Channel
from reloader._sharding import DistributedLoader, Sharder, sharder_of

if TYPE_CHECKING:
    from pytorch_lightning import LightningModule, Trainer

_CALL = "OrderedPredictionWriter"


@dataclasses.dataclass
class _Outcome:
    results: list[Any] | None = None
    # The directories that hold this writer's files, and those that it has made, outermost first.
    filled: list[pathlib.Path] = dataclasses.field(default_factory=list)
    made: list[pathlib.Path] = dataclasses.field(default_factory=list)


class _ShardedRows:
    """The rows of a `DistributedLoader`."""

    def __init__(self, sharder: Sharder, channel: Channel, directory: Directory | None) -> None:
        self._sharder = sharder
        self.collector = Recorder(channel, sharder.source, sharder.placement(), directory)

    def add(self, prediction: Any, batch_indices: Any, batch: Any, batch_idx: int) -> None:
        info = self._sharder.batch_in_use()
        if info is not None and not info.is_padding:
            self.collector.add(info, batch, prediction)

    def finish(self) -> Predictions | None:
        return self.collector.finish(None)


class _PlainRows:
    """The rows of a loader that the Trainer shards by itself."""

    def __init__(self, loader: PlainLoader, channel: Channel, directory: Directory | None) -> None:
        self._loader = loader
        keys = KeyLog(loader.indexed, per_sample=False, world=channel.size, rank=channel.rank)
        self.collector = Collector(channel, keys, directory)

    def add(self, prediction: Any, batch_indices: Any, batch: Any, batch_idx: int) -> None:
        indices = self._loader.note(batch_indices)
        self.collector.add(prediction, indices, batch_idx, None if indices is None else len(indices))

    def finish(self) -> Predictions | None:
        self._loader.require_each_sample_once()
        return self.collector.finish(None)


@dataclasses.dataclass
class _Running:
    channel: Channel
    contexts: contextlib.ExitStack
    rows: list[_ShardedRows | _PlainRows] = dataclasses.field(default_factory=list)


class Writer:
    def __init__(self, output_dir: str | os.PathLike[str] | None = None) -> None:
        super().__init__()
        self.output_dir = None if output_dir is None else files.as_path(output_dir)
        self._outcome = _Outcome()
        self._running: _Running | None = None
        self._address = handover.address(self)

    def __getstate__(self) -> dict[str, Any]:
        self._address = handover.address(self)
        return {**vars(self), "_running": None, "_outcome": dataclasses.replace(self._outcome, results=None)}

    def gather_all_predictions(self) -> Any:
        """The `Predictions` of the last `trainer.predict`, or a list of them for several loaders.

        Nothing is communicated here, so any rank may call it alone.
        """
        results = self._outcome.results
        if results is None:
            raise ReloaderRuntimeError(
                "This writer has no predictions. Pass it in Trainer(callbacks=[writer]), and run trainer.predict first."
            )
        return results[0] if len(results) == 1 else list(results)

    def cleanup(self) -> None:
        """Forget the predictions, and remove the files and directories that this writer has made, and no others."""
        outcome = self._outcome
        self._outcome = _Outcome()
        for directory in outcome.filled:
            files.remove_all(directory)
        for directory in reversed(outcome.made):
            with contextlib.suppress(OSError):  # it holds someone else's files, or another rank has removed it
                directory.rmdir()

    def setup(self, trainer: "Trainer", pl_module: "LightningModule", stage: str) -> None:
        if stage == "predict":
            super().setup(trainer, pl_module, stage)  # type: ignore[misc]
            self._outcome.results = None
            internals.listen(trainer.predict_loop, self, functools.partial(self._check, trainer))

    def _check(self, trainer: "Trainer", loaders: list[Any]) -> None:
        # The Trainer calls no hook if there is no batch.
        self._outcome.results = [Predictions(MemoryTable(None, {}, torch.arange(0, device="cpu"))) for _ in loaders]
        channel = internals.channel_of(trainer)
        with channel.call(_CALL):
            channel.share(lambda: require_shardable(trainer, loaders))

    def on_predict_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self._outcome.results = None
        channel = internals.channel_of(trainer)
        loaders = internals.loaders_of(trainer.predict_loop)
        running = self._running = _Running(channel, contextlib.ExitStack())
        running.contexts.enter_context(channel.call(_CALL))
        for number, (loader, path) in enumerate(zip(loaders, self._directories(channel, len(loaders)))):
            if not isinstance(loader, DistributedLoader):
                plain = PlainLoader(trainer, loader, number)
                running.rows.append(_PlainRows(plain, channel, self._claim(running, path, channel)))
                continue
            sharder = sharder_of(loader)
            if sharder.driver is None:
                raise ReloaderRuntimeError("This Trainer lacks reloader's callback. Install reloader with pip.")
            placement = sharder.placement()
            own = channel if placement.world == channel.size else placement.channel
            running.rows.append(_ShardedRows(sharder, own, self._claim(running, path, own)))

    def _claim(self, running: _Running, path: pathlib.Path | None, channel: Channel) -> Directory | None:
        if path is None:
            return None
        job = {"the writer": "OrderedPredictionWriter"}
        directory = running.contexts.enter_context(claimed(path, channel, job, 0, resume=False))
        self._outcome.filled.append(path)
        return directory

    def _directories(self, channel: Channel, count: int) -> list[Any]:
        root = self.output_dir
        if root is None:
            return [None] * count
        paths = [root] if count == 1 else [root / str(number) for number in range(count)]
        new = [path for path in dict.fromkeys([*reversed(root.parents), root, *paths]) if not path.exists()]
        self._outcome.made += channel.exchange(new)[0]
        if count > 1 and claim_parent(root, channel, count, None):
            self._outcome.filled.append(root)
        return paths

    def write_on_batch_end(
        self,
        trainer: "Trainer",
        pl_module: "LightningModule",
        prediction: Any,
        batch_indices: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int,
    ) -> None:
        running = self._running
        assert running is not None
        rows = running.rows[dataloader_idx]
        with torch.inference_mode(False):  # or the rows that are kept could never be changed
            rows.add(prediction, batch_indices, batch, batch_idx)
            if not batch_idx:
                rows.collector.compare_ranks()
        running.channel.poll()

    def on_predict_epoch_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        running = self._running
        assert running is not None
        with running.contexts, torch.inference_mode(False):
            self._receive(dataclasses.replace(self._outcome, results=[rows.finish() for rows in running.rows]))
        self._running = None
        if internals.runs_in_child(trainer):
            handover.send(trainer, self._address, self._outcome)

    def on_exception(self, trainer: "Trainer", pl_module: "LightningModule", exception: BaseException) -> None:
        running = self._running
        self._running = None
        if running is not None:
            for rows in running.rows:
                rows.collector.save_what_there_is()  # no write may outlive the lock on the directory
            running.contexts.__exit__(type(exception), exception, exception.__traceback__)

    def _receive(self, outcome: _Outcome) -> None:
        self._outcome = outcome
        for result in outcome.results or ():
            keep_readable(result)  # so that it outlives `cleanup`, on this rank or another
