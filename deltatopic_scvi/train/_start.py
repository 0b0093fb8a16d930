"""Starting a model from the data: principal components, clusters, and a topic for each cluster."""

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch.nn.functional import cross_entropy, one_hot

from ..data import Minibatch
from ..kernels import SparseCounts, log_normalise, project, sum_by_gene
from ..module import TopicModule
from ..nn import ClusterCounts
from ._clustering import batch_shifts, cluster_across_batches

_PROVISIONAL_TOPICS = {"dirichlet-multinomial": 32, "gamma-poisson": 10}
_POWER_ITERATIONS = 3
_CELLS_FOR_NOISE = 256
_MAIN_TOPIC_SHARE = 0.9
_START_LOG_SD = -1.5
_HEAD_STEPS = 40


def start_from_data(
    module: TopicModule,
    sample: Minibatch,
    generator: torch.Generator,
    proportions: torch.Tensor | None = None,
) -> None:
    """Choose the number of topics, and set every parameter, from a sample of the training cells.

    Every random number comes from `generator`, which is on the CPU. With `proportions`, the module already has
    their number of topics, and those topics are the ones to start at.
    """
    filled, spec = sample.totals().cpu().numpy() > 0, module.spec
    if not filled.any():
        raise ValueError(
            "The training cells have no counts. Filter out empty cells, with `sc.pp.filter_cells`."
        )
    if not filled.all():
        sample = sample.take(np.flatnonzero(filled))
    main = next(iter(spec.modalities.values()))
    if proportions is None:
        module.resize(
            spec.n_topics or max(min(_PROVISIONAL_TOPICS[main.likelihood], len(sample)), spec.n_seeded)
        )
    encoder, n_topics, batch = module.encoder, module.n_topics, sample.batch
    with torch.no_grad():
        points = _start_branches(module, sample, generator)[:, : max(n_topics + 8, 16)]
        encoder.relate_layers(sample)
        if proportions is not None:
            labels = proportions[filled].argmax(1)
        elif spec.membership == "given":
            labels = sample.labels
        else:
            points = points - sample.covariates @ _ridge(sample.covariates, points)
            labels = cluster_across_batches(points, batch, n_topics, module.n_batches, generator)
            if main.seeds is not None:
                labels = _seeded_first(module, sample, labels, main.seeds.to(points))
        start_decoder(module, sample, one_hot(labels, n_topics).to(points.dtype))
        if not module.amortised:
            return
        features = encoder.features(sample)
        encoder.covariate_shifts.copy_(_ridge(sample.covariates, features))
        encoder.batch_shifts.copy_(
            batch_shifts(encoder.corrected(features, sample), labels, batch, n_topics, module.n_batches)
        )
        features = encoder.corrected(features, sample)
    _start_head(module, features, labels, generator)


@torch.no_grad()
def start_decoder(module: TopicModule, sample: Minibatch, members: torch.Tensor) -> None:
    """Make each topic describe one cluster, given each cell's share in each."""
    few = np.unique(np.linspace(0, len(members) - 1, _CELLS_FOR_NOISE).astype(np.int64))
    clusters = _summarise(module, sample, members)
    for decoder in module.decoders.values():
        decoder.start(clusters, sample.take(few), members[few])
    if module.spec.membership == "single":
        module.prior.get_parameter("size_logits").copy_((members[few].sum(0) + 1).log())


