import gc
from functools import partial

import anndata
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from deltatopic_scvi.io import _damage, read_counts, write_annotations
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
    monkeypatch.setattr(_damage, "MAX_VALUES", 10)
    with pytest.raises(ValueError, match="backed=True"):
        read_counts(path)
    assert read_counts(path, backed=True).shape == (9, 5)


def test_csc_is_refused_only_if_nothing_else_is_there(save):
    original = layouts.as_anndata(COUNTS)
    original.layers["scaled"] = original.layers["unspliced"].tocsc()
    assert read_counts(save(original), backed=True).layers["scaled"].format == "csc"
    gc.collect()
    with pytest.raises(ValueError, match=r"adata\.X\.tocsr\(\)"):
        read_counts(save(layouts.as_anndata(COUNTS, form=sparse.csc_matrix)), backed=True)


def assert_counts_intact(path):
    adata = read_counts(path)
    np.testing.assert_array_equal(adata.X.toarray(), COUNTS.spliced + COUNTS.unspliced)
    layouts.assert_layers(adata, **{name: getattr(COUNTS, name) for name in layouts.LAYERS})
    return adata


def test_writing_over_a_backed_file_is_refused_by_every_route(save):
    path = save(layouts.as_anndata(COUNTS))
    adata, method = read_counts(path, backed=True), f"write_{path.suffix[1:]}"
    for write in (
        getattr(adata, method),
        getattr(adata[:4], method),
        partial(getattr(anndata.io, method), adata=adata),
    ):
        with pytest.raises((ValueError, OSError), match=r"write_annotations|already open"):
            write(path.parent / ".." / path.parent.name / path.name)
    getattr(adata, method)(path.with_stem("other"))
    assert_counts_intact(path.with_stem("other"))
    loaded = assert_counts_intact(path)
    del adata, write
    gc.collect()
    getattr(loaded, method)(path)


def test_annotations_go_into_the_file_and_nothing_is_lost(save, tmp_path):
    original = layouts.as_anndata(COUNTS)
    original.raw, original.obs["kept"], original.uns["note"] = original.copy(), range(9), "kept"
    path = save(original)
    adata = read_counts(path, backed=True)
    del adata.obs["kept"]
    for value in (1, 2):
        adata.obs["topic"], adata.obsm["X_topics"] = list("aabbbcccc"), np.full((9, 2), value)
        adata.varm["loadings"] = pd.DataFrame({"topic_0": np.arange(5.0)}, adata.var_names)
        write_annotations(adata, path)
    saved = assert_counts_intact(path)
    assert (saved.obs["topic"].tolist(), saved.obs["kept"].tolist()) == (list("aabbbcccc"), list(range(9)))
    assert (saved.obsm["X_topics"] == 2).all()
    assert (saved.varm["loadings"].shape, saved.raw.shape, saved.uns["note"]) == ((5, 1), (9, 5), "kept")
    np.testing.assert_array_equal(adata.layers["spliced"][0:9].toarray(), COUNTS.spliced)
    assert list(tmp_path.iterdir()) == [path]


def test_a_failed_write_of_annotations_changes_nothing(save, tmp_path):
    path = save(layouts.as_anndata(COUNTS))
    adata = read_counts(path)
    with pytest.raises(ValueError, match="other cells"):
        write_annotations(adata[::-1], path)
    adata.obs["topic"], adata.uns["odd"] = 1, object()
    with pytest.raises(Exception, match="No method registered"):
        write_annotations(adata, path)
    assert "topic" not in assert_counts_intact(path).obs
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("write", [layouts.loom, layouts.starsolo, layouts.kb_h5ad])
def test_what_cannot_stay_on_disk_says_how_to_convert(tmp_path, write):
    with pytest.raises(ValueError, match="Convert it once"):
        read_counts(write(tmp_path, COUNTS), backed=True)
