"""Loom files, which hold dense genes x cells matrices in HDF5."""

import h5py
import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from .._keys import MATURE, NASCENT, SAMPLE, SPLICED, UNSPLICED
from ._builder import CHUNK_VALUES, CountsBuilder
from ._genes import ID_COLUMNS, SYMBOL_COLUMNS, gene_table
from ._limits import MAX_LOOM_ENTRIES, MAX_VALUES, check_limit, check_shape

_CELL_COLUMNS = ("CellID", "obs_names", "barcode")
_VELOCYTO_CELL = r"^(?P<sample>.*):(?P<barcode>[ACGTN]+)(?:x|-1)?$"


def read_loom(file: h5py.File, source: object, *, by_symbol: bool) -> AnnData:
    """Sparse layers and all attributes. The main matrix is read only if there are no splicing layers."""
    n_genes, n_cells = shape = file["matrix"].shape
    check_shape(source, n_cells, n_genes)
    check_limit(source, n_cells * n_genes, MAX_LOOM_ENTRIES, "matrix entries")
    layers = dict(file.get("layers", {}))
    for name, layer in layers.items():
        if layer.shape != shape:
            raise ValueError(f"{source} is damaged: layer {name!r} is {layer.shape}, its matrix {shape}.")
    obs, obsm = _read_attributes(file["col_attrs"], n_cells, source)
    var, varm = _read_attributes(file["row_attrs"], n_genes, source)
    ids, symbols = _first_of(var, ID_COLUMNS), _first_of(var, (*SYMBOL_COLUMNS, "var_names"))
    cells = _first_of(obs, _CELL_COLUMNS)
    if cells is None or (ids is None and symbols is None):
        raise ValueError(
            f"{source} must name its cells in a CellID attribute and its genes in Gene or Accession, "
            f"but has only {[*obs, *var]}. Rename the attributes."
        )
    genes = gene_table(ids, symbols, by_symbol=by_symbol)
    has_splicing = {SPLICED, UNSPLICED} <= set(layers) or {MATURE, NASCENT} <= set(layers)
    return AnnData(
        None if has_splicing else _read_matrix(file["matrix"]),
        obs=_name_cells(obs, cells),
        var=genes.assign(**{name: var[name].to_numpy() for name in var if name not in genes}),
        obsm=obsm,
        varm=varm,
        layers={name: _read_matrix(layer) for name, layer in layers.items()},
    )


def _first_of(table: pd.DataFrame, columns: tuple[str, ...]) -> pd.Series | None:
    return next((table[name].astype(str) for name in columns if name in table), None)


def _read_attributes(group: h5py.Group, length: int, source: object) -> tuple[pd.DataFrame, dict]:
    """The one-dimensional attributes as a table, and the others."""
    arrays = {}
    for name, dataset in group.items():
        if dataset.shape[:1] != (length,):
            raise ValueError(f"{source} is damaged: {dataset.name} is {dataset.shape}, not {length} long.")
        check_limit(f"{dataset.name} in {source}", dataset.size, MAX_VALUES, "values")
        arrays[name] = dataset.asstr("utf-8")[:] if h5py.check_string_dtype(dataset.dtype) else dataset[:]
    table = pd.DataFrame({name: array for name, array in arrays.items() if array.ndim == 1})
    return table, {name: array for name, array in arrays.items() if array.ndim > 1}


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
    builder = CountsBuilder((n_cells, n_genes))
    for cell in range(0, n_cells, tile_cells):
        for gene in range(0, n_genes, tile_genes):
            tile = dataset[gene : gene + tile_genes, cell : cell + tile_cells]
            cells, genes = np.divmod(np.flatnonzero((tile != 0).T), len(tile))
            builder.add(cell + cells, gene + genes, tile[genes, cells])
    return builder.build()
