import matplotlib.pyplot as plt
import mudata
import numpy as np
import pytest

import deltatopic_scvi as dt
from tests.modalities.simulation import simulate

pytestmark = pytest.mark.filterwarnings("ignore:From 0.4")


@pytest.mark.filterwarnings("error:.*already names a gene")
def test_the_report_lists_each_modalitys_calls(fitted, tmp_path):
    mdata = fitted.adata.copy()
    mdata.obsm["X_umap"] = mdata.obsm["X_topics"][:, :2]
    page = fitted.write_report(tmp_path / "report.html", mdata, groupby="label").read_text("utf-8")
    assert "1,500 features of atac" in page
    assert "on X_umap" in page
    assert "duplicate" not in page  # the twins have the same genes, but not the same proteins
    for modality in ("protein", "atac"):
        calls = fitted.get_gene_table(modality=modality)
        for name in calls.loc[calls.groupby("topic")["effect"].idxmax(), "gene"]:
            assert f'<td class="gene">{name}</td>' in page


def test_plots_take_a_mudata_or_a_modality(fitted):
    mdata = fitted.adata
    means = dt.tl.topics_by_group(mdata, "label")
    np.testing.assert_allclose(
        means, fitted.get_proportions().groupby(mdata.obs["label"], observed=True).mean(), atol=1e-5
    )
    dt.pl.structure(mdata, groupby="label")
    drawn = {text.get_text() for text in dt.pl.top_genes(mdata["protein"], n_genes=2).get_yticklabels()}
    assert drawn == {f"protein{i}" for i in range(10)}
    assert len(dt.pl.gene_calls(fitted, "topic_0", modality="protein").collections[2].get_offsets()) >= 2
    with pytest.raises(TypeError, match="one modality"):
        dt.tl.topic_summary(mdata)
    plt.close("all")


@pytest.mark.parametrize("name", ["cells.h5mu", "cells.zarr"])
def test_annotations_go_back_into_a_mudatas_file(fitted, name, tmp_path):
    path, raw = tmp_path / name, simulate(twins=True, missing=0.1)
    write, read = (raw.write, mudata.read) if name.endswith("h5mu") else (raw.write_zarr, mudata.read_zarr)
    write(path)
    mdata = dt.io.read_counts(path, backed=True)
    fitted.annotate(mdata, refine=False)
    dt.io.write_annotations(mdata, path)
    stored = read(path)
    assert stored.obs["topic"].loc[mdata.obs_names].tolist() == mdata.obs["topic"].tolist()
    for modality, part in raw.mod.items():
        assert (stored[modality].X != part.X).nnz == 0
        np.testing.assert_array_equal(
            stored[modality].varm["loadings_beta"], fitted.get_loadings(modality=modality)
        )
    with pytest.raises(ValueError, match="no modality 'adt'"):
        dt.io.write_annotations(mudata.MuData({"adt": raw["protein"].copy()}), path)
