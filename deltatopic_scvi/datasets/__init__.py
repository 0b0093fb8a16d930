"""Data with a known truth."""

from ._kinetics import simulate_kinetics
from ._simulate import simulate

__all__ = ["simulate", "simulate_kinetics"]
