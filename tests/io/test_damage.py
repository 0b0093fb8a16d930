import shutil

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from deltatopic_scvi.io import read_counts
from tests.io import layouts

COUNTS = layouts.random_counts(40, 30)
SEEDED = settings(derandomize=True, deadline=None, max_examples=30)
WRITERS = {
    "X": layouts.h5ad,
    "layers/unspliced": lambda root, counts: layouts.h5ad(root, counts, form=sparse.csc_matrix),
    "matrix": lambda root, counts: layouts.cellranger_h5(root / "counts.h5", counts),
}


@SEEDED
@given(
    group=st.sampled_from(sorted(WRITERS)),
    part=st.sampled_from(["indptr", "indices"]),
    place=st.floats(0, 0.999),
    value=st.integers(-(2**31), -1) | st.integers(10**4, 2**31 - 1),
    backed=st.booleans(),
)
def test_an_impossible_index_names_the_file(tmp_path_factory, group, part, place, value, backed):
    path = WRITERS[group](tmp_path_factory.mktemp("damage"), COUNTS)
    with h5py.File(path, "r+") as file:
        file[group][part][int(place * len(file[group][part]))] = value
    # On disk, `indices` are checked as the models read them.
    with pytest.raises(ValueError, match=f"{path.name} is damaged"):
        read_counts(path, backed=backed and part == "indptr" and group != "matrix")


@pytest.fixture(scope="module", params=[sparse.csr_matrix, np.asarray])
def store(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("whole") / "a.zarr"
    adata = layouts.as_anndata(layouts.random_counts(64, 96), names=(), form=request.param)
    adata.write_zarr(path)
    root = zarr.open_group(path, use_consolidated=False)
    chunks = (32, 48) if request.param is np.asarray else (1000,)
    anndata.io.write_elem(root, "X", adata.X, dataset_kwargs={"chunks": chunks, "shards": None})
    zarr.consolidate_metadata(path)
    assert read_counts(path).X.sum() == adata.X.sum()
    return path


@settings(SEEDED, max_examples=12)
@given(data=st.data(), backed=st.booleans())
def test_a_lost_chunk_names_the_store(store, tmp_path_factory, data, backed):
    path = shutil.copytree(store, tmp_path_factory.mktemp("damage") / "a.zarr")
    chunks = sorted(file for name in ("X", "obs") for file in (path / name).rglob("[0-9]*") if file.is_file())
    chunks[data.draw(st.integers(0, len(chunks) - 1))].unlink()
    with pytest.raises(ValueError, match=r"a\.zarr is damaged"):
        read_counts(path, backed=backed)


def compressed_loom(root, counts):
    with h5py.File(layouts.loom(root, counts), "a") as file:
        del file["layers"], file["matrix"]
        file.create_dataset("matrix", data=counts.spliced.T, chunks=(8, 8), compression="gzip")
    return root / "counts.loom"


@SEEDED
@given(place=st.floats(0, 0.999), chunk=st.integers(0, 19), length=st.integers(4, 40))
def test_a_garbled_loom_is_named_or_right(tmp_path_factory, place, chunk, length):
    path = compressed_loom(tmp_path_factory.mktemp("damage"), COUNTS)
    with h5py.File(path) as file:
        stored = file["matrix"].id.get_chunk_info(chunk)
    with path.open("r+b") as file:
        file.seek(stored.byte_offset + int(place * stored.size))
        file.write(bytes(length))
    try:
        np.testing.assert_array_equal(read_counts(path).X.toarray(), COUNTS.spliced)
    except ValueError as error:
        assert "counts.loom" in str(error)


def test_lost_labels_do_not_merge_the_batches(tmp_path):
    adata = layouts.as_anndata(COUNTS, names=())
    adata.obs["batch"], adata.obs["lab"] = pd.Categorical(["a", "b"] * 20), pd.Categorical(["one"] * 40)
    adata.write_zarr(path := tmp_path / "a.zarr")
    assert read_counts(path).obs["batch"].nunique() == 2
    next(file for file in (path / "obs/batch/codes").rglob("[0-9]*") if file.is_file()).unlink()
    with pytest.raises(ValueError, match=r"obs/batch in .*a\.zarr is damaged"):
        read_counts(path)
