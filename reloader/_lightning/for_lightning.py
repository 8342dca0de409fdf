"""The entry point for `lightning.pytorch`, which must not import the other package."""

from lightning.pytorch import Callback

from reloader._lightning.hooks import Hooks


class DistributedLoaderSupport(Hooks, Callback):  # type: ignore[misc]  # `Hooks` names the other package's types
    pass
