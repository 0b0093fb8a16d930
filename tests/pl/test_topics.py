import numpy as np
import pandas as pd
import pytest

import deltatopic_scvi as dt


@pytest.fixture
def sparse_fit(annotated):
    """The last topic is empty, and the first ten cells have no counts."""
    theta = annotated.obsm["X_topics"] * [1, 1, 1, 0]
    annotated.obsm["X_topics"] = theta / theta.sum(axis=1, keepdims=True)
    for table in annotated.varm.values():
        table["topic_3"] = 0.0
    annotated.obs.loc[annotated.obs_names[:10], "topic"] = np.nan
    return annotated


def test_embedding_puts_each_cell_at_its_place(sparse_fit):
    sparse_fit.obsm["spatial"] = np.column_stack([np.arange(300), np.ones(300)])
    axes = dt.pl.embedding(sparse_fit)
    axes[0].figure.canvas.draw()
    assert len(axes) == 3
    assert axes[1].yaxis_inverted()
    dots = axes[1].collections[0]
    cells = dots.get_offsets()[:, 0].astype(int)
    assert sorted(cells) == list(range(10, 300))
    np.testing.assert_allclose(dots.get_array(), sparse_fit.obsm["X_topics"][cells, 1])
    with pytest.raises(KeyError, match="It has 'spatial'"):
        dt.pl.embedding(sparse_fit, "umap")


@pytest.mark.parametrize(
    "plot",
    [
        dt.pl.structure,
        dt.pl.top_genes,
        lambda adata: dt.pl.topics_by_group(adata, ["kind", "topic"]),
        lambda adata: dt.pl.marker_scores(adata, {"x": ["g0"]}, component="rho"),
        lambda adata: dt.pl.match_topics(adata, adata),
        lambda adata: dt.pl.gsea(dt.tl.gsea(adata, {"x": adata.var_names[:9]}, component="rho", min_size=5)),
        lambda adata: dt.pl.vector_field(dt.tl.vector_field(adata, copy=True)),
    ],
)
def test_an_empty_topic_is_in_no_plot(sparse_fit, plot):
    ax = plot(sparse_fit)
    labels = {text.get_text() for text in [*ax.get_xticklabels(), *getattr(ax.get_legend(), "texts", [])]}
    assert "ductal" in labels
    assert not labels & {"topic_3", "other topics"}


def test_gene_calls_marks_and_names_the_calls():
    table = pd.DataFrame({"gene": list("abcd"), "effect": [4, -1, 0.1, 0], "sd": [1, 0.25, 0.1, 0]})
    table = table.assign(topic="t", qvalue=[0, 0.01, 0.5, 1], symbol=["$A_$", "B", "C", "D"])
    ax = dt.pl.gene_calls(table, "t")
    ax.figure.canvas.draw()
    points = [dots.get_offsets().tolist() for dots in ax.collections]
    assert points == [[[0.1, 1], [0, 0]], [[-1, 2]], [[4, 2]]]
    assert {text.get_text() for text in ax.texts} == {r"\$A_\$", "B"}
    with pytest.raises(KeyError, match="No topic named"):
        dt.pl.gene_calls(table, "u")
