"""What a batch does to one cell type alone. Left among the axes, it would give that type a topic for each batch."""

import torch

from ._clusters import cluster, members
from ._spectrum import Axes
from ._standardised import Standardised

_RELATED = 0.75
"""Two clusters may be one type in different batches if they lie within this share of the typical distance between
clusters. Unrelated types lie at about 1."""
_TOLD_BY_BATCH = 0.25
"""And if a cell's batch explains this share of which of the two it is in. The axis between them is judged later."""
_LIKE_OTHER_TYPES = 4.0
"""A type's squared difference between batches is the batches' doing up to this multiple of what other types show."""
_BATCH_FOLDS, _LEAST_CELLS = 4, 10
"""To compare types in that, batches are pooled into so many folds, and a type needs so many cells in one."""


class Interactions:
    """How each type's cells differ between batches, but not between conditions that whole batches have."""

    def __init__(self, types: torch.Tensor, batch: torch.Tensor, batch_conditions: tuple[int, ...]) -> None:
        condition = torch.tensor(batch_conditions, device=batch.device)[batch] + 1
        self._in_batch, self._in_condition = (
            _renumbered(types * (codes.max() + 1) + codes) for codes in (batch, condition)
        )

    def effects(self, values: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """Cells x columns: the weighted mean of a cell's type in its batch, less that in its condition."""
        return _own_means(values, self._in_batch, weights) - _own_means(values, self._in_condition, weights)

    @property
    def chance(self) -> torch.Tensor:
        """The share of the variance that `effects` takes from values that have nothing to do with batches."""
        return (self._in_batch.max() - self._in_condition.max()) / len(self._in_batch)


def _renumbered(codes: torch.Tensor) -> torch.Tensor:
    return codes.unique(return_inverse=True)[1]


def _own_means(values: torch.Tensor, groups: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    terms = torch.cat([values, torch.ones_like(values[:, :1])], 1) * weights[:, None]
    sums = torch.zeros_like(terms).index_put_((groups,), terms, accumulate=True)[groups]
    return sums[:, :-1] / sums[:, -1:].clamp_min(1e-12)


def free_of_batches(
    axes: Axes,
    centred: torch.Tensor,
    batch: torch.Tensor,
    batch_conditions: tuple[int, ...],
    matrix: Standardised,
) -> torch.Tensor:
    """Axes x directions: all but those in which the batches within types explain most of the true variance.

    `axes` are without the batches' shifts, and `centred` are their scores without the batches' whole means.
    """
    labels, batch_codes = _renumbered(cluster(axes.scores, axes.weights)[1]), _renumbered(batch)
    types = _joined_across_batches(torch.stack([axes.scores, centred]), labels, batch_codes)[labels]
    interactions = Interactions(types, batch, batch_conditions)
    halves = axes.halves - (axes.weights @ axes.halves / axes.weights.sum())[:, None]
    effects = torch.stack([interactions.effects(half, axes.weights) for half in halves])

    def free_of(effects: torch.Tensor) -> torch.Tensor:
        # Counting noise is independent between the halves, so their products hold none.
        explained, left = ((first.T * axes.weights) @ second for first, second in (effects, halves - effects))
        excess = (explained * (1 - interactions.chance) - left * (1 + interactions.chance)).cpu().double()
        values, vectors = torch.linalg.eigh(excess + excess.T)
        return vectors[:, values <= 0].to(effects)

    free = free_of(effects)
    if free.shape[1] == len(free):
        return free
    return free_of(effects * _like_other_types(matrix, types, batch_codes)[types, None])


def _joined_across_batches(views: torch.Tensor, labels: torch.Tensor, batch: torch.Tensor) -> torch.Tensor:
    """Each cluster's type, after joining related clusters that different batches hold, the closest pair first.

    They are related if they are close in any of the views x cells x axes scores. Few clusters may link the batches,
    which leaves their shifts unsure.
    """
    shares = members(labels, int(labels.max()) + 1, views)
    sums, counts = (shares.T @ views).cpu(), (shares.T @ members(batch, int(batch.max()) + 1, views)).cpu()
    types, typical = torch.arange(len(counts)), None
    while len(counts) > 1:
        sizes = counts.sum(1)
        centres, pairs = sums / sizes[:, None], sizes.outer(sizes)
        distances = torch.cdist(centres, centres)
        if typical is None:
            typical = ((pairs * distances.square()).sum((1, 2), True) / (pairs.sum() - pairs.trace())).sqrt()
        nearness = (distances / typical).amin(0)
        # Of the variance of which cluster a cell is in, the share that lies between batches.
        within = (counts[:, None] * counts / (counts[:, None] + counts).clamp_min(1)).sum(2)
        alike = (nearness < _RELATED) & (1 - within * (sizes[:, None] + sizes) / pairs > _TOLD_BY_BATCH)
        if not alike.any():
            break
        kept, gone = divmod(int(nearness.where(alike, torch.inf).argmin()), len(counts))
        places = torch.arange(len(counts))
        places = _renumbered(places.where(places != gone, kept))
        joining = members(places, len(counts) - 1, sums).T
        types, sums, counts = places[types], joining @ sums, joining @ counts
    return types.to(labels)


def _like_other_types(matrix: Standardised, types: torch.Tensor, batch: torch.Tensor) -> torch.Tensor:
    """For each type, whether over all genes it differs between batches about as much as the others do.

    One that stands out is more likely two related types, which the batches happen not to share.
    """
    n_types, weights = int(types.max()) + 1, matrix.weights
    groups = members(types * _BATCH_FOLDS + batch % _BATCH_FOLDS, n_types * _BATCH_FOLDS, weights)
    # Every other cell of a group, so that products of the two halves' means hold no noise.
    odd = groups.long().cumsum(0) % 2
    first, second = (
        matrix.transposed_times(half * weights / (weights.square().T @ half).clamp_min(1e-12))
        for half in (groups * odd, groups * (1 - odd))
    )
    products = (first.T @ second).cpu().view(n_types, _BATCH_FOLDS, n_types, _BATCH_FOLDS)
    present = (groups.sum(0) >= _LEAST_CELLS).cpu().view(n_types, _BATCH_FOLDS)
    one, other = torch.triu_indices(_BATCH_FOLDS, _BATCH_FOLDS, 1)
    steps, known = (
        torch.eye(_BATCH_FOLDS)[one] - torch.eye(_BATCH_FOLDS)[other],
        present[:, one] & present[:, other],
    )
    products = torch.einsum("sb,gbhc,sc->ghs", steps, products, steps)
    # Types x types: the squared difference between their steps from one fold to another, in which shifts cancel.
    squares = products.diagonal().T
    differences = squares[:, None] + squares - products - products.transpose(0, 1)
    differences = differences.where(known[:, None] & known, torch.nan).nanmean(2).fill_diagonal_(torch.nan)
    others = ~torch.eye(n_types, dtype=torch.bool)
    usual = differences.where(others[:, :, None] & others[:, None], torch.nan).flatten(1).nanmedian(1).values
    return (differences.nanmedian(1).values <= _LIKE_OTHER_TYPES * usual).to(types.device)
