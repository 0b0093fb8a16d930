"""The directions in which cells differ by more than noise. Their number sets the number of topics."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from ..data import Minibatch
from ._algebra import inverse_lengths, least_squares, orthonormal, principal
from ._standardised import Standardised

WIDTH_STEP = 64
"""Axes are sought this many at a time, which is what the sparse products take in one pass."""
_SPARE_AXES = 8
"""The last axes of a randomised SVD converge slowly."""
_CLEAR_DROP = 0.65
_POWER_ITERATIONS = 5
_EDGE_MARGIN, _EDGE_SCATTERS = 1.005, 3.0
"""An axis is real beyond this multiple of the noise edge, plus so many times the edge's own scatter."""
_LINEAR_MARGINS = (0.95, 1.1)
"""Without a logarithm, an axis must pass this multiple of the edge, or that one of the edge of what the axes leave."""


@dataclass
class Axes:
    """Cells' scores on some directions among the genes, in units of the noise."""

    loadings: torch.Tensor
    """Features x axes, orthonormal."""
    scores: torch.Tensor
    halves: torch.Tensor
    """2 x cells x axes: the scores from two halves of the genes, whose noise is independent."""
    weights: torch.Tensor
    """Each cell's precision."""

    def rotated(self, rotation: torch.Tensor) -> "Axes":
        """The same cells on other axes, which may be fewer."""
        return replace(
            self,
            loadings=self.loadings @ rotation,
            scores=self.scores @ rotation,
            halves=self.halves @ rotation,
        )


class Basis(NamedTuple):
    """What a branch of the encoder reads a layer by."""

    table: torch.Tensor
    """Features x axes, for the log-normalised counts."""
    spread: torch.Tensor
    """Each axis's standard deviation."""


