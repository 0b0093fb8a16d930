"""The Dirichlet-multinomial likelihood of a log-linear decoder."""

from typing import Any

import numpy as np
import torch
from torch.nn.functional import embedding

from ._counts import SparseCounts
from ._jit import empty, is_tuned_for, kernel, share, worker
from ._simd import WIDTH, address, clip, exp, load, log, splat, store, total
from ._special import log_rising_factorial
from ._tiles import GENES_IN_CACHE, Linear, Tile, backpropagate, floats, load_cells, new_tile, predict

MAX_LOG_RATE = 30.0
"""Log rates are held within this bound, which no fit comes near, so that nothing overflows."""


def log_rates(
    theta: torch.Tensor, weights: torch.Tensor, bias: torch.Tensor, batch: torch.Tensor | None
) -> torch.Tensor:
    """Cells x genes log rates, from genes x topics `weights` and batches x genes `bias`."""
    # Unlike `index_select`, this has the same gradient on every run on a GPU.
    offsets = bias if batch is None or len(bias) == 1 else embedding(batch, bias)
    return torch.addmm(offsets, theta, weights.T).clamp_(-MAX_LOG_RATE, MAX_LOG_RATE)


def plain_dirichlet_multinomial(
    counts: SparseCounts, theta: torch.Tensor, weights: torch.Tensor, bias: torch.Tensor, batch: torch.Tensor
) -> torch.Tensor:
    """Each cell's log-likelihood. A zero count enters only through the sum of the rates."""
    # Differences of large log-gammas need more digits than float32 has.
    precise = torch.float32 if theta.device.type == "mps" else torch.float64
    rates = log_rates(theta, weights, bias, batch).exp()
    cells = counts.cells()
    observed = rates.flatten().gather(0, cells * counts.n_genes + counts.genes).to(precise)
    concentration = rates.sum(1).to(precise)
    per_cell = concentration.lgamma() - (concentration + counts.totals).lgamma() + counts.log_coefficients
    return (per_cell + counts.sum_by_cell((observed + counts.values).lgamma() - observed.lgamma())).to(
        bias.dtype
    )


