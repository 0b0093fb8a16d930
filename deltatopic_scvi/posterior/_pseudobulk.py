"""Cells pooled by their topic proportions, so that the later steps cost the same for any number of cells."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.nn.functional import pad

from .._pooling import members, pool
from ..data import Cells, Minibatch
from ..kernels import SparseCounts
from ..module import TopicModule
from ..nn import SparseDecoder, Weights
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

    def add(
        self, counts: SparseCounts, rates: torch.Tensor, theta: torch.Tensor, codes: torch.Tensor
    ) -> None:
        """Add some cells' counts, and what their Dirichlet rates predict, to the pools that `codes` name."""
        concentration = rates.sum(1)
        # A Dirichlet-multinomial count's variance is its mean over this.
        efficiency = (1 + concentration) / (counts.totals.clamp_min(1) + concentration)
        molecules = efficiency * counts.totals

        def add_to(sums: torch.Tensor, values: Any, weights: torch.Tensor) -> None:
            used, places = np.unique(codes.cpu().numpy(), return_inverse=True)
            summed = pool(values, members(places, len(used), weights.cpu().numpy()))
            sums[used] += torch.from_numpy(summed.T).to(sums)

        add_to(self.expected, rates.cpu().numpy(), molecules / concentration)
        add_to(self.observed, counts.to_scipy(), efficiency)
        add_to(self._theta_sums, theta.cpu().numpy(), molecules)
        self.sizes += torch.bincount(codes[counts.totals > 0], minlength=len(self.sizes))


def pool_cells(
    module: TopicModule, decoder: SparseDecoder, cells: Cells, weights: Weights
) -> dict[str, Pools]:
    """The pools of each of a modality's layers, from one pass over the cells."""

    def proportions(chunk: Minibatch) -> torch.Tensor:
        # The loadings were fitted to the encoder's proportions. Refined ones also absorb each cell's noise.
        return module.proportions(chunk, weights, refine=False)

    device, rows = module.device, cells.rows()
    sample = cells.sample(rows, _CELLS_TO_PLACE_POOLS, np.random.default_rng(0))
    points = torch.cat([proportions(chunk) for chunk in cells.chunks(sample, device)])
    n_pools = min(max(_POOLS_A_TOPIC * module.n_topics, _MIN_POOLS), len(points))
    centres = k_means(points, n_pools, torch.Generator().manual_seed(0))
    pools = {layer: Pools(centres, decoder.n_features) for layer in decoder.layers}
    for chunk in cells.chunks(rows, device):
        theta = proportions(chunk)
        codes = nearest(theta, centres)
        for layer, layer_pools in pools.items():
            rates = decoder.count_parameters(layer, chunk, theta, weights)[0]
            layer_pools.add(chunk.counts[layer], rates, theta, codes)
    return pools
