"""Clusters of cells' scores. They take a few steps from good centres, and stay on the cells' device."""

import torch
from torch.nn.functional import one_hot

from ._algebra import orthonormal, sparse_rotation, with_constant

_STEPS = 8


def members(labels: torch.Tensor, n_clusters: int, like: torch.Tensor) -> torch.Tensor:
    """Cells x clusters, of ones and zeros. Products with it give one result on any device, unlike `index_add`."""
    return one_hot(labels, n_clusters).to(like)


def means(values: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
    """Each cluster's mean, given cells x clusters weights; zero for an empty one."""
    return shares.T @ values / shares.sum(0).clamp_min(1e-12)[:, None]


def k_means(points: torch.Tensor, centres: torch.Tensor, n_steps: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The centres after so many of Lloyd's steps, and each point's nearest one."""
    for step in range(n_steps + 1):
        labels = torch.addmm(-0.5 * centres.square().sum(1), points, centres.T).max(1).indices
        if step < n_steps:
            shares = members(labels, len(centres), points)
            centres = torch.where(shares.sum(0)[:, None] > 0, means(points, shares), centres)
    return centres, labels


def corners(points: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Centres for one cluster more than there are axes, which between them span every axis.

    Random centres would crowd into large groups and miss rare ones.
    """
    basis = orthonormal(with_constant(points) * weights.sqrt()[:, None])
    # Damping the farthest cells keeps a few outliers from taking an axis each.
    rotation = sparse_rotation(basis / (basis.norm(dim=1, keepdim=True).sqrt() + 1e-12))
    return means(points, (basis @ rotation * len(points) ** 0.5).relu().pow(4) / weights[:, None])


def cluster(points: torch.Tensor, weights: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The centres and labels of one cluster more than there are axes."""
    return k_means(points, corners(points, weights), _STEPS)
