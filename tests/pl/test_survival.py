import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from matplotlib.colors import to_hex

import deltatopic_scvi as dt
from tests.tl.cohorts import planted_cohort

PLANTED = "$beta^$"


@pytest.fixture
def result(annotated):
    cohorts = {
        f"${seed}^$": planted_cohort(annotated.varm["loadings_rho"][PLANTED], seed=seed) for seed in (1, 2)
    }
    return dt.tl.survival(annotated, cohorts, component="rho")


def test_kaplan_meier_equals_the_product_by_hand():
    obs = pd.DataFrame(
        {"time": [1, 2, 3, 4, 2, 5, 6, 6], "event": [1, 0, 1, 0, 1, 1, 0, 0]}, list("abcdefgh")
    )
    cohort = AnnData(pd.DataFrame({"gene": [2.0] * 4 + [1.0] * 4}, obs.index), obs=obs)
    ax = dt.pl.kaplan_meier(dt.tl.survival(pd.Series({"gene": 1.0}), cohort), "topic_0")
    np.testing.assert_allclose(ax.lines[0].get_xydata(), [[0, 1], [1, 0.75], [3, 0.375], [4, 0.375]])
    np.testing.assert_allclose(ax.lines[1].get_xydata(), [[2, 0.75], [4, 0.375]])
    assert (
        " ".join(text.get_text() for text in ax.texts)
        == "At risk Positive 4 4 3 2 1 0 0 Negative 4 4 4 3 3 3 2"
    )


def test_kaplan_meier_pools_only_cohorts_in_one_unit(result):
    ax = dt.pl.kaplan_meier(result, PLANTED, cohort="$1^$")
    ax.figure.canvas.draw()
    assert ax.get_legend().get_title().get_text().endswith(f"{result.cohorts['logrank_pvalue'][2]:.2g}")
    assert dt.pl.kaplan_meier(result, PLANTED).get_title().endswith("in 2 cohorts")
    result.outcomes.loc[["$1^$"], "time"] /= 30
    with pytest.raises(ValueError, match="units"):
        dt.pl.kaplan_meier(result, PLANTED)


def test_forest_draws_each_cohort_and_both_pooled_estimates(result):
    ax = dt.pl.forest(result, PLANTED)
    ax.figure.canvas.draw()
    cohorts, pooled = result.cohorts[result.cohorts["topic"] == PLANTED], result.meta.iloc[2]
    centres = np.array([*cohorts["log_hr"], pooled["log_hr"], pooled["dl_log_hr"]])
    errors = np.array([*cohorts["se"], pooled["se"], pooled["dl_se"]])
    bars = [lines.get_segments()[0][:, 0] for lines in ax.collections]
    np.testing.assert_allclose(bars, centres[:, None] + np.outer(errors, [-1.96, 1.96]), atol=1e-4)
    np.testing.assert_allclose(
        [float(label.get_text()) for label in ax.get_xticklabels()], np.exp(ax.get_xticks())
    )
    assert dt.pl.forest(result).get_yticklabels()[0].get_text() == r"\$beta^\$"


def test_volcano_names_the_discovery_in_its_colour(result, annotated):
    ax = dt.pl.volcano(result)
    ax.figure.canvas.draw()
    best = result.meta.iloc[2]
    assert [text.get_text() for text in ax.texts] == [r"\$beta^\$"]
    np.testing.assert_allclose(
        ax.collections[0].get_offsets()[0], [best["log_hr"], -np.log10(best["pvalue"])]
    )
    assert to_hex(ax.collections[0].get_facecolors()[0]) == annotated.uns["topic_colors"][2]


@pytest.mark.filterwarnings("ignore:No estimate", "ignore:The genes of")
def test_topics_without_an_estimate_are_drawn_as_such(annotated):
    weights = annotated.varm["loadings_rho"][PLANTED]
    loadings = pd.DataFrame({"live": weights, "dead": pd.Series({"unmeasured": 1.0}), "empty": 0.0}).fillna(0)
    result = dt.tl.survival(loadings, planted_cohort(weights))
    assert [text.get_text() for text in dt.pl.forest(result).texts[1:]] == ["no estimate"]
    assert len(dt.pl.volcano(result, effects="random").collections[0].get_offsets()) == 1
    with pytest.raises(ValueError, match="no score"):
        dt.pl.kaplan_meier(result, "dead")
