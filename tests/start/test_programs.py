"""What a default fit finds."""

import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from sklearn.metrics import normalized_mutual_info_score

import deltatopic_scvi as dt
from tests import small
from tests.reference import load_shared
from tests.start.simulation import with_programs


def fit(adata, model_class=None, **options):
    return small.train(
        small.build(adata, model_class or dt.BALSAM, **{"n_topics": None} | options), max_epochs=15
    )


def best_topic(model, activity):
    correlations = (
        model.get_proportions()
        .loc[:, lambda table: table.std() > 0]
        .corrwith(pd.Series(activity, model.adata.obs_names))
    )
    return correlations.idxmax(), correlations.max()


@pytest.mark.parametrize(
    ("model_class", "n_types", "hosts"), [(dt.BALSAM, 2, None), (dt.BALSAM, 8, 3), (dt.NoisyTopic, 4, None)]
)
def test_a_shared_program_is_one_topic_beside_one_for_each_type(model_class, n_types, hosts):
    adata = with_programs(n_types, hosts=hosts, seed=1)
    model = fit(adata, model_class)
    topic, correlation = best_topic(model, adata.obsm["activity"][:, 0])
    assert model.n_topics == n_types + 1
    assert correlation > 0.85
    assert (
        normalized_mutual_info_score(adata.obs["label"], model.get_latent_representation().argmax(1)) > 0.98
    )
    genes = adata.varm["programs"][:, 0]
    assert model.get_loadings()[topic][genes].median() == pytest.approx(np.log(3), abs=0.35)


@pytest.mark.parametrize(("n_parts", "evenness", "seed"), [(6, 1.5, 0), (4, 4, 0), (4, 4, 1)])
def test_the_parts_of_mixtures_without_pure_cells_are_types_with_their_own_genes(n_parts, evenness, seed):
    rng = np.random.default_rng(seed)
    shares, markers = rng.dirichlet(np.full(n_parts, evenness), 1000), rng.random((n_parts, 600)) < 0.06
    profiles = np.exp(rng.normal(0, 1, 600) + 2.5 * markers)
    means = shares @ (profiles / profiles.sum(1, keepdims=True)) * 5000
    model = fit(AnnData(rng.poisson(rng.gamma(5, means / 5)).astype(np.float32)))
    assert (model.n_topics, model.programs) == (n_parts, [])
    topics, correlations = zip(*(best_topic(model, part) for part in shares.T), strict=True)
    assert min(correlations) > 0.85
    calls = model.get_gene_table()
    is_true = markers[[topics.index(topic) for topic in calls.topic], calls.gene.astype(int)]
    assert (is_true & (calls.effect > 0)).mean() > 0.92
    assert is_true.sum() > 0.8 * markers.sum()


def test_programs_that_also_lower_genes_are_no_parts_of_a_mixture():
    rng = np.random.default_rng(1)
    effects = 1.5 * rng.choice([0, 1, -1], (6, 1000), p=[0.94, 0.035, 0.025])
    weights = np.c_[
        np.eye(3)[rng.integers(3, size=1200)], rng.random((1200, 3)) * (rng.random((1200, 3)) < 0.5)
    ]
    model = fit(AnnData(rng.poisson(np.exp(rng.normal(0, 1, 1000) + weights @ effects)).astype(np.float32)))
    assert (model.n_topics, len(model.programs)) == (6, 3)


def test_a_program_below_the_noise_edge_is_found_in_the_residuals(monkeypatch):
    adata, rng = with_programs(3, (), n_cells=1200, n_genes=5000, depth=8000), np.random.default_rng(0)
    counts, on = adata.X.toarray(), rng.random(1200) < 0.1
    genes = np.ix_(~on, np.argsort(-counts.mean(0))[300:360])
    counts[genes] = rng.binomial(counts[genes].astype(int), 0.58)
    adata.X = counts
    assert best_topic(fit(adata), on)[1] > 0.6
    monkeypatch.setattr("deltatopic_scvi.start._residuals._MOST_PROGRAMS", 0)
    assert fit(adata).n_topics == 3


@pytest.mark.parametrize("seed", [2, 3])
def test_a_program_planted_in_3_percent_of_real_cells_is_found(seed):
    programs = load_shared("programs")
    adata = programs.plant(programs.interferon(), seed=seed)
    assert best_topic(fit(adata), adata.obsm["usage"][:, 2])[1] > 0.6


def test_a_bootstrap_of_the_cells_has_their_topics():
    adata = with_programs(3, (), n_cells=600, n_genes=2000)
    assert fit(AnnData(adata.X[np.random.default_rng(0).integers(600, size=600)])).n_topics == 3


