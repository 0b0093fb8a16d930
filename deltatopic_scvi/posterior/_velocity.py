"""Each gene's RNA velocity in each cell state, with its error: the slope of its spliced level along the flow."""

import numpy as np
import torch
from scipy import sparse
from scipy.special import expit

from .._keys import SPLICED, UNSPLICED
from ..data import Cells, Minibatch
from ..module import TopicModule
from ..stats import (
    CELLS_FOR_STATES,
    SURE_ZSCORE,
    Flow,
    Levels,
    find_states,
    fit_flow,
    line_basis,
    misfit,
    off_line,
    pool_states,
    state_zscores,
    steady_ratio,
)
from ._results import Dynamics

_RESTING_ZSCORE = 2.0
"""A state whose flow is less clear has none of its own. Stream plots scale every arrow up, however faint."""

_TRACE = 1e-3
"""scVelo gives NaN for a cell without any velocity. So a resting state keeps this much of its neighbours' flow."""

_HALF_SUPPORT_MOLECULES = 100
"""With this many unspliced molecules a gene's ratio at rest is known to 10%, which is about the size of a lead."""

_MOST_VALUES_TO_REFINE = 3_000_000  # cells x genes, which take 0.2 s
_LEAST_RATIO = 0.1  # of the ratio of a gene's totals: the slope when its unspliced reads look like background


@torch.no_grad()
def fit_dynamics(module: TopicModule, cells: Cells) -> Dynamics:
    """Pool a sample of the cells into states, and estimate the velocity in each."""
    sample = cells.read(cells.sample(cells.rows(), CELLS_FOR_STATES, np.random.default_rng(0)))
    whole = (sample.counts[SPLICED].totals * sample.counts[UNSPLICED].totals > 0).numpy()
    if whole.any() and not whole.all():
        sample = sample.take(np.flatnonzero(whole))
    # Refining makes the states sharper, which is worth its time in a small data set alone.
    refine = len(sample) * module.decoder_of(SPLICED).n_features <= _MOST_VALUES_TO_REFINE
    theta = module.mixtures(sample.to(module.device), module.weights()[0], refine=refine)
    centres, codes = find_states(theta.cpu().numpy())
    spliced, unspliced = (
        pool_states(_batch_free_counts(module, sample, layer), codes) for layer in (SPLICED, UNSPLICED)
    )
    sizes = np.bincount(codes)
    if flow := fit_flow(spliced, unspliced, sizes):
        estimates = _follow(flow, spliced, unspliced, sizes / sizes.sum())
    else:
        nothing = np.zeros_like(spliced.mean)
        estimates = {"spliced": spliced.mean, "velocity": nothing, "sd": nothing}
        estimates |= {"support": nothing[0], "agreement": nothing[0]}
    estimates |= {"centres": centres, "sizes": sizes, "molecules": unspliced.molecules()}
    return Dynamics(**{name: torch.tensor(values, dtype=torch.float32) for name, values in estimates.items()})


def _batch_free_counts(module: TopicModule, cells: Minibatch, layer: str) -> sparse.csr_matrix:
    """A layer's counts over what the cell's batch and covariates multiply them by."""
    decoder, counts = module.decoder_of(layer), cells.counts[layer].to_scipy()
    if module.n_batches == 1 and not len(decoder.covariate_weights):
        return counts
    bias = decoder.layer_bias(layer).cpu()
    offsets = bias - bias.mean(0)
    effects = decoder.covariate_weights[:, decoder.layers.index(layer)].cpu()
    values = counts.data.copy()
    for cell, (first, last) in enumerate(zip(counts.indptr[:-1], counts.indptr[1:], strict=True)):
        log_factors = (offsets[cells.batch[cell]] + cells.covariates[cell] @ effects).numpy()
        values[first:last] *= np.exp(-log_factors[counts.indices[first:last]])
    return sparse.csr_matrix((values, counts.indices, counts.indptr), counts.shape)


def _follow(flow: Flow, spliced: Levels, unspliced: Levels, shares: np.ndarray) -> dict[str, np.ndarray]:
    """The fields of `Dynamics` that come from the flow."""
    smoother, slopes, _, prior = flow.geometry
    level = smoother @ spliced.mean
    # The spread of the genes' terms is the flow's error, whatever the counts' noise is like.
    mean, covariance = flow.terms.sum(2), flow.terms @ flow.terms.transpose(0, 2, 1)
    zscores = state_zscores(*flow.evidence).clip(_RESTING_ZSCORE)
    dropped = mean * (_RESTING_ZSCORE / zscores[:, None]) ** 4
    mean, covariance = mean - dropped, covariance + dropped[:, :, None] * dropped[:, None]
    along = np.einsum("md,mdj->mj", mean, slopes)
    gradients = np.tensordot(slopes, spliced.mean, 1)  # as one product, where `@` would take one per state
    velocity = along @ spliced.mean
    counting = along**2 @ spliced.noise((spliced.mean + level) / 2)
    variance = counting + (gradients * (covariance @ gradients)).sum(1)
    # Most genes are at rest in most states, so this falls off faster than under a normal prior.
    velocity *= _kept(np.square(velocity**2), variance**2)

    information, agreement = _own_evidence(velocity, spliced, unspliced, shares, smoother)
    probability = expit(flow.zscore - SURE_ZSCORE)
    counted = _kept(unspliced.molecules(), _HALF_SUPPORT_MOLECULES)
    support = probability * _kept(information, 1) * counted
    # What was shrunk away may be real, so it counts towards the error.
    error = probability * (variance + ((1 - support) * velocity) ** 2)
    error += (1 - probability) * (support * velocity) ** 2
    # Far from any clear flow, only a state's own doubtful one is left.
    onward = (prior @ mean.ravel()).reshape(mean.shape) + _TRACE * dropped
    trace = _TRACE * counted * np.einsum("md,mdg->mg", onward, gradients)
    estimates = {"spliced": level, "velocity": support * velocity + trace, "sd": np.sqrt(error)}
    return estimates | {"support": support, "agreement": agreement}


def _kept(signal: np.ndarray, noise: np.ndarray | float) -> np.ndarray:
    """The share of an estimate that its posterior mean keeps, under a normal prior with the variance `signal`."""
    return signal / (signal + noise + 1e-300)


def _own_evidence(
    velocity: np.ndarray, spliced: Levels, unspliced: Levels, shares: np.ndarray, smoother: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each gene, how clearly its unspliced counts could show `velocity` (z²), and how clearly they do (z)."""
    overall = (shares @ unspliced.mean) / (shares @ spliced.mean).clip(1e-30)
    ratio = steady_ratio(unspliced, spliced, shares).clip(_LEAST_RATIO * overall, overall)
    weights = 1 / np.sqrt(unspliced.noise((unspliced.mean + smoother @ unspliced.mean) / 2).clip(1e-30))
    lead, basis = weights * ratio * velocity, line_basis(weights, spliced.mean)
    information = (lead**2).sum(0)
    lead, residuals = off_line(lead, basis), off_line(weights * unspliced.mean, basis)
    errors = np.linalg.norm(lead, axis=0).clip(1e-30) * misfit(residuals)
    return information, (lead * residuals).sum(0) / errors
