"""The spike-and-slab draw and its gradients, each in one kernel."""

from typing import Any

import triton
import triton.language as tl

from .. import _spike_slab as on_cpu
from ._jit import Block, kernel, ported

_LOADINGS = tl.constexpr(512)
_terms, _draw, _gradients = (ported(f) for f in (on_cpu.terms, on_cpu.draw_and_kl, on_cpu.gradients))


def run_spike_slab(*arguments: Any) -> None:
    """It takes the CPU kernel's arguments, but writes the KL divergence of each loading."""
    *inputs, backward = arguments
    size = inputs[0].numel()
    _run((triton.cdiv(size, _LOADINGS.value),), *inputs, size, backward=backward)


@kernel
def _run(
    logits: Block, means: Block, log_variances: Block, prior_logits: Block, noises: Block, slab_variance: Block,
    draws: Block, kl: Block, d_logits: Block, d_means: Block, d_log_variances: Block, size: Block,
    backward: tl.constexpr,
) -> None:  # fmt: skip
    at = tl.program_id(0) * _LOADINGS + tl.arange(0, _LOADINGS)
    inside = at < size
    logit, prior_logit = tl.load(logits + at, inside, 0.0), tl.load(prior_logits + at, inside, 0.0)
    mean, log_variance = tl.load(means + at, inside, 0.0), tl.load(log_variances + at, inside, 0.0)
    noise, precision = tl.load(noises + at, inside, 0.0), 1 / (tl.zeros_like(mean) + slab_variance)
    odds, variance, sd, cost = _terms(logit, mean, log_variance, prior_logit, precision, -tl.log(precision))
    if backward:
        d_draw, d_kl = tl.load(draws + at, inside, 0.0), tl.load(kl)
        d_logit, d_mean, d_log_variance = _gradients(
            odds, variance, sd, cost, mean, noise, precision, d_draw, d_kl
        )
        tl.store(d_logits + at, d_logit, inside)
        tl.store(d_means + at, d_mean, inside)
        tl.store(d_log_variances + at, d_log_variance, inside)
    else:
        draw, divergence = _draw(odds, sd, cost, mean, noise, logit, prior_logit)
        tl.store(draws + at, draw, inside)
        tl.store(kl + at, divergence, inside)
