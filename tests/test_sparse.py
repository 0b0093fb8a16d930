import anndata
import h5py
import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

import deltatopic_scvi as dt
from deltatopic_scvi._sparse import check_chunks, check_structure

COUNTS = np.random.default_rng(0).poisson(0.7, (1100, 1050)).astype(np.float32)
SOUND = {"csr": sparse.csr_matrix(COUNTS), "csc": sparse.csc_matrix(COUNTS)}
PAGE = 1024


@st.composite
def damage(draw):
    """Which array, and a function that spoils it."""
    part = draw(st.sampled_from(["indptr", "indices", "data"]))
    value = draw(st.sampled_from([0] if part == "data" else [0, -3, 2**30, -(2**31)]))
    share = draw(st.floats(0, 1))

    def spoil(array):
        length = 1 if value else PAGE
        start = int(share * (array.shape[0] - length))
        array[start : start + length] = value

    return part, spoil


@given(st.sampled_from(list(SOUND)), damage())
def test_damage_in_memory_is_refused(form, damage):
    adata = anndata.AnnData(layers={"counts": SOUND[form].copy()}, shape=COUNTS.shape)
    damage[1](getattr(adata.layers["counts"], damage[0]))
    with pytest.raises(ValueError, match="'counts' is damaged"):
        dt.BALSAM.setup_anndata(adata, layer="counts")


@given(damage())
def test_damage_on_disk_is_refused_by_the_files_name(tmp_path_factory, damage):
    path = tmp_path_factory.mktemp("damaged") / "counts.h5ad"
    anndata.AnnData(SOUND["csr"]).write_h5ad(path)
    with h5py.File(path, "r+") as file:
        damage[1](file["X"][damage[0]])
    with pytest.raises(ValueError, match=r"counts\.h5ad is damaged"):
        dt.BALSAM.setup_anndata(anndata.read_h5ad(path, backed="r"))


@pytest.mark.parametrize("axis", [0, 1])
def test_coordinates_outside_the_matrix_are_refused(axis):
    matrix = SOUND["csr"].tocoo(copy=True)
    matrix.coords[axis][5] = matrix.shape[axis]
    with pytest.raises(ValueError, match="It is damaged"):
        check_structure(matrix, "It")


@given(st.integers(0, 40), st.integers(1, 700), st.floats(0, 1), st.sampled_from(["csr", "csc", "coo"]))
def test_sound_matrices_pass(n_rows, n_columns, density, form):
    check_structure(sparse.random(n_rows, n_columns, density, form, random_state=0), "It")


def test_zeros_and_repeats_that_users_make_pass():
    for place in (np.s_[10:30], np.s_[:, 100:900], np.s_[:, ::2]):
        mask = np.zeros(COUNTS.shape, bool)
        mask[place] = True
        matrix = SOUND["csr"].copy()
        matrix.data[mask[COUNTS > 0]] = 0
        check_structure(matrix, "It")
    check_structure(sparse.csr_matrix(np.ones((2000, 1))), "It")
    molecules = np.tile(np.repeat(np.arange(3), 300), 2)
    check_structure(sparse.csr_matrix((np.ones(1800), molecules, [0, 0, 900, 1800])), "It")


def backed_zarr(path, matrix, chunks=(500, 500)):
    root = zarr.open_group(path, mode="w")
    chunks = (50_000,) if sparse.issparse(matrix) else chunks
    anndata.io.write_elem(root, "X", matrix, dataset_kwargs={"chunks": chunks, "shards": None})
    return anndata.AnnData(anndata.io.sparse_dataset(root["X"]) if sparse.issparse(matrix) else root["X"])


@pytest.mark.parametrize("spoil", [lambda path: path.unlink(), lambda path: path.write_bytes(b"spoilt")])
@pytest.mark.parametrize("part", ["X/data", "X/indices", "X/indptr", "X"])
def test_a_zarr_with_a_lost_or_spoilt_chunk_is_refused(tmp_path, part, spoil):
    adata = backed_zarr(tmp_path / "counts.zarr", COUNTS if part == "X" else SOUND["csr"])
    spoil(max(path for path in (tmp_path / "counts.zarr" / part).rglob("[0-9]*") if path.is_file()))
    with pytest.raises(ValueError, match=r"counts\.zarr is damaged"):
        dt.BALSAM.setup_anndata(adata)


def test_a_dense_zarr_may_leave_out_a_chunk_of_zeros(tmp_path):
    counts = COUNTS.copy()
    counts[:520, 490:] = 0
    adata = backed_zarr(tmp_path / "counts.zarr", counts)
    assert adata.X.nchunks_initialized < adata.X.nchunks
    dt.BALSAM.setup_anndata(adata)


@pytest.mark.parametrize("zeros", [np.s_[:, 192:], np.s_[25:110], np.s_[:, 50:150]])
def test_silent_genes_and_empty_cells_are_no_lost_chunks(tmp_path, zeros):
    counts = np.random.default_rng(0).poisson(0.5, (130, 200))
    counts[zeros] = 0
    matrix = backed_zarr(tmp_path / "counts.zarr", counts, (32, 64)).X
    assert matrix.nchunks_initialized < matrix.nchunks
    check_chunks(matrix, "It")


@pytest.mark.parametrize("chunks", [(130, 200), (8, 200), (130, 50), (64, 64), (10, 100)])
@pytest.mark.parametrize("rate", [0.1, 3])
def test_any_lost_dense_chunk_is_noticed_however_thin_or_sparse(tmp_path, chunks, rate):
    rng = np.random.default_rng(0)
    counts = rng.poisson(rate * rng.lognormal(0, 1, 192) * (rng.random(192) < 0.7), (128, 192))
    matrix = backed_zarr(tmp_path / "counts.zarr", counts, chunks).X
    for path in [path for path in (tmp_path / "counts.zarr/X").rglob("[0-9]*") if path.is_file()]:
        path.rename(aside := tmp_path / "aside")
        with pytest.raises(ValueError, match=r"is missing.*truly zero"):
            check_chunks(matrix, "It")
        aside.rename(path)
