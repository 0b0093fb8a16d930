"""The Gamma-Poisson (negative binomial) likelihood of a topic decoder, down to its Poisson limit."""

from typing import NamedTuple

import torch

from ._counts import SparseCounts
from ._dirichlet_multinomial import log_rates

MAX_LOG_DISPERSION = 20.0
"""Log dispersions are held within this bound; at the low end float32 can't tell them from a Poisson."""

TINY = 1e-15
"""The floor of a mixture and of an expected count, under a logarithm."""


class NoisyWeights(NamedTuple):
    """What turns topic proportions into frequencies and dispersions. Matrices are genes x topics.

    Frequencies are proportional to `exp(bias + θ log_weights) * (θ linear_weights)`, and log dispersions are
    `noise_bias + θ noise_weights`. Parts that are `None` are left out; without noise, counts are Poisson.
    """

    bias: torch.Tensor
    """Batches x genes."""
    log_weights: torch.Tensor | None = None
    linear_weights: torch.Tensor | None = None
    noise_bias: torch.Tensor | None = None
    """One value a gene."""
    noise_weights: torch.Tensor | None = None

    def rates(self, theta: torch.Tensor, batch: torch.Tensor | None) -> torch.Tensor:
        """Cells x genes, in proportion to the frequencies."""
        weights = or_no_topics(self.log_weights, self.bias)
        rates = log_rates(theta[:, : weights.shape[1]], weights, self.bias, batch).exp()
        if self.linear_weights is not None:
            rates = rates * (theta @ self.linear_weights.T).clamp_min(TINY)
        return rates

    def frequencies(self, theta: torch.Tensor, batch: torch.Tensor) -> torch.Tensor:
        """Cells x genes, with rows that sum to 1."""
        rates = self.rates(theta, batch)
        return rates / rates.sum(1, keepdim=True)

    def dispersions(self, theta: torch.Tensor) -> torch.Tensor:
        """Cells x genes: φ, the squared coefficient of variation of the Gamma noise."""
        if self.noise_bias is None:
            return theta.new_zeros(()).expand(len(theta), self.bias.shape[1])
        logs = self.noise_bias
        if self.noise_weights is not None:
            logs = logs + theta @ self.noise_weights.T
        return logs.clamp(-MAX_LOG_DISPERSION, MAX_LOG_DISPERSION).exp().expand(len(theta), -1)


def or_no_topics(weights: torch.Tensor | None, bias: torch.Tensor) -> torch.Tensor:
    """The weights, or a matrix without columns in place of absent ones."""
    return bias.new_zeros(bias.shape[1], 0) if weights is None else weights


def log_factorials(counts: SparseCounts) -> torch.Tensor:
    """Each cell's sum of `lgamma(count + 1)`."""
    return (counts.totals + 1).lgamma() - counts.log_coefficients


def plain_gamma_poisson(
    counts: SparseCounts,
    theta: torch.Tensor,
    decoder: NoisyWeights,
    batch: torch.Tensor,
    depths: torch.Tensor,
) -> torch.Tensor:
    """Each cell's log-likelihood, with means of `depths` times the frequencies. Zeros need no lgamma."""
    # Differences of large log-gammas need more digits than float32 has.
    precise = torch.float32 if theta.device.type == "mps" else torch.float64
    means = decoder.frequencies(theta, batch) * depths[:, None]
    cells, values = counts.cells(), counts.values.to(precise)
    places = cells * counts.n_genes + counts.genes
    observed = means.flatten().gather(0, places).to(precise).clamp_min(TINY)
    if decoder.noise_bias is None:
        at_zero, beyond = -means, values * observed.log()
    else:
        dispersions = decoder.dispersions(theta)
        shape = 1 / dispersions.flatten().gather(0, places).to(precise)
        at_zero = -(means * dispersions).log1p() / dispersions
        beyond = (shape + values).lgamma() - shape.lgamma() - values * (shape / observed).log1p()
    per_cell = at_zero.sum(1).to(precise) - log_factorials(counts)
    return (per_cell + counts.sum_by_cell(beyond)).to(decoder.bias.dtype)
