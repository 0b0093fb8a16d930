"""`minimise`, for logits whose log-likelihood is quadratic in their mixtures. It takes one cell a program."""

import torch
import triton
import triton.language as tl

from .. import _lbfgs
from .._quadratic import Link, Quadratic
from ._jit import Block, clip, kernel, log1p

_MAX_MOVE, _TOLERANCE = tl.constexpr(_lbfgs.MAX_MOVE), tl.constexpr(_lbfgs.TOLERANCE)


def minimise_quadratic(
    quadratic: Quadratic, link: Link, z: torch.Tensor, variance: torch.Tensor, n_evaluations: int
) -> torch.Tensor:
    """What `minimise` gives for that negative log posterior."""
    out, size = z.new_empty(z.shape), max(triton.next_power_of_2(z.shape[1]), 32)
    history, slots = (
        z.new_empty(len(z), n_evaluations - 1, 2, size),
        max(triton.next_power_of_2(n_evaluations), 32),
    )
    _minimise(
        (len(z),), *quadratic, *link, z, variance, history, out, z.shape[1], n_evaluations - 1,
        size=size, slots=slots, num_warps=min(size**2 // 1024, 8),
    )  # fmt: skip
    return out


@triton.jit
def _evaluate(z: Block, quadratic: Block, link: Block) -> tuple[Block, Block]:
    """The negative log posterior and its gradient."""
    centre, slope, information = quadratic
    is_type, hosts, prior_centre, precision = link
    top = tl.max(tl.where(is_type, z, -float("inf")))
    types = tl.where(is_type, tl.exp(clip(z - top, -40.0, 0.0)), 0.0)
    types /= tl.sum(types)
    hosted, odds = tl.sum(types[:, None] * hosts, 0), tl.exp(clip(z, -40.0, 20.0))
    softplus = tl.where(z < 20, log1p(odds), z)
    step, away = types + hosted * softplus - centre, z - prior_centre
    own = slope - tl.sum(step[:, None] * information, 0)
    of_types = own + tl.sum(hosts * (own * softplus)[None, :], 1)
    gradient = types * (of_types - tl.sum(types * of_types)) + own * hosted * odds / (1 + odds)
    return 0.5 * tl.sum(precision * away * away - step * (own + slope)), precision * away - gradient


@triton.jit
def _direction(
    gradient: Block, diagonal: Block, history: Block, inverse_curvatures: Block, n_past: Block, size: tl.constexpr
) -> Block:  # fmt: skip
    """The two-loop recursion."""
    slot, weights = tl.arange(0, inverse_curvatures.shape[0]), tl.zeros_like(inverse_curvatures)
    for back in range(n_past):
        past = n_past - 1 - back
        weight = tl.where(
            slot == past, inverse_curvatures * tl.sum(tl.load(history + 2 * past * size) * gradient), 0.0
        )
        gradient -= tl.sum(weight) * tl.load(history + (2 * past + 1) * size)
        weights += weight
    gradient *= diagonal
    for past in range(n_past):
        left = weights - inverse_curvatures * tl.sum(tl.load(history + (2 * past + 1) * size) * gradient)
        gradient += tl.sum(tl.where(slot == past, left, 0.0)) * tl.load(history + 2 * past * size)
    return -gradient


@kernel
def _minimise(
    centres: Block, slopes: Block, informations: Block, is_program: Block, hosts: Block, prior_centre: Block,
    precision: Block, logits: Block, variances: Block, histories: Block, out: Block, n_topics: Block, n_steps: Block,
    size: tl.constexpr, slots: tl.constexpr,
) -> None:  # fmt: skip
    cell, topic = tl.program_id(0).to(tl.int64), tl.arange(0, size)
    row, inside = cell * n_topics + topic, topic < n_topics
    pair, both = topic[:, None] * n_topics + topic[None, :], inside[:, None] & inside[None, :]
    quadratic = (
        tl.load(centres + row, inside, 0.0),
        tl.load(slopes + row, inside, 0.0),
        tl.load(informations + cell * n_topics * n_topics + pair, both, 0.0),
    )
    link = (
        tl.load(is_program + topic, inside, 1) == 0,
        tl.load(hosts + pair, both, 0.0),
        tl.load(prior_centre + topic, inside, 0.0),
        precision,
    )
    z, variance = tl.load(logits + row, inside, 0.0), tl.load(variances + row, inside, 0.0)
    history, inverse_curvatures = (
        histories + cell * n_steps * 2 * size + topic,
        tl.zeros((slots,), tl.float32),
    )
    value, gradient = _evaluate(z, quadratic, link)
    scale, trust = tl.full((), 0.5, tl.float32), tl.full((), 1.0, tl.float32)
    for turn in range(n_steps):
        step = _direction(gradient, scale * variance, history, inverse_curvatures, turn, size)
        step *= trust / tl.maximum(tl.max(tl.abs(step)) / _MAX_MOVE, 1.0)
        new_value, new_gradient = _evaluate(z + step, quadratic, link)
        change, length = new_gradient - gradient, tl.sum(step * step)
        change += step * tl.maximum((0.2 * length - tl.sum(step * change)) / tl.maximum(length, 1e-20), 0.0)
        curvature = tl.sum(step * change) + 1e-8
        tl.store(history + 2 * turn * size, step)
        tl.store(history + (2 * turn + 1) * size, change)
        tl.debug_barrier()  # other threads may read them
        inverse_curvatures = tl.where(tl.arange(0, slots) == turn, 1 / curvature, inverse_curvatures)
        scale = tl.minimum(curvature / (tl.sum(variance * change * change) + 1e-8), 4.0)
        accepted = new_value < value + _TOLERANCE + 1e-6 * tl.abs(value)
        z, gradient = tl.where(accepted, z + step, z), tl.where(accepted, new_gradient, gradient)
        value, trust = (
            tl.where(accepted, new_value, value),
            tl.where(accepted, tl.minimum(2 * trust, 1.0), trust / 2),
        )
    tl.store(out + row, z, inside)
