"""Mixtures without pure cells, such as spots of tissue. Their parts show among the genes, and not as clusters."""

import torch
from torch.nn.functional import normalize

from ._spectrum import Axes

_OF_AN_EVEN_FALL = 0.5
"""With n parts of one strength, a module has 1 / n of its squared length on the last part's markers."""
_STEPS = 10


def are_parts_of_a_whole(loadings: torch.Tensor) -> torch.Tensor:
    """Molecules that mix displace nothing on a log scale, but their shares still sum to 1.

    So there is one part more than there are modules, and its markers fall as any other part rises. Programs that
    are on or off independently have no such genes in common.
    """
    together, n_parts = loadings.sum(1, True), loadings.shape[1] + 1
    falling_with_others = normalize((loadings - together).relu().square(), dim=0)
    falls = -(falling_with_others * loadings).sum(0)
    return (together.pow(3).sum() < 0) & (falls > _OF_AN_EVEN_FALL / n_parts**0.5)


def main_parts(modules: Axes) -> torch.Tensor:
    """The part that each cell is richest in, where each part is a direction along which many genes lie.

    An even mixture is a round cloud of cells, which clustering would cut at any angle.
    """
    loadings, own = modules.loadings, torch.eye(modules.loadings.shape[1]).to(modules.loadings)
    parts = normalize(torch.cat([own, -own.sum(0, True)]))
    for _ in range(_STEPS):
        along = loadings @ parts.T
        parts = normalize((along.relu().pow(3) * (along == along.amax(1, True))).T @ loadings)
    amounts = modules.scores @ parts.T
    return (amounts / (amounts.std(0) + 1e-12)).argmax(1)
