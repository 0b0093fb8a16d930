"""Spike-and-slab loadings for a panel of antibodies, under a Gamma-Poisson with a background in each cell."""

from typing import ClassVar

import numpy as np
import torch
from pyro.distributions import Distribution, GammaPoisson
from torch import nn
from torch.nn.functional import one_hot

from ..data import Minibatch
from ..kernels import SparseCounts, log_rates
from ._decoder import Estimates, Weights
from ._sparse_decoder import SparseDecoder
from ._spec import Modality, Spec

PANEL = "panel"
"""Its `Modality.likelihood`."""
MOST_PANEL_FEATURES = 500
"""The largest commercial panels have under 300 antibodies."""

_BACKGROUND_VARIANCE = 0.25
"""Of the log of a cell's background over its staining."""
_ABOVE_LOWEST = 1.5
"""At the start, half of a protein's counts are background at this log ratio to its level in the lowest cells."""
_LOG_DISPERSIONS = (-7.0, 3.0)
_TECHNICAL_QUANTILE = 0.25
"""The quieter antibodies show the assay's noise, and what others vary beyond it is for the topics to explain. Left
free, CD8's dispersion grows until CD4 and CD8 T cells can share a topic."""
_STEPS, _LARGEST_STEP = 4, 1.5
_LEAST_DETECTED = 0.5
"""In a sparser panel most of the noise is from counting, as in RNA."""
_LEAST_CELLS = 10