def dirichlet_multinomial(
    counts: SparseCounts, theta: torch.Tensor, weights: torch.Tensor, bias: torch.Tensor, batch: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The log-likelihood summed over cells, which carries the gradient, and each cell's own, which doesn't."""
    if is_tuned_for(theta, weights, bias):
        return _Tuned.apply(theta, weights, bias, counts, batch, torch.is_grad_enabled())
    per_cell = plain_dirichlet_multinomial(counts, theta, weights, bias, batch)
    return per_cell.sum(), per_cell.detach()


class _Tuned(torch.autograd.Function):
    """Finds the gradients with the value, while a tile of rates is still in the cache."""

    @staticmethod
    def forward(
        ctx: Any,
        theta: torch.Tensor,
        weights: torch.Tensor,
        bias: torch.Tensor,
        counts: SparseCounts,
        batch: torch.Tensor,
        with_gradients: bool,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        linear = Linear.prepare(
            weights, bias, with_gradients=with_gradients and any(ctx.needs_input_grad[1:3])
        )
        per_cell, d_theta = empty(len(theta)), torch.zeros_like(theta, memory_format=torch.contiguous_format)
        rows = (counts.offsets, counts.genes, counts.values, counts.totals)
        _evaluate(*rows, theta, batch, batch.argsort(stable=True), linear, with_gradients, per_cell, d_theta)
        ctx.gradients = (d_theta, *linear.gradients(*weights.shape))
        per_cell += counts.log_coefficients
        ctx.mark_non_differentiable(per_cell)
        return per_cell.sum(), per_cell

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor, _: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return (
            *(None if gradient is None else gradient * upstream for gradient in ctx.gradients),
            None,
            None,
            None,
        )


@worker
def _fill_rates(tile: Tile, linear: Linear, normalisers: Any) -> None:
    """Also sets the tile's scales, and turns the cells' totals in `normalisers` into their terms of the likelihood."""
    n_genes, rates = len(linear.weights), address(tile.values)
    concentrations = splat(0)
    for first in range(0, n_genes, GENES_IN_CACHE):
        last = min(first + GENES_IN_CACHE, n_genes)
        predict(tile, linear, first, last)
        partial = splat(0)
        for at in range(first * WIDTH, last * WIDTH, WIDTH):
            rate = exp(clip(load(rates, at), -MAX_LOG_RATE, MAX_LOG_RATE))
            store(rates, at, rate)
            partial += rate
        concentrations += partial
    value, slope = log_rising_factorial(concentrations, load(address(normalisers), 0))
    store(address(normalisers), 0, value)
    store(address(tile.scales), 0, 0 - slope / concentrations)


@worker
def _score_cell(tile: Tile, lane: int, genes: Any, values: Any, scratch: Any, places: Any) -> float:
    """The terms of one cell's non-zeros. Its rates become the gradient in the log rates, over the cell's scale.

    At a zero count that is the rate itself. Most other counts are 1, and need only a logarithm.
    """
    rates, index, counts, place_of = address(tile.values), address(genes), address(values), address(places)
    of_ones, of_others, other_counts = address(scratch[0]), address(scratch[1]), address(scratch[2])
    inverse = np.float32(1) / tile.scales[lane] if tile.scales[lane] != 0 else np.float32(0)
    n_others = 0
    for i in range(len(genes)):
        # Written to both lists, and kept in one without a branch.
        place = index[i] * WIDTH + lane
        of_ones[i - n_others] = of_others[n_others] = rate = rates[place]
        other_counts[n_others], place_of[n_others], rates[place] = counts[i], place, rate + inverse
        n_others += counts[i] != 1
    # These score zero, which pads the last vectors.
    store(of_ones, len(genes) - n_others, splat(1))
    store(of_others, n_others, splat(1))
    store(other_counts, n_others, splat(0))
    score = splat(0)
    for i in range(0, len(genes) - n_others, WIDTH):
        score += log(load(of_ones, i))
    for i in range(0, n_others, WIDTH):
        value, slope = log_rising_factorial(load(of_others, i), load(other_counts, i))
        score += value
        store(of_others, i, load(of_others, i) + slope * inverse)
    for i in range(n_others):
        rates[place_of[i]] = of_others[i]
    return total(score)


@worker
def _evaluate_cells(
    thread: int, order: Any, offsets: Any, genes: Any, values: Any, totals: Any, theta: Any, batch: Any,
    linear: Linear, with_gradients: bool, per_cell: Any, d_theta: Any,
) -> None:  # fmt: skip
    tile, normalisers, room = (
        new_tile(linear, thread),
        floats(WIDTH),
        WIDTH * (len(linear.weights) // WIDTH + 2),
    )
    scratch, places = floats(3 * room).reshape(3, room), np.empty(room, np.int64)
    for first in range(0, len(order), WIDTH):
        cells = order[first : first + WIDTH]
        load_cells(tile, cells, theta, batch)
        for lane in range(WIDTH):
            normalisers[lane] = totals[cells[lane]] if lane < len(cells) else 0
        _fill_rates(tile, linear, normalisers)
        for lane, cell in enumerate(cells):
            row = slice(offsets[cell], offsets[cell + 1])
            per_cell[cell] = (
                _score_cell(tile, lane, genes[row], values[row], scratch, places) - normalisers[lane]
            )
        if with_gradients:
            backpropagate(tile, linear, thread, cells, d_theta)


@kernel
def _evaluate(
    thread: int, n_threads: int, offsets: Any, genes: Any, values: Any, totals: Any, theta: Any, batch: Any, order: Any,
    linear: Linear, with_gradients: bool, per_cell: Any, d_theta: Any,
) -> None:  # fmt: skip
    first, last = share(len(order), thread, n_threads)
    _evaluate_cells(
        thread, order[first:last], offsets, genes, values, totals, theta, batch,
        linear, with_gradients, per_cell, d_theta,
    )  # fmt: skip
