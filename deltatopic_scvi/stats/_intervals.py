"""Tests whose null hypothesis is an interval."""

import numpy as np
from numpy.typing import NDArray
from scipy import stats


def outside_interval(estimate: NDArray, sd: NDArray, reach: NDArray) -> NDArray[np.float64]:
    """The p-value of a normal estimate, against a truth within `reach` of zero."""
    distance = np.abs(estimate)
    return np.minimum(stats.norm.sf((distance - reach) / sd) + stats.norm.sf((distance + reach) / sd), 1)
