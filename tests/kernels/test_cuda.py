"""The Triton kernels against their plain functions: on a card, or else in Triton's interpreter."""

import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from deltatopic_scvi import kernels
from deltatopic_scvi.kernels._dirichlet_multinomial import plain_dirichlet_multinomial
from deltatopic_scvi.kernels._scatter import plain_scatter
from deltatopic_scvi.kernels._spike_slab import plain_spike_slab
from deltatopic_scvi.module._refine import link_of, with_prior
from tests.kernels.test_dirichlet_multinomial import assert_same, evaluate, problem
from tests.kernels.test_quadratic import quadratic_problem
from tests.kernels.test_sparse_products import matrices
from tests.kernels.test_spike_slab import draw_and_gradients
from tests.small import sparse_counts

cuda = pytest.importorskip("deltatopic_scvi.kernels.cuda", reason="needs Triton")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MOST_CELLS = 200 if DEVICE == "cuda" else 3
pytestmark = pytest.mark.gpu
some = settings(max_examples=25 if DEVICE == "cuda" else 6)


@pytest.fixture(autouse=True, scope="module")
def fused():
    if DEVICE == "cuda":
        assert kernels._jit.fused_for(torch.zeros(1, device=DEVICE)) is cuda
    with pytest.MonkeyPatch.context() as patch:
        for name, module in list(sys.modules.items()) if DEVICE == "cpu" else ():
            if name.startswith("deltatopic_scvi.kernels._") and hasattr(module, "fused_for"):
                patch.setattr(module, "fused_for", lambda *_: cuda)
                patch.setattr(module, "is_tuned_for", lambda *_: False, raising=False)
        yield


def there(*values):
    return [value.to(DEVICE) for value in values]


def here(values):
    return [value.cpu() for value in values]


@some
@given(
    st.integers(0, 1000), st.integers(1, MOST_CELLS), st.sampled_from([2, 150, 2500]), st.integers(1, 70),
    st.integers(1, 40), st.integers(-10, 6), st.booleans(),
)  # fmt: skip
def test_dirichlet_multinomial(seed, n_cells, n_genes, n_topics, n_batches, level, fractional):
    dense, parameters, batch = problem(seed, n_cells, n_genes, n_topics, n_batches, level, fractional)
    counts = sparse_counts(dense)
    moved, codes = there(counts, batch)
    assert_same(
        here(
            evaluate(
                lambda *p: kernels.dirichlet_multinomial(moved, *p, codes), there(*parameters), torch.float32
            )
        ),
        evaluate(lambda *p: plain_dirichlet_multinomial(counts, *p, batch), parameters, torch.float64),
    )


@some
@given(st.integers(0, 1000), st.integers(1, 90), st.integers(1, 9), st.floats(0.1, 10))
def test_spike_slab(seed, n_genes, n_topics, tau):
    inputs = torch.randn(6, n_genes, n_topics, generator=torch.Generator().manual_seed(seed))
    inputs[0] *= 8
    torch.testing.assert_close(
        here(draw_and_gradients(kernels.spike_slab, inputs.to(DEVICE), tau)),
        draw_and_gradients(plain_spike_slab, inputs.double(), tau),
        rtol=1e-4, atol=1e-4, check_dtype=False,
    )  # fmt: skip


@some
@given(matrices(), st.sampled_from([1, 5, 64, 70]))
def test_products(dense, width):
    torch.manual_seed(0)
    dense = dense if DEVICE == "cuda" else dense[:MOST_CELLS, :100]
    centre, table, by_cell = (
        torch.rand(dense.shape[1]),
        torch.randn(dense.shape[1], width),
        torch.randn(len(dense), width),
    )
    counts, centred = sparse_counts(dense).to(DEVICE), torch.tensor(np.log1p(dense)) - centre
    found = (
        kernels.project(counts, counts.values.log1p(), *there(centre, table)),
        kernels.sum_by_gene(counts, counts.values.log1p(), *there(by_cell, centre)),
    )
    torch.testing.assert_close(here(found), [centred @ table, centred.T @ by_cell], rtol=1e-4, atol=1e-3)


@some
@given(matrices(), st.lists(st.integers(0, 1000), min_size=1, max_size=MOST_CELLS))
def test_copying_rows(dense, picks):
    rows, counts = np.array(picks) % len(dense), sparse_counts(dense).to(DEVICE)
    taken = counts.take(rows)
    taken.genes.fill_(-1), taken.values.fill_(-1)
    cuda.copy_rows(counts, torch.tensor(rows, device=DEVICE), taken)
    np.testing.assert_array_equal(taken.to_dense().cpu(), dense[rows])


@some
@given(matrices(), st.sampled_from([1, 5, 32, 37, 128]))
def test_scatter(dense, n_topics):
    torch.manual_seed(0)
    dense = dense[:MOST_CELLS]
    inputs = sparse_counts(dense), torch.rand(len(dense)), torch.randn(dense.shape[1], n_topics)
    expected = plain_scatter(*inputs)
    tolerance = 1e-5 * (float(dense.sum(1).max()) + 1)
    torch.testing.assert_close(kernels.scatter(*there(*inputs)).cpu(), expected, rtol=1e-4, atol=tolerance)


@some
@given(st.integers(1, MOST_CELLS), st.sampled_from([1, 2, 9, 40, 100]), st.integers(0, 4), st.integers(2, 6))
@torch.no_grad()
def test_minimising_a_quadratic(n_cells, n_types, n_programs, n_evaluations):
    prior, quadratic, z, variance = quadratic_problem(n_cells, n_types, n_programs)
    expected = kernels.minimise(with_prior(prior, quadratic), z, variance, n_evaluations)
    moved = kernels.Quadratic(*there(*quadratic)), link_of(prior.to(DEVICE)), *there(z, variance)
    torch.testing.assert_close(
        kernels.minimise_quadratic(*moved, n_evaluations).cpu(), expected, atol=5e-3, rtol=0
    )
