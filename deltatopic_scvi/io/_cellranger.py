"""Cell Ranger's HDF5 files, and its matrices of several genomes."""

import warnings
from collections.abc import Mapping
from functools import reduce
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from .._keys import GENE_ID, GENE_SYMBOL, RNA
from .._sparse import check_offsets, check_structure
from ._builder import as_counts, select
from ._damage import check_sizes
from ._features import Modalities, from_features
from ._limits import check_shape


def matrix_groups(file: h5py.File) -> list[str]:
    """The groups with counts: `matrix`, or before version 3, one per genome. Other files have none."""
    groups = (name for name, group in file.items() if isinstance(group, h5py.Group))
    return [name for name in groups if "barcodes" in file[name] and "indptr" in file[name]]


def read_h5(file: h5py.File, source: Path, *, by_symbol: bool) -> Modalities:
    """Every kind of feature, of every genome."""
    import scanpy  # takes seconds, which the other formats need not pay

    names = ["matrix"] if "matrix" in file else matrix_groups(file)
    genomes = {}
    for name in names:
        group = file[name]
        n_features, n_cells = map(int, group["shape"][:2])
        check_shape(source, n_cells, n_features)
        check_sizes(group, name, source)
        check_offsets(group["indptr"][:], n_cells, len(group["data"]), f"{name} in {source}")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Variable names are not unique")
            warnings.filterwarnings("ignore", "Import from `scanpy.io`")  # which scanpy 1.11 lacks
            adata = scanpy.read_10x_h5(
                file.filename, genome=None if name == "matrix" else name, gex_only=False
            )
        check_structure(adata.X, f"{name} in {source}")
        features = adata.var.rename(columns={"gene_ids": GENE_ID}).assign(**{GENE_SYMBOL: adata.var_names})
        genomes[name] = from_features(as_counts(adata.X), adata.obs, features, by_symbol=by_symbol)
    return join_genomes(genomes, by_symbol=by_symbol)


def join_genomes(genomes: Mapping[str, Modalities], *, by_symbol: bool) -> Modalities:
    """The genomes' genes side by side, as from version 3, over the cells called for any of them."""
    if len(genomes) == 1:
        return next(iter(genomes.values()))
    parts: dict[str, AnnData] = {name: genome[RNA] for name, genome in genomes.items()}
    cells = reduce(lambda a, b: a.union(b, sort=False), (part.obs_names for part in parts.values()))
    blocks = [select(p.X, p.obs_names.get_indexer(cells), np.arange(p.n_vars)) for p in parts.values()]
    features = pd.concat([part.var.assign(genome=name) for name, part in parts.items()])
    counts = sparse.hstack(blocks, format="csr")
    return from_features(counts, pd.DataFrame(index=cells), features, by_symbol=by_symbol)
