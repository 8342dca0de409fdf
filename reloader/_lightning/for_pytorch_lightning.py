"""The entry point for `pytorch_lightning`, which must not import the other package."""

from pytorch_lightning import Callback

from reloader._lightning.hooks import Hooks


class DistributedLoaderSupport(Hooks, Callback):
    pass
