"""Zarr folders and HDF5 files, whose content says whether they are h5ad, h5mu, loom or Cell Ranger's."""

import shutil
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import anndata
import h5py
import pandas as pd
import zarr
from anndata import AnnData
from anndata.abc import CSCDataset

from .._keys import RNA, layer_names
from .._sparse import check_loaded
from ._backed import open_backed, open_matrix
from ._cellranger import matrix_groups, read_h5
from ._damage import check_sizes, check_stored
from ._dialects import holds_counts, lacks_counts, with_raw_counts
from ._features import Modalities
from ._files import CONVERT_FIRST, naming, open_bytes
from ._loom import read_loom
from ._writable import make_writable, mend


@dataclass
class Sample:
    """What one path holds."""

    parts: Modalities
    shared: dict[str, Any] | None = None
    """For a MuData, the annotations that belong to no one modality."""
    exonic: set[str] = field(default_factory=set)
    """The modalities whose ambiguous counts belong to spliced RNA."""


def is_zarr(path: Path) -> bool:
    """Whether the folder is a zarr store."""
    return (path / "zarr.json").exists() or (path / ".zgroup").exists()


def read_store(path: Path, *, backed: bool, by_symbol: bool) -> Sample:
    """Read a zarr folder or an HDF5 file."""
    with naming(path):
        if path.is_dir():
            # By its full path, which stays right when the working folder changes.
            root = zarr.open_group(path.resolve(), mode="r")
            return _read_annotated(root, path, backed=backed, by_symbol=by_symbol)
        if path.suffix.lower() != ".gz":
            return _read_hdf5(path, path, backed=backed, by_symbol=by_symbol)
        if backed:
            raise ValueError(f"A gzipped file cannot stay on disk. Unzip {path} first.")
        with TemporaryDirectory() as folder:  # HDF5 seeks, which gzip can only do by starting over
            unzipped = Path(folder, path.stem)
            with open_bytes(path) as stream, unzipped.open("wb") as target:
                shutil.copyfileobj(stream, target)
            return _read_hdf5(unzipped, path, backed=False, by_symbol=by_symbol)


def _read_hdf5(path: Path, source: Path, *, backed: bool, by_symbol: bool) -> Sample:
    try:
        file = h5py.File(path, "r")
    except OSError as error:
        if error.errno:  # no permission, or locked by a writer: the system's words say more
            raise
        raise ValueError(
            f"{source} is not a complete loom, h5ad, h5mu or Cell Ranger file ({error}). Copy it again. A table "
            "of counts must end in .csv, .tsv or .txt, an archive must be unpacked, and "
            "R's objects must be saved as h5ad or mtx."
        ) from error
    try:
        is_loom = all(name in file for name in ("matrix", "row_attrs", "col_attrs"))
        if not is_loom and not matrix_groups(file):
            sample = _read_annotated(file, source, backed=backed, by_symbol=by_symbol)
        elif backed:
            raise ValueError(f"Only an h5ad, h5mu or zarr can stay on disk, unlike {source}. {CONVERT_FIRST}")
        elif is_loom:
            sample = Sample({RNA: read_loom(file, source, by_symbol=by_symbol)})
        else:
            sample = Sample(read_h5(file, source, by_symbol=by_symbol))
    except BaseException:
        file.close()
        raise
    if not backed:  # backed matrices keep their file open, and it closes with the last of them
        file.close()
    return sample


def _read_annotated(root: Any, source: Path, *, backed: bool, by_symbol: bool) -> Sample:
    if "mod" not in root:
        return Sample({RNA: _read_anndata(root, source, backed=backed, by_symbol=by_symbol)})
    if root.attrs.get("axis", 0) != 0:
        raise ValueError(
            f"The parts of {source} are not modalities of the same cells. Save them as h5ad files."
        )
    modalities = root["mod"]
    order = [name for name in modalities.attrs.get("mod-order", ()) if name in modalities]
    parts = {
        name: _read_anndata(modalities[name], source, backed=backed, by_symbol=by_symbol)
        for name in dict.fromkeys([*order, *modalities])
    }
    shared = {}
    for key in {"obs", "obsm", "uns"}.intersection(root):
        check_sizes(root[key], key, source)
        shared[key] = anndata.io.read_elem(root[key])
    if "obs" in shared:
        mend(shared["obs"])
    return Sample(parts, shared)


def _read_anndata(root: Any, source: Path, *, backed: bool, by_symbol: bool) -> AnnData:
    if "obs" not in root or "var" not in root:
        raise ValueError(
            f"{source} is not a loom, an AnnData or a matrix of Cell Ranger's: it holds {sorted(root)}. Save the "
            "counts as h5ad."
        )
    check_stored(root, source, backed=backed)
    if backed:
        adata = open_backed(root, source)
    elif isinstance(root, h5py.File):
        adata = anndata.read_h5ad(root.filename)
    else:
        adata = anndata.read_zarr(root) if root.name == "/" else anndata.io.read_elem(root)
        if isinstance(adata, dict):  # early h5mu files don't say what a modality is
            adata = AnnData(**adata)
    check_loaded(adata, source)
    make_writable(adata)
    if (adata.raw is not None or (backed and _has_raw(root))) and lacks_counts(adata):
        counts = open_matrix(root["raw"]["X"]) if backed else adata.raw.X
        if holds_counts(counts):
            var = mend(pd.DataFrame(anndata.io.read_elem(root["raw"]["var"]))) if backed else adata.raw.var
            adata = with_raw_counts(adata, counts, var, by_symbol=by_symbol)
    _require_rows(adata, source)
    return adata


def _has_raw(root: Any) -> bool:
    return "raw" in root and not hasattr(root["raw"], "shape") and "X" in root["raw"]


def _require_rows(adata: AnnData, source: Path) -> None:
    """One layer by gene does no harm unless a model asks for it, and the model then says so."""
    matrices = {"X": adata.X} | {f"layers[{name!r}]": adata.layers[name] for name in layer_names(adata)}
    names = [name for name, matrix in matrices.items() if matrix is not None]
    if names and all(isinstance(matrices[name], CSCDataset) for name in names):
        raise ValueError(
            f"{source} is stored by gene (CSC), so its cells cannot be streamed from disk. Read it into memory, "
            f"or set adata.{names[0]} = adata.{names[0]}.tocsr() and save it again."
        )
