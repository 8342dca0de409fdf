"""Ordered prediction, in memory and on disk."""

from reloader._predict.loop import predict
from reloader._predict.recorder import Recorder

__all__ = ["Recorder", "predict"]
