"""Empirical Bayes for log dispersions: a topic's is normal around its gene's level, and that around a centre.

The centre ignores the mean on purpose. In real data the trend rises toward weak genes, so shrinking to it would
put the genes that we know least about at the top of every list.
"""

from typing import NamedTuple

import torch

_GENES_FOR_PRIOR = 2000
_ROUNDS = 8
_GUESS_WEIGHT = 4
_DEVIATION_VARIANCES = (0.1, 1.0)
"""Without a floor, the many genes that don't differ would hide the few that do. Without a ceiling, the few
that differ vastly would set the rest free."""


class Prior(NamedTuple):
    """The centre, and the variances of the levels around it and of the topics around them."""

    centre: float
    level_variance: float = 1.0
    deviation_variance: float = 0.25


class Posterior:
    """Of the log dispersions, given a log-likelihood of `pull @ h - h @ information @ h / 2` for each gene.

    `information` is genes x topics x topics, or only the diagonals.
    """

    def __init__(self, pull: torch.Tensor, information: torch.Tensor, prior: Prior) -> None:
        ridge = 1 / prior.deviation_variance
        sides = torch.stack([pull, ridge * torch.ones_like(pull)], 2)
        if information.ndim == 2:
            self._variance, self._anticorrelation = 1 / (information + ridge), torch.zeros_like(pull)
            solved = sides * self._variance[:, :, None]
        else:
            covariance = torch.linalg.inv(information + ridge * torch.eye(pull.shape[1]))
            self._variance, self._anticorrelation = (
                covariance.diagonal(0, 1, 2),
                -covariance.amin(2).clamp_max(0),
            )
            solved = covariance @ sides
        # Given its gene's level, a topic's mean is `own + borrowed * level`.
        own, self._borrowed = solved.unbind(2)
        self._level_variance = 1 / (1 / prior.level_variance + ridge * (1 - self._borrowed).sum(1, True))
        self._level = self._level_variance * (prior.centre / prior.level_variance + ridge * own.sum(1, True))
        self.mean, self._prior = own + self._borrowed * self._level, prior

    def contrast_variance(self) -> torch.Tensor:
        """Genes x topics: any two topics' values sum to at least the variance of their difference."""
        spread = self._borrowed - self._borrowed.mean(1, True)
        return self._variance + self._anticorrelation + 2 * self._level_variance * spread.square()

    def better_prior(self) -> Prior:
        """One of MacKay's updates: sums of squares over the numbers of values that the data determines."""
        prior, guess = self._prior, Prior(0)
        uncertain = self._variance + self._level_variance * (1 - self._borrowed).square()
        n_levels = (1 - self._level_variance / prior.level_variance).sum() + _GUESS_WEIGHT
        n_deviations = (1 - uncertain / prior.deviation_variance).sum() + _GUESS_WEIGHT
        levels = (self._level - prior.centre).square().sum() + _GUESS_WEIGHT * guess.level_variance
        deviations = (self.mean - self._level).square().sum() + _GUESS_WEIGHT * guess.deviation_variance
        return Prior(
            prior.centre + float((self._level - prior.centre).sum() / n_levels),
            float(levels / n_levels),
            float((deviations / n_deviations).clamp(*_DEVIATION_VARIANCES)),
        )


def shrink(log_dispersions: torch.Tensor, slope: torch.Tensor, information: torch.Tensor) -> Posterior:
    """The posterior under a prior learnt from the genes, from the slope and information at these values."""
    if information.ndim == 2:
        pull = slope + information * log_dispersions
    else:
        pull = slope + (information @ log_dispersions[:, :, None])[:, :, 0]
    prior, some = Prior(float(log_dispersions.mean())), slice(None, None, -(-len(pull) // _GENES_FOR_PRIOR))
    for _ in range(_ROUNDS):
        prior = Posterior(pull[some], information[some], prior).better_prior()
    return Posterior(pull, information, prior)
