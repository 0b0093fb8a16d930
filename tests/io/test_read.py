import tracemalloc

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import io, sparse

from deltatopic_scvi.io import _builder, _loom, _mtx, read_counts
from tests.io import layouts
from tests.io.layouts import assert_layers, random_counts
from tests.reference import shared_path

ADDS_AMBIGUOUS = [layouts.kb_nac, layouts.alevin_fry, layouts.kb_h5ad]
KEEPS_AMBIGUOUS = [layouts.starsolo, layouts.old_starsolo, layouts.loom, layouts.h5ad]
COUNTS = random_counts()


@pytest.fixture(autouse=True)
def tiny_chunks(request, monkeypatch):
    """Make the small files here cross chunk borders."""
    if "real" not in request.node.name:
        for module in (_builder, _loom, _mtx):
            monkeypatch.setattr(module, "CHUNK_VALUES", 7)


@pytest.mark.parametrize(
    ("folder", "n_cells", "totals"),
    [
        ("kb_nac", 40, {"spliced": 934 + 1610, "unspliced": 705}),
        ("kb_nac/counts_unfiltered/adata.h5ad", 40, {"spliced": 934 + 1610, "unspliced": 705}),
        ("kb_lamanno", 40, {"spliced": 2322, "unspliced": 475}),
        ("starsolo", 39, {"spliced": 2322, "unspliced": 691, "ambiguous": 222}),
        ("starsolo/Solo.out/Velocyto/raw", 40, {"spliced": 2322, "unspliced": 705, "ambiguous": 222}),
        ("velocyto/sim.loom", 40, {"spliced": 2322, "unspliced": 705, "ambiguous": 222}),
    ],
)
def test_real_output_has_the_known_totals(folder, n_cells, totals):
    adata = read_counts(shared_path(f"data/quantifiers/{folder}"))
    assert adata.shape == (n_cells, 12)
    assert {name: layer.sum() for name, layer in adata.layers.items() if name} == totals


@pytest.mark.parametrize("tool", ["kb_nac", "kb_lamanno", "starsolo", "velocyto"])
def test_real_output_has_each_cells_simulated_molecules(tool):
    adata = read_counts(shared_path(f"data/quantifiers/{tool}"), var_names="id", filtered=False)
    truth = pd.read_csv(shared_path("data/quantifiers/truth.csv"), index_col=["barcode", "gene"])
    spliced = truth["junction"] + truth["exon_only"] + (tool == "kb_nac") * truth["cassette_exon"]
    np.testing.assert_array_equal(adata.X.toarray(), spliced.unstack().loc[adata.obs_names, adata.var_names])
    if tool != "kb_lamanno":  # its index misses some of the intronic reads
        unspliced = truth["intron"].unstack().loc[adata.obs_names, adata.var_names]
        np.testing.assert_array_equal(adata.layers["unspliced"].toarray(), unspliced)


def test_real_alevin_fry_output_equals_scipys_reading():
    folder = shared_path("data/quantifiers/alevin_fry")
    adata, blocks = read_counts(folder), io.mmread(folder / "alevin/quants_mat.mtx").tocsr()
    spliced, unspliced, ambiguous = (blocks[:, start : start + 55385] for start in (0, 55385, 110770))
    assert abs(adata.layers["spliced"] - spliced - ambiguous).max() < 1e-3
    assert abs(adata.layers["unspliced"] - unspliced).max() < 1e-3
    assert (adata.X.data % 1 > 0).any()


@pytest.mark.parametrize("gzipped", [False, True])
@pytest.mark.parametrize("write", ADDS_AMBIGUOUS + KEEPS_AMBIGUOUS)
def test_each_tool_gets_its_own_reading(tmp_path, write, gzipped):
    write(tmp_path, COUNTS)
    if gzipped:
        layouts.gzip_files(tmp_path)
    adata = read_counts(str(tmp_path))
    if write in ADDS_AMBIGUOUS:
        assert_layers(adata, spliced=COUNTS.spliced + COUNTS.ambiguous, unspliced=COUNTS.unspliced)
    else:
        assert_layers(adata, spliced=COUNTS.spliced, unspliced=COUNTS.unspliced, ambiguous=COUNTS.ambiguous)
    assert adata.obs_names.tolist() == COUNTS.barcodes
    assert adata.var["gene_id"].tolist() == COUNTS.ids
    assert adata.var_names.tolist() == (COUNTS.ids if write is layouts.alevin_fry else COUNTS.symbols)
    assert not np.shares_memory(adata.X.data, adata.layers["spliced"].data)

    adata.write_h5ad(tmp_path / "saved.h5ad")
    assert (read_counts(tmp_path / "saved.h5ad").layers["spliced"] != adata.layers["spliced"]).nnz == 0


