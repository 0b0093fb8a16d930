"""Loom files, which hold dense genes x cells matrices in HDF5."""

import warnings
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from .._keys import AMBIGUOUS, MATURE, NASCENT, SAMPLE, SPLICED, UNSPLICED
from ._builder import CHUNK_VALUES, CountsBuilder
from ._dialects import COUNTS, NORMALIZED, holds_counts
from ._limits import MAX_LOOM_ENTRIES, MAX_VALUES, check_limit, check_shape
from ._naming import CELL_LABELS, ID_LABELS, SYMBOL_LABELS, find_column, plain, with_gene_names

_SPANNING = "spanning"
_COUNT_LAYERS = (SPLICED, UNSPLICED, AMBIGUOUS, _SPANNING, MATURE, NASCENT, COUNTS)
_VELOCYTO_CELL = r"^(?P<sample>.*):(?P<barcode>[ACGTN]+)(?:x|-1)?$"


def read_loom(file: h5py.File, source: Path, *, by_symbol: bool) -> AnnData:
    """Sparse layers and all attributes. The main matrix is read only if there are no splicing layers."""
    n_genes, n_cells = file["matrix"].shape
    check_shape(source, n_cells, n_genes)
    check_limit(source, n_cells * n_genes, MAX_LOOM_ENTRIES, "matrix entries")
    obs, obsm = _read_attributes(file["col_attrs"], n_cells, source)
    var, varm = _read_attributes(file["row_attrs"], n_genes, source)
    cells = find_column(obs, CELL_LABELS)
    if cells is None or not cells.is_unique:  # a `Cell` attribute may be the cell's type
        cells = find_column(obs, ("cellid", *map(plain, _possible_names(obs)), *CELL_LABELS))
    var = var[list(dict.fromkeys([*_possible_names(var), *var]))]
    if cells is None or not (_possible_names(var) or find_column(var, ID_LABELS + SYMBOL_LABELS) is not None):
        raise ValueError(
            f"No attribute of {source} names each {'cell' if cells is None else 'gene'}: it has {[*obs, *var]}. "
            "Add CellID and Gene."
        )
    layers = _read_layers(file, source)
    has_splicing = {SPLICED, UNSPLICED} <= set(layers) or {MATURE, NASCENT} <= set(layers)
    main = None if has_splicing else _read_matrix(file["matrix"])
    if main is not None and COUNTS in layers and not holds_counts(main):  # as Seurat writes it
        main, layers[NORMALIZED] = layers[COUNTS].copy(), main
    return AnnData(
        main,
        obs=_name_cells(obs, cells.to_series(index=obs.index)),
        var=with_gene_names(var, by_symbol=by_symbol),
        obsm=obsm,
        varm=varm,
        layers=layers,
    )


def _possible_names(table: pd.DataFrame) -> list[str]:
    """The attributes of text that differs from row to row, give or take a few repeated symbols."""
    texts = (name for name in table if pd.api.types.is_string_dtype(table[name]))
    return [name for name in texts if table[name].nunique() > 0.9 * len(table)]


def _read_layers(file: h5py.File, source: Path) -> dict[str, sparse.csr_matrix]:
    shape, layers = file["matrix"].shape, {}
    for name, layer in file.get("layers", {}).items():
        if (
            plain(name) == "scaledata"
        ):  # Seurat's, which has no zeros and would take many times the counts' room
            continue
        if getattr(layer, "shape", None) == shape and layer.dtype.kind in "biuf":
            layers[name] = _read_matrix(layer)
        elif name in _COUNT_LAYERS:
            raise ValueError(f"{source} is damaged: layer {name!r} is not {shape} numbers, as its matrix is.")
        else:
            warnings.warn(
                f"Layer {name!r} of {source} doesn't fit its matrix, and is left out.", stacklevel=2
            )
    if {_SPANNING, UNSPLICED} <= set(layers):
        # For Smart-seq2, velocyto sets apart the unspliced reads that cross from an exon into an intron.
        layers[UNSPLICED] = layers[UNSPLICED] + layers.pop(_SPANNING)
    return layers


def _read_attributes(group: h5py.Group, length: int, source: Path) -> tuple[pd.DataFrame, dict]:
    """The one-dimensional attributes as a table, and the others."""
    arrays = {}
    paths: list[str] = []
    group.visit(paths.append)  # a slash in a name makes a group
    for path, dataset in ((path, group[path]) for path in paths if isinstance(group[path], h5py.Dataset)):
        if dataset.shape[:1] != (length,):
            raise ValueError(f"{source} is damaged: {dataset.name} is {dataset.shape}, not {length} long.")
        check_limit(f"{dataset.name} in {source}", dataset.size, MAX_VALUES, "values")
        array = dataset.asstr("utf-8")[:] if h5py.check_string_dtype(dataset.dtype) else dataset[:]
        arrays[path.replace("/", "_")] = array
    columns = {name: array for name, array in arrays.items() if array.ndim == 1 and not array.dtype.names}
    others = {name: array for name, array in arrays.items() if name not in columns}
    return pd.DataFrame(columns, index=range(length)), others


def _name_cells(obs: pd.DataFrame, cells: pd.Series) -> pd.DataFrame:
    """Turn velocyto's `sample:BARCODEx` into the names that the other readers give."""
    parts = cells.str.extract(_VELOCYTO_CELL)
    if parts["barcode"].notna().all():
        cells = parts["barcode"]
        if parts["sample"].nunique() > 1:
            cells = cells + "-" + parts["sample"]
            if SAMPLE not in obs:
                obs[SAMPLE] = pd.Categorical(parts["sample"])
    return obs.set_axis(pd.Index(cells).rename(None))


def _read_matrix(dataset: h5py.Dataset) -> sparse.csr_matrix:
    """Read tiles made of whole HDF5 chunks, so that each is decompressed once."""
    n_genes, n_cells = dataset.shape
    chunk_genes, chunk_cells = dataset.chunks or (1, min(max(n_cells, 1), 4096))
    tile_genes = chunk_genes * max(1, 16 * CHUNK_VALUES // (chunk_genes * chunk_cells))
    tile_cells = chunk_cells * max(1, CHUNK_VALUES // (max(n_genes, 1) * chunk_cells))
    builder = CountsBuilder()
    for cell in range(0, n_cells, tile_cells):
        for gene in range(0, n_genes, tile_genes):
            tile = dataset[gene : gene + tile_genes, cell : cell + tile_cells]
            cells, genes = np.divmod(np.flatnonzero((tile != 0).T), len(tile))
            builder.add(cell + cells, gene + genes, tile[genes, cells])
    return builder.build((n_cells, n_genes))
