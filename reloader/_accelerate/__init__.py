"""The adapter for Accelerate. Only this package knows its private names."""

from reloader._accelerate.preparing import data_parallel_group, prepare

__all__ = ["data_parallel_group", "prepare"]
