"""Checks of an h5ad, h5mu or zarr store before anything is read from it."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from anndata.io import read_elem

from .._keys import DOMINANT_TOPIC, MATURE, NASCENT, SPLICED, UNSPLICED
from .._sparse import DamagedError, check_chunks, check_offsets, damaged
from ._dialects import COUNTS
from ._limits import MAX_CELLS, MAX_GENES, MAX_VALUES, check_limit

_ON_DISK = ("X", "layers", "raw")
_NEVER_EMPTY = {"X", "raw/X", *(f"layers/{name}" for name in (COUNTS, SPLICED, UNSPLICED, MATURE, NASCENT))}
_LIMITS = {"obs": (MAX_CELLS, "cells"), "var": (MAX_GENES, "genes")}


def sparse_format(element: Any) -> str | None:
    """`csr` or `csc` for a stored sparse matrix."""
    kind = element.attrs.get("encoding-type", element.attrs.get("h5sparse_format", ""))
    kind = (kind.decode() if isinstance(kind, bytes) else str(kind))[:3]
    return kind if kind in ("csr", "csc") else None


def _elements(element: Any, name: str, *, whole_matrices: bool) -> Iterator[tuple[str, Any]]:
    if hasattr(element, "shape") or (whole_matrices and sparse_format(element)):
        yield name, element
    else:
        for key in element:
            yield from _elements(element[key], f"{name}/{key}", whole_matrices=whole_matrices)


def check_sizes(element: Any, key: str, source: Path) -> None:
    """Refuse arrays that would put more in memory than the limits allow."""
    for name, array in _elements(element, key, whole_matrices=False):
        limit = _LIMITS.get(key, (MAX_VALUES, "values"))
        check_limit(f"{name} in {source}", math.prod(array.shape or ()), *limit)


def check_stored(root: Any, source: Path, *, backed: bool) -> None:
    """Refuse an AnnData that is too large, has lost chunks, or whose matrices' offsets are wrong."""
    for key in root:
        if not (backed and key in _ON_DISK):
            check_sizes(root[key], key, source)
        for name, element in _elements(root[key], key, whole_matrices=True):
            if layout := sparse_format(element):
                _check_sparse(element, layout, f"{name} in {source}")
            elif key in _ON_DISK and len(element.shape) == 2:
                check_chunks(element, f"{name} in {source}", may_be_empty=name not in _NEVER_EMPTY)
    for key in ("obs", "var"):
        names = root[key].attrs.get("_index")
        if isinstance(names, str):
            _check_names(root[key][names], f"{key} in {source}")
    if hasattr(root, "store"):  # zarr
        # One topic may well lead in every cell.
        for name in set(root["obs"].attrs.get("column-order", ())) - {DOMINANT_TOPIC}:
            _check_labels(root["obs"][name], f"obs/{name} in {source}")


def _check_sparse(group: Any, layout: str, subject: str) -> None:
    shape = group.attrs.get("shape", group.attrs.get("h5sparse_shape"))
    check_limit(subject, group["indptr"].shape[0], MAX_CELLS + 1, "offsets")
    if group["indices"].shape != group["data"].shape:
        raise damaged(subject, "its `indices` and its values differ in number")
    check_offsets(
        group["indptr"][:], int(shape[0 if layout == "csr" else 1]), group["data"].shape[0], subject
    )
    check_chunks(group, subject)


def _check_names(names: Any, subject: str) -> None:
    """A lost chunk of names reads as empty text."""
    names = names if hasattr(names, "shape") else names.get("values")
    if hasattr(names, "nchunks_initialized") and names.size and names.nchunks_initialized < names.nchunks:
        raise damaged(subject, "a chunk of its names is missing")


def _check_labels(column: Any, subject: str) -> None:
    """Lost codes would put every cell in the first category, and so merge batches or conditions."""
    if not hasattr(column, "shape") and "codes" in column:
        codes = column["codes"]
        if (
            getattr(codes, "nchunks_initialized", 1) == 0
            and codes.size
            and len(read_elem(column["categories"])) > 1
        ):
            raise DamagedError(
                f"{subject} is damaged, or uses only the first of its categories, which looks just the same: its "
                "codes are missing. Copy the store again. If all cells do share that label, load it with "
                "`anndata.read_zarr`, call the column's `cat.remove_unused_categories()`, and save it."
            )