def test_bursts_that_show_in_both_layers_are_noise():
    molecules = with_programs(3, (), n_cells=2000, depth=6000, dispersion=0.5).X.toarray().astype(int)
    spliced = np.random.default_rng(0).binomial(molecules, 0.7)
    adata = AnnData(layers={"spliced": spliced, "unspliced": molecules - spliced}, shape=molecules.shape)
    assert fit(adata, dt.DeltaTopic).n_topics == 3


def test_few_cells_of_each_type_leave_no_false_program_in_the_residuals():
    assert fit(dt.datasets.simulate(200, 4000, 16), dt.DeltaTopic).n_topics == 16


def test_surplus_topics_are_empty_and_the_rest_are_pure_and_numbered_by_size():
    adata = dt.datasets.simulate(600, 300, 4, topic_sizes=[1, 4, 2, 3], rho_density=0.2)
    model = fit(adata, dt.DeltaTopic, n_topics=16)
    theta = model.get_latent_representation()
    np.testing.assert_allclose(theta.mean(0), [0.4, 0.3, 0.2, 0.1] + [0] * 12, atol=0.04)
    assert not theta[:, 4:].any()
    assert np.median(theta.max(1)) > 0.9
    for component in model.components:
        assert not model.get_loadings(component).iloc[:, 4:].any(axis=None)
        assert set(model.get_gene_table(component, fdr=1)["topic"]) == set(model.topics[:4])


@pytest.mark.parametrize("n_topics", [None, 32])
def test_noise_is_told_that_it_has_no_structure(n_topics):
    adata = dt.datasets.simulate(1000, 600, 1, dispersion=0.5, depth_sd=0.5)
    with pytest.warns(UserWarning, match="no structure"):
        model = fit(adata, dt.DeltaTopic, n_topics=n_topics)
    assert (model.get_latent_representation()[:, 0] == 1).all()
    assert model.get_gene_table("rho").empty
    assert model.get_gene_table("delta").empty


def test_under_the_papers_prior_all_topics_share_a_cell():
    model = fit(with_programs(3), proportion_prior="normal")
    theta, bias = model.get_latent_representation(), model.module.decoders["rna"].bias.detach().numpy()
    rates = np.exp(theta @ model.get_loadings(calibrated=False).to_numpy().T + bias)
    np.testing.assert_allclose(
        model.get_normalized_expression(), rates / rates.sum(1, keepdims=True), rtol=1e-3
    )


@pytest.mark.parametrize("form", ["file", "long table", "probabilities"])
def test_seeds_name_their_topics_and_a_false_one_stays_empty(form, tmp_path):
    adata = with_programs(4)
    order = adata.var_names[np.argsort(-np.ravel(adata.X.mean(0)))]
    sets = {
        "random": list(order[5:200:20]),
        "stress": list(order[adata[:, order].varm["programs"][:, 0]][:8]),
    }
    (path := tmp_path / "sets.gmt").write_text(
        "".join("\t".join([n, "", *g]) + "\n" for n, g in sets.items())
    )
    forms = {
        "file": path,
        "long table": pd.Series(sets).explode().rename_axis("source").reset_index(name="target"),
        "probabilities": pd.DataFrame({name: pd.Series(0.8, genes) for name, genes in sets.items()}),
    }
    fit(adata, inclusion_prior=forms[form]).save(tmp_path)
    path.unlink()
    model = dt.BALSAM.load(tmp_path, adata)
    assert model.topics == ["random", "stress", *(f"topic_{number}" for number in range(2, 6))]
    assert best_topic(model, adata.obsm["activity"][:, 0]) == ("stress", pytest.approx(0.95, abs=0.05))
    assert not model.get_proportions()["random"].any()


def test_seeds_name_types_when_they_take_all_the_topics():
    adata = small.simulate(n_cells=600)
    sets = {
        f"type {kind}": adata.var_names[np.argsort(-adata.varm["rho"][:, kind])[:10]] for kind in (2, 0, 1)
    }
    model = fit(adata, dt.DeltaTopic, n_topics=3, inclusion_prior=sets)
    assert (model.get_proportions().idxmax(axis=1) == "type " + adata.obs["label"].astype(str)).mean() > 0.97


def test_interferon_is_a_topic_of_its_own():
    programs = load_shared("programs")
    adata = programs.interferon()
    model = small.train(small.build(adata, dt.BALSAM, n_topics=None), max_epochs=None)
    scores = programs.score_interferon(adata, model.get_latent_representation(), model.get_loadings())
    assert scores["auroc"] > 0.99
    assert scores["known_genes"] >= 35
    assert scores["identity"] > 0.79
    assert scores["diversity"] > 0.83
    assert model.get_top_genes(3).eq("PPBP").any(axis=None)  # the platelets' marker, which comes in bursts
