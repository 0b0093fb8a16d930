"""The flow of cells between states, on which the genes agree.

By ds/dt = βu − γs, a gene's unspliced level is a straight function of its spliced level, plus a lead in
proportion to ds/dt. And ds/dt is the slope of the spliced level along the flow. With each gene's line as a
nuisance, that is one linear regression for the flow, to which every gene adds a term.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import linalg
from scipy.spatial.distance import cdist

from ._states import Array, Levels

FEWEST_MOLECULES = 20
"""In each layer, for a gene to have a say."""

_FEWEST_STATES = 5
_MAX_GENES = 750  # the clearest; more cost time and add little
_CLEAR_CHANGE = 0.3  # a gene's variance between states, over that of its noise
_MISFIT = 0.1  # the relative error of the rate equation at any depth

# These were chosen on simulations, whose results change little with any of them.
_N_COMPONENTS, _N_NEIGHBOURS, _N_DIRECTIONS = 20, 4, 4
_RIDGE = 0.1  # of the slopes, as a share of the widest direction's variance
_SMOOTHING_STEPS = 4
_SPEED_SD = 0.2  # per mRNA lifetime, in units of the data's radius
_LIFETIME_SD, _LIFETIME_ROUNDS = 0.7, 2
_DEPTH_SD = 0.1  # of what a state's ratio of the two layers shares between all genes


class Geometry(NamedTuple):
    """How the states lie. Each has a few directions of its own, along which its neighbours spread."""

    smoother: Array
    """States x states: each row averages a neighbourhood."""
    slopes: Array
    """States x directions x states: from any value in the states to its slope along each direction."""
    prior: Array
    """The covariance of the flow over states and directions: neighbours move alike."""


class Flow(NamedTuple):
    """Each gene's term of the flow, as states x directions x genes."""

    geometry: Geometry
    genes: NDArray[np.integer]
    terms: Array
    """The best estimate, with each gene's own mRNA lifetime."""
    evidence: tuple[Array, Array]
    """For tests, from the regression of each layer on the other.

    A gene's quirks in one layer bias the regression on that layer, so only what both find counts. All genes have one
    lifetime here, since fitted ones would favour the genes that agree.
    """
    zscore: float
    """How well the genes agree that there is a flow at all, in the weaker regression."""


def fit_flow(spliced: Levels, unspliced: Levels, sizes: NDArray[np.integer]) -> Flow | None:
    """From each state's levels and number of cells; None if too few states or genes differ."""
    shares = sizes / sizes.sum()
    genes = _changing_genes(spliced, unspliced, shares)
    if len(sizes) < _FEWEST_STATES or len(genes) < 2:
        return None
    per_cell = sum(layer.mean * layer.depths[:, None] for layer in (spliced, unspliced))
    depths = spliced.depths + unspliced.depths
    geometry = _geometry(np.log1p(per_cell * (depths.sum() / sizes.sum() / depths)[:, None]), shares)
    spliced, unspliced = spliced.of_genes(genes), unspliced.of_genes(genes)
    forward = _Regression(unspliced, spliced, shares, geometry)
    reverse = _Regression(spliced, unspliced, shares, geometry)
    terms, lags = forward.terms(), reverse.terms()
    zscore, best = min(forward.agreement(terms), reverse.agreement(lags)), terms
    for _ in range(_LIFETIME_ROUNDS):
        best = forward.terms(forward.lifetimes(best))
    return Flow(geometry, genes, best, (terms, -lags), zscore)


def steady_ratio(response: Levels, predictor: Levels, shares: Array) -> Array:
    """Each gene's slope of one layer on the other, which the predictor's noise doesn't flatten."""
    signal, noise = _signal_and_noise(predictor, shares)
    return _covariance(response.mean, predictor.mean, shares) / np.maximum(
        signal, _CLEAR_CHANGE * noise + 1e-30
    )


def line_basis(weights: Array, levels: Array) -> Array:
    """2 x states x genes: for each gene, an orthonormal basis of the weighted straight functions of `levels`."""
    constant = _unit(weights)
    sloped = weights * levels
    return np.stack([constant, _unit(sloped - constant * (constant * sloped).sum(0))])


def off_line(values: Array, basis: Array) -> Array:
    """States x genes: what is left of weighted `values` beside each gene's line."""
    return values - sum(part * (part * values).sum(0) for part in basis)


def misfit(residuals: Array) -> Array:
    """By how many times each gene's weighted residuals exceed its noise; at least 1."""
    return np.sqrt(((residuals**2).sum(0) / (len(residuals) - 2)).clip(1))


def _unit(columns: Array) -> Array:
    return columns / np.linalg.norm(columns, axis=0).clip(1e-30)


def _covariance(first: Array, second: Array, shares: Array) -> Array:
    return shares @ (first * second) - (shares @ first) * (shares @ second)


def _signal_and_noise(levels: Levels, shares: Array) -> tuple[Array, Array]:
    noise = shares @ levels.noise(levels.mean)
    return _covariance(levels.mean, levels.mean, shares) - noise, noise


def _changing_genes(spliced: Levels, unspliced: Levels, shares: Array) -> NDArray[np.integer]:
    """Those that change most clearly, in both layers together."""
    parts = (_signal_and_noise(layer, shares) for layer in (spliced, unspliced))
    clarity = np.minimum(*(signal / noise.clip(1e-30) for signal, noise in parts))
    usable = (clarity > _CLEAR_CHANGE) & (_covariance(spliced.mean, unspliced.mean, shares) > 0)
    usable &= np.minimum(spliced.molecules(), unspliced.molecules()) >= FEWEST_MOLECULES
    genes = np.flatnonzero(usable)
    return genes[np.argsort(-clarity[genes], kind="stable")[:_MAX_GENES]]


