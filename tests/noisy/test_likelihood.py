import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pyro.distributions import GammaPoisson, Poisson
from scipy import sparse

from deltatopic_scvi.kernels import NoisyWeights, SparseCounts, gamma_poisson, summarise_rows
from deltatopic_scvi.kernels._gamma_poisson import plain_gamma_poisson


def as_counts(dense, dtype):
    csr = sparse.csr_matrix(dense, dtype=np.float32)
    offsets = csr.indptr.astype(np.int64)
    rows = summarise_rows(offsets, csr.indices, csr.data, csr.shape[1])
    floats = (torch.tensor(a, dtype=dtype) for a in (csr.data, rows.totals, rows.log_coefficients))
    return SparseCounts(offsets, torch.from_numpy(csr.indices), *floats, csr.shape[1])


def make_case(link, dispersion, level, n_cells=45, n_genes=131, n_topics=5, n_batches=3):
    rng = np.random.default_rng(0)
    dense = rng.poisson(rng.gamma(0.5, np.exp(rng.normal(0, 1.5, n_genes)), (n_cells, n_genes)))
    dense[1:2] = 0
    leaves = {
        "theta": rng.dirichlet(np.ones(n_topics), n_cells),
        "bias": rng.normal(0, 1, (n_batches, n_genes)),
    }
    loadings = rng.normal(0, 1, (n_genes, n_topics))
    leaves |= {"log_weights": loadings} if link == "log" else {"linear_weights": np.exp(loadings)}
    if dispersion:
        leaves["noise_bias"] = level + rng.normal(0, 0.5, n_genes)
    if dispersion == "gene-topic":
        leaves["noise_weights"] = rng.normal(0, 0.5, (n_genes, n_topics))
    return dense, torch.tensor(rng.integers(n_batches, size=n_cells)), rng.random(n_cells), leaves


def by_pyro(dense, batch, theta, bias, log_weights=None, linear_weights=None, **noise):
    rates = bias[batch].exp() * (
        (theta @ log_weights.T).exp() if linear_weights is None else theta @ linear_weights.T
    )
    counts = torch.tensor(dense, dtype=torch.float64)
    means = rates / rates.sum(1, keepdim=True) * counts.sum(1, keepdim=True).clamp_min(1e-30)
    if not noise:
        return Poisson(means).log_prob(counts).sum(1)
    shape = (-noise["noise_bias"] - (theta @ noise["noise_weights"].T if len(noise) > 1 else 0)).exp()
    return GammaPoisson(shape, shape / means).log_prob(counts).sum(1)


def evaluate(how, dense, batch, cell_weights, arrays):
    """Each cell's log-likelihood, and the gradients of their weighted sum."""
    dtype = torch.float64 if how in ("pyro", "plain64") else torch.float32
    leaves = {name: torch.tensor(array, dtype=dtype, requires_grad=True) for name, array in arrays.items()}
    counts, cell_weights = as_counts(dense, dtype), torch.tensor(cell_weights, dtype=dtype)
    decoder = NoisyWeights(**{name: leaf for name, leaf in leaves.items() if name != "theta"})
    arguments = (counts, leaves["theta"], decoder, batch, counts.totals)
    if how == "tuned":
        total, per_cell = gamma_poisson(*arguments, cell_weights)
    else:
        per_cell = by_pyro(dense, batch, **leaves) if how == "pyro" else plain_gamma_poisson(*arguments)
        total = per_cell @ cell_weights
    gradients = torch.autograd.grad(total, list(leaves.values()))
    return {"cells": per_cell.detach(), "total": total.detach()} | dict(zip(leaves, gradients, strict=True))


def assert_same(actual, expected, tolerance):
    for name, values in actual.items():
        slack = tolerance * (1 + float(expected[name].abs().max()))
        np.testing.assert_allclose(values, expected[name], rtol=0, atol=slack, err_msg=name)


@pytest.mark.parametrize(("how", "tolerance"), [("tuned", 1e-4), ("plain32", 1e-4), ("plain64", 1e-6)])
@pytest.mark.parametrize("link", ["log", "identity"])
@pytest.mark.parametrize(
    ("dispersion", "level"),
    [(None, 0), ("gene", -1), *(("gene-topic", level) for level in (5, 0, -4, -9, -15))],
)
def test_values_and_gradients_equal_pyros(how, tolerance, link, dispersion, level):
    case = make_case(link, dispersion, level)
    assert_same(evaluate(how, *case), evaluate("pyro", *case), tolerance)


@pytest.mark.parametrize("how", ["tuned", "plain32"])
@pytest.mark.parametrize("level", [-18, -200])
def test_vanishing_dispersion_is_poisson(how, level):
    *data, leaves = make_case("log", "gene", level)
    noisy = evaluate(how, *data, leaves)
    assert noisy.pop("noise_bias").abs().max() < 1e-3
    del leaves["noise_bias"]
    assert_same(noisy, evaluate("pyro", *data, leaves), 1e-4)


@settings(derandomize=True, deadline=None, max_examples=25)
@given(
    st.sampled_from(["log", "identity"]),
    st.sampled_from([None, "gene", "gene-topic"]),
    st.tuples(st.integers(1, 70), st.integers(2, 140), st.integers(1, 40), st.integers(1, 40)),
)
def test_the_tuned_kernel_equals_the_plain_function_at_any_size(link, dispersion, sizes):
    case = make_case(link, dispersion, -1, *sizes)
    assert_same(evaluate("tuned", *case), evaluate("plain64", *case), 2e-4)
