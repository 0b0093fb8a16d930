"""What the raw counts say about groups of cells, apart from any model."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

from .._pooling import members, pool
from ..data import Cells

_STATISTICS = ("raw_mean", "non_zeros_proportion", "raw_normalized_mean")


class GroupCounts:
    """One layer's sums by group, from one pass over the cells. A side is a list of groups."""

    def __init__(self, cells: Cells, layer: str, groups: pd.Categorical, batch_size: int | None) -> None:
        self._groups, self._sums, done = groups, np.zeros(()), 0
        self.has_counts = np.zeros(len(cells), bool)
        for chunk in cells.chunks(size=batch_size):
            counts = chunk.counts[layer]
            weights = members(groups.codes[done : done + len(chunk)], len(groups.categories))
            self.has_counts[done : done + len(chunk)] = chunk.totals() > 0
            matrix = counts.to_scipy()
            scaled = sparse.diags(1e4 / counts.totals.clamp_min(1e-9).double().numpy()) @ matrix
            terms = (matrix, matrix > 0, scaled, scaled.power(2))
            self._sums = self._sums + np.stack([pool(term, weights).T for term in terms])
            done += len(chunk)

    def rows(self, side: list[object]) -> NDArray[np.intp]:
        """A side's cells, without those that have no counts."""
        if not len(rows := np.flatnonzero(self._groups.isin(side) & self.has_counts)):
            raise ValueError(
                f"The cells of {side} have no counts, so there is nothing to compare. Drop them."
            )
        return rows

    def _of(self, side: list[object]) -> tuple[NDArray[np.float64], int]:
        return self._sums[:, self._groups.categories.isin(side)].sum(1), len(self.rows(side))

    def means(self, side: list[object]) -> dict[str, NDArray[np.float64]]:
        """Under scvi's names: each gene's mean count, share of cells with any, and mean count per 10,000."""
        sums, n_cells = self._of(side)
        return dict(zip(_STATISTICS, sums[:3] / n_cells, strict=True))

    def log2_variance(self, side: list[object]) -> NDArray[np.float64]:
        """The sampling variance of the log2 of each gene's mean frequency; never less than a Poisson's."""
        (counts, _, scaled, squares), n_cells = self._of(side)
        scatter = squares / np.maximum(scaled, 1e-30) ** 2 - 1 / n_cells
        return np.maximum(scatter, 1 / (counts + 1)) / np.log(2) ** 2
