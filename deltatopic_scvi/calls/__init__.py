"""Calibrated gene calls: each gene's loadings, inferred jointly after training, given the cells' topics."""

from ._posterior import calibrate, q_values

__all__ = ["calibrate", "q_values"]
