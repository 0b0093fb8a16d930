"""What follows training: gene calls, dispersions and the steady state, as typed results."""

from ._finish import finish
from ._results import GeneCalls, NoiseEstimates, Results
from ._velocity import SCALES, batch_free_frequencies, velocity

__all__ = ["SCALES", "GeneCalls", "NoiseEstimates", "Results", "batch_free_frequencies", "finish", "velocity"]