class Spectrum:
    """A randomised SVD of the standardised counts, wide enough for `limit` axes or all that the data holds.

    `nuisance` is cells x columns, with a constant among them, and no axis follows it.
    """

    _strengths: Sequence[float] = ()

    def __init__(
        self,
        cells: Minibatch,
        nuisance: torch.Tensor,
        limit: int,
        generator: torch.Generator,
        damping: float = 1.0,
    ) -> None:
        self.matrix, self._nuisance, width = (
            Standardised(cells, nuisance, damping=damping),
            nuisance,
            WIDTH_STEP,
        )
        while True:
            self._decompose(width, generator)
            n_above = self._count_above_noise()
            if min(n_above, limit) <= width - _SPARE_AXES:
                break
            width *= 2
        self.linear = Standardised(cells, nuisance, like=self.matrix)
        self.above_noise, self._n_added = self._by_cell[:, :n_above], 0
        self._real = self._without_depth() if n_above else self.above_noise

    @property
    def n_real(self) -> int:
        """How many axes the data holds."""
        return self._real.shape[1]

    def _decompose(self, width: int, generator: torch.Generator) -> None:
        matrix = self.matrix
        by_cell = torch.randn(len(matrix.weights), width, generator=generator).to(matrix.weights)
        for _ in range(_POWER_ITERATIONS):
            # Each product squares the range of lengths, so float32 needs both sides made orthonormal.
            by_cell = orthonormal(
                matrix.residual(matrix.times(orthonormal(matrix.transposed_times(by_cell))))
            )
        self.lengths, self.loadings, self._by_cell = _turn_to_principal(matrix, by_cell)

    def _count_above_noise(self) -> int:
        """What the axes found so far explain is no noise, so the edge is worked out again without it."""
        variances, n_cells, count = self.matrix.variances, len(self._by_cell), 0
        n_genes = _effective_number(variances)
        if n_genes < 2 or n_cells < 3:
            return 0
        scatter = (n_cells**-0.5 + n_genes**-0.5) ** (1 / 3) / (2 * (n_cells**0.5 + n_genes**0.5))
        while True:
            edge = _edge_without(self.loadings[:, :count] * self.lengths[:count], self.matrix)
            above = int((self.lengths > edge * (_EDGE_MARGIN + _EDGE_SCATTERS * scatter)).sum())
            if (above := min(above, int(min(n_cells - 1, n_genes) / 2))) <= count:
                return count
            count = above

    def _without_depth(self) -> torch.Tensor:
        """The axes that the counts show without a logarithm too, which bends with depth and so makes false ones."""
        linear = self.linear
        reweighted = linear.residual(self.above_noise / self.matrix.weights * linear.weights)
        lengths, loadings, by_cell = _turn_to_principal(linear, orthonormal(reweighted))
        edges = (
            noise_edge(linear.variances, len(by_cell)),
            _edge_without(loadings * lengths, linear),
        )
        n_real = int((lengths > min(_LINEAR_MARGINS[0] * edges[0], _LINEAR_MARGINS[1] * edges[1])).sum())
        self._strengths = lengths[:n_real].tolist()
        return self.above_noise @ least_squares(reweighted, by_cell[:, :n_real])

    def goes_on_after(self, limit: int) -> bool:
        """Whether most real axes come after so many, and without a clear drop in strength."""
        strengths = self._strengths
        return 0 < 2 * limit < len(strengths) and strengths[limit] > _CLEAR_DROP * strengths[limit - 1]

    def add_axes(self, directions: torch.Tensor) -> None:
        """Put features x axes directions in the place of the weakest `loadings`, which are noise."""
        for direction in directions.T[: len(self.lengths) // 2 - self._n_added]:
            self._n_added += 1
            self.loadings[:, -self._n_added] = direction / direction.norm()
            self.lengths[-self._n_added] = self.lengths[self.above_noise.shape[1]]

    def strongest(self, limit: int) -> Axes:
        """At most so many of the real axes."""
        matrix, weights = self.matrix, self.matrix.weights
        lengths, loadings, by_cell = _turn_to_principal(matrix, orthonormal(self._real[:, :limit]))
        scores = by_cell * lengths / weights
        # Every other gene, in order of importance, so that each axis is split about evenly.
        first = loadings.square().sum(1, keepdim=True).argsort(0).argsort(0) % 2
        halves = torch.stack([matrix.residual(matrix.times(loadings * mask)) for mask in (first, 1 - first)])
        # A cell's noise helped to shape the axes, and that part would show in both halves.
        own_noise = scores * matrix.variances.sum() / (2 * lengths.square())
        return Axes(loadings, scores, halves / weights - own_noise, weights[:, 0].square())

    def nuisance_effects(self, axes: Axes) -> torch.Tensor:
        """Nuisance columns x axes: what was regressed out of the scores."""
        return least_squares(self._nuisance * self.matrix.weights, self.matrix.times(axes.loadings))

    def bases(self) -> dict[str, Basis]:
        """For each layer, all the axes that were sought, real or not."""
        blocks, spread = self.matrix.blocks, self.lengths / len(self._by_cell) ** 0.5
        parts = zip(blocks.items(), self.loadings.split(self.matrix.widths), strict=True)
        return {layer: Basis(axes * block.scales[:, None], spread) for (layer, block), axes in parts}


def _turn_to_principal(matrix: Standardised, by_cell: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """The singular values, loadings and cells' vectors within the span of orthonormal `by_cell`."""
    by_gene = matrix.transposed_times(by_cell)
    lengths, turn = principal(by_gene)
    return lengths, by_gene @ (turn * inverse_lengths(lengths)), by_cell @ turn


def _effective_number(variances: torch.Tensor) -> float:
    return float(variances.sum().square() / (variances.square().sum() + 1e-12))


def _edge_without(axes: torch.Tensor, matrix: Standardised) -> float:
    """The noise edge, once features x axes, each as long as its singular value, are taken for signal."""
    count, n_cells, n_genes = axes.shape[1], len(matrix.weights), _effective_number(matrix.variances)
    left = matrix.noise(axes).variances
    # The axes took their share of the noise too.
    return noise_edge(
        left * n_cells / (n_cells - count - 1) * n_genes / max(n_genes - count, 1), n_cells - count
    )


def noise_edge(variances: torch.Tensor, n_cells: int) -> float:
    """The largest singular value of independent noise with these variances by gene (Silverstein and Choi, 1995)."""
    trials = torch.linspace(0.02, 0.995, 64).to(variances) / variances.max().clamp_min(1e-12)
    return float((n_cells / trials + (variances / (1 - trials[:, None] * variances)).sum(1)).min().sqrt())
