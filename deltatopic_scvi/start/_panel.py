"""The directions in which cells differ on a panel of antibodies, beyond its background.

A protein's counting noise is slight beside its own scatter, and a few proteins are too few for a noise edge. So the
noise is measured: it is the scatter among the cells that have the protein, and among those that don't.
"""

import torch

from ..data import Minibatch
from ..nn import PanelDecoder
from ._algebra import least_squares, principal, spread_rows
from ._spectrum import WIDTH_STEP, Axes, Basis

_OFF_QUANTILE = 0.25
"""At least this share of a cell's antibodies, and of an antibody's cells, show only background."""
_GATE, _GATE_WIDTH = 1.2, 0.2
"""A protein is on beyond this log ratio to its background."""
_ROUNDS = 3
_LEAST_VARIANCE = 1.5
"""Of an axis that may add to another modality's, in units of the noise."""


class PanelSpectrum:
    """What `Spectrum` is to genes. Every cell has counts, in one layer."""

    def __init__(self, cells: Minibatch, nuisance: torch.Tensor, generator: torch.Generator) -> None:
        ((self._layer, counts),) = cells.counts.items()
        dense = counts.to_dense()
        everywhere = PanelDecoder.measured(dense, cells.batch).all(0)
        self._kept = everywhere | ~everywhere.any()
        dense = dense[:, self._kept]
        levels, is_on = _without_background(dense.log1p())
        states = torch.cat([is_on, nuisance], 1)
        scatter = levels - states @ least_squares(states, levels)
        scatter *= (len(states) / max(len(states) - states.shape[1], 1)) ** 0.5
        counting = (dense + 0.5) / (dense + 1).square()
        self._scales = scatter.square().mean(0).maximum(counting.mean(0)).rsqrt()
        self._effects = least_squares(nuisance, levels * self._scales)
        self._values = levels * self._scales - nuisance @ self._effects
        lengths, self._loadings = principal(self._values)
        self._spread, self._generator = lengths / len(cells) ** 0.5, generator
        edge = (1 + (counts.n_genes / len(cells)) ** 0.5) ** 2
        self.n_real = int((self._spread.square() > _LEAST_VARIANCE * edge).sum())

    def strongest(self, limit: int) -> Axes:
        """At most so many of the real axes."""
        loadings = self._loadings[:, : min(limit, self.n_real)]
        scores = self._values @ loadings
        # One protein can't be halved, so noise of its own size is added to one half and taken from the other.
        noise = torch.randn(scores.shape, generator=self._generator).to(scores)
        return Axes(
            spread_rows(loadings, self._kept),
            scores,
            torch.stack([scores + noise, scores - noise]) / 2,
            scores.new_ones(len(scores)),
        )

    def nuisance_effects(self, axes: Axes) -> torch.Tensor:
        """Nuisance columns x axes: what was regressed out of the scores."""
        return self._effects @ axes.loadings[self._kept]

    def bases(self) -> dict[str, Basis]:
        """Centred on each cell's mean logarithm, since its total is that of a few proteins."""
        table = self._loadings * self._scales[:, None]
        width = max(self.n_real, WIDTH_STEP)
        return {
            self._layer: Basis(
                spread_rows(table - table.mean(0), self._kept)[:, :width], self._spread[:width]
            )
        }


def _mean_where(values: torch.Tensor, weights: torch.Tensor, axis: int) -> torch.Tensor:
    """Shrunk towards zero by one observation's worth."""
    return (values * weights).sum(axis, True) / (weights.sum(axis, True) + 1)


def _without_background(logs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The log counts less each cell's background where a protein is off, and its staining where on; and which is on."""
    background = logs.quantile(_OFF_QUANTILE, 1, True)
    for _ in range(_ROUNDS):
        floor = (logs - background).quantile(_OFF_QUANTILE, 0, True)
        background = (logs - floor).quantile(_OFF_QUANTILE, 1, True)
    above = logs - floor - background
    is_on = ((above - _GATE) / _GATE_WIDTH).sigmoid()
    above = above - _mean_where(above - _mean_where(above, 1 - is_on, 0), 1 - is_on, 1)
    # A protein that is on doesn't follow the background, so that is put back before the staining is taken out.
    stained = logs - floor - background.mean()
    stained = stained - _mean_where(stained - _mean_where(stained, is_on, 0), is_on, 1)
    return torch.lerp(above, stained, is_on), is_on
