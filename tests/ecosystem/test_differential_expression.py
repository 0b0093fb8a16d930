import numpy as np
import pandas as pd
import pytest
import scvi

import deltatopic_scvi as dt
from tests.ecosystem.models import N_GENES, simulated, trained, true_log2_fold_change, untrained

QUICK = {"silent": True, "n_samples_overall": 400}


def test_fold_changes_and_calls_are_the_layers_true_ones(name):
    # More genes than the shared models have, so that a cell's topics are certain enough for calls.
    adata = dt.datasets.simulate(300, 400, 3, depth=2000, delta_density=0.2, n_batches=2)
    adata.obs["label"] = adata.obs["label"].cat.rename_categories(["a", "b", "c"])
    model, layers = untrained(name, adata), ["spliced", "unspliced"]
    model.train(max_epochs=20, enable_progress_bar=False)
    for layer in layers if name == "DeltaTopic" else layers[:1]:
        result = model.differential_expression(
            None, "label", "a", "b", mode="change", layer=layer, batch_correction=True, **QUICK
        )
        result = result[result["raw_mean1"] + result["raw_mean2"] > 4]
        truths = pd.DataFrame({one: true_log2_fold_change(adata, one) for one in layers}).loc[result.index]
        correlations = truths.corrwith(result["lfc_mean"])
        assert correlations.idxmax() == layer
        assert correlations[layer] > 0.9
        assert 0.6 < np.polyfit(truths[layer], result["lfc_mean"], 1)[0] < 1.1  # the prior shrinks
        agreement = (truths[layer] * np.sign(result["lfc_mean"]))[result["is_de_fdr_0.05"]]
        assert len(agreement) >= 5
        assert (agreement > 0).mean() >= 0.95
        assert (agreement > 0.25).mean() >= 0.9


def test_known_conditions_that_differ_only_by_chance_give_no_call():
    adata = dt.datasets.simulate(200, 300, 1)
    adata.obs["half"] = np.arange(200) % 2
    dt.NoisyTopic.setup_anndata(adata, labels_key="half")
    model = dt.NoisyTopic(adata)
    model.train(max_epochs=10, enable_progress_bar=False)
    for spelt_out in ({}, {"change_fn": "log-fold", "m1_domain_fn": None}):
        result = model.differential_expression(groupby="half", mode="change", **spelt_out, **QUICK)
        assert not result["is_de_fdr_0.05"].any()


def test_random_halves_give_no_call(model):
    half = np.random.default_rng(0).random(model.adata.n_obs) < 0.5
    assert not model.differential_expression(idx1=half, mode="change", **QUICK)["is_de_fdr_0.05"].any()


@pytest.mark.parametrize("mode", ["vanilla", "change"])
@pytest.mark.parametrize("layer", ["spliced", "unspliced"])
def test_columns_and_raw_statistics_are_scvis(mode, layer):
    adata = simulated()
    scvi.model.SCVI.setup_anndata(adata, layer=layer)
    reference = scvi.model.SCVI(adata, n_hidden=4)
    reference.is_trained = True  # what is compared doesn't depend on the weights
    theirs, ours = (
        method(groupby="label", mode=mode, **QUICK, **options)
        .reset_index()
        .set_index(["comparison", "index"])
        for method, options in (
            (reference.differential_expression, {}),
            (trained("DeltaTopic").differential_expression, {"layer": layer, "batch_size": 70}),
        )
    )
    assert set(ours) == set(theirs)
    raw = theirs.filter(regex="^raw|^non_zeros")
    np.testing.assert_allclose(ours.loc[raw.index, raw.columns], raw, rtol=1e-4)


def test_every_way_to_name_the_cells_agrees(model):
    obs = model.adata.obs.copy()
    expected = model.differential_expression(None, "label", ["a"], "b", **QUICK)
    a, b = obs["label"] == "a", obs["label"] == "b"
    for idx1, idx2 in (("label == 'a'", "label == 'b'"), (a, np.flatnonzero(b)), (obs.index[a], b.tolist())):
        result = model.differential_expression(idx1=idx1, idx2=idx2, **QUICK)
        pd.testing.assert_frame_equal(result, expected.drop(columns=["comparison", "group1", "group2"]))
    pd.testing.assert_frame_equal(model.adata.obs, obs)


def test_batch_correction_removes_what_only_batches_differ_in(model):
    plain, corrected = (
        model.differential_expression(None, "batch", "batch_0", mode="change", batch_correction=on, **QUICK)
        for on in (False, True)
    )
    assert corrected["lfc_mean"].abs().mean() < 0.4 * plain["lfc_mean"].abs().mean()


def test_data_on_disk_with_other_genes(model, tmp_path):
    model.adata[:, :0:-1].copy().write_h5ad(tmp_path / "data.h5ad")
    on_disk = dt.io.read_counts(tmp_path / "data.h5ad", backed=True)
    with pytest.warns(UserWarning, match="missing"):
        result = model.differential_expression(on_disk, "label", "a", **QUICK)
    assert len(result) == N_GENES - 1
    expected = model.differential_expression(None, "label", "a", **QUICK).loc[result.index]
    np.testing.assert_allclose(result["raw_mean1"], expected["raw_mean1"])
    assert np.corrcoef(result["proba_m1"], expected["proba_m1"])[0, 1] > 0.98


def test_noisy_topic_with_known_conditions():
    model = untrained("NoisyTopic", labels_key="label")
    model.train(max_epochs=5, enable_progress_bar=False)
    result = model.differential_expression(
        None, "label", "a", "b", mode="change", batch_correction=True, **QUICK
    )
    means = model.get_topic_means().loc[result.index]
    assert np.corrcoef(result["lfc_mean"], np.log(means["a"] / means["b"]))[0, 1] > 0.99


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either `groupby`"),
        ({"groupby": "nothing"}, "no column 'nothing'"),
        ({"groupby": "label", "group1": "z"}, "`group1` must be one of"),
        ({"groupby": "label", "group1": "a", "group2": "a"}, "only one group"),
        ({"idx1": [0, 1], "idx2": [1, 2]}, "share cells"),
        ({"groupby": "label", "layer": "other"}, "`layer` must be one of"),
        ({"groupby": "label", "weights": "importance"}, "don't apply"),
        ({"groupby": "label", "batchid1": ["batch_0"]}, "only with `batch_correction"),
    ],
)
def test_refusals(options, message):
    with pytest.raises((ValueError, KeyError, NotImplementedError), match=message):
        trained("BALSAM").differential_expression(**options)


@pytest.mark.parametrize("batch_correction", [False, True])
def test_genes_in_parts_get_what_scvi_gives_them_together(model, monkeypatch, batch_correction):
    options = {"groupby": "label", "group1": "a", "mode": "change", "n_samples_overall": 200, "silent": True}
    options |= {"batch_correction": batch_correction, "threshold_counts": 1.0}
    together = model.differential_expression(**options).sort_index()
    monkeypatch.setattr("deltatopic_scvi.interop._differential._VALUES_AT_ONCE", 200 * 25)
    parts = model.differential_expression(**options).sort_index()
    assert together["pseudocounts"].iloc[0] > 1e-8
    for column in ("pseudocounts", "lfc_mean", "scale1", "proba_de"):
        np.testing.assert_allclose(
            parts[column],
            together[column],
            rtol=1e-3,
            atol=0.01 * (column == "proba_de") + 1e-5 * (column == "lfc_mean"),
        )
