import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import deltatopic_scvi as dt
from deltatopic_scvi.start._algebra import sparse_rotation
from deltatopic_scvi.start._spectrum import Spectrum, noise_edge
from tests import small
from tests.start.simulation import with_programs


def spectrum(adata):
    cells = small.build(adata, dt.BALSAM, n_topics=None).read().read()
    return Spectrum(cells, torch.ones(len(cells), 1), 500, torch.Generator().manual_seed(0))


@given(st.integers(50, 5000), st.integers(50, 5000))
def test_even_noise_has_the_edge_of_marchenko_and_pastur(n_cells, n_genes):
    assert noise_edge(torch.ones(n_genes), n_cells) == pytest.approx(n_cells**0.5 + n_genes**0.5, rel=2e-3)


def test_uneven_noise_ends_at_the_edge():
    rng = np.random.default_rng(0)
    variances = rng.random(600) ** 2
    largest = np.linalg.norm(rng.normal(size=(900, 600)) * variances**0.5, 2)
    assert noise_edge(torch.from_numpy(variances), 900) == pytest.approx(largest, rel=0.02)


def test_the_implicit_matrix_is_standardised_and_its_axes_are_numpys():
    found = spectrum(with_programs(4, n_cells=300, n_genes=200))
    dense = found.matrix.times(torch.eye(200))
    torch.testing.assert_close(found.matrix.transposed_times(torch.eye(300)), dense.T, atol=1e-4, rtol=1e-4)
    np.testing.assert_allclose(dense.square().mean(0), found.matrix.variances, atol=1e-3)
    assert dense.square().mean(1).std() < 0.01
    np.testing.assert_allclose(found.lengths[:4], np.linalg.svd(dense, compute_uv=False)[:4], rtol=1e-3)


@pytest.mark.parametrize("n_types", [1, 3, 16, 70])
def test_types_take_one_axis_fewer_than_their_number_whatever_the_depths(n_types):
    adata = with_programs(
        n_types, (), n_cells=max(1000, 40 * n_types), n_genes=max(800, 40 * n_types), dispersion=0.5
    )
    assert spectrum(adata).n_real == n_types - 1


@given(st.integers(0, 1000))
def test_the_rotation_undoes_any_mixing_of_separate_modules(seed):
    torch.manual_seed(seed)
    modules = torch.eye(4).repeat_interleave(10, 0) * (1 + torch.rand(40, 1))
    modules /= modules.norm(dim=0)
    mixed = modules @ torch.linalg.qr(torch.randn(4, 4))[0]
    assert (modules.T @ mixed @ sparse_rotation(mixed)).amax(1).min() > 0.99
