"""Ranking genes: by their loadings, and by the error rate at which they are called."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from .._checks import require_choice, require_count


def top_genes(loadings: pd.DataFrame, n_genes: int, direction: str) -> pd.DataFrame:
    """Ranks x topics: the names of the genes with the most positive, most negative or largest loadings.

    An empty topic, whose loadings are all zero, has none.
    """
    require_count("n_genes", n_genes)
    values = loadings.to_numpy()
    keys = {"up": -values, "down": values, "both": -np.abs(values)}
    require_choice("direction", direction, keys)
    order = np.argsort(keys[direction], axis=0, kind="stable")[:n_genes]
    ranks = pd.RangeIndex(1, len(order) + 1, name="rank")
    return pd.DataFrame(
        np.where(values.any(0), loadings.index.to_numpy(object)[order], None), ranks, loadings.columns
    )


def q_values(pip: NDArray[np.float32]) -> NDArray[np.float64]:
    """For each entry, the expected share of zeros among all entries at least as probable."""
    errors, places, n_tied = np.unique(1 - pip.astype(float), return_inverse=True, return_counts=True)
    return (np.cumsum(errors * n_tied) / np.cumsum(n_tied))[places].reshape(pip.shape)
