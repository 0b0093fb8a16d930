"""The Dirichlet-multinomial likelihood: one kernel turns the log rates into their gradient, in place."""

from typing import Any

import torch
import triton.language as tl

from .. import _dirichlet_multinomial as plain
from .. import _special
from .._counts import SparseCounts
from ._jit import Block, clip, kernel, ported

_MAX_LOG_RATE = tl.constexpr(plain.MAX_LOG_RATE)
_GENES, _VALUES = tl.constexpr(2048), tl.constexpr(256)
_log_rising_factorial = ported(_special.log_rising_factorial)


def dirichlet_multinomial(
    counts: SparseCounts, theta: torch.Tensor, weights: torch.Tensor, bias: torch.Tensor, batch: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The log-likelihood summed over cells, which carries the gradient, and each cell's own."""
    return _Fused.apply(theta, weights, bias, counts, batch)


class _Fused(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
    def forward(
        ctx: Any,
        theta: torch.Tensor,
        weights: torch.Tensor,
        bias: torch.Tensor,
        counts: SparseCounts,
        batch: torch.Tensor,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        rates, per_cell, scales = (
            theta @ weights.T,
            theta.new_empty(len(theta)),
            theta.new_empty(len(theta), 1),
        )
        rows = (counts.offsets, counts.genes, counts.values, counts.totals, counts.log_coefficients)
        _score((len(theta),), rates, bias, batch, *rows, per_cell, scales, len(bias), counts.n_genes)
        ctx.save_for_backward(theta, weights, batch, rates, scales)
        ctx.n_batches = len(bias)
        ctx.mark_non_differentiable(per_cell)
        return per_cell.sum(), per_cell

    @staticmethod
    @torch.amp.custom_bwd(device_type="cuda")
    def backward(ctx: Any, upstream: torch.Tensor, _: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        theta, weights, batch, slopes, scales = ctx.saved_tensors
        scales, d_weights, d_bias = scales * upstream, None, None
        if any(ctx.needs_input_grad[1:3]):
            in_batch = batch[:, None] == torch.arange(ctx.n_batches, device=batch.device)
            both = (torch.cat([theta, in_batch], 1) * scales).T @ slopes
            d_weights, d_bias = both[: theta.shape[1]].T, both[theta.shape[1] :]
        return slopes @ weights * scales, d_weights, d_bias, None, None


@kernel
def _score(
    rates: Block, bias: Block, batch: Block, offsets: Block, genes: Block, values: Block, totals: Block,
    log_coefficients: Block, per_cell: Block, scales: Block, n_batches: Block, n_genes: Block,
) -> None:  # fmt: skip
    """One cell. Its row of `rates` comes as the topics' part of the log rates, and leaves as their gradient.

    That is over the cell's scale, so at a zero count it is the rate itself.
    """
    cell = tl.program_id(0).to(tl.int64)
    row = rates + cell * n_genes
    own_bias = bias + tl.minimum(tl.load(batch + cell), n_batches - 1) * n_genes
    sums = tl.zeros((_GENES,), tl.float32)
    for first in range(0, n_genes, _GENES):
        span = first + tl.arange(0, _GENES)
        logs = tl.load(row + span, span < n_genes, 0.0) + tl.load(own_bias + span, span < n_genes, 0.0)
        rate = tl.where(span < n_genes, tl.exp(clip(logs, -_MAX_LOG_RATE, _MAX_LOG_RATE)), 0.0)
        tl.store(row + span, rate, span < n_genes)
        sums += rate
    concentration = tl.sum(sums)
    normaliser, pull = _log_rising_factorial(concentration, tl.load(totals + cell))
    scale = -pull / concentration
    tl.debug_barrier()  # other threads wrote the rates that come next
    stop, scores = tl.load(offsets + cell + 1), tl.zeros((_VALUES,), tl.float32)
    for start in range(tl.load(offsets + cell), stop, _VALUES):
        at = start + tl.arange(0, _VALUES)
        places = row + tl.load(genes + at, at < stop, 0)
        observed = tl.load(places, at < stop, 1.0)
        value, slope = _log_rising_factorial(observed, tl.load(values + at, at < stop, 0.0))
        tl.store(places, observed + slope / tl.where(scale == 0, 1.0, scale), at < stop)
        scores += value
    tl.store(per_cell + cell, tl.sum(scores) - normaliser + tl.load(log_coefficients + cell))
    tl.store(scales + cell, scale)
