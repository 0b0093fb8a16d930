import numpy as np
import pandas as pd
import pytest
from anndata import AnnData, read_h5ad
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, sparse, stats
from statsmodels.duration.hazard_regression import PHReg

import deltatopic_scvi as dt
from deltatopic_scvi._keys import topic_names
from deltatopic_scvi.tl._cox import CoxModel
from tests.reference import shared_path
from tests.tl.cohorts import planted_cohort


@pytest.fixture
def loadings():
    rng = np.random.default_rng(0)
    values = np.kron(np.eye(8), np.ones((15, 1))) * rng.normal(size=(120, 8))
    return pd.DataFrame(values, [f"Gene{gene}" for gene in range(120)], topic_names(8))


@pytest.fixture
def cohort(loadings):
    return planted_cohort(loadings["topic_3"], n_samples=120)


@pytest.fixture(scope="module")
def real():
    folder = shared_path("data/survival")
    cohorts = {
        path.name.split("_")[0]: AnnData(
            pd.read_csv(path, index_col=0),
            obs=pd.read_csv(str(path).replace("expr.csv.gz", "clinical.csv"), index_col=0),
        )
        for path in sorted(folder.glob("cohorts/*_expr.csv.gz"))
    }
    return pd.read_csv(folder / "loadings.csv", index_col=0), cohorts


def assert_same(result, expected):
    np.testing.assert_allclose(
        result.cohorts[["log_hr", "se"]], expected.cohorts[["log_hr", "se"]], atol=1e-7
    )


def test_equals_r(real):
    result = dt.tl.survival(*real)
    for table, name, keys in [(result.cohorts, "cox", ["cohort", "topic"]), (result.meta, "meta", ["topic"])]:
        expected = pd.read_csv(shared_path(f"data/survival/expected_{name}.csv"), index_col=keys)
        np.testing.assert_allclose(
            table.set_index(keys).loc[expected.index, expected.columns], expected, atol=1e-5
        )
    assert result.cohorts.query("cohort == 'PCSI'")["n_dropped"].eq(93).all()


def test_is_calibrated_on_permuted_outcomes(real):
    rng, results = np.random.default_rng(0), []
    loadings = pd.DataFrame(rng.normal(size=(85, 32)), real[0].index)
    cohorts = {name: cohort.copy() for name, cohort in real[1].items()}
    for _ in range(20):
        for cohort in cohorts.values():
            cohort.obs[["time", "event"]] = rng.permutation(cohort.obs[["time", "event"]].to_numpy())
        results.append(dt.tl.survival(loadings, cohorts))
    by_cohort, meta = pd.concat(r.cohorts for r in results), pd.concat(r.meta for r in results)
    for pvalues in (by_cohort["pvalue"], by_cohort["logrank_pvalue"], meta["pvalue"]):
        assert 0.03 < (pvalues < 0.05).mean() < 0.075


def test_finds_the_planted_topic_and_no_other(loadings):
    cohorts = {seed: planted_cohort(loadings["topic_3"], log_hr=0.5, seed=seed) for seed in range(3)}
    meta = dt.tl.survival(loadings, cohorts).meta.set_index("topic")
    assert list(meta.index[meta["qvalue"] < 0.05]) == ["topic_3"]
    assert meta.loc["topic_3", "log_hr"] == pytest.approx(0.5, abs=0.12)
    np.testing.assert_allclose(meta["qvalue"], stats.false_discovery_control(meta["pvalue"]))
    assert meta["dl_tau2"].min() == 0


@settings(derandomize=True, deadline=None, max_examples=20)
@given(st.integers(0, 1000), st.integers(1, 40), st.integers(1, 3), st.sampled_from([0, 0.5, 20]))
def test_cox_maximises_statsmodels_likelihood(seed, n_times, n_terms, ridge):
    rng = np.random.default_rng(seed)
    design, time, event = rng.normal(size=(60, n_terms)), rng.integers(n_times, size=60), rng.random(60) < 0.7
    oracle = PHReg(time, design, event, ties="efron")
    beta = optimize.root(lambda beta: oracle.score(beta) - ridge * beta, np.zeros(n_terms)).x
    variance = np.linalg.inv(ridge * np.eye(n_terms) - oracle.hessian(beta))[0, 0]
    np.testing.assert_allclose(CoxModel(time, event).fit(design, ridge), [beta[0], variance**0.5], atol=1e-5)


