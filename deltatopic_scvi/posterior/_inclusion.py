"""Which loadings are not zero, given normal evidence on each gene's level in each topic and layer.

Given a gene's baseline, the level that it has where it is off, topics are independent, and each one's on/off states
are summed exactly. The baseline is integrated over fixed points, so the answer has no sampling noise.
"""

from typing import NamedTuple

import torch
from torch import tensordot

_MODE_STEPS = 4
_FLAT_BASELINE = 0.1
"""A precision that only keeps a gene without counts from wandering."""
_WIDER = 1.3
_POINTS_X_TYPES, _ANCHORS = 160, (2, 12)
"""The more types there are, the surer the baseline is, and the fewer points it needs."""
_FARTHEST_ANCHOR = 8.0


class Levels(NamedTuple):
    """Layers x genes x topics normal estimates. A type's includes the gene's baseline, and a program's doesn't."""

    mean: torch.Tensor
    precision: torch.Tensor


class Prior(NamedTuple):
    """Components x genes x topics. A loading is normal, with the variance of the slab if on and of the spike if off."""

    logit: torch.Tensor
    slab: torch.Tensor
    spike: torch.Tensor


class Posterior(NamedTuple):
    """Components x genes x topics expectations, in which a loading that is off counts as zero."""

    pip: torch.Tensor
    mean: torch.Tensor
    square: torch.Tensor
    shift: torch.Tensor
    """Layers x topics: what to take from all genes' levels, so that they fit best."""


def infer(
    levels: Levels, prior: Prior, design: torch.Tensor, basis: torch.Tensor, is_type: torch.Tensor
) -> Posterior:
    """`design` is layers x components, and `basis` layers x the gene's baselines."""
    x, n_genes, n_topics, n_bases = levels.mean, levels.mean.shape[1], len(is_type), basis.shape[1]
    precision, log_weight = _states(levels.precision, prior, design)
    pull = (precision * x[None, :, None]).sum(1)
    pairs = torch.kron(basis, basis)
    # Each state's log-likelihood is linear in the `_powers` of the baseline.
    coefficients = torch.cat(
        [
            (log_weight - 0.5 * (pull * x[:, None]).sum(0))[None],
            tensordot(basis.T, pull, 1) * is_type,
            tensordot(-0.5 * pairs.T, precision.flatten(0, 1), 1) * is_type,
        ]
    )
    coefficients = coefficients.permute(2, 0, 1, 3).flatten(2)
    points, log_proposal = _baselines(levels, prior, coefficients, is_type, n_bases)
    powers = _powers(points)
    fits = (powers @ coefficients).unflatten(2, (-1, n_topics))
    best = fits.amax(2, True)
    sums = fits.sub_(best).exp_().sum(2, True)
    chances = ((sums.log() + best).sum((2, 3)) - log_proposal).softmax(1)
    moments = ((powers * chances[:, :, None]).mT @ fits.div_(sums).flatten(2)).view(
        n_genes, powers.shape[2], -1, n_topics
    )

    # Moments of the levels less the baseline, within each state.
    chance, first, second = moments.permute(1, 2, 0, 3).contiguous().split([1, n_bases, n_bases**2])
    chance, first = chance[0], tensordot(basis, first, 1) * is_type
    second = tensordot(pairs, second, 1).unflatten(0, (len(x), -1)) * is_type
    residual = chance * x[:, None] - first
    products = residual[:, None] * x[None, :, None] - x[:, None, None] * first + second

    on = (torch.arange(len(chance))[None] >> torch.arange(design.shape[1])[:, None] & 1).to(x)
    gains = tensordot(design.T, precision, 1) * prior.slab[:, None, None]
    variances = prior.slab[:, None] * (1 - (design.T[:, :, None, None, None] * gains).sum(1))
    squares = (gains * (products[None] * gains[:, None]).sum(2)).sum(1) + chance * variances
    pip, mean, square = (
        (values * on[:, :, None, None]).sum(1)
        for values in (chance[None], (gains * residual).sum(1), squares)
    )
    total = (precision * chance).sum((2, 3)).permute(2, 0, 1) + _FLAT_BASELINE * torch.eye(len(x)).to(x)
    shift = torch.linalg.solve(total, (precision * residual[None]).sum((1, 2, 3)).T).T
    return Posterior(pip.clamp(0, 1), mean, square, shift)


