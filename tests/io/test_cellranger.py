from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from deltatopic_scvi.io import read_counts
from tests.io import layouts
from tests.io.layouts import cellranger_h5, cellranger_mtx, random_counts

COUNTS, OTHER = random_counts(), random_counts(12, seed=1)
ANTIBODIES = ("Sym0", "Hashtag1")  # the first has a gene's symbol
WRITERS = [cellranger_mtx, lambda folder, *rest: cellranger_h5(folder / "counts.h5", *rest)]


def assert_genes(adata, counts=COUNTS):
    assert (adata.X.format, adata.X.dtype) == ("csr", np.float32)
    np.testing.assert_array_equal(adata.X.toarray(), counts.spliced)
    assert (list(adata.obs_names), list(adata.var_names)) == (counts.barcodes, counts.symbols)
    assert list(adata.var["gene_id"]) == counts.ids


@pytest.mark.parametrize(
    ("called", "every"),
    [
        ("outs/filtered_feature_bc_matrix", "outs/raw_feature_bc_matrix"),
        ("outs/filtered_feature_bc_matrix.h5", "outs/raw_feature_bc_matrix.h5"),
        ("outs/filtered_gene_bc_matrices/hg19", "outs/raw_gene_bc_matrices/hg19"),
        (
            "outs/per_sample_outs/a/count/sample_filtered_feature_bc_matrix",
            "outs/multi/count/raw_feature_bc_matrix",
        ),
        ("Solo.out/Gene/filtered", "Solo.out/Gene/raw"),
        ("a_Solo.out/GeneFull_Ex50pAS/filtered", "a_Solo.out/GeneFull_Ex50pAS/raw"),
    ],
)
def test_any_folder_above_the_counts_will_do(tmp_path, called, every):
    for place, counts in ((called, COUNTS), (every, OTHER)):
        if place.endswith(".h5"):
            cellranger_h5(tmp_path / place, counts)
        else:
            layouts.gzip_files(cellranger_mtx(tmp_path / place, counts, old="hg19" in place))
    for path in (tmp_path, tmp_path / called, (tmp_path / called).parent, tmp_path / called.split("/")[0]):
        assert_genes(read_counts(path))
    assert_genes(read_counts(tmp_path, filtered=False), OTHER)


def test_splicing_counts_come_before_plain_ones(tmp_path):
    cellranger_mtx(tmp_path / "outs/filtered_feature_bc_matrix", OTHER)
    layouts.loom(tmp_path / "velocyto", COUNTS)
    assert_genes(read_counts(tmp_path))


@pytest.mark.parametrize("write", WRITERS)
def test_antibodies_are_kept_apart(tmp_path, write):
    path = write(tmp_path, COUNTS, ANTIBODIES)
    read_counts(path).write_h5ad(tmp_path / "saved.h5ad")
    for source in (tmp_path / ("counts.h5" if path.is_file() else "matrix.mtx"), tmp_path / "saved.h5ad"):
        adata, mdata = read_counts(source), read_counts(source, modalities="all")
        assert list(mdata.mod) == ["rna", "protein"]
        assert_genes(adata)
        assert_genes(mdata["rna"])
        assert tuple(adata.uns["protein_features"].index) == tuple(mdata["protein"].var_names) == ANTIBODIES
        for protein in (adata.obsm["protein"], mdata["protein"].X):
            np.testing.assert_array_equal(protein.toarray(), COUNTS.unspliced[:, :2])
    with pytest.raises(ValueError, match=r"has the modalities \['rna', 'protein'\]"):
        read_counts(path, modalities=["atac"])


