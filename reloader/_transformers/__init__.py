"""The adapter for Hugging Face's `Trainer`. Only this package knows its private names."""

from reloader._transformers.mixin import Trainer, TrainerMixin

__all__ = ["Trainer", "TrainerMixin"]
