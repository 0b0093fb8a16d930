"""A second look, at what the topics leave. A few genes can move together, yet drown in the noise of all the others."""

import torch

from ._algebra import orthonormal, with_constant
from ._interactions import Interactions
from ._spectrum import Spectrum
from ._standardised import Standardised
from ._topics import Topics, as_activity

_LEAST_COHERENCE, _COHERENCE_DEVIATIONS = 0.5, 6.0
"""What a program's genes must share: over their own variance, and in standard deviations of chance."""
_GENES, _LEADING_GENES, _LEADING_WHILE_SEARCHING = 100, 10, 3
"""A search keeps so many genes, and the leading ones count alike, so that no single gene makes a program."""
_STARTS, _STARTS_FOR_FEW_CELLS, _ROUNDS = 24, 8, 10
_LARGEST_SAY = 4.0
"""Of one cell. Without a limit, searches drift to the oddest cells; with one, they miss what a handful have."""
_HELD_OUT = 4
"""Every so many-th cell stays out of the search, and judges what it found."""
_MOST_PROGRAMS, _SAME_PROGRAM = 8, 0.3


class Residuals:
    """The standardised counts, less every axis above the noise, the topics, and what depth does."""

    def __init__(self, spectrum: Spectrum, topics: Topics, interactions: Interactions) -> None:
        self._spectrum, self._interactions, matrix = spectrum, interactions, spectrum.matrix
        known = torch.cat([spectrum.above_noise / matrix.weights, topics.mixtures()], 1)
        self._known = {
            part: orthonormal(part.residual(with_constant(known) * part.weights))
            for part in (matrix, spectrum.linear)
        }
        self._noise = {part: part.noise(part.transposed_times(basis)) for part, basis in self._known.items()}

    def _left(self, matrix: Standardised, by_cell: torch.Tensor) -> torch.Tensor:
        by_cell, known = matrix.residual(by_cell), self._known[matrix]
        return by_cell - known @ (known.T @ by_cell)

    def _scores(self, matrix: Standardised, directions: torch.Tensor) -> torch.Tensor:
        """In units of the noise that independent genes would give."""
        noise = (self._noise[matrix].along(directions).relu() + 1e-12).sqrt()
        return self._left(matrix, matrix.times(directions)) / noise

    def _within_batches(self, matrix: Standardised, scores: torch.Tensor) -> torch.Tensor:
        """Less what a batch does to each type, and in the same units."""
        weights, interactions = matrix.weights, self._interactions
        effects = interactions.effects(scores / weights, weights[:, 0].square())
        return (scores - weights * effects) / (1 - interactions.chance).sqrt()

    def _coherence(self, directions: torch.Tensor, rows: slice) -> torch.Tensor:
        """What each direction's genes share, or 0 if it is too little. It must show with and without a logarithm."""
        variances, freedom = zip(
            *(self._variance(matrix, directions, rows) for matrix in self._known), strict=True
        )
        shared = torch.stack(variances).amin(0) - 1
        return shared * (
            shared > (_COHERENCE_DEVIATIONS * (2 / freedom[0]).sqrt()).clamp_min(_LEAST_COHERENCE)
        )

    def _variance(
        self, matrix: Standardised, directions: torch.Tensor, rows: slice
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Of the scores in some cells, which is 1 for noise, and its degrees of freedom."""
        scores, known = (
            self._within_batches(matrix, self._scores(matrix, directions))[rows],
            self._known[matrix],
        )
        # Residuals sum to zero in each type, so other cells' noise is in them until the fit is taken out again.
        own = orthonormal(known[rows])
        freedom, left = (len(own) - own.square().sum()).clamp_min(1), 1 - known.square().sum() / len(known)
        return (scores - own @ (own.T @ scores)).square().sum(0) * left / freedom, freedom

    def supports(self, direction: torch.Tensor) -> bool:
        """Whether the genes of a features x 1 direction, chosen beforehand, move together."""
        return bool(self._coherence(direction, slice(None)))

    def search(self, limit: int) -> torch.Tensor:
        """Features x at most `limit` programs, by sparse power iteration from the first axes below the noise edge."""
        matrix, first = self._spectrum.matrix, self._spectrum.above_noise.shape[1]
        axes, held_out = self._spectrum.loadings[:, first : first + _STARTS], slice(None, None, _HELD_OUT)
        if min(limit, axes.shape[1]) < 1 or len(axes) < 2 * _GENES:
            return axes[:, :0]
        few = axes[:, :_STARTS_FOR_FEW_CELLS]
        directions, n_limited = torch.cat([axes, -axes, few, -few], 1), 2 * axes.shape[1]
        for _ in range(_ROUNDS):
            scores = self._scores(matrix, _few_genes(directions, _LEADING_WHILE_SEARCHING))
            # A program is on in few cells, so only those at the top count.
            says = (scores / (scores.std(0) + 1e-12) - 1).relu()
            says[:, :n_limited].clamp_max_(_LARGEST_SAY)
            says = self._left(matrix, says)
            says[held_out] = 0
            directions = matrix.transposed_times(says)
        directions = _few_genes(directions, _LEADING_GENES)
        coherence = self._coherence(directions, held_out)
        kept: list[int] = []
        similar = (torch.corrcoef(self._scores(matrix, directions).T).abs() > _SAME_PROGRAM).cpu()
        for candidate in coherence.argsort(descending=True)[: int(coherence.count_nonzero())].tolist():
            if not similar[candidate, kept].any():
                kept.append(candidate)
        return directions[:, kept[: min(limit, _MOST_PROGRAMS)]]

    def add(self, topics: Topics, directions: torch.Tensor) -> Topics:
        """The topics with a program for each direction, which the encoder then gets as an axis."""
        matrix = self._spectrum.matrix
        self._spectrum.add_axes(directions)
        scores, noise = (
            self._scores(matrix, directions) / matrix.weights,
            matrix.weights.square().mean().rsqrt(),
        )
        return topics.with_shared(as_activity(scores, noise, scores.new_zeros(len(scores))))


def _few_genes(directions: torch.Tensor, n_leading: int) -> torch.Tensor:
    top = directions.T.contiguous().topk(_GENES + 1).values.T
    return (directions.minimum(top[n_leading - 1]) - top[-1] / 2) * (directions > top[-1].relu())
