import importlib.util

import anndata
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from sklearn.preprocessing import normalize

from deltatopic_scvi import DeltaTopic
from deltatopic_scvi.datasets import simulate, simulate_kinetics
from deltatopic_scvi.tl import direction_test, vector_field

plt.switch_backend("Agg")


def fit(adata, batch_key=None, **options):
    DeltaTopic.setup_anndata(adata, batch_key=batch_key)
    model = DeltaTopic(adata, n_topics=8)
    model.train(seed=0, enable_progress_bar=False, **options)
    return model


@pytest.fixture(scope="module")
def model():
    return fit(simulate_kinetics(600, 300, n_branches=1))


@pytest.fixture(scope="module")
def written(model):
    pytest.importorskip("scvelo")
    adata = model.adata.copy()
    model.annotate_velocity(adata)
    return adata


def test_velocity_follows_the_true_one_and_beats_plain_delta(model):
    truth = normalize(model.adata.layers["true_velocity"] / np.sqrt(model.adata.layers["true_spliced"]))
    plain = -model.get_latent_representation() @ model.get_loadings("delta").T.to_numpy()
    ours, plain = ((normalize(v) * truth).sum(1).mean() for v in (model.get_velocity(), plain))
    assert ours > max(0.3, plain)


@pytest.mark.parametrize(("scale", "transform"), [("sqrt", np.sqrt), ("linear", np.array), ("log", np.log)])
def test_velocity_is_the_step_to_the_least_squares_steady_state(model, scale, transform):
    spliced, unspliced = (
        model.get_normalized_expression(layer=layer, refine=False) for layer in ("spliced", "unspliced")
    )
    slope = (spliced * unspliced).sum() / (spliced**2).sum()
    expected = transform(unspliced / slope) - transform(spliced)
    np.testing.assert_allclose(model.get_velocity(scale=scale, refine=False), expected, atol=2e-5)


def test_a_cells_velocity_needs_neither_the_other_cells_nor_the_training_data(model, tmp_path):
    model.save(tmp_path / "model")
    some = DeltaTopic.load(tmp_path / "model").get_velocity(
        model.adata[[9, 2]].copy()[:, ::-1].copy(), gene_list=["gene_7"]
    )
    pd.testing.assert_frame_equal(some, model.get_velocity().iloc[[9, 2], [7]], atol=1e-4)


def test_batch_effects_in_the_layers_are_not_read_as_velocity():
    adata = simulate(600, 200, 4, n_batches=2, batch_sd=1)
    velocity = fit(adata, "batch", max_epochs=15).get_velocity()
    means = velocity.groupby([adata.obs["batch"], adata.obs["label"]], observed=True).mean()
    assert (
        np.corrcoef(means.loc["batch_0"].to_numpy().ravel(), means.loc["batch_1"].to_numpy().ravel())[0, 1]
        > 0.9
    )


def test_more_training_renews_the_steady_state():
    model = fit(simulate_kinetics(200, 60), max_epochs=2)
    before = model._steady_state().numpy()
    model.train(max_epochs=5, enable_progress_bar=False)
    assert not np.allclose(before, model._steady_state().numpy())


def test_bad_requests_are_refused(model):
    with pytest.raises(ValueError, match="scale"):
        model.get_velocity(scale="counts")
    with pytest.raises(ValueError, match="overwrite"):
        model.annotate_velocity(key="spliced")
    with pytest.raises(RuntimeError, match="train"):
        DeltaTopic(model.adata).get_velocity()


def test_the_arrows_run_forward_and_the_control_sees_it(model):
    adata = model.adata.copy()
    model.annotate(adata)
    vector_field(adata)
    order = np.argsort(adata.obs["time"].to_numpy())
    places, arrows = adata.obsm["X_vector_field"][order], adata.obsm["vector_field_arrows"][order]
    assert (normalize(places[60:] - places[:-60]) * normalize(arrows[30:-30])).sum(1).mean() > 0.4
    assert direction_test(adata).pvalue < 0.01


def test_the_writer_keeps_the_counts_and_its_result_can_be_saved(model, written, tmp_path):
    written.write_h5ad(tmp_path / "cells.h5ad")
    adata = anndata.read_h5ad(tmp_path / "cells.h5ad")
    np.testing.assert_allclose(adata.layers["velocity"], model.get_velocity(), atol=1e-6)
    np.testing.assert_allclose(adata.layers["Ms"] ** 2, model.get_normalized_expression(), atol=1e-6)
    assert all((adata.layers[name] != model.adata.layers[name]).nnz == 0 for name in ("spliced", "unspliced"))


def test_scvelo_streams_forward_in_time(written):
    scv, adata = pytest.importorskip("scvelo"), written.copy()
    adata.obsm["X_time"] = np.column_stack([adata.obs["time"], np.random.default_rng(0).random(600) / 50])
    assert scv.pl.velocity_embedding_stream(adata, basis="time", color="topic", show=False).patches
    plt.close("all")
    assert (adata.obsm["velocity_time"][:, 0] > 0).mean() > 0.7


def test_cellrank_walks_forward_in_time(written):
    cellrank = pytest.importorskip("cellrank", minversion="2.1")  # 2.0 fails on numpy 2.4
    kernel = cellrank.kernels.VelocityKernel(written.copy()).compute_transition_matrix(
        show_progress_bar=False
    )
    time = written.obs["time"].to_numpy()
    steps = kernel.transition_matrix @ time - time
    assert steps.mean() > 5 * steps.std() / np.sqrt(len(steps))


def test_the_users_moments_and_neighbours_stay_and_stale_arrows_go(model, written):
    adata = written.copy()
    adata.layers["Ms"] = moments = adata.layers["true_spliced"].copy()
    adata.obsp["connectivities"] *= 0.5
    adata.obsm["X_umap"] = adata.obsm["velocity_umap"] = np.ones((600, 2))
    model.annotate_velocity(adata)
    np.testing.assert_array_equal(adata.layers["Ms"], moments)
    assert adata.obsp["connectivities"].max() <= 0.5
    assert "velocity_umap" not in adata.obsm


def test_genes_go_by_name_and_a_missing_scvelo_is_reported(model, written, monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *a: None if name == "scvelo" else find_spec(name, *a)
    )
    adata = written[:, ::-1].copy()
    adata.var_names = ["stranger", *adata.var_names[1:]]
    with pytest.warns(UserWarning, match="pip install scvelo"):
        model.annotate_velocity(adata, key="ours")
    expected = model.get_velocity(adata).reindex(columns=adata.var_names, fill_value=0)
    np.testing.assert_allclose(adata.layers["ours"], expected, atol=1e-6)
    assert adata.var["ours_genes"].tolist() == [False] + [True] * 299
