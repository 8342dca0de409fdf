"""Joining, reducing and storing what models and metrics put out."""

from reloader._outputs import plain, tree
from reloader._outputs.collector import Collector
from reloader._outputs.gather import concat_outputs, gather
from reloader._outputs.joining import Integers
from reloader._outputs.keys import KeyLog
from reloader._outputs.metrics import numpy_metric, sync_ddp, tensor_collection_metric, tensor_metric
from reloader._outputs.reduce import all_reduce
from reloader._outputs.result import Predictions, keep_readable
from reloader._outputs.rows import UnfitOutput, is_a_split
from reloader._outputs.storage import files
from reloader._outputs.storage.directory import Directory, another_job, claim_parent, claimed
from reloader._outputs.storage.parts import Part, PartSummary
from reloader._outputs.storage.reading import load_predictions, open_directory
from reloader._outputs.table import MemoryTable

__all__ = [
    "Collector",
    "Directory",
    "Integers",
    "KeyLog",
    "MemoryTable",
    "Part",
    "PartSummary",
    "Predictions",
    "UnfitOutput",
    "all_reduce",
    "another_job",
    "claim_parent",
    "claimed",
    "concat_outputs",
    "files",
    "gather",
    "is_a_split",
    "keep_readable",
    "load_predictions",
    "numpy_metric",
    "open_directory",
    "plain",
    "sync_ddp",
    "tensor_collection_metric",
    "tensor_metric",
    "tree",
]
