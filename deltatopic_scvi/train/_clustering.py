"""The hard clustering from which topics start."""

import torch

_SPARE_CLUSTERS = 3
_CELLS_FOR_GAP = 3000
_NOISE_MARGIN = 1.5
_CLEARLY_CLOSER = 0.95


def cluster_across_batches(
    points: torch.Tensor,
    batch: torch.Tensor,
    n_clusters: int,
    n_batches: int,
    generator: torch.Generator | None = None,
) -> torch.Tensor:
    """Cluster labels, after removing what each batch adds to its cells.

    A batch's mean also reflects which cells it holds, so the shifts are estimated again within clusters.
    """
    if n_batches == 1:
        return cluster(points - points.mean(0), n_clusters, generator)

    def refined(moved: torch.Tensor) -> torch.Tensor:
        return (
            moved
            - batch_shifts(moved, cluster(moved, n_clusters, generator), batch, n_clusters, n_batches)[batch]
        )

    centred, cautious = map(refined, _rough_corrections(points, batch, n_batches))
    # A batch of one type overlaps the others as well on a wrong type as on its own, so a tie goes to caution.
    clearly_closer = _gap(centred, batch) < _CLEARLY_CLOSER * _gap(cautious, batch)
    return cluster(refined(centred if clearly_closer else cautious), n_clusters, generator)


def _rough_corrections(points: torch.Tensor, batch: torch.Tensor, n_batches: int) -> list[torch.Tensor]:
    """The points without their batch's mean, and without only the part of it that cell types can't explain.

    The first suits batches of like composition. The second keeps the mean along the directions in which cells
    differ within batches, so that a batch of one cell type stays with that type.
    """
    means = _means(points, batch, n_batches)[0][batch]
    centred = points - means
    variances, axes = (part.to(points) for part in torch.linalg.eigh((centred.T @ centred).cpu().double()))
    noise = variances[min(2, len(variances) - 1)].clamp_min(1e-6 * variances[-1] + 1e-12)
    kept = 1 - (_NOISE_MARGIN * noise / variances.clamp_min(_NOISE_MARGIN * noise)).square()
    return [centred, centred + means @ (axes * kept) @ axes.T]


def _gap(points: torch.Tensor, batch: torch.Tensor) -> float:
    """How far cells lie from those of other batches. The far half, which may have no peers, is left out."""
    rows = torch.linspace(0, len(points) - 1, min(len(points), _CELLS_FOR_GAP)).long()
    distances = torch.cdist(points[rows], points[rows]).masked_fill(
        batch[rows] == batch[rows, None], torch.inf
    )
    nearest_other, own = distances.amin(1), batch[rows]
    halves = (nearest_other[own == code].sort().values.tensor_split(2)[0] for code in own.unique())
    return float(sum(half.sum() for half in halves))


def batch_shifts(
    points: torch.Tensor, labels: torch.Tensor, batch: torch.Tensor, n_clusters: int, n_batches: int
) -> torch.Tensor:
    """What each batch adds to its cells: least squares for cluster plus batch, with one cell's worth of ridge."""
    centres, sizes = _means(points, labels, n_clusters)
    residuals, batch_sizes = _means(points - centres[labels], batch, n_batches)
    shared = torch.bincount(batch * n_clusters + labels, minlength=n_batches * n_clusters)
    shared = shared.view(n_batches, n_clusters).to(points.dtype)
    information = torch.diag(batch_sizes + 1) - (shared / sizes.clamp_min(1)) @ shared.T
    return torch.linalg.solve(information, residuals * batch_sizes[:, None])


def cluster(points: torch.Tensor, n_clusters: int, generator: torch.Generator | None) -> torch.Tensor:
    """K-means labels, largest cluster first.

    Plain k-means often splits one group and merges two others, so this finds too many and merges by Ward's rule.
    """
    centres = k_means(points, min(_SPARE_CLUSTERS * n_clusters, len(points)), generator)
    merged = _merge(*_means(points, nearest(points, centres), len(centres)), n_clusters)
    labels = nearest(points, _lloyd(points, merged, 8))
    return (
        torch.bincount(labels, minlength=n_clusters).argsort(descending=True, stable=True).argsort()[labels]
    )


def k_means(points: torch.Tensor, n_centres: int, generator: torch.Generator | None) -> torch.Tensor:
    """Rough k-means centres."""
    return _lloyd(points, _seed(points, n_centres, generator), 5)


def _means(points: torch.Tensor, labels: torch.Tensor, n_groups: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Each group's mean, zero if it is empty, and its size."""
    sizes = torch.bincount(labels, minlength=n_groups).to(points.dtype)
    sums = points.new_zeros(n_groups, len(points)).scatter_(0, labels[None], 1) @ points
    return sums / sizes.clamp_min(1)[:, None], sizes


def nearest(points: torch.Tensor, centres: torch.Tensor) -> torch.Tensor:
    """The index of each point's nearest centre."""
    return torch.addmm(-0.5 * centres.square().sum(1), points, centres.T).max(1).indices


def _seed(points: torch.Tensor, n_centres: int, generator: torch.Generator | None) -> torch.Tensor:
    """K-means++, a few centres at a time."""
    chosen = torch.randint(len(points), (1,), generator=generator)
    centres = points[chosen]
    while len(centres) < n_centres:
        distances = (points - centres[nearest(points, centres)]).square().sum(1) + 1e-12
        chosen = torch.multinomial(
            distances.cpu().square(),
            min(1 + len(centres) // 3, n_centres - len(centres)),
            generator=generator,
        )
        centres = torch.cat([centres, points[chosen]])
    return centres


def _lloyd(points: torch.Tensor, centres: torch.Tensor, n_steps: int) -> torch.Tensor:
    for _ in range(n_steps):
        moved, sizes = _means(points, nearest(points, centres), len(centres))
        centres = torch.where(sizes[:, None] > 0, moved, centres)
    return centres


def _merge(centres: torch.Tensor, sizes: torch.Tensor, n_clusters: int) -> torch.Tensor:
    """Join the pair that adds the least variance, until `n_clusters` are left."""
    device, centres, sizes = centres.device, centres[sizes > 0].cpu(), sizes[sizes > 0].cpu()
    while len(centres) > n_clusters:
        costs = torch.cdist(centres, centres).square() / (1 / sizes + 1 / sizes[:, None])
        kept, gone = divmod(int(costs.fill_diagonal_(torch.inf).argmin()), len(centres))
        joined = sizes[kept] + sizes[gone]
        centres[kept] = (centres[kept] * sizes[kept] + centres[gone] * sizes[gone]) / joined
        sizes[kept] = joined
        others = torch.arange(len(centres)) != gone
        centres, sizes = centres[others], sizes[others]
    return centres.to(device)
