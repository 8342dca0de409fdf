"""What makes a `DistributedLoader` work in a Trainer. Only this package knows Lightning's private names."""

from reloader._lightning.writer import Writer

__all__ = ["Writer"]
