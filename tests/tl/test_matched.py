"""Enrichment and marker scores allow for abundant genes getting loadings more readily."""

import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from scipy import sparse

import deltatopic_scvi as dt
from deltatopic_scvi._inputs import EXPRESSION, with_expression
from deltatopic_scvi.tl._matched import matched_tails, strata_of

GENES = pd.Index([f"g{gene}" for gene in range(2000)])
LEVELS = pd.Series(np.geomspace(100, 0.01, 2000), GENES)


@pytest.fixture
def loadings():
    """Abundant genes are on more often. `planted` has a program, and `idle` only a trace of abundance."""
    rng = np.random.default_rng(0)
    on = rng.random((2000, 6)) < np.geomspace(0.4, 0.01, 2000)[:, None]
    table = pd.DataFrame(on * rng.gamma(4, 0.4, on.shape) + rng.normal(0, 0.005, on.shape), GENES)
    table = table.set_axis(["planted", *"abcde"], axis=1).assign(
        idle=-0.02 * LEVELS.rank(pct=True), empty=0.0
    )
    table.loc[GENES[:900:30], "planted"] = 3
    return table


@pytest.fixture
def sets():
    rng = np.random.default_rng(1)
    return {n: rng.choice(GENES[:700], 40, replace=False) for n in range(80)} | {"real": GENES[:900:30]}


def test_tails_equal_those_of_drawn_sets():
    rng = np.random.default_rng(0)
    scores = rng.random(1000) * (rng.random(1000) < np.linspace(0.5, 0.02, 1000))
    strata = strata_of(-np.arange(1000.0))
    places = np.arange(0, 1000, 25)
    drawn = np.column_stack([rng.choice(np.flatnonzero(strata == strata[gene]), 40_000) for gene in places])
    best = drawn[np.argsort(-scores[drawn].sum(axis=1))[[40, 400, 4000]]]
    members = sparse.csr_array((np.ones(120), (np.arange(3).repeat(40), best.ravel())), (3, 1000))
    np.testing.assert_allclose(matched_tails(scores, members, strata), [0.001, 0.01, 0.1], rtol=0.25)


def test_sets_of_abundant_genes_are_not_called_and_a_program_is(loadings, sets):
    alone = dt.tl.gsea(loadings["a"], sets)
    assert (alone["pvalue"] < 0.05).mean() > 0.3
    result = dt.tl.gsea(with_expression(loadings, LEVELS), sets)
    assert (result.query("topic not in ['idle', 'empty']")["pvalue"] < 0.05).mean() < 0.05
    assert result.query("qvalue < 0.05")[["topic", "gene_set"]].to_numpy().tolist() == [["planted", "real"]]
    assert (result.query("topic in ['idle', 'empty']")["pvalue"] == 1).all()


def test_expression_survives_what_users_do_to_the_table(loadings, sets):
    expected = dt.tl.marker_scores(loadings, sets, expression=LEVELS)
    assert abs(expected["a"].mean()) < 0.03 < 0.3 < dt.tl.marker_scores(loadings, sets)["a"].mean()
    adata = AnnData(var=LEVELS.to_frame(EXPRESSION), varm={"loadings_beta": loadings.copy()})
    adata.uns["topics"] = {"components": ["beta"]}
    by_id = with_expression(loadings.add_prefix("id_", axis=0), LEVELS)
    renamed = by_id.rename(index=lambda name: name[3:]).sort_values("b")
    for form in (adata, renamed, with_expression(loadings, LEVELS)["a"]):
        np.testing.assert_allclose(dt.tl.marker_scores(form, sets)["a"], expected["a"], atol=1e-9)
    with pytest.raises(ValueError, match="lacks many"):
        dt.tl.gsea(loadings, sets, expression=LEVELS[:100])
