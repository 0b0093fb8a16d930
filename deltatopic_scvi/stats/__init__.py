"""Statistics on plain arrays, which models and analyses share."""

from ._alignment import STABLE, Fits
from ._intervals import outside_interval
from ._noise import differential_noise, dispersion_trend
from ._ranking import q_values, top_genes

__all__ = [
    "STABLE",
    "Fits",
    "differential_noise",
    "dispersion_trend",
    "outside_interval",
    "q_values",
    "top_genes",
]
