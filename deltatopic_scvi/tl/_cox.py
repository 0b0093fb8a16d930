"""Cox regression with Efron's ties and a ridge penalty.

statsmodels' `PHReg` gives no standard errors under a penalty, and loops over event times in Python.
"""

import numpy as np

_MAX_STEPS = 60


class CoxModel:
    """The risk sets of one cohort, shared by the fits of all topics."""

    def __init__(self, time: np.ndarray, event: np.ndarray) -> None:
        self.order = np.lexsort((event, -time))  # latest first; at one time, the events come last
        latest_first = -time[self.order]
        self.events = np.flatnonzero(event[self.order])
        event_times = latest_first[self.events]
        self.last_at_risk = np.searchsorted(latest_first, event_times, side="right") - 1
        _, self.first_of_tie, self.tie, n_tied = np.unique(
            event_times, return_index=True, return_inverse=True, return_counts=True
        )
        self.efron_share = (np.arange(len(self.events)) - self.first_of_tie[self.tie]) / n_tied[self.tie]

    def fit(self, design: np.ndarray, ridge: float) -> tuple[float, float]:
        """The first column's coefficient and standard error, or NaN where it has no finite estimate."""
        design = design[self.order]
        if np.linalg.matrix_rank(design) == np.linalg.matrix_rank(np.c_[design[:, 1:], 0 * design[:, 0]]):
            return np.nan, np.nan
        beta, step, best = np.zeros(design.shape[1]), np.zeros(design.shape[1]), -np.inf
        for _ in range(_MAX_STEPS):
            with np.errstate(all="ignore"):
                value, gradient, information = self._derivatives(design, beta + step, ridge)
            if not (np.isfinite(information).all() and value >= best - 1e-9):
                step /= 2
                continue
            beta, best = beta + step, value
            covariance = np.linalg.pinv(information, hermitian=True)
            step = covariance @ gradient
            # A covariate that separates the outcomes never settles, but the likelihood and the score do.
            if gradient @ step < 1e-10:
                if abs(step[0]) < 1e-3 and 0 < covariance[0, 0] < 1e6:
                    return beta[0] + step[0], np.sqrt(covariance[0, 0])
                break
        return np.nan, np.nan

    def _risk_sums(self, values: np.ndarray) -> np.ndarray:
        """For each event, the sum over those at risk, less Efron's share of the events tied with it."""
        tied = np.add.reduceat(values[self.events], self.first_of_tie)[self.tie]
        return np.cumsum(values, axis=0)[self.last_at_risk] - (self.efron_share * tied.T).T

    def _derivatives(
        self, design: np.ndarray, beta: np.ndarray, ridge: float
    ) -> tuple[float, np.ndarray, np.ndarray]:
        log_hazard = design @ beta
        log_hazard -= log_hazard.max()
        hazard = np.exp(log_hazard)
        total = self._risk_sums(hazard)
        means = self._risk_sums(hazard[:, None] * design) / total[:, None]
        exposure = np.bincount(self.last_at_risk, 1 / total, len(design))[::-1].cumsum()[::-1]
        exposure[self.events] -= np.bincount(self.tie, self.efron_share / total)[self.tie]
        value = log_hazard[self.events].sum() - np.log(total).sum() - ridge / 2 * beta @ beta
        gradient = (design[self.events] - means).sum(axis=0) - ridge * beta
        information = (design.T * hazard * exposure) @ design - means.T @ means + ridge * np.eye(len(beta))
        return value, gradient, information
