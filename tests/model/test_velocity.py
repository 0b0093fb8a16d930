import importlib.util
from pathlib import Path

import anndata
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.preprocessing import normalize

from deltatopic_scvi import DeltaTopic
from deltatopic_scvi.datasets import simulate_kinetics
from deltatopic_scvi.posterior._velocity import _follow
from deltatopic_scvi.stats import fit_flow, pool_states, top_genes
from deltatopic_scvi.tl import direction_test, topic_transitions, vector_field
from tests.report.test_report import rows
from tests.small import LAYERS, build
from tests.tl.dynamics import fates, with_intronic_shares

LIFETIME = 0.05 / np.log(2)

plt.switch_backend("Agg")


def fit(adata, batch_key=None, n_topics=8):
    DeltaTopic.setup_anndata(adata, batch_key=batch_key)
    model = DeltaTopic(adata, n_topics=n_topics)
    model.train(seed=0, enable_progress_bar=False, max_epochs=20)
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


def cosine_with_truth(model, velocity):
    return (normalize(velocity) * normalize(model.adata.layers["true_velocity"])).sum(1).mean()


def test_velocity_follows_the_true_one(model):
    assert cosine_with_truth(model, model.get_velocity()) > 0.6


def test_the_truth_lies_within_two_sds(model):
    truth, level = (model.adata.layers[f"true_{name}"] for name in ("velocity", "spliced"))
    truth = truth * LIFETIME / level.sum(1).mean()
    velocity, sd = (model.get_velocity(scale="linear", statistic=name).to_numpy() for name in ("mean", "sd"))
    assert (np.abs(velocity - truth) <= 2 * sd).mean() > 0.85
    sure = np.abs(velocity) > 2 * sd
    assert sure.mean() > 0.01
    assert np.average((velocity * truth > 0)[sure], weights=np.abs(velocity[sure])) > 0.85


def test_the_scales_follow_the_chain_rule(model):
    linear, root, log = (model.get_velocity(scale=scale) for scale in ("linear", "sqrt", "log"))
    np.testing.assert_allclose(2 * root, np.sign(linear) * np.sqrt(linear * log.astype(float)), atol=1e-6)


def test_a_gene_without_unspliced_molecules_keeps_no_velocity(model):
    adata, gene = model.adata.copy(), (model.get_velocity() ** 2).sum().idxmax()
    assert model.get_velocity_genes().loc[gene, "trusted"]
    counts = adata.to_df("unspliced")
    counts[gene] = counts.index.isin(counts[gene].nlargest(8).index).astype(np.float32)
    adata.layers["unspliced"] = counts.to_numpy()
    starved = fit(adata)
    assert starved.get_velocity_genes().loc[gene, ["unspliced_molecules", "trusted"]].tolist() == [8, False]
    velocity, sd = (starved.get_velocity(statistic=name)[gene].abs().max() for name in ("mean", "sd"))
    assert velocity < 0.1 * min(sd, model.get_velocity()[gene].abs().max())


def test_velocity_is_zero_where_a_gene_is_off():
    model = fit(simulate_kinetics(1000, 200, n_branches=1, background=0))
    level = model.adata.layers["true_spliced"]
    off = (level < 0.005 * level.max(0)) & (model.adata.layers["true_velocity"] <= 0)
    assert off.sum() > 200
    sizes = model.get_velocity().abs()
    assert np.median(sizes.to_numpy()[off]) == 0
    assert np.quantile((sizes / sizes.max()).fillna(0).to_numpy()[off], 0.75) < 0.02


def test_cells_at_rest_get_next_to_no_velocity_and_a_warning(model):
    resting = fit(with_intronic_shares(simulate_kinetics(600, 300, n_branches=1, half_life=1e-6)))
    assert np.linalg.norm(resting.get_velocity()) < 0.05 * np.linalg.norm(model.get_velocity())
    with pytest.warns(UserWarning, match="no direction"):
        resting.annotate_velocity()
    assert not resting.adata.var["velocity_genes"].any()
    kinds = resting.get_gene_table("delta")["kind"]
    assert (kinds == "intronic share").mean() > 0.6
    assert not kinds.str.startswith("switching").any()


def test_resting_fates_have_no_flow_though_their_intronic_shares_differ():
    resting = fit(with_intronic_shares(fates(1500, 500, half_life=1e-6)), n_topics=None)
    resting.annotate()
    assert not resting.get_velocity_genes()["trusted"].any()
    assert (topic_transitions(resting.adata)["qvalue"] > 0.05).all()


def test_states_at_rest_keep_only_a_trace_of_velocity():
    adata = fates(1500, 300)
    time, branch = adata.obs["time"].to_numpy(), adata.obs["branch"].cat.codes.to_numpy()
    codes = pd.factorize(4 * (25 * time).astype(int) + branch)[0]
    sizes, layers = np.bincount(codes), [pool_states(adata.layers[layer], codes) for layer in LAYERS]
    velocity = _follow(fit_flow(*layers, sizes), *layers, sizes / sizes.sum())["velocity"]
    speed = np.linalg.norm(velocity, axis=1)[codes]
    assert np.median(speed[time < 0.12]) < 0.0005 * np.median(speed[(time > 0.3) & (time < 0.6)])


def test_mature_cells_come_to_rest():
    mature = fit(fates(1500, 300))
    velocity, truth = mature.get_velocity(return_numpy=True), mature.adata.layers["true_velocity"]
    speed, time = np.linalg.norm(velocity, axis=1), mature.adata.obs["time"]
    assert speed.min() > 0  # or scVelo's arrows are NaN
    assert np.median(speed[time > 0.92]) < 0.05 * np.median(speed[time.between(0.3, 0.6)])
    assert ((velocity * truth).sum(1)[time.between(0.3, 0.7)] > 0).mean() > 0.95


