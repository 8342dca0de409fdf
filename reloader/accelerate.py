"""For Hugging Face's Accelerate."""

from reloader._adapting import import_extra

import_extra("accelerate")

from reloader._accelerate import prepare  # noqa: E402

__all__ = ["prepare"]
