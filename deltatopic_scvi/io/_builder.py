"""Assembling a sparse matrix from pieces without holding it as triplets."""

from typing import Any

import numpy as np
from anndata.abc import CSRDataset
from numpy.typing import NDArray
from scipy import sparse

from ._limits import MAX_VALUES, check_limit

CHUNK_VALUES = 2**18


class CountsBuilder:
    """Collects (cell, gene, count) entries, in any order, into a float32 CSR matrix.

    Entries take 8 bytes each, as in the result, which reuses their memory if they came cell by cell.
    """

    def __init__(self) -> None:
        # A bytearray grows in place, where joining a list of arrays would need its size again.
        self._genes, self._counts = bytearray(), bytearray()
        self._run_cells, self._run_lengths = bytearray(), bytearray()

    def add(self, cells: NDArray[np.integer], genes: NDArray[np.integer], counts: NDArray[Any]) -> None:
        """Add entries. Zeros, and entries at a negative cell or gene, are left out."""
        kept = np.flatnonzero((counts != 0) & (cells >= 0) & (genes >= 0))
        check_limit("One layer", len(self._counts) // 4 + len(kept), MAX_VALUES, "non-zero counts")
        kept = kept[np.argsort(cells[kept], kind="stable")]
        cells = cells[kept]
        starts = np.flatnonzero(np.diff(cells, prepend=-1))
        self._genes += genes[kept].astype(np.int32).data
        self._counts += counts[kept].astype(np.float32).data
        self._run_cells += cells[starts].astype(np.int32).data
        self._run_lengths += np.diff(starts, append=len(cells)).astype(np.int32).data

    def build(self, shape: tuple[int, int]) -> sparse.csr_matrix:
        """The matrix, with repeated entries summed. The builder is spent."""
        cells, lengths = np.frombuffer(self._run_cells, np.int32), np.frombuffer(self._run_lengths, np.int32)
        counts, genes = np.frombuffer(self._counts, np.float32), np.frombuffer(self._genes, np.int32)
        del self._counts, self._genes
        if np.any(cells[1:] < cells[:-1]):
            runs = sparse.csr_matrix((counts, genes, _offsets(lengths)), shape=(len(cells), shape[1]))
            runs = runs[np.argsort(cells, kind="stable")]
            counts, genes = runs.data, runs.indices
        per_cell = np.bincount(cells, weights=lengths, minlength=shape[0])
        matrix = sparse.csr_matrix((counts, genes, _offsets(per_cell)), shape=shape)
        matrix.sum_duplicates()
        return matrix


def _offsets(lengths: NDArray[Any]) -> NDArray[np.int32]:
    return np.concatenate(([0], np.cumsum(lengths))).astype(np.int32)


def select(matrix: Any, cells: NDArray[np.integer], genes: NDArray[np.integer]) -> sparse.csr_matrix:
    """The given rows and (distinct) columns of a CSR or dense matrix, as zeros where the position is -1."""
    builder = CountsBuilder()
    new_gene = np.full(matrix.shape[1], -1)
    new_gene[genes[genes >= 0]] = np.flatnonzero(genes >= 0)
    present = np.flatnonzero(cells >= 0)
    step = max(1, CHUNK_VALUES * matrix.shape[0] // max(1, matrix.size))
    for start in range(0, len(present), step):
        rows = present[start : start + step]
        block = sparse.coo_matrix(matrix[cells[rows]].astype(np.float32, copy=False))
        builder.add(rows[block.row], new_gene[block.col], block.data)
    return builder.build((len(cells), len(genes)))


def as_counts(matrix: Any) -> sparse.csr_matrix:
    """Any matrix as float32 CSR in memory, sharing its memory if it is that already."""
    if isinstance(matrix, CSRDataset):
        matrix = matrix.to_memory()
    if sparse.issparse(matrix):
        return sparse.csr_matrix(matrix, dtype=np.float32)
    return select(np.asarray(matrix), np.arange(matrix.shape[0]), np.arange(matrix.shape[1]))
