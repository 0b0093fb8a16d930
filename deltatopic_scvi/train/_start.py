"""Starting a model from the data: principal components, clusters, and a topic for each cluster."""

from functools import partial

import numpy as np
import torch
from torch.nn.functional import cross_entropy, one_hot

from ..data import Tensors, take
from ..kernels import SparseCounts, log_normalise, project, sum_by_gene
from ..module import ClusterCounts, TopicModule
from ._clustering import batch_shifts, cluster_across_batches

_POWER_ITERATIONS = 3
_CELLS_FOR_NOISE = 256
_MAIN_TOPIC_SHARE = 0.9
_START_LOG_SD = -1.5
_HEAD_STEPS = 40


def start_from_data(module: TopicModule, sample: Tensors) -> None:
    """Set every parameter from a sample of the training cells."""
    filled = torch.stack([counts.totals for counts in sample["counts"].values()]).sum(0).cpu().numpy() > 0
    if not filled.any():
        raise ValueError(
            "The training cells have no counts. Filter out empty cells, with `sc.pp.filter_cells`."
        )
    if not filled.all():
        sample = take(sample, np.flatnonzero(filled))
    batch = sample["batch"]
    with torch.no_grad():
        points = _start_branches(module, sample)[:, : max(module.n_topics + 8, 16)]
        if module.knows_topics:
            labels = sample["labels"]
        else:
            labels = cluster_across_batches(points, batch, module.n_topics, module.n_batches)
        members = one_hot(labels, module.n_topics).to(points.dtype)
        labels = module.arrange_clusters(labels, partial(_summarise, module, sample, members))
        start_decoder(module, sample, one_hot(labels, module.n_topics).to(points.dtype))
        if not module.amortised:
            return
        features = module.encoder.features(sample)
        module.encoder.batch_shifts.copy_(
            batch_shifts(features, labels, batch, module.n_topics, module.n_batches)
        )
    _start_head(module, features, batch, labels)


@torch.no_grad()
def start_decoder(module: TopicModule, sample: Tensors, members: torch.Tensor) -> None:
    """Make each topic describe one cluster, given each cell's share in each."""
    few = np.unique(np.linspace(0, len(members) - 1, _CELLS_FOR_NOISE).astype(np.int64))
    module.start_decoder(_summarise(module, sample, members), take(sample, few), members[few])


def _start_branches(module: TopicModule, sample: Tensors) -> torch.Tensor:
    """Give the branches the layers' joint principal axes, by a randomised SVD, and return the cells' scores."""
    matrices = {}
    for layer, counts in sample["counts"].items():
        branch, seen = module.encoder.branches[layer], (counts.totals > 0).to(module.bias.dtype)[:, None]
        branch.depth.copy_(counts.totals[counts.totals > 0].median().nan_to_num(1.0))
        features = log_normalise(counts, branch.depth)
        branch.centre.copy_(sum_by_gene(counts, features, seen)[:, 0] / seen.sum().clamp_min(1))
        matrices[layer] = (counts, features, branch.centre, seen)
    scores = torch.randn(len(sample["batch"]), module.encoder.width).to(module.bias)
    for _ in range(_POWER_ITERATIONS):
        basis = scores @ _whitening(scores)
        axes = {
            layer: sum_by_gene(counts, features, basis * seen, centre)
            for layer, (counts, features, centre, seen) in matrices.items()
        }
        rotation = _whitening(torch.cat(list(axes.values())))
        axes = {layer: axis @ rotation for layer, axis in axes.items()}
        scores = torch.zeros_like(scores)
        for layer, (counts, features, centre, seen) in matrices.items():
            scores += project(counts, features, centre, axes[layer]) * seen
    spread = scores.square().mean(0).sqrt()
    spread = spread.clamp_min(1e-2 * spread.max() + 1e-3)
    for layer, branch in module.encoder.branches.items():
        # Entries near 1 suit Adam's steps. Weak components are boosted only halfway, since they are noisy.
        branch.table.copy_(axes[layer] * module.n_genes**0.5)
        branch.gain.copy_((module.n_genes * spread * spread[:16].mean()).rsqrt())
    return scores


def _whitening(matrix: torch.Tensor) -> torch.Tensor:
    """What turns the columns orthonormal, strongest first. Lost rank gives zeros."""
    variances, vectors = torch.linalg.eigh((matrix.T @ matrix).cpu().double())
    scales = torch.where(variances > 1e-6 * variances[-1].abs(), variances.abs().rsqrt(), 0)
    return (vectors * scales).flip(1).to(matrix)


def _summarise(module: TopicModule, sample: Tensors, members: torch.Tensor) -> dict[str, ClusterCounts]:
    batches = one_hot(sample["batch"], module.n_batches).to(members.dtype)
    return {
        layer: _cluster_counts(counts, module.encoder.branches[layer].depth, members, batches)
        for layer, counts in sample["counts"].items()
    }


def _cluster_counts(
    counts: SparseCounts, depth: torch.Tensor, members: torch.Tensor, batches: torch.Tensor
) -> ClusterCounts:
    """Fit counts = depth x batch frequency x cluster change, by scaling each in turn."""
    # One wild count must not speak for its whole cluster.
    values = counts.values.clamp_max(depth)
    totals = project(counts, values, depth.new_zeros(counts.n_genes), depth.new_ones(counts.n_genes, 1))
    sums = sum_by_gene(counts, values, torch.cat([members, batches], 1))
    observed, by_batch = sums.split([members.shape[1], batches.shape[1]], 1)
    depths = batches.T @ (members * totals)
    average = (observed.sum(1, keepdim=True) + 0.1) / (depths.sum() + 0.1 * counts.n_genes)
    changes = torch.ones_like(observed)
    for _ in range(5 if batches.shape[1] > 1 else 1):
        frequencies = average * (by_batch + 2) / (average * changes @ depths.T + 2)
        expected = frequencies @ depths
        changes = (observed + 1) / (expected + 1)
    return ClusterCounts(observed, expected, frequencies.T)


def _start_head(
    module: TopicModule, features: torch.Tensor, batch: torch.Tensor, labels: torch.Tensor
) -> None:
    """Point the encoder at each cell's cluster: a ridge regression, then a few steps of classification."""
    encoder, n_topics = module.encoder, module.n_topics
    with torch.no_grad():
        x = torch.cat([features - encoder.batch_shifts[batch], torch.ones_like(features[:, :1])], 1)
        height = np.log(_MAIN_TOPIC_SHARE / (1 - _MAIN_TOPIC_SHARE) * max(n_topics - 1, 1))
        target = height * (one_hot(labels, n_topics).to(x.dtype) - 1 / n_topics)
        ridge = 0.01 * len(x) * torch.eye(x.shape[1], device=x.device)
        solution = torch.linalg.solve(x.T @ x + ridge, x.T @ target)
        encoder.hidden.reset_parameters()
        encoder.output.weight.zero_()
        encoder.linear.weight.zero_()
        encoder.linear.weight[:n_topics] = solution[:-1].T
        encoder.linear.bias[:n_topics] = solution[-1]
        encoder.linear.bias[n_topics:] = _START_LOG_SD
    head = [p for part in (encoder.linear, encoder.hidden, encoder.output) for p in part.parameters()]
    optimizer = torch.optim.Adam(head, lr=0.02, fused=True)
    for _ in range(_HEAD_STEPS):
        rows = torch.randint(len(features), (512,), device=features.device)
        logits = encoder.head(features[rows], batch[rows])[0]
        cross_entropy(logits, labels[rows], label_smoothing=1 - _MAIN_TOPIC_SHARE).backward()
        optimizer.step()
        module.zero_grad()
