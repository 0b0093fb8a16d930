import numpy as np
import pytest
from matplotlib.figure import Figure

from deltatopic_scvi.pl import mean_dispersion


def points(*args, **kwargs):
    ax = mean_dispersion(*args, ax=Figure().subplots(), **kwargs)
    return np.sort(np.asarray(ax.collections[0].get_offsets()), axis=0)


def test_a_model_its_anndata_and_its_tables_give_the_same_points(conditions):
    means, dispersions = conditions.get_topic_means(), conditions.get_dispersions()
    expected = np.sort(np.c_[means["c1"], dispersions["c1"]], axis=0)
    adata = conditions.adata[:10].copy()
    conditions.annotate(adata)
    for data in [(conditions,), (adata,), (means, dispersions)]:
        np.testing.assert_allclose(points(*data, topics="c1"), expected)


def test_named_genes_stay_text(conditions):
    tables = (
        t.rename({"gene0": "$a^$"}) for t in (conditions.get_topic_means(), conditions.get_dispersions())
    )
    ax = mean_dispersion(*tables, genes=["$a^$"], ax=Figure().subplots())
    ax.figure.draw_without_rendering()
    assert [text.get_text() for text in ax.texts] == [r"\$a^\$"]


def test_what_cannot_be_drawn_is_explained(conditions):
    means = conditions.get_topic_means()
    with pytest.raises(ValueError, match="Every dispersion is zero"):
        points(means, 0 * means)
    with pytest.raises(ValueError, match="same genes and topics"):
        points(means, means[::-1])
    with pytest.raises(KeyError, match="No gene named 'nope'"):
        points(conditions, genes="nope")
    with pytest.raises(KeyError, match="holds no dispersions"):
        points(conditions.adata)
    with pytest.raises(TypeError, match="both means and dispersions"):
        points(means)
