"""Refusals of damaged matrices, before scipy or a kernel follows their indices into memory.

`source` is the subject of the error's sentence, such as "layers['spliced'] in counts.h5ad".
"""

from collections.abc import Container
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from anndata import AnnData
from numpy.typing import NDArray
from scipy import sparse

from ._keys import layer_names

# A lost disk page leaves 512 zeros or more, so looking at every 64th value finds it.
_PROBE_STEP = 64
_ZEROS_OF_A_LOST_PAGE = 256
# Zarr doesn't write a chunk of zeros. One whose neighbour promises it this many counts wasn't empty by chance.
_COUNTS_IN_A_TELLING_CHUNK = 20
_LINES_BESIDE_A_CHUNK = 256  # enough to judge by, and little to read
# A few genes side by side may all be silent, as a reference's last ones often are.
_GENES_IN_A_TELLING_BAND = 32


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


def check_loaded(adata: AnnData, source: Path) -> None:
    """Refuse sparse matrices in memory whose indices are wrong. Those on disk are checked as they are read."""
    matrices = {"X": adata.X, "raw/X": None if adata.raw is None else adata.raw.X}
    matrices |= {f"layers/{name}": adata.layers[name] for name in layer_names(adata)}
    for slot in ("obsm", "varm", "obsp", "varp"):
        matrices |= {f"{slot}/{name}": matrix for name, matrix in getattr(adata, slot).items()}
    for name, matrix in matrices.items():
        check_structure(matrix, f"{name} in {source}")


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


def check_chunks(element: Any, source: str, *, may_be_empty: bool = False) -> None:
    """Raise if a zarr matrix, or a sparse matrix's zarr group, has lost a chunk, which would read as zeros.

    Zarr leaves out a dense chunk of zeros, so there an absent one passes if its neighbours explain it. A matrix
    with no chunk at all passes if it `may_be_empty`. HDF5 datasets and groups pass.
    """
    if getattr(getattr(element, "store", None), "root", None) is None:
        return
    if not hasattr(element, "shape"):
        for part in ["data", "indices"] if min(element.attrs["shape"]) > 1 else ["data"]:
            for path in _absent_chunks(element[part]).values():
                raise damaged(source, f"its chunk {path} is missing")
        return
    absent = _absent_chunks(element)
    is_empty = len(absent) == np.prod(_grid(element))
    for position, path in absent.items():
        if (is_empty and not may_be_empty) or _cuts_through_counts(element, position, absent):
            raise DamagedError(
                f"{source} is damaged, or has a block of zeros that looks just the same: its chunk {path} is "
                "missing, and zarr would read it as zeros. Copy the store again. If those counts are truly zero, "
                "load it with `anndata.read_zarr`, and save it with sparse matrices."
            )


def _grid(array: Any) -> tuple[int, ...]:
    """How many files a zarr array has along each axis."""
    return tuple(
        -(-n // max(size, 1)) for n, size in zip(array.shape, array.shards or array.chunks, strict=True)
    )


def _absent_chunks(array: Any) -> dict[tuple[int, ...], Path]:
    """The files that a zarr array lacks, by their place in its grid."""
    folder = Path(array.store.root, array.path)
    paths = ((place, folder / array.metadata.encode_chunk_key(place)) for place in np.ndindex(_grid(array)))
    return {place: path for place, path in paths if not path.exists()}


def _cuts_through_counts(array: Any, position: tuple[int, ...], absent: Container[tuple[int, ...]]) -> bool:
    """Whether counts end at an edge of an absent chunk. A true block of zeros would run on into its neighbours."""
    grid, sizes = _grid(array), array.shards or array.chunks
    spans = [
        range(n)[i * size : (i + 1) * size] for i, size, n in zip(position, sizes, array.shape, strict=True)
    ]
    in_every_cell = all((row, position[1]) in absent for row in range(grid[0]))
    if in_every_cell and len(spans[1]) < min(_GENES_IN_A_TELLING_BAND, sizes[1]):
        return False
    for axis, side in product((0, 1), (-1, 1)):
        beside = tuple(i + side * (along == axis) for along, i in enumerate(position))
        if beside in absent or not 0 <= beside[axis] < grid[axis]:
            continue
        place = [slice(span.start, span.stop) for span in spans]
        edge = spans[axis].start if side < 0 else spans[axis].stop
        place[axis] = slice(*sorted((edge, edge + side * min(sizes[axis], _LINES_BESIDE_A_CHUNK))))
        # Each line's counts, going away from the edge.
        counts = np.count_nonzero(array[tuple(place)], axis=1 - axis)[::side]
        gaps = np.diff(np.flatnonzero(counts), prepend=-1)
        if (
            len(gaps) > 1
            and gaps[0] <= gaps[1:].max()
            and counts.mean() * len(spans[axis]) >= _COUNTS_IN_A_TELLING_CHUNK
        ):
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
