from copy import deepcopy
from typing import ClassVar

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import deltatopic_scvi as dt
from deltatopic_scvi.model._sparse_model import SparseTopicModel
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
        (dt.BALSAM, None, {}),
        (dt.DeltaTopic, 32, {"n_topics": 3, "dispersion": 0.5}),
        (dt.DeltaTopic, None, {"n_cells": 200, "n_genes": 1500}),
        (dt.DeltaTopic, None, {"n_genes": 300, "depth": 60}),
    ],
)
def test_discoveries_keep_their_error_rate(model_class, n_topics, options):
    found, effects, sure, n_real = [], [], [], 0
    for seed in range(2):
        adata = simulate(seed=seed, **options)
        model = small.train(small.build(adata, model_class, n_topics=n_topics), max_epochs=20)
        for component in model.components:
            truth, table = true_effects(model, component), model.get_gene_table(component, fdr=0.05)
            found.extend(truth.stack().loc[list(zip(table["gene"], table["topic"], strict=True))])
            effects.extend(table["effect"])
            sure.extend(truth.to_numpy()[model.get_inclusion_probabilities(component).to_numpy() > 0.95])
            n_real += np.count_nonzero(truth)
    assert np.mean(np.equal(found, 0)) <= 0.06
    assert np.mean(np.equal(sure, 0)) < 0.03
    assert np.count_nonzero(found) > (0.15 if "depth" in options or "n_cells" in options else 0.4) * n_real
    assert np.corrcoef(found, effects)[0, 1] > 0.95
    assert np.polyfit(found, effects, 1)[0] == pytest.approx(1, abs=0.2)


class ThreeLayers(SparseTopicModel):
    _design: ClassVar = {"a": ("rho",), "b": ("rho", "delta"), "c": ("rho", "delta", "gamma")}
    _layer_arguments: ClassVar = {name: f"{name}_layer" for name in "abc"}

    @classmethod
    def setup_anndata(cls, adata, **kwargs):
        cls._register(adata, {f"{name}_layer": name for name in "abc"}, **kwargs)


def test_a_third_component_only_has_to_be_declared():
    adata, rng = simulate(n_cells=1500), np.random.default_rng(0)
    adata.varm["gamma"] = rng.normal(0, 1.2, (600, 6)) * (rng.random((600, 6)) < 0.05)
    for layer, components in ThreeLayers._design.items():
        logs = (
            adata.obsm["theta"] @ sum(adata.varm[name] for name in components).T
            + adata.varm["spliced_bias"].T
        )
        adata.layers[layer] = rng.poisson(rng.gamma(4, np.exp(logs) / 4))
    model = small.train(small.build(adata, ThreeLayers, n_topics=None), max_epochs=20)
    for component in ("rho", "delta", "gamma"):
        truth, table = true_effects(model, component), model.get_gene_table(component)
        found = truth.stack().loc[list(zip(table["gene"], table["topic"], strict=True))]
        assert (found == 0).mean() < 0.08
        assert (found != 0).sum() > 0.3 * np.count_nonzero(truth)


def test_of_two_types_a_gene_is_raised_in_the_higher():
    adata = simulate(n_cells=600, n_topics=2)
    model = small.train(small.build(adata, dt.BALSAM, n_topics=None), max_epochs=20)
    table, truth = model.get_gene_table(), true_effects(model, "beta")
    lead = (
        (2 * truth)
        .sub(truth.sum(axis=1), axis=0)
        .stack()
        .loc[list(zip(table["gene"], table["topic"], strict=True))]
    )
    assert len(table) > 60
    assert (table["effect"] > 0).all()
    assert (lead > 0).mean() > 0.92


def test_a_shared_bias_puts_each_genes_spliced_share_into_delta():
    adata = simulate(
        n_cells=600, n_genes=200, n_topics=4, rho_density=0.3, delta_density=0, layer_offset_sd=1
    )
    model = small.train(small.build(adata, n_topics=4, gene_bias="shared"), max_epochs=30)
    offsets = (adata.varm["spliced_bias"] - adata.varm["unspliced_bias"])[:, 0]
    assert np.corrcoef(model.get_loadings("delta").mean(axis=1), offsets)[0, 1] > 0.85


def test_no_delta_is_found_where_there_is_none():
    model = small.train(small.build(simulate(delta_density=0), n_topics=6), max_epochs=20)
    assert len(model.get_gene_table("delta")) <= 2


def test_the_table_has_the_getters_numbers(trained):
    table = trained.get_gene_table("rho", fdr=0.1)
    assert table.columns.tolist() == [
        "topic",
        "gene",
        "effect",
        "sd",
        "pip",
        "qvalue",
        "expression",
        "detection",
    ]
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


def test_the_table_reads_as_a_marker_list(trained):
    table, adata = trained.get_gene_table("rho"), trained.adata
    for _, rows in table.groupby("topic"):
        raised = rows["effect"] > 0
        assert raised.is_monotonic_decreasing
        assert rows.loc[raised, "effect"].is_monotonic_decreasing
    first = table.iloc[0]
    counts = adata[trained.get_proportions()[first["topic"]] > 0.5, first["gene"]].layers["spliced"].toarray()
    assert first["expression"] == pytest.approx(counts.mean(), rel=0.05)
    assert first["detection"] == pytest.approx((counts > 0).mean(), abs=0.03)
    assert trained.get_gene_table("rho", direction="up", min_effect=1)["effect"].min() >= 1
    lowered = trained.get_gene_table("rho", direction="down")
    assert lowered["effect"].max() < 0
    assert (1 - lowered["pip"]).mean() <= 0.05


def test_the_calls_of_one_fit_are_the_same_every_time(trained):
    model = deepcopy(trained)
    model.finish()
    pd.testing.assert_frame_equal(model.get_gene_table("delta"), trained.get_gene_table("delta"))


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
