from itertools import product

import numpy as np
import pytest
import torch

from deltatopic_scvi.kernels import gibbs

SLAB, SPIKE, PRIOR_LOGIT = 1.5, 0.01, -1.0


def exact(precision, linear):
    """The inclusion probabilities and the slab's first two moments, summed over every on/off state."""
    weights, moments = [], []
    for on in map(np.array, product([0, 1], repeat=len(linear))):
        variances = np.where(on, SLAB, SPIKE)
        covariance = np.linalg.inv(precision + np.diag(1 / variances))
        mean = covariance @ linear
        evidence = mean @ linear + np.linalg.slogdet(covariance)[1] - np.log(variances).sum()
        weights.append(np.exp(evidence / 2 + PRIOR_LOGIT * on.sum()))
        moments.append([on, on * mean, on * (mean**2 + np.diag(covariance))])
    return np.average(moments, axis=0, weights=weights)


@pytest.mark.parametrize("n_components", [1, 2])
def test_equals_the_exact_posterior(n_components):
    rng, shape = np.random.default_rng(0), (35, n_components, 3)
    design = rng.normal(0, 1, (35, 12, 3 * n_components)) + rng.normal(0, 1, (35, 12, 1))
    precision = design.transpose(0, 2, 1) @ design
    linear = np.einsum("gij,gj->gi", precision, rng.normal(0, 0.5, (35, 3 * n_components)))
    summary = gibbs(
        *(torch.tensor(array).float() for array in (precision, linear)),
        *(torch.full(shape, value) for value in (0.0, PRIOR_LOGIT, SLAB)),
        torch.full(shape[:2], SPIKE),
        n_sweeps=20_000,
    )
    pip, effect, square = np.stack([exact(*gene) for gene in zip(precision, linear, strict=True)], axis=1)
    np.testing.assert_allclose(summary.pip.flatten(1), pip, atol=0.02)
    np.testing.assert_allclose(summary.effect.flatten(1), effect, atol=0.02)
    np.testing.assert_allclose(summary.sd.flatten(1), np.sqrt(square - effect**2), atol=0.02)
