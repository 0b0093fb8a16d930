"""Cells pooled by their topic proportions, so that the later steps cost the same for any number of cells."""

from functools import cached_property

import numpy as np
import torch
from torch.nn.functional import pad

from ..data import Cells, Tensors, cells_in_cache
from ..kernels import SparseCounts, log_rates
from ..module import SparseTopicModule
from ..train import k_means, nearest

_POOLS_A_TOPIC = 6
_MIN_POOLS = 128
_CELLS_TO_PLACE_POOLS = 8192


class Pools:
    """One layer's pooled counts, in units in which their variance under the model equals their mean."""

    def __init__(self, centres: torch.Tensor, n_genes: int) -> None:
        self.observed = centres.new_zeros(len(centres), n_genes)
        self.expected = torch.zeros_like(self.observed)
        self.sizes = centres.new_zeros(len(centres))
        self._theta_sums = torch.zeros_like(centres)

    @cached_property
    def design(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Once all cells are in: each pool's mean proportions and a 1 for the bias, and their pairwise products."""
        theta = self._theta_sums / self._theta_sums.sum(1, keepdim=True).clamp_min(1e-12)
        design = pad(theta, (0, 1), value=1.0)
        return design, (design[:, :, None] * design[:, None, :]).flatten(1)

    def leading_topics(self) -> torch.Tensor:
        """Whether each topic is the largest in some pool."""
        largest = self._theta_sums.argmax(1)[self.sizes > 0]
        return torch.bincount(largest, minlength=self._theta_sums.shape[1]) > 0

    def add_expected(self, totals: torch.Tensor, rates: torch.Tensor, pool: torch.Tensor) -> torch.Tensor:
        """Add what some cells' Dirichlet rates predict, and return the worth of each cell's molecules."""
        concentration = rates.sum(1)
        # A Dirichlet-multinomial count's variance is its mean over this.
        worth = (1 + concentration) / (totals.clamp_min(1) + concentration)
        self.expected.index_add_(0, pool, rates.mul_((worth * totals / concentration)[:, None]))
        return worth

    def add_observed(
        self, counts: SparseCounts, theta: torch.Tensor, pool: torch.Tensor, worth: torch.Tensor
    ) -> None:
        """Add some cells' counts."""
        owner = counts.cells()
        places = (pool * counts.n_genes).index_select(0, owner).add_(counts.genes)
        self.observed.view(-1).index_add_(0, places, counts.values * worth.index_select(0, owner))
        self._theta_sums.index_add_(0, pool, theta * (worth * counts.totals)[:, None])
        self.sizes.index_add_(0, pool, (counts.totals > 0).to(self.sizes.dtype))


def pool_cells(module: SparseTopicModule, cells: Cells, weights: dict[str, torch.Tensor]) -> dict[str, Pools]:
    """Each layer's pools, from one pass over the cells."""

    def proportions(tensors: Tensors) -> torch.Tensor:
        # The loadings were fitted to the encoder's proportions. Refined ones also absorb each cell's noise.
        return module.proportions(tensors, weights, refine=False)

    device, rows = module.device, cells.rows()
    sample = cells.sample(rows, _CELLS_TO_PLACE_POOLS, np.random.default_rng(0))
    points = torch.cat([proportions(tensors) for tensors in cells.chunks(sample, device)])
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        centres = k_means(points, min(max(_POOLS_A_TOPIC * module.n_topics, _MIN_POOLS), len(points)))
    pools = {layer: Pools(centres, module.n_genes) for layer in module.layers}
    for tensors in cells.chunks(rows, device):
        theta = proportions(tensors)
        pool = nearest(theta, centres)
        step = cells_in_cache(module.n_genes, device)
        for layer, counts in tensors["counts"].items():
            bias, worth = module.layer_bias(layer, tensors["measured"]), torch.empty_like(counts.totals)
            for first in range(0, len(theta), step):
                part = slice(first, first + step)
                rates = log_rates(theta[part], weights[layer], bias, tensors["batch"][part]).exp_()
                worth[part] = pools[layer].add_expected(counts.totals[part], rates, pool[part])
            pools[layer].add_observed(counts, theta, pool, worth)
    return pools
