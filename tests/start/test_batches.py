import numpy as np
import pytest
import torch
from sklearn.metrics import normalized_mutual_info_score

from deltatopic_scvi.start._batches import across_batches, batch_shifts
from deltatopic_scvi.start._clusters import cluster


@pytest.mark.parametrize(
    ("holds", "along_types"),
    [([[0, 1, 2, 3], [0, 1, 2, 3], [0]], 0), ([[0, 1], [1, 2], [2, 3]], 0), ([[0, 1, 2, 3]] * 3, 1)],
)
@pytest.mark.parametrize("seed", range(5))
def test_clusters_follow_types_whatever_the_batches_hold(holds, along_types, seed):
    torch.manual_seed(seed)
    kind = torch.cat([torch.tensor(kinds).repeat(240 // len(kinds)) for kinds in holds])
    batch, axes = torch.arange(3).repeat_interleave(240), 12 * torch.eye(16)
    points = axes[kind] + axes[8 + batch] + along_types * axes[batch] + torch.randn(720, 16)
    # The axes of a start are those along which cells differ within batches.
    means = torch.stack([points[batch == code].mean(0) for code in range(3)])
    within = torch.linalg.svd(points - means[batch], full_matrices=False)[2][:3].T
    weights = torch.ones(720)
    moved = across_batches(
        (points - means[batch]) @ within, means @ within, batch, weights, lambda shifts: shifts
    )
    labels = cluster(moved, weights)[1]
    assert normalized_mutual_info_score(kind, labels) > 0.99


def test_shifts_solve_the_ridge_regression():
    rng = np.random.default_rng(0)
    points, labels, batch = rng.normal(size=(60, 2)), rng.integers(4, size=60), rng.integers(3, size=60)
    design = np.hstack([np.eye(3)[batch], np.eye(4)[labels]])
    expected = np.linalg.solve(design.T @ design + np.diag([1, 1, 1, 0, 0, 0, 0]), design.T @ points)[:3]
    assert np.allclose(batch_shifts(*map(torch.from_numpy, (points, labels, batch)), 5, 3), expected)
