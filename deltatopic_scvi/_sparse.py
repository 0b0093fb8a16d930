"""Refusals of damaged matrices, before scipy or a kernel follows their indices into memory.

`source` is the subject of the error's sentence, such as "layers['spliced'] in counts.h5ad".
"""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

# A lost disk page leaves 512 zeros or more, so looking at every 64th value finds it.
_PROBE_STEP = 64
_ZEROS_OF_A_LOST_PAGE = 256
# Zarr doesn't write a chunk of zeros. One this large, whose neighbour has counts right up to it, was written.
_LINES_IN_A_TELLING_CHUNK = 16
_COUNTS_ON_A_TELLING_EDGE = 20


class DamagedError(ValueError):
    """A matrix that is no longer what was written."""


def damaged(source: str, fault: str) -> DamagedError:
    """The error for any damaged matrix."""
    return DamagedError(f"{source} is damaged: {fault}. Copy the file again, or make the matrix anew.")


def check_structure(matrix: Any, source: str) -> None:
    """Raise unless a scipy CSR, CSC or COO matrix is sound. Anything else passes. It reads the indices once."""
    if not sparse.issparse(matrix):
        return
    if matrix.format == "coo":
        for coordinates, size in zip(matrix.coords, matrix.shape, strict=True):
            _check_indices(coordinates, len(matrix.data), size, source)
    elif matrix.format in ("csr", "csc"):
        shape = matrix.shape if matrix.format == "csr" else matrix.shape[::-1]
        # In memory, scipy allows spare room after the last value.
        used = slice(max(int(matrix.indptr[-1]), 0) if len(matrix.indptr) else 0)
        check_compressed(matrix.indptr, matrix.indices[used], matrix.data[used], shape, source)


def check_compressed(
    indptr: NDArray, indices: NDArray, values: NDArray, shape: tuple[int, int], source: str
) -> None:
    """Raise unless three arrays are a sound CSR matrix of that shape. For CSC, reverse the shape."""
    check_offsets(indptr, shape[0], len(values), source)
    _check_indices(indices, len(values), shape[1], source)
    if _lost_offsets(indptr, indices) or _lost_indices(indptr, indices):
        raise damaged(source, "a stretch of its `indptr` or `indices` has turned to zeros")
    if _lost_values(indptr, values):
        raise damaged(
            source,
            "a stretch of its stored values is all zeros (if you zeroed them yourself, call `eliminate_zeros()`)",
        )


def check_offsets(indptr: NDArray, n_lines: int, n_values: int, source: str) -> None:
    """Raise unless `indptr` divides `n_values` values among `n_lines` rows, or columns for CSC."""
    if indptr.dtype.kind not in "iu" or indptr.shape != (n_lines + 1,):
        raise damaged(source, f"its `indptr` should hold {n_lines + 1:,} whole numbers")
    if indptr[0] != 0 or indptr[-1] != n_values or (indptr[1:] < indptr[:-1]).any():
        raise damaged(source, f"its `indptr` doesn't rise from 0 to its {n_values:,} values")


def check_chunks(element: Any, source: str) -> None:
    """Raise if a zarr array, or a sparse matrix's zarr group, has lost a chunk, which would read as zeros.

    HDF5 datasets and groups pass.
    """
    if getattr(getattr(element, "store", None), "root", None) is None:
        return
    if hasattr(element, "shape"):
        lost = [path for path, place in _absent_chunks(element) if _cuts_through_counts(element, place)]
    else:
        parts = ["data", "indices"] if min(element.attrs["shape"]) > 1 else ["data"]
        lost = [path for part in parts for path, _ in _absent_chunks(element[part])]
    if lost:
        raise damaged(source, f"its chunk {lost[0]} is missing")


