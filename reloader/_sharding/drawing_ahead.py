"""Refusing to draw ahead from a sampler that passes settings, such as an image size, by changing the dataset."""

import contextlib
from collections import deque
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader

from reloader._errors import ReloaderValueError
from reloader._loaders import (
    Key,
    create_fetcher,
    have_common_parts,
    held_iterators,
    marks,
    own_generators,
    preserved,
    seed_generator,
)
from reloader._random import RandomState, may_seed_globals, seed_globals
from reloader._sharding.drawing import Draw
from reloader._sharding.summaries import Summary, differing, steady, summarize

_MOST_COMPARED = 3
# A batch that seems to differ is loaded this often, to see that it is not augmentation from a hidden generator.
_RELOADS = 32


@contextlib.contextmanager
def guarding(draw: Draw, loader: DataLoader[Any], samplers: list[object], size: int | None) -> Iterator[None]:
    """Raise if what the block draws changes the batches that were drawn before. `size` is the units in a batch.

    Workers have copies of the dataset, which no later change reaches in a plain loader either.
    """
    if loader.num_workers or draw.spec.position:
        yield
        return
    watch = _Watch(loader, samplers, size)
    order = draw.order
    iterator = order.iterator
    order.iterator = watch.following(iterator, order.drawn)
    try:
        yield
    finally:
        order.iterator = iterator
    if watch.has_a_batch_changed():
        draw.can_serve_again = False  # or a second try would find it drawn already, and see no change
        raise ReloaderValueError(
            "The loader's sampler changes the dataset or collate_fn from batch to batch, but is drawn ahead here, so "
            "batches would be loaded under another batch's settings. Have it yield the settings with each index, as "
            "in (index, size), and read them in __getitem__. Or leave out what draws ahead: predict's out, "
            "limit_batches and sort_by, or pad='samples'."
        )


class _Watch:
    """A change need not matter, as when the dataset caches what the sampler asks for. So batches are compared.

    They are loaded from the dataset itself, since a copy would share its files and buffers but not its notes on them.
    """

    def __init__(self, loader: DataLoader[Any], samplers: list[object], size: int | None) -> None:
        self._loader = loader
        self._samplers = samplers
        self._size = size
        self._marks: list[object] | None = None
        # Some batches as they were just after they were drawn.
        self._loaded: list[tuple[Key, Summary]] = []

    def following(self, iterator: Iterator[Key], drawn: int) -> Iterator[Key]:
        """It looks ever more rarely, so that drawing a whole epoch takes only a few dozen looks."""
        size = self._size or 1
        due = 1
        latest: deque[Key] = deque(maxlen=size)
        for unit in iterator:
            yield unit
            latest.append(unit)
            drawn += 1
            if drawn >= due * size and not drawn % size and len(latest) == size:
                due += 1 + due // 3
                self._look(unit if self._size is None else list(latest))

    def _look(self, key: Key) -> None:
        if len(self._loaded) == _MOST_COMPARED:
            return
        before = self._marks
        self._marks = marks(self._loader, self._samplers)
        if before is None:
            is_worth_loading = have_common_parts(self._samplers, [self._loader.dataset, self._loader.collate_fn])
        else:
            is_worth_loading = before != self._marks
        if is_worth_loading and not held_iterators(self._loader, self._samplers):  # loading may use one up
            self._loaded.append((key, self._summary(key, times=2)))
            self._marks = marks(self._loader, self._samplers)  # what loading changes is not the sampler's doing

    def has_a_batch_changed(self) -> bool:
        if len(self._loaded) == 1 and self._marks == marks(self._loader, self._samplers):
            return False
        return any(self._differs_now(key, summary) for key, summary in self._loaded)

    def _differs_now(self, key: Key, earlier: Summary) -> bool:
        return all(differing(earlier, self._summary(key, times)) for times in (1, _RELOADS))

    def _summary(self, key: Key, times: int) -> Summary:
        """What stays the same when the batch is loaded several `times`."""
        generators = own_generators([self._loader], self._samplers)
        summaries = []
        with may_seed_globals(allowed=True), RandomState(), preserved(generators):
            for _ in range(times):
                seed_globals(0)
                for generator in generators:
                    seed_generator(generator, 0)
                try:
                    summaries.append({"has failed": False, **summarize(create_fetcher(self._loader).fetch(key))})
                except Exception:  # under another batch's settings, its indices may well fail
                    summaries.append({"has failed": True})
        return steady(summaries)
