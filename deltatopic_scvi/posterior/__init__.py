"""What follows training: gene calls, dispersions and RNA velocity, as typed results."""

from ._by_sample import call_by_sample
from ._dynamics import FEW_MOLECULES, SCALES, cell_velocity, explain_delta, topic_rates, trusted_genes
from ._finish import finish
from ._results import Dynamics, GeneCalls, NoiseEstimates, Results
from ._steady_state import steady_state_velocity

__all__ = [
    "FEW_MOLECULES",
    "SCALES",
    "Dynamics",
    "GeneCalls",
    "NoiseEstimates",
    "Results",
    "call_by_sample",
    "cell_velocity",
    "explain_delta",
    "finish",
    "steady_state_velocity",
    "topic_rates",
    "trusted_genes",
]
