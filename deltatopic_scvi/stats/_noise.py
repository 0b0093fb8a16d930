"""The trend of dispersion with the mean, and the genes whose noise differs beyond it."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import stats
from statsmodels.nonparametric.smoothers_lowess import lowess

from ._intervals import outside_interval

_LEAST_FOR_TREND = 40


def dispersion_trend(log_means: NDArray, log_dispersions: NDArray) -> NDArray[np.float64]:
    """The typical log dispersion at each log mean, by robust local regression; flat if there are few."""
    x, y = log_means.ravel().astype(float), log_dispersions.ravel().astype(float)
    if len(np.unique(x)) < _LEAST_FOR_TREND:
        return np.full(log_means.shape, np.median(y))
    with np.errstate(invalid="ignore"):  # a neighbourhood of ties
        trend = lowess(y, x, frac=0.5, it=2, delta=0.02 * np.ptp(x), return_sorted=False)
    return np.nan_to_num(trend, nan=np.median(y)).reshape(log_means.shape)


def differential_noise(
    means: NDArray, log_dispersions: NDArray, sd: NDArray, min_fold: float
) -> pd.DataFrame:
    """Test each gene, from genes x 2 estimates and the standard deviation of the log ratio of dispersions.

    The null hypothesis is an interval: the log ratio lies between zero and what the two means would explain,
    or within `min_fold` of that.
    """
    ratio = log_dispersions[:, 0] - log_dispersions[:, 1]
    trend = dispersion_trend(np.log(np.maximum(means, 1e-12)), log_dispersions)
    explained = np.stack(
        [logs[:, 0] - logs[:, 1] for logs in (trend, _through_total(means, log_dispersions))]
    )
    low, high = explained.clip(max=0).sum(0), explained.clip(min=0).sum(0)
    pvalues = outside_interval(ratio - (low + high) / 2, sd, (high - low) / 2 + np.log(min_fold))
    return pd.DataFrame(
        {
            "log_ratio": ratio,
            "effect": ratio - ratio.clip(low, high),
            "sd": sd,
            "pvalue": pvalues,
            "qvalue": stats.false_discovery_control(pvalues),
        }
    )


def _through_total(means: NDArray, log_dispersions: NDArray) -> NDArray[np.float64]:
    """The log dispersions that equal noise would appear to have, once counts are divided by their total.

    An abundant gene hides part of its own noise in the total, and passes it on to all the others.
    """
    shares, equal = means / means.sum(0), np.exp(log_dispersions.mean(1, keepdims=True, dtype=float))
    passed_on = shares**2 * np.exp(log_dispersions) / np.maximum(1 - shares, 0.1) ** 2
    others = np.maximum(passed_on.sum(0) - passed_on, 0)
    # Part of what we see has been passed on, so a gene's own noise may be anything up to `equal`.
    own = np.maximum(equal - others.mean(1, keepdims=True), 0.1 * equal)
    return np.log(own * (1 - shares) ** 2 + others + 1e-12)
