"""Sums of counts over weighted groups of cells."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

_VALUES_AT_ONCE = 2**25


def pool(counts: Any, weights: NDArray | sparse.csr_matrix) -> NDArray[np.float64]:
    """Genes x pools, from cells x genes `counts`, which may lie on disk, and cells x pools `weights`."""
    if sparse.issparse(counts):
        counts = counts.tocsr()
    sums, step = np.zeros((counts.shape[1], weights.shape[1])), max(_VALUES_AT_ONCE // counts.shape[1], 1)
    for first in range(0, counts.shape[0], step):
        part = counts[first : first + step].T @ weights[first : first + step]
        sums += part.toarray() if sparse.issparse(part) else part
    return sums


def members(codes: NDArray[np.integer], n_pools: int, weights: NDArray | None = None) -> sparse.csr_matrix:
    """Cells x pools weights for `pool`, where each cell is in the one pool that its code names."""
    values = np.ones(len(codes)) if weights is None else weights
    return sparse.csr_matrix((values, codes, np.arange(len(codes) + 1)), (len(codes), n_pools))
