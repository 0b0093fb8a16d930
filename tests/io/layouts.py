"""Small counts, written out the way each tool writes them."""

import gzip
from dataclasses import dataclass

import h5py
import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import io, sparse

LAYERS = ("spliced", "unspliced", "ambiguous")


@dataclass
class Counts:
    barcodes: list
    ids: list
    symbols: list
    spliced: np.ndarray
    unspliced: np.ndarray
    ambiguous: np.ndarray


def random_counts(n_cells=9, n_genes=5, seed=0):
    rng = np.random.default_rng(seed)
    return Counts(
        ["".join(bases) for bases in rng.choice(list("ACGT"), (n_cells, 16))],
        [f"ENSG{gene:05d}" for gene in range(n_genes)],
        [f"Sym{gene}" for gene in range(n_genes)],
        *rng.poisson(0.9, (3, n_cells, n_genes)),
    )


def write_lines(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines))


def write_mtx(path, matrix):
    io.mmwrite(path, sparse.coo_matrix(matrix), symmetry="general")


def kb_nac(root, counts):
    folder = root / "counts_unfiltered"
    for name, lines in (
        ("barcodes", counts.barcodes),
        ("genes", counts.ids),
        ("genes.names", counts.symbols),
    ):
        write_lines(folder / f"cells_x_genes.{name}.txt", lines)
    for name, layer in zip(("mature", "nascent", "ambiguous"), LAYERS, strict=True):
        write_mtx(folder / f"cells_x_genes.{name}.mtx", getattr(counts, layer))
    return root


def kb_lamanno(root, counts, spliced_cells=slice(None), unspliced_cells=slice(None, None, -1)):
    folder = root / "counts_unfiltered"
    for layer, cells in (("spliced", spliced_cells), ("unspliced", unspliced_cells)):
        write_lines(folder / f"{layer}.barcodes.txt", np.array(counts.barcodes)[cells])
        write_lines(folder / f"{layer}.genes.txt", counts.ids)
        write_mtx(folder / f"{layer}.mtx", getattr(counts, layer)[cells])
    return root


def _starsolo_lists(folder, counts):
    write_lines(folder / "barcodes.tsv", counts.barcodes)
    features = zip(counts.ids, counts.symbols, strict=True)
    write_lines(folder / "features.tsv", (f"{id_}\t{symbol}\tGene Expression" for id_, symbol in features))


def starsolo(root, counts, kind="raw"):
    folder = root / "Solo.out" / "Velocyto" / kind
    _starsolo_lists(folder, counts)
    for layer in LAYERS:
        write_mtx(folder / f"{layer}.mtx", getattr(counts, layer).T)
    return root


def old_starsolo(root, counts):
    folder = root / "Solo.out" / "Velocyto" / "raw"
    _starsolo_lists(folder, counts)
    values = np.stack([getattr(counts, layer) for layer in LAYERS], axis=-1)
    entries = [
        f"{gene + 1} {cell + 1} {' '.join(map(str, values[cell, gene]))}"
        for cell, gene in np.argwhere(values.any(axis=-1))
    ]
    sizes = f"{len(counts.ids)} {len(counts.barcodes)} {len(entries)}"
    write_lines(
        folder / "matrix.mtx", ["%%MatrixMarket matrix coordinate integer general", "%", sizes, *entries]
    )
    return root


def alevin_fry(root, counts, suffixes=("", "-U", "-A")):
    folder = root / "alevin"
    write_lines(folder / "quants_mat_rows.txt", counts.barcodes)
    write_lines(folder / "quants_mat_cols.txt", [id_ + suffix for suffix in suffixes for id_ in counts.ids])
    write_mtx(folder / "quants_mat.mtx", np.hstack([getattr(counts, layer) for layer in LAYERS]))
    return root


def loom(root, counts, samples="run", chunks=(1, 1)):
    root.mkdir(parents=True, exist_ok=True)
    names = zip(np.broadcast_to(samples, len(counts.barcodes)), counts.barcodes, strict=True)
    with h5py.File(root / "counts.loom", "w") as file:
        file["matrix"] = (counts.spliced + counts.unspliced + counts.ambiguous).T.astype(np.float32)
        for layer in LAYERS:
            file.create_dataset(f"layers/{layer}", data=getattr(counts, layer).T, dtype="u2", chunks=chunks)
        file["col_attrs/CellID"] = [f"{sample}:{barcode}x" for sample, barcode in names]
        file["row_attrs/Accession"] = np.array(counts.ids, dtype="S")
        file["row_attrs/Gene"] = counts.symbols
    return root / "counts.loom"


def as_anndata(counts, names=LAYERS, form=sparse.csr_matrix):
    return AnnData(
        form(counts.spliced + counts.unspliced),
        obs=pd.DataFrame(index=counts.barcodes),
        var=pd.DataFrame({"gene_id": counts.ids}, index=counts.symbols),
        layers={name: form(getattr(counts, layer)) for name, layer in zip(names, LAYERS, strict=False)},
    )


def h5ad(root, counts, **options):
    root.mkdir(parents=True, exist_ok=True)
    as_anndata(counts, **options).write_h5ad(root / "counts.h5ad")
    return root / "counts.h5ad"


def kb_h5ad(root, counts):
    return h5ad(root, counts, names=("mature", "nascent", "ambiguous"))


def features_of(counts, antibodies=()):
    """Cell Ranger's rows of features, and their counts. The antibodies' are the first genes' unspliced ones."""
    rows = [(id_, symbol, "Gene Expression") for id_, symbol in zip(counts.ids, counts.symbols, strict=True)]
    rows += [(f"{name}_TotalSeqB", name, "Antibody Capture") for name in antibodies]
    return rows, np.hstack([counts.spliced, counts.unspliced[:, : len(antibodies)]])


def cellranger_mtx(folder, counts, antibodies=(), prefix="", old=False):
    rows, matrix = features_of(counts, antibodies)
    write_lines(folder / f"{prefix}barcodes.tsv", counts.barcodes)
    name, lines = ("genes", [row[:2] for row in rows]) if old else ("features", rows)
    write_lines(folder / f"{prefix}{name}.tsv", map("\t".join, lines))
    write_mtx(folder / f"{prefix}matrix.mtx", matrix.T)
    return folder


def cellranger_h5(path, counts, antibodies=(), genome=None):
    """With a `genome`, it is added to the file as before version 3."""
    path.parent.mkdir(parents=True, exist_ok=True)
    rows, matrix = features_of(counts, antibodies)
    (ids, symbols, kinds), matrix = np.array(rows, "S").T, sparse.csc_matrix(matrix.T, dtype=np.int32)
    names = {"features/id": ids, "features/name": symbols, "features/feature_type": kinds}
    with h5py.File(path, "a") as file:
        file.create_group(genome or "matrix").update(
            {name: getattr(matrix, name) for name in ("data", "indices", "indptr", "shape")}
            | {"barcodes": np.array(counts.barcodes, "S")}
            | ({"genes": ids, "gene_names": symbols} if genome else names)
        )
    return path


def gzip_files(root):
    for path in [path for path in root.rglob("*") if path.is_file()]:
        path.with_name(f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes()))
        path.unlink()


def assert_layers(adata, **expected):
    assert {name for name in adata.layers if name} == set(expected)
    for name, matrix in expected.items():
        assert (adata.layers[name].format, adata.layers[name].dtype) == ("csr", np.float32)
        np.testing.assert_array_equal(adata.layers[name].toarray(), matrix)
