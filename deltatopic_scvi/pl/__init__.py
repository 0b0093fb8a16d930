"""Plots of topics. Each takes `ax` and returns its axes."""

from ._palette import topic_colors
from ._structure import structure

__all__ = ["structure", "topic_colors"]
