"""Statistics on plain arrays, which models and analyses share."""

from ._alignment import STABLE, Fits
from ._flow import FEWEST_MOLECULES, Flow, fit_flow, line_basis, misfit, off_line, steady_ratio
from ._intervals import outside_interval
from ._noise import differential_noise, dispersion_trend
from ._ranking import q_values, top_genes
from ._states import CELLS_FOR_STATES, Levels, find_states, pool_states, state_weights

__all__ = [
    "CELLS_FOR_STATES",
    "FEWEST_MOLECULES",
    "STABLE",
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
    "steady_ratio",
    "top_genes",
]