def _ridge(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return torch.linalg.solve(x.T @ x + 0.01 * len(x) * torch.eye(x.shape[1]).to(x), x.T @ y)


def _seeded_first(
    module: TopicModule, sample: Minibatch, labels: torch.Tensor, seeds: torch.Tensor
) -> torch.Tensor:
    """Give each seeded topic the cluster in which its likely genes are highest."""
    clusters = _summarise(module, sample, one_hot(labels, module.n_topics).to(seeds))
    layers = next(iter(module.decoders.values())).layers
    change = torch.stack([clusters[layer].log_fold_changes() for layer in layers]).sum(0)
    contrast = torch.nn.functional.pad(seeds - seeds.mean(0), (0, module.n_topics - seeds.shape[1]))
    affinity = change.T @ (contrast / contrast.norm(dim=0).clamp_min(0.1))
    return torch.from_numpy(linear_sum_assignment(affinity.cpu().numpy(), maximize=True)[1]).to(labels)[
        labels
    ]


def _start_branches(module: TopicModule, sample: Minibatch, generator: torch.Generator) -> torch.Tensor:
    """Give the branches the layers' joint principal axes, by a randomised SVD, and return the cells' scores."""
    matrices = {}
    for layer, counts in sample.counts.items():
        branch, seen = module.encoder.branches[layer], (counts.totals > 0).to(counts.totals)[:, None]
        branch.depth.copy_(counts.totals[counts.totals > 0].median().nan_to_num(1.0))
        features = log_normalise(counts, branch.depth)
        branch.centre.copy_(sum_by_gene(counts, features, seen)[:, 0] / seen.sum().clamp_min(1))
        matrices[layer] = (counts, features, branch.centre, seen)
    scores = torch.randn(len(sample), module.encoder.width, generator=generator).to(sample.covariates)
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
        branch.table.copy_(axes[layer] * len(branch.table) ** 0.5)
        branch.gain.copy_((len(branch.table) * spread * spread[:16].mean()).rsqrt())
    return scores


def _whitening(matrix: torch.Tensor) -> torch.Tensor:
    """What turns the columns orthonormal, strongest first. Lost rank gives zeros."""
    variances, vectors = torch.linalg.eigh((matrix.T @ matrix).cpu().double())
    scales = torch.where(variances > 1e-6 * variances[-1].abs(), variances.abs().rsqrt(), 0)
    return (vectors * scales).flip(1).to(matrix)


def _summarise(module: TopicModule, sample: Minibatch, members: torch.Tensor) -> dict[str, ClusterCounts]:
    batches = one_hot(sample.batch, module.n_batches).to(members.dtype)
    return {
        layer: _cluster_counts(counts, module.encoder.branches[layer].depth, members, batches)
        for layer, counts in sample.counts.items()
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
    module: TopicModule, features: torch.Tensor, labels: torch.Tensor, generator: torch.Generator
) -> None:
    """Point the encoder at each cell's cluster: a ridge regression, then a few steps of classification."""
    encoder, n_topics = module.encoder, module.n_topics
    with torch.no_grad():
        x = torch.cat([features, torch.ones_like(features[:, :1])], 1)
        height = np.log(_MAIN_TOPIC_SHARE / (1 - _MAIN_TOPIC_SHARE) * max(n_topics - 1, 1))
        target = height * (one_hot(labels, n_topics).to(x.dtype) - 1 / n_topics)
        solution = _ridge(x, target)
        for weights in encoder.hidden.parameters():
            weights.copy_((2 * torch.rand(weights.shape, generator=generator) - 1) / features.shape[1] ** 0.5)
        encoder.output.weight.zero_()
        encoder.linear.weight.zero_()
        encoder.linear.weight[:n_topics] = solution[:-1].T
        encoder.linear.bias[:n_topics] = solution[-1]
        encoder.linear.bias[n_topics:] = _START_LOG_SD
    head = [p for part in (encoder.linear, encoder.hidden, encoder.output) for p in part.parameters()]
    optimizer = torch.optim.Adam(head, lr=0.02, fused=True)
    for _ in range(_HEAD_STEPS):
        rows = torch.randint(len(features), (512,), generator=generator).to(features.device)
        logits = encoder.head(features[rows])[0]
        cross_entropy(logits, labels[rows], label_smoothing=1 - _MAIN_TOPIC_SHARE).backward()
        optimizer.step()
        module.zero_grad()