@pytest.mark.parametrize("write", ADDS_AMBIGUOUS + KEEPS_AMBIGUOUS)
def test_the_user_can_place_ambiguous_counts(tmp_path, write):
    path = write(tmp_path, COUNTS)
    s, u, a = COUNTS.spliced, COUNTS.unspliced, COUNTS.ambiguous
    assert_layers(read_counts(path, ambiguous="spliced"), spliced=s + a, unspliced=u)
    assert_layers(read_counts(path, ambiguous="unspliced"), spliced=s, unspliced=u + a)
    assert_layers(read_counts(path, ambiguous="separate"), spliced=s, unspliced=u, ambiguous=a)


@settings(derandomize=True, deadline=None, max_examples=25)
@given(cells=st.tuples(*[st.lists(st.integers(0, 8), min_size=1, unique=True)] * 2))
def test_layers_join_by_barcode_and_keep_cells_seen_in_one(tmp_path_factory, cells):
    adata = read_counts(layouts.kb_lamanno(tmp_path_factory.mktemp("kb"), COUNTS, *cells))
    rows = [COUNTS.barcodes.index(barcode) for barcode in adata.obs_names]
    assert sorted(rows) == sorted({*cells[0], *cells[1]})
    assert_layers(
        adata,
        spliced=COUNTS.spliced[rows] * np.isin(rows, cells[0])[:, None],
        unspliced=COUNTS.unspliced[rows] * np.isin(rows, cells[1])[:, None],
    )


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 3), st.integers(0, 3)), max_size=9)))
def test_entries_in_any_order_and_repeated_give_their_sums(chunks):
    builder, expected = _builder.CountsBuilder(), np.zeros((6, 4))
    for chunk in chunks:
        cells, genes, counts = np.array(chunk, dtype=int).reshape(-1, 3).T
        builder.add(cells, genes, counts)
        np.add.at(expected, (cells, genes), counts)
    matrix = builder.build((6, 4))
    np.testing.assert_array_equal(matrix.toarray(), expected)
    assert matrix.nnz == np.count_nonzero(expected)


def test_starsolo_gives_called_cells_unless_asked(tmp_path):
    layouts.old_starsolo(tmp_path, COUNTS)
    layouts.write_lines(tmp_path / "Solo.out/Gene/filtered/barcodes.tsv", COUNTS.barcodes[2:5])
    np.testing.assert_array_equal(read_counts(tmp_path).X.toarray(), COUNTS.spliced[2:5])
    layouts.starsolo(tmp_path, random_counts(n_cells=4), "filtered")
    assert read_counts(tmp_path / "Solo.out").n_obs == 4
    assert read_counts(tmp_path, filtered=False).n_obs == 9
    assert read_counts(tmp_path / "Solo.out/Velocyto/raw").n_obs == 9


def test_alevin_fry_with_one_name_a_gene_and_simpleafs_symbols(tmp_path):
    layouts.alevin_fry(tmp_path / "af_quant", COUNTS, suffixes=[""])
    layouts.write_lines(tmp_path / "af_quant/gene_id_to_name.tsv", ["ENSG00003\tD", "ENSG00000\tA"])
    adata = read_counts(tmp_path)
    assert adata.var_names.tolist() == ["A", "ENSG00001", "ENSG00002", "D", "ENSG00004"]
    assert_layers(adata, spliced=COUNTS.spliced + COUNTS.ambiguous, unspliced=COUNTS.unspliced)
    layouts.write_lines(tmp_path / "af_quant/gene_id_to_name.tsv", ["D\tENSG00003"])
    with pytest.warns(UserWarning, match="ids in its first column"):
        assert read_counts(tmp_path).var_names[3] == "ENSG00003"


def test_prefixed_files_of_several_runs_in_one_folder(tmp_path):
    for seed in (1, 2):
        for path in layouts.starsolo(tmp_path / "new", random_counts(seed=seed)).rglob("*.*[xv]"):
            path.rename(tmp_path / f"GSM{seed}_{path.name}")
    with pytest.raises(ValueError, match=r"several sets of counts: GSM1_.*GSM2_"):
        read_counts(tmp_path)
    adata = read_counts(tmp_path / "GSM2_spliced.mtx")
    np.testing.assert_array_equal(adata.X.toarray(), random_counts(seed=2).spliced)


