import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import deltatopic_scvi as dt
from deltatopic_scvi._inputs import Study
from deltatopic_scvi.tl._usage_model import _moderated, _regress
from tests.tl.studies import study


def usage(adata, key="condition", **options):
    return dt.tl.differential_usage(adata, key, **{"sample_key": "sample"} | options)


def scaled(adata, log_fold):
    """With `topic_0` changed by each cell's `log_fold`."""
    theta = adata.obsm["X_topics"].copy()
    theta[:, 0] *= np.exp(np.asarray(log_fold, float))
    adata.obsm["X_topics"] = theta / theta.sum(axis=1, keepdims=True)
    return adata


@given(st.integers(0, 1000))
def test_regression_equals_statsmodels_with_every_term_written_out(seed):
    rng = np.random.default_rng(seed)
    obs = pd.DataFrame({"level": list("abc") * 6, "donor": np.repeat(list("uvwxyz"), 3)})
    obs = obs.assign(sample=obs.index, age=rng.normal(50, 9, 18), y=rng.normal(size=18), lane=list("pq") * 9)
    weights = rng.uniform(0.1, 3, 18)
    design = Study(obs, "level", "sample", ["age", "donor", "lane"]).design(np.arange(18))
    effect, unscaled, scale = _regress(obs[["y"]].to_numpy(), weights, design)
    oracle, terms = (
        smf.wls("y ~ level + age + donor + lane", obs, weights=weights).fit(),
        ["level[T.b]", "level[T.c]"],
    )
    np.testing.assert_allclose(
        [effect[:, 0], np.sqrt(unscaled * scale)], [oracle.params[terms], oracle.bse[terms]]
    )


def test_shared_variance_recovers_its_prior():
    rng = np.random.default_rng(0)
    true = 2 * 5 / rng.chisquare(5, 20_000)
    seen = true * rng.chisquare(4, 20_000) / 4
    shrunk, prior_df = _moderated(seen, 4)
    assert prior_df == pytest.approx(5, abs=0.3)
    np.testing.assert_allclose(shrunk, (5 * 2 + 4 * seen) / 9, rtol=0.05)


@pytest.mark.parametrize("options", [{}, {"by_size": True}])
def test_holds_its_error_rate_and_beats_a_t_test_with_three_a_side(options):
    ours, plain = [], []
    for seed in range(40):
        adata = study(3, fold=2.2, n_topics=16, cells=(20, 200), seed=seed, **options)
        ours.append(usage(adata)["pvalue"] < 0.05)
        means = dt.tl.topics_by_group(adata, "sample")["topic_0"]
        plain.append(stats.ttest_ind(means[:3], means[3:]).pvalue < 0.05)
    assert 0.015 < np.mean(ours, axis=0)[1:].mean() < 0.07
    assert np.mean(ours, axis=0)[0] > np.mean(plain)


def test_one_topics_rise_is_not_the_others_fall():
    result = usage(study(30, fold=4, n_topics=5))
    assert result.query("qvalue < 0.05")["topic"].tolist() == ["topic_0"]
    assert result["effect"][0] == pytest.approx(np.log(4), abs=0.25)
    assert result.iloc[0][["group", "contrast", "n_samples"]].tolist() == ["all", "stim vs ctrl", 60]


def test_pairing_by_covariate_or_by_sample_removes_the_donors_differences():
    adata = study(8, fold=1.8)
    scaled(adata, np.linspace(-4, 4, 8)[adata.obs["donor"].cat.codes])
    paired = usage(adata, covariates=["donor"])
    assert paired["pvalue"][0] < 0.02 < 0.1 < usage(adata)["pvalue"][0]
    pd.testing.assert_frame_equal(usage(adata, sample_key="donor"), paired)


def test_numbers_levels_and_covariates():
    adata = study(12)
    adata.obs["day"] = adata.obs["sample"].astype(int) % 3 * 2
    scaled(adata, 0.5 * adata.obs["day"])
    slope = usage(adata, "day")
    assert (slope["contrast"][0], slope["qvalue"].idxmin()) == ("day", 0)
    levels = usage(adata, "day", reference=4).query("topic == 'topic_0'").set_index("contrast")["effect"]
    assert levels["0 vs 4"] < levels["2 vs 4"] < 0
    assert levels["0 vs 4"] == pytest.approx(-4 * slope["effect"][0], rel=0.1)
    adata.obs["late"] = (adata.obs["day"] == 4) | (adata.obs["sample"].astype(int) < 5)
    assert usage(adata, "late")["pvalue"][0] < 0.01 < usage(adata, "late", covariates="day")["pvalue"][0]


def test_groups_empty_topics_and_cells_without_counts():
    adata = study(4, fold=4)
    adata.obs["type"] = np.where(np.arange(adata.n_obs) < 30, "one sample's", "common")
    theta = np.column_stack([adata.obsm["X_topics"], np.zeros(adata.n_obs)])
    theta[-20:] = np.nan
    adata.obsm["X_topics"] = theta
    result = usage(adata, groupby="type").set_index(["group", "topic"])
    assert result.loc["one sample's", "pvalue"].isna().all()
    assert result.loc["common", "qvalue"].isna().tolist() == [False] * 10 + [True]
    np.testing.assert_allclose(result.loc["common", "qvalue"], usage(adata[30:-20])["qvalue"])


@pytest.mark.parametrize(
    ("key", "options", "message"),
    [
        ("condition", {"sample_key": "condition"}, "no replicates"),
        ("condition", {"sample_key": "same"}, "no replicates"),
        ("sample", {}, "no replicates"),
        ("same", {}, "nothing to compare"),
        ("condition", {"covariates": ["lane"]}, "confounded with 'lane'"),
        ("condition", {"covariates": ["donor", "lane"]}, "confounded with 'lane'"),
        ("condition", {"covariates": ["dose"]}, "confounded with 'dose'"),
        ("condition", {"covariates": ["sample"]}, "confounded with 'sample'"),
        ("condition", {"covariates": ["type"]}, "varies within sample"),
        ("condition", {"groupby": "lane"}, "No group"),
        ("condition", {"reference": "Ctrl"}, "'ctrl', 'stim'"),
        ("pseudotime", {}, "from cell to cell"),
    ],
)
def test_designs_that_cannot_answer_are_refused(key, options, message):
    adata = study(3)
    treated, cell = adata.obs["condition"] == "stim", np.arange(adata.n_obs)
    adata.obs = adata.obs.assign(
        same="x", lane=treated.map(str), dose=5.0 * treated, type=cell % 2 == 0, pseudotime=cell / 9
    )
    with pytest.raises(ValueError, match=message):
        usage(adata, key, **options)
