"""Clusters that are only a stretch of the way between two others. As types, they would repeat those two's markers."""

import torch

from ._clusters import k_means, means, members
from ._spectrum import Axes

_NEIGHBOURS = 8
_DETOUR = 0.55
"""The line between two neighbours passes a waypoint within this share of its distance to the nearest. Types with
markers of their own lie at 0.87, and one that has none, among several that do, at 0.71. Effector
CD8 T cells, which are a type between memory T and NK cells, lie at about 0.6."""
_DETOUR_DEVIATIONS = 2.2
"""And within so many of its cells' true standard deviations along the line, as when they fill it evenly. A type that
merely lies between two others is more compact."""


def without_waypoints(axes: Axes, centres: torch.Tensor) -> torch.Tensor:
    """The other centres, dropping the most direct waypoint first. What little is its own can become a state."""
    labels = k_means(axes.scores, centres, 0)[1]
    while len(centres) > 2:
        off_line, nearest, lines = _nearest_lines(centres)
        shares, along = members(labels, len(centres), centres), (axes.halves * lines[labels]).sum(2).T
        along = along - means(along, shares)[labels]
        true_variances = 4 * means(along.prod(1, True), shares)[:, 0]
        detours = (off_line / nearest).where(off_line < _DETOUR_DEVIATIONS**2 * true_variances, torch.inf)
        least, gone = detours.cpu().min(0)
        if not least < _DETOUR**2:
            break
        centres, labels = k_means(axes.scores, torch.cat([centres[: int(gone)], centres[int(gone) + 1 :]]), 1)
    return centres


def _nearest_lines(centres: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Squared distances to the nearest line between two others and to the nearest centre; the line's direction."""
    squares = torch.cdist(centres, centres).square()
    near, others = (part[:, 1:] for part in squares.topk(min(_NEIGHBOURS + 1, len(centres)), 1, False))
    # Centres x neighbours x neighbours, from the three sides of each triangle.
    length, first = squares[others[:, :, None], others[:, None]], near[:, :, None]
    along = first + length - near[:, None]
    share = (along / (2 * length + 1e-12)).clamp(0, 1)
    off_line, pair = (first - share * along + share.square() * length).flatten(1).min(1)
    ends = others.gather(1, torch.stack([pair // near.shape[1], pair % near.shape[1]], 1))
    return off_line, near[:, 0], torch.nn.functional.normalize(centres[ends[:, 0]] - centres[ends[:, 1]])
