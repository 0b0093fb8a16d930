import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import gammaln

from deltatopic_scvi.kernels import log_normalise, project, sum_by_gene
from deltatopic_scvi.kernels._counts import plain_copy_rows
from deltatopic_scvi.kernels._projection import plain_log_normalise, plain_project
from tests.small import sparse_counts


@st.composite
def matrices(draw):
    rng = np.random.default_rng(draw(st.integers(0, 1000)))
    shape = draw(st.integers(1, 30)), draw(st.sampled_from([1, 7, 100, 2500]))
    dense = rng.poisson(rng.gamma(0.2, draw(st.sampled_from([1, 300])), shape)).astype(np.float32)
    dense[rng.random(shape[0]) < 0.2] = 0
    return dense * np.where(
        rng.random(shape) < draw(st.sampled_from([0, 0.3])), np.float32(0.37), np.float32(1)
    )


@given(matrices(), st.sampled_from([1, 64, 70, 128]))
def test_projection_equals_plain_and_dense(dense, width):
    torch.manual_seed(0)
    counts, depth = sparse_counts(dense), torch.tensor(50.0)
    features = log_normalise(counts, depth)
    torch.testing.assert_close(features, plain_log_normalise(counts, depth))
    centre, table = torch.rand(dense.shape[1]), torch.randn(dense.shape[1], width, requires_grad=True)
    by_cell = torch.randn(len(dense), width)
    centred = torch.tensor(np.log1p(50 * dense / np.maximum(dense.sum(1, keepdims=True), 1e-6))) - centre
    close = {"rtol": 1e-4, "atol": 1e-3}
    for function in (project, plain_project):
        product = function(counts, features, centre, table)
        torch.testing.assert_close(product, centred @ table, **close)
        torch.testing.assert_close(
            torch.autograd.grad(product, table, by_cell)[0], centred.T @ by_cell, **close
        )
    for dtype in (torch.float32, torch.float64):
        summed = sum_by_gene(counts, features, by_cell.to(dtype), centre.to(dtype))
        torch.testing.assert_close(summed.float(), centred.T @ by_cell, **close)


@given(matrices(), st.lists(st.integers(0, 1000), min_size=1, max_size=40))
def test_rows_are_taken_in_the_order_given(dense, picks):
    rows, counts = np.array(picks) % len(dense), sparse_counts(dense)
    taken = counts.take(rows)
    np.testing.assert_array_equal(taken.to_dense(), dense[rows])
    torch.testing.assert_close(
        plain_copy_rows(counts, torch.tensor(rows), taken), (taken.genes, taken.values)
    )
    totals = dense[rows].sum(1, dtype=float)
    np.testing.assert_allclose(taken.totals, totals, rtol=1e-6)
    coefficients = gammaln(totals + 1) - gammaln(dense[rows].astype(float) + 1).sum(1)
    np.testing.assert_allclose(taken.log_coefficients, coefficients, rtol=1e-6, atol=1e-6)
