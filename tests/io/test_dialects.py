import shutil

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from scipy import sparse

from deltatopic_scvi.io import read_counts, write_annotations
from tests.io import layouts
from tests.io.layouts import assert_layers

COUNTS = layouts.random_counts()


def cellxgene(path, genes=slice(None)):
    var = pd.DataFrame({"feature_name": pd.Categorical(COUNTS.symbols)}, COUNTS.ids)
    adata = AnnData(sparse.csr_matrix(COUNTS.spliced, dtype="f4"), var=var)
    adata.raw, adata.X = adata.copy(), adata.X.log1p()
    adata[:, genes].copy().write_h5ad(path)
    return path


@pytest.mark.parametrize("backed", [False, True])
@pytest.mark.parametrize("genes", [slice(None), slice(2)])
def test_counts_come_from_raw_with_their_symbols(tmp_path, backed, genes):
    adata = read_counts(cellxgene(tmp_path / "a.h5ad", genes), backed=backed)
    np.testing.assert_array_equal(adata.X[0:9].toarray(), COUNTS.spliced)
    assert (list(adata.var_names), list(adata.var["gene_id"])) == (COUNTS.symbols, COUNTS.ids)
    assert list(read_counts(tmp_path / "a.h5ad", var_names="id").var_names) == COUNTS.ids
    if genes == slice(None):
        np.testing.assert_allclose(adata.layers["normalized"][0:9].toarray(), np.log1p(COUNTS.spliced), 1e-6)
        write_annotations(adata, tmp_path / "a.h5ad")
        assert list(anndata.read_h5ad(tmp_path / "a.h5ad").var["gene_symbol"]) == COUNTS.symbols


def test_seuratdisks_and_pandas_3s_files_can_be_written_again(tmp_path):
    adata = layouts.as_anndata(COUNTS)
    adata.raw, adata.obs_names = adata.copy(), adata.obs_names.astype("string")
    adata.obs["name"] = pd.array([*"abcdefgh", None], "string")
    adata.obs["type"] = pd.Series(list("aabbbcccc"), adata.obs_names, "string").astype("category")
    with anndata.settings.override(allow_write_nullable_strings=True):
        adata.write_h5ad(tmp_path / "a.h5ad", convert_strings_to_categoricals=False)
    with h5py.File(tmp_path / "a.h5ad", "r+") as file:
        del file["raw/var"]
        file["raw/var/_index"] = COUNTS.symbols
    read_counts(tmp_path / "a.h5ad").write_h5ad(tmp_path / "b.h5ad")
    again = anndata.read_h5ad(tmp_path / "b.h5ad")
    assert (list(again.raw.var_names), list(again.obs_names)) == (COUNTS.symbols, COUNTS.barcodes)
    assert (again.obs["name"].isna().sum(), list(again.obs["type"])) == (1, list("aabbbcccc"))


def test_simpleafs_ambiguous_counts_are_added_once(tmp_path):
    adata = layouts.as_anndata(COUNTS)
    adata.X, adata.uns["quant_info"] = sparse.csr_matrix(adata.shape), '{"usa_mode": true}'
    for _ in range(2):
        adata.write_h5ad(tmp_path / "quants.h5ad")
        read = read_counts(tmp_path / "quants.h5ad")
        for matrix in (read.X, read.layers["spliced"]):
            np.testing.assert_array_equal(matrix.toarray(), COUNTS.spliced + COUNTS.ambiguous)
        adata.layers["spliced"] = read.layers["spliced"]


def test_kbs_filtered_counts_get_their_symbols_and_samples(tmp_path):
    filtered = tmp_path / "counts_filtered"
    shutil.copytree(layouts.kb_nac(tmp_path, COUNTS) / "counts_unfiltered", filtered)
    (filtered / "cells_x_genes.genes.names.txt").unlink()
    layouts.write_lines(filtered / "cells_x_genes.barcodes.txt", (COUNTS.barcodes[:5] * 2)[:9])
    layouts.write_lines(filtered / "cells_x_genes.barcodes.prefix.txt", ["AAAA"] * 5 + ["AAAC"] * 4)
    layouts.write_lines(tmp_path / "matrix.sample.barcodes", ["AAAA", "AAAC"])
    layouts.write_lines(tmp_path / "matrix.cells", ["wt", "ko-1"])
    adata = read_counts(tmp_path)
    assert (list(adata.var_names), list(adata.obs["sample"])) == (COUNTS.symbols, ["wt"] * 5 + ["ko-1"] * 4)
    assert adata.obs_names[5] == f"{COUNTS.barcodes[0]}-ko-1"
    assert_layers(adata, spliced=COUNTS.spliced + COUNTS.ambiguous, unspliced=COUNTS.unspliced)


def test_kb_and_alevin_fry_without_splicing(tmp_path):
    kb = layouts.kb_nac(tmp_path / "kb", COUNTS) / "counts_unfiltered"
    (kb / "cells_x_genes.mature.mtx").rename(kb / "cells_x_genes.mtx")
    (kb / "cells_x_genes.nascent.mtx").unlink()
    fry = layouts.alevin_fry(tmp_path / "fry", COUNTS, suffixes=[""])
    layouts.write_mtx(fry / "alevin/quants_mat.mtx", COUNTS.spliced)
    for path in (kb.parent, fry):
        np.testing.assert_array_equal(read_counts(path).X.toarray(), COUNTS.spliced)


def test_smart_seq2s_spanning_reads_are_unspliced(tmp_path):
    with h5py.File(layouts.loom(tmp_path, COUNTS), "a") as file:
        file.move("layers/ambiguous", "layers/spanning")
    assert_layers(
        read_counts(tmp_path), spliced=COUNTS.spliced, unspliced=COUNTS.unspliced + COUNTS.ambiguous
    )


@pytest.mark.parametrize(
    ("cells", "genes"), [("cell_names", "gene_names"), ("Cell.ID", "GeneName"), ("z", "y")]
)
def test_seurats_loom_and_other_attributes(tmp_path, cells, genes):
    with h5py.File(tmp_path / "a.loom", "w") as file:
        file["matrix"], file["layers/counts"] = np.log1p(COUNTS.spliced.T), COUNTS.spliced.T
        file["layers/scale.data"], file["layers/variable"] = np.ones((5, 9)), np.ones((2, 9))
        file["col_attrs"] = file.create_group("cells")
        file["col_attrs"].update({cells: COUNTS.barcodes, "Cell": list("TTTTBBBBB"), "CD4/CD8": np.ones(9)})
        file["col_attrs/Embedding"] = np.zeros(9, [("x", "f4"), ("y", "f4")])
        file.create_group("row_attrs").update({"Chromosome": ["X"] * 5, genes: COUNTS.symbols})
    with pytest.warns(UserWarning, match="'variable'"):
        adata = read_counts(tmp_path / "a.loom")
    assert (list(adata.obs_names), list(adata.var_names)) == (COUNTS.barcodes, COUNTS.symbols)
    np.testing.assert_array_equal(adata.X.toarray(), COUNTS.spliced)
    adata.write_h5ad(tmp_path / "a.h5ad")
