"""Calibrated gene calls: after training, each gene's loadings are inferred jointly, given the cells' topics."""

from ._posterior import calibrate, q_values

__all__ = ["calibrate", "q_values"]
