"""Sizes of batches and lengths of loaders."""

from reloader._inspect.batch_size import clear_batch_size, extract_batch_size, first_batch_size, register_batch_type
from reloader._inspect.lengths import get_len, has_iterable_dataset, has_len, has_len_all_ranks

__all__ = [
    "clear_batch_size",
    "extract_batch_size",
    "first_batch_size",
    "get_len",
    "has_iterable_dataset",
    "has_len",
    "has_len_all_ranks",
    "register_batch_type",
]