def test_covariates_equal_statsmodels_and_their_gaps_are_counted(loadings, cohort):
    rng = np.random.default_rng(1)
    cohort.obs["age"] = [np.nan, *rng.normal(60, 10, 119)]
    cohort.obs["stage"] = pd.Categorical(rng.choice(["I", "II", "III"], 120))
    cohort.obs["site"] = "one"
    result = dt.tl.survival(loadings, cohort, covariates=["age", "stage", "site"])
    obs = cohort.obs[1:].assign(score=result.scores["topic_3"].to_numpy())
    oracle = PHReg.from_formula(
        "time ~ score + age + stage", obs, status=obs["event"].to_numpy(), ties="efron"
    )
    fit, at = oracle.fit(), oracle.exog_names.index("score")
    row = result.cohorts.iloc[3]
    assert (row["log_hr"], row["se"], row["n_dropped"]) == pytest.approx(
        (fit.params[at], fit.bse[at], 1), abs=1e-5
    )


def test_a_level_without_events_does_not_spoil_the_score(loadings, cohort):
    lucky = np.isin(np.arange(120), np.flatnonzero(cohort.obs["event"] == 0)[:4])
    cohort.obs["lucky"] = lucky
    adjusted = dt.tl.survival(loadings, cohort, covariates="lucky")
    np.testing.assert_allclose(
        adjusted.meta["z"], dt.tl.survival(loadings, cohort[~lucky]).meta["z"], atol=1e-4
    )


def test_separation_has_no_estimate_unless_penalised():
    time, event, score = np.arange(20.0), np.ones(20, bool), np.linspace(2, -2, 20)[:, None]
    assert np.isnan(CoxModel(time, event).fit(score, 0)).all()
    assert 0 < CoxModel(time, event).fit(score, 1)[0] < 10


def test_a_topic_without_signal_spoils_nothing(loadings, cohort):
    flat = cohort[:, 15:].copy()  # lacks topic 0
    flat.X[:, :15] = 7.3  # and topic 1 is constant
    with pytest.warns(UserWarning, match="under half"), pytest.warns(UserWarning, match="No estimate"):
        result = dt.tl.survival(loadings.assign(empty=0.0), {"whole": cohort, "flat": flat})
    assert list(result.meta["n_cohorts"]) == [1, 1, 2, 2, 2, 2, 2, 2, 0]
    np.testing.assert_allclose(result.meta["dl_log_hr"][:2], result.cohorts["log_hr"][:2])
    assert list(result.meta["qvalue"].isna()) == [False] * 8 + [True]
    assert list(result.cohorts.query("cohort == 'flat'")["overlap"][:2]) == [0, 1]


@pytest.mark.parametrize(
    ("censored", "event", "event_value"),
    [
        (False, True, None),
        ("Alive", " DEAD", None),
        ("0:LIVING", "1:DECEASED", None),
        ("0.0", "1.0", None),
        (1, 2, 2),
        (1.0, 0.0, 0),
        ("NED", "DOD", ["dod", "DOC"]),
    ],
)
def test_event_codes(loadings, cohort, censored, event, event_value):
    expected = dt.tl.survival(loadings, cohort)
    cohort.obs["event"] = pd.Categorical(cohort.obs["event"].map({0: censored, 1: event}))
    assert_same(dt.tl.survival(loadings, cohort, event_value=event_value), expected)


def test_other_forms_of_one_cohort_agree(loadings, cohort, tmp_path):
    expected = dt.tl.survival(loadings, cohort)
    other = cohort[:, ::-1].copy()
    other.layers["log"], other.X = sparse.csr_matrix(other.X), None
    other.var_names = other.var_names.str.upper()
    other.obs["time"] = pd.to_timedelta(other.obs["time"], unit="D")
    with pytest.warns(UserWarning, match="ignoring case"):
        assert_same(dt.tl.survival(loadings, other, layer="log"), expected)
    with pytest.warns(UserWarning, match="not unique"):
        probes = cohort[:, [0, *range(120)]].copy()
    assert_same(dt.tl.survival(pd.concat([0 * loadings[:5], loadings]), probes), expected)
    cohort.write_h5ad(tmp_path / "cohort.h5ad")
    assert_same(dt.tl.survival(loadings, read_h5ad(tmp_path / "cohort.h5ad", backed="r")), expected)


def test_missing_expression_counts_as_the_mean(loadings, cohort):
    cohort.X[0, 50] = cohort.X[1:, 50].mean()
    expected = dt.tl.survival(loadings, cohort)
    cohort.X[0, 50] = np.nan
    with pytest.warns(UserWarning, match="1 missing"):
        assert_same(dt.tl.survival(loadings, cohort), expected)


