"""Cells pooled by their topics, so that the later steps cost the same for any number of cells.

A gene's own noise moves the topics of the cells that it is high in, and would then seem to follow them. So the genes
are dealt into folds, and each fold is judged against topics that were inferred from the other folds.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from ..data import Cells, Minibatch, Rows
from ..kernels import add_to_pools, log_rates
from ..module import TopicModule
from ..nn import SparseDecoder
from ..start import k_means
from ._confounding import variance_inflation

_FOLDS = 6
_LEAST_POOLS, _POOLS_A_TOPIC = 384, 4
_CELLS_TO_PLACE_POOLS, _STEPS_TO_PLACE_POOLS = 4096, 2
_PAIRS_OF_DRAWS = 4
_FLOATS_AT_ONCE = 2**20


@dataclass
class Pools:
    """One layer's pooled counts of one fold's genes."""

    genes: torch.Tensor
    observed: torch.Tensor
    """Genes x pools."""
    expected: torch.Tensor
    design: torch.Tensor
    """Pools x columns: the mean weight of each topic, and then the mean covariates."""
    sizes: torch.Tensor
    """Each pool's effective number of cells."""
    trained: torch.Tensor
    """Genes x columns: the coefficients that `expected` comes from."""
    inflation: torch.Tensor | float = 1.0
    """For each column: how much its variance grows because the batches' offsets are estimates."""

    def part(self, rows: slice) -> "Pools":
        """Some of the genes."""
        by_gene = ("genes", "observed", "expected", "trained")
        return replace(self, **{name: getattr(self, name)[rows] for name in by_gene})


class CrossFit(NamedTuple):
    """A modality's pools, and how far each topic can be trusted."""

    folds: list[dict[str, Pools]]
    """For each fold of the genes, the pools of each layer."""
    unreliability: torch.Tensor
    """The share of each topic's variance that is noise, from how much the folds disagree."""
    n_cells: torch.Tensor
    """Each topic's effective number of cells."""


