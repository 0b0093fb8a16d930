"""Which modules of genes are programs that cut across cell types."""

import numpy as np
import torch

from ._algebra import least_squares, with_constant
from ._clusters import corners, k_means, means, members
from ._mixtures import are_parts_of_a_whole
from ._spectrum import Axes

_MOST_CELLS = 4096
_MOST_DISPLACEMENT = 0.15
"""A type's module takes the place of what else a cell is, so for it this is near 1, and for a program near 0."""
_EXCLUSIVE = 0.5
"""Where no module displaces so much, the cells may be mixtures, such as spots of tissue, and not types at all."""
_WITHIN_MANY, _WITHIN_FEW = 0.1, 0.28
"""The least share of a program's variance that lies within types, if it is in many of them or in a few."""
_RESOLVED = 0.78
"""The reliability of the other modules below which a few types are too easily confused to show a shared program."""
_FEW_TYPES, _MANY_TYPES = 1.8, 8.0
"""About two types are a few. Half of all are many, and eight always are."""
_LEAST_CELLS = 10
_CELLS_A_COEFFICIENT = 4


def are_shared(modules: Axes) -> tuple[torch.Tensor, bool]:
    """For each module, whether it varies within many of the types that the other modules tell apart.

    And whether those others are the parts of a mixture.
    """
    n_modules, step = modules.scores.shape[1], -(-len(modules.scores) // _MOST_CELLS)
    scores, halves, weights = modules.scores[::step], modules.halves[:, ::step], modules.weights[::step]
    shared = torch.zeros(n_modules, dtype=torch.bool)
    if n_modules < 2:
        return shared.to(scores.device), False
    all_centres, many = corners(scores, weights), np.clip(n_modules / 2, _FEW_TYPES, _MANY_TYPES)
    true_variances, variances = 4 * weights @ halves.prod(0), weights @ halves.sum(0).square()
    displacements = []
    for module in range(n_modules):
        others = [other for other in range(n_modules) if other != module]
        points = scores[:, others]
        centres, labels = k_means(points, _one_fewer(points, all_centres[:, others]), 2)
        displacements.append(_displacement(scores[:, module], points, centres, labels, weights))
        if displacements[-1] < _MOST_DISPLACEMENT:
            within, n_types = _spread_within(halves[:, :, module].T, points, labels, weights)
            resolved = true_variances[others].sum() > _RESOLVED * variances[others].sum()
            in_few = n_types >= _FEW_TYPES and within > _WITHIN_FEW and resolved
            shared[module] = bool(in_few or (n_types >= many and within > _WITHIN_MANY))
    parts = are_parts_of_a_whole(modules.loadings).cpu() & (max(displacements) < _EXCLUSIVE)
    shared &= ~parts
    # Of two types and a treatment, each cuts across the other, and the larger difference is the type.
    if shared.all():
        shared[int(true_variances.argmax())] = False
    return shared.to(scores.device), bool((shared | parts).all())


def _one_fewer(points: torch.Tensor, centres: torch.Tensor) -> torch.Tensor:
    """The centres, with the pair joined that adds the least variance."""
    centres, labels = k_means(points, centres, 1)
    sizes = members(labels, len(centres), points).sum(0) + 1e-3
    costs = torch.cdist(centres, centres).square() / (1 / sizes + 1 / sizes[:, None])
    kept, gone = divmod(int(costs.fill_diagonal_(torch.inf).argmin()), len(centres))
    centres[kept] = torch.lerp(centres[kept], centres[gone], sizes[gone] / (sizes[kept] + sizes[gone]))
    return torch.cat([centres[:gone], centres[gone + 1 :]])


def _displacement(
    score: torch.Tensor,
    points: torch.Tensor,
    centres: torch.Tensor,
    labels: torch.Tensor,
    weights: torch.Tensor,
) -> float:
    """The share of its type's profile that a cell loses as the score goes from low to full."""
    own = centres[labels]
    departure = (
        score - means(score[:, None], members(labels, len(centres), score) * weights[:, None])[labels, 0]
    )
    gained = (weights * departure) @ ((points - own) * own).sum(1)
    slope = gained / ((weights * departure.square()) @ own.square().sum(1) + 1e-12)
    return float(-slope * (score.quantile(0.995) - score.quantile(0.1)))


def _spread_within(
    halves: torch.Tensor, points: torch.Tensor, labels: torch.Tensor, weights: torch.Tensor
) -> tuple[float, float]:
    """The share of a score's true variance that lies within types, and the effective number of those types.

    True variance is what the two `halves` have in common. Position along a trajectory is regressed out.
    """
    roots, variances, sizes = weights.sqrt()[:, None], [], []
    for rows in labels.argsort(stable=True).split(labels.bincount().tolist()):
        if len(rows) < _LEAST_CELLS:
            continue
        design, targets = with_constant(points[rows]) * roots[rows], halves[rows] * roots[rows]
        design = design if len(rows) > _CELLS_A_COEFFICIENT * design.shape[1] else design[:, -1:]
        residuals = targets - design @ least_squares(design, targets)
        chance = 2 * (residuals.square().mean(0).prod() / len(rows)).sqrt()
        variances.append(float((residuals.prod(1).mean() - chance).relu() / weights[rows].mean()))
        sizes.append(len(rows))
    if not any(variances):
        return 0.0, 0.0
    total, votes = float(weights @ halves.prod(1) / weights.sum()), np.sqrt(sizes) * variances
    return float(np.average(variances, weights=sizes)) / max(total, 1e-12), votes.sum() ** 2 / (votes @ votes)
