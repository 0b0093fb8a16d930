"""A Gaussian approximation to each gene's likelihood, as a function of its loadings."""

from typing import NamedTuple

import torch
from torch.nn.functional import pad

from ._pseudobulk import Pools

_NEWTON_STEPS, _CONJUGATE_STEPS = 2, 16
_MAX_NEWTON_MOVE = 1.5
_BIAS_PRECISION = 1e-2


class Evidence(NamedTuple):
    """The log-likelihood `linear @ w - w @ precision @ w / 2` of each gene's coefficients `w`."""

    precision: torch.Tensor
    linear: torch.Tensor


def widened(slab_variance: float, trained: torch.Tensor) -> torch.Tensor:
    """The slab's variance for each loading, raised for those far out in its tail.

    Real markers lie there, and a normal slab would rather split such a ρ with δ than pay for it whole.
    """
    return (trained / 3).square().clamp_min(slab_variance)


def layer_evidence(
    pools: Pools, genes: torch.Tensor, trained: torch.Tensor, slab_variance: float
) -> Evidence:
    """The evidence on some genes' summed loadings in one layer and, last, on a change in their bias."""
    observed, expected = pools.observed.T[genes], pools.expected.T[genes]
    sizes = pools.sizes.clamp_min(1)
    efficiency = 1 / (1 + _extra_dispersion(observed, expected, sizes) * expected / sizes)
    observed, expected = observed * efficiency, expected * efficiency
    design, pairs = pools.design
    size = design.shape[1]
    ridge = pad(1 / widened(slab_variance, trained[genes]), (0, 1), value=_BIAS_PRECISION)
    start = pad(trained[genes], (0, 1))

    def means(move: torch.Tensor) -> torch.Tensor:
        return expected * (move @ design.T).exp()

    # The mode with every loading on, by Newton's method.
    move = torch.zeros_like(start)
    for _ in range(_NEWTON_STEPS):
        curvature = means(move)
        step = _newton_step(
            design, curvature, ridge, (observed - curvature) @ design - ridge * (start + move)
        )
        move += step / ((step @ design.T).abs().amax(1, keepdim=True) / _MAX_NEWTON_MOVE).clamp_min(1)
    # Curvature two thirds of the way from the sparse fit to that mode gets their likelihood ratio right to
    # third order. At either end it would over- or understate the evidence of small counts.
    precision = (means(move * 2 / 3) @ pairs).view(-1, size, size)
    slope = (observed - means(move)) @ design
    return Evidence(precision, slope + (precision @ (start + move)[:, :, None])[:, :, 0])


def _newton_step(
    design: torch.Tensor, curvature: torch.Tensor, ridge: torch.Tensor, slope: torch.Tensor
) -> torch.Tensor:
    """Conjugate gradients on every gene at once, which spares forming and factorising their Hessians."""
    diagonal = curvature @ design.square() + ridge
    step, direction = torch.zeros_like(slope), slope / diagonal
    size = (slope * direction).sum(1, keepdim=True)
    for _ in range(_CONJUGATE_STEPS):
        image = (curvature * (direction @ design.T)) @ design + ridge * direction
        length = size / ((direction * image).sum(1, keepdim=True) + 1e-20)
        step, slope = step + length * direction, slope - length * image
        previous, size = size, (slope.square() / diagonal).sum(1, keepdim=True)
        direction = slope / diagonal + size / (previous + 1e-20) * direction
    return step.nan_to_num(0, 0, 0)


def _extra_dispersion(observed: torch.Tensor, expected: torch.Tensor, sizes: torch.Tensor) -> torch.Tensor:
    """Each gene's negative binomial dispersion beyond the model's, from the pools' squared residuals."""
    weight = 1 / (1 + expected)
    excess = (weight * ((observed - expected).square() - expected)).sum(1, keepdim=True)
    return (excess / ((weight * expected.square() / sizes).sum(1, keepdim=True) + 1e-12)).clamp_min(0)


def with_free_surplus(evidence: Evidence, trained: torch.Tensor, in_use: torch.Tensor) -> Evidence:
    """One layer's evidence, with a level that all surplus topics share integrated out.

    The prior leaves them part of every cell, and that part stands for the average cell. Held at zero, they
    would make the average the baseline, so a gene that is up in one topic would be called down in the rest.
    """
    surplus = pad((~in_use).to(trained), (0, 1))
    variance = trained[:, in_use].square().mean(1)
    coupling = evidence.precision @ surplus
    scaled = coupling * (variance / (1 + variance * (coupling @ surplus)))[:, None]
    return Evidence(
        evidence.precision.baddbmm(scaled[:, :, None], coupling[:, None], alpha=-1),
        evidence.linear - scaled * (evidence.linear @ surplus)[:, None],
    )


def joint_evidence(
    layers: list[Evidence], uses: list[list[int]], n_components: int, *, shared_bias: bool
) -> Evidence:
    """The evidence on all components side by side, with the biases integrated out.

    `uses` lists, for each layer, the components that sum into it.
    """
    n_genes, n_topics = layers[0].linear.shape[0], layers[0].linear.shape[1] - 1
    precision = layers[0].linear.new_zeros(n_genes, n_components, n_topics, n_components, n_topics)
    linear = precision.new_zeros(n_genes, n_components, n_topics)
    n_biases = 1 if shared_bias else len(layers)
    coupling = precision.new_zeros(n_genes, n_biases, n_components, n_topics)
    bias_precision, bias_linear = (
        precision.new_full((n_genes, n_biases), _BIAS_PRECISION),
        precision.new_zeros(n_genes, n_biases),
    )
    for index, (layer, components) in enumerate(zip(layers, uses, strict=True)):
        bias = index % n_biases
        bias_precision[:, bias] += layer.precision[:, -1, -1]
        bias_linear[:, bias] += layer.linear[:, -1]
        for first in components:
            linear[:, first] += layer.linear[:, :-1]
            coupling[:, bias, first] += layer.precision[:, -1, :-1]
            for second in components:
                precision[:, first, :, second] += layer.precision[:, :-1, :-1]
    coupling, size = coupling.flatten(2), n_components * n_topics
    scaled = (coupling / bias_precision[:, :, None]).mT
    return Evidence(
        precision.view(n_genes, size, size).baddbmm_(scaled, coupling, alpha=-1),
        linear.flatten(1) - (scaled @ bias_linear[:, :, None])[:, :, 0],
    )
