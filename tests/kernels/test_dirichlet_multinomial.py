import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyro.distributions import DirichletMultinomial

from deltatopic_scvi.kernels import dirichlet_multinomial
from deltatopic_scvi.kernels._dirichlet_multinomial import plain_dirichlet_multinomial
from tests.small import sparse_counts


def problem(seed, n_cells, n_genes, n_topics, n_batches, level, fractional=False):
    rng = np.random.default_rng(seed)
    counts = rng.poisson(rng.gamma(0.3, 5, (n_cells, n_genes))).astype(float)
    counts[rng.random(n_cells) < 0.1] = 0
    if fractional:
        counts *= np.where(rng.random(counts.shape) < 0.4, rng.random(counts.shape), 1)
    theta = rng.dirichlet(np.ones(n_topics), n_cells)
    parameters = [theta, rng.normal(0, 1, (n_genes, n_topics)), rng.normal(level, 2, (n_batches, n_genes))]
    parameters = [torch.tensor(array, dtype=torch.float32) for array in parameters]
    return torch.tensor(counts).float(), parameters, torch.tensor(rng.integers(n_batches, size=n_cells))


def evaluate(function, parameters, dtype):
    parameters = [parameter.to(dtype).requires_grad_() for parameter in parameters]
    result = function(*parameters)
    total, per_cell = result if isinstance(result, tuple) else (result.sum(), result)
    return [per_cell.detach(), *torch.autograd.grad(-3 * total, parameters)]


def assert_same(results, expected, rtol=2e-4):
    for result, reference in zip(results, expected, strict=True):
        scale = float(reference.abs().max())
        torch.testing.assert_close(result.double(), reference, rtol=rtol, atol=rtol * scale + 1e-3)


@pytest.mark.parametrize("function", [plain_dirichlet_multinomial, dirichlet_multinomial])
@pytest.mark.parametrize("level", [-8, 0, 6])
def test_values_and_gradients_equal_pyros(function, level):
    dense, parameters, batch = problem(0, 40, 70, 5, 2, level)

    def pyro(theta, weights, bias):
        rates = (theta @ weights.T + bias[batch]).exp()
        return DirichletMultinomial(rates, dense.sum(1).double(), validate_args=False).log_prob(
            dense.double()
        )

    ours = evaluate(lambda *p: function(sparse_counts(dense), *p, batch), parameters, torch.float32)
    assert_same(ours, evaluate(pyro, parameters, torch.float64))


@given(
    st.integers(0, 1000), st.integers(1, 80), st.integers(2, 150), st.integers(1, 70), st.integers(1, 40),
    st.integers(-10, 6), st.booleans(),
)  # fmt: skip
def test_tuned_equals_plain(seed, n_cells, n_genes, n_topics, n_batches, level, fractional):
    dense, parameters, batch = problem(seed, n_cells, n_genes, n_topics, n_batches, level, fractional)
    counts = sparse_counts(dense)
    assert_same(
        evaluate(lambda *p: dirichlet_multinomial(counts, *p, batch), parameters, torch.float32),
        evaluate(lambda *p: plain_dirichlet_multinomial(counts, *p, batch), parameters, torch.float64),
    )


def test_a_count_of_a_million_has_the_right_gradients():
    dense, parameters, batch = problem(1, 10, 50, 3, 1, 0)
    dense[3, 7] = 1e6
    counts = sparse_counts(dense)
    tuned = evaluate(lambda *p: dirichlet_multinomial(counts, *p, batch), parameters, torch.float32)
    plain = evaluate(lambda *p: plain_dirichlet_multinomial(counts, *p, batch), parameters, torch.float64)
    assert_same(tuned[1:], plain[1:])
    torch.testing.assert_close(tuned[0].double(), plain[0], atol=4, rtol=1e-4)
