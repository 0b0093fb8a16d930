import numpy as np
import pandas as pd
import pytest
from anndata import AnnData

import deltatopic_scvi as dt
from tests import small


def test_topics_by_group_are_means():
    means = dt.tl.topics_by_group(np.array([[1, 0], [0.5, 0.5], [0.2, 0.8]]), ["b", "b", "a"])
    assert means.to_dict("index") == {
        "a": {"topic_0": 0.2, "topic_1": 0.8},
        "b": {"topic_0": 0.75, "topic_1": 0.25},
    }


def test_marker_scores_skip_absent_genes_and_keep_a_repeated_name_strongest():
    loadings = pd.DataFrame({"one": [1, -3, 5], "two": [2, 0, 0]}, ["Ins1", "Ins1", "Gcg"])
    with pytest.warns(UserWarning, match="No marker of 'ductal'"):
        scores = dt.tl.marker_scores(
            loadings, {"both": ["Ins1", "Gcg", "Sst"], "alpha": "Gcg", "ductal": ["Sox9"]}
        )
    np.testing.assert_array_equal(scores, [[1, 1], [5, 0], [np.nan, np.nan]])


def test_ensembl_versions_are_ignored():
    loadings = pd.Series({"ENSG01.4": 1.0, "ENSG02.12": 3.0})
    with pytest.warns(UserWarning, match="Matched 2 genes"):
        assert dt.tl.marker_scores(loadings, {"set": ["ENSG01", "ENSG02"]}).iloc[0, 0] == 2


def test_case_counts_where_the_lists_agree_on_it():
    loadings = pd.Series({"Dl": 100.0} | {f"g{n}": 1.0 for n in range(20)})
    assert dt.tl.marker_scores(loadings, {"set": ["dl", *loadings.index[1:]]}).iloc[0, 0] == 1


@pytest.mark.parametrize(
    ("loadings", "message"),
    [
        (np.ones((2, 2)), "genes x topics DataFrame"),
        (pd.DataFrame({"gene": ["a"], "topic": [1]}), "index_col=0"),
        (pd.DataFrame({"topic": [np.inf]}), "infinite"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), "repeat"),
    ],
)
def test_bad_loadings_are_explained(loadings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        dt.tl.marker_scores(loadings, {"set": ["a"]})


def test_genes_that_the_model_lacks_are_left_out_of_an_annotated_anndata():
    adata = small.simulate()
    model = small.fit(adata[:, :100].copy(), dt.BALSAM)
    model.annotate(adata)
    markers = {"some": adata.var_names[80:120]}
    for tool in (dt.tl.marker_scores, dt.tl.gsea):
        pd.testing.assert_frame_equal(tool(adata, markers), tool(model.get_loadings(), markers))


def test_several_columns_and_cells_without_counts():
    obs = pd.DataFrame({"type": list("aabbb"), "dose": [1, 2, 1, 1, 3]}, list("vwxyz"))
    obs["topic"] = pd.Categorical(["p", "q", "p", "q", None])
    theta = np.array([[1, 0], [0.4, 0.6], [0.8, 0.2], [0.2, 0.8], [0.5, 0.5]])
    adata = AnnData(obs=obs, obsm={"X_topics": theta}, uns={"topics": {"names": ["p", "q"]}})
    expected = {("a", 1): 1, ("a", 2): 0.4, ("b", 1): 0.5}
    assert dt.tl.topics_by_group(adata, ["type", "dose"])["p"].to_dict() == expected
    blanked = np.where(obs[["topic"]].isna(), np.nan, theta)
    assert dt.tl.topics_by_group(blanked, obs[["type", "dose"]])["topic_0"].to_dict() == expected
    adata.obs["topic"] = adata.obs["topic"].map({"p": "mine"})
    assert len(dt.tl.topics_by_group(adata, ["type", "dose"])) == 4
