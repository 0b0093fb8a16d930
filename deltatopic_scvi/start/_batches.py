"""What each batch adds to its cells' scores, told apart from which cells it holds."""

from collections.abc import Callable

import torch

from ._clusters import cluster, means, members

_CLEARLY_TIGHTER = 0.9


def across_batches(
    centred: torch.Tensor,
    batch_means: torch.Tensor,
    batch: torch.Tensor,
    weights: torch.Tensor,
    allowed: Callable[[torch.Tensor], torch.Tensor],
) -> torch.Tensor:
    """Scores without the batches' shifts, from scores without the batches' whole means.

    Removing the whole mean suits batches of like composition. Keeping it leaves a batch of one cell type with that
    type. Both are refined within clusters, and the one whose clusters are tighter is taken. `allowed` gives the
    part of batches x axes shifts that may be removed.
    """

    def refined(points: torch.Tensor) -> torch.Tensor:
        centres, labels = cluster(points, weights)
        return points - allowed(batch_shifts(points, labels, batch, len(centres), len(batch_means)))[batch]

    bold, cautious = refined(centred), refined(centred + batch_means[batch])
    # A batch of one type fits as tightly on a wrong type as on its own, so a tie goes to caution.
    return refined(
        bold if _scatter(bold, weights) < _CLEARLY_TIGHTER * _scatter(cautious, weights) else cautious
    )


def _scatter(points: torch.Tensor, weights: torch.Tensor) -> float:
    centres, labels = cluster(points, weights)
    return float((points - centres[labels]).square().sum())


def batch_shifts(
    points: torch.Tensor, labels: torch.Tensor, batch: torch.Tensor, n_clusters: int, n_batches: int
) -> torch.Tensor:
    """What each batch adds to its cells: least squares for cluster plus batch, with one cell's worth of ridge."""
    in_cluster, in_batch = members(labels, n_clusters, points), members(batch, n_batches, points)
    shared = in_batch.T @ in_cluster
    information = torch.diag(shared.sum(1) + 1) - (shared / shared.sum(0).clamp_min(1)) @ shared.T
    return torch.linalg.solve(information, in_batch.T @ (points - means(points, in_cluster)[labels]))
