"""Describing a loader, and rebuilding it. Only this package knows `DataLoader`'s internals."""

from reloader._loaders.access import DatasetAccess
from reloader._loaders.capture import replace_dataloader_init_method
from reloader._loaders.coverage import Coverage
from reloader._loaders.fetching import bulk_fetch, create_fetcher, without_profiling
from reloader._loaders.generators import OwnGenerators, Search
from reloader._loaders.iterators import (
    batches_received,
    carries_an_iterator,
    forget_workers,
    has_own_iterator,
    is_torch_iterator,
    iterate_with,
    reopen_iterators,
)
from reloader._loaders.keys import Key, indices_of, is_batch
from reloader._loaders.memory import (
    copy_if_possible,
    generator_state,
    have_common_parts,
    held_iterators,
    holds_running_generator,
    is_generator,
    marks,
    own_generators,
    owned,
    preserved,
    private_copy,
    seed_generator,
    set_generator_state,
)
from reloader._loaders.objects import (
    assign,
    attributes,
    closure_of,
    first_items,
    has_method,
    length,
    walk,
    with_method,
    with_subclasses,
)
from reloader._loaders.parts import STOCK_SAMPLERS, Kind, LoaderParts, describe, innermost, is_dataloader, layers
from reloader._loaders.rebuild import Change, NoEffect, Rebuilt, rebuild
from reloader._loaders.sending import send_small_tensors_inline, widen_pipe
from reloader._loaders.tracking import IndexBatchSamplerWrapper
from reloader._loaders.trial import Habits, close_iterator, try_longer, try_out
from reloader._loaders.update import update_dataloader
from reloader._loaders.workers import (
    Message,
    WorkerError,
    in_its_workers,
    outside_any_worker,
    set_worker_seed,
    unchanged,
    watch_passes,
)

__all__ = [
    "STOCK_SAMPLERS",
    "Change",
    "Coverage",
    "DatasetAccess",
    "Habits",
    "IndexBatchSamplerWrapper",
    "Key",
    "Kind",
    "LoaderParts",
    "Message",
    "NoEffect",
    "OwnGenerators",
    "Rebuilt",
    "Search",
    "WorkerError",
    "assign",
    "attributes",
    "batches_received",
    "bulk_fetch",
    "carries_an_iterator",
    "close_iterator",
    "closure_of",
    "copy_if_possible",
    "create_fetcher",
    "describe",
    "first_items",
    "forget_workers",
    "generator_state",
    "has_method",
    "has_own_iterator",
    "have_common_parts",
    "held_iterators",
    "holds_running_generator",
    "in_its_workers",
    "indices_of",
    "innermost",
    "is_batch",
    "is_dataloader",
    "is_generator",
    "is_torch_iterator",
    "iterate_with",
    "layers",
    "length",
    "marks",
    "outside_any_worker",
    "own_generators",
    "owned",
    "preserved",
    "private_copy",
    "rebuild",
    "reopen_iterators",
    "replace_dataloader_init_method",
    "seed_generator",
    "send_small_tensors_inline",
    "set_generator_state",
    "set_worker_seed",
    "try_longer",
    "try_out",
    "unchanged",
    "update_dataloader",
    "walk",
    "watch_passes",
    "widen_pipe",
    "with_method",
    "with_subclasses",
    "without_profiling",
]
