"""How well many fits agree with a model's topics.

Everything here needs only the covariances of the topics' proportions, so its cost doesn't grow with cells.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

STABLE = 0.95
"""The least stability of a topic that is reported as stable."""
DUPLICATE_CORRELATION = 0.9
"""The least correlation of two topics' loadings at which the smaller repeats the larger."""

_MAX_ROUNDS = 20
_N_SUBSETS = 100

Orders = NDArray[np.intp]
"""Fits x topics: each fit's partner for each topic of the average."""


class Fits:
    """The proportions of several fits, as fits x cells x topics."""

    def __init__(self, proportions: NDArray[np.floating]) -> None:
        self.n_fits, n_cells, self.n_topics = proportions.shape
        self._centred = (
            (proportions - proportions.mean(1, keepdims=True)).transpose(0, 2, 1).reshape(-1, n_cells)
        )
        self._products = self._centred @ self._centred.T
        self._everyone = np.arange(self.n_fits)

    def agreement(self, theta: NDArray[np.floating]) -> tuple[NDArray[np.floating], NDArray[np.floating]]:
        """Each column's mean correlation with its partner in one fit, and in the average of a quarter of them.

        A quarter, aligned afresh, is free to divide the cells in another way that is about as good. Fits drawn
        with replacement mostly repeat the whole's choice, and so promise more than other seeds keep.
        """
        centred = theta - theta.mean(0)
        products = (self._centred @ (centred / _nonzero(np.linalg.norm(centred, axis=0)))).reshape(
            self.n_fits, self.n_topics, -1
        )
        squares = self._products.diagonal().reshape(self.n_fits, -1)
        single = [_matched(products[fit], squares[fit]) for fit in self._everyone]
        quarters, rng = [], np.random.default_rng(0)
        for _ in range(_N_SUBSETS):
            fits = rng.choice(self.n_fits, -(-self.n_fits // 4), replace=False)
            orders, mean_squares = self._align(fits, fits[0])
            quarters.append(_matched(products[fits[:, None], orders].mean(0), mean_squares))
        return np.mean(single, 0), np.mean(quarters, 0)

    def _align(self, fits: NDArray[np.intp], start: int) -> tuple[Orders, NDArray[np.floating]]:
        """Match each fit to the average and average again, until nothing moves; also the average's squares.

        Least squares, unlike correlation, never gives up a large topic's match for a small one's.
        """
        first = self.n_topics * fits[:, None]
        members = self.n_topics * start + np.arange(self.n_topics)[None]
        for _ in range(_MAX_ROUNDS):
            products = self._products[members].mean(0)
            by_fit = products.reshape(self.n_topics, self.n_fits, -1)
            orders = np.stack([linear_sum_assignment(by_fit[:, fit], maximize=True)[1] for fit in fits])
            if np.array_equal(members, members := first + orders):
                break
        return orders, products[np.arange(self.n_topics), members].mean(0)


def _matched(products: NDArray[np.floating], squares: NDArray[np.floating]) -> NDArray[np.floating]:
    """Each column's correlation with the row that it is paired with, given products with unit columns."""
    correlations = (products.T / _nonzero(np.sqrt(squares.clip(0)))).clip(-1, 1)
    return correlations[linear_sum_assignment(correlations, maximize=True)]


def _nonzero(lengths: NDArray[np.floating]) -> NDArray[np.floating]:
    return np.where(lengths > 0, lengths, np.inf)
