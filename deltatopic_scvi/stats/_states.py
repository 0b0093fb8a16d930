"""Cell states: small pools of cells with like topics, whose summed counts are deep enough to compare."""

import warnings
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.cluster.vq import kmeans2, vq
from scipy.spatial.distance import cdist
from scipy.special import softmax
from sklearn.cluster import kmeans_plusplus

Array = NDArray[np.float64]

CELLS_FOR_STATES = 8192
"""A sample of this size fills every state, and takes about a second."""

_CELLS_PER_STATE, _FEWEST_CELLS = 15, 5
_MAX_STATES = 160  # the flow's cost grows with their cube
_STATES_PER_CELL = 3  # about how many a cell is placed between
_FEWEST_STEADY_GENES = 20
_STEADIEST = 0.01  # a squared coefficient of variation, below which no gene gains more say on depth
_UNSEEN = 0.1  # the share of a gene's mean that a state without its molecules may still have


class Levels(NamedTuple):
    """One layer's states x genes expression, as frequencies in a cell of the usual make-up."""

    mean: Array
    depths: Array
    """Each state's molecules, less the sway of its most abundant genes."""
    overdispersion: Array
    """States x genes: the squared coefficient of variation that counting doesn't explain."""

    def noise(self, expected: Array) -> Array:
        """The variance of `mean`, given a smoother guess at it."""
        floor = _UNSEEN * (self.depths @ self.mean) / self.depths.sum()
        return (expected + floor) / self.depths[:, None] + self.overdispersion * expected**2

    def molecules(self) -> Array:
        """Each gene's, in all states."""
        return self.depths @ self.mean

    def of_genes(self, genes: NDArray[np.integer]) -> "Levels":
        """The same for some of the genes."""
        return Levels(self.mean[:, genes], self.depths, self.overdispersion[:, genes])


def find_states(theta: NDArray[np.floating]) -> tuple[Array, NDArray[np.integer]]:
    """States x topics: the states' typical proportions; and each cell's state.

    Distances are between square roots, which tell apart the cells that have just begun to leave a topic.
    """
    points = np.sqrt(theta, dtype=float)
    n_states = int(np.clip(len(points) // _CELLS_PER_STATE, 1, _MAX_STATES))
    seeds = np.unique(kmeans_plusplus(points, n_states, random_state=0, n_local_trials=2)[0], axis=0)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "One of the clusters is empty")
        centres, codes = kmeans2(points, seeds, minit="matrix")
    sizes = np.bincount(codes, minlength=len(centres))
    centres = centres[sizes >= min(_FEWEST_CELLS, sizes.max())]
    used, codes = np.unique(vq(points, centres)[0], return_inverse=True)
    return centres[used] ** 2, codes


def state_weights(theta: NDArray[np.floating], centres: NDArray[np.floating]) -> Array:
    """Cells x states: smooth weights on each cell's nearest states, which sum to 1."""
    distances = cdist(np.sqrt(theta), np.sqrt(centres), "sqeuclidean")
    rank = min(_STATES_PER_CELL, len(centres) - 1)
    return softmax(-2 * distances / np.partition(distances, rank, axis=1)[:, [rank]].clip(1e-12), axis=1)


def pool_states(counts: sparse.csr_matrix, codes: NDArray[np.integer]) -> Levels:
    """From cells x genes counts, and each cell's state."""
    ordered, bounds = counts[np.argsort(codes, kind="stable")], np.r_[0, np.bincount(codes).cumsum()]

    def summed(values: NDArray) -> Array:
        # A state's cells become one row, whose repeated genes add up.
        arrays = (values, ordered.indices, ordered.indptr[bounds])
        return sparse.csr_matrix(arrays, (len(bounds) - 1, counts.shape[1])).toarray().astype(float)

    sums, cell_totals = summed(ordered.data), np.ravel(counts.sum(1)).astype(float)
    totals, squared_totals = np.bincount(codes, cell_totals).clip(1), np.bincount(codes, cell_totals**2)
    # Under Poisson noise x(x − 1) has the mean μ², and each gene's excess over that is its dispersion.
    pairs = summed(np.square(ordered.data)).sum(0) - sums.sum(0)
    poisson_pairs = (squared_totals / totals**2) @ (sums * (sums - 1)).clip(0)
    dispersions = ((pairs + 1) / (poisson_pairs + 1) - 1).clip(0)
    depths = _robust_depths(sums, totals)
    return Levels(sums / depths[:, None], depths, np.outer(squared_totals / totals**2, dispersions))


def _robust_depths(sums: Array, totals: Array) -> Array:
    """Depths by which the steadiest genes stay level. By the totals, all genes would fall as insulin rises."""
    common = sums[:, sums.mean(0) >= 1]
    if common.shape[1] < _FEWEST_STEADY_GENES:
        return totals
    depths = totals
    for _ in range(2):
        levels = common / depths[:, None]
        weights = (levels.var(0) / levels.mean(0) ** 2 + _STEADIEST) ** -2
        depths = (common @ (weights / levels.mean(0)) / weights.sum()).clip(1)
    return depths * totals.sum() / depths.sum()
