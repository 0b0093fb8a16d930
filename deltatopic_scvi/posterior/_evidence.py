"""What one layer's counts say about each gene's level in each topic, from a regression on the pools."""

from typing import NamedTuple

import torch

from ..kernels import factors
from ._pools import Pools

_RIDGE_VARIANCE, _RIDGE_REACH = 2.0, 3.0
"""Of a weak prior that keeps levels finite where a gene has no counts. It is widened until the trained level lies
within so many of its standard deviations, and is divided out again afterwards."""
_CURVATURES, _STEPS_A_CURVATURE = 2, 2
_LARGEST_STEP = 1.5
_LARGEST_SQUARE = 30.0
"""Of one pool's standardised residual, where the noise that all genes share is measured."""
_LARGEST_DISPERSION = 2.0
"""Noise beyond it is bursts in a few cells, such as a platelet stuck to another cell, and grows with the mean, not
its square. As a dispersion, it would make even a hundredfold rise in a rare topic look like chance."""
_LEAST_BURSTS = 5.0
"""A gene whose molecules lie in effectively fewer pools keeps its whole dispersion, or one cell could make a call."""
_FLOATS_OF_CURVATURES, _FEWEST_GENES, _GENES_IN_CACHE = 2**23, 64, 1024


class Evidence(NamedTuple):
    """Genes x topics: the log-likelihood of each level, with the other topics' levels integrated out."""

    level: torch.Tensor
    """Where it was expanded, near its top."""
    slope: torch.Tensor
    curvature: torch.Tensor
    skew: torch.Tensor
    """Its third derivative over its second: 1 for a Poisson count in pure cells."""


def layer_evidence(pools: Pools, is_program: torch.Tensor) -> Evidence:
    """A count's variance is a multiple of its mean that all genes share, plus each gene's own share of its square."""
    n_topics, n_columns, factor = len(is_program), pools.design.shape[1], _shared_overdispersion(pools)
    is_type = torch.nn.functional.pad(~is_program, (0, n_columns - n_topics))
    step = min(
        max(_FLOATS_OF_CURVATURES // n_columns**2 // _FEWEST_GENES, 1) * _FEWEST_GENES, _GENES_IN_CACHE
    )
    parts = [
        _regress(pools.part(slice(first, first + step)), is_type, factor)
        for first in range(0, len(pools.genes), step)
    ]
    level, slope, curvature = (torch.cat(part) for part in zip(*parts, strict=True))
    level, slope, curvature = (
        part[:, :n_topics] for part in (level, slope / pools.inflation, curvature / pools.inflation)
    )
    centred, molecules = (pools.design - pools.design.mean(0) * ~is_type)[:, :n_topics], pools.expected.sum(0)
    skew = molecules @ centred.pow(3) / (molecules @ centred.square() + 1e-12)
    return Evidence(level, slope, curvature, skew.expand_as(level))


def _shared_overdispersion(pools: Pools) -> torch.Tensor:
    """The variance over the mean of rare genes: the intercept of squared residuals against the count per cell."""
    expected, per_cell = pools.expected, pools.expected / pools.sizes
    squares = ((pools.observed - expected).square() / (expected + 1e-6)).clamp_max(_LARGEST_SQUARE)
    weights = expected / (1 + expected) / (1 + per_cell).square()
    weights = weights / (weights.sum() + 1e-12)
    departures = per_cell - (weights * per_cell).sum()
    slope = (weights * departures * squares).sum() / ((weights * departures.square()).sum() + 1e-12)
    return (weights * (squares - slope.relu() * per_cell)).sum().clamp_min(1)


def _regress(pools: Pools, is_type: torch.Tensor, factor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Newton's method from the trained coefficients."""
    design, observed, trained = pools.design, pools.observed, pools.trained
    typical = trained[:, is_type].quantile(0.5, 1, True) * is_type
    ridge = 1 / ((trained - typical) / _RIDGE_REACH).square().clamp_min(_RIDGE_VARIANCE)
    level, means, freedom = trained, pools.expected, 1.0
    scattered = observed.sum(1, True).square() > _LEAST_BURSTS * observed.square().sum(1, True)
    largest = torch.where(scattered, _LARGEST_DISPERSION, torch.inf)
    for turn in range(_CURVATURES + 1):
        weights = 1 / _variance_over_mean(observed, means, pools.sizes, factor, freedom, largest)
        if turn != _CURVATURES - 1:  # between these, the first serves well enough
            root = factors(design, weights * means, ridge)
        for _ in range(_STEPS_A_CURVATURE if turn < _CURVATURES else 1):
            slope = (weights * (observed - means)) @ design - ridge * (level - typical)
            step = root.solve(slope).nan_to_num(0, 0, 0)
            level = level + step / ((step @ design.T).abs().amax(1, True) / _LARGEST_STEP).clamp_min(1)
            means = pools.expected * ((level - trained) @ design.T).exp()
        freedom = len(design) / max(len(design) - design.shape[1], 1)
    return (
        level,
        ridge * (level - typical),
        (1 / root.inverse_diagonals() - ridge).nan_to_num(0).clamp_min(1e-4),
    )


def _variance_over_mean(
    observed: torch.Tensor,
    means: torch.Tensor,
    sizes: torch.Tensor,
    factor: torch.Tensor,
    freedom: float,
    largest: torch.Tensor,
) -> torch.Tensor:
    """Genes x pools, from the squared residuals: each gene's dispersion up to `largest`, and the rest as bursts."""
    weights, per_cell = 1 / (1 + means), means / sizes
    excess = (weights * (freedom * (observed - means).square() - factor * means)).sum(1, True).relu()
    weights *= means
    squares = (weights * per_cell).sum(1, True)
    dispersion = (excess / (squares + 1e-12)).minimum(largest)
    bursts = (excess - dispersion * squares).relu() / (weights.sum(1, True) + 1e-12)
    return torch.addcmul(factor + bursts, dispersion, per_cell)
