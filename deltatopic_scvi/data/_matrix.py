"""One layer of counts, however it is stored, read as checked sparse rows."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd
import torch
from anndata import AnnData
from anndata.abc import CSCDataset, CSRDataset
from numpy.typing import NDArray
from scipy import sparse

from .._keys import layer_names
from .._sparse import DamagedError, check_chunks, check_compressed, check_offsets, check_structure, damaged
from ..kernels import SparseCounts, copy_rows, summarise_rows
from ._checks import check_counts, check_values
from ._converted import as_csr

_DENSE_VALUES_AT_ONCE = 2**24
_ROWS_WORTH_SKIPPING = 32
_ROWS_AT_ONCE = 2048


class CountMatrix:
    """A layer of an AnnData, or its `X`, which is never modified.

    `gene_places` gives each column's place among `n_genes` model genes, or -1 to ignore it.
    """

    def __init__(
        self, adata: AnnData, layer: str | None, gene_places: NDArray[np.intp] | None = None, n_genes: int = 0
    ) -> None:
        self.name = "`adata.X`" if layer is None else f"Layer {layer!r}"
        self._gene_places = gene_places
        self._n_genes = adata.n_vars if gene_places is None else n_genes
        present = layer_names(adata)
        if layer is not None and layer not in present:
            raise ValueError(
                f"{self.name} is missing from `adata.layers`, which has {present}. Name one of "
                "those, or load the counts with `dt.io.read_counts`."
            )
        matrix = adata.X if layer is None else adata.layers[layer]
        if matrix is None:
            raise ValueError(
                f"`adata.X` is empty. Name the layer that holds the counts; `adata.layers` has {present}."
            )
        if isinstance(matrix, CSCDataset):
            raise ValueError(
                f"{self.name} is stored by gene (CSC) on disk, and cells can't be streamed from that. Load it "
                "with `adata.to_memory()`, or write it as CSR."
            )
        if isinstance(matrix, pd.DataFrame):
            matrix = matrix.to_numpy()
        self.on_disk = not (sparse.issparse(matrix) or isinstance(matrix, np.ndarray))
        element = matrix.group if isinstance(matrix, CSRDataset) else matrix
        if file := _file_of(element):
            self.name += f" in {file}"
        check_structure(matrix, self.name)
        with self._reading():
            check_chunks(element, self.name)
            if isinstance(matrix, CSRDataset):
                self._stored = _open_arrays(element, matrix.shape[0], self.name)
        self._matrix = as_csr(matrix) if sparse.issparse(matrix) else matrix
        self._is_dense = getattr(matrix, "format", None) is None

    def stored_lengths(self) -> NDArray[np.int64] | None:
        """Each row's number of values, for a CSR matrix on disk."""
        return np.diff(self._stored[0]) if isinstance(self._matrix, CSRDataset) else None

    def read(self, rows: NDArray[np.int64] | None = None) -> SparseCounts:
        """Some rows, in the order given; or all, without a copy where the storage allows."""
        if sparse.issparse(self._matrix):
            return self._checked(self._matrix if rows is None else _rows_of(self._matrix, rows))
        if rows is None:
            rows = np.arange(self._matrix.shape[0])
        ascending, places = np.unique(rows, return_inverse=True)
        runs = self._runs(ascending)
        with self._reading():
            if isinstance(self._matrix, CSRDataset):
                block = self._read_stored_runs(ascending, runs)
            else:
                block = sparse.vstack([self._read_run(run) for run in runs], format="csr")
        counts = self._checked(block)
        return counts if np.array_equal(ascending, rows) else counts.take(places)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """Name the file when it can't be decoded, for which every codec has an error of its own."""
        try:
            yield
        except (DamagedError, MemoryError):
            raise
        except Exception as error:
            if not self.on_disk or getattr(error, "errno", None):
                raise
            raise damaged(self.name, f"it can't be read, or was closed ({error})") from error

    def _runs(self, rows: NDArray[np.int64]) -> list[NDArray[np.int64]]:
        """Ascending rows, in groups that one bounded slice each covers."""
        span = max(_DENSE_VALUES_AT_ONCE // self._matrix.shape[1], 1) if self._is_dense else _ROWS_AT_ONCE
        breaks = (np.diff(rows) > _ROWS_WORTH_SKIPPING) | (np.diff((rows - rows[:1]) // span) > 0)
        return np.split(rows, np.flatnonzero(breaks) + 1)

    def _read_stored_runs(self, rows: NDArray[np.int64], runs: list[NDArray[np.int64]]) -> sparse.csr_matrix:
        """Straight from the file's three arrays, since anndata spends milliseconds on every slice."""
        starts, *sources = self._stored
        offsets = np.concatenate([[0], np.cumsum(starts[rows + 1] - starts[rows])])

        def read(source: Any, run: NDArray[np.int64]) -> NDArray:
            bounds = starts[run[0] : run[-1] + 2]
            part = source[int(bounds[0]) : int(bounds[-1])]
            if len(run) == len(bounds) - 1:
                return part
            return part[np.repeat(np.isin(np.arange(run[0], run[-1] + 1), run), np.diff(bounds))]

        def gather(source: Any, kind: Any) -> NDArray:
            if len(runs) == 1:
                return read(source, runs[0]).astype(kind, copy=False)
            whole, done = np.empty(offsets[-1], kind), 0
            for run in runs:
                part = read(source, run)
                whole[done : done + len(part)] = part
                done += len(part)
            return whole

        # The indices keep their type until they are checked, since a cast could wrap a bad one into range.
        genes, values = gather(sources[0], sources[0].dtype), gather(sources[1], np.float32)
        shape = (len(rows), self._matrix.shape[1])
        check_compressed(offsets, genes, values, shape, self.name)
        return sparse.csr_matrix((values, genes, offsets), shape=shape)

    def _read_run(self, rows: NDArray[np.int64]) -> sparse.csr_matrix:
        block = self._matrix[int(rows[0]) : int(rows[-1]) + 1]
        if hasattr(block, "compute"):  # dask, from `anndata.experimental.read_lazy`
            block = block.compute()
            check_structure(block, self.name)
        if block.shape[0] != len(rows):
            block = block[rows - rows[0]]
        return block.tocsr() if sparse.issparse(block) else _sparsify(np.asarray(block))

    def _checked(self, matrix: Any) -> SparseCounts:
        arrays = _arrays(matrix)
        summary = summarise_rows(*arrays, matrix.shape[1])
        if summary.n_unordered.any() or self._gene_places is not None:
            if summary.n_invalid.any():  # before a sum of repeats or a dropped gene hides one
                check_values(self.name, arrays[2], summary)
            arrays = _arrays(self._in_model_order(*arrays, matrix.shape[1]))
            summary = summarise_rows(*arrays, self._n_genes)
        offsets, genes, values = arrays
        # scipy's constructor would copy a view of a larger matrix.
        shared = sparse.csr_matrix((matrix.shape[0], self._n_genes), dtype=np.float32)
        shared.data, shared.indices, shared.indptr = values, genes, offsets
        if offsets[-1] < 2**31:
            shared.indptr = offsets.astype(np.int32)
        check_counts(self.name, shared, summary)
        totals, coefficients = (torch.from_numpy(x.astype(np.float32)) for x in summary[:2])
        return SparseCounts(
            offsets, torch.from_numpy(genes), torch.from_numpy(values), totals, coefficients, self._n_genes
        )

    def _in_model_order(
        self, offsets: NDArray, genes: NDArray, values: NDArray, n_columns: int
    ) -> sparse.csr_matrix:
        """A copy with the model's genes as columns, ascending and each once in a row."""
        matrix = sparse.csr_matrix((values, genes, offsets), shape=(len(offsets) - 1, n_columns))
        if self._gene_places is not None:
            places = self._gene_places.astype(np.int32)[genes]
            kept = places >= 0
            offsets = np.concatenate([[0], np.cumsum(kept)])[offsets]
            matrix = sparse.csr_matrix(
                (values[kept], places[kept], offsets), shape=(matrix.shape[0], self._n_genes)
            )
        # Two transposes sort every row in linear time.
        matrix = matrix.tocsc().tocsr()
        matrix.sum_duplicates()
        return matrix


def _file_of(element: Any) -> Any:
    """The HDF5 file or zarr folder that holds a dataset or group, or None."""
    if hasattr(element, "file"):
        return element.file.filename
    return getattr(getattr(element, "store", None), "root", None)


def _open_arrays(group: Any, n_rows: int, name: str) -> tuple[NDArray[np.int64], Any, Any]:
    """A stored CSR matrix's checked offsets, and its indices and values, which stay on disk."""
    offsets, genes, values = group["indptr"][:], group["indices"], group["data"]
    for array in (genes, values):
        check_offsets(offsets, n_rows, array.shape[0], name)
    return offsets.astype(np.int64), genes, values


def _rows_of(matrix: Any, rows: NDArray[np.int64]) -> Any:
    """What `_arrays` needs of some rows of a CSR matrix. Consecutive ones, as in every whole pass, aren't copied."""
    if not len(rows) or rows.min() < 0:
        return matrix[rows]
    starts = matrix.indptr[rows].astype(np.int64)
    offsets = np.concatenate([[0], np.cumsum(matrix.indptr[rows + 1] - starts)])
    if (np.diff(rows) == 1).all():
        span = slice(starts[0], starts[0] + offsets[-1])
        genes, values = matrix.indices[span], matrix.data[span]
    elif all(
        a.dtype == kind and a.flags.carray
        for a, kind in ((matrix.indices, np.int32), (matrix.data, np.float32))
    ):
        genes, values = np.empty(offsets[-1], np.int32), np.empty(offsets[-1], np.float32)
        copy_rows(starts, offsets, matrix.indices, matrix.data, genes, values)
    else:
        return matrix[rows]
    return SimpleNamespace(indptr=offsets, indices=genes, data=values, shape=(len(rows), matrix.shape[1]))


def _arrays(matrix: Any) -> tuple[NDArray[np.int64], NDArray[np.int32], NDArray[np.float32]]:
    n_values = matrix.indptr[-1]
    return (
        matrix.indptr.astype(np.int64),
        np.require(matrix.indices[:n_values], np.int32, ["C", "W"]),
        np.require(matrix.data[:n_values], np.float32, ["C", "W"]),
    )


def _sparsify(block: NDArray) -> sparse.csr_matrix:
    """Several times faster than `csr_matrix(block)`, which goes through coordinates."""
    n_rows, n_columns = block.shape
    places = np.flatnonzero(block != 0)
    offsets = np.searchsorted(places, np.arange(n_rows + 1) * n_columns)
    values = block.ravel()[places].astype(np.float32, copy=False)
    return sparse.csr_matrix((values, places.astype(np.int32) % n_columns, offsets), shape=block.shape)
