"""A first estimate of one layer's loadings and biases, given the cells' topics."""

import torch

from ..kernels import SparseCounts, project, sum_by_gene
from ..nn import Estimates
from ._algebra import least_squares
from ._clusters import means
from ._topics import Topics

_EFFICIENCY = 0.7
"""Roughly the share of a multinomial's information that overdispersion leaves."""
_BATCH_ROUNDS = 5


def estimate(
    counts: SparseCounts, topics: Topics, batches: torch.Tensor, covariates: torch.Tensor
) -> Estimates:
    """Types get their cells' fold changes, and programs and covariates one step of regression within types."""
    # One wild count must not speak for its whole topic.
    depth = torch.where(counts.totals > 0, counts.totals, torch.nan).nanquantile(0.5).nan_to_num(1.0)
    values = counts.values.clamp_max(depth)
    totals = project(counts, values, depth.new_zeros(counts.n_genes), depth.new_ones(counts.n_genes, 1))
    # A type's loadings start from the cells that have the most of it.
    types, activity = (
        topics.types.square(),
        torch.cat([topics.mixtures()[:, topics.types.shape[1] :], covariates], 1),
    )
    types = types / types.sum(1, keepdim=True)
    designs = (types, activity, batches)
    observed, by_program, by_batch = sum_by_gene(counts, values, torch.cat(designs, 1)).split(
        [design.shape[1] for design in designs], 1
    )
    expected, frequencies = _without_types(observed, by_batch, batches.T @ (types * totals))
    change = ((observed + 1) / (expected + 1)).log()
    # Sparse loadings are relative to the typical type, not to the average cell.
    typical = change.quantile(0.5, 1, True, interpolation="lower") * expected.mean(1, True).clamp_max(1)
    precision = ((observed + 0.5) * (expected * typical.exp() + 0.5)).sqrt()

    usual = means(activity, types * totals)
    information = observed @ (means(activity.square(), types * totals) - usual.square()).relu()
    slopes = (by_program - observed @ usual) / (information + 1)
    # The step is linear, and a rate is not.
    slopes = 2 * slopes.sign() * (slopes.abs() / 2).log1p()
    n_programs, centred = topics.programs.shape[1], covariates - types @ usual[:, topics.programs.shape[1] :]
    # Categories' columns are alternatives, so each alone would claim their whole contrast.
    gram = centred.T @ centred
    effects = least_squares(gram, gram.diagonal()[:, None] * slopes[:, n_programs:].T)
    slopes, information = slopes[:, :n_programs], information[:, :n_programs]
    # What they add to a type's cells is not the type's own.
    added = torch.cat([slopes * information / (information + 2), effects.T], 1) @ usual.T
    typical = typical - added.mean(1, True)
    return Estimates(
        torch.cat([change - added - typical, slopes], 1),
        _EFFICIENCY * torch.cat([precision, information + 1e-3], 1),
        (frequencies.log() + typical).T,
        effects,
    )


def _without_types(
    observed: torch.Tensor, by_batch: torch.Tensor, depths: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Genes x types sums if depth and batch explained everything, and genes x batches frequencies.

    It fits counts = depth x batch frequency x type change, by scaling each in turn.
    """
    average = (observed.sum(1, keepdim=True) + 0.1) / (depths.sum() + 0.1 * len(observed))
    changes = torch.ones_like(observed)
    for _ in range(_BATCH_ROUNDS if len(depths) > 1 else 1):
        frequencies = average * (by_batch + 2) / (average * changes @ depths.T + 2)
        expected = frequencies @ depths
        changes = (observed + 1) / (expected + 1)
    return expected, frequencies
