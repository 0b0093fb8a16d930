"""The Gamma-Poisson likelihood on the CPU: three linear maps a tile, with special functions at non-zeros."""

from typing import Any

import numpy as np
import torch

from ._counts import SparseCounts
from ._dirichlet_multinomial import MAX_LOG_RATE
from ._gamma_poisson import (
    MAX_LOG_DISPERSION,
    TINY,
    NoisyWeights,
    log_factorials,
    or_no_topics,
    plain_gamma_poisson,
)
from ._jit import empty, is_tuned_for, kernel, share, worker
from ._simd import WIDTH, accumulate, address, clip, exp, load, load_before, log, log1p, splat, store, total
from ._special import log_rising_factorial
from ._tiles import GENES_IN_CACHE, Linear, Tile, backpropagate, floats, load_cells, new_tile, predict


def gamma_poisson(
    counts: SparseCounts,
    theta: torch.Tensor,
    decoder: NoisyWeights,
    batch: torch.Tensor,
    depths: torch.Tensor,
    cell_weights: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The log-likelihood's weighted sum over cells, which carries the gradient, and each cell's own.

    `depths` and `cell_weights` are constants.
    """
    depths = depths.detach()
    cell_weights = torch.ones_like(depths) if cell_weights is None else cell_weights.detach()
    if is_tuned_for(theta, decoder.bias, depths, cell_weights):
        return _Tuned.apply(counts, batch, depths, cell_weights, torch.is_grad_enabled(), theta, *decoder)
    per_cell = plain_gamma_poisson(counts, theta, decoder, batch, depths)
    return (per_cell * cell_weights).sum(), per_cell.detach()


class _Tuned(torch.autograd.Function):
    """Finds the gradients with the value, while a tile is still in the cache."""

    @staticmethod
    def forward(
        ctx: Any, counts: SparseCounts, batch: torch.Tensor, depths: torch.Tensor, cell_weights: torch.Tensor,
        with_gradients: bool, theta: torch.Tensor, *parts: Any,
    ) -> tuple[torch.Tensor, torch.Tensor]:  # fmt: skip
        decoder, learning = NoisyWeights(*parts), with_gradients and any(ctx.needs_input_grad[6:])
        bias, no_bias = decoder.bias, torch.zeros_like(decoder.bias[:1])
        levels, noisy = decoder.noise_bias, decoder.noise_bias is not None
        maps = [
            (or_no_topics(decoder.log_weights, bias), bias),
            (or_no_topics(decoder.linear_weights, bias), no_bias),
            (or_no_topics(decoder.noise_weights, bias), no_bias if levels is None else levels[None]),
        ]
        linears = [Linear.prepare(*pair, with_gradients=learning) for pair in maps]
        per_cell, d_theta = empty(len(theta)), torch.zeros_like(theta, memory_format=torch.contiguous_format)
        _evaluate(
            counts.offsets, counts.genes, counts.values, depths, cell_weights, theta, batch,
            batch.argsort(stable=True), *linears, noisy, with_gradients, per_cell, d_theta,
        )  # fmt: skip
        (d_log, d_bias), (d_linear, _), (d_noise, d_level) = (
            linear.gradients(*weights.shape) for linear, (weights, _) in zip(linears, maps, strict=True)
        )
        ctx.gradients = (d_theta, d_bias, d_log, d_linear, None if d_level is None else d_level[0], d_noise)
        per_cell -= log_factorials(counts)
        ctx.mark_non_differentiable(per_cell)
        return per_cell @ cell_weights, per_cell

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor, _: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        wanted = zip(ctx.gradients, ctx.needs_input_grad[5:], strict=True)
        return (None,) * 5 + tuple(gradient * upstream if needed else None for gradient, needed in wanted)


@worker
def _fill(tiles: Any, linears: Any, noisy: bool, sums: Any) -> None:
    """Turn the tiles into rates, mixtures and dispersions, and sum the rates."""
    rates, mixtures, noise = address(tiles[0].values), address(tiles[1].values), address(tiles[2].values)
    n_genes, mixed = len(linears[0].weights), linears[1].weights.shape[1] > 0
    running = splat(0)
    for first in range(0, n_genes, GENES_IN_CACHE):
        last = min(first + GENES_IN_CACHE, n_genes)
        for part in range(3):
            if (True, mixed, noisy)[part]:
                predict(tiles[part], linears[part], first, last)
        partial = splat(0)
        for at in range(first * WIDTH, last * WIDTH, WIDTH):
            rate = exp(clip(load(rates, at), -MAX_LOG_RATE, MAX_LOG_RATE))
            if mixed:
                mixture = clip(load(mixtures, at), TINY, np.inf)
                store(mixtures, at, mixture)
                rate *= mixture
            if noisy:
                store(noise, at, exp(clip(load(noise, at), -MAX_LOG_DISPERSION, MAX_LOG_DISPERSION)))
            store(rates, at, rate)
            partial += rate
        running += partial
    store(address(sums), 0, running)


@worker
def _score_counts(
    rate_tile: Tile, noise_tile: Tile, lane: int, genes: Any, values: Any, scale: float, noisy: bool, out: Any
) -> tuple[float, float]:
    """What a cell's non-zeros add to the likelihood of all zeros, and to the sum of its slopes.

    The halves of `out` get what they add to the slopes in the log means and in the log dispersions.
    """
    rates, noise, index = address(rate_tile.values), address(noise_tile.values), address(genes)
    work, second, n = address(out), len(out) // 2, len(genes)
    for i in range(n):
        work[i] = rates[index[i] * WIDTH + lane]
    for i in range(n * noisy):
        work[second + i] = noise[index[i] * WIDTH + lane]
    # A zero count adds nothing, which pads the last vector.
    store(work, n, splat(1))
    store(work, second + n, splat(1))
    score = slopes = splat(0)
    for i in range(0, n, WIDTH):
        count, mean = load_before(address(values), i, n), clip(load(work, i) * scale, TINY, np.inf)
        slope = count
        if noisy:
            shape = 1 / load(work, second + i)
            value, shape_slope = log_rising_factorial(shape, count)
            inverse = 1 / (shape + mean)
            slope *= shape * inverse
            mean *= inverse
            score += value
            store(work, second + i, slope - shape_slope)
        score += count * log(mean)
        slopes += slope
        store(work, i, slope)
    return total(score), total(slopes)


@worker
def _score_zeros(tiles: Any, noisy: bool, sums: Any, scales: Any, scores: Any, slopes: Any) -> None:
    """Add the likelihood of all zeros, and turn the tiles into its slopes in log rates and dispersions."""
    rates, noise, size = address(tiles[0].values), address(tiles[2].values), len(tiles[0].values)
    scale, slope = load(address(scales), 0), load(address(slopes), 0)
    for at in range(0, size, WIDTH):
        mean = load(rates, at) * scale
        slope -= mean / (1 + mean * load(noise, at)) if noisy else mean
    # Frequencies sum to 1, so raising one rate lowers every mean.
    shared = slope / load(address(sums), 0)
    for first in range(0, size, GENES_IN_CACHE * WIDTH):
        score = splat(0)
        for at in range(first, min(first + GENES_IN_CACHE * WIDTH, size), WIDTH):
            rate = load(rates, at)
            loss = pull = rate * scale
            if noisy:
                dispersion = load(noise, at)
                loss = log1p(pull * dispersion) / dispersion
                pull = pull / (1 + pull * dispersion)
                store(noise, at, loss - pull)
            store(rates, at, 0 - pull - rate * shared)
            score -= loss
        accumulate(address(scores), 0, score)


@worker
def _add_counts(tile: Tile, lane: int, genes: Any, additions: Any) -> None:
    slopes, index, added = address(tile.values), address(genes), address(additions)
    for i in range(len(genes)):
        slopes[index[i] * WIDTH + lane] += added[i]


@worker
def _evaluate_cells(
    thread: int, order: Any, offsets: Any, genes: Any, values: Any, depths: Any, cell_weights: Any,
    theta: Any, batch: Any, linears: Any, noisy: bool, with_gradients: bool, per_cell: Any, d_theta: Any,
) -> None:  # fmt: skip
    tiles = (new_tile(linears[0], thread), new_tile(linears[1], thread), new_tile(linears[2], thread))
    used, mixtures = (True, linears[1].weights.shape[1] > 0, noisy), address(tiles[1].values)
    sums, scales, scores, slopes = floats(WIDTH), floats(WIDTH), floats(WIDTH), floats(WIDTH)
    half = len(linears[0].weights) + WIDTH
    additions, one_batch = np.empty((WIDTH, 2 * half), np.float32), np.zeros_like(batch)
    no_topics = np.empty((len(theta), 0), np.float32)
    for first in range(0, len(order), WIDTH):
        cells = order[first : first + WIDTH]
        for part in range(3):
            topics = theta if linears[part].weights.shape[1] else no_topics
            load_cells(tiles[part], cells, topics, one_batch if part else batch)
        _fill(tiles, linears, noisy, sums)
        for lane in range(len(cells)):
            row = slice(offsets[cells[lane]], offsets[cells[lane] + 1])
            scales[lane] = depths[cells[lane]] / sums[lane]
            scores[lane], slopes[lane] = _score_counts(
                tiles[0], tiles[2], lane, genes[row], values[row], scales[lane], noisy, additions[lane]
            )
        for lane in range(len(cells), WIDTH):
            scales[lane] = slopes[lane] = 0
        _score_zeros(tiles, noisy, sums, scales, scores, slopes)
        for lane in range(len(cells)):
            per_cell[cells[lane]] = scores[lane]
        if not with_gradients:
            continue
        for lane in range(len(cells)):
            row = slice(offsets[cells[lane]], offsets[cells[lane] + 1])
            for part in range(1 + noisy):
                _add_counts(tiles[2 * part], lane, genes[row], additions[lane, part * half :])
            for part in range(3):
                tiles[part].scales[lane] = cell_weights[cells[lane]]
        for at in range(0, len(tiles[0].values) * used[1], WIDTH):
            store(mixtures, at, load(address(tiles[0].values), at) / load(mixtures, at))
        for part in range(3):
            if used[part]:
                out = d_theta if linears[part].weights.shape[1] else no_topics
                backpropagate(tiles[part], linears[part], thread, cells, out)


@kernel
def _evaluate(
    thread: int, n_threads: int, offsets: Any, genes: Any, values: Any, depths: Any, cell_weights: Any, theta: Any,
    batch: Any, order: Any, rates: Linear, mixtures: Linear, noise: Linear, noisy: bool, with_gradients: bool,
    per_cell: Any, d_theta: Any,
) -> None:  # fmt: skip
    first, last = share(len(order), thread, n_threads)
    _evaluate_cells(
        thread, order[first:last], offsets, genes, values, depths, cell_weights, theta, batch,
        (rates, mixtures, noise), noisy, with_gradients, per_cell, d_theta,
    )  # fmt: skip
