import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import to_hex

import deltatopic_scvi as dt


def drawn_at(ax, x):
    """The height of each layer of the stack at one place, read back from the polygons."""
    y = np.linspace(0.0005, 0.9995, 1000)
    points = np.column_stack([np.full_like(y, x), y])
    return np.array([layer.get_paths()[0].contains_points(points).mean() for layer in ax.collections])


def test_each_group_shows_its_own_cells_above_its_label(annotated):
    ax = dt.pl.structure(annotated, groupby="kind")
    ax.figure.canvas.draw()  # the names would be broken mathtext
    assert [label.get_text() for label in ax.get_xticklabels()] == ["z", r"\$a_\$", "m"]
    for kind, x in enumerate(ax.get_xticks()):
        bar = drawn_at(ax, x + 1e-5)
        assert bar.argmax() == kind
        assert np.abs(annotated.obsm["X_topics"] - bar).max(axis=1).min() < 0.002


def test_a_gradient_is_put_in_order():
    share = np.random.default_rng(0).permutation(np.linspace(0, 1, 50))
    ax = dt.pl.structure(np.column_stack([share, 1 - share]))
    drawn = [drawn_at(ax, x)[0] for x in np.linspace(0.01, 0.99, 50)]
    np.testing.assert_allclose(drawn, np.linspace(1, 0, 50), atol=0.002)


def test_large_data_is_sampled_and_a_rare_group_stays_visible():
    labels = np.repeat(["common", "rare"], [49_999, 1])
    ax = dt.pl.structure(np.eye(2)[(labels == "rare").astype(int)], groupby=labels, n_cells=100)
    assert len(ax.collections[0].get_paths()[0].vertices) < 500
    assert drawn_at(ax, ax.get_xticks()[1] + 0.01)[1] == 1


def test_labels_are_matched_by_cell_and_missing_ones_are_kept():
    table = pd.DataFrame(np.eye(3), index=list("abc"))
    _, given = plt.subplots()
    ax = dt.pl.structure(table, groupby=pd.Series({"c": None, "b": "first", "a": "second"}), ax=given)
    assert ax is given
    assert [label.get_text() for label in ax.get_xticklabels()] == ["first", "second", "NA"]
    assert [drawn_at(ax, x).argmax() for x in ax.get_xticks()] == [1, 0, 2]


def test_colours_survive_subsets_of_cells_and_topics(annotated):
    annotated.uns["topic_colors"][2] = "#123456"
    subset = annotated[annotated.obs["kind"] == "m"].copy()
    ax = dt.pl.structure(subset, topics=["$beta^$", "ductal"])
    colors = [to_hex(layer.get_facecolor()[0]) for layer in ax.collections]
    assert colors[:2] == ["#123456", annotated.uns["topic_colors"][0]]
    assert drawn_at(ax, 0.51).sum() == pytest.approx(1, abs=0.003)


def test_a_topic_keeps_its_colour_whatever_the_others():
    colors = dt.pl.topic_colors(f"topic_{topic}" for topic in range(100))
    assert len(set(colors.values())) == 100
    assert dt.pl.topic_colors(["topic_40", "topic_2"]).items() <= colors.items()
    assert dt.pl.topic_colors(["topic_0", "beta"])["beta"] == colors["topic_1"]
    assert len(set(dt.pl.topic_colors(["beta", "topic_0"]).values())) == 2


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (np.ones((3, 2)), {}, "sum to 1"),
        (np.full((3, 2), np.nan), {}, "NaN"),
        (np.eye(2), {"groupby": "kind"}, "labels themselves"),
        (np.eye(2), {"groupby": ["a"]}, "1 labels for 2 cells"),
        (np.eye(2), {"topics": ["beta"]}, "No topic named 'beta'"),
        (np.ones((300, 1)), {"groupby": np.arange(300)}, "300 groups"),
    ],
)
def test_bad_input_is_explained(data, options, message):
    with pytest.raises((ValueError, TypeError, KeyError), match=message):
        dt.pl.structure(data, **options)


def test_an_unannotated_anndata_is_explained(annotated):
    del annotated.obsm["X_topics"]
    with pytest.raises(KeyError, match="annotate"):
        dt.pl.structure(annotated)


def test_many_topics_are_named_inside_their_own_blocks():
    kinds = np.repeat(np.arange(12), 20)
    ax = dt.pl.structure(0.88 * np.eye(12)[kinds] + 0.01, groupby=kinds)
    assert len(ax.texts) == 12
    for text in ax.texts:
        assert text.get_text() == f"topic_{drawn_at(ax, text.get_position()[0] + 1e-5).argmax()}"
