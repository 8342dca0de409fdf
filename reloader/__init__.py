"""Rebuild, shard and resume any PyTorch DataLoader, and collect its predictions in order."""

from reloader._errors import (
    ReloaderError,
    ReloaderImportError,
    ReloaderIndexError,
    ReloaderOSError,
    ReloaderRuntimeError,
    ReloaderTypeError,
    ReloaderValueError,
    ReloaderWarning,
)
from reloader._inspect import (
    extract_batch_size,
    get_len,
    has_iterable_dataset,
    has_len,
    has_len_all_ranks,
    register_batch_type,
)
from reloader._loaders import IndexBatchSamplerWrapper, replace_dataloader_init_method, update_dataloader
from reloader._outputs import (
    Predictions,
    all_reduce,
    concat_outputs,
    gather,
    load_predictions,
    numpy_metric,
    sync_ddp,
    tensor_collection_metric,
    tensor_metric,
)
from reloader._predict import predict
from reloader._sharding import DistributedLoader, Shards, auto_add_worker_init_fn, distribute

__all__ = [
    "DistributedLoader",
    "IndexBatchSamplerWrapper",
    "Predictions",
    "ReloaderError",
    "ReloaderImportError",
    "ReloaderIndexError",
    "ReloaderOSError",
    "ReloaderRuntimeError",
    "ReloaderTypeError",
    "ReloaderValueError",
    "ReloaderWarning",
    "Shards",
    "all_reduce",
    "auto_add_worker_init_fn",
    "concat_outputs",
    "distribute",
    "extract_batch_size",
    "gather",
    "get_len",
    "has_iterable_dataset",
    "has_len",
    "has_len_all_ranks",
    "load_predictions",
    "numpy_metric",
    "predict",
    "register_batch_type",
    "replace_dataloader_init_method",
    "sync_ddp",
    "tensor_collection_metric",
    "tensor_metric",
    "update_dataloader",
]
