import gc

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from deltatopic_scvi.io import _stores, read_counts
from tests.io import layouts

COUNTS = layouts.random_counts()


@pytest.fixture(params=["h5ad", "zarr"])
def save(request, tmp_path):
    def write(adata):
        path = tmp_path / f"counts.{request.param}"
        getattr(adata, f"write_{request.param}")(path)
        return path

    return write


@pytest.mark.parametrize("form", [sparse.csr_matrix, np.asarray])
def test_matrices_stay_on_disk_and_give_row_slices(save, form):
    original = layouts.as_anndata(COUNTS, form=form)
    original.obs["type"], original.obsm["X_umap"] = pd.Categorical(list("aabbbcccc")), np.eye(9, 2)
    original.uns["note"] = "kept"
    adata = read_counts(save(original), backed=True)
    gc.collect()
    for matrix, expected in [
        (adata.X, COUNTS.spliced + COUNTS.unspliced),
        (adata.layers["unspliced"], COUNTS.unspliced),
    ]:
        assert not sparse.issparse(matrix)
        assert not isinstance(matrix, np.ndarray)
        np.testing.assert_array_equal(sparse.csr_matrix(matrix[2:7]).toarray(), expected[2:7])
    assert adata.obs["type"].tolist() == list("aabbbcccc")
    assert (adata.var_names.tolist(), adata.uns["note"]) == (COUNTS.symbols, "kept")
    np.testing.assert_array_equal(adata.obsm["X_umap"], np.eye(9, 2))


def test_without_x_and_with_kb_names(save):
    original = layouts.as_anndata(COUNTS, names=("mature", "nascent"))
    original.X = None
    adata = read_counts(save(original), backed=True)
    assert adata.X is None
    np.testing.assert_array_equal(adata.layers["spliced"][0:9].toarray(), COUNTS.spliced)


def test_the_memory_limit_does_not_bind_matrices_on_disk(save, monkeypatch):
    path = save(layouts.as_anndata(COUNTS))
    monkeypatch.setattr(_stores, "MAX_VALUES", 10)
    with pytest.raises(ValueError, match="backed=True"):
        read_counts(path)
    assert read_counts(path, backed=True).shape == (9, 5)


def test_csc_is_refused_with_the_cure(save):
    original = layouts.as_anndata(COUNTS)
    original.layers["unspliced"] = original.layers["unspliced"].tocsc()
    with pytest.raises(ValueError, match=r"adata\.layers\['unspliced'\]\.tocsr\(\)"):
        read_counts(save(original), backed=True)


@pytest.mark.parametrize("write", [layouts.loom, layouts.starsolo, layouts.kb_h5ad])
def test_what_cannot_stay_on_disk_says_how_to_convert(tmp_path, write):
    with pytest.raises(ValueError, match="Convert it once"):
        read_counts(write(tmp_path, COUNTS), backed=True)