def test_samples_with_other_antibodies_or_none(tmp_path):
    panels = {"a": ["CD3"], "b": ["CD4"], "c": []}
    paths = {name: cellranger_mtx(tmp_path / name, COUNTS, panel) for name, panel in panels.items()}
    expected = np.zeros((27, 2))
    expected[:9, 0] = expected[9:18, 1] = COUNTS.unspliced[:, 0]
    np.testing.assert_array_equal(read_counts(paths).obsm["protein"].toarray(), expected)
    mdata = read_counts({name: paths[name] for name in "ac"}, modalities="all")
    assert (mdata["rna"].n_obs, mdata["protein"].n_obs) == (18, 9)
    assert list(mdata.obs["sample"]) == ["a"] * 9 + ["c"] * 9


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("backed", [False, True])
def test_h5mu(tmp_path, backed):
    original = read_counts(cellranger_mtx(tmp_path, COUNTS, ["CD3", "CD4"]), modalities="all")
    original.obs["donor"], original.obsm["X_umap"] = pd.Categorical(list("aabbbcccc")), np.eye(9, 2)
    original.write(tmp_path / "cite.h5mu")
    mdata = read_counts(tmp_path / "cite.h5mu", backed=backed)
    assert (list(mdata.mod), list(mdata.obs["donor"])) == (["rna", "protein"], list("aabbbcccc"))
    np.testing.assert_array_equal(mdata["protein"].X[0:9].toarray(), COUNTS.unspliced[:, :2])
    np.testing.assert_array_equal(mdata.obsm["X_umap"], np.eye(9, 2))
    assert list(read_counts(tmp_path / "cite.h5mu", modalities="protein").mod) == ["protein"]


def test_genomes_lie_side_by_side(tmp_path):
    mouse = replace(
        OTHER, ids=list("abcde"), symbols=list("ABCDE"), barcodes=COUNTS.barcodes[:1] + OTHER.barcodes[1:]
    )
    for genome, counts in (("hg19", COUNTS), ("mm10", mouse)):
        cellranger_mtx(tmp_path / "filtered_gene_bc_matrices" / genome, counts, old=True)
        cellranger_h5(tmp_path / "old.h5", counts, genome=genome)
    for path in (tmp_path, tmp_path / "filtered_gene_bc_matrices", tmp_path / "old.h5"):
        adata = read_counts(path)
        assert (adata.shape, list(adata.var["genome"])) == ((20, 10), ["hg19"] * 5 + ["mm10"] * 5)
        assert adata.X.sum() == COUNTS.spliced.sum() + mouse.spliced.sum()
        np.testing.assert_array_equal(adata[mouse.barcodes, mouse.symbols].X.toarray(), mouse.spliced)


def test_geos_files_in_one_folder(tmp_path):
    cellranger_mtx(tmp_path, COUNTS, prefix="GSM1_wt_")
    layouts.gzip_files(cellranger_mtx(tmp_path, OTHER, prefix="GSM2_ko_"))
    with pytest.raises(ValueError, match="several sets of counts"):
        read_counts(tmp_path)
    (tmp_path / "GSM1_wt_features.tsv.gz").rename(tmp_path / "GSE9_features.tsv.gz")
    (tmp_path / "GSM2_ko_features.tsv.gz").unlink()
    adata = read_counts(sorted(tmp_path.glob("*.mtx.gz")))
    assert list(adata.obs["sample"]) == ["GSM1_wt"] * 9 + ["GSM2_ko"] * 12
    np.testing.assert_array_equal(adata.X.toarray(), np.vstack([COUNTS.spliced, OTHER.spliced]))
    (tmp_path / "GSM2_ko_barcodes.tsv.gz").unlink()
    with pytest.raises(FileNotFoundError, match="lacks its list of barcodes"):
        read_counts(tmp_path / "GSM2_ko_matrix.mtx.gz")


def test_prefixes_without_a_separator(tmp_path):
    cellranger_mtx(tmp_path, COUNTS, prefix="day1")
    cellranger_mtx(tmp_path, OTHER, prefix="day11")
    assert_genes(read_counts(tmp_path / "day1matrix.mtx"))


def test_lists_from_r_and_pandas_beside_a_matrix_of_cells_by_genes(tmp_path):
    layouts.write_mtx(tmp_path / "GSE1_counts_day3.mtx", COUNTS.spliced)
    cells = ['"x"', *(f'"{number}" "{name}"' for number, name in enumerate(COUNTS.barcodes, 1))]
    layouts.write_lines(tmp_path / "GSE1_cells_day3.txt", cells)
    pd.DataFrame({"gene_name": COUNTS.symbols, "gene_id": COUNTS.ids}).to_csv(
        tmp_path / "GSE1_genes_day3.csv"
    )
    assert_genes(read_counts(tmp_path))
