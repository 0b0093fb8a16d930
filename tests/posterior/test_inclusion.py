"""The steps of the gene calls, each against an independent answer."""

from itertools import product

import numpy as np
import pytest
import statsmodels.api as sm
import torch
from scipy import special, stats

from deltatopic_scvi.posterior._evidence import layer_evidence
from deltatopic_scvi.posterior._inclusion import Levels, Prior, infer
from deltatopic_scvi.posterior._pools import Pools

SLAB, SPIKE, LOGIT = 1.0, 0.01, -2.0


def summed_over_every_state(mean, variance, design, basis, is_type):
    """One gene's inclusion probabilities, means and mean squares, with a wide normal prior on its baseline."""
    mixing, baseline = np.kron(design, np.eye(len(is_type))), np.kron(basis, is_type[:, None])
    log_weights, moments = [], []
    for on in map(np.array, product([0, 1], repeat=mixing.shape[1])):
        prior = np.diag(np.where(on, SLAB, SPIKE))
        covariance = np.diag(variance.ravel()) + mixing @ prior @ mixing.T + 1e3 * baseline @ baseline.T
        gain = prior @ mixing.T @ np.linalg.inv(covariance)
        centre = gain @ mean.ravel()
        log_weights.append(stats.multivariate_normal.logpdf(mean.ravel(), cov=covariance) + LOGIT * on.sum())
        moments.append(on * np.stack([on, centre, centre**2 + np.diag(prior - gain @ mixing @ prior)]))
    return np.tensordot(special.softmax(log_weights), moments, 1).reshape(3, design.shape[1], -1)


@pytest.mark.parametrize(
    ("design", "basis", "is_type"),
    [
        ([[1]], [[1]], [1, 1, 1, 1, 0]),
        ([[1, 0], [1, 1]], np.eye(2), [1, 1, 1, 0]),
        ([[1, 0], [1, 1]], [[1], [1]], [1, 1, 1]),
    ],
)
def test_the_posterior_is_the_sum_over_every_state(design, basis, is_type):
    rng, (design, basis, is_type) = (
        np.random.default_rng(0),
        (np.array(x, float) for x in (design, basis, is_type)),
    )
    shape = (design.shape[1], 12, len(is_type))
    loadings = rng.normal(size=shape) * (rng.random(shape) < 0.2)
    variance = rng.uniform(0.01, 0.2, (len(design), *shape[1:]))
    mean = np.tensordot(design, loadings, 1) + rng.normal(0, variance**0.5)
    exact = np.stack(
        [summed_over_every_state(mean[:, g], variance[:, g], design, basis, is_type) for g in range(12)], 2
    )

    prior = Prior(*(torch.full(shape, value, dtype=torch.float64) for value in (LOGIT, SLAB, SPIKE)))
    tensors = [torch.from_numpy(x) for x in (mean, 1 / variance, design, basis, is_type > 0)]
    errors = np.abs(torch.stack(infer(Levels(*tensors[:2]), prior, *tensors[2:])[:3]).numpy() - exact)
    assert errors.mean() < 0.01
    assert errors[0].max() < 0.12


def test_the_evidence_is_that_of_a_poisson_regression():
    rng = np.random.default_rng(0)
    design = np.hstack([rng.dirichlet([0.3] * 3, 300), rng.random((300, 1))])
    truth = rng.normal(0, 0.5, (4, 4))
    observed = rng.poisson(20 * np.exp(truth @ design.T))
    tensors = (observed, np.full((4, 300), 20.0), design, np.full(300, 10.0), np.zeros((4, 4)))
    pools = Pools(torch.arange(4), *(torch.tensor(x, dtype=torch.float32) for x in tensors))
    # Training leaves the coefficients near their best, and the shared overdispersion is measured there.
    pools.trained, pools.expected = (
        torch.tensor(truth).float(),
        torch.tensor(20 * np.exp(truth @ design.T)).float(),
    )
    evidence = layer_evidence(pools, torch.tensor([False, False, False, True]))
    for gene, counts in enumerate(observed):
        fit = sm.GLM(counts, design, sm.families.Poisson(), offset=np.full(300, np.log(20))).fit()
        np.testing.assert_allclose(evidence.level[gene], fit.params, atol=0.02)
        np.testing.assert_allclose(evidence.curvature[gene] ** -0.5, fit.bse, rtol=0.12)
