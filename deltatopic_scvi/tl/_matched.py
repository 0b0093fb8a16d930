"""Compare a gene set with random sets of genes that are as well measured.

An abundant gene gets a loading from a change that a rare gene would hide, so a set of abundant genes stands
out against plain random sets in almost any topic.
"""

import numpy as np
from scipy import sparse, special, stats

_N_STRATA = 20
_MIN_STRATUM = 100  # genes; in a smaller one, a real program would be its own background
_TILTS = np.geomspace(1e-2, 200, 150)  # for scores from 0 to 1, these span tails from a half to nothing


def strata_of(level: np.ndarray) -> np.ndarray:
    """Each gene's stratum of like `level`. They narrow toward the top, where levels lie furthest apart."""
    widest, ends = max(len(level) // _N_STRATA, _MIN_STRATUM), [_MIN_STRATUM]
    while ends[-1] < len(level) - _MIN_STRATUM:
        ends.append(ends[-1] + min(max(ends[-1] // 2, _MIN_STRATUM), widest))
    place = np.searchsorted(ends[:-1], stats.rankdata(-level, "min"))
    return np.unique(place, return_inverse=True)[1]


def _by_stratum(strata: np.ndarray) -> sparse.csr_array:
    return sparse.csr_array((np.ones(len(strata)), (np.arange(len(strata)), strata)))


def matched_sums(values: np.ndarray, members: sparse.csr_array, strata: np.ndarray) -> np.ndarray:
    """Sets x topics: the sum of genes x topics `values` that is expected of a matched set."""
    indicator = _by_stratum(strata)
    return (members @ indicator) @ (indicator.T @ values / np.bincount(strata)[:, None])


def matched_tails(scores: np.ndarray, members: sparse.csr_array, strata: np.ndarray) -> np.ndarray:
    """For each set, the chance that a matched set's non-negative `scores` sum to at least its own.

    A matched set draws each gene from that gene's stratum. Its sum's cumulant generating function is then a sum
    over strata, from which the saddlepoint approximation (Barndorff-Nielsen's r*) gives even a far tail.
    """
    tails, listed = np.ones(members.shape[0]), np.flatnonzero(scores)
    if not len(listed):
        return tails
    scores, indicator, sizes = scores / scores.max(), _by_stratum(strata), np.bincount(strata)[:, None]
    own, into = scores[listed, None], indicator[listed].T
    tilted, n_zero = np.exp(own * _TILTS), sizes - into.sum(axis=1)[:, None]
    total = into @ tilted + n_zero
    mean = into @ (tilted * own) / total
    variance = np.maximum(into @ (tilted * own**2) / total - mean**2, 0)
    counts = members @ indicator
    cumulant, sums, spread = counts @ np.log(total / sizes), counts @ mean, np.sqrt(counts @ variance)
    with np.errstate(all="ignore"):
        root = np.sqrt(2 * (_TILTS * sums - cumulant))
        z = root + np.log(_TILTS * spread / root) / root
    # The approximation turns back at the largest sum that a set can have.
    z = np.maximum.accumulate(np.where(np.isfinite(z), z, -np.inf), axis=1)
    for row, observed in enumerate(members @ scores):
        known = np.isfinite(z[row])
        if known.any() and observed > sums[row, 0]:
            tails[row] = special.ndtr(-np.interp(observed, sums[row, known], z[row, known]))
    return tails
