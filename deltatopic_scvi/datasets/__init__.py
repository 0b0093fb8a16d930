"""Data with a known truth."""

from ._simulate import simulate

__all__ = ["simulate"]