@pytest.mark.parametrize("scale", [1, 1e-6])
def test_real_linear_expression_is_refused_at_any_scale(scale):
    expression = pd.read_csv(shared_path("data/survival/tcga_paad/expr.csv.gz"), index_col=0)
    obs = pd.read_csv(shared_path("data/survival/tcga_paad/clinical.csv"), index_col=0)
    weights = pd.Series(1.0, ["KRT19", "S100A6"])
    with pytest.raises(ValueError, match="linear"):
        dt.tl.survival(weights, AnnData(expression * scale, obs=obs))
    assert dt.tl.survival(weights, AnnData(np.log1p(expression), obs=obs)).cohorts["n"].item() == 130


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"event": np.tile([1, 2], 60)}, {}, "two ways"),
        ({"event": np.tile([0, 1, 2], 40)}, {}, "two ways"),
        ({"censored": np.tile([0, 1], 60)}, {"event_key": "censored"}, "two ways"),
        ({"event": 0}, {}, "no events"),
        ({"event": np.nan}, {}, "no events"),
        ({"time": -1}, {}, "zero or more"),
        ({"time": "12 months"}, {}, "12 months"),
        ({}, {"time_key": "os"}, "no column 'os'"),
        ({"age": [">89", *map(str, range(119))]}, {"covariates": "age"}, "mixes numbers with '>89'"),
        ({}, {"layer": "log"}, "no layer 'log'"),
        ({"id": [f"p{n}" for n in range(120)]}, {"covariates": "id"}, "119 terms"),
    ],
)
def test_bad_outcomes_are_explained(loadings, cohort, columns, options, message):
    cohort.obs = cohort.obs.assign(**columns)
    with pytest.raises(ValueError, match=f"Cohort 'A': .*{message}"):
        dt.tl.survival(loadings, {"A": cohort}, **options)


def test_bad_expression_is_explained(loadings, cohort):
    with pytest.raises(ValueError, match=r"shares 3 of 120.*names match, but it measured only 3"):
        dt.tl.survival(loadings, cohort[:, :3])
    with pytest.raises(ValueError, match=r"shares 0 of 120.*kind of name"):
        dt.tl.survival(loadings.add_prefix("x", axis=0), cohort)
    expected = dt.tl.survival(loadings, cohort)
    cohort.X *= 100
    with pytest.raises(ValueError, match="linear"):
        dt.tl.survival(loadings, cohort)
    assert_same(dt.tl.survival(loadings, cohort, assume_log=True), expected)


def test_times_missing_by_outcome_are_refused_and_others_dropped(loadings, cohort):
    time = cohort.obs["time"].copy()
    cohort.obs["time"] = time.where(np.arange(120) % 4 > 0)
    assert dt.tl.survival(loadings, cohort).cohorts["n_dropped"][0] == 30
    for known in (
        cohort.obs["event"] == 1,
        cohort.obs["event"] == 0,
        cohort.obs.eval("event == 1 or time > 900"),
    ):
        cohort.obs["time"] = time.where(known)
        with pytest.raises(ValueError, match="last follow-up"):
            dt.tl.survival(loadings, cohort)


def test_a_status_that_is_neither_outcome_is_missing(loadings, cohort):
    expected = dt.tl.survival(loadings, cohort[2:])
    status = list(cohort.obs["event"].map({0: "Alive", 1: "Dead"})[2:])
    cohort.obs["event"] = ["[Discrepancy]", "Not Reported", *status]
    assert_same(dt.tl.survival(loadings, cohort, event_value="Dead"), expected)
    cohort.obs["event"] = ["pending", "pending", *status]
    with pytest.raises(ValueError, match=r"'alive', 'pending'.*censored_value"):
        dt.tl.survival(loadings, cohort, event_value="Dead")
    assert_same(dt.tl.survival(loadings, cohort, event_value="Dead", censored_value="Alive"), expected)


@pytest.mark.filterwarnings("error")
def test_empty_topics_are_not_tested(loadings, cohort):
    signed = loadings - 0.01
    result = dt.tl.survival(signed.assign(empty=0.0, trace=-0.001), cohort)
    np.testing.assert_allclose(
        result.meta["qvalue"], [*dt.tl.survival(signed, cohort).meta["qvalue"], np.nan, np.nan]
    )
