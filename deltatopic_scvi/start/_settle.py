"""After a first run of training: each program's share of a cell, and the topics' order."""

import warnings

import numpy as np
import torch

from ..data import Cells, Rows
from ..module import TopicModule
from ._topics import LEAST_CELLS, full_strength

_MOST_CELLS = 8192
_IN_USE = 0.25
_FULL_ODDS = (0.03, 1.0)
"""A program is never invisible, and at full strength never outweighs the type."""
_TOP_SHARE = 0.002


@torch.no_grad()
def settle_topics(module: TopicModule, cells: Cells, rows: Rows) -> None:
    """Drop the topics that no cell uses, and number the rest by size, after the seeded ones."""
    if module.spec.membership == "given":
        return
    rows, weights = cells.sample(rows, _MOST_CELLS, np.random.default_rng(0)), module.weights()[0]
    mixtures = torch.cat(
        [
            module.mixtures(chunk, weights, refine=True)[chunk.totals() > 0]
            for chunk in cells.chunks(rows, module.device)
        ]
    )
    measure_shares(module, mixtures)
    sizes = module.prior.shares(mixtures).mean(0)
    # In a sample, one cell stands for several.
    enough = min(LEAST_CELLS * len(rows) / len(cells), len(mixtures) / module.n_topics / 2)
    in_use = ((mixtures > _IN_USE).sum(0) >= enough) | (
        sizes == sizes.masked_fill(module.prior.is_program, 0).max()
    )
    order = [topic for topic in sizes.argsort(descending=True, stable=True).tolist() if in_use[topic]]
    n_seeded, old = module.spec.n_seeded, module.columns.tolist()
    free = iter(range(n_seeded, n_seeded + len(order)))
    module.select_topics(order, [old[topic] if old[topic] < n_seeded else next(free) for topic in order])
    if len(order) == 1 and module.spec.n_topics != 1:
        warnings.warn(
            "The data shows no structure: its cells differ by no more than noise, depth and any batches or "
            "covariates explain. The model has one topic, the average cell, and calls no genes.",
            stacklevel=3,
        )


@torch.no_grad()
def measure_shares(module: TopicModule, mixtures: torch.Tensor) -> None:
    """Give each program odds against the cell's type that say how much it changes the cell.

    They are the symmetric KL divergence, per molecule, between its typical cell with it and without it.
    """
    programs = module.prior.is_program.nonzero()[:, 0]
    if not len(programs):
        return
    emphasis, weights = mixtures[:, programs].pow(4) + 1e-30, module.weights()[0]
    with_it = emphasis.T @ mixtures / emphasis.sum(0)[:, None]
    without = with_it.scatter(1, programs[:, None], 0)
    divergences = []
    for layer in module.layers:
        on, off = (module.frequencies(layer, None, theta, weights) + 1e-30 for theta in (with_it, without))
        divergences.append(((on - off) * (on / off).log()).sum(1))
    odds = torch.stack(divergences).amax(0).clamp(*_FULL_ODDS)
    module.prior.full_odds[programs] = odds / full_strength(mixtures[:, programs])


def reach(mixtures: torch.Tensor) -> torch.Tensor:
    """Each topic's weight in the few cells that have most of it."""
    n_cells = min(max(LEAST_CELLS, int(_TOP_SHARE * len(mixtures))), len(mixtures))
    return mixtures.topk(n_cells, 0).values.mean(0)
