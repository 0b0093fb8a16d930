import warnings

import numpy as np
import pandas as pd
import pytest
from sklearn.decomposition import TruncatedSVD

from deltatopic_scvi.datasets import simulate, simulate_kinetics
from deltatopic_scvi.tl import direction_test, vector_field
from tests.tl.dynamics import annotated_with_truth


def in_stages(**options):
    """Kinetic data whose topics are six stages of time."""
    adata = simulate_kinetics(400, 300, n_branches=1, **options)
    adata.obsm["X_topics"] = np.eye(6)[(6 * adata.obs["time"]).astype(int)]
    return adata


def test_an_arrow_runs_from_the_spliced_to_the_unspliced_projection():
    adata = annotated_with_truth(simulate(100, 80, 5))
    result = vector_field(adata, copy=True)
    assert "X_vector_field" not in adata.obsm
    theta, rho, delta = adata.obsm["theta"], adata.varm["rho"].T, adata.varm["delta"].T
    svd = TruncatedSVD(2, algorithm="arpack").fit(rho)
    spliced, unspliced = (svd.transform(theta @ table) / svd.singular_values_ for table in (rho + delta, rho))
    np.testing.assert_allclose(result.obsm["X_vector_field"], spliced, atol=1e-9)
    np.testing.assert_allclose(result.obsm["vector_field_arrows"], unspliced - spliced, atol=1e-9)


def test_genes_that_the_model_lacks_are_left_out():
    adata = annotated_with_truth(simulate(50, 80, 4))
    expected = vector_field(adata[:, 5:].copy(), copy=True).obsm["X_vector_field"]
    for component in ("rho", "delta"):
        adata.varm[f"loadings_{component}"].iloc[:5] = np.nan
    vector_field(adata)
    np.testing.assert_allclose(adata.obsm["X_vector_field"], expected)


def test_the_field_needs_delta_and_a_plane():
    adata = annotated_with_truth(simulate(50, 80, 1))
    with pytest.raises(ValueError, match="two topics"):
        vector_field(adata)
    adata.uns["topics"]["components"] = ["beta"]
    with pytest.raises(KeyError, match="DeltaTopic"):
        vector_field(adata)


def test_kinetics_hold_a_direction_in_any_storage():
    adata = in_stages(half_life=0.1)
    result = direction_test(adata)
    assert result.pvalue < 0.01
    assert result.coherence > 3
    adata.X, adata.layers["u"] = adata.X.tocsc(), adata.layers["unspliced"].toarray()
    assert direction_test(adata, spliced_layer=None, unspliced_layer="u")[:3] == pytest.approx(result[:3])


@pytest.mark.parametrize(
    "make",
    [
        lambda seed: in_stages(seed=seed, half_life=1e-6),
        lambda seed: annotated_with_truth(
            simulate(300, 300, 6, seed=seed, layer_offset_sd=1, depth=(2000, 400))
        ),
    ],
    ids=["steady state", "delta without time"],
)
def test_data_without_a_direction_is_seldom_called(make):
    with warnings.catch_warnings(action="ignore"):
        results = pd.DataFrame([direction_test(make(seed), n_permutations=99) for seed in range(40)])
    assert (results["pvalue"] <= 0.05).sum() <= 5
    assert results["coherence"].mean() < 1.25


def test_the_user_is_told_when_there_is_no_direction():
    adata = in_stages()
    adata.layers["unspliced"] = adata.layers["spliced"] * 3
    with pytest.warns(UserWarning, match="no direction"):
        assert "no direction" in repr(direction_test(adata))


def test_unusable_input_is_refused():
    adata = in_stages()
    with pytest.raises(KeyError, match="unspliced_layer"):
        direction_test(adata, unspliced_layer="nascent")
    with pytest.raises(ValueError, match="negative"):
        direction_test(adata, unspliced_layer="true_velocity")
    with pytest.raises(ValueError, match="n_permutations"):
        direction_test(adata, n_permutations=5)
    with pytest.raises(ValueError, match="3 topics"):
        direction_test(adata[adata.obs["time"] < 0.3].copy())
