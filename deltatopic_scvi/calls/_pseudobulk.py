"""Cells pooled by their topic proportions, so that the later steps cost the same for any number of cells."""

from typing import NamedTuple

import numpy as np
import torch

from ..data import Cells
from ..kernels import log_rates
from ..module import SparseTopicModule
from ..train import k_means, nearest

_POOLS_A_TOPIC = 6
_MIN_POOLS = 128
_CELLS_TO_PLACE_POOLS = 8192
C = dict(refine=False)


class Pools(NamedTuple):
    """One layer's pooled counts, in units in which their variance under the model equals their mean."""

    theta: torch.Tensor
    """Pools x topics: the mean proportions."""
    sizes: torch.Tensor
    """The number of cells in each pool."""
    observed: torch.Tensor
    """Genes x pools."""
    expected: torch.Tensor
    """Genes x pools, under the trained loadings."""


def pool_cells(module: SparseTopicModule, cells: Cells, weights: dict[str, torch.Tensor]) -> dict[str, Pools]:
    """One pass over the cells."""
    device, rows = module.device, cells.rows()
    sample = cells.chunks(cells.sample(rows, _CELLS_TO_PLACE_POOLS, np.random.default_rng(0)), device)
    placed = torch.cat([module.proportions(tensors, weights, refine=C["refine"]) for tensors in sample])
    centres = k_means(placed, min(max(_POOLS_A_TOPIC * module.n_topics, _MIN_POOLS), len(placed)))
    zeros = centres.new_zeros
    sums = {
        layer: (
            zeros(centres.shape),
            zeros(len(centres)),
            zeros(len(centres)),
            zeros(len(centres), module.n_genes),
            zeros(len(centres), module.n_genes),
        )
        for layer in module.layers
    }
    for tensors in cells.chunks(
        rows, device, max(2**22 // module.n_genes, 64) if device.type == "cpu" else None
    ):
        theta = module.proportions(tensors, weights, refine=C["refine"])
        pool = nearest(theta, centres)
        for layer, (theta_sums, depths, sizes, observed, expected) in sums.items():
            counts = tensors["counts"][layer]
            rates = log_rates(
                theta, weights[layer], module.layer_bias(layer, tensors["measured"]), tensors["batch"]
            ).exp_()
            concentration = rates.sum(1)
            # A Dirichlet-multinomial count's variance is its mean over this.
            worth = (1 + concentration) / (counts.totals.clamp_min(1) + concentration)
            depth = worth * counts.totals
            expected.index_add_(0, pool, rates.mul_((depth / concentration)[:, None]))
            owner = counts.cells()
            observed.view(-1).index_add_(
                0, pool[owner] * module.n_genes + counts.genes, counts.values * worth[owner]
            )
            theta_sums.index_add_(0, pool, theta * depth[:, None])
            depths.index_add_(0, pool, depth)
            sizes.index_add_(0, pool, (counts.totals > 0).to(sizes.dtype))
    return {
        layer: Pools(
            theta_sums / depths.clamp_min(1e-12)[:, None], sizes.clamp_min(1), observed.T, expected.T
        )
        for layer, (theta_sums, depths, sizes, observed, expected) in sums.items()
    }
