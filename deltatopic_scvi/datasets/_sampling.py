"""Sparse random counts, at a cost that follows the molecules drawn."""

import numpy as np
from numpy.typing import NDArray
from scipy import sparse


def sparse_negative_binomial(
    rng: np.random.Generator, shape: NDArray[np.floating], scale: NDArray[np.floating]
) -> sparse.csr_matrix:
    """Draw Poisson(Gamma(shape, scale)) counts; the two arrays broadcast to cells x genes.

    Such a count is a Poisson number of bursts with log-series sizes. Laying all entries' burst rates end
    to end gives one Poisson process, so no random number is spent on the zeros.
    """
    burst_rates = shape * np.log1p(scale)
    n_cells, n_genes = burst_rates.shape
    edges = np.cumsum(burst_rates, dtype=np.float64)
    positions = np.sort(rng.random(rng.poisson(edges[-1]))) * edges[-1]
    cells, genes = np.divmod(np.searchsorted(edges, positions), n_genes)
    odds = np.broadcast_to(scale, burst_rates.shape)[cells, genes].astype(np.float64)
    sizes = rng.logseries(odds / (1 + odds)).astype(np.float32)
    row_starts = np.searchsorted(cells, np.arange(n_cells + 1))
    counts = sparse.csr_matrix((sizes, genes, row_starts), shape=(n_cells, n_genes))
    counts.sum_duplicates()
    return counts
