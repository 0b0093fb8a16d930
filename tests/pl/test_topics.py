import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from matplotlib.text import Text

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


@pytest.mark.parametrize("height", [1, 30])
def test_names_of_crowded_calls_overlap_neither_each_other_nor_the_points(height):
    rng = np.random.default_rng(0)
    effects = np.repeat([-3, 3], 20) + rng.normal(0, 0.05, 40)
    table = pd.DataFrame({"gene": [f"ENSG{gene:011}" for gene in range(40)], "effect": effects})
    ax = dt.pl.gene_calls(table.assign(topic="t", sd=3 / height, qvalue=0), "t", n_labels=24)
    ax.figure.canvas.draw()
    boxes = [Text.get_window_extent(text) for text in ax.texts]
    points = ax.transData.transform(np.concatenate([dots.get_offsets() for dots in ax.collections]))
    assert len(boxes) == 24
    for box in boxes:
        assert box.count_overlaps(boxes) == 1
        assert not box.count_contains(points)
        assert ax.bbox.count_contains(box.corners()) == 4


def test_top_genes_go_by_their_symbols_and_a_delta_needs_molecules(annotated):
    data = AnnData(
        np.ones(annotated.shape),
        annotated.obs,
        annotated.var,
        annotated.uns,
        obsm=annotated.obsm,
        varm=annotated.varm,
    )
    data.var["symbol"] = data.var_names.str.upper()
    data.layers.update(spliced=data.X, unspliced=data.X * (data.var_names != "g39"))
    ax = dt.pl.top_genes(
        data, component="delta", direction="down", n_genes=2, topics=["ductal"], gene_symbols="symbol"
    )
    assert [label.get_text() for label in ax.get_yticklabels()] == ["G38", "G37"]