def _states(precision: torch.Tensor, prior: Prior, design: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Layers x layers x states x genes x topics precisions of the levels, and each state's log weight.

    Each component doubles the states, by one Sherman-Morrison update for its spike and one for its slab.
    """
    matrix = (torch.eye(len(precision)).to(precision)[:, :, None, None] * precision)[:, :, None]
    log_weight = torch.zeros_like(precision[:1])
    for column, logit, slab, spike in zip(design.T, *prior, strict=True):
        image = tensordot(column, matrix, 1)
        size, outer = tensordot(column, image, 1), image[:, None] * image
        matrix = torch.cat(
            [matrix - outer * (variance / (1 + variance * size)) for variance in (spike, slab)], 2
        )
        log_weight = torch.cat(
            [log_weight - 0.5 * (spike * size).log1p(), log_weight - 0.5 * (slab * size).log1p() + logit]
        )
    return matrix, log_weight


def _powers(baselines: torch.Tensor) -> torch.Tensor:
    products = (baselines[..., None] * baselines[..., None, :]).flatten(-2)
    return torch.cat([torch.ones_like(baselines[..., :1]), baselines, products], -1)


def _baselines(
    levels: Levels, prior: Prior, coefficients: torch.Tensor, is_type: torch.Tensor, n_bases: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Genes x points x baselines, and the log density that they were laid out by.

    Half lie around the mode. The rest lie around single types' levels, since any type may be the one that is off.
    """
    n_genes, types = len(coefficients), is_type.nonzero()[:, 0]
    mode = coefficients.new_zeros(n_genes, 1, n_bases)
    for _ in range(_MODE_STEPS):
        chances = (_powers(mode) @ coefficients).view(n_genes, -1, len(is_type)).softmax(1).flatten(1)
        sums = (coefficients * chances[:, None]).sum(2)
        flat = _FLAT_BASELINE * torch.eye(n_bases).to(sums)
        covariance = torch.linalg.inv_ex(flat - 2 * sums[:, 1 + n_bases :].view(n_genes, n_bases, n_bases))[0]
        mode = (covariance * sums[:, None, 1 : 1 + n_bases]).sum(2)[:, None]
    n_anchors = min(max(_POINTS_X_TYPES // len(types), _ANCHORS[0]), _ANCHORS[1])
    number, layers = (
        torch.arange(n_anchors, device=types.device)[:, None],
        torch.arange(n_bases, device=types.device),
    )
    # In the later anchors, each layer takes another type's level.
    picks = types[(number + layers * (number // len(types))) % len(types)]
    anchors, variances = (
        values[layers, :, picks].permute(2, 0, 1)
        for values in (levels.mean, 1 / levels.precision + prior.spike[0])
    )
    centres = torch.cat([mode.expand_as(anchors), anchors.clamp(-_FARTHEST_ANCHOR, _FARTHEST_ANCHOR)], 1)
    around_mode = _WIDER * covariance.diagonal(0, 1, 2).sqrt()[:, None]
    sds = torch.cat([around_mode.expand_as(anchors), variances.sqrt().clamp_max(1)], 1)
    steps = torch.special.ndtri(torch.quasirandom.SobolEngine(n_bases, True, 0).draw(2 * n_anchors)).to(sds)
    points = torch.cat([centres + sds * steps, centres - sds * steps], 1)
    centres, sds = centres[:, None, n_anchors - 1 :], sds[:, None, n_anchors - 1 :]
    densities = (-0.5 * ((points[:, :, None] - centres) / sds).square() - sds.log()).sum(3).exp()
    return points, (densities.sum(2) + (n_anchors - 1) * densities[:, :, 0]).log()
