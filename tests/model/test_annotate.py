import importlib.util

import matplotlib.pyplot as plt
import numpy as np
import pytest
import scanpy as sc
from scipy import sparse

import deltatopic_scvi as dt
from tests import small


def test_scanpy_colours_cells_by_a_topic(trained, counts):
    trained.annotate(counts)
    counts.obsm["X_umap"] = counts.obsm["X_topics"][:, :2]
    points = sc.pl.umap(counts, color="topic_1", sort_order=False, show=False).collections[0]
    np.testing.assert_array_equal(points.get_array(), trained.get_proportions()["topic_1"])
    plt.close("all")


def test_cells_without_counts_get_no_label(trained, counts):
    for layer in small.LAYERS:
        counts.layers[layer] = sparse.diags(1.0 * (np.arange(300) >= 20)) @ counts.layers[layer]
    trained.annotate(counts)
    for missing in (
        counts.obs["topic"].isna(),
        counts.obs["topic_0"].isna(),
        trained.get_proportions(counts)["topic_0"].isna(),
    ):
        assert np.flatnonzero(missing).tolist() == list(range(20))
    assert np.isfinite(counts.obsm["X_topics"]).all()
    assert not trained.get_velocity(counts, range(20)).any(axis=None)
    assert trained.get_elbo(counts) == trained.get_elbo(counts, return_mean=False)[20:].mean()


@pytest.mark.filterwarnings("ignore:scVelo isn't installed")
def test_another_fit_drops_what_came_from_the_first_and_keeps_the_users(trained, counts, monkeypatch):
    find_spec, neighbors = importlib.util.find_spec, sc.pp.neighbors
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *a: None if name == "scvelo" else find_spec(name, *a)
    )
    # "gauss" spares the test UMAP's compilation.
    monkeypatch.setattr(
        sc.pp, "neighbors", lambda *args, **options: neighbors(*args, method="gauss", **options)
    )
    trained.annotate_velocity(counts)
    dt.tl.vector_field(counts)
    counts.layers["Mu"] = moments = counts.layers["unspliced"].toarray()

    def keys():
        return {
            key
            for slot in ("obs", "var", "obsm", "varm", "obsp", "layers", "uns")
            for key in getattr(counts, slot)
        }

    derived = {
        "velocity",
        "velocity_genes",
        "Ms",
        "neighbors",
        "distances",
        "X_vector_field",
        "loadings_delta",
        "topic_2",
    }
    trained.annotate(counts)
    assert derived <= keys()
    small.train(small.build(counts, dt.NoisyTopic, n_topics=2), max_epochs=1).annotate()
    assert not derived & keys()
    np.testing.assert_array_equal(counts.layers["Mu"], moments)
    trained.annotate(counts)
    assert not {"topic_means", "topic_dispersions", "loadings_beta"} & keys()
