"""Statistics on plain arrays, which models and analyses share."""

from ._alignment import DUPLICATE_CORRELATION, STABLE, Fits
from ._flow import (
    FEWEST_MOLECULES,
    SURE_ZSCORE,
    Flow,
    fit_flow,
    line_basis,
    misfit,
    off_line,
    state_zscores,
    steady_ratio,
    zscores,
)
from ._intervals import outside_interval
from ._noise import differential_noise, dispersion_trend
from ._ranking import q_values, top_genes
from ._states import CELLS_FOR_STATES, Levels, find_states, pool_states, state_weights

__all__ = [
    "CELLS_FOR_STATES",
    "DUPLICATE_CORRELATION",
    "FEWEST_MOLECULES",
    "STABLE",
    "SURE_ZSCORE",
    "Fits",
    "Flow",
    "Levels",
    "differential_noise",
    "dispersion_trend",
    "find_states",
    "fit_flow",
    "line_basis",
    "misfit",
    "off_line",
    "outside_interval",
    "pool_states",
    "q_values",
    "state_weights",
    "state_zscores",
    "steady_ratio",
    "top_genes",
    "zscores",
]
