"""Gibbs sampling of spike-and-slab coefficients under a Gaussian likelihood, one gene a lane.

It is checked against the exact sum over all on/off states.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.functional import pad

from ._jit import empty, inline, kernel, share, worker
from ._simd import (
    WIDTH,
    Pointer,
    Vector,
    accumulate,
    address,
    clip,
    exp,
    load,
    log,
    splat,
    sqrt,
    store,
    where_less,
)
from ._tiles import floats

_BURN_IN = 0.25


class Summary(NamedTuple):
    """Posterior expectations, each genes x components x topics."""

    pip: torch.Tensor
    effect: torch.Tensor
    """The coefficient's mean, counting it as zero when off."""
    sd: torch.Tensor


def gibbs(
    precision: torch.Tensor,
    linear: torch.Tensor,
    start: torch.Tensor,
    prior_logit: torch.Tensor,
    slab_variance: torch.Tensor,
    spike_variance: torch.Tensor,
    n_sweeps: int,
) -> Summary:
    """Infer each gene's coefficients, given the log-likelihood `linear @ w - w @ precision @ w / 2`.

    There are one or two components. A topic's two coefficients often explain the same counts, so their four
    on/off states are drawn together. The spike is a narrow normal, whose variance is genes x components;
    `start` and the prior's other parts are genes x components x topics.
    """
    n_genes, n_components, n_topics = prior_logit.shape
    slope = linear - (precision @ start.reshape(n_genes, -1, 1))[:, :, 0]
    inputs = [
        _in_lanes(tensor) for tensor in (precision, slope, start, prior_logit, slab_variance, spike_variance)
    ]
    # All genes share the random numbers, so that a gene's result doesn't depend on its place.
    rng = np.random.default_rng(0)
    normals, uniforms = (
        rng.standard_normal((n_sweeps, n_topics, 2), np.float32),
        rng.random((n_sweeps, n_topics), np.float32),
    )
    sums = empty(len(inputs[0]), n_components, n_topics, 3, WIDTH).zero_()
    n_skipped = int(_BURN_IN * n_sweeps)
    _sample(*inputs, normals, uniforms, n_skipped, sums)
    means = sums.permute(3, 0, 4, 1, 2).flatten(1, 2)[:, :n_genes] / (n_sweeps - n_skipped)
    pip, effect, square = means
    return Summary(pip.clamp(0, 1), effect, (square - effect.square()).clamp_min(0).sqrt())


def _in_lanes(tensor: torch.Tensor) -> torch.Tensor:
    """From genes x anything to tiles x anything x lanes. What the spare lanes compute is dropped."""
    flat = tensor.flatten(1)
    if extra := -len(flat) % WIDTH:
        flat = pad(flat, (0, 0, 0, extra))
    return flat.reshape(-1, WIDTH, flat.shape[1]).mT.clone(memory_format=torch.contiguous_format)


# What is kept of each on/off state of a topic, as offsets into the scratch memory.
_WEIGHT, _MEAN, _SQUARE, _DRAW, _STATE = (WIDTH * place for place in (0, 1, 3, 5, 7))


@inline
def _weigh_state(
    out: Pointer, at: int, block: tuple[Vector, ...], first: Vector, second: Vector, noise: Any
) -> Vector:
    """Store the moments and a draw of two coefficients with the prior variances given; return the log evidence."""
    a, b, c, r, s = block
    c = c + 1 / second
    v1 = 1 / (a + 1 / first - b * b / c)
    m1 = v1 * (r - b * s / c)
    m2 = (s - b * m1) / c
    draw = m1 + sqrt(v1) * noise[0]
    store(out, at + _MEAN, m1)
    store(out, at + _MEAN + WIDTH, m2)
    store(out, at + _SQUARE, m1 * m1 + v1)
    store(out, at + _SQUARE + WIDTH, m2 * m2 + (1 + b * b * v1 / c) / c)
    store(out, at + _DRAW, draw)
    store(out, at + _DRAW + WIDTH, (s - b * draw + sqrt(c) * noise[1]) / c)
    return 0.5 * (m1 * r + m2 * s + log(v1 / (c * first * second)))


