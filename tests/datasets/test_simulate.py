import anndata
import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats

from deltatopic_scvi.datasets import simulate
from deltatopic_scvi.datasets._sampling import sparse_negative_binomial


def true_weights(adata, layer):
    loadings = adata.varm["rho"] + (layer == "spliced") * adata.varm["delta"]
    bias = adata.varm[f"{layer}_bias"].T[adata.obs["batch"].cat.codes]
    return np.exp(adata.obsm["theta"] @ loadings.T + bias)


def test_sampler_follows_the_negative_binomial_distribution():
    shape, scale, n_draws = np.array([0.05, 1.0, 6.0]), np.array([8.0, 0.3, 2.0]), 40_000
    counts = sparse_negative_binomial(np.random.default_rng(0), np.tile(shape, (n_draws, 1)), scale).toarray()
    values = np.arange(40)[:, None]
    observed = (counts[:, None, :] <= values).mean(axis=0)
    np.testing.assert_allclose(observed, stats.nbinom.cdf(values, shape, 1 / (1 + scale)), atol=0.008)


@pytest.mark.parametrize("layer", ["spliced", "unspliced"])
def test_counts_have_the_dirichlet_multinomial_moments_of_the_attached_truth(layer):
    adata = simulate(3000, 100, 4, depth=(900, 400), layer_offset_sd=1, n_batches=3, delta_density=0.3)
    counts, weights = adata.layers[layer].toarray(), true_weights(adata, layer)
    law = stats.dirichlet_multinomial(weights, counts.sum(axis=1).astype(int))
    residuals = (counts - law.mean()) / np.sqrt(law.var())
    assert np.abs(residuals.mean(axis=0)).max() < 4.5 / np.sqrt(adata.n_obs)
    assert residuals[weights > 0.5].var() == pytest.approx(1, abs=0.03)
    assert counts.sum(axis=1).mean() == pytest.approx(900 if layer == "spliced" else 400, rel=0.01)


@pytest.mark.parametrize("phi", [0.3, np.tile([0.05, 1.0], (60, 1))])
def test_dispersion_gives_negative_binomial_variance(phi):
    adata = simulate(4000, 60, 2, depth=600, dispersion=phi)
    weights = true_weights(adata, "spliced")
    mean = 600 * weights / weights.sum(axis=1, keepdims=True)
    cell_phi = np.exp(adata.obsm["theta"] @ np.log(np.broadcast_to(phi, (60, 2))).T)
    residuals = (adata.layers["spliced"].toarray() - mean) / np.sqrt(mean + cell_phi * mean**2)
    assert residuals[mean > 1].mean() == pytest.approx(0, abs=0.01)
    assert residuals[mean > 1].var() == pytest.approx(1, abs=0.03)


def test_defaults_are_the_papers_design_in_canonical_sparse_layers(tmp_path):
    adata = simulate()
    label, theta = adata.obs["label"].to_numpy(), adata.obsm["theta"]
    assert np.bincount(label).tolist() == [250] * 8
    assert theta[np.arange(adata.n_obs), label].mean() == pytest.approx(0.9, abs=0.01)
    np.testing.assert_allclose(theta.sum(axis=1), 1)
    assert (adata.varm["rho"] != 0).mean() == pytest.approx(0.1, abs=0.015)
    assert (adata.varm["delta"] != 0).mean() == pytest.approx(0.05, abs=0.01)
    for layer in (adata.layers["spliced"], adata.layers["unspliced"]):
        assert (layer.format, layer.dtype, layer.has_canonical_format) == ("csr", np.float32, True)
        assert layer.sum() / adata.n_obs == pytest.approx(adata.n_vars, rel=0.01)
    assert (adata.layers["spliced"] != adata.X).nnz == 0
    assert not np.shares_memory(adata.X.data, adata.layers["spliced"].data)
    adata.write_h5ad(tmp_path / "simulated.h5ad")
    assert anndata.read_h5ad(tmp_path / "simulated.h5ad").obs["label"].tolist() == label.tolist()


def test_uneven_topics_with_independent_batches_and_varied_depth():
    adata = simulate(2000, 500, 3, topic_sizes=[1, 4, 15], n_batches=2, batch_sd=0.7, depth_sd=0.5)
    assert np.bincount(adata.obs["label"]).tolist() == [100, 400, 1500]
    assert stats.chi2_contingency(pd.crosstab(adata.obs["label"], adata.obs["batch"])).pvalue > 0.01
    assert np.diff(adata.varm["spliced_bias"]).std() == pytest.approx(0.7 * np.sqrt(2), rel=0.1)
    assert np.log(adata.X.sum(axis=1)).std() == pytest.approx(0.5, abs=0.03)


def test_pieces_share_the_truth_and_not_the_cells():
    first, again, second = (simulate(30, 50, 3, first_cell=start) for start in (0, 0, 30))
    assert (first.X != again.X).nnz == 0
    assert (first.X != second.X).nnz > 0
    assert second.obs_names[0] == "cell_30"
    np.testing.assert_array_equal(first.varm["delta"], simulate(7, 50, 3, first_cell=60).varm["delta"])
    assert not np.array_equal(first.varm["rho"], simulate(30, 50, 3, seed=1).varm["rho"])


def test_the_smallest_simulation():
    adata = simulate(1, 1, 1, depth=1e-9)
    assert sparse.issparse(adata.X)
    assert (adata.X.nnz, adata.obsm["theta"].tolist()) == (0, [[1.0]])


@pytest.mark.parametrize(
    "option",
    [
        {"n_topics": 0},
        {"depth": (1, 2, 3)},
        {"depth": np.nan},
        {"topic_sizes": [1, 2]},
        {"dispersion": 0},
        {"concentration": 0},
        {"delta_density": 1.5},
        {"batch_sd": -1},
    ],
)
def test_impossible_settings_are_named(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        simulate(**option)
