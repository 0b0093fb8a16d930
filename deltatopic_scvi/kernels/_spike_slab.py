"""A draw from a spike-and-slab posterior, with its KL divergence from the prior."""

import math
from typing import Any

import torch
from torch.nn.functional import softplus

from ._jit import empty, is_tuned_for, kernel, share, thread_count, worker
from ._simd import (
    WIDTH,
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
    function = _Tuned.apply if is_tuned_for(logit, mean, log_variance) else plain_spike_slab
    return function(logit, mean, log_variance, prior_logit, noise, float(slab_variance))


class _Tuned(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[torch.Tensor, torch.Tensor]:
        ctx.inputs = inputs
        draw, kl = empty(*inputs[0].shape), empty(thread_count())
        _run(*inputs, draw, kl, draw, draw, draw, False)
        return draw, kl.sum()

    @staticmethod
    def backward(ctx: Any, d_draw: torch.Tensor, d_kl: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gradients = [empty(*d_draw.shape) for _ in range(3)]
        _run(*ctx.inputs, d_draw, d_kl.reshape(1), *gradients, True)
        return *gradients, None, None, None


@worker
def _run_range(
    first: int, stop: int, logits: Any, means: Any, log_variances: Any, prior_logits: Any, noises: Any,
    slab_variance: float, draws: Any, d_kl: float, d_logits: Any, d_means: Any, d_log_variances: Any, backward: bool,
) -> float:  # fmt: skip
    """Write the draws and return the KL; or, going backward, read the draws' gradients and write the rest."""
    precision, offset = splat(1 / slab_variance), splat(math.log(slab_variance) - 1)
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
        odds, variance = exp(clip(logit, -40.0, 40.0)), exp(clip(log_variance, -40.0, 40.0))
        off = 1 / (1 + odds)
        on, square = odds * off, mean * mean
        sd = sqrt(on * (variance + off * square) + _VARIANCE_FLOOR)
        cost = logit - prior_logit + 0.5 * ((square + variance) * precision - log_variance + offset)
        if backward:
            d_draw = load_before(address(draws), i, stop)
            d_variance = 0.5 * d_draw * noise / sd
            d_on = d_draw * mean + d_variance * (variance + (off - on) * square) + d_kl * cost
            d_mean = d_draw + (2 * d_variance * off + d_kl * precision) * mean
            d_log_variance = d_variance * variance + 0.5 * d_kl * (variance * precision - 1)
            store_before(address(d_logits), i, stop, d_on * on * off)
            store_before(address(d_means), i, stop, d_mean * on)
            store_before(address(d_log_variances), i, stop, d_log_variance * on)
        else:
            store_before(address(draws), i, stop, on * mean + noise * sd)
            kl = on * cost - where_less(logit, 40, log1p(odds), logit) + log1p(exp(prior_logit))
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