def test_delta_calls_name_their_molecules_and_the_genes_that_switch(model):
    table, theta = model.get_gene_table("delta", fdr=0.2), model.get_proportions()
    truth = model.adata.to_df("true_velocity").T @ (theta >= theta.max() / 2)
    switching = table[table["kind"].str.startswith("switching")]
    rises = [truth.at[row.gene, row.topic] > 0 for row in switching.itertuples()]
    assert len(switching) > 10
    assert ((switching["kind"] == "switching on") == rises).mean() > 0.9
    molecules = model.adata.to_df("unspliced").T @ (theta >= theta.max() / 2)
    expected = [molecules.at[row.gene, row.topic] for row in table.itertuples()]
    assert np.nanmedian(table["unspliced_molecules"] / expected) == pytest.approx(1, abs=0.15)
    assert "kind" not in model.get_gene_table("rho")


def test_the_top_delta_genes_rest_on_enough_molecules(model):
    table = model.get_gene_table("delta", fdr=1)
    few = set(
        table.loc[table["kind"] == "few molecules", ["topic", "gene"]].itertuples(index=False, name=None)
    )
    by_size = top_genes(model.get_loadings("delta"), 40, "both")
    for top, has_few in ((by_size, True), (model.get_top_genes("delta", 40, direction="both"), False)):
        assert bool(few & set(top.melt().itertuples(index=False, name=None))) == has_few


@pytest.mark.parametrize("saved", [None, "format_1"])
def test_a_query_model_leaves_the_references_velocity_as_it_is(model, saved):
    reference = DeltaTopic.load(Path(__file__).parent / "saved" / saved / "DeltaTopic") if saved else model
    own, query = reference.adata.copy(), reference.adata[:60].copy()
    key = reference.registry["setup_args"]["batch_key"] or "batch"
    own.obs[key], query.obs[key] = own.obs.get(key, "reference"), "new"
    query.layers["unspliced"] = query.to_df("unspliced").to_numpy() * (np.arange(query.n_vars) % 3 + 1)
    mapped = DeltaTopic.load_query_data(query, reference, batch_key=key)
    np.testing.assert_allclose(mapped.get_velocity(own), reference.get_velocity(), rtol=0, atol=1e-6)


def test_a_model_of_format_1_keeps_its_velocity_until_it_is_finished_again():
    old = DeltaTopic.load(Path(__file__).parent / "saved/format_1/DeltaTopic")
    own = old.adata.copy()
    theta, weights = torch.tensor(old.get_latent_representation(own)), old.module.weights()[0]
    spliced, unspliced = (old.module.frequencies(layer, None, theta, weights).detach() for layer in LAYERS)
    expected = (unspliced / old.results_.steady_state).sqrt() - spliced.sqrt()
    np.testing.assert_allclose(old.get_velocity(), expected, atol=1e-6)
    with pytest.raises(ValueError, match="finish"):
        old.get_velocity(statistic="sd")
    old.finish()
    assert np.isfinite(old.get_velocity(statistic="sd")).all(axis=None)


def test_a_cells_velocity_needs_neither_the_other_cells_nor_the_training_data(model, tmp_path):
    model.save(tmp_path / "model")
    some = DeltaTopic.load(tmp_path / "model").get_velocity(
        model.adata[[9, 2]].copy()[:, ::-1].copy(), gene_list=["gene_7"]
    )
    pd.testing.assert_frame_equal(some, model.get_velocity().iloc[[9, 2], [7]], atol=1e-4)


def test_batch_effects_in_the_layers_are_not_read_as_velocity():
    adata, rng = simulate_kinetics(600, 300, n_branches=1, depth=(2000, 1000)), np.random.default_rng(0)
    adata.obs["batch"] = pd.Categorical(late := rng.random(600) < 0.15 + 0.7 * adata.obs["time"].to_numpy())
    kept = np.where(late[:, None], rng.uniform(0.1, 1, 300), 1)
    adata.layers["unspliced"] = rng.binomial(adata.to_df("unspliced").astype(int), kept).astype(np.float32)
    model = fit(adata, "batch")
    assert cosine_with_truth(model, model.get_velocity()) > 0.6


def test_the_report_shows_the_transitions_and_they_run_forward(model, tmp_path):
    model.annotate(adata := model.adata.copy())
    edges = topic_transitions(adata).query("qvalue <= 0.05")
    times = adata.obs["time"] @ adata.obs[model.topics] / adata.obs[model.topics].sum()
    assert len(edges) >= 3
    assert (times[edges["source"]].to_numpy() < times[edges["target"]].to_numpy()).all()
    page = model.write_report(tmp_path / "report.html").read_text("utf-8")
    assert [row[:2] for row in rows(page, "transitions")] == edges[["source", "target"]].to_numpy().tolist()
    assert "switching on</td>" in page
    del adata.layers["unspliced"]
    assert "becomes which" not in model.write_report(tmp_path / "one.html", adata).read_text("utf-8")


def test_bad_requests_are_refused(model):
    with pytest.raises(ValueError, match="scale"):
        model.get_velocity(scale="counts")
    with pytest.raises(ValueError, match="statistic"):
        model.get_velocity(statistic="median")
    with pytest.raises(ValueError, match="overwrite"):
        model.annotate_velocity(key="spliced")
    with pytest.raises(RuntimeError, match="train"):
        build(model.adata.copy()).get_velocity()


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
    assert adata.var["ours_genes"].tolist() == [False, *model.get_velocity_genes()["trusted"][-2::-1]]
