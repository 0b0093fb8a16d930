"""Sparse Bayesian topic models for single-cell RNA counts."""

from importlib import import_module
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import datasets, io, pl, tl
    from .model import BALSAM, DeltaTopic, NoisyTopic

__all__ = ["BALSAM", "DeltaTopic", "NoisyTopic", "datasets", "io", "pl", "tl"]
__version__ = version("deltatopic-scvi")


def __getattr__(name: str) -> Any:
    # Importing scvi takes seconds, which reading, plotting and `--help` need not pay.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name.islower():
        return import_module(f".{name}", __name__)
    return getattr(import_module(".model", __name__), name)


def __dir__() -> list[str]:
    return __all__
