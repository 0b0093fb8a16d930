"""A draw from a spike-and-slab posterior, with its KL divergence from the prior."""

import math
from typing import Any

import torch
from torch.nn.functional import softplus

from ._jit import fused_for, inline, is_tuned_for, kernel, share, thread_count, worker
from ._simd import (
    WIDTH,
    Vector,
    address,
    clip,
    exp,
    lanes,
    load_before,
    log1p,
    splat,
    sqrt,
    store_before,
    total,
    where_less,
)

_VARIANCE_FLOOR = 1e-12


def plain_spike_slab(
    logit: torch.Tensor,
    mean: torch.Tensor,
    log_variance: torch.Tensor,
    prior_logit: torch.Tensor,
    noise: torch.Tensor,
    slab_variance: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    """A Gaussian draw with the posterior's mean and variance, and the summed KL divergence."""
    on, variance = logit.sigmoid(), log_variance.exp()
    draw = on * mean + noise * (on * (variance + (-logit).sigmoid() * mean**2) + _VARIANCE_FLOOR).sqrt()
    slab = 0.5 * ((mean**2 + variance) / slab_variance - 1 - log_variance + math.log(slab_variance))
    kl = on * (logit - prior_logit + slab) - softplus(logit) + softplus(prior_logit)
    return draw, kl.sum()


def spike_slab(
    logit: torch.Tensor,
    mean: torch.Tensor,
    log_variance: torch.Tensor,
    prior_logit: torch.Tensor,
    noise: torch.Tensor,
    slab_variance: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The same as `plain_spike_slab`, by the fastest means."""
    inputs = (logit, mean, log_variance, prior_logit, noise, float(slab_variance))
    if is_tuned_for(logit, mean, log_variance):
        return _Tuned.apply(_run, thread_count(), *inputs)
    if fused := fused_for(logit, mean, log_variance):
        return _Tuned.apply(fused.run_spike_slab, logit.numel(), *inputs)
    return plain_spike_slab(*inputs)


class _Tuned(torch.autograd.Function):
    """Around a kernel that writes the KL divergence in so many parts."""

    @staticmethod
    def forward(ctx: Any, run: Any, n_parts: int, *inputs: Any) -> tuple[torch.Tensor, torch.Tensor]:
        ctx.run, ctx.inputs = run, inputs
        draw, kl = inputs[0].new_empty(inputs[0].shape), inputs[0].new_empty(n_parts)
        run(*inputs, draw, kl, draw, draw, draw, False)
        return draw, kl.sum()

    @staticmethod
    def backward(ctx: Any, d_draw: torch.Tensor, d_kl: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        results = [d_draw.new_empty(d_draw.shape) for _ in range(3)]
        ctx.run(*ctx.inputs, d_draw, d_kl.reshape(1), *results, True)
        return None, None, *results, None, None, None


@inline
def terms(
    logit: Vector,
    mean: Vector,
    log_variance: Vector,
    prior_logit: Vector,
    precision: Vector,
    log_slab: Vector,
) -> tuple[Vector, Vector, Vector, Vector]:
    """The odds of being on, the variance if on, the standard deviation of a draw, and what being on costs."""
    odds, variance = exp(clip(logit, -40.0, 40.0)), exp(clip(log_variance, -40.0, 40.0))
    off, square = 1 / (1 + odds), mean * mean
    sd = sqrt(odds * off * (variance + off * square) + _VARIANCE_FLOOR)
    cost = logit - prior_logit + 0.5 * ((square + variance) * precision - log_variance + (log_slab - 1))
    return odds, variance, sd, cost


@inline
def draw_and_kl(
    odds: Vector, sd: Vector, cost: Vector, mean: Vector, noise: Vector, logit: Vector, prior_logit: Vector
) -> tuple[Vector, Vector]:
    """From the `terms`."""
    on = odds * (1 / (1 + odds))
    return on * mean + noise * sd, on * cost - where_less(logit, 40, log1p(odds), logit) + log1p(
        exp(prior_logit)
    )


@inline
def gradients(
    odds: Vector, variance: Vector, sd: Vector, cost: Vector, mean: Vector, noise: Vector, precision: Vector,
    d_draw: Vector, d_kl: float,
) -> tuple[Vector, Vector, Vector]:  # fmt: skip
    """In the logit, the mean and the log variance, from the `terms` and those in the draw and the KL divergence."""
    off, d_variance = 1 / (1 + odds), 0.5 * d_draw * noise / sd
    on = odds * off
    d_on = d_draw * mean + d_variance * (variance + (off - on) * (mean * mean)) + d_kl * cost
    d_mean = d_draw + (2 * d_variance * off + d_kl * precision) * mean
    return (
        d_on * on * off,
        d_mean * on,
        (d_variance * variance + 0.5 * d_kl * (variance * precision - 1)) * on,
    )


@worker
def _run_range(
    first: int, stop: int, logits: Any, means: Any, log_variances: Any, prior_logits: Any, noises: Any,
    slab_variance: float, draws: Any, d_kl: float, d_logits: Any, d_means: Any, d_log_variances: Any, backward: bool,
) -> float:  # fmt: skip
    """Write the draws and return the KL; or, going backward, read the draws' gradients and write the rest."""
    precision, log_slab = splat(1 / slab_variance), splat(math.log(slab_variance))
    kl_sum = 0.0
    for i in range(first, stop, WIDTH):
        logit, prior_logit = (
            load_before(address(logits), i, stop),
            load_before(address(prior_logits), i, stop),
        )
        mean, log_variance = (
            load_before(address(means), i, stop),
            load_before(address(log_variances), i, stop),
        )
        noise = load_before(address(noises), i, stop)
        odds, variance, sd, cost = terms(logit, mean, log_variance, prior_logit, precision, log_slab)
        if backward:
            d_draw = load_before(address(draws), i, stop)
            slopes = gradients(odds, variance, sd, cost, mean, noise, precision, d_draw, d_kl)
            store_before(address(d_logits), i, stop, slopes[0])
            store_before(address(d_means), i, stop, slopes[1])
            store_before(address(d_log_variances), i, stop, slopes[2])
        else:
            draw, kl = draw_and_kl(odds, sd, cost, mean, noise, logit, prior_logit)
            store_before(address(draws), i, stop, draw)
            kl_sum += total(where_less(lanes(), stop - i, kl, 0))
    return kl_sum


@kernel
def _run(
    thread: int, n_threads: int, logits: Any, means: Any, log_variances: Any, prior_logits: Any, noises: Any,
    slab_variance: float, draws: Any, kl: Any, d_logits: Any, d_means: Any, d_log_variances: Any, backward: bool,
) -> None:  # fmt: skip
    first, last = share(logits.size, thread, n_threads)
    kl_sum = _run_range(
        first, last, logits, means, log_variances, prior_logits, noises,
        slab_variance, draws, kl[0], d_logits, d_means, d_log_variances, backward,
    )  # fmt: skip
    if not backward:
        kl[thread] = kl_sum