@worker
def _sample_tile(
    precision: Any, slope: Any, draw: Any, prior_logit: Any, slab_variance: Any,
    spike_variance: Any,
    normals: Any, uniforms: Any, n_skipped: int, sums: Any,
) -> None:  # fmt: skip
    n_sweeps, n_topics = uniforms.shape
    size, n_components = len(slope), len(spike_variance)
    paired, n_states = n_components - 1, 2 * n_components
    # `draw`, and the log-likelihood's `slope` there, are updated in place.
    matrix, slopes, priors, out = address(precision), address(slope), address(prior_logit), address(sums)
    memory = floats(n_states * _STATE)
    scratch, draws, slabs = address(memory), address(draw), address(slab_variance)
    spike1 = load(address(spike_variance), 0)
    spike2 = load(address(spike_variance), paired * WIDTH)
    for sweep in range(n_sweeps):
        for topic in range(n_topics):
            # A lone component is paired with one about which the data says nothing.
            i, j = topic * WIDTH, (topic + paired * n_topics) * WIDTH
            a, b, c = (
                load(matrix, i * size + i),
                paired * load(matrix, i * size + j),
                paired * load(matrix, j * size + j),
            )
            old1, old2 = load(draws, i), load(draws, j)
            block = (
                a,
                b,
                c,
                load(slopes, i) + a * old1 + b * old2,
                paired * load(slopes, j) + b * old1 + c * old2,
            )
            best, weights = splat(-3e38), splat(0)
            for state in range(n_states):
                on1, on2 = state & 1, state >> 1
                fit = _weigh_state(
                    scratch,
                    state * _STATE,
                    block,
                    load(slabs, i) if on1 else spike1,
                    load(slabs, j) if on2 else spike2,
                    normals[sweep, topic],
                )
                fit += on1 * load(priors, i) + on2 * load(priors, j)
                store(scratch, state * _STATE + _WEIGHT, fit)
                best = where_less(best, fit, fit, best)
            for at in range(_WEIGHT, n_states * _STATE, _STATE):
                store(scratch, at, exp(clip(load(scratch, at) - best, -40.0, 0.0)))
                weights += load(scratch, at)
            for component in range(n_components):
                new, below, row = splat(0), splat(0), (topic + component * n_topics) * WIDTH
                for state in range(n_states):
                    at = state * _STATE + component * WIDTH
                    chance = load(scratch, state * _STATE + _WEIGHT) / weights
                    new = where_less(uniforms[sweep, topic], below, new, load(scratch, at + _DRAW))
                    below += chance
                    # Averaging over the states, not the draws, takes most of the noise out.
                    if sweep >= n_skipped and state >> component & 1:
                        accumulate(out, 3 * row, chance)
                        accumulate(out, 3 * row + WIDTH, chance * load(scratch, at + _MEAN))
                        accumulate(out, 3 * row + 2 * WIDTH, chance * load(scratch, at + _SQUARE))
                change = load(draws, row) - new
                store(draws, row, new)
                for k in range(0, size * WIDTH, WIDTH):
                    accumulate(slopes, k, change * load(matrix, row * size + k))


@kernel
def _sample(
    thread: int, n_threads: int, precision: Any, slope: Any, draw: Any, prior_logit: Any, slab_variance: Any,
    spike_variance: Any,
    normals: Any, uniforms: Any, n_skipped: int, sums: Any,
) -> None:  # fmt: skip
    first, last = share(len(sums), thread, n_threads)
    for tile in range(first, last):
        _sample_tile(
            precision[tile], slope[tile], draw[tile], prior_logit[tile], slab_variance[tile],
            spike_variance[tile],
            normals, uniforms, n_skipped, sums[tile],
        )  # fmt: skip
