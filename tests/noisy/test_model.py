import numpy as np
import pandas as pd
import pytest
from lightning.pytorch import Callback
from scipy import sparse

from deltatopic_scvi import NoisyTopic
from tests.noisy.simulation import fit, simulate

GENE_GETTERS = [
    "topic_means",
    "dispersions",
    "expression_variance",
    "loadings",
    "top_genes",
    "variance_components",
]


@pytest.mark.parametrize(
    "options",
    [
        {"n_topics": 3},
        {"n_topics": 3, "link": "identity", "dispersion": None},
        {"n_topics": 1, "dispersion": "gene"},
        {"n_topics": 3, "shrinkage": False},
        {"n_topics": 3, "membership": "single", "dispersion": "gene"},
        {"labels_key": "label"},
        {"labels_key": "label", "shrinkage": False},
    ],
    ids=str,
)
def test_awkward_data_trains_and_results_survive_a_load_without_it(options, tmp_path):
    adata = simulate(90, 31, 3, mean_sd=1.5)
    counts = adata.X.toarray()
    counts[0], counts[:, 0], counts[5, 5] = 0, 0, 1e5
    adata.X = sparse.csr_matrix(counts)
    adata.obs["batch"] = np.arange(90) % 2
    adata.obs["label"] = [0, 1, *[2] * 88]  # an empty condition, and one of a single cell
    model = fit(adata, batch_key="batch", max_epochs=3, **options)
    model.save(tmp_path)
    loaded = NoisyTopic.load(tmp_path)
    for name in GENE_GETTERS:
        table = getattr(model, f"get_{name}")()
        assert np.isfinite(table.select_dtypes("number")).all(axis=None), name
        pd.testing.assert_frame_equal(getattr(loaded, f"get_{name}")(), table)
    theta = model.get_latent_representation()
    np.testing.assert_allclose(theta.sum(1), 1, rtol=1e-5)
    np.testing.assert_allclose(loaded.get_latent_representation(adata[:, ::-1].copy()), theta, atol=1e-3)
    assert np.isfinite(model.get_elbo() + model.get_marginal_ll(n_mc_samples=2))
    if "dispersion" not in options and model.n_topics > 1:
        pair = model.topics[1:] if "labels_key" in options else model.topics[:2]
        pd.testing.assert_frame_equal(
            loaded.get_differential_noise(*pair, 1), model.get_differential_noise(*pair, 1)
        )
        assert len(model.get_differential_noise(*pair, 1)) == 31
    else:
        with pytest.raises(ValueError, match="can't differ in noise"):
            model.get_differential_noise("topic_0", "topic_1")


def test_labels_name_the_topics_and_fix_the_membership(conditions):
    assert conditions.topics == ["c0", "c1", "c2"]
    np.testing.assert_array_equal(conditions.get_latent_representation(), conditions.adata.obsm["theta"])


def test_loadings_and_top_genes_are_the_true_fold_changes(conditions):
    truth = pd.DataFrame(conditions.adata.varm["log_means"], conditions.genes, conditions.topics)
    truth = truth.sub(truth.mean(axis=1), axis=0)
    assert (conditions.get_loadings() - truth).abs().mean(axis=None) < 0.06
    for direction, sign in [("up", 1), ("down", -1)]:
        top = conditions.get_top_genes(10, direction=direction)["c1"]
        assert top.isin((sign * truth["c1"]).nlargest(15).index).all()


def test_draws_have_the_reported_mean_and_variance(conditions):
    module, cells = conditions.module, conditions.read().read()
    theta = module.mixtures(cells, conditions.module.weights()[0], refine=False)
    drawn = module.decoders["rna"].sample(
        "counts", cells, theta, module.weights()[0], np.random.default_rng(0)
    )
    inside = (conditions.adata.obs["label"] == "c0").to_numpy()
    totals = cells.counts["counts"].totals.numpy()[inside, None]
    shares, means = drawn[inside] / totals, conditions.get_topic_means()["c0"]
    variances = conditions.get_expression_variance()["c0"] + means * np.mean(1 / totals)
    assert np.median(shares.mean(0) / means) == pytest.approx(1, abs=0.02)
    assert np.median(shares.var(0) / variances) == pytest.approx(1, abs=0.05)


def test_annotate_matches_genes_by_name(mixtures):
    adata = mixtures.adata[:20, ::-1].copy()
    mixtures.annotate(adata)
    np.testing.assert_array_equal(adata.varm["topic_dispersions"], mixtures.get_dispersions()[::-1])
    np.testing.assert_array_equal(adata.varm["topic_means"], mixtures.get_topic_means()[::-1])
    assert adata.obsm["X_topics"].shape == (20, 3)


def test_an_interrupted_fit_is_finished_when_asked():
    class Interrupt(Callback):
        def on_train_epoch_end(self, *_):
            raise KeyboardInterrupt

    adata = simulate(400, 30, 2)
    complete = fit(adata, labels_key="label", shrinkage=False, max_epochs=2)
    model = NoisyTopic(adata, shrinkage=False)
    with pytest.warns(UserWarning, match="interrupted"):
        model.train(callbacks=[Interrupt()], enable_progress_bar=False)
    np.testing.assert_allclose(model.get_dispersions(), complete.get_dispersions(), rtol=1e-2, atol=1e-4)


@pytest.mark.parametrize(
    ("labels_key", "options", "message"),
    [
        (None, {"link": "logit"}, "`link` must be one of"),
        (None, {"dispersion": "gene-cell"}, "`dispersion` must be one of"),
        (None, {"membership": "hard"}, "`membership` must be one of"),
        (None, {"n_topics": 65}, "limited to 64"),
        ("label", {"n_topics": 5}, "each of its 2 labels"),
        ("barcode", {}, "600 different values"),
    ],
)
def test_bad_settings_are_named(labels_key, options, message):
    adata = simulate(600, 10, 2)
    adata.obs["barcode"] = adata.obs_names
    NoisyTopic.setup_anndata(adata, labels_key=labels_key)
    with pytest.raises(ValueError, match=message):
        NoisyTopic(adata, **options)


@pytest.mark.parametrize("name", GENE_GETTERS)
def test_an_untrained_model_says_so(name):
    adata = simulate(20, 10, 2)
    NoisyTopic.setup_anndata(adata)
    with pytest.raises(RuntimeError, match="isn't trained"):
        getattr(NoisyTopic(adata), f"get_{name}")()


@pytest.mark.parametrize("options", [{"link": "identity"}, {"membership": "single"}], ids=str)
def test_the_plain_likelihood_trains_the_same_model(options, monkeypatch):
    adata = simulate(300, 40, 2, mean_sd=1.5)
    tuned = fit(adata, 2, max_epochs=2, **options).get_dispersions()
    monkeypatch.setattr("deltatopic_scvi.kernels._gamma_poisson_tiles.is_tuned_for", lambda *_: False)
    np.testing.assert_allclose(fit(adata, 2, max_epochs=2, **options).get_dispersions(), tuned, rtol=0.02)
