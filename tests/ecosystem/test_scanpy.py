import anndata
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from matplotlib.colors import to_hex

import deltatopic_scvi as dt


@pytest.fixture
def annotated(model):
    adata = model.adata.copy()
    model.annotate(adata)
    yield adata
    plt.close("all")


def test_neighbours_and_plots(annotated):
    # "gauss" spares the quick tests UMAP's compilation.
    sc.pp.neighbors(annotated, use_rep="X_topics", method="gauss")
    labels, (cells, neighbours) = annotated.obs["label"].to_numpy(), annotated.obsp["distances"].nonzero()
    assert (labels[cells] == labels[neighbours]).mean() > 0.95
    ax = sc.pl.embedding(annotated, "topics", color="topic", show=False)
    drawn = {to_hex(color) for color in ax.collections[0].get_facecolors()}
    assert drawn == set(dt.pl.topic_colors(annotated.uns["topics"]["names"]).values())
    axes = sc.pl.dotplot(annotated, annotated.var_names[:4], "topic", show=False)
    assert [label.get_text() for label in axes["mainplot_ax"].get_yticklabels()] == annotated.uns["topics"][
        "names"
    ]


@pytest.mark.slow
def test_umap_keeps_the_cell_types_apart(annotated):
    sc.pp.neighbors(annotated, use_rep="X_topics")
    sc.tl.umap(annotated)
    points = sc.pl.umap(annotated, color="topic", show=False).collections[0].get_offsets()
    assert len(points) == annotated.n_obs
    centres = pd.DataFrame(annotated.obsm["X_umap"]).groupby(annotated.obs["label"].to_numpy()).mean()
    nearest = np.linalg.norm(annotated.obsm["X_umap"][:, None] - centres.to_numpy(), axis=2).argmin(1)
    assert (centres.index[nearest] == annotated.obs["label"].to_numpy()).mean() > 0.95


@pytest.mark.parametrize("kind", ["h5ad", "zarr"])
def test_annotations_survive_a_file(model, annotated, kind, tmp_path):
    getattr(annotated, f"write_{kind}")(tmp_path / f"data.{kind}")
    back = getattr(anndata, f"read_{kind}")(tmp_path / f"data.{kind}")
    pd.testing.assert_frame_equal(dt.tl.topic_summary(back), dt.tl.topic_summary(annotated))
    assert back.obs["topic"].tolist() == annotated.obs["topic"].tolist()
    assert list(back.uns["topic_colors"]) == annotated.uns["topic_colors"]
    for component in annotated.uns["topics"]["components"]:
        np.testing.assert_array_equal(*(data.varm[f"loadings_{component}"] for data in (back, annotated)))
    np.testing.assert_array_equal(model.get_latent_representation(back), annotated.obsm["X_topics"])
