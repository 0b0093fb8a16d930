"""Putting results into the file that the counts came from."""

import os
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

import anndata
import h5py
import pandas as pd
import zarr
from anndata import AnnData
from mudata import MuData

from .._checks import require_annotated, some
from .._keys import GENE_ID
from ._backed import ANNOTATIONS
from ._files import naming
from ._stores import is_zarr
from ._writable import make_writable


def write_annotations(adata: AnnData | MuData, path: str | os.PathLike[str]) -> None:
    """Add annotations to an existing h5ad, h5mu or zarr, without touching its counts.

    This is how to save results into a file that is read with `backed=True`. If it fails, the file is as it
    was. A zarr is changed in place; an h5ad is replaced by a copy, which needs room on its disk.

    Parameters
    ----------
    adata
        Its `obs`, `var`, `obsm`, `varm`, `obsp`, `varp` and `uns` are written. They replace the file's
        entries of the same names, and the file keeps its others, with `X`, the layers and `raw`. Of a MuData,
        each modality's are written, and its own `obs`, `obsm`, `obsp` and `uns`.
    path
        An h5ad, h5mu or zarr with the same cells and genes, in the same order.

    Returns
    -------
    None

    Examples
    --------
    >>> adata = read_counts("atlas.zarr", backed=True)
    >>> model.annotate(adata)
    >>> write_annotations(adata, "atlas.zarr")
    """
    if not isinstance(adata, MuData):
        require_annotated(adata)
    path = Path(path).expanduser().resolve()
    if is_zarr(path):
        _write_zarr(adata, path)
    elif h5py.is_hdf5(path):
        _write_h5ad(adata, path)
    else:
        raise FileNotFoundError(f"There is no h5ad or zarr at {path}. For a new file, call adata.write_h5ad.")


def _all_merged(data: AnnData | MuData, root: Any, path: Path) -> dict[str, Any]:
    """Everything to replace, by its path within the file."""
    if isinstance(data, AnnData):
        return _merged(data, root, path)
    if absent := [name for name in data.mod if "mod" not in root or name not in root["mod"]]:
        raise ValueError(f"{path} has no modality {some(absent)}. Write the MuData to a new file instead.")
    cells, features = (anndata.io.read_elem(root[key]).index for key in ("obs", "var"))
    # The masks of the modalities' cells are the file's own business.
    obsm = {key: value for key, value in data.obsm.items() if key not in data.mod}
    shared = AnnData(obs=data.obs.copy(), var=pd.DataFrame(index=features), obsm=obsm, obsp=dict(data.obsp))
    if cells.is_unique and set(cells) == set(data.obs_names):
        shared = shared[cells].copy()
    shared.uns = dict(data.uns)
    merged = {key: value for key, value in _merged(shared, root, path).items() if not key.startswith("var")}
    for name, part in data.mod.items():
        merged |= {
            f"mod/{name}/{key}": value for key, value in _merged(part, root["mod"][name], path).items()
        }
    return merged


def _copy_the_rest(old: h5py.Group, new: h5py.Group) -> None:
    new.attrs.update(old.attrs)
    for key in old:
        if key not in new:
            old.copy(key, new)
        elif key not in ANNOTATIONS or new.name == "/mod":
            _copy_the_rest(old[key], new[key])


def _merged(adata: AnnData, root: Any, path: Path) -> dict[str, Any]:
    """The file's annotations, updated with those of `adata`."""
    if any(key not in root or hasattr(root[key], "shape") for key in ("obs", "var")):
        raise ValueError(f"{path} is not an AnnData from anndata 0.7 or later. Write a new file instead.")
    with naming(path):
        stored = AnnData(**{key: anndata.io.read_elem(root[key]) for key in ANNOTATIONS if key in root})
    # `read_counts` may have named the genes by symbol.
    ids = adata.var.get(GENE_ID, ())
    for kind, theirs, ours in (
        ("cells", stored.obs_names, adata.obs_names),
        ("genes", stored.var_names, ids if list(ids) == list(stored.var_names) else adata.var_names),
    ):
        if list(ours) != list(theirs):
            raise ValueError(
                f"`adata` has other {kind} ({len(ours):,}: {some(ours, 3)}) than {path} ({len(theirs):,}: "
                f"{some(theirs, 3)}), or another order. Write it to a new file instead."
            )
    for slot in ("obs", "var"):
        for name, column in getattr(adata, slot).items():
            getattr(stored, slot)[name] = column.array.copy()
    for slot, names in (("obsm", stored.obs_names), ("varm", stored.var_names)):
        for name, value in getattr(adata, slot).items():
            getattr(stored, slot)[name] = value.set_axis(names) if isinstance(value, pd.DataFrame) else value
    for slot in ("obsp", "varp", "uns"):
        getattr(stored, slot).update(getattr(adata, slot))
    make_writable(stored)
    stored.strings_to_categoricals()
    tables = {"obs": stored.obs, "var": stored.var}
    return tables | {slot: dict(getattr(stored, slot)) for slot in ANNOTATIONS if slot not in tables}


def _write_at(root: Any, key: str, value: Any) -> None:
    parent, _, name = key.rpartition("/")
    anndata.io.write_elem(root.require_group(parent) if parent else root, name, value)


def _write_h5ad(adata: AnnData | MuData, path: Path) -> None:
    # HDF5 can't write to a file that backed matrices are reading, and a crash could leave it unreadable.
    with TemporaryDirectory(prefix=f".{path.name}-", dir=path.parent) as folder:
        copy = Path(folder, path.name)
        with h5py.File(path, "r") as old, h5py.File(copy, "w") as new:
            for key, value in _all_merged(adata, old, path).items():
                _write_at(new, key, value)
            _copy_the_rest(old, new)
        shutil.copymode(path, copy)
        try:
            copy.replace(path)
        except PermissionError as error:
            raise PermissionError(
                f"{path} can't be replaced, as on Windows while it is open. It is unchanged. Write to a new file "
                "with adata.write_h5ad, or keep large data as zarr."
            ) from error


def _write_zarr(adata: AnnData | MuData, path: Path) -> None:
    root = zarr.open_group(path, mode="r")
    annotations = _all_merged(adata, root, path)
    stage = Path(mkdtemp(prefix=f".{path.name}-", dir=path.parent))
    moves = [(path / key, stage / f"old_{i}") for i, key in enumerate(annotations) if (path / key).exists()]
    moves += [(stage / "new" / key, path / key) for key in annotations]
    done = []
    try:
        new = zarr.open_group(stage / "new", mode="w", zarr_format=root.metadata.zarr_format)
        for key, value in annotations.items():
            _write_at(new, key, value)
        for source, target in moves:
            source.rename(target)
            done.append((source, target))
        if root.metadata.consolidated_metadata is not None:
            zarr.consolidate_metadata(path)
    except BaseException:
        for source, target in reversed(done):
            target.rename(source)
        shutil.rmtree(stage)  # only now, since it held the old annotations
        raise
    shutil.rmtree(stage)
