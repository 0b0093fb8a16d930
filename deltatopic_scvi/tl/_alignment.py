"""The average of many fits' topics, and how much it depends on which fits were made.

Everything here needs only the covariances of the topics' proportions, so its cost doesn't grow with cells.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

_MAX_ROUNDS = 20
_N_RESAMPLES = 200
_QUANTILE = 0.25

Orders = NDArray[np.intp]
"""Fits x topics: each fit's partner for each topic of the average."""


class Fits:
    """The proportions of several fits, as fits x cells x topics."""

    def __init__(self, proportions: NDArray[np.floating]) -> None:
        self.n_fits, n_cells, self.n_topics = proportions.shape
        self._proportions = proportions
        self._centred = (
            (proportions - proportions.mean(1, keepdims=True)).transpose(0, 2, 1).reshape(-1, n_cells)
        )
        self._products = self._centred @ self._centred.T
        self._everyone = np.arange(self.n_fits)

    def central_fit(self) -> int:
        """The fit from which alignment reaches the tightest average."""
        return int(np.argmax([self._align(self._everyone, fit)[1].sum() for fit in range(self.n_fits)]))

    def average(self, start: int) -> NDArray[np.floating]:
        """Cells x topics: the mean of the matched proportions, in the order of the fit `start`."""
        orders = self._align(self._everyone, start)[0]
        orders = orders[:, np.argsort(orders[start])]
        return np.take_along_axis(self._proportions, orders[:, None, :], 2).mean(0)

    def agreement(self, theta: NDArray[np.floating]) -> tuple[NDArray[np.floating], NDArray[np.floating]]:
        """Each column's mean correlation with its partner in one fit, and its stability.

        Drawing the fits again with replacement shows how far this average may lie from that of endless fits.
        A second consensus lies as far again, which squares the correlation.
        """
        centred = theta - theta.mean(0)
        products = (self._centred @ (centred / _nonzero(np.linalg.norm(centred, axis=0)))).reshape(
            self.n_fits, self.n_topics, -1
        )
        squares = self._products.diagonal().reshape(self.n_fits, -1)
        single = [_matched(products[fit], squares[fit]) for fit in self._everyone]
        resampled = []
        for fits in np.random.default_rng(0).integers(self.n_fits, size=(_N_RESAMPLES, self.n_fits)):
            orders, mean_squares = self._align(fits, fits[0])
            resampled.append(_matched(products[fits[:, None], orders].mean(0), mean_squares))
        return np.mean(single, 0), np.quantile(resampled, _QUANTILE, axis=0).clip(0) ** 2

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
