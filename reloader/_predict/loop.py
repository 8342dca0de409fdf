"""`predict`."""

import dataclasses
import functools
import os
import pathlib
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from reloader._errors import ReloaderTypeError, ReloaderValueError
from reloader._loaders import first_items
from reloader._outputs import Predictions, claim_parent, files
from reloader._predict.collating import WatchedCollate
from reloader._predict.job import Job
from reloader._predict.running import Device, Runner
from reloader._predict.selection import SortBy, check_sort_by
from reloader._predict.weights import require_one_model
from reloader._ranks import ALONE, Channel, Group, require_same, start_group_if_launched
from reloader._sharding import (
    DistributedLoader,
    Sharder,
    is_loader,
    make_sharder,
    sharder_of,
    whole_number,
)


def predict(
    model: Any,
    loader: Any,
    *,
    step: Callable[[Any, Any], Any] | None = None,
    device: Device | None = None,
    dst: int | None = None,
    sort_by: SortBy | list[SortBy | None] | Mapping[Any, SortBy | None] | None = None,
    limit_batches: int | None = None,
    progress: bool | None = None,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    group: "Group | None" = None,
    seed: int | None = None,
    verify: bool = True,
) -> Any:
    """Run `model` over `loader` on all ranks, and return each sample's output once, by ascending dataset index.

    >>> loader = DataLoader(["ccc", "a", "bb"], batch_size=2)
    >>> predict(lambda texts: [text.upper() for text in texts], loader, sort_by=len).outputs
    ['CCC', 'A', 'BB']

    Args:
        model: It is called with each batch, or with a mapping's items as keywords if its first parameter is among the
            keys. Of a LightningModule, `predict_step` is called.
        loader: A loader gives `Predictions`. A list or dict of loaders gives a list or dict of them.
        step: Called as `step(model, batch)`, in place of the model.
        device: Where batches are moved, by default to the module's own device.
        dst: The only rank that gets the result. The others get None.
        sort_by: A cost for each sample, or a function of the sample. Similar costs share a batch.
        limit_batches: How many of the loader's first batches to take, counted over all ranks.
        progress: Whether rank 0 shows a progress bar. By default it does if stderr is a terminal.
        out: A directory that the rows go to as they come.
        resume: Whether to compute only the rows that `out` lacks.
        group: The data-parallel process group or one-dimensional `DeviceMesh`, by default the whole job.
        seed: Decides each step's random numbers, and the loader's. By default it is drawn as in `distribute`.
        verify: False goes on even if the ranks' data, orders or weights differ, or a resumed job's stored batch.
    """
    given = _Loaders.of(loader)
    has_started_group, channel = _channel(given.loaders, group)
    with channel.call("predict"):
        channel.check_member(dst, "dst")
        if resume and out is None:
            raise ReloaderValueError("resume=True needs out=, the directory to go on with.")
        limit = None if limit_batches is None else whole_number(limit_batches, "limit_batches")
        path = None if out is None else files.as_path(out)
        call = len(given.loaders), dst, limit, sort_by is None, out is None, resume
        what = "(loaders, dst, limit_batches, no sort_by, no out, resume)"
        require_same(channel.exchange(call), what, "Call predict alike on every rank.")

        sharders = [_sharder(each, group, seed, verify) for each in given.loaders]
        costs = given.costs(sort_by)
        for sharder, cost in zip(sharders, costs):
            if cost is not None:
                check_sort_by(cost, sharder.source)
        paths = given.directories(path, channel)
        runner = Runner(model, step, device, several=len(sharders) > 1)
        if has_started_group:
            runner.require_own_device(channel)
        if verify and channel.connected:
            require_one_model(model, channel)
        if progress is None:
            progress = sys.stderr.isatty()
        job = Job(
            runner,
            channel,
            dst=dst,
            limit=limit,
            shows_progress=progress and not channel.rank,
            resume=resume,
            verify=verify,
            seed=seed,
            weights=runner.weights() if path else None,
        )
        with runner.predicting():
            results = [job.run(number, *each) for number, each in enumerate(zip(sharders, costs, paths))]
        channel.exchange(None)  # a hook that fails at the very end must still raise on all ranks
    return given.shaped(results) if dst in (None, channel.rank) else None


@dataclasses.dataclass(frozen=True)
class _Loaders:
    """One loader, or a list or dict of them."""

    loaders: list[Any]
    are_several: bool
    names: list[Any] | None = None

    @classmethod
    def of(cls, given: Any) -> "_Loaders":
        if isinstance(given, Mapping):
            return cls(list(given.values()), are_several=True, names=list(given))
        if any(map(is_loader, first_items(given))):
            return cls(list(given), are_several=True)
        return cls([given], are_several=False)

    def costs(self, sort_by: Any) -> list[SortBy | None]:
        if not self.are_several or sort_by is None or callable(sort_by):
            return [sort_by] * len(self.loaders)
        if self.names is not None and isinstance(sort_by, Mapping):
            return [sort_by.get(name) for name in self.names]
        if len(sort_by) != len(self.loaders):
            raise ReloaderValueError(
                f"For {len(self.loaders)} loaders, sort_by must be a function or have an entry for each."
            )
        return list(sort_by)

    def directories(self, path: pathlib.Path | None, channel: Channel) -> list[pathlib.Path | None]:
        if path is None or not self.are_several:
            return [path] * len(self.loaders)
        claim_parent(path, channel, len(self.loaders), self.names)
        return [path / str(number) for number in range(len(self.loaders))]

    def shaped(self, results: list[Predictions | None]) -> Any:
        if self.names is not None:
            return dict(zip(self.names, results))
        return results if self.are_several else results[0]


def _channel(loaders: list[Any], group: "Group | None") -> tuple[bool, Channel]:
    """Whether this has started the process group, and the ranks that predict together.

    A `DistributedLoader` may name a group, or say that this rank works alone.
    """
    options = next((sharder_of(each).options for each in loaders if isinstance(each, DistributedLoader)), None)
    if options is not None and options.world_size == 1:
        return False, ALONE
    if group is None and options is not None:
        group = options.process_group
    return start_group_if_launched(), Channel.of(group)


def _sharder(loader: Any, group: "Group | None", seed: int | None, verify: bool) -> Sharder:
    holds_text = isinstance(loader, (list, tuple)) and any(isinstance(item, str) for item in loader[:1])
    if holds_text or isinstance(loader, (torch.Tensor, np.ndarray)):
        raise ReloaderTypeError(f"This {type(loader).__name__} holds samples, not batches. Put it in a DataLoader.")
    watch = functools.partial(WatchedCollate, verify=verify)
    given: dict[str, Any] = {"pad": True, "count": None, "watch_collate": watch}
    if seed is not None:
        given["seed"] = seed
    return make_sharder(loader, "predict", group, verify, given, draws_anew=True)
