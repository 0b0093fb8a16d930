"""Matrix Market files, read in chunks.

scipy's reader needs three times the result's memory, and silently drops the extra value columns that
old versions of STARsolo write.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
import pandas as pd
from anndata import AnnData
from numpy.typing import NDArray
from scipy import sparse

from .._checks import some
from ._builder import CHUNK_VALUES, CountsBuilder
from ._files import open_bytes
from ._limits import MAX_VALUES, check_limit, check_shape

_MAX_HEADER_LINE = 2**16


def _read_header(stream: IO[bytes]) -> tuple[int, int, int]:
    """Rows, columns and entries; the stream is left at the first entry."""
    line = stream.readline(_MAX_HEADER_LINE).removeprefix(b"\xef\xbb\xbf")
    kind = line.lower().split()
    if line.startswith(b"%%") and {b"array", b"pattern", b"complex", b"symmetric"} & set(kind):
        raise ValueError("only 'coordinate' matrices of 'general' real or integer values hold counts")
    while line.startswith(b"%") or line.isspace():
        line = stream.readline(_MAX_HEADER_LINE)
    sizes = line.split()
    if len(sizes) != 3 or not all(size.isdigit() for size in sizes):
        raise ValueError(f"expected the numbers of rows, columns and entries, but found {line[:60]!r}")
    return int(sizes[0]), int(sizes[1]), int(sizes[2])


def read_shape(path: Path, *, genes_first: bool = False) -> tuple[int, int]:
    """The cells and genes that a matrix file claims, if within the limits."""
    with open_bytes(path) as stream:
        n_rows, n_columns, n_entries = _read_header(stream)
    shape = (n_columns, n_rows) if genes_first else (n_rows, n_columns)
    check_shape(path, *shape)
    check_limit(path, n_entries, MAX_VALUES, "entries")
    return shape


def n_value_columns(path: Path) -> int | None:
    """How many values the first entry has, if there is one."""
    with open_bytes(path) as stream:
        _read_header(stream)
        fields = next((line.split() for line in stream if line.strip()), None)
    return None if fields is None else len(fields) - 2


def _read_entries(path: Path, n_values: int) -> Iterator[tuple[NDArray, NDArray, NDArray]]:
    """Chunks of zero-based rows, columns and (entries x `n_values`) values."""
    with open_bytes(path) as stream:
        n_rows, n_columns, n_claimed = _read_header(stream)
        types = {0: np.int64, 1: np.int64} | dict.fromkeys(range(2, 2 + n_values), np.float64)
        n_found = 0
        try:
            chunks = pd.read_csv(
                stream, sep=r"\s+", header=None, dtype=types, na_filter=False, chunksize=CHUNK_VALUES
            )
        except pd.errors.EmptyDataError:
            chunks = []
        for chunk in chunks:
            if chunk.shape[1] != 2 + n_values:
                raise ValueError(f"its entries have {chunk.shape[1] - 2} value(s) each, and not {n_values}")
            rows, columns = chunk[0].to_numpy() - 1, chunk[1].to_numpy() - 1
            if min(rows.min(), columns.min()) < 0 or rows.max() >= n_rows or columns.max() >= n_columns:
                raise ValueError(f"an entry lies outside its {n_rows} rows and {n_columns} columns")
            n_found += len(chunk)
            if n_found > n_claimed:
                raise ValueError(f"it has more than the {n_claimed:,} entries that its header promises")
            yield rows, columns, chunk.iloc[:, 2:].to_numpy()
        if n_found < n_claimed:
            raise ValueError(f"it is cut short, at {n_found:,} of {n_claimed:,} entries")


@dataclass
class MatrixFile:
    """A matrix file, the names of its cells and genes, and the layers in it, with None for `X`.

    Several layers are value columns of each entry, or with `side_by_side`, blocks of matrix columns.
    """

    path: Path
    barcodes: pd.Index
    genes: pd.Index
    layers: tuple[str | None, ...]
    genes_first: bool = False
    side_by_side: bool = False

    def __post_init__(self) -> None:
        n_cells, n_columns = read_shape(self.path, genes_first=self.genes_first)
        n_blocks = len(self.layers) if self.side_by_side else 1
        if (n_cells, n_columns) != (len(self.barcodes), n_blocks * len(self.genes)):
            raise ValueError(
                f"{self.path} has {n_cells:,} cells and {n_columns // n_blocks:,} genes, but the lists "
                f"beside it name {len(self.barcodes):,} barcodes ({some(self.barcodes)}) and "
                f"{len(self.genes):,} genes ({some(self.genes)}). They must come from the same run "
                "and have no header line."
            )

    def _positions(self, own: pd.Index, wanted: pd.Index) -> NDArray[np.intp]:
        if own.equals(wanted):
            return np.arange(len(own))
        for names in (own, wanted):
            if not names.is_unique:
                raise ValueError(
                    f"Cannot join {self.path} to the other layers, since its folder's lists repeat "
                    f"{some(names[names.duplicated()])}. Use the lists that the quantifier wrote."
                )
        return wanted.get_indexer(own)

    def read(self, barcodes: pd.Index, genes: pd.Index) -> list[sparse.csr_matrix]:
        """Each layer's counts for these cells and genes."""
        shape = len(barcodes), len(genes)
        cell_at, gene_at = self._positions(self.barcodes, barcodes), self._positions(self.genes, genes)
        builders = [CountsBuilder() for _ in self.layers]
        for rows, columns, values in _read_entries(self.path, 1 if self.side_by_side else len(self.layers)):
            cells, places = (columns, rows) if self.genes_first else (rows, columns)
            if self.side_by_side:
                blocks, places = np.divmod(places, len(self.genes))
                values = np.where(blocks[:, None] == np.arange(len(builders)), values, 0)
            for builder, counts in zip(builders, values.T, strict=True):
                builder.add(cell_at[cells], gene_at[places], counts)
        return [builder.build(shape) for builder in builders]


def join_files(files: Sequence[MatrixFile], barcodes: pd.Index | None = None) -> AnnData:
    """The files' layers over every gene, and every cell or the given `barcodes`, that any of them names."""
    if barcodes is None:
        barcodes = _union([file.barcodes for file in files])
    genes = _union([file.genes for file in files])
    adata = AnnData(obs=pd.DataFrame(index=barcodes), var=pd.DataFrame(index=genes))
    for file in files:
        for layer, counts in zip(file.layers, file.read(barcodes, genes), strict=True):
            if layer is None:
                adata.X = counts
            else:
                adata.layers[layer] = counts
    return adata


def _union(lists: Sequence[pd.Index]) -> pd.Index:
    first, *others = lists
    return first if all(first.equals(other) for other in others) else first.append(others).unique()
