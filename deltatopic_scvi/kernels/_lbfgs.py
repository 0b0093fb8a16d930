"""L-BFGS on many small problems at once, in plain torch."""

from collections.abc import Callable

import torch

MAX_MOVE = 1.5
TOLERANCE = 0.1
"""A step is undone only if it is clearly worse, so that rounding never decides a cell's path."""

Objective = Callable[[torch.Tensor], tuple[torch.Tensor, torch.Tensor]]


def minimise(
    objective: Objective, z: torch.Tensor, variance: torch.Tensor, n_evaluations: int
) -> torch.Tensor:
    """A fixed number of L-BFGS steps on every row of `z`, each row on its own.

    `objective` gives each row's value and gradient, and `variance` guesses the inverse Hessian's diagonal.
    """
    value, gradient = objective(z)
    history: list[tuple[torch.Tensor, torch.Tensor, torch.Tensor]] = []
    scale, trust = torch.full_like(z[:, :1], 0.5), torch.ones_like(z[:, :1])
    for _ in range(n_evaluations - 1):
        step = -_solve(history, scale * variance, gradient)
        step *= trust / (step.abs().amax(1, keepdim=True) / MAX_MOVE).clamp_min(1)
        new_value, new_gradient = objective(z + step)
        change = new_gradient - gradient
        # Powell's damping keeps the curvature positive where the objective isn't convex.
        floor = 0.2 * dot(step, step)
        change += step * ((floor - dot(step, change)) / dot(step, step).clamp_min(1e-20)).clamp_min(0)
        curvature = dot(step, change) + 1e-8
        history.append((step, change, 1 / curvature))
        scale = (curvature / (dot(change, variance * change) + 1e-8)).clamp_max(4)
        accepted = new_value < value + TOLERANCE + 1e-6 * value.abs()
        value, accepted = torch.where(accepted, new_value, value), accepted[:, None]
        z, gradient = torch.where(accepted, z + step, z), torch.where(accepted, new_gradient, gradient)
        trust = torch.where(accepted, (2 * trust).clamp_max(1), trust / 2)
    return z


def dot(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Of each pair of rows, as a column."""
    return (a * b).sum(1, keepdim=True)


def _solve(
    history: list[tuple[torch.Tensor, torch.Tensor, torch.Tensor]],
    diagonal: torch.Tensor,
    vector: torch.Tensor,
) -> torch.Tensor:
    """The two-loop recursion: the estimated inverse Hessian times `vector`."""
    weights = []
    for step, change, inverse_curvature in reversed(history):
        weights.append(inverse_curvature * dot(step, vector))
        vector = vector - weights[-1] * change
    vector = diagonal * vector
    for step, change, inverse_curvature in history:
        vector = vector + (weights.pop() - inverse_curvature * dot(change, vector)) * step
    return vector
