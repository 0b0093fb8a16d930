"""The test of each topic's usage within one group of cells.

A replicate's mean proportion varies because samples differ, and because it has few cells. Both set its weight.
"""

from typing import NamedTuple

import numpy as np
from scipy import optimize, special, stats
from statsmodels.regression.linear_model import WLS

from .._inputs import Design, within_blocks

# What is added to a mean before its logarithm is taken. Without the cells, small samples would read too low;
# without the share, one sample near zero would outweigh the rest.
_OFFSET_CELLS, _OFFSET_SHARE = 2.0, 0.25
_CHANGED_Z = 2.5  # a topic this far from the typical change is no yardstick for the others
_MAX_PRIOR_DF = 12.0  # a few topics can look alike by chance, so their shared variance never counts for more
_COST_OF_WEIGHTS = 0.75  # in degrees of freedom: weights and yardsticks come from the samples that they judge
_LEAST_BETWEEN = 0.1  # of a typical replicate's variance, so that the largest samples never decide alone
_POWERS = np.linspace(0, 1, 5)  # rare topics vary as much as large ones (log-normal), or more (Dirichlet)
_TINY = 1e-12


class Estimates(NamedTuple):
    """Contrasts x topics, and the degrees of freedom of their ratio."""

    effect: np.ndarray
    se: np.ndarray
    df: float


def fit_usage(means: np.ndarray, sizes: np.ndarray, covariance: np.ndarray, design: Design) -> Estimates:
    """From replicates x topics `means`, each replicate's cells, and the topics' covariance within replicates."""
    weights = 1 / (1 / sizes + 1 / np.median(sizes))
    weights /= weights.mean()
    noise_share = np.mean(weights / sizes)
    level = weights @ means / len(means)
    logs = _log_scale(means, sizes, level, np.diag(covariance) / level, noise_share)
    relative = covariance / np.outer(level, level)

    effect, unscaled, variance = _regress(logs, weights, design)
    noise = np.diag(relative) * noise_share
    trend = _trend(variance, noise, level, design.df)
    total = trend * _moderated(variance / trend, design.df)[0]
    against_rest = np.eye(len(level)) - _yardsticks(effect, np.sqrt(unscaled[:, None] * total), 1 / trend)
    logs, cell_variance = logs @ against_rest, np.diag(against_rest.T @ relative @ against_rest).clip(0)

    variance, noise = _regress(logs, weights, design)[2], cell_variance * noise_share
    trend = _trend(variance, noise, level, design.df)
    total = trend * _moderated(variance / trend, design.df)[0]
    between = np.maximum(total - noise, _LEAST_BETWEEN * total)
    # In units of the trend, so that the topics' residual variances can be compared.
    precisions = ((between + noise) / trend) / (between + cell_variance / sizes[:, None])
    fits = [_regress(logs[:, [topic]], precisions[:, topic], design) for topic in range(len(level))]
    effect, unscaled, variance = (np.column_stack(part) for part in zip(*fits, strict=True))
    scale, prior_df = _moderated(variance[0], design.df)
    return Estimates(
        effect, np.sqrt(unscaled * scale * (1 + _COST_OF_WEIGHTS / design.df)), design.df + prior_df
    )


def _log_scale(
    means: np.ndarray, sizes: np.ndarray, level: np.ndarray, spread: np.ndarray, noise_share: float
) -> np.ndarray:
    """Shifted logarithms, scaled to have the logarithm's slope at each topic's `level`."""
    offset = _OFFSET_CELLS * spread * noise_share + _OFFSET_SHARE * level
    shifted = means + offset
    # A noisy mean's logarithm is low by half its squared relative error, which would favour large samples.
    return (np.log(shifted) + spread * means / sizes[:, None] / (2 * shifted**2)) * (1 + offset / level)


def _regress(
    values: np.ndarray, weights: np.ndarray, design: Design
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Contrasts x columns effects, each contrast's variance per unit of scale, and each column's scale."""
    y, x = (within_blocks(part, design.blocks, weights) for part in (values, design.matrix))
    fit, n = WLS(y, x, weights, hasconst=False).fit(), len(design.contrasts)
    effects = fit.params.reshape(x.shape[1], -1)
    scale = weights @ (y - x @ effects) ** 2 / design.df
    return effects[:n], np.diag(fit.normalized_cov_params)[:n], scale + _TINY


def _trend(variance: np.ndarray, noise: np.ndarray, level: np.ndarray, df: int) -> np.ndarray:
    """The variance to expect of each topic: the noise of its cells, and that between samples at its level."""
    excess = variance * df / stats.chi2.median(df) - noise
    shapes = level ** -_POWERS[:, None]
    trends = np.maximum(np.median(excess / shapes, axis=1, keepdims=True), _TINY) * shapes + noise
    misfit = np.log(variance / trends).var(axis=1)
    # Each power counts by its likelihood, so few topics give a trend between the two ends.
    support = special.softmax(-len(level) / 2 * misfit / max(misfit.min(), special.polygamma(1, df / 2)))
    return np.exp(support @ np.log(trends))


def _moderated(variance: np.ndarray, df: int) -> tuple[np.ndarray, float]:
    """Variances shrunk toward each other as far as they are alike, and the degrees of freedom gained (Smyth, 2004)."""
    if len(variance) < 3:  # two topics mirror each other
        return variance, 0.0
    logs = np.log(np.maximum(variance, 1e-4 * np.median(variance)))
    excess = logs.var(ddof=1) - special.polygamma(1, df / 2)
    prior_df = min(_MAX_PRIOR_DF, df * (len(variance) - 2))
    if excess > special.polygamma(1, prior_df / 2):
        prior_df = 2 * optimize.brentq(lambda half: special.polygamma(1, half) - excess, 1e-3, prior_df / 2)

    def log_bias(freedom: float) -> float:
        return special.digamma(freedom / 2) - np.log(freedom / 2)

    prior = np.exp(logs.mean() - log_bias(df) + log_bias(prior_df))
    return (prior_df * prior + df * variance) / (prior_df + df), prior_df


def _yardsticks(effect: np.ndarray, se: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Topics x topics: in each column, the weights of the other topics that seem not to have changed.

    Proportions sum to 1, so one topic's rise lowers all others alike. That common fall is the median effect.
    """
    order, votes = (
        np.argsort(effect, axis=1),
        np.minimum(weights, np.median(weights)),
    )  # no topic decides alone
    below = np.cumsum(votes[order], axis=1) - votes[order] / 2
    ranked = np.take_along_axis(effect, order, axis=1)
    typical = [np.interp(votes.sum() / 2, *pair) for pair in zip(below, ranked, strict=True)]
    error = np.sqrt(se**2 + np.median(se, axis=1, keepdims=True) ** 2 / len(weights))
    distance = (np.abs(effect - np.array(typical)[:, None]) / error).max(axis=0)
    steady = distance <= max(_CHANGED_Z, np.sort(distance)[1])
    others = (weights * steady)[:, None] * (1 - np.eye(len(weights)))
    return others / others.sum(axis=0)
