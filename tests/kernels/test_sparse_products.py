import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import gammaln

from deltatopic_scvi.kernels import (
    add_to_pools,
    log_normalise,
    project,
    project_by_fold,
    scatter,
    sum_by_gene,
    summarise_rows,
    values_at,
)
from deltatopic_scvi.kernels._aligned import plain_values_at
from deltatopic_scvi.kernels._counts import plain_copy_rows
from deltatopic_scvi.kernels._pooled import plain_add_to_pools, plain_project_by_fold
from deltatopic_scvi.kernels._projection import plain_log_normalise, plain_project
from deltatopic_scvi.kernels._scatter import plain_scatter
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


@given(matrices())
def test_values_at_another_layers_places_equal_plain_and_dense(dense):
    other = np.random.default_rng(0).poisson(0.5, dense.shape)
    counts = sparse_counts(dense)
    for function in (values_at, plain_values_at):
        np.testing.assert_array_equal(function(counts, counts.values, sparse_counts(other)), dense[other > 0])


@given(matrices(), st.sampled_from([1, 64, 70, 128]))
def test_projection_equals_plain_and_dense(dense, width):
    torch.manual_seed(0)
    counts, depth = sparse_counts(dense), torch.tensor(50.0)
    features = log_normalise(counts, depth)
    torch.testing.assert_close(features, plain_log_normalise(counts, depth))
    centre, table = torch.rand(dense.shape[1]), torch.randn(dense.shape[1], width)
    by_cell = torch.randn(len(dense), width)
    centred = torch.tensor(np.log1p(50 * dense / np.maximum(dense.sum(1, keepdims=True), 1e-6))) - centre
    close = {"rtol": 1e-4, "atol": 1e-3}
    for function in (project, plain_project):
        torch.testing.assert_close(function(counts, features, centre, table), centred @ table, **close)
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


@given(matrices(), st.integers(1, 6))
def test_sums_by_fold_equal_plain_and_dense(dense, n_folds):
    torch.manual_seed(0)
    counts, folds = sparse_counts(dense), torch.randint(n_folds, dense.shape[1:])
    table, pools = torch.randn(dense.shape[1], 64), torch.randint(4, (len(dense), n_folds))
    features, logs = counts.values.log1p(), torch.tensor(np.log1p(dense))
    expected = torch.stack([logs * (folds == fold) @ table for fold in range(n_folds)], 1)
    for function in (project_by_fold, plain_project_by_fold):
        torch.testing.assert_close(
            function(counts, features, table, folds, n_folds), expected, rtol=1e-4, atol=1e-3
        )
    expected = torch.stack([(torch.tensor(dense) * (pools[:, folds] == pool)).sum(0) for pool in range(4)])
    for function in (add_to_pools, plain_add_to_pools):
        sums = torch.ones_like(expected)
        function(counts, folds, pools, sums)
        torch.testing.assert_close(sums, expected + 1)


@given(matrices(), st.sampled_from([1, 5, 32, 37]))
def test_scatter_equals_plain_and_numpy(dense, n_topics):
    torch.manual_seed(0)
    counts, repeats, weights = (
        sparse_counts(dense),
        torch.rand(len(dense)),
        torch.randn(dense.shape[1], n_topics),
    )
    votes = np.minimum(dense, 1) + np.maximum(dense - 1, 0) * repeats.numpy()[:, None]
    for row, own in zip(dense, votes, strict=True):
        genes = np.flatnonzero(row)
        stride = min(1 + len(genes) // 200, 8)
        own[genes] *= np.where(row[genes] > 2, 1, stride * (np.arange(len(genes)) % stride == 0))
    for function in (scatter, plain_scatter):
        for result, own in zip(function(counts, repeats, weights), votes, strict=True):
            expected = own.sum() * np.cov(weights.T, aweights=own, ddof=0) if own.any() else 0
            np.testing.assert_allclose(result, expected, atol=1e-5 * (own.sum() + 1))


def test_the_summary_tells_every_kind_of_value():
    values = np.float32([1, 255, 256, 0, 0.5, 300.5, -1, np.nan, np.inf, -0.5] * 7)
    summary = summarise_rows(np.int64([0, 70]), np.int32([*range(68), 67, 70]), values, 70)
    good = values[np.isfinite(values) & (values >= 0)].astype(float)
    coefficient = gammaln(good.sum() + 1) - gammaln(good + 1).sum()
    np.testing.assert_allclose(np.ravel(summary), [good.sum(), coefficient, 35, 14, 28, 2])