@pytest.mark.parametrize("write", [layouts.starsolo, layouts.loom])
def test_awkward_symbols_give_unique_names(tmp_path, write):
    counts = random_counts()
    counts.symbols = ["TBCE", "NA", "TBCE", "", "PIP1;2"]
    adata = read_counts(write(tmp_path, counts))
    assert adata.var_names.tolist() == ["TBCE_ENSG00000", "NA", "TBCE_ENSG00002", "ENSG00003", "PIP1;2"]
    assert adata.var["gene_symbol"].tolist() == counts.symbols


@pytest.mark.parametrize("write", [layouts.kb_nac, layouts.old_starsolo])
def test_text_saved_on_windows_with_blank_lines(tmp_path, write):
    clean = read_counts(write(tmp_path, COUNTS))
    for path in [path for path in tmp_path.rglob("*") if path.is_file()]:
        path.write_text(path.read_text().replace("\n", " \r\n") + "\r\n", encoding="utf-8-sig")
    adata = read_counts(tmp_path)
    pd.testing.assert_frame_equal(adata.to_df(), clean.to_df())


def test_a_layer_without_entries(tmp_path):
    counts = random_counts()
    counts.unspliced *= 0
    assert_layers(read_counts(layouts.kb_lamanno(tmp_path, counts)), spliced=counts.spliced, unspliced=0)


@pytest.mark.parametrize("chunks", [None, (2, 4)])
def test_loom_sums_do_not_wrap_and_its_attributes_are_kept(tmp_path, chunks):
    counts = random_counts()
    counts.spliced[0, 0] = counts.ambiguous[0, 0] = 60_000
    path = layouts.loom(tmp_path, counts, samples=["a"] * 4 + ["b"] * 5, chunks=chunks)
    with h5py.File(path, "a") as file:
        file["col_attrs/Clusters"], file["col_attrs/umap"] = np.arange(9), np.ones((9, 2))
    adata = read_counts(path, ambiguous="spliced")
    assert_layers(adata, spliced=counts.spliced + counts.ambiguous, unspliced=counts.unspliced)
    assert adata.obs.iloc[4].to_dict() == {"CellID": f"b:{counts.barcodes[4]}x", "Clusters": 4, "sample": "b"}
    assert adata.obs_names[4] == f"{counts.barcodes[4]}-b"
    assert adata.obsm["umap"].shape == (9, 2)


def test_loom_without_layers_gives_only_x(tmp_path):
    path = layouts.loom(tmp_path, COUNTS)
    with h5py.File(path, "a") as file:
        del file["layers"]
    adata = read_counts(path)
    assert_layers(adata)
    np.testing.assert_array_equal(adata.X.toarray(), COUNTS.spliced + COUNTS.unspliced + COUNTS.ambiguous)


@pytest.mark.parametrize("form", [np.asarray, sparse.csc_matrix, sparse.csr_array])
@pytest.mark.parametrize("suffix", ["h5ad", "zarr"])
def test_anndata_layers_become_sparse_and_x_stays(tmp_path, form, suffix):
    original = layouts.as_anndata(COUNTS, names=layouts.LAYERS[:2], form=form)
    getattr(original, f"write_{suffix}")(tmp_path / "saved")
    adata = read_counts(tmp_path / "saved")
    assert_layers(adata, spliced=COUNTS.spliced, unspliced=COUNTS.unspliced)
    pd.testing.assert_frame_equal(adata.to_df(), original.to_df())


def test_h5ad_with_only_x_comes_back_as_saved(tmp_path):
    original = layouts.as_anndata(COUNTS, names=(), form=np.asarray)
    original.obs["type"], original.obsm["X_umap"] = pd.Categorical(list("aabbbcccc")), np.eye(9, 2)
    original.uns["note"], original.raw = "kept", original.copy()
    original.write_h5ad(tmp_path / "x.h5ad")
    adata, saved = read_counts(tmp_path / "x.h5ad"), anndata.read_h5ad(tmp_path / "x.h5ad")
    assert repr(adata) == repr(saved)
    pd.testing.assert_frame_equal(adata.obs, saved.obs)
    pd.testing.assert_frame_equal(adata.to_df(), saved.to_df())
    assert adata.raw.shape == (9, 5)


@pytest.mark.parametrize("write", [layouts.kb_lamanno, layouts.alevin_fry, layouts.starsolo])
def test_memory_peaks_under_twice_the_matrices_read(tmp_path, monkeypatch, write):
    write(tmp_path, random_counts(n_cells=600, n_genes=500))
    monkeypatch.setattr(_mtx, "CHUNK_VALUES", 5000)
    tracemalloc.start()
    read_counts(tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    layers = read_counts(tmp_path, ambiguous="separate").layers
    assert peak < 2 * sum(8 * layer.nnz for name, layer in layers.items() if name)
