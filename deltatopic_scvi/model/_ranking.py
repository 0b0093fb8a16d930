"""Each topic's leading genes."""

import numpy as np
import pandas as pd

from .._checks import require_choice, require_count


def top_genes(loadings: pd.DataFrame, n_genes: int, direction: str) -> pd.DataFrame:
    """Ranks x topics: the names of the genes with the most positive, most negative or largest loadings."""
    require_count("n_genes", n_genes)
    values = loadings.to_numpy()
    keys = {"up": -values, "down": values, "both": -np.abs(values)}
    require_choice("direction", direction, keys)
    order = np.argsort(keys[direction], axis=0, kind="stable")[:n_genes]
    ranks = pd.RangeIndex(1, len(order) + 1, name="rank")
    return pd.DataFrame(loadings.index.to_numpy()[order], ranks, loadings.columns)
