"""The CSR copy of a CSC layer, made once and kept for as long as the layer lives unchanged."""

import weakref
import zlib
from typing import Any

import numpy as np

_copies: dict[int, tuple[tuple[Any, ...], Any]] = {}


def as_csr(matrix: Any) -> Any:
    """A sparse matrix by rows, which the caller must not modify."""
    if matrix.format != "csc":
        return matrix.tocsr()
    key = id(matrix)
    # Normalising edits a layer in place. Checksums notice, for a fraction of what converting costs.
    arrays = (matrix.indptr, matrix.indices, matrix.data)
    state = (matrix.shape, matrix.dtype, *(zlib.crc32(np.ascontiguousarray(array).data) for array in arrays))
    if key not in _copies:
        weakref.finalize(matrix, _copies.pop, key, None)
    elif _copies[key][0] == state:
        return _copies[key][1]
    _copies[key] = state, matrix.tocsr()
    return _copies[key][1]