def _absent_chunks(array: Any) -> list[tuple[Path, tuple[slice, ...]]]:
    """The files that a zarr array lacks, each with the part of the array that it would hold."""
    sizes, absent = array.shards or array.chunks, []
    for position in np.ndindex(*(-(-n // max(size, 1)) for n, size in zip(array.shape, sizes, strict=True))):
        path = Path(array.store.root, array.path, array.metadata.encode_chunk_key(position))
        if not path.exists():
            bounds = zip(position, sizes, array.shape, strict=True)
            absent.append((path, tuple(slice(i * size, min((i + 1) * size, n)) for i, size, n in bounds)))
    return absent


def _cuts_through_counts(array: Any, place: tuple[slice, ...]) -> bool:
    """Whether counts end exactly at the edge of an absent chunk, as a true block of zeros hardly would."""
    for axis, span in enumerate(place):
        if span.stop - span.start >= _LINES_IN_A_TELLING_CHUNK:
            for line in {span.start - 1, span.stop} - {-1, array.shape[axis]}:
                edge = array[(*place[:axis], line, *place[axis + 1 :])]
                if np.count_nonzero(edge) >= _COUNTS_ON_A_TELLING_EDGE:
                    return True
    return False


def _check_indices(indices: NDArray, n_values: int, size: int, source: str) -> None:
    if indices.dtype.kind not in "iu" or indices.shape != (n_values,):
        raise damaged(source, f"it should have a whole-number index for each of its {n_values:,} values")
    # Read as unsigned, a negative index is huge, so one pass checks both ends.
    if n_values and int(indices.view(indices.dtype.str.replace("i", "u")).max()) >= size:
        raise damaged(source, "it has indices outside the matrix")


def _repeats(indptr: NDArray, indices: NDArray, line: int) -> bool:
    """Whether a row names a column other than the first twice."""
    named = indices[indptr[line] : indptr[line + 1]]
    return len(np.unique(named[named > 0])) < int(np.count_nonzero(named))


def _lost_offsets(indptr: NDArray, indices: NDArray) -> bool:
    """Zeros at the start of `indptr` still rise, but they heap many rows' values into one."""
    filled = np.flatnonzero(np.diff(indptr))
    if not len(filled) or filled[0] == 0 or not _repeats(indptr, indices, filled[0]):
        return False
    # A matrix built with repeats, which scipy sums, has them in other rows too.
    return not any(_repeats(indptr, indices, line) for line in filled[1:_PROBE_STEP])


def _lost_indices(indptr: NDArray, indices: NDArray) -> bool:
    """Whether a long run of zeros names the first column again and again, in rows that repeat no other."""
    for start, stop in _zero_runs(indices, _PROBE_STEP * 2):
        first, last = np.searchsorted(indptr, [start, stop - 1], side="right") - 1
        if stop - start > last - first + 1 and not _repeats(indptr, indices, last):
            return True
    return False


def _lost_values(indptr: NDArray, values: NDArray) -> bool:
    """Whether there is a long run of stored zeros that no edit of whole rows or columns explains."""
    runs = _zero_runs(values, _ZEROS_OF_A_LOST_PAGE)
    if not len(runs) or np.isin(runs, indptr).all():
        return False
    # Zeroed columns leave a run in most rows, and rounding leaves zeros everywhere.
    scattered = len(values) - np.count_nonzero(values) > np.diff(runs).sum()
    return not scattered and len(runs) < (len(indptr) - 1) / 2


def _zero_runs(array: NDArray, at_least: int) -> NDArray[np.int64]:
    """The start and stop of each run of `at_least` zeros, which is two probe steps or more."""
    probes = np.concatenate([[False], array[::_PROBE_STEP] == 0, [False]])
    spans = np.flatnonzero(np.diff(probes)).reshape(-1, 2)
    runs = [np.empty((0, 2), np.int64)]
    for first, stop in spans[np.diff(spans)[:, 0] >= at_least // _PROBE_STEP]:
        start = max(first - 1, 0) * _PROBE_STEP
        zero = np.concatenate([[False], array[start : stop * _PROBE_STEP] == 0, [False]])
        found = start + np.flatnonzero(np.diff(zero)).reshape(-1, 2)
        runs.append(found[np.diff(found)[:, 0] >= at_least])
    return np.concatenate(runs)