class PanelDecoder(SparseDecoder):
    """One layer of a few features, each with a dispersion of its own. That sets its say, however many counts it has.

    Two numbers per cell are no biology, and are integrated out by Laplace's method: its staining, which scales all
    features, and its background, which scales those that the cell's topics leave off.
    """

    learning_rates: ClassVar = SparseDecoder.learning_rates | {"log_dispersions": 5.0, "floors": 3.0}

    def __init__(self, modality: Modality, spec: Spec, columns: torch.Tensor) -> None:
        super().__init__(modality, spec, columns)
        self.log_dispersions = nn.Parameter(torch.zeros(self.n_features))
        self.floors = nn.Parameter(torch.zeros(self.n_features))

    @staticmethod
    def is_deep(counts: SparseCounts) -> bool:
        """Whether the cells that have a panel have counts of most of it."""
        return len(counts.values) >= _LEAST_DETECTED * int((counts.totals > 0).sum()) * counts.n_genes

    @staticmethod
    def measured(counts: torch.Tensor, batch: torch.Tensor) -> torch.Tensor:
        """Batches x proteins, from dense counts. Joined studies have zeros for what a panel lacked."""
        batches = one_hot(batch, int(batch.max()) + 1).to(counts)
        return (batches.T @ counts > 0) | (batches.sum(0) < _LEAST_CELLS)[:, None]

    def _dispersions(self) -> torch.Tensor:
        own = self.log_dispersions.clamp(*_LOG_DISPERSIONS)
        # The gradient passes the cap, so that each feature keeps its rank.
        return (own - (own - own.quantile(_TECHNICAL_QUANTILE)).relu().detach()).exp()

    @staticmethod
    def _seen(layer: str, cells: Minibatch) -> torch.Tensor:
        return cells.measured[layer] * (cells.counts[layer].totals > 0)[:, None]

    def _fit_cells(
        self, layer: str, cells: Minibatch, theta: torch.Tensor, weights: Weights
    ) -> tuple[torch.Tensor, ...]:
        """The counts, which of them were measured, their log means, and what each cell's two numbers cost."""
        counts, dispersions = cells.counts[layer].to_dense(), self._dispersions()
        seen = self._seen(layer, cells)
        factors = self.with_covariates(layer, cells, theta, weights[layer])
        logs = log_rates(*factors, self.layer_bias(layer), cells.batch).to(counts)
        off = (self.floors - theta @ weights[layer].T).sigmoid().to(counts)

        def information(log_means: torch.Tensor) -> tuple[torch.Tensor, ...]:
            """Of the two numbers: the precisions of both, their cross term, and the determinant."""
            precisions = seen / ((-log_means).exp() + dispersions)
            first, cross = precisions.sum(1, True) + 1e-6, (precisions * off).sum(1, True)
            second = (precisions * off.square()).sum(1, True) + 1 / _BACKGROUND_VARIANCE
            return first, second, cross, first * second - cross.square()

        with torch.no_grad():  # at their best values, they add nothing to the gradient
            staining = (seen * (counts.log1p() - logs)).sum(1, True) / seen.sum(1, True).clamp_min(1)
            background = torch.zeros_like(staining)
            for _ in range(_STEPS):
                log_means = logs + staining + background * off
                slopes = seen * (counts - log_means.exp()) / (1 + dispersions * log_means.exp())
                by_staining = slopes.sum(1, True)
                by_background = (slopes * off).sum(1, True) - background / _BACKGROUND_VARIANCE
                first, second, cross, determinant = information(log_means)
                steps = torch.stack(
                    [
                        second * by_staining - cross * by_background,
                        first * by_background - cross * by_staining,
                    ]
                )
                steps = steps / torch.maximum(determinant, steps.abs().amax(0) / _LARGEST_STEP)
                staining, background = staining + steps[0], background + steps[1]
        log_means = logs + staining + background * off
        volume = (information(log_means.detach())[3] * _BACKGROUND_VARIANCE).log()
        cost = 0.5 * (background.square() / _BACKGROUND_VARIANCE + volume)[:, 0] * seen.amax(1)
        return counts, seen, log_means, cost

    def log_likelihood(
        self, layer: str, cells: Minibatch, theta: torch.Tensor, weights: Weights
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The Gamma-Poisson of the layer's counts."""
        counts, seen, log_means, cost = self._fit_cells(layer, cells, theta, weights)
        # Differences of large log-gammas need more digits than float32 has.
        precise = torch.float32 if counts.device.type == "mps" else torch.float64
        dispersions = self._dispersions().to(precise)
        terms = torch.distributions.NegativeBinomial(
            1 / dispersions, logits=log_means.to(precise) + dispersions.log(), validate_args=False
        ).log_prob(counts.to(precise))
        per_cell = (seen * terms).sum(1).to(cost) - cost
        return per_cell.sum(), per_cell.detach()

    def compare(self, layer: str, cells: Minibatch, thetas: torch.Tensor, weights: Weights) -> torch.Tensor:
        """As if the log counts were normal, at the best staining and the average background."""
        counts, effects = cells.counts[layer].to_dense() + 0.5, weights[layer] @ thetas.T
        precisions = self._seen(layer, cells) / (1 / counts + self._dispersions())
        total = precisions.sum(1, True) + 1e-12
        logs = counts.log() - self.baselines(layer, cells.batch, cells.covariates.to(counts))
        logs = logs - (precisions * logs).sum(1, True) / total
        spread = precisions @ effects.square() - (precisions @ effects).square() / total
        return (precisions * logs) @ effects - spread / 2

    def count_parameters(
        self, layer: str, cells: Minibatch, theta: torch.Tensor, weights: Weights
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The means, at each cell's own staining and background, and the dispersions."""
        _, seen, log_means, _ = self._fit_cells(layer, cells, theta, weights)
        return seen * log_means.exp(), self._dispersions()

    def count_distribution(self, rates: torch.Tensor, spread: torch.Tensor) -> Distribution:
        """A Gamma-Poisson."""
        return GammaPoisson(1 / spread, 1 / (spread * rates)).to_event(1)

    def sample(
        self, layer: str, cells: Minibatch, theta: torch.Tensor, weights: Weights, rng: np.random.Generator
    ) -> np.ndarray:
        """A Gamma-Poisson draw, whose totals scatter around the cells' own."""
        means, dispersions = (
            x.detach().cpu().numpy() for x in self.count_parameters(layer, cells, theta, weights)
        )
        return rng.poisson(means * rng.gamma(1 / dispersions, dispersions, means.shape))

    def _start_noise(self, estimates: dict[str, Estimates], cells: Minibatch, theta: torch.Tensor) -> None:
        (layer,), weights = self.layers, self.weights()[0]
        self.floors.copy_((theta @ weights[layer].T).quantile(0.1, 0) + _ABOVE_LOWEST)
        counts, seen, log_means, _ = self._fit_cells(layer, cells, theta, weights)
        squares = seen * (counts.log1p() - log_means.exp().log1p()).square()
        self.log_dispersions.copy_(((squares.sum(0) + 0.1) / (seen.sum(0) + 1)).log())
