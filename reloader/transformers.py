"""For Hugging Face's `Trainer` and its subclasses."""

from reloader._adapting import import_extra

import_extra("transformers")

from reloader._transformers import Trainer, TrainerMixin  # noqa: E402

__all__ = ["Trainer", "TrainerMixin"]
