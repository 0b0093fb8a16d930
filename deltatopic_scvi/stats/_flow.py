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
"""In each layer, for a gene to have a say. A ratio of fewer is off by a fifth or more."""

SURE_ZSCORE = 4.0
"""Of the genes' agreement on a flow. Simulated cells at rest seldom reach it."""

_FEWEST_STATES = 5
_MAX_GENES = 750  # the clearest; more cost time and add little
_CLEAR_CHANGE = 0.3  # a gene's variance between states, over that of its noise
_MISFIT = 0.1  # the relative error of the rate equation at any depth

# These were chosen on simulations, whose results change little with any of them.
_N_COMPONENTS, _N_NEIGHBOURS, _N_DIRECTIONS = 20, 4, 4
_RIDGE = 0.1  # of the slopes, as a share of the widest direction's variance
_SMOOTHING_STEPS = 4
_SPEED_SD = 0.2  # per mRNA lifetime, in units of the data's radius
_LIFETIME_SD = 0.7
_DEPTH_SD = 0.1  # of what a state's ratio of the two layers shares between all genes


class Geometry(NamedTuple):
    """How the states lie. Each has a few directions of its own, along which its neighbours spread."""

    smoother: Array
    """States x states: each row averages a neighbourhood."""
    slopes: Array
    """States x directions x states: from any value in the states to its slope along each direction."""
    others_slopes: Array
    """The same from the other states alone."""
    prior: Array
    """The covariance of the flow over states and directions: neighbours move alike."""


class Flow(NamedTuple):
    """Each gene's term of the flow, as states x directions x genes."""

    geometry: Geometry
    genes: NDArray[np.integer]
    terms: Array
    """What each gene adds to the best estimate."""
    evidence: tuple[Array, Array]
    """For tests, from the regression of each layer on the other. The spread of these terms is the flow's error.

    A gene's quirks in one layer bias the regression on that layer, so only what both find counts.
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
    zscore = min(forward.agreement(), reverse.agreement())
    evidence = forward.terms, -reverse.terms
    if zscore > SURE_ZSCORE:
        # A flow that is still in doubt would give long lifetimes to the genes that happen to bear it out.
        is_sure = state_zscores(forward.centred_terms(), -reverse.centred_terms()) > SURE_ZSCORE
        for regression in (forward, reverse):
            regression.fit(regression.lifetimes(is_sure))
        evidence = forward.centred_terms(), -reverse.centred_terms()
    return Flow(geometry, genes, forward.terms, evidence, zscore)


def state_zscores(*evidence: Array) -> Array:
    """How clearly the weaker of the two regressions finds the first one's flow in each state."""
    return np.min([zscores(np.einsum("md,mdg->mg", evidence[0].sum(2), terms)) for terms in evidence], 0)


def zscores(terms: Array, least: Array | float = 0.0) -> Array:
    """By how many standard errors the sum of each row of genes' terms exceeds `least`."""
    return (terms.sum(1) - least) / np.linalg.norm(terms, axis=1).clip(1e-30)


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
    smoother, others = (
        part * shares / (part @ shares)[:, None]
        for part in (affinity, affinity * (1 - np.eye(len(shares))) + 1e-300)
    )

    offsets = places - (smoother @ places)[:, None]
    weighted = (offsets * smoother[:, :, None]).transpose(0, 2, 1)
    spreads, directions = (part[..., -_N_DIRECTIONS:] for part in np.linalg.eigh(weighted @ offsets))
    spreads, directions = spreads.clip(1e-12)[:, :, None], directions.transpose(0, 2, 1)
    ridge = _RIDGE * spreads[:, -1:] * np.eye(_N_DIRECTIONS)
    slopes, others_slopes = (_slopes(places, weights, directions, ridge) for weights in (smoother, others))

    degrees = np.sqrt(affinity.sum(1))
    diffused = np.linalg.matrix_power(affinity / np.outer(degrees, degrees), _SMOOTHING_STEPS // 2)
    diffused = _unit(diffused.T).repeat(_N_DIRECTIONS, axis=1)
    arrows = (directions * np.sqrt(spreads / spreads[:, -1:])).reshape(-1, places.shape[1])
    prior = _SPEED_SD**2 * (diffused.T @ diffused) * (arrows @ arrows.T)
    return Geometry(smoother, slopes, others_slopes, prior)


def _slopes(places: Array, weights: Array, directions: Array, ridge: Array) -> Array:
    """States x directions x states: a weighted ridge regression around each state."""
    offsets = directions @ (places - (weights @ places)[:, None]).transpose(0, 2, 1)
    weighted = offsets * weights[:, None]
    return np.linalg.solve(weighted @ offsets.transpose(0, 2, 1) + ridge, weighted).astype(float, copy=False)


class _Regression:
    """Of how far one layer runs ahead of the other, in the units of the `predictor`, on its slopes."""

    def __init__(self, response: Levels, predictor: Levels, shares: Array, geometry: Geometry) -> None:
        weights, self._residuals, levels, self._basis = _leads(response, predictor, shares, geometry.smoother)
        # A slope that shared a state's noise, or a quirk of the response, would agree with the lead in every gene.
        self._slopes = geometry.others_slopes @ predictor.mean * weights[:, None]
        # A last column per state takes up a change of all genes' ratios alike, such as more nuclear RNA.
        self._depths = (levels * weights)[:, None]
        self._is_flow = np.tile([True] * _N_DIRECTIONS + [False], len(levels))
        self._prior = np.diag(np.full(len(self._is_flow), _DEPTH_SD**2))
        self._prior[np.ix_(self._is_flow, self._is_flow)] = geometry.prior
        self.fit(1.0)

    def fit(self, lifetimes: Array | float) -> None:
        """Set `terms`, states x directions x genes: each gene's term of the flow's posterior mean."""
        design = np.concatenate([self._slopes * lifetimes, self._depths], 1)
        information = linalg.block_diag(*(design @ design.transpose(0, 2, 1)))
        for part in self._basis:
            taken = (design * part[:, None]).reshape(len(information), -1)
            information -= taken @ taken.T
        covariance = np.linalg.solve(self._prior @ information + np.eye(len(information)), self._prior)
        self._design, self._covariance = design, covariance[self._is_flow]
        self.terms = self._terms_of(self._residuals)

    def centred_terms(self) -> Array:
        """With the same sum. Genes differ in how much of a flow they can show, and that is no error."""
        shown = self._terms_of(self._expected(self._design[:, :-1], self.terms.sum(2)))
        return self.terms - shown + shown.mean(2, keepdims=True)

    def _terms_of(self, residuals: Array) -> Array:
        scores = (self._design * residuals[:, None]).reshape(-1, residuals.shape[1])
        return (self._covariance @ scores).reshape(self._slopes.shape)

    def _expected(self, slopes: Array, flow: Array) -> Array:
        """States x genes: the residuals that a flow gives."""
        return off_line(np.einsum("mdg,md->mg", slopes, flow), self._basis)

    def agreement(self) -> float:
        """A z-score: without a flow, one gene's term is as likely to oppose another's as to agree with it."""
        products = np.tensordot(self._slopes * self._residuals[:, None], self.terms, ((0, 1), (0, 1)))
        products = np.triu(products + products.T, 1)
        return float(products.sum() / max(float(np.linalg.norm(products)), 1e-30))

    def lifetimes(self, in_states: NDArray[np.bool_]) -> Array:
        """Each gene's lead over the typical gene's, which is its mRNA's relative lifetime: a posterior mean."""
        expected = self._expected(self._slopes, self.terms.sum(2) * in_states[:, None])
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
