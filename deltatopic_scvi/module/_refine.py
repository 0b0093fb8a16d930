"""Optimising each cell's logits from the encoder's answer."""

from collections.abc import Callable

import numpy as np
import torch

from ..data import Minibatch
from ..kernels import Link, Objective, Quadratic, dot, minimise, minimise_quadratic, scatter
from ..nn import FULL_ACTIVITY, Decoder, ProportionPrior, SparsePrior, Weights

_EVALUATIONS_OF_THE_COUNTS, _EVALUATIONS_OF_A_QUADRATIC = 10, 24
_MOST_ROUNDS = 8
_SMALL_GAIN = 2.0
"""In nats. A step that promises less is taken on trust, since the quadratic misses only a small part of that."""

Likelihood = Callable[[Minibatch, torch.Tensor], tuple[torch.Tensor, torch.Tensor]]


def curvature(
    decoder: Decoder, layer: str, cells: Minibatch, theta: torch.Tensor, weights: Weights
) -> torch.Tensor:
    """Cells x topics x topics: about the information that a Dirichlet-multinomial layer has on the mixtures."""
    # From the cells' own batches alone, so that a query's new ones change nothing for the reference's cells.
    counts, (batches, places) = cells.counts[layer], cells.batch.unique(return_inverse=True)
    baselines = decoder.layer_bias(layer, cells.measured[layer])[batches].exp()
    plain, pure = baselines.sum(1).log()[places], (baselines @ weights[layer].exp()).log()[places]
    concentration = (plain + (theta * (pure - plain[:, None])).sum(1)).exp()
    return scatter(counts, 1 / (1 + counts.totals / (1 + concentration)), weights[layer])


def by_quadratics(
    likelihood: Likelihood,
    prior: ProportionPrior,
    cells: Minibatch,
    z: torch.Tensor,
    variance: torch.Tensor,
    information: torch.Tensor,
) -> torch.Tensor:
    """The logits' posterior mode, in one or a few passes over each cell's genes.

    The log-likelihood is nearly quadratic in the mixtures, and only their link to the logits is hard. So each round
    solves that quadratic, which costs nothing per gene, and the next corrects its slope and `information`.
    """
    best, rows, theta = z.clone(), torch.arange(len(z), device=z.device), prior.mix(z)
    value, slope = likelihood(cells, theta)
    for turn in range(_MOST_ROUNDS):
        quadratic = Quadratic(theta, slope, information)
        proposal = _mode(prior, quadratic, z, variance)
        gain = quadratic(prior.mix(proposal))[0] + prior.log_density(proposal) - prior.log_density(z)
        unsure = gain > _SMALL_GAIN
        best[rows] = torch.where(unsure[:, None], z, proposal)
        if turn == _MOST_ROUNDS - 1 or not len(left := np.flatnonzero(unsure.cpu())):
            break
        cells = cells if len(left) == len(cells) else cells.take(left)
        rows, z, proposal, theta, value, slope, variance, information = (
            part[unsure] for part in (rows, z, proposal, theta, value, slope, variance, information)
        )
        new_theta = prior.mix(proposal)
        new_value, new_slope = likelihood(cells, new_theta)
        _correct(information, new_theta - theta, slope - new_slope)
        better = new_value + prior.log_density(proposal) > value + prior.log_density(z)
        value = torch.where(better, new_value, value)
        z, theta, slope = (
            torch.where(better[:, None], *pair)
            for pair in ((proposal, z), (new_theta, theta), (new_slope, slope))
        )
    return best


def by_descent(
    likelihood: Objective, prior: ProportionPrior, z: torch.Tensor, variance: torch.Tensor
) -> torch.Tensor:
    """Near the logits' posterior mode, for any likelihood."""
    return minimise(with_prior(prior, likelihood), z, variance, _EVALUATIONS_OF_THE_COUNTS)


def with_prior(prior: ProportionPrior, likelihood: Objective) -> Objective:
    """The logits' negative log posterior, from the log-likelihood of the mixtures."""

    def objective(z: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        with torch.enable_grad():
            free = z.detach().requires_grad_()
            theta, density = prior.mix(free), prior.log_density(free)
        value, slope = likelihood(theta.detach())
        (gradient,) = torch.autograd.grad((theta, density), free, (slope, torch.ones_like(density)))
        return -value - density.detach(), -gradient

    return objective


def link_of(prior: SparsePrior) -> Link:
    """The prior as the kernel takes it."""
    return Link(prior.is_program, prior.hosts / FULL_ACTIVITY, prior.centre, prior.sd**-2)


def _mode(
    prior: ProportionPrior, quadratic: Quadratic, z: torch.Tensor, variance: torch.Tensor
) -> torch.Tensor:
    if type(prior) is SparsePrior and z.dtype == torch.float32:
        return minimise_quadratic(quadratic, link_of(prior), z, variance, _EVALUATIONS_OF_A_QUADRATIC)
    return minimise(with_prior(prior, quadratic.__call__), z, variance, _EVALUATIONS_OF_A_QUADRATIC)


def _correct(information: torch.Tensor, step: torch.Tensor, change: torch.Tensor) -> None:
    """The BFGS update, with Powell's damping: the `step` then gives the `change` of slope that was seen."""
    image = (step[:, None] @ information)[:, 0]
    expected, seen = dot(step, image).clamp_min(1e-6), dot(step, change)
    change = torch.lerp(image, change, 0.8 * expected / (expected - seen).maximum(0.8 * expected))
    scaled = torch.stack([change / dot(step, change).clamp_min(1e-6), -image / expected], 2)
    information.baddbmm_(scaled, torch.stack([change, image], 1))
