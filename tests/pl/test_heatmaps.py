import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import to_hex

import deltatopic_scvi as dt


def read_back(ax):
    """The heatmap as its reader sees it."""
    ax.figure.canvas.draw()
    rows, columns = (
        [label.get_text().replace(r"\$", "$") for label in labels]
        for labels in (ax.get_yticklabels(), ax.get_xticklabels())
    )
    return pd.DataFrame(ax.images[0].get_array().filled(np.nan), rows, columns)


def test_top_genes_shows_every_component(annotated):
    shown = read_back(dt.pl.top_genes(annotated, component="delta", direction="down", n_genes=2))
    assert list(shown.index) == ["g39", "g38", "g29", "g28", "g19", "g18", "g9", "g8"]
    both = pd.concat([annotated.varm["loadings_delta"], annotated.varm["loadings_rho"]], axis=1)
    pd.testing.assert_frame_equal(shown, both.loc[shown.index])


def test_top_genes_across_models_skips_zeros_and_blanks_absent_genes(annotated):
    rho = annotated.varm["loadings_rho"]
    beta = pd.DataFrame({"other": 1.0}, rho.index[1:])
    shown = read_back(dt.pl.top_genes({"rho": rho, "beta": beta}, topics=["ductal"], n_genes=30))
    assert shown.shape == (10, 2)
    assert list(shown["other"].isna()) == [True] + [False] * 9
    with pytest.raises(ValueError, match="No gene"):
        dt.pl.top_genes(rho, direction="down")


def test_groups_and_markers_run_along_the_diagonal(annotated):
    annotated.obs["kind"] = annotated.obs["kind"].cat.reorder_categories(["m", "z", "$a_$"])
    shown = read_back(dt.pl.topics_by_group(annotated, "kind"))
    assert list(shown.columns.drop("topic_3")) == ["$beta^$", "ductal", "topic_1"]
    assert shown.loc["z", "ductal"] == pytest.approx(annotated.obsm["X_topics"][:200, 0].mean())
    shown = read_back(dt.pl.marker_scores(annotated, {"x": ["g30", "g39"]}, component="rho"))
    assert (shown.columns[0], shown.iloc[0, 0]) == ("topic_3", 2)
    with pytest.raises(ValueError, match="'rho', 'delta'"):
        dt.pl.marker_scores(annotated, {"x": ["g30"]})


def test_matched_topics_lie_on_the_diagonal(annotated):
    other = pd.DataFrame(annotated.obsm["X_topics"][:, [2, 0, 1]], annotated.obs_names, list("cab"))
    ax = dt.pl.match_topics(annotated, other)
    shown = read_back(ax)
    np.testing.assert_allclose(np.diag(shown), 1)
    assert (shown.columns[-1], len(ax.patches)) == ("topic_3", 3)
    loadings = read_back(dt.pl.match_topics(annotated, annotated, component=("rho", "delta")))
    assert loadings.min().min() < -0.7


@pytest.mark.parametrize(
    "plot",
    [
        lambda adata, ax: dt.pl.top_genes(adata, topics=["$beta^$", "ductal"], ax=ax),
        lambda adata, ax: dt.pl.topics_by_group(adata, "kind", ax=ax),
        lambda adata, ax: dt.pl.marker_scores(adata, {"x": ["g30"]}, component="rho", ax=ax),
        lambda adata, ax: dt.pl.match_topics(adata, adata, ax=ax),
    ],
)
def test_given_axes_and_stored_colours_are_used(annotated, plot):
    annotated.uns["topic_colors"][0] = "#123456"
    _, ax = plt.subplots()
    assert plot(annotated, ax) is ax
    assert len(plt.get_fignums()) == 1
    stored = dict(zip(annotated.uns["topics"]["names"], annotated.uns["topic_colors"], strict=True))
    swatches = [to_hex(color) for color in ax.collections[0].get_facecolors()]
    assert swatches == [stored[topic] for topic in read_back(ax).columns]
