"""Spliced and unspliced counts from the rate equations of splicing, which no topic model generated."""

import numpy as np
import pandas as pd
from anndata import AnnData
from numpy.typing import NDArray
from scipy.special import exprel

from .._keys import SPLICED, UNSPLICED
from ._sampling import sparse_negative_binomial

_FORK = 0.4
_SWITCHES_A_GENE = 2
_CHANGING_SHARE = 0.5
_DISPERSION = 0.1


def simulate_kinetics(
    n_cells: int = 2000,
    n_genes: int = 500,
    n_branches: int = 2,
    *,
    seed: int = 0,
    depth: tuple[float, float] = (2000, 500),
    half_life: float = 0.05,
    rate_sd: float = 0.5,
    background: float = 0.1,
) -> AnnData:
    """Simulate differentiating cells with a known RNA velocity.

    Cells are spread evenly over a time from 0 to 1, and their path forks at 0.4. Half of the genes change
    their rate of transcription α twice on each path. RNA follows du/dt = α − βu and ds/dt = βu − γs, and
    counts are negative binomial.

    Parameters
    ----------
    n_cells, n_genes, n_branches
        The size of the data, and the number of paths after the fork.
    seed
        Fixes the result.
    depth
        Mean spliced and unspliced molecules per cell.
    half_life
        That of a typical gene's spliced RNA; unspliced RNA lasts a third as long. Near 0, every cell is at
        steady state and the data holds no direction.
    rate_sd
        Standard deviation of the genes' log β and log γ.
    background
        The typical share of a gene's reads in each layer that come whatever the cell's state, as ambient RNA
        and stray intronic reads do.

    Returns
    -------
    Sparse float32 layers `spliced` and `unspliced`, and a copy of the former in `X`. The truth is in
    `obs["time"]`, `obs["branch"]`, and the dense layers `true_spliced` (expected counts) and `true_velocity`
    (their derivative in time).
    """
    if min(n_cells, n_genes, n_branches) < 1:
        raise ValueError("n_cells, n_genes and n_branches must be at least 1.")
    if np.shape(depth) != (2,) or not all(0 < value < np.inf for value in (*depth, half_life)):
        raise ValueError("depth must be a (spliced, unspliced) pair; it and half_life must be positive.")
    if not (rate_sd >= 0 and background >= 0):
        raise ValueError("rate_sd and background must not be negative.")

    rng = np.random.default_rng(seed)
    gamma, beta = np.log(2) / half_life * np.array([[1], [3]]) * rng.lognormal(0, rate_sd, (2, n_genes))
    shape = (n_branches, _SWITCHES_A_GENE, n_genes)
    # Some switches come before time 0, so that the first cells are already moving.
    switches = np.sort(rng.uniform(-0.1, 1, shape[1:]), axis=0)
    log_changes = rng.normal(0, 2, shape) * (rng.random(n_genes) < _CHANGING_SHARE)
    log_changes = np.where(switches < _FORK, log_changes[0], log_changes)
    first_rate = rng.lognormal(0, 1.2, n_genes)
    steps = first_rate * np.diff(np.exp(log_changes), axis=1, prepend=1)

    time, branch = rng.random(n_cells), rng.integers(n_branches, size=n_cells)
    unspliced, spliced = (np.tile(first_rate / rate, (n_cells, 1)) for rate in (beta, gamma))
    for number, switch in enumerate(switches):
        responses = _step_response(np.maximum(time[:, None] - switch, 0), beta, gamma)
        for amount, response in zip((unspliced, spliced), responses, strict=True):
            amount += steps[branch, number] * response

    seen = [
        amount + background * rng.lognormal(0, 1, n_genes) * amount.mean(0) for amount in (spliced, unspliced)
    ]
    scales = np.array(depth) * n_cells / [amount.sum() for amount in seen]
    layers = {
        name: sparse_negative_binomial(
            rng, np.full(amount.shape, 1 / _DISPERSION), scale * amount * _DISPERSION
        )
        for name, amount, scale in zip((SPLICED, UNSPLICED), seen, scales, strict=True)
    }
    truth = {"true_spliced": spliced, "true_velocity": beta * unspliced - gamma * spliced}
    obs = {"time": time, "branch": pd.Categorical.from_codes(branch, list(range(n_branches)))}
    return AnnData(
        layers[SPLICED].copy(),
        obs=pd.DataFrame(obs, index=[f"cell_{cell}" for cell in range(n_cells)]),
        var=pd.DataFrame(index=[f"gene_{gene}" for gene in range(n_genes)]),
        layers=layers | {name: (scales[0] * values).astype(np.float32) for name, values in truth.items()},
    )


def _step_response(
    elapsed: NDArray[np.float64], beta: NDArray[np.float64], gamma: NDArray[np.float64]
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The unspliced and spliced RNA made since transcription rose by 1."""
    # (e^−γt − e^−βt) / (β − γ), in a form that holds where the two rates are equal.
    lag = elapsed * np.exp(-np.minimum(beta, gamma) * elapsed) * exprel(-np.abs(beta - gamma) * elapsed)
    return -np.expm1(-beta * elapsed) / beta, -np.expm1(-gamma * elapsed) / gamma - lag
