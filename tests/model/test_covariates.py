import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import normalized_mutual_info_score

import deltatopic_scvi as dt
from tests import small

KEYS = {"categorical_covariate_keys": ["site"], "continuous_covariate_keys": "stress"}


def thinned(adata, log_factors):
    """Give the cells an effect on each gene, by keeping only some of its molecules."""
    rng = np.random.default_rng(0)
    for layer in small.LAYERS:
        adata.layers[layer] = rng.binomial(adata.layers[layer].toarray().astype(int), np.exp(log_factors))
    adata.X = adata.layers["spliced"]
    return adata


@pytest.fixture
def stressed():
    adata, rng = small.simulate(400, depth=(1500, 800), dispersion=0.02), np.random.default_rng(1)
    stress, site = rng.random(400), rng.integers(3, size=400)
    adata.obs["stress"], adata.obs["site"] = 50 + 10 * stress, np.array(list("abc"))[site]
    adata.var["slope"] = -2.0 * (rng.random(150) < 0.3)
    return thinned(adata, np.outer(stress, adata.var["slope"]) - 1.5 * (rng.random((3, 150)) < 0.3)[site])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("DeltaTopic", {}),
        ("NoisyTopic", {}),
        ("NoisyTopic", {"link": "identity"}),
        ("NoisyTopic", {"membership": "single"}),
    ],
)
def test_covariates_are_fitted_and_stay_out_of_the_topics(stressed, name, options, tmp_path):
    small.train(small.build(stressed, getattr(dt, name), KEYS, **options), max_epochs=40).save(tmp_path)
    model = getattr(dt, name).load(tmp_path, stressed.copy(), "cpu")
    theta = model.get_proportions()
    assert normalized_mutual_info_score(stressed.obs["label"], theta.idxmax(axis=1)) > 0.9
    assert theta.corrwith(stressed.obs["stress"]).abs().max() < 0.15
    calm, hard = stressed.copy(), stressed.copy()
    calm.obs["stress"], hard.obs["stress"] = 50, 60
    cells = [model.read(data).read() for data in (hard, calm)]
    weights, layer, given = model.module.weights()[0], model.module.layers[-1], torch.tensor(theta.to_numpy())
    with torch.no_grad():
        first, second = (
            model.module.frequencies(layer, part, given, weights).log().mean(0) for part in cells
        )
    expressed = stressed.X.mean(0) > 1
    assert np.polyfit(stressed.var["slope"][expressed], (first - second).numpy()[expressed], 1)[
        0
    ] == pytest.approx(1, abs=0.2)


def test_a_query_brings_a_new_category(stressed):
    new = (stressed.obs["site"] == "c").to_numpy()
    reference, query = stressed[~new].copy(), stressed[new].copy()
    model = small.train(small.build(reference, dt.BALSAM, KEYS), max_epochs=15)
    with pytest.raises(ValueError, match="load_query_data"):
        model.get_latent_representation(query)
    mapped = small.train(dt.BALSAM.load_query_data(query, model))
    np.testing.assert_allclose(mapped.get_proportions(reference), model.get_proportions(), atol=1e-3)
    assert (
        normalized_mutual_info_score(query.obs["label"], mapped.get_latent_representation().argmax(1)) > 0.9
    )
    assert mapped.get_elbo() > model.get_elbo(from_site(query, "a")) + 20


def from_site(adata, site):
    adata = adata.copy()
    adata.obs["site"] = site
    return adata


@pytest.mark.parametrize("whole_batches", [True, False])
def test_batch_offsets_leave_a_condition_to_the_topics(counts, whole_batches):
    counts.obs["sample"] = np.arange(300) % 4
    counts.obs["treated"] = counts.obs["sample"] >= 2 if whole_batches else np.arange(300) < 140
    rng = np.random.default_rng(0)
    thinned(counts, -np.outer(counts.obs["sample"] >= 2, rng.random(150) < 0.3).astype(float))
    model = small.train(small.build(counts, dt.BALSAM, {"batch_key": "sample", "condition_key": "treated"}))
    bias = model.module.decoders["rna"].layer_bias("counts").detach()
    assert ((bias[2:].mean(0) - bias[:2].mean(0)).abs().max() < 1e-5) == whole_batches
    assert (bias[0] - bias[1]).abs().max() > 0.01
    del counts.obs["treated"]
    assert np.isfinite(model.get_elbo())


@pytest.mark.parametrize(
    ("setup", "message"),
    [
        ({"batch_key": "stress"}, "`batch_key` names categories.*continuous_covariate_keys"),
        ({"categorical_covariate_keys": ["stress"]}, "floating-point"),
        ({"continuous_covariate_keys": ["site"]}, "must hold finite numbers"),
        ({"continuous_covariate_keys": ["gaps"]}, "missing for 1 cells"),
        ({"batch_key": "site", "condition_key": "site"}, "given twice"),
    ],
)
def test_unfit_columns_are_refused(stressed, setup, message):
    stressed.obs["gaps"] = pd.Series(1.0, stressed.obs_names[1:])
    with pytest.raises(ValueError, match=message):
        dt.BALSAM.setup_anndata(stressed, **setup)


def test_a_few_cells_may_each_have_another_dose(counts):
    counts.obs["dose"] = np.arange(300) % 4 / 10
    model = small.train(small.build(counts, dt.BALSAM, {"batch_key": "dose"}), max_epochs=1, finish=False)
    np.testing.assert_allclose(model.get_proportions(counts[:4]), model.get_proportions()[:4], atol=1e-4)
