import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import deltatopic_scvi as dt
from deltatopic_scvi.posterior._evidence import Evidence, with_free_surplus
from deltatopic_scvi.stats import q_values
from tests import small


def simulate(**options):
    return small.simulate(
        **{"n_cells": 2000, "n_genes": 600, "n_topics": 6, "rho_density": 0.1, "depth": (1500, 700)} | options
    )


def true_effects(model, component):
    """The truth, in the order of the fitted topics, of which the unused have no genes."""
    adata = model.adata
    truth = adata.varm["rho"] + adata.varm["delta"] if component == "beta" else adata.varm[component]
    theta = model.get_latent_representation(refine=False)
    order, used = (theta.T @ adata.obsm["theta"]).argmax(1), np.isin(range(model.n_topics), theta.argmax(1))
    return pd.DataFrame(truth[:, order] * used, adata.var_names, model.topics)


@pytest.mark.parametrize(
    ("model_class", "n_topics", "options"),
    [
        (dt.DeltaTopic, 6, {"layer_offset_sd": 1}),
        (dt.DeltaTopic, 6, {"dispersion": 0.5, "topic_sizes": [1, 1, 2, 3, 5, 8]}),
        (dt.BALSAM, 6, {}),
        (dt.DeltaTopic, 32, {}),
        (dt.BALSAM, 32, {}),
    ],
)
def test_discoveries_keep_their_error_rate(model_class, n_topics, options):
    model = small.train(small.build(simulate(**options), model_class, n_topics=n_topics), max_epochs=None)
    for component in model.components:
        truth, table = true_effects(model, component), model.get_gene_table(component, fdr=0.05)
        found = truth.stack().loc[list(zip(table["gene"], table["topic"], strict=True))].to_numpy()
        assert (found == 0).mean() < 0.1
        assert (found != 0).sum() > 0.4 * np.count_nonzero(truth)
        assert np.corrcoef(found, table["effect"])[0, 1] > 0.95
        assert table["effect"].min() < 0 < table["effect"].max()
        pip = model.get_inclusion_probabilities(component).to_numpy()
        assert (truth.to_numpy()[pip > 0.95] == 0).mean() < 0.05


def test_a_free_surplus_level_adds_its_variance_and_moves_no_estimate():
    rng = torch.Generator().manual_seed(0)
    root, estimate, trained = (
        torch.randn(5, *shape, generator=rng).double() for shape in ((9, 5), (5, 1), (4,))
    )
    in_use, surplus = torch.tensor([True, False, True, False]), torch.tensor([0, 1, 0, 1, 0]).double()
    precision = root.mT @ root
    freed = with_free_surplus(Evidence(precision, (precision @ estimate)[:, :, 0]), trained, in_use)
    added = trained[:, in_use].square().mean(1)[:, None, None] * surplus.outer(surplus)
    torch.testing.assert_close(freed.precision.inverse(), precision.inverse() + added)
    torch.testing.assert_close(torch.linalg.solve(freed.precision, freed.linear), estimate[:, :, 0])


def test_no_delta_is_found_where_there_is_none():
    model = small.train(small.build(simulate(delta_density=0), n_topics=6), max_epochs=20)
    assert len(model.get_gene_table("delta")) <= 2


def test_the_table_has_the_getters_numbers(trained):
    table = trained.get_gene_table("rho", fdr=0.1)
    assert table.columns.tolist() == ["topic", "gene", "effect", "sd", "pip", "qvalue"]
    places = list(zip(table["gene"], table["topic"], strict=True))
    np.testing.assert_array_equal(trained.get_loadings("rho").stack().loc[places], table["effect"])
    np.testing.assert_array_equal(
        trained.get_inclusion_probabilities("rho").stack().loc[places], table["pip"]
    )
    assert (1 - table["pip"]).mean() == pytest.approx(table["qvalue"].max(), rel=1e-4)
    assert len(trained.get_gene_table("rho", fdr=1)) == 150 * 3


@given(st.lists(st.sampled_from([0, 0.25, 0.5, 0.9, 0.99, 1]), min_size=1, max_size=30))
def test_a_q_value_is_the_mean_error_of_everything_as_probable(pips):
    pips = np.array(pips, dtype=np.float32)
    np.testing.assert_allclose(q_values(pips), [(1 - pips[pips >= pip]).mean() for pip in pips], atol=1e-6)


def test_known_genes_seed_named_topics(tmp_path):
    adata = simulate(n_cells=900)
    markers = {
        name: adata.var_names[np.argsort(-adata.varm["rho"][:, topic])[:10]]
        for name, topic in [("B", 4), ("T", 1)]
    }
    prior = pd.DataFrame({name: pd.Series(0.8, genes) for name, genes in markers.items()})
    small.train(small.build(adata, n_topics=6, inclusion_prior=prior)).save(tmp_path)
    model = dt.DeltaTopic.load(tmp_path, adata)
    model.annotate()
    assert model.topics[:3] == ["B", "T", "topic_2"]
    assert adata.obs.groupby("topic", observed=True)["label"].agg(lambda labels: labels.mode()[0])[
        ["B", "T"]
    ].tolist() == [4, 1]


@pytest.mark.parametrize(
    ("prior", "message"),
    [
        (pd.DataFrame({"a": [0.5]}, ["ENSG1"]), r"ENSG1.*gene_0"),
        (pd.DataFrame({"a": [0.0]}, ["gene_0"]), "above 0"),
        (pd.DataFrame(0.5, ["gene_0"], list("abcd")), "at most `n_topics`"),
    ],
)
def test_a_wrong_prior_table_is_refused(counts, prior, message):
    with pytest.raises(ValueError, match=message):
        small.build(counts, inclusion_prior=prior)


def test_a_strong_marker_with_no_unspliced_counts_gets_no_delta():
    adata = simulate(n_cells=900, delta_density=0.2)
    layers = {layer: adata.layers[layer].toarray() for layer in small.LAYERS}
    rates = np.exp(7 * adata.obsm["theta"][:, np.arange(12) % 6] - 3)
    layers["spliced"][:, :12], layers["unspliced"][:, :12] = np.random.default_rng(0).poisson(rates), 0
    adata.layers.update(layers)
    model = small.train(small.build(adata, n_topics=6), max_epochs=40)
    assert (model.get_inclusion_probabilities("rho").iloc[:12].max(axis=1) > 0.9).all()
    assert model.get_inclusion_probabilities("delta").iloc[:12].max(axis=None) < 0.6
