"""The Dirichlet-multinomial likelihood of a log-linear decoder."""

from typing import Any

import numpy as np
import torch
from torch.nn.functional import embedding

from ._counts import SparseCounts
from ._jit import empty, is_tuned_for, kernel, share, worker
from ._simd import WIDTH, address, clip, exp, load, splat, store, total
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
def _fill_rates(tile: Tile, linear: Linear, concentrations: Any) -> None:
    n_genes, rates = len(linear.weights), address(tile.values)
    sums = splat(0)
    for first in range(0, n_genes, GENES_IN_CACHE):
        last = min(first + GENES_IN_CACHE, n_genes)
        predict(tile, linear, first, last)
        partial = splat(0)
        for at in range(first * WIDTH, last * WIDTH, WIDTH):
            rate = exp(clip(load(rates, at), -MAX_LOG_RATE, MAX_LOG_RATE))
            store(rates, at, rate)
            partial += rate
        sums += partial
    store(address(concentrations), 0, sums)


@worker
def _score_cell(
    tile: Tile, lane: int, genes: Any, values: Any, concentration: float, depth: float, scratch: Any
) -> float:
    """One cell's log-likelihood; its rates become the gradient in the log rates, over the cell's scale.

    At a zero count that is the rate itself, so only the non-zeros are rewritten.
    """
    rates, index, counts, n = address(tile.values), address(genes), address(values), len(genes)
    work, second = address(scratch), len(scratch) // 2
    for i in range(n):
        work[i] = rates[index[i] * WIDTH + lane]
        work[second + i] = counts[i]
    # A zero count scores zero, which pads the last vector.
    store(work, n, splat(1))
    store(work, second + n, splat(0))
    # The normaliser is the same function of the sums, so it rides along after the padding.
    end = (n + WIDTH - 1) // WIDTH * WIDTH
    store(work, end, splat(concentration))
    store(work, second + end, splat(depth))
    score = value = splat(0)
    for i in range(0, end + 1, WIDTH):
        score += value
        value, slope = log_rising_factorial(load(work, i), load(work, second + i))
        store(work, second + i, slope)
    store(work, end, value)
    scale = tile.scales[lane] = -work[second + end] / concentration
    if scale != 0:
        inverse = np.float32(1) / scale
        for i in range(n):
            rates[index[i] * WIDTH + lane] = work[i] + work[second + i] * inverse
    return total(score) - work[end]


@worker
def _evaluate_cells(
    thread: int, order: Any, offsets: Any, genes: Any, values: Any, totals: Any, theta: Any, batch: Any,
    linear: Linear, with_gradients: bool, per_cell: Any, d_theta: Any,
) -> None:  # fmt: skip
    tile, concentrations = new_tile(linear, thread), floats(WIDTH)
    scratch = floats(2 * WIDTH * (len(linear.weights) // WIDTH + 2))
    for first in range(0, len(order), WIDTH):
        cells = order[first : first + WIDTH]
        load_cells(tile, cells, theta, batch)
        _fill_rates(tile, linear, concentrations)
        for lane in range(len(cells)):
            cell = cells[lane]
            row = slice(offsets[cell], offsets[cell + 1])
            per_cell[cell] = _score_cell(
                tile, lane, genes[row], values[row], concentrations[lane], totals[cell], scratch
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
