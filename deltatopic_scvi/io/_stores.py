"""Single files: h5ad and zarr, in memory or left on disk, and the way in to loom."""

import math
import shutil
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import anndata
import h5py
import zarr
from anndata import AnnData

from ._limits import MAX_CELLS, MAX_GENES, MAX_VALUES, check_limit
from ._loom import read_loom
from ._mtx import open_bytes

_ANNOTATIONS = ("obs", "var", "obsm", "varm", "obsp", "varp", "uns")
CONVERT_FIRST = "Convert it once, with read_counts(path).write_h5ad('counts.h5ad'), and read that file."


def read_store(path: Path, *, backed: bool, by_symbol: bool) -> AnnData:
    """Read a zarr folder or an HDF5 file, whose content says whether it is h5ad or loom."""
    if path.is_dir():
        root = zarr.open_group(path, mode="r")
        _check_anndata(root, path, backed=backed)
        return _open_backed(root, path) if backed else anndata.read_zarr(path)
    if path.suffix != ".gz":
        return _read_hdf5(path, path, backed=backed, by_symbol=by_symbol)
    if backed:
        raise ValueError(f"A gzipped file cannot stay on disk with backed=True. Unzip {path} first.")
    with TemporaryDirectory() as folder:  # HDF5 seeks, which gzip can only do by starting over
        unzipped = Path(folder, path.stem)
        with open_bytes(path) as stream, unzipped.open("wb") as target:
            shutil.copyfileobj(stream, target)
        return _read_hdf5(unzipped, path, backed=False, by_symbol=by_symbol)


def _read_hdf5(path: Path, source: Path, *, backed: bool, by_symbol: bool) -> AnnData:
    try:
        file = h5py.File(path, "r")
    except OSError as error:
        if error.errno:  # no permission, or locked by a writer: the system's words say more
            raise
        raise ValueError(
            f"{source} is not a complete loom or h5ad file ({error}). Copy it again, or if it has another "
            "format, read it with scanpy and save it as h5ad."
        ) from error
    with file:
        if all(name in file for name in ("matrix", "row_attrs", "col_attrs")):
            if backed:
                raise ValueError(f"backed=True needs h5ad or zarr, but {source} is a loom. {CONVERT_FIRST}")
            return read_loom(file, source, by_symbol=by_symbol)
        _check_anndata(file, source, backed=backed)
    # The backed matrices keep their file open, and it closes with the last of them.
    return _open_backed(h5py.File(path, "r"), source) if backed else anndata.read_h5ad(path)


def _arrays(element: Any, name: str) -> Iterator[tuple[str, Any]]:
    if hasattr(element, "shape"):
        yield name, element
    else:
        for key in element:
            yield from _arrays(element[key], f"{name}/{key}")


def _check_anndata(root: Any, source: Path, *, backed: bool) -> None:
    """Refuse what isn't an AnnData, or would put more in memory than the limits allow."""
    if "obs" not in root or "var" not in root:
        raise ValueError(
            f"{source} is neither a loom nor an AnnData: it holds {sorted(root)}. Read it with scanpy "
            "(read_10x_h5 for Cell Ranger's files) and save it as h5ad."
        )
    limits = {"obs": (MAX_CELLS, "cells"), "var": (MAX_GENES, "genes")}
    for key in root:
        if not (backed and key in ("X", "layers", "raw")):
            for name, array in _arrays(root[key], key):
                size = math.prod(array.shape or ())
                check_limit(f"{name} in {source}", size, *limits.get(key, (MAX_VALUES, "values")))


def _open_backed(root: Any, source: Path) -> AnnData:
    if hasattr(root["obs"], "shape"):
        raise ValueError(
            f"{source} was written by anndata before 0.7, too old for backed=True. {CONVERT_FIRST}"
        )
    layers = root.get("layers", {})
    return AnnData(
        _open_matrix(root["X"], "X", source) if "X" in root else None,
        layers={name: _open_matrix(layers[name], f"layers[{name!r}]", source) for name in layers},
        **{key: anndata.io.read_elem(root[key]) for key in _ANNOTATIONS if key in root},
    )


def _open_matrix(element: Any, name: str, source: Path) -> Any:
    if element.attrs.get("encoding-type") == "null":
        return None
    if hasattr(element, "shape"):
        return element
    matrix = anndata.io.sparse_dataset(element)
    if matrix.format != "csr":
        raise ValueError(
            f"{name} in {source} is stored by gene (CSC), so its cells cannot be streamed from disk. Read it "
            f"without backed=True, or set adata.{name} = adata.{name}.tocsr() and save it again."
        )
    return matrix