def cross_fit(module: TopicModule, decoder: SparseDecoder, cells: Cells, rows: Rows) -> CrossFit:
    """Pool some cells, in two passes."""
    n_folds, tables = (
        min(_FOLDS, decoder.n_features),
        (module.encoder.branches[name].table for name in decoder.layers),
    )
    # Dealt in order of importance, so that no fold takes all the genes of a small program.
    importance = torch.cat([table[:, : module.n_topics] for table in tables], 1).square().sum(1)
    folds = importance.argsort().argsort() % n_folds
    size = min(cells.chunk_size(module.device), _FLOATS_AT_ONCE // module.n_topics)
    per_cell = [
        (_held_out_designs(module, decoder, chunk, folds, n_folds), chunk.batch, *_totals(chunk, decoder))
        for chunk in cells.chunks(rows, module.device, size)
    ]
    designs, batch, *totals = (torch.cat(parts) for parts in zip(*per_cell, strict=True))
    n_pools = min(max(_LEAST_POOLS, _POOLS_A_TOPIC * module.n_topics), len(rows))
    pools = torch.stack([_place(design, n_pools) for design in designs.unbind(1)], 1)
    sums = {layer: designs.new_zeros(n_pools, decoder.n_features) for layer in decoder.layers}
    done = 0
    for chunk in cells.chunks(rows, module.device):
        for layer, observed in sums.items():
            add_to_pools(chunk.counts[layer], folds, pools[done : done + len(chunk)], observed)
        done += len(chunk)
    weights, by_fold = decoder.weights()[0], []
    for fold in range(n_folds):
        genes, by_layer = (folds == fold).nonzero()[:, 0], {}
        for (layer, observed), depth in zip(sums.items(), totals, strict=True):
            effects = decoder.covariate_weights[:, decoder.layers.index(layer)].T
            trained, bias = (
                torch.cat([weights[layer], effects], 1),
                decoder.layer_bias(layer, chunk.measured[layer]),
            )
            used, design, sizes, by_batch = _describe(
                designs[:, fold], pools[:, fold], depth, batch, len(bias)
            )
            expected = _expected(design, trained, bias, by_batch, genes)
            by_layer[layer] = Pools(
                genes,
                observed.index_select(1, genes)[used].T,
                expected,
                design,
                sizes,
                trained[genes],
                variance_inflation(design, by_batch, decoder),
            )
        by_fold.append(by_layer)
    topics = designs[sum(totals) > 0][:, :, : module.n_topics]
    usual = topics.mean(1)
    jackknife = (n_folds - 1) * (topics - usual[:, None]).square_().mean(0).mean(0)
    return CrossFit(
        by_fold,
        (jackknife / (usual.var(0, correction=0) + 1e-12)).clamp_max(1),
        usual.sum(0).square() / (usual.square().sum(0) + 1e-12),
    )


def _totals(chunk: Minibatch, decoder: SparseDecoder) -> list[torch.Tensor]:
    return [chunk.counts[layer].totals for layer in decoder.layers]


def _held_out_designs(
    module: TopicModule, decoder: SparseDecoder, chunk: Minibatch, folds: torch.Tensor, n_folds: int
) -> torch.Tensor:
    """Cells x folds x columns: the topics' posterior mean weights without each fold's genes, and the covariates."""
    encoder, designs = module.encoder, []
    half = np.random.default_rng(0).standard_normal((_PAIRS_OF_DRAWS, 1, module.n_topics), np.float32)
    draws = torch.from_numpy(np.concatenate([half, -half]) / np.sqrt(np.square(half).mean(0)))
    parts = {
        layer: branch.without_folds(chunk.counts[layer], chunk.measured[layer], folds, n_folds)
        if layer in decoder.layers
        else branch(chunk.counts[layer], chunk.measured[layer])[:, None].expand(-1, n_folds, -1)
        for layer, branch in encoder.branches.items()
    }
    for fold in range(n_folds):
        features = encoder.features(chunk, {layer: part[:, fold] for layer, part in parts.items()})
        mean, sd = encoder.head(encoder.corrected(features, chunk))
        designs.append(torch.cat([module.prior.mix(mean + sd * draws.to(sd)).mean(0), chunk.covariates], 1))
    return torch.stack(designs, 1)


def _place(design: torch.Tensor, n_pools: int) -> torch.Tensor:
    """Each cell's pool."""
    if len(design) == n_pools:
        return torch.arange(n_pools, device=design.device)
    some = design[
        torch.from_numpy(np.random.default_rng(0).permutation(len(design))[:_CELLS_TO_PLACE_POOLS]).to(
            design.device
        )
    ]
    return k_means(design, k_means(some, some[:n_pools], _STEPS_TO_PLACE_POOLS)[0], 0)[1]


def _describe(
    design: torch.Tensor, pools: torch.Tensor, depth: torch.Tensor, batch: torch.Tensor, n_batches: int
) -> tuple[torch.Tensor, ...]:
    """The pools that have any molecules, their mean design, their effective sizes, and their molecules by batch."""
    n_pools, terms = int(pools.max()) + 1, torch.cat([design, depth[:, None]], 1) * depth[:, None]
    sums = design.new_zeros(n_pools, terms.shape[1]).index_put_((pools,), terms, accumulate=True)
    by_batch = design.new_zeros(n_pools, n_batches).index_put_((pools, batch), depth, accumulate=True)
    used = (by_batch.sum(1) > 0).nonzero()[:, 0]
    molecules = by_batch[used].sum(1)
    return used, sums[used, :-1] / molecules[:, None], molecules.square() / sums[used, -1], by_batch[used]


def _expected(
    design: torch.Tensor,
    trained: torch.Tensor,
    bias: torch.Tensor,
    by_batch: torch.Tensor,
    genes: torch.Tensor,
) -> torch.Tensor:
    """Some genes x pools: the counts that the trained model expects, with each batch's frequencies summing to 1."""
    by_bias = bias.softmax(1)
    step = max(_FLOATS_AT_ONCE // max(len(design), 1), 1)

    def rates(loadings: torch.Tensor) -> torch.Tensor:
        return log_rates(loadings, design, design.new_zeros(()), None).exp_()

    sums = sum(
        part @ rates(own) for part, own in zip(by_bias.split(step, 1), trained.split(step), strict=True)
    )
    return rates(trained[genes]).mul_(by_bias[:, genes].T @ (by_batch.T / (sums + 1e-30)))
