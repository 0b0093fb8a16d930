"""The command `deltatopic-scvi`."""

from ._main import main

__all__ = ["main"]
