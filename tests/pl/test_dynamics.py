import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.colors import to_hex

from deltatopic_scvi.datasets import simulate
from deltatopic_scvi.pl import spliced_unspliced, topic_colors, vector_field
from deltatopic_scvi.tl import vector_field as project
from tests.tl.dynamics import annotated_with_truth


@pytest.fixture
def adata():
    adata = simulate(1000, 150, 4, depth=3000, topic_sizes=[40, 30, 29.7, 0.3])
    adata.var_names = [f"${name}^$" for name in adata.var_names]
    return project(annotated_with_truth(adata), copy=True)


def test_arrows_are_the_cells_own_in_their_topics_colours_and_a_rare_topic_has_one(adata):
    ax = plt.subplots()[1]
    assert vector_field(adata, n_arrows=30, scale=2, ax=ax) is ax
    quiver = ax.collections[-1]
    cells = [np.flatnonzero(adata.obsm["X_vector_field"][:, 0] == x)[0] for x in quiver.X]
    np.testing.assert_allclose(
        np.column_stack([quiver.U, quiver.V]), 2 * adata.obsm["vector_field_arrows"][cells]
    )
    colors = np.array(list(topic_colors(adata.uns["topics"]["names"]).values()))
    topics = adata.obsm["theta"][cells].argmax(1)
    assert [to_hex(color) for color in quiver.get_facecolor()] == colors[topics].tolist()
    assert set(topics) == {0, 1, 2, 3}
    assert 30 <= len(cells) <= 34


def test_groups_can_be_picked_out_and_their_names_stay_text(adata):
    adata.obs["kind"] = np.where(np.arange(1000) < 500, "$a^$", "b")
    ax = vector_field(adata, groupby="kind", topics=["$a^$"])
    ax.figure.canvas.draw()
    assert len(ax.get_legend().get_texts()) == 1
    assert len(np.unique(ax.collections[-1].get_facecolor(), axis=0)) == 2


def test_a_topics_points_lie_on_the_side_that_delta_says(adata):
    axes = spliced_unspliced(adata, "topic_1")
    axes[0].figure.canvas.draw()
    assert len(axes) == 4
    for ax in axes:
        delta = adata.varm["loadings_delta"].loc[ax.get_title().split()[0].replace("\\", ""), "topic_1"]
        others, own = (np.divide(*points.get_offsets().sum(0)) for points in ax.collections)
        assert abs(delta) > 0.5
        assert np.sign(own - others) == np.sign(delta)


def test_given_axes_and_genes_are_used(adata):
    axes = plt.subplots(1, 2)[1]
    assert list(spliced_unspliced(adata, "topic_3", genes=adata.var_names[[5, 2]], ax=axes)) == list(axes)
    assert "gene_2" in axes[1].get_title()
    assert len(spliced_unspliced(adata, "topic_0", ax=plt.subplots()[1])) == 1


def test_bad_requests_are_refused(adata):
    with pytest.raises(KeyError, match="Ins9"):
        spliced_unspliced(adata, "topic_0", genes="Ins9")
    with pytest.raises(ValueError, match="1 to 36"):
        spliced_unspliced(adata, "topic_0", n_genes=100)
    with pytest.raises(ValueError, match="one axes per panel"):
        spliced_unspliced(adata, "topic_0", ax=plt.subplots(2)[1])
    del adata.obsm["vector_field_arrows"]
    with pytest.raises(KeyError, match=r"dt\.tl\.vector_field"):
        vector_field(adata)