def _geometry(expression: Array, shares: Array) -> Geometry:
    centred = expression - shares @ expression
    variances, axes = np.linalg.eigh(centred @ centred.T)
    places = (axes * np.sqrt(variances.clip(0)))[:, -_N_COMPONENTS:]
    places /= np.sqrt(shares @ (places**2).sum(1))
    distances = cdist(places, places, "sqeuclidean")
    reach = np.sqrt(np.partition(distances, _N_NEIGHBOURS, axis=1)[:, _N_NEIGHBOURS].clip(1e-12))
    affinity = np.exp(-distances / np.outer(reach, reach))
    smoother = affinity * shares / (affinity @ shares)[:, None]

    offsets = places - (smoother @ places)[:, None]
    weighted = (offsets * smoother[:, :, None]).transpose(0, 2, 1)
    spreads, directions = (part[..., -_N_DIRECTIONS:] for part in np.linalg.eigh(weighted @ offsets))
    spreads, directions = spreads.clip(1e-12)[:, :, None], directions.transpose(0, 2, 1)
    slopes = directions @ weighted / (spreads + _RIDGE * spreads[:, -1:])

    degrees = np.sqrt(affinity.sum(1))
    diffused = np.linalg.matrix_power(affinity / np.outer(degrees, degrees), _SMOOTHING_STEPS // 2)
    diffused = _unit(diffused.T).repeat(_N_DIRECTIONS, axis=1)
    arrows = (directions * np.sqrt(spreads / spreads[:, -1:])).reshape(-1, places.shape[1])
    return Geometry(smoother, slopes, _SPEED_SD**2 * (diffused.T @ diffused) * (arrows @ arrows.T))


class _Regression:
    """Of how far one layer runs ahead of the other, in the units of the `predictor`, on its slopes."""

    def __init__(self, response: Levels, predictor: Levels, shares: Array, geometry: Geometry) -> None:
        weights, self._residuals, levels, self._basis = _leads(response, predictor, shares, geometry.smoother)
        self._slopes = geometry.slopes @ levels * weights[:, None]
        # A last column per state takes up a change of all genes' ratios alike, such as more nuclear RNA.
        self._depths = (levels * weights)[:, None]
        self._is_flow = np.tile([True] * _N_DIRECTIONS + [False], len(levels))
        self._prior = np.diag(np.full(len(self._is_flow), _DEPTH_SD**2))
        self._prior[np.ix_(self._is_flow, self._is_flow)] = geometry.prior

    def terms(self, lifetimes: Array | float = 1.0) -> Array:
        """States x directions x genes: each gene's term of the flow's posterior mean."""
        design = np.concatenate([self._slopes * lifetimes, self._depths], 1)
        information = linalg.block_diag(*(design @ design.transpose(0, 2, 1)))
        for part in self._basis:
            taken = (design * part[:, None]).reshape(len(information), -1)
            information -= taken @ taken.T
        covariance = np.linalg.solve(self._prior @ information + np.eye(len(information)), self._prior)
        scores = (design * self._residuals[:, None]).reshape(len(information), -1)
        return (covariance[self._is_flow] @ scores).reshape(self._slopes.shape)

    def agreement(self, terms: Array) -> float:
        """A z-score: without a flow, one gene's term is as likely to oppose another's as to agree with it."""
        products = np.tensordot(self._slopes * self._residuals[:, None], terms, ((0, 1), (0, 1)))
        products = np.triu(products + products.T, 1)
        return float(products.sum() / max(float(np.linalg.norm(products)), 1e-30))

    def lifetimes(self, terms: Array) -> Array:
        """Each gene's lead over the typical gene's, which is its mRNA's relative lifetime: a posterior mean."""
        expected = off_line(np.einsum("mdg,md->mg", self._slopes, terms.sum(2)), self._basis)
        information, prior = (expected**2).sum(0), _LIFETIME_SD**-2
        lifetimes = (((expected * self._residuals).sum(0) + prior) / (information + prior)).clip(0)
        return lifetimes / np.average(lifetimes, weights=information + 1e-30).clip(1e-6)


def _leads(
    response: Levels, predictor: Levels, shares: Array, smoother: Array
) -> tuple[Array, Array, Array, Array]:
    """States x genes, in the predictor's units: weights, weighted leads off each gene's line, levels, and the line."""
    ratio, observed = steady_ratio(response, predictor, shares), predictor.mean
    centre, response_centre = shares @ observed, shares @ response.mean
    # Weights that followed the response's own noise would bias the leads.
    smooth = (observed + smoother @ observed) / 2
    expected = (ratio * (smooth - centre) + response_centre).clip(_MISFIT * response_centre)
    own_noise = predictor.noise(smooth)
    noise = own_noise + response.noise(expected) / ratio**2
    precision = 1 / (noise + (_MISFIT * expected / ratio) ** 2)
    leads = response.mean / ratio - observed
    leads -= (precision * leads).sum(0) / precision.sum(0)
    # This blend of the two layers has an error that is uncorrelated with the lead's.
    excess = ((precision * leads**2).sum(0) / (precision * noise).sum(0)).clip(1)
    levels = observed + own_noise / noise / excess * leads
    weights = np.sqrt(precision)
    basis = line_basis(weights, levels)
    residuals = off_line(weights * leads, basis)
    scale = misfit(residuals)
    return weights / scale, residuals / scale, levels, basis
