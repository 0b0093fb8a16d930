"""`minimise`, for logits whose log-likelihood is quadratic in their mixtures. It takes one cell a lane."""

from typing import Any, NamedTuple

import numpy as np
import torch

from ._jit import empty, inline, kernel, share, worker
from ._lbfgs import MAX_MOVE, TOLERANCE, dot
from ._simd import (
    WIDTH,
    Pointer,
    Vector,
    address,
    clip,
    dot_by_lane,
    exp,
    load,
    log1p,
    splat,
    store,
    where_less,
)
from ._tiles import floats


class Quadratic(NamedTuple):
    """Each cell's log-likelihood, expanded around the mixtures `centre`."""

    centre: torch.Tensor
    slope: torch.Tensor
    information: torch.Tensor

    def __call__(self, theta: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Its gain over the value at `centre`, and its slope."""
        step = theta - self.centre
        slope = self.slope - (step[:, None] @ self.information)[:, 0]
        return dot(step, self.slope + slope)[:, 0] / 2, slope


class Link(NamedTuple):
    """Normal logits. The types' give a softmax, and a program's softplus is scaled by `types @ hosts`."""

    is_program: Any
    hosts: Any
    centre: Any
    precision: float


def minimise_quadratic(
    quadratic: Quadratic, link: Link, z: torch.Tensor, variance: torch.Tensor, n_evaluations: int
) -> torch.Tensor:
    """What `minimise` gives for that negative log posterior, on float32 tensors."""
    # The problems are tiny, so a GPU would spend longer on launching their steps than on this round trip.
    out, problem = empty(*z.shape), [tensor.cpu() for tensor in quadratic]
    is_program, hosts, centre = (tensor.detach().cpu().contiguous().numpy() for tensor in link[:3])
    link = Link(is_program, hosts, centre, link.precision)
    _minimise(*problem, link, z.cpu(), variance.cpu(), n_evaluations, out)
    return out.to(z.device)


@inline
def _larger(a: Vector, b: Vector) -> Vector:
    return where_less(a, b, b, a)


@inline
def _smaller(a: Vector, b: Vector) -> Vector:
    return where_less(a, b, a, b)


@inline
def _size(a: Vector) -> Vector:
    return _larger(a, 0 - a)


@worker
def _add(out: Pointer, a: Pointer, factor: Vector, b: Pointer, n: int) -> None:
    for at in range(0, n, WIDTH):
        store(out, at, load(a, at) + factor * load(b, at))


@worker
def _into_lanes(source: Any, first: int, n_cells: int, out: Any) -> None:
    """Spare lanes repeat the last cell."""
    n = source.size // len(source)
    values, lanes = address(source), address(out)
    for block in range(0, n, WIDTH):
        for lane in range(WIDTH):
            start = (first + min(lane, n_cells - 1)) * n
            for i in range(block, min(block + WIDTH, n)):
                lanes[i * WIDTH + lane] = values[start + i]


@worker
def _evaluate(z: Pointer, gradient: Pointer, link: Link, work: Any, information: Pointer) -> Vector:
    """The negative log posterior. `work` starts with the quadratic's centre and slope."""
    is_program, hosts, n_topics = link.is_program, address(link.hosts), len(link.hosts)
    centre, slope, types, step = address(work[0]), address(work[1]), address(work[2]), address(work[3])
    new_slope, softplus, rise = address(work[4]), address(work[5]), address(work[6])
    n, top, total, value = n_topics * WIDTH, splat(-np.inf), splat(0), splat(0)
    for k in range(n_topics):
        if not is_program[k]:
            top = _larger(top, load(z, k * WIDTH))
    for k in range(n_topics):
        odds = splat(0) if is_program[k] else exp(clip(load(z, k * WIDTH) - top, -40.0, 0.0))
        store(types, k * WIDTH, odds)
        total += odds
    for at in range(0, n, WIDTH):
        store(types, at, load(types, at) / total)
    for k in range(n_topics):
        theta, logit = load(types, k * WIDTH), load(z, k * WIDTH)
        if is_program[k]:
            hosted, odds = splat(0), exp(clip(logit, -40.0, 20.0))
            for j in range(n_topics):
                hosted += hosts[j * n_topics + k] * load(types, j * WIDTH)
            store(softplus, k * WIDTH, where_less(logit, 20, log1p(odds), logit))
            store(rise, k * WIDTH, hosted * odds / (1 + odds))
            theta = hosted * load(softplus, k * WIDTH)
        store(step, k * WIDTH, theta - load(centre, k * WIDTH))
    for k in range(n_topics):
        own = load(slope, k * WIDTH)
        for at in range(0, n, WIDTH):
            own -= load(information, k * n + at) * load(step, at)
        store(new_slope, k * WIDTH, own)
        value -= 0.5 * load(step, k * WIDTH) * (own + load(slope, k * WIDTH))
    for k in range(n_topics):
        if is_program[k]:
            pull = load(new_slope, k * WIDTH) * load(softplus, k * WIDTH)
            for j in range(n_topics):
                store(new_slope, j * WIDTH, load(new_slope, j * WIDTH) + hosts[j * n_topics + k] * pull)
    mean = dot_by_lane(types, new_slope, n)
    for k in range(n_topics):
        own, away = load(new_slope, k * WIDTH), load(z, k * WIDTH) - link.centre[k]
        own = own * load(rise, k * WIDTH) if is_program[k] else (own - mean) * load(types, k * WIDTH)
        store(gradient, k * WIDTH, link.precision * away - own)
        value += 0.5 * link.precision * away * away
    return value


@worker
def _descend(state: Any, history: Any, link: Link, work: Any, information: Pointer) -> None:
    """The steps of `minimise`. `state` starts with the logits and the variances."""
    z, variance, gradient = address(state[0]), address(state[1]), address(state[2])
    new_z, new_gradient, n = address(state[3]), address(state[4]), state.shape[1]
    inverse_curvatures, weights = floats(len(history) * WIDTH), floats(len(history) * WIDTH)
    value, scale, trust = _evaluate(z, gradient, link, work, information), splat(0.5), splat(1)
    for turn in range(len(history)):
        step, change, longest = address(history[turn, 0]), address(history[turn, 1]), splat(0)
        _add(step, gradient, splat(0), gradient, n)
        for past in range(turn - 1, -1, -1):
            weight = load(address(inverse_curvatures), past * WIDTH) * dot_by_lane(
                address(history[past, 0]), step, n
            )
            store(address(weights), past * WIDTH, weight)
            _add(step, step, 0 - weight, address(history[past, 1]), n)
        for at in range(0, n, WIDTH):
            store(step, at, scale * load(variance, at) * load(step, at))
        for past in range(turn):
            back = load(address(inverse_curvatures), past * WIDTH) * dot_by_lane(
                address(history[past, 1]), step, n
            )
            _add(step, step, load(address(weights), past * WIDTH) - back, address(history[past, 0]), n)
        for at in range(0, n, WIDTH):
            longest = _larger(longest, _size(load(step, at)))
        factor = 0 - trust / _larger(longest / MAX_MOVE, splat(1))
        for at in range(0, n, WIDTH):
            store(step, at, factor * load(step, at))
        _add(new_z, z, splat(1), step, n)
        new_value = _evaluate(new_z, new_gradient, link, work, information)
        _add(change, new_gradient, splat(-1), gradient, n)
        length = dot_by_lane(step, step, n)
        lack = (0.2 * length - dot_by_lane(step, change, n)) / _larger(length, splat(1e-20))
        _add(change, change, _larger(lack, splat(0)), step, n)
        curvature, spread = dot_by_lane(step, change, n) + 1e-8, splat(1e-8)
        store(address(inverse_curvatures), turn * WIDTH, 1 / curvature)
        limit = value + TOLERANCE + 1e-6 * _size(value)
        for at in range(0, n, WIDTH):
            spread += load(variance, at) * load(change, at) * load(change, at)
            store(z, at, where_less(new_value, limit, load(new_z, at), load(z, at)))
            store(gradient, at, where_less(new_value, limit, load(new_gradient, at), load(gradient, at)))
        scale = _smaller(curvature / spread, splat(4))
        trust = where_less(new_value, limit, _smaller(2 * trust, splat(1)), trust / 2)
        value = where_less(new_value, limit, new_value, value)


@kernel
def _minimise(
    thread: int, n_threads: int, centre: Any, slope: Any, information: Any, link: Link, z: Any, variance: Any,
    n_evaluations: int, out: Any,
) -> None:  # fmt: skip
    n_topics, n = z.shape[1], z.shape[1] * WIDTH
    state, work, matrices = floats(5 * n).reshape(5, n), floats(7 * n).reshape(7, n), floats(n_topics * n)
    history = floats((n_evaluations - 1) * 2 * n).reshape(n_evaluations - 1, 2, n)
    start, stop = share(len(z), thread, n_threads)
    for first in range(start, stop, WIDTH):
        n_cells = min(WIDTH, stop - first)
        for source, lanes in ((z, state[0]), (variance, state[1]), (centre, work[0]), (slope, work[1])):
            _into_lanes(source, first, n_cells, lanes)
        _into_lanes(information, first, n_cells, matrices)
        _descend(state, history, link, work, address(matrices))
        for lane in range(n_cells):
            for topic in range(n_topics):
                out[first + lane, topic] = state[0, topic * WIDTH + lane]
