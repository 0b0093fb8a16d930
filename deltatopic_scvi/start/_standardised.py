"""All layers' counts as one matrix whose noise is even, without ever making it dense."""

from dataclasses import dataclass
from itertools import combinations

import torch

from ..data import Minibatch
from ..kernels import SparseCounts, log_normalise, project, sum_by_gene, values_at
from ._algebra import orthonormal

_ABUNDANT_COUNT, _ABUNDANT_RATIO = 20.0, 4.0
"""Beyond this count, and this multiple of the typical gene's, more molecules say no more about a cell's size."""
_FLOOR_CELLS = 10.0
"""A gene seen in fewer cells than this is not scaled up to a full voice."""
_FLOOR_SHARE = 0.15
"""Nor is one with less than this share of the variance of a well-expressed gene: most of it is counting noise."""
_BALANCING_ROUNDS = 3
_WEIGHT_RANGE = 100.0
"""How far a cell's weight may lie from the mean, so that a nearly empty one can't take over."""


@dataclass
class _Block:
    """One layer, with `values` in place of its counts."""

    counts: SparseCounts
    values: torch.Tensor
    seen: torch.Tensor
    """1 for the cells that have the layer."""
    centre: torch.Tensor
    scales: torch.Tensor

    def by_gene(self, values: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        return sum_by_gene(self.counts, values, (weights * self.seen)[:, None])[:, 0]

    def by_cell(self, values: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        return project(self.counts, values, torch.zeros_like(weights), weights[:, None])[:, 0]


class Noise:
    """Independent between genes, given their genes x layers x layers covariances."""

    def __init__(self, covariances: torch.Tensor) -> None:
        if covariances.shape[1] == 1:
            variances, turns = covariances[:, 0], torch.ones_like(covariances)
        else:
            variances, turns = (part.to(covariances) for part in torch.linalg.eigh(covariances.cpu()))
        self._covariances = (turns * variances.relu()[:, None]) @ turns.mT
        self.variances = variances.relu().flatten()
        """Of its independent parts."""

    def along(self, directions: torch.Tensor) -> torch.Tensor:
        """The variance of the cells' scores on each of features x directions."""
        by_layer = list(enumerate(directions.unflatten(0, (-1, len(self._covariances)))))
        terms = [
            self._covariances[:, i, j] @ (first * second) for i, first in by_layer for j, second in by_layer
        ]
        return torch.stack(terms).sum(0)


class Standardised:
    """Cells x features of all layers: centred, with genes and cells scaled so that each has about unit noise.

    Parameters
    ----------
    nuisance
        Cells x columns, such as batches, that `residual` regresses out.
    like
        For the counts over their cell's size, without a logarithm, with each gene weighted as in that matrix.
    damping
        How much of the usual damping the sparsest genes get, from 0 to 1.
    """

    variances: torch.Tensor
    """Of each feature, at most 1."""
    weights: torch.Tensor
    """Cells x 1: what each cell's row is multiplied by."""

    def __init__(
        self,
        cells: Minibatch,
        nuisance: torch.Tensor,
        like: "Standardised | None" = None,
        damping: float = 1.0,
    ) -> None:
        self._floor_share = damping * _FLOOR_SHARE
        self.blocks = {name: _block(counts, logarithm=like is None) for name, counts in cells.counts.items()}
        self.widths = [counts.n_genes for counts in cells.counts.values()]
        self._balance([None] * len(self.widths) if like is None else list(like.variances.split(self.widths)))
        self._nuisance = orthonormal(nuisance * self.weights)
        self._covariances = self._between_layers()

    def _between_layers(self) -> torch.Tensor:
        """Genes x layers x layers. A burst of transcription shows in all layers, so their noise isn't independent."""
        blocks, precisions = list(self.blocks.values()), self.weights[:, 0].square()
        covariances = self.variances.view(len(blocks), -1).T.diag_embed()
        for (i, first), (j, second) in combinations(enumerate(blocks), 2):
            products = values_at(first.counts, first.values, second.counts).mul_(second.values)
            centres = first.centre * second.centre * (precisions @ (first.seen * second.seen))
            sums = (second.by_gene(products, precisions) - centres) * first.scales * second.scales
            covariances[:, i, j] = covariances[:, j, i] = sums / len(precisions)
        return covariances

    def noise(self, axes: torch.Tensor) -> Noise:
        """What is left once features x axes, each as long as its singular value, are taken for signal."""
        by_layer = axes.unflatten(0, (len(self.blocks), -1))
        explained = torch.stack([(by_layer * part).sum(2).T for part in by_layer], 2)
        return Noise(self._covariances - explained / len(self.weights))

    def _balance(self, targets: list[torch.Tensor | None]) -> None:
        """Scale genes and cells in turn, as in Sinkhorn's algorithm."""
        blocks = list(self.blocks.values())
        precisions, squares = torch.ones_like(blocks[0].seen), [block.values.square() for block in blocks]
        for turn in range(_BALANCING_ROUNDS + 1):
            observed, expected, variances = torch.zeros_like(precisions), torch.zeros_like(precisions), []
            for block, square, target in zip(blocks, squares, targets, strict=True):
                total, n_seen = (precisions @ block.seen).clamp_min(1e-12), block.seen.sum().clamp_min(1)
                block.centre = block.by_gene(block.values, precisions) / total
                spread = (block.by_gene(square, precisions) - total * block.centre.square()).relu() / n_seen
                floor = _FLOOR_CELLS / n_seen + self._floor_share * spread.square().sum() / (
                    spread.sum() + 1e-12
                )
                factors = 1 / (spread + floor) if target is None else target / (spread + 1e-9)
                block.scales = factors.sqrt()
                variances.append(spread * factors * (block.seen.mean() if target is None else 1))
                if turn < _BALANCING_ROUNDS:
                    crossed = block.by_cell(square, factors) - 2 * block.by_cell(
                        block.values, factors * block.centre
                    )
                    observed += block.seen * (crossed + factors @ block.centre.square())
                    expected += block.seen * (spread @ factors)
            if turn < _BALANCING_ROUNDS:
                precisions = ((expected + 1e-6) / (observed.relu() + 1e-6)).clamp(
                    1 / _WEIGHT_RANGE, _WEIGHT_RANGE
                )
        self.weights, self.variances = precisions.sqrt()[:, None], torch.cat(variances)

    def times(self, axes: torch.Tensor) -> torch.Tensor:
        """The matrix times features x columns."""
        products = (
            project(block.counts, block.values, block.centre, part * block.scales[:, None])
            * block.seen[:, None]
            for block, part in zip(self.blocks.values(), axes.split(self.widths), strict=True)
        )
        return self.weights * sum(products)

    def transposed_times(self, by_cell: torch.Tensor) -> torch.Tensor:
        """Its transpose times cells x columns."""
        return torch.cat(
            [
                sum_by_gene(
                    block.counts, block.values, by_cell * self.weights * block.seen[:, None], block.centre
                )
                * block.scales[:, None]
                for block in self.blocks.values()
            ]
        )

    def residual(self, by_cell: torch.Tensor) -> torch.Tensor:
        """Cells x columns, less what the nuisance explains."""
        return by_cell - self._nuisance @ (self._nuisance.T @ by_cell)


def _block(counts: SparseCounts, *, logarithm: bool) -> _Block:
    seen, blank = (counts.totals > 0).to(counts.values), counts.values.new_zeros(counts.n_genes)
    block = _Block(counts, counts.values, seen, blank, blank)
    # In the plain total, the noise of one abundant gene would move all others together, like a program.
    typical = block.by_gene(counts.values.square(), seen) / (block.by_gene(counts.values, seen) + 1e-9)
    abundant = (_ABUNDANT_RATIO * typical.quantile(0.5)).clamp_min(_ABUNDANT_COUNT)
    sizes = block.by_cell(counts.values, 1 / (1 + typical / abundant))
    depth = torch.where(seen > 0, sizes, torch.nan).nanquantile(0.5).nan_to_num(1.0)
    block.values = log_normalise(counts, depth, sizes)
    if not logarithm:
        block.values.expm1_()
    return block
